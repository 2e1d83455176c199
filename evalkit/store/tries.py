"""The tries of a kernel loop. Each has a numbered folder with its answer, log and source."""

import contextlib
import itertools
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

import pydantic

from evalkit.errors import EvalkitError
from evalkit.files import digest, read_json, write_json
from evalkit.job import Job
from evalkit.store.identity import variant_content
from evalkit.usercode.dependencies import installed_package

TRY_FILE = "try.json"
Status = Literal["promising", "too_slow", "too_lossy", "broken"]
Stage = Literal["build", "layers", "model", "task"]
# Any other file that a kernel reads may be large, or hold a secret.
_SOURCES = {".py", ".c", ".cc", ".cpp", ".cxx", ".cu", ".cuh", ".h", ".hpp", ".inc", ".inl"}


@dataclass(frozen=True)
class Divergence:
    """The first layer whose output is wrong or, if none is, the first that differs."""

    layer: str
    kind: Literal["bug", "loss"]
    how: str
    # Relative L2, on the same input as the plain layer.
    error: float | None = None


@dataclass(frozen=True)
class LayerSpeed:
    layer: str
    # Of the baseline's time.
    share: float
    speedup: float


@dataclass(frozen=True)
class Attempt:
    """What one try found. Its figures are estimates from practice data, and no verdict."""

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
    # These two are in `unit`, as the budget is.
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


read_attempt = pydantic.TypeAdapter(Attempt).validate_python


def read_try(path: Path) -> tuple[str, Attempt]:
    """Its loop's title, and the try. The folder may have moved since."""
    content = read_json(path)
    try:
        return str(content["title"]), read_attempt(content | {"folder": str(path.parent)})
    except (KeyError, pydantic.ValidationError):
        raise EvalkitError(f"{path} is damaged: restore it, or remove its folder") from None


class Tries:
    """Those that can be compared: on one model, task, data set, baseline and budget."""

    def __init__(self, job: Job, out: Path) -> None:
        model, data = job.model, job.data
        name = digest(
            [asdict(job.task), job.metric, job.batch_size, job.criteria.budget, job.threads],
            [model.fingerprint, model.dtype, model.device, model.attention],
            [data.fingerprint, data.limit, data.seed, data.search_share],
            [variant_content(job.baseline), job.guards_loops],
            [job.metric_hash, model.model_args, job.backend],
        )
        self.path = out.absolute() / f"tries-{name[:10]}"
        self._title = f"{job.task.name}: {model.name}, budget {job.criteria.budget}"

    def read(self) -> list[Attempt]:
        found = (read_try(path)[1] for path in self.path.glob(f"*/{TRY_FILE}"))
        return sorted(found, key=lambda attempt: attempt.number)

    def claim(self, prefix: str = "") -> tuple[int, Path]:
        """The next number and its new folder, even where several loops share `out`."""
        self.path.mkdir(parents=True, exist_ok=True)
        taken = (path.name.removeprefix(prefix) for path in self.path.glob(f"{prefix}[0-9]*"))
        for number in itertools.count(1 + max(map(int, filter(str.isdigit, taken)), default=0)):
            with contextlib.suppress(FileExistsError):
                (folder := self.path / f"{prefix}{number:04}").mkdir()
                break
        return number, folder

    def write(self, attempt: Attempt, sources: dict[Path, bytes]) -> None:
        """The sources keep their places relative to each other, so that they run from there."""
        root = os.path.commonpath([path.parent for path in sources] or [Path("/")])
        for path, content in sources.items():
            copy = Path(attempt.folder, "source", path.relative_to(root))
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(content)
        write_json(Path(attempt.folder, TRY_FILE), {"title": self._title} | asdict(attempt), 1)


def read_sources(files: Any) -> dict[Path, bytes]:
    own = (path for path in map(Path, files) if path.suffix in _SOURCES and path.is_file())
    return {path: path.read_bytes() for path in own if not installed_package(path)}
