"""Search in a corpus, by the embeddings of its documents and of a query."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from evalkit.data.retrieval import read_corpus
from evalkit.data.sample import Sample
from evalkit.errors import EvalkitError
from evalkit.gate.metrics import depth_of
from evalkit.runtimes.runtime import Runtime
from evalkit.tasks.embedding import EmbeddingTask, Pooling
from evalkit.tasks.task import Inputs, Prediction, Setting

_INDEX_BATCH = 16
# How many documents a user's own metric is shown.
_USUAL_DEPTH = 100


class Retrieval(EmbeddingTask):
    def __init__(
        self,
        setting: Setting,
        index: Literal["new", "kept"],
        pooling: Pooling,
        query_prompt: str,
        document_prompt: str,
    ) -> None:
        super().__init__(setting, pooling)
        self.index_kind, self._depth = index, depth_of(setting.metric) or _USUAL_DEPTH
        self._query_prompt = self.find_prompt(query_prompt, "query")
        self._document_prompt = self.find_prompt(document_prompt, "document", "passage", "corpus")

    def arrange(self, samples: list[Sample]) -> list[Sample]:
        path, job = Path(samples[0].input["corpus"]), self.setting.job
        documents = read_corpus(path, job.data, job.cache_dir)
        # By length, so that a batch has little padding.
        self._ids = sorted(documents, key=lambda name: (len(documents[name]), name))
        self._texts = [documents[name] for name in self._ids]
        if depth_of(self.setting.metric) >= len(self._ids):
            raise EvalkitError(f"{path} has only {len(self._ids)} documents: lower the metric's @k")
        return [
            replace(
                sample,
                cut=self.is_cut(sample.input["query"], self._query_prompt),
                variation=sample.id if _is_in_corpus(sample, documents) else None,
            )
            for sample in samples
        ]

    def prepare(self, samples: list[Sample]) -> Inputs:
        """Tokenize the queries. For a new index, add a document to each, as its speed counts."""
        queries = self.tokenize([s.input["query"] for s in samples], self._query_prompt)
        if self.index_kind == "kept":
            return {"queries": queries}
        first = int(samples[0].digest, 16) % max(1, len(self._texts) - len(samples))
        texts = self._texts[first : first + len(samples)]
        return {"queries": queries, "documents": self.tokenize(texts, self._document_prompt)}

    def ask(self, runtime: Runtime, batch: Inputs) -> Any:
        queries, *_ = (self.embed(runtime, texts) for texts in batch.values())
        return queries

    def build_index(self, probe: Callable[..., Tensor]) -> Tensor:
        starts = range(0, len(self._texts), _INDEX_BATCH)
        groups = (self._texts[start : start + _INDEX_BATCH] for start in starts)
        batches = (self.tokenize(texts, self._document_prompt) for texts in groups)
        return torch.cat([probe(self.embed, batch) for batch in batches])

    def search(self, index: Tensor, output: Tensor) -> Tensor:
        if index.shape[1] != output.shape[1]:
            raise EvalkitError(
                f"its vectors have {output.shape[1]} numbers, and the baseline's index has "
                f"{index.shape[1]}: set index=new"
            )
        return output @ index.T

    def read(self, samples: list[Sample], batch: Inputs, output: Any) -> list[Prediction]:
        predictions = []
        for sample, scores in zip(samples, output, strict=True):
            best = scores.topk(min(self._depth + 1, len(self._ids))).indices.tolist()
            ids = [self._ids[n] for n in best if self._ids[n] != sample.variation][: self._depth]
            predictions.append(Prediction(ids, finite=bool(scores.isfinite().all())))
        return predictions

    def trivial_answers(self, samples: list[Sample], *said: list[Any]) -> list[list[Any]]:
        """Answer every query with the documents that are most often relevant."""
        relevant = (s.reference or names for s, names in zip(samples, said[0], strict=True))
        uses = Counter(name for names in relevant for name in names)
        return [[[name for name, _ in uses.most_common(self._depth)]] * len(samples)]

    def work(self, samples: list[Sample], predictions: list[Prediction]) -> float:
        return len(samples) * (1 if self.index_kind == "kept" else 2)

    def describe(self) -> dict[str, Any]:
        return super().describe() | {
            "query_prompt": self._query_prompt.text,
            "document_prompt": self._document_prompt.text,
            "index": self.index_kind,
            "documents": len(self._ids),
        }


def _is_in_corpus(query: Sample, documents: dict[str, str]) -> bool:
    """Say whether the document with the query's id is the query itself, which BEIR leaves out."""
    if query.id not in documents or query.id in (query.reference or ()):
        return False
    # Queries and documents that are both numbered from 1 share ids by chance.
    return not query.id.isdigit() or query.input["query"].strip() in documents[query.id]
