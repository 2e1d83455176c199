"""Everything that is checked before measurements are written down."""

import sys

# Only what has been imported can be watched, and a model may load after the snapshot is taken.
import transformers.modeling_utils  # noqa: F401
from torch import nn

from evalkit.errors import EvalkitError
from evalkit.guards.snapshots import ProcessSnapshot, WeightSnapshot
from evalkit.measure.interpreter import (
    NEVER_LAUNCHED,
    Launches,
    reaches_interpreter,
    watch_interpreter,
)
from evalkit.measure.side import Side
from evalkit.usercode.targets import load_target


class Monitor:
    """Notices a variant that cheats, or is interpreted. Make it before its code is imported."""

    def __init__(self, has_user_code: bool) -> None:
        watch_interpreter()
        self.sides: list[Side] = []
        self._launches, self._finished = Launches.count, Launches.finished
        self._weights: WeightSnapshot | None = None
        self._snapshots = [ProcessSnapshot()] if has_user_code else []
        self._inspected: set[type] = set()

    def watch_weights(self, model: nn.Module) -> None:
        """Take a snapshot of the weights that both sides will use."""
        self._weights = WeightSnapshot(model)

    def watch_classes(self, model: nn.Module) -> None:
        """Take a snapshot of the classes of a model that has just been loaded."""
        if self._snapshots and type(model) not in self._inspected:
            self._inspected.add(type(model))
            self._snapshots.append(ProcessSnapshot(model))

    @property
    def interpreted(self) -> bool:
        """Return whether anything has run whose time says nothing of a real kernel's."""
        return Launches.count > self._launches or self.simulated

    @property
    def simulated(self) -> bool:
        return any(
            side.variant.is_simulated or side.builder.unpacking.is_unpacked for side in self.sides
        )

    @property
    def only_unpacked(self) -> bool:
        """Return whether an unpacked checkpoint is all that keeps the job from having a speed."""
        simulates = any(side.variant.is_simulated for side in self.sides)
        return self.simulated and not simulates and Launches.count == self._launches

    @property
    def can_stall(self) -> bool:
        """Return whether a new shape may make a side compile, tune or plan, as on any GPU."""
        if self.sides[0].on_gpu or (self._snapshots and _dynamo_has_compiled()):
            return True
        return any(coverage.compiles for side in self.sides for coverage in side.coverages)

    def refuse_fallback(self, variant: Side) -> None:
        """Raise if a launcher skipped its kernel, as on a CPU, on small inputs or on an error."""
        kernels = variant.variant.user_code
        if Launches.finished == self._finished and any(
            reaches_interpreter(load_target(kernel)) for kernel in kernels
        ):
            raise EvalkitError(
                f"{NEVER_LAUNCHED}: launch it on any device, or set backend=torch if the fallback "
                "is what you ship"
            )

    def refuse_same_served_model(self) -> None:
        """Raise if both sides ask the same served model. Both must be built."""
        baseline, variant = (side.runner.runtime.served for side in self.sides)
        if baseline and baseline == variant:
            raise EvalkitError(
                f"both sides are {baseline[-1]} at {baseline[0]}, so nothing can differ: give "
                "each side its own url, or its own name"
            )

    def check_process(self) -> None:
        """Raise if the process was tampered with. This is quick enough for every batch."""
        for snapshot in self._snapshots:
            snapshot.check()

    def check(self) -> None:
        """Raise if the process or the weights were tampered with, or a kernel fails its replay."""
        self.check_process()
        if self._weights:
            self._weights.check()
        for side in self.sides:
            for guard in side.builder.guards:
                side.use_imports()
                guard.replay()


def _dynamo_has_compiled() -> bool:
    dynamo = sys.modules.get("torch._dynamo.utils")
    return bool(dynamo and dynamo.counters["stats"]["unique_graphs"])
