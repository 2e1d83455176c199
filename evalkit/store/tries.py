"""The tries of a kernel loop. Each has a numbered folder with its answer, log and source."""

import contextlib
import itertools
import os
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal, NotRequired, TypedDict

import pydantic

from evalkit.errors import EvalkitError
from evalkit.files import digest, read_json, write_json
from evalkit.job import Job
from evalkit.migrations import tries_folder_of_format_2
from evalkit.store.identity import measured_fields, variant_content
from evalkit.usercode.dependencies import installed_package

TRY_FILE = "try.json"
Status = Literal["promising", "too_slow", "too_lossy", "broken"]
Stage = Literal["build", "layers", "model", "task"]
# How a layer differs, where the difference has no pattern.
DISTANCES = "it is near the plain layer", "it is far from the plain layer"
# Any other file that a kernel reads may be large, or hold a secret.
_SOURCES = {".py", ".c", ".cc", ".cpp", ".cxx", ".cu", ".cuh", ".h", ".hpp", ".inc", ".inl"}


@dataclass(frozen=True)
class Divergence:
    """It names the first layer whose output is wrong or, if none is, the first that differs."""

    layer: str
    kind: Literal["bug", "loss"]
    how: str
    # Relative L2, on the same input as the plain layer.
    error: float | None = None


@dataclass(frozen=True)
class LayerSpeed:
    layer: str
    # Its share of the baseline's time.
    share: float
    speedup: float


@dataclass(frozen=True)
class TryResult:
    """It holds what one try found. Its figures are estimates from practice data, and no verdict."""

    number: int = 0
    variant: str = ""
    status: Status = "broken"
    # The speedup, falling once the harm is more than `submit` could pass. 0 when broken.
    score: float = 0.0
    advice: str = ""
    # The last stage that it reached.
    stage: Stage = "build"
    speedup: float | None = None
    # From the middle half of its timings.
    speedup_low: float | None = None
    speedup_high: float | None = None
    layers: list[LayerSpeed] = field(default_factory=list)
    divergence: Divergence | None = None
    kl: float | None = None
    samples: int = 0
    # These two are in `unit`, as the budget is. Data that can approve nothing leaves no room.
    loss: float | None = None
    room_left: float | None = None
    unit: str = ""
    budget_used: float | None = None
    error: str | None = None
    # The user's own traceback, or the compiler's lines.
    details: list[str] = field(default_factory=list)
    seconds: float = 0.0
    folder: str = ""
    # The command that gives its verdict, if it is promising.
    submit: str | None = None


class ProfileRow(TypedDict):
    """Profile one op or layer type that a kernel can replace. docs/kernels.md explains the keys."""

    replaces: str
    where: list[str]
    share: float
    most_speedup: float
    layers: int
    example: str
    weights: Sequence[Sequence[int]]
    inputs: list[list[list[int]]]
    names: NotRequired[list[str]]
    starter: NotRequired[str | None]


read_try_result = pydantic.TypeAdapter(TryResult).validate_python


def read_try(path: Path) -> tuple[str, TryResult]:
    """Return the loop's title and the try, whose folder may have moved since it was written."""
    content = read_json(path)
    try:
        return str(content["title"]), read_try_result(content | {"folder": str(path.parent)})
    except (KeyError, pydantic.ValidationError):
        raise EvalkitError(f"{path} is damaged: restore it, or remove its folder") from None


class Tries:
    """It keeps the tries that can be compared: of one model, task, data, baseline and budget."""

    def __init__(self, job: Job, out: Path) -> None:
        # These two shape only a submission.
        measured = measured_fields(job) | {"timing": None, "shapes": None}
        name = f"tries-{digest(measured, job.criteria.budget)[:10]}"
        older = tries_folder_of_format_2(job, variant_content(job.baseline))
        self.path = out.absolute() / (older if (out / older).is_dir() else name)
        self._title = f"{job.task.name}: {job.model.name}, budget {job.criteria.budget}"

    def read(self) -> list[TryResult]:
        results = (read_try(path)[1] for path in self.path.glob(f"*/{TRY_FILE}"))
        return sorted(results, key=lambda result: result.number)

    def claim(self, prefix: str = "") -> tuple[int, Path]:
        """Return the next number and its new folder, even where several loops share `out`."""
        self.path.mkdir(parents=True, exist_ok=True)
        taken = (path.name.removeprefix(prefix) for path in self.path.glob(f"{prefix}[0-9]*"))
        for number in itertools.count(1 + max(map(int, filter(str.isdigit, taken)), default=0)):
            with contextlib.suppress(FileExistsError):
                (folder := self.path / f"{prefix}{number:04}").mkdir()
                break
        return number, folder

    def write(self, result: TryResult, sources: dict[Path, bytes]) -> None:
        """Store a try with its sources, which keep their relative places so that they still run."""
        root = os.path.commonpath([path.parent for path in sources] or [Path("/")])
        for path, content in sources.items():
            copy = Path(result.folder, "source", path.relative_to(root))
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(content)
        write_json(Path(result.folder, TRY_FILE), {"title": self._title} | asdict(result), 1)


def read_sources(files: Iterable[str | Path]) -> dict[Path, bytes]:
    sources = (path for path in map(Path, files) if path.suffix in _SOURCES and path.is_file())
    return {path: path.read_bytes() for path in sources if not installed_package(path)}
