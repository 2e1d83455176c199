"""What `approval.json` holds, and how it is written and read. docs/formats.md describes it."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import pydantic

from evalkit.approval.pins import Dataset, Weights
from evalkit.config.policy import Policy
from evalkit.errors import EvalkitError
from evalkit.files import FORMAT_VERSION, check_version, digest, write_text
from evalkit.gate.decision import Criteria
from evalkit.gate.verdict import LENGTH_FIGURES, LOSS_FIGURES, SPEED_FIGURES, Judgement, Verdict
from evalkit.migrations import upgrade_check
from evalkit.usercode.dependencies import Dependencies

RECORDED_FIGURES = (
    *LOSS_FIGURES, *SPEED_FIGURES, *LENGTH_FIGURES,
    "memory", "size", "accuracy_verdict", "confidence",
)  # fmt: skip
_MAX_BYTES = 1 << 28


@dataclass(frozen=True)
class Asked:
    """Holds what the user asked for, which is enough to compose the job again."""

    # Where the command ran.
    folder: str
    config_dir: str | None
    config_name: str | None
    keys: dict[str, Any]


@dataclass(frozen=True)
class Check:
    """Holds the result of one model and task on one device, and all that it rests on."""

    name: str
    verdict: Verdict
    reason: str
    figures: dict[str, Any]
    criteria: Criteria
    method_version: int
    machine: dict[str, Any]
    kernel: dict[str, str]
    other_code: dict[str, str]
    weights: list[Weights]
    data: Dataset
    asked: Asked
    config: dict[str, Any]
    # None if the job failed.
    evidence: dict[str, Any] | None
    # The versions of the built-in task, scorers and swaps.
    versions: dict[str, int] = field(default_factory=dict)
    # What users' code read, by the names that `pin_dependencies` gives.
    dependencies: Dependencies = field(default_factory=Dependencies)
    # Which attempt it was since the last approval on its data, and its share of the error rate.
    attempt: int | None = None
    share: float = 1.0
    # How many other variants `run` had shown on its samples, and not rejected.
    rivals: int = 0
    # Was the guard against loops part of what was judged?
    stop_loops: bool = False
    # Identifies the baseline's weights in memory, for `apply`.
    signature: list[str] = field(default_factory=list)
    # The class of transformers that loaded them, which `export` loads them with too.
    model_class: str | None = None
    # The kernel that timing chose for each shape, which `apply` and `export` replay.
    choices: dict[str, str] = field(default_factory=dict)
    # The arguments of `generate` that were judged, which `apply` makes the model's defaults.
    decoding: dict[str, Any] = field(default_factory=dict)

    @property
    def key(self) -> str:
        """Return the hash under which this machine caches where the check's outside files are."""
        data, weights = asdict(self.data), [*map(asdict, self.weights)]
        for pinned in (data, *weights):  # format 1 has none of these, and its key must stay
            pinned.pop("sha256")
        return digest(self.name, self.kernel, data, weights)

    @property
    def judgement(self) -> Judgement:
        stored = {name: self.figures[name] for name in RECORDED_FIGURES if name in self.figures}
        return Judgement(self.verdict, self.reason, **stored)

    @property
    def device(self) -> str:
        return str(self.machine.get("device_name", "no device"))


@dataclass(frozen=True)
class Approval:
    variant: str
    verdict: Verdict
    reason: str
    policy: Policy | None
    checks: list[Check]


def write_record(path: Path, record: Approval, like: Path | None = None) -> None:
    content = _normalize(asdict(record))
    sealed = {"format_version": FORMAT_VERSION, **content, "checksum": digest(content)}
    write_text(path, _dump(sealed, "") + "\n", like)


def read_record(path: Path) -> tuple[Approval, bool]:
    """Return the record, and whether its checksum holds, as it still does after reformatting."""
    if not path.is_file():
        raise EvalkitError(f"{path} is not a file: give the approval.json that `approve` wrote")
    if path.stat().st_size > _MAX_BYTES:
        raise EvalkitError(f"{path} is over 256 MiB, so it is no approval record: give one")
    try:
        content = _normalize(json.loads(path.read_bytes()))
        check_version(version := content.pop("format_version"), path)
        checksum_holds = content.pop("checksum", None) == digest(content)
        for check in content["checks"]:
            upgrade_check(check, version)
        record = pydantic.TypeAdapter(Approval).validate_python(content)
        if not record.checks:
            raise ValueError
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise EvalkitError(
            f"{path} is damaged, or is no approval record: restore it, or approve again"
        ) from None
    return record, checksum_holds


def _normalize(value: Any) -> Any:
    """Turn whole floats into integers, which are shorter, as other JSON tools do too."""
    if isinstance(value, dict):
        return {str(key): _normalize(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_normalize(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _dump(value: Any, indent: str) -> str:
    """Return JSON that is indented for a readable diff, with each table of numbers on one line."""
    inner = f"{indent} "
    if isinstance(value, dict) and value:
        lines = [f"{inner}{json.dumps(key)}: {_dump(item, inner)}" for key, item in value.items()]
        return "{\n" + ",\n".join(lines) + f"\n{indent}}}"
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return "[\n" + ",\n".join(inner + _dump(item, inner) for item in value) + f"\n{indent}]"
    return json.dumps(value, separators=(",", ":"), allow_nan=False)
