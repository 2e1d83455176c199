"""What every swap shares: selecting layers by globs, and reporting what it covered.

A swap is a function `(model, **options) -> Coverage`. It changes the instance that it is given,
never a class or a global, and never a weight in place: the baseline shares them.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any

from torch import nn
from torch.compiler import is_compiling

from evalkit.swaps.errors import MisfitError

Kernel = Callable[..., Any]
WHOLE_MODEL = "the whole model"
# In an option's annotation: one value, or none, stands for a list.
ONE_OR_MANY = "one or many"
Globs = Annotated[list[str], ONE_OR_MANY]
Indices = Annotated[list[int], ONE_OR_MANY]


@dataclass(frozen=True)
class Range:
    """Gives an option's least and greatest values, in its annotation."""

    least: float
    most: float | None = None


@dataclass(frozen=True)
class Context:
    """Holds what a swap gets beside its options, if it has a parameter named `context`."""

    backend: str = "auto"
    # Runs a model on the samples that were kept apart from the verdict.
    calibrate: Callable[[nn.Module], None] | None = None
    # Which kernel serves each shape. A shape that is not listed is timed, and added. `gptq` adds a
    # hash of its weights.
    choices: dict[str, str] = field(default_factory=dict)
    # Wraps a user's kernel in the probes that catch cheats. With `in_place=True`, the kernel may
    # overwrite an input that it returns.
    guard: Callable[..., Kernel] = lambda kernel, **_: kernel
    # A folder that stands for this swap on these samples, where a long calibration keeps its work.
    kept: Path | None = None
    # Hashes of those samples. A saved calibration holds them, so that no approval judges on them.
    sample_hashes: Sequence[str] = ()
    # Names a stage of that work, which may then take longer than `timeout`.
    report: Callable[[str], None] = lambda stage: None


@dataclass
class CallCounter:
    """Counts calls outside the module, as setting an attribute on one costs microseconds."""

    calls: int = 0

    def count(self, *_: Any) -> None:
        # Compiled code that read the counter would be compiled again for each of its values.
        self.calls = 1 if is_compiling() else self.calls + 1


@dataclass
class Coverage:
    """Reports what a swap changed, and counts the calls of each changed module."""

    counters: dict[str, CallCounter] = field(default_factory=dict)
    # Changed modules that lie inside those, and are not counted.
    inner: list[str] = field(default_factory=list)
    # The number of weights that it replaced or removed, where that makes sense.
    weights: int | None = None
    notes: list[str] = field(default_factory=list)
    # Why it may not be judged or shipped on the selected layers. They can still be checked.
    misfit: str | None = None
    # Set by a swap that hands back another object than the one that it was given.
    model: nn.Module | None = None
    # It compiles or tunes on meeting a new shape, which must not happen on the clock.
    compiles: bool = False
    # It replays recorded calls, so hooks on the layers inside them cannot time anything.
    skips_hooks: bool = False
    # Its float32 matmuls round as TF32 does.
    tf32: bool = False
    # What it keeps on the device between calls, beside weights.
    kept_bytes: Callable[[], int] = int

    def add(self, name: str) -> CallCounter:
        return self.counters.setdefault(name, CallCounter())

    def take_calls(self) -> list[int]:
        """Return each module's number of calls, and reset the counters."""
        calls = [counter.calls for counter in self.counters.values()]
        for counter in self.counters.values():
            counter.calls = 0
        return calls


def is_untouched(layer: nn.Module) -> bool:
    """Say whether no swap has given the layer a forward or a hook."""
    return "forward" not in vars(layer) and not hooks_of(layer)


def hooks_of(layer: nn.Module) -> list[Kernel]:
    return [*layer._forward_pre_hooks.values(), *layer._forward_hooks.values()]


def matches(name: str, glob: str) -> bool:
    """Match a glob against any run of a module's dotted path: `fc1`, `encoder`, `layers.0.*`."""
    return any(fnmatchcase(name, form.format(glob)) for form in ("{}", "*.{}", "{}.*", "*.{}.*"))


def outermost(names: Iterable[str]) -> list[str]:
    """Return the names that lie inside none of the others. The model's own name is empty."""
    unique = dict.fromkeys(names)
    return [name for name in unique if not any(outer in unique for outer in parents_of(name))]


def parents_of(name: str) -> list[str]:
    """Return the names of the modules around this one, the nearest first."""
    parts = name.split(".") if name else []
    return [".".join(parts[:end]) for end in reversed(range(len(parts)))]


def select(
    model: nn.Module, names: Sequence[str], kind: str, include: list[str], exclude: list[str]
) -> list[str]:
    """Return the names that the globs pick. A glob that matches nothing is a typo, and raises.

    `exclude` may match any layer of the model, as an earlier swap may have taken those it means.
    """
    if not names:
        raise MisfitError(f"it matches nothing: this model has no {kind} left to swap")
    examples = ", ".join(dict.fromkeys([names[0], names[len(names) // 2], names[-1]]))
    for option, globs, others in (("include", include, ()), ("exclude", exclude, _layers(model))):
        matchable = [*names, *others] if globs else []
        for glob in globs:
            if not any(matches(name, glob) for name in matchable):
                raise MisfitError(
                    f"{option}={glob} matches no {kind}; they have names such as {examples}"
                )
    picked = [
        name
        for name in names
        if (not include or any(matches(name, glob) for glob in include))
        and not any(matches(name, glob) for glob in exclude)
    ]
    if not picked:
        raise MisfitError(f"it matches nothing: exclude removes every {kind}")
    return picked


def replace_layer(model: nn.Module, name: str, new: nn.Module) -> None:
    """Replace a layer, and remember its parts, which a later `exclude` may still name."""
    vars(new)["evalkit_replaced"] = [*_layers(model.get_submodule(name))]
    model.set_submodule(name, new)


def _layers(model: nn.Module) -> Iterator[str]:
    """Yield every layer's name, and those of the parts that `replace_layer` took out."""
    for name, layer in model.named_modules(remove_duplicate=False):
        parts = getattr(layer, "evalkit_replaced", ())
        yield from filter(None, [name, *(f"{name}.{part}".lstrip(".") for part in parts)])


def find_modules(
    model: nn.Module,
    wanted: Callable[[nn.Module], bool],
    kind: str,
    include: list[str],
    exclude: list[str],
) -> dict[str, Any]:
    layers = {n: m for n, m in model.named_modules(remove_duplicate=False) if n and wanted(m)}
    return {name: layers[name] for name in select(model, list(layers), kind, include, exclude)}
