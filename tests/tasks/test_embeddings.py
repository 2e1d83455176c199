"""task=similarity and task=retrieval, against sentence-transformers, SciPy and ir_measures."""

import json
import shutil
from pathlib import Path

import ir_measures
import numpy as np
import pytest
import scipy.stats
import transformers
from support import (
    changed,
    plan,
    predict,
    read_samples,
    run_here,
    value_of,
    warnings_of,
    write_rows,
)

from evalkit import EvalkitError
from evalkit.gate.metrics import find_metric


@pytest.fixture
def beir(trained_keys):
    keys = trained_keys("retrieval")
    shutil.copytree(value_of(keys, "data"), "set")
    return changed(keys, "data=set")


def rows_of(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


@pytest.mark.parametrize(
    ("pooling", "include_prompt", "measure"),
    [
        ("mean", False, "cosine"),
        ("cls", True, "dot"),
        ("lasttoken", True, "cosine"),
        ("max", True, "dot"),
    ],
)
def test_a_models_own_files_decide_its_vectors(trained_keys, pooling, include_prompt, measure):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Pooling, Transformer

    keys = trained_keys("similarity")
    modules = Transformer(value_of(keys, "model")), Pooling(64, pooling, include_prompt)
    prompts = {"prompts": {"own": "Question: alfa "}, "default_prompt_name": "own"}
    model = SentenceTransformer(modules=modules, similarity_fn_name=measure, **prompts)
    model.max_seq_length = 7
    model.save("own", create_model_card=False)
    found, _ = predict(*changed(keys, "model=own"))
    rows = rows_of(value_of(keys, "data"))
    vectors = (model.encode([row[name] for row in rows]) for name in ("sentence1", "sentence2"))
    wanted = model.similarity_pairwise(*vectors).tolist()
    assert [found[f"row {n + 1}"]["value"] for n in range(len(rows))] == pytest.approx(
        wanted, abs=1e-4
    )


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("1_Pooling/config.json", {}, "no sentence-transformers files"),
        (
            "1_Pooling/config.json",
            {"pooling_mode_weightedmean_tokens": True},
            "pools by weightedmean",
        ),
        (
            "modules.json",
            [{"type": "sentence_transformers.models.Dense", "path": "2_Dense"}],
            "has a Dense module",
        ),
    ],
)
def test_an_embedder_that_would_be_run_wrongly_is_refused(trained_keys, file, content, message):
    keys = trained_keys("similarity")
    shutil.copytree(value_of(keys, "model"), "own")
    before = plan(*changed(keys, "model=own"))[0].model.fingerprint
    Path("own", file).write_text(json.dumps(content))
    assert plan(*changed(keys, "model=own"))[0].model.fingerprint != before
    with pytest.raises(EvalkitError, match=message):
        predict(*changed(keys, "model=own"))


def test_spearman_is_scipys_and_each_samples_share_is_its_jackknife_value():
    draw, metric = np.random.default_rng(0), find_metric("spearman")
    wanted = draw.integers(0, 6, 300)
    counts = np.stack([wanted, (wanted + draw.normal(0, 1.5, 300)).round(1)], axis=1)
    assert metric.rate(counts) == pytest.approx(scipy.stats.spearmanr(*counts.T)[0])
    without = np.array([metric.rate(np.delete(counts, n, axis=0)) for n in range(300)])
    jackknife = metric.rate(counts) + 299 * (without.mean() - without)
    assert metric.linear(counts)[:, 0] == pytest.approx(jackknife, abs=0.03)
    assert metric.rate(counts * [1, 0]) == 0


@pytest.mark.parametrize(("metric", "theirs"), [("ndcg@10", "nDCG@10"), ("recall@3", "R@3")])
def test_graded_trec_judgements_score_as_in_ir_measures(beir, metric, theirs):
    shutil.rmtree("set/qrels")
    lines = [f"q{q} 0 c{(q + n) % 96}  {(2, 0, 1, 3)[n]}" for q in range(40) for n in range(4)]
    Path("set/dev.qrels").write_text("\r\n".join(lines))
    found, _ = predict(*beir, f"metric={metric}")
    run = {q: {doc: -place for place, doc in enumerate(own["value"])} for q, own in found.items()}
    qrels = ir_measures.read_trec_qrels("set/dev.qrels")
    wanted = ir_measures.iter_calc([ir_measures.parse_measure(theirs)], qrels, run)
    assert {q: own["counts"][0] for q, own in found.items()} == pytest.approx(
        {own.query_id: own.value for own in wanted}
    )
    assert len(found) == 40


@pytest.mark.parametrize("resident", ["both", "one"])
def test_a_model_that_is_as_good_alone_breaks_a_kept_index(beir, resident):
    """Its vectors are the baseline's, with their signs changed."""
    shutil.copytree(value_of(beir, "model"), "other")
    model = transformers.AutoModel.from_pretrained("other")
    for weight in model.encoder.layer[-1].output.LayerNorm.parameters():
        weight.data[::2] *= -1
    model.save_pretrained("other")
    own = "variant=checkpoint", "variant.checkpoint.path=other", f"timing.resident={resident}"
    new, kept = run_here(*beir, *own, "index=new,kept")
    assert (new.verdict, new.loss, kept.verdict) == ("APPROVED", 0, "REJECTED")
    assert "index=kept" in " ".join(new.notes) and "baseline's index" in " ".join(kept.notes)


@pytest.mark.parametrize(("index", "resident"), [("new", "both"), ("new", "one"), ("kept", "both")])
def test_a_swap_must_pass_with_both_indexes(beir, index, resident):
    """`flipped` agrees only with itself. `cut` spoils the documents, which are longer."""
    Path("k.py").write_text(
        "def flipped(layer, x):\n    return layer(x).flip(-1)\n"
        "def cut(layer, x):\n    return layer(x).flip(-1) if x.shape[1] > 5 else layer(x)\n"
    )
    layers = json.loads(Path(value_of(beir, "model"), "config.json").read_text())[
        "num_hidden_layers"
    ]
    keys = [f"index={index}", f"timing.resident={resident}", "variant=custom,lossless"]
    keys += [f"variant.custom.kernel=k.py:{'flipped' if index == 'new' else 'cut'}"]
    keys += [
        "variant.custom.replaces=LayerNorm",
        f"variant.custom.include=layer.{layers - 1}.output",
    ]
    broken, honest = run_here(*beir, *keys)
    assert broken.verdict == "REJECTED" and broken.details["changed"] == 1, broken.reason
    worse = "the baseline's index" if index == "new" else "a new index"
    assert f"its worse score is with {worse}" in " ".join(broken.notes)
    assert broken.value < 30 and (honest.verdict, honest.loss) == ("APPROVED", 0)


def test_without_labels_it_is_the_overlap_with_the_baselines_top_ten(beir):
    shutil.rmtree("set/qrels")
    with pytest.raises(EvalkitError, match="has no qrels"):
        plan(*beir)
    (row,) = run_here(*changed(beir, "budget=40pp"), "reference=baseline", "variant=int4")
    assert (row.metric, row.baseline) == ("overlap@10", 100) and 60 < row.value < 100


@pytest.mark.parametrize(
    ("file", "line", "message"),
    [
        ("qrels/test.tsv", "q500\tc1\t1", "1 queries that queries.jsonl lacks, such as q500"),
        ("qrels/test.tsv", "\n".join(f"q1\t{n}\t1" for n in range(9)), "9 documents that corpus"),
        ("qrels/test.tsv", "q1\tc1\thigh", "test.tsv:98: write a query's id"),
        (
            "corpus.jsonl",
            '{"_id": "c3", "text": "again"}',
            "corpus.jsonl:97: the id c3 comes twice",
        ),
        ("queries.jsonl", "{", "queries.jsonl:97"),
    ],
)
def test_files_that_do_not_fit_together_are_refused(beir, file, line, message):
    with Path("set", file).open("a") as own:
        own.write(line)
    with pytest.raises(EvalkitError, match=message):
        plan(*beir)


def test_a_document_is_part_of_the_data(beir):
    before = plan(*beir)[0].draw.fingerprint
    assert plan(*changed(beir, "data=set/qrels/test.tsv"))[0].draw.fingerprint == before
    write_rows("set/corpus.jsonl", [*rows_of("set/corpus.jsonl"), {"_id": "new", "text": ""}])
    assert plan(*beir)[0].draw.fingerprint != before


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qrels.tsv", "corpus-id\tquery-id\tscore\tnote\n2\t1\t3\tx\n1\t1\t0\tx\n"),
        ("qrels.csv", "Judgements\n\nqid;docid;relevance\n1;2;3,0\n"),
        ("qrels.jsonl", '{"query-id": 1, "corpus-id": "2", "score": 3.0}'),
        ("qrels.tsv", "1\t0\t2\t3\r\n"),
        ("qrels", "1 2 3"),
    ],
)
def test_judgements_are_any_table_or_trecs_lines(name, text):
    Path("set").mkdir()
    for part in ("corpus", "queries"):
        write_rows(f"set/{part}.jsonl", [{"_id": n, "text": f"text {n}"} for n in (1, 2)])
    Path("set", name).write_text(text)
    assert [(own.id, own.reference) for own in read_samples("retrieval", "set")] == [
        ("1", {"2": 3})
    ]


def test_the_advice_on_size_knows_that_spearman_needs_more(trained_keys):
    said = warnings_of(*changed(trained_keys("similarity"), "budget=2pp", "limit=32"))
    assert "takes about 850 samples" in said[0]
