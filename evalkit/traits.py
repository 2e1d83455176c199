"""What a built-in variant declares about itself, under `declares` in its YAML file."""

import functools
import glob
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any, Literal

import yaml

BUILT_IN = Path(str(resources.files("evalkit_conf")))


@dataclass(frozen=True)
class Calibration:
    """A swap that learns from samples declares this. Its option `calibration` says how many."""

    # A function `save(model, context, path, options)` that calibrates, and writes what it learnt.
    save: str
    # The option that names such a file, which the swap then reads in place of calibrating.
    file: str
    # The option without which it does not calibrate, if there is one.
    switch: str | None = None
    # If not, every swap that saves by this function can share one file.
    reads_options: bool = True


@dataclass(frozen=True)
class Traits:
    kind: Literal["swap", "checkpoint", "runtime"] = "swap"
    # What it takes over. In a search, two swaps of one role exclude each other in a block.
    role: str | None = None
    # Selecting only some blocks would make it another swap, or no swap at all.
    whole_model: bool = False
    # It changes the process for good, so it needs a fresh worker.
    taints_process: bool = False
    # It changes nothing but rounding.
    exact: bool = False
    # It takes what the other swaps leave, so it is applied after them wherever it is written.
    goes_last: bool = False
    stops_loops: bool = False
    # A runtime that decodes by itself, where the loop guard cannot reach.
    decodes: bool = False
    # A runtime that samples by noise of its own, which the other side cannot share.
    draws_noise: bool = False
    # A runtime that has no use for the model's weights.
    brings_weights: bool = False
    # A runtime in another process, which evalkit neither loads nor sees into.
    remote: bool = False
    # It rounds as a format would, and computes in floats, so it has no speed.
    simulates: bool = False
    # The size of a weight in the copy of the model that it makes.
    bytes_per_weight: float = 0
    # The option that names the user's code, those that name files, and others that are text.
    code: str | None = None
    files: Sequence[str] = ()
    text: Sequence[str] = ()
    # Files that belong to those files, by globs of what they add to the name.
    companions: Sequence[str] = ()
    calibration: Calibration | None = None
    # Installed packages whose versions an approval rests on.
    packages: Sequence[str] = ()

    def companions_of(self, path: Path) -> list[Path]:
        globs = (glob.escape(path.name) + ending for ending in self.companions)
        return [
            file for names in globs for file in sorted(path.parent.glob(names)) if file.is_file()
        ]


@dataclass(frozen=True)
class BuiltInVariant:
    name: str
    defaults: dict[str, Any]
    traits: Traits


@functools.cache
def built_in_variants() -> dict[str, BuiltInVariant]:
    """Return the built-in variants, keyed by the code that each one runs."""
    variants = {}
    for file in sorted((BUILT_IN / "variant").glob("*.yaml")):
        for entry in yaml.safe_load(file.read_bytes()).values():
            target, declared = entry.pop("swap"), entry.pop("declares", {})
            if "calibration" in declared:
                declared["calibration"] = Calibration(**declared["calibration"])
            variants[target] = BuiltInVariant(file.stem, entry, Traits(**declared))
    return variants
