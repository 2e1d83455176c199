"""Image classification."""

import json
import re
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers

from evalkit.data.images import read_image
from evalkit.data.parts import label_key
from evalkit.data.sample import Sample
from evalkit.errors import EvalkitError
from evalkit.gate.metrics import depth_of
from evalkit.scoring.counters import guessing_score
from evalkit.tasks.labels import Classifier, list_some, name_labels, read_classes
from evalkit.tasks.task import Inputs, Setting

# The WordNet offsets of ImageNet's 1,000 classes, in their order (Deng et al. 2009).
_IMAGENET_IDS = Path(__file__).with_name("imagenet_ids.json")


class Image(Classifier):
    model_class = transformers.AutoModelForImageClassification
    unit = "images"

    def __init__(self, setting: Setting, labels: list[Any] | None) -> None:
        super().__init__(setting)
        config = setting.load(transformers.AutoConfig)
        self._processor = setting.load(transformers.AutoImageProcessor)
        self._names = [*map(str, labels or (name for _, name in sorted(config.id2label.items())))]
        uses = Counter(map(label_key, self._names))  # ImageNet has two cranes
        unique = [f"{n} ({i})" if uses[label_key(n)] > 1 else n for i, n in enumerate(self._names)]
        self.classes, self.depth = read_classes(config, unique), depth_of(setting.metric)
        self._keys = {*map(label_key, self.classes)}
        if self.depth >= len(self.classes):
            raise EvalkitError(f"with {len(self.classes)} classes, top5 cannot fail: use accuracy")

    def arrange(self, samples: list[Sample]) -> list[Sample]:
        if samples[0].reference is None:
            return samples
        samples = [replace(s, reference=self._clean_label(s.reference)) for s in samples]
        labels = [sample.reference for sample in samples]
        self.chance = guessing_score(self.setting.metric, labels)
        aliases, count = self._aliases(), len(set(labels))
        if set(labels) == {*map(str, range(count))} and 1 < count <= len(self.classes) / 2:
            raise EvalkitError(
                f"the data's labels (0 to {count - 1}) seem to number classes of its own, and "
                f"not the model's ({list_some(self.classes)}): label it by names or WordNet ids"
            )
        if count == 1 and labels[0] not in aliases and not labels[0].isdigit():
            raise EvalkitError(
                f"every image has the label {labels[0]}, which the model lacks. If that is just "
                "their folder, give data= a list with a file and its label on each line, or set "
                "reference=baseline"
            )
        if ambiguous := [label for label in set(labels) if len(aliases.get(label, ())) > 1]:
            label = min(ambiguous)
            raise EvalkitError(
                f"the label {label} may be {' or '.join(map(repr, aliases[label]))}: "
                "write one of these, or label by numbers or WordNet ids"
            )
        return name_labels(samples, self.classes, {key: names[0] for key, names in aliases.items()})

    def prepare(self, samples: list[Sample]) -> Inputs:
        images = (read_image(sample.input["image"]) for sample in samples)
        # One at a time, since a photograph is far larger than what the model takes.
        parts = [self._processor(image, return_tensors="pt") for image in images]
        return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}

    def trivial_answers(self, samples: list[Sample], *said: list[Any]) -> list[list[Any]]:
        if not self.depth:
            return super().trivial_answers(samples, *said)
        counts = Counter(s.reference or best[0] for s, best in zip(samples, said[0], strict=True))
        return [[[name for name, _ in counts.most_common(self.depth)]] * len(samples)]

    def _clean_label(self, label: str) -> str:
        """Reduce a label such as n01440764-tench or Gordon_setter to an id or a plain name."""
        if (key := label_key(label)) in self._keys:
            return key
        wordnet = re.match(r"n\d{8}(?![a-z\d])", key)
        return wordnet[0] if wordnet else key.replace("_", " ")

    def _aliases(self) -> dict[str, list[str]]:
        """Map each other way to write a label to the classes that it may mean."""
        aliases: dict[str, list[str]] = defaultdict(list)
        for name, class_name in zip(self._names, self.classes, strict=True):
            for synonym in {label_key(part).replace("_", " ") for part in name.split(",")}:
                aliases[synonym].append(class_name)
        firsts = [label_key(name.partition(",")[0]) for name in self._names]
        # A name that leads one class means that class, even if another lists it too.
        by_first_name: dict[str, list[str]] = defaultdict(list)
        for first, class_name in zip(firsts, self.classes, strict=True):
            by_first_name[first].append(class_name)
        aliases |= by_first_name
        ids = json.loads(_IMAGENET_IDS.read_bytes())
        if firsts[-len(ids) :][:2] == ["tench", "goldfish"]:  # some put a background class first
            pairs = zip(ids, self.classes[-len(ids) :], strict=False)
            aliases |= {f"n{number:08}": [class_name] for number, class_name in pairs}
        return dict(aliases) | {label_key(class_name): [class_name] for class_name in self.classes}
