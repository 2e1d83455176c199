"""Measures what each tensor would cost in each type, and makes a variant of any choice of types."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from importlib import util
from pathlib import Path

from evalkit.errors import EvalkitError, describe_extra
from evalkit.files import digest
from evalkit.job import Job, Step, Variant
from evalkit.search.trials import Trials
from evalkit.worker.answers import Menu, Option, Survey

# Of the search's time: reading the calibration's texts, and probing the tensors one by one.
_READING_SHARE, _PROBING_SHARE = 0.35, 0.5
_MOST_PROBED_BATCHES = 8
_FLOATS = "floats"


class GgufMenu:
    """Offers llama.cpp's types for the tensors of the baseline's file."""

    def __init__(
        self, job: Job, trials: Trials, survey: Survey, batches: int, seconds: float
    ) -> None:
        if not util.find_spec("gguf"):
            raise EvalkitError(describe_extra("a GGUF file", "gguf"))
        from evalkit.quantizing.gguf_file import GgufFile

        self._step, self._out = job.baseline.parts[0], trials.folder.parent.resolve()
        self._folder = trials.folder.resolve() / "tensors"
        self.menu = trials.runner.round_tensors(
            folder=str(self._folder), batches=batches, seconds=_READING_SHARE * seconds
        )
        self._file = GgufFile(Path(self._step.options["path"]), survey["sample_hashes"])

    def build(self, types: dict[str, str], label: str) -> Variant:
        """Write the file under a hidden name, which it loses only if it is approved."""
        path = self._out / f".mix-{digest(self._folder.parent.name, types)[:10]}.gguf"
        self._file.write(path, types, self._folder)
        return Variant(label, (), runtime=self._step.with_files(path=str(path)))


class GptqMenu:
    """Offers `gptq` at 4 and at 8 bits for the layers of a torch model."""

    def __init__(
        self,
        ingredients: list[Variant],
        trials: Trials,
        survey: Survey,
        batches: int,
        seconds: float,
        show: Callable[[str], None],
    ) -> None:
        steps = [step for variant in ingredients for step in variant.steps]
        self._steps = {_name_type(step): trials.calibrated(step, survey) for step in steps}
        self._layers = {layers[0]: layers for layers in survey["tensors"]}
        self._embeddings = survey["embeddings"]
        each = _PROBING_SHARE * seconds / len(self._layers) / len(self._steps)
        probed = max(1, min(batches, _MOST_PROBED_BATCHES, int(each / survey["probed_seconds"])))
        plain = trials.runner.probe(steps=(), batches=probed)["size"]
        tensors: dict[str, list[Option]] = {}
        for number, name in enumerate(self._layers, 1):
            show(f"measuring tensor {number} of {len(self._layers)}")
            tensors[name] = [{"type": _FLOATS, "bytes": 0, "harm": 0.0}]
            for kind in self._steps:
                probe = trials.runner.probe(
                    steps=self.build({name: kind}, "").steps, batches=probed
                )
                if "error" in probe and not probe["is_misfit"]:  # as it is if `exclude` names it
                    raise EvalkitError(f"{name} with {kind}: {probe['error']}")
                if "error" not in probe:
                    saved = plain - probe["size"]
                    tensors[name].append({"type": kind, "bytes": -saved, "harm": probe["kl"]})
        # Any swap also sheds what only the published file holds, such as its header, but once.
        if len(pair := [(name, own[1]) for name, own in tensors.items() if own[1:]][:2]) == 2:
            mix = self.build({name: option["type"] for name, option in pair}, "")
            both = trials.runner.probe(steps=mix.steps, batches=probed)["size"]
            shed = both - plain - sum(option["bytes"] for _, option in pair)
            plain -= shed
            for option in (option for options in tensors.values() for option in options[1:]):
                option["bytes"] += shed
        self.menu: Menu = {"fixed_bytes": plain, "tensors": tensors}

    def build(self, types: dict[str, str], label: str) -> Variant:
        steps = []
        for kind, step in self._steps.items():
            layers = [n for name in types if types[name] == kind for n in self._layers[name]]
            if layers:
                options = {"include": layers, "embeddings": bool({*layers} & {*self._embeddings})}
                steps.append(replace(step, options=step.options | options))
        return Variant(label, tuple(steps))


def _name_type(step: Step) -> str:
    bits, group = step.options["bits"], step.options["group"]
    return f"4 bits in groups of {group}" if bits == 4 else f"{bits} bits"


@contextlib.contextmanager
def removing_files(variants: list[Variant]) -> Iterator[None]:
    """Afterwards, remove the GGUF files that these mixes still have."""
    try:
        yield
    finally:
        for step in (variant.runtime for variant in variants if variant.runtime):
            Path(step.options["path"]).unlink(missing_ok=True)
