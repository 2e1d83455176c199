"""Images, embedders and a tagger: each baseline's score beside that of the usual tool."""

import argparse
import csv
import json
from pathlib import Path
from xml.etree import ElementTree

import helper_path  # noqa: F401
import ir_measures
import numpy as np
import seqeval.metrics
import torch
import transformers
from baseline_only import open_source, run_baseline
from harness import print_machine, write_pairs
from sentence_transformers import SentenceTransformer, util
from sentence_transformers.sentence_transformer.evaluation import EmbeddingSimilarityEvaluator

from evalkit.gate.metrics import find_metric

VISION = ["google/vit-base-patch16-224", "microsoft/resnet-50"]
EMBEDDERS = ["sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"]
TAGGER = "dslim/bert-base-NER"


def write_cranfield(data: Path, out: Path) -> Path:
    """Its judgements number the queries by their place in the file."""
    source, folder = data / "cranfield", out / "cranfield"
    folder.mkdir(parents=True, exist_ok=True)
    documents = ElementTree.fromstring(f"<all>{(source / 'cran.all.1400.xml').read_text()}</all>")
    queries = enumerate(ElementTree.parse(source / "cran.qry.xml").getroot(), 1)
    tables = {
        "corpus": [
            (document.findtext("docno"), document.findtext("text")) for document in documents
        ],
        "queries": [(str(number), query.findtext("title")) for number, query in queries],
    }
    for name, rows in tables.items():
        lines = (json.dumps({"_id": key.strip(), "text": " ".join(t.split())}) for key, t in rows)
        (folder / f"{name}.jsonl").write_text("\n".join(lines))
    (folder / "qrels.txt").write_bytes((source / "cranqrel.trec.txt").read_bytes())
    return folder


def show(task: str, model: str, data: Path, theirs: dict[str, float]) -> None:
    """The first metric must be the one that reads the most answers."""
    first, *others = theirs
    source = open_source(f"task={task}", f"model={model}", f"data={data}", f"metric={first}")
    for metric, found in zip(theirs, run_baseline(source, *others), strict=True):
        ours = find_metric(metric).score(np.array([entry["counts"] for entry in found.values()]))
        cells = model, data.name, metric, len(found), f"{ours:.2f}", f"{100 * theirs[metric]:.2f}"
        print(f"| {' | '.join(map(str, cells))} |", flush=True)


def images(data: Path, out: Path) -> None:
    table = data / "imagenet" / "labels.csv"
    rows = list(csv.DictReader(table.read_text().splitlines()))
    for model in VISION:
        pipeline = transformers.pipeline("image-classification", model, batch_size=8)
        pipeline.model.config.id2label = {number: str(number) for number in range(1000)}
        said = pipeline([str(table.parent / row["file"]) for row in rows])
        hits = np.array(
            [
                [a["label"] == row["label"] for a in answers]
                for row, answers in zip(rows, said, strict=True)
            ]
        )
        show("image", model, table, {"accuracy": hits[:, 0].mean()})
        show("image", model, table, {"top5": hits.any(axis=1).mean()})


def similarity(data: Path, out: Path) -> None:
    path = write_pairs(data, out)
    first, second, scores = zip(*list(csv.reader(path.read_text().splitlines()))[1:], strict=True)
    evaluator = EmbeddingSimilarityEvaluator([*first], [*second], [*map(float, scores)])
    for model in EMBEDDERS:
        theirs = evaluator(SentenceTransformer(model))["spearman_cosine"]
        show("similarity", model, path, {"spearman": theirs})


def retrieval(data: Path, out: Path) -> None:
    folder = write_cranfield(data, out)
    corpus, queries = (
        [*map(json.loads, (folder / f"{name}.jsonl").read_text().splitlines())]
        for name in ("corpus", "queries")
    )
    qrels = list(ir_measures.read_trec_qrels(str(folder / "qrels.txt")))
    measures = {"recall@100": ir_measures.R @ 100, "ndcg@10": ir_measures.nDCG @ 10}
    for name in EMBEDDERS:
        model = SentenceTransformer(name)
        vectors = (
            model.encode([row["text"] for row in rows], batch_size=16) for rows in (queries, corpus)
        )
        run = {
            query["_id"]: {corpus[hit["corpus_id"]]["_id"]: hit["score"] for hit in hits}
            for query, hits in zip(queries, util.semantic_search(*vectors, top_k=100), strict=True)
        }
        scores = ir_measures.calc_aggregate(measures.values(), qrels, run)
        show("retrieval", name, folder, {key: scores[measure] for key, measure in measures.items()})


@torch.inference_mode()
def tagging(data: Path, out: Path) -> None:
    """As transformers' own example scores it: by each word's first token."""
    path = data / "conll2003" / "test.txt"
    blocks = (
        block for block in path.read_text().strip().split("\n\n") if "-DOCSTART-" not in block
    )
    sentences = [[line.split() for line in block.splitlines()] for block in blocks]
    model = transformers.AutoModelForTokenClassification.from_pretrained(TAGGER)
    tokenizer, said = transformers.AutoTokenizer.from_pretrained(TAGGER), []
    for start in range(0, len(sentences), 8):
        words = [[row[0] for row in sentence] for sentence in sentences[start : start + 8]]
        batch = tokenizer(words, is_split_into_words=True, padding=True, return_tensors="pt")
        for number, best in enumerate(model(**batch).logits.argmax(dim=-1).tolist()):
            firsts = map(batch.word_ids(number).index, range(len(words[number])))
            said.append([model.config.id2label[best[place]] for place in firsts])
    wanted = [[row[-1] for row in sentence] for sentence in sentences]
    show("tagging", TAGGER, path, {"entity_f1": seqeval.metrics.f1_score(wanted, said)})


def main() -> None:
    parts = {part.__name__: part for part in (images, similarity, retrieval, tagging)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder laid out as benchmarks/README.md says")
    parser.add_argument("out", type=Path, help="a new folder")
    parser.add_argument("--only", nargs="+", choices=parts, default=[*parts])
    arguments = parser.parse_args()
    print_machine()
    print("| model | data | metric | samples | ours | theirs |\n|---|---|---|---|---|---|")
    for name in arguments.only:
        parts[name](arguments.data, arguments.out)


if __name__ == "__main__":
    main()
