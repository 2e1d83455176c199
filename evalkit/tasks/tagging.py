"""Named entities, from a tag for each word. They are read as conlleval and seqeval read them."""

import bisect
import itertools
import re
from dataclasses import replace
from typing import Any

import torch
import transformers

from evalkit.data.parts import label_key
from evalkit.data.rows import shorten
from evalkit.data.sample import BadRowError, Sample
from evalkit.errors import EvalkitError
from evalkit.runtimes.runtime import Forward, Runtime
from evalkit.tasks.labels import list_some, read_classes, respell
from evalkit.tasks.task import Inputs, Prediction, Setting
from evalkit.tasks.text import TextTask, arrange_each

_FEW_ROWS = 4
_TAG = re.compile(r"O|[BIESLU]-.+")


class Tagging(TextTask):
    model_class = transformers.AutoModelForTokenClassification
    unit = "words"

    def __init__(
        self, setting: Setting, labels: list[Any] | None, tag_names: list[str] | None
    ) -> None:
        super().__init__(setting)
        self._tags = [tag.upper() for tag in read_classes(self.config, labels)]
        if not all(map(_TAG.fullmatch, self._tags)):
            raise EvalkitError(
                f"the model's tags ({list_some(self._tags)}) are not such as O, B-PER and I-PER: "
                "name them in order with labels=[...]"
            )
        self._tags_by_number = {str(number): name for number, name in enumerate(tag_names or ())}
        self._max_length = min(self.max_tokens, self.tokenizer.model_max_length)

    def arrange(self, samples: list[Sample]) -> list[Sample]:
        if len(samples) > _FEW_ROWS and all(len(sample.input["words"]) == 1 for sample in samples):
            raise EvalkitError(
                "each row has one word: give each a sentence's list of words, or use CoNLL's "
                "columns, with no header and a blank line after each sentence"
            )
        if samples[0].reference is not None:
            samples = [replace(s, reference=[*map(self._name_tag, s.reference)]) for s in samples]
            given = sorted({tag for sample in samples for tag in sample.reference})
            kinds = {tag[2:] for tag in self._tags}
            if foreign := [tag for tag in given if not _TAG.fullmatch(tag) or tag[2:] not in kinds]:
                remedy = "fix them, or rename the model's in order with labels=[...]"
                if foreign[0].isdigit():  # a set and a model seldom number their tags alike
                    remedy = "say what the numbers stand for, as in tag_names=[O,B-PER,I-PER]"
                raise EvalkitError(
                    f"the data's tags ({list_some(dict.fromkeys(foreign + given))}) are not the "
                    f"model's ({list_some(self._tags)}): {remedy}"
                )
        return arrange_each(samples, self._arrange)

    def match(self, baseline: Any) -> None:
        self._tags = respell(self._tags, baseline._tags)

    def prepare(self, samples: list[Sample]) -> Inputs:
        rows = [sample.input["encoded"] for sample in samples]
        return dict(self.tokenizer.pad(rows, return_tensors="pt"))

    def ask(self, runtime: Runtime, batch: Inputs) -> Any:
        return runtime.forward(Forward(batch))[0].cpu()

    def read(self, samples: list[Sample], batch: Inputs, output: Any) -> list[Prediction]:
        predictions = []
        for sample, logits in zip(samples, output, strict=True):
            words, starts = sample.input["words"], sample.input["starts"]
            best = logits.argmax(dim=-1).tolist()
            tags = [self._tags[best[starts[n]]] if n in starts else "O" for n in range(len(words))]
            finite = bool(torch.isfinite(logits[[*starts.values()]]).all())
            predictions.append(Prediction(find_entities(words, tags), finite=finite))
        return predictions

    def work(self, samples: list[Sample], predictions: list[Prediction]) -> float:
        return sum(len(sample.input["words"]) for sample in samples)

    def describe(self) -> dict[str, Any]:
        return {"classes": self._tags, "max_length": self._max_length}

    def _name_tag(self, tag: str) -> str:
        return self._tags_by_number.get(label_key(tag), tag).strip().upper()

    def _arrange(self, sample: Sample) -> Sample:
        """Tokenize a sentence, and find each word's first token, whose tag the word takes."""
        words, tags = sample.input["words"], sample.reference
        if tags is not None and len(tags) != len(words):
            raise BadRowError(f"{len(words)} words have {len(tags)} tags")
        # Some tokenizers tell a word's start by the space before it.
        text, word_ends = " ".join(words), [*itertools.accumulate(len(word) + 1 for word in words)]
        encoded = self.tokenizer(text, truncation=True, max_length=self._max_length)
        starts: dict[int, int] = {}
        for place in range(len(encoded.input_ids)):
            if (span := encoded.token_to_chars(place)) and span.end:
                starts.setdefault(bisect.bisect_left(word_ends, span.end + 1), place)
        return replace(
            sample,
            input={"words": words, "starts": starts, "encoded": dict(encoded)},
            reference=tags and find_entities(words, tags),
            length=len(encoded.input_ids),
            cut=len(encoded.input_ids) == self._max_length and len(words) - 1 not in starts,
            shown=shorten(text),
        )


def find_entities(words: list[str], tags: list[str]) -> list[str]:
    """Return each entity as its kind, the number of its first word, and its words."""
    spans: list[tuple[str, int, list[str]]] = []
    for number, (before, tag) in enumerate(itertools.pairwise(["O", *tags])):
        if tag[0] in "IEL" and before[0] in "BI" and before[2:] == tag[2:]:
            spans[-1][2].append(words[number])
        elif tag != "O":
            spans.append((tag[2:], number + 1, [words[number]]))
    return [f"{kind} at {first}: {' '.join(entity)}" for kind, first, entity in spans]
