"""A job: everything that a worker needs to turn one variant into one result folder."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from evalkit.errors import EvalkitError, UsageError
from evalkit.files import digest, digest_remembered, files_in
from evalkit.gate.decision import Criteria
from evalkit.gate.metrics import EVALUATE, HARNESS, METRICS
from evalkit.tags import (
    CRITERION,
    FOUND,
    LOCAL,
    MACHINE,
    MEASUREMENT,
    RUN,
    Tag,
    field_tags,
    select_fields,
)
from evalkit.traits import Traits, built_in_variants
from evalkit.usercode.targets import source_hash

Count = Annotated[int, Field(gt=0)]
# What the reference column holds. A stream has none: its rows are one text, in their order.
AnswerKind = Literal["text", "texts", "label", "choice", "number", "tags", "documents", "stream"]
SideName = Literal["baseline", "variant"]
SIDES: tuple[SideName, SideName] = ("baseline", "variant")
GGUF = "evalkit.runtimes.gguf:Gguf"


def is_built_in(target: str) -> bool:
    return target.startswith(("evalkit.swaps.", "evalkit.tasks.", "evalkit.runtimes."))


@dataclass(frozen=True)
class Step:
    """A step is one swap, or a runtime, with its options."""

    name: Annotated[str, LOCAL]
    swap: Annotated[str, MEASUREMENT]
    options: Annotated[dict[str, Any], MEASUREMENT]
    # The user's code that this step runs, as `file.py:name` or a dotted path.
    user_code: Annotated[str | None, MEASUREMENT | FOUND] = None
    user_code_hash: Annotated[str | None, MEASUREMENT | FOUND] = None
    # A hash for each option that names a file.
    file_hashes: Annotated[dict[str, str], MEASUREMENT | FOUND] = field(default_factory=dict)

    @property
    def traits(self) -> Traits:
        built_in = built_in_variants().get(self.swap)
        return built_in.traits if built_in else Traits()

    @property
    def files(self) -> list[Path]:
        return [path for name in self.file_hashes for path in self.files_of(name)]

    @property
    def calibration(self) -> Any:
        """Return how many samples it wants to calibrate on, which the verdict then leaves out."""
        declared = self.traits.calibration
        if declared is None or self.options.get(declared.file):
            return 0
        is_on = declared.switch is None or self.options.get(declared.switch) is not None
        return (self.options.get("calibration") or 0) if is_on else 0

    def files_of(self, option: str) -> list[Path]:
        """Return the files at the path that an option names, and their companion files."""
        path = Path(self.options[option])
        return [*files_in(path), *self.traits.companions_of(path)]

    def changed_files(self) -> list[str]:
        """Return the declared files that exist and have changed. A user's swap is traced."""
        files = {name: self.options[name] for name in self.traits.files if name in self.file_hashes}
        here = {name: path for name, path in files.items() if Path(path).exists()}
        now = self.with_files(**here).file_hashes
        return [path for name, path in here.items() if now[name] != self.file_hashes[name]]

    def with_files(self, **paths: str) -> "Step":
        """Return a copy with these options set to these files, hashed as they are now."""
        step = replace(self, options=self.options | paths)
        hashes = {name: "".join(map(digest_remembered, step.files_of(name))) for name in paths}
        return replace(step, file_hashes=self.file_hashes | hashes)


def refuse_edited(steps: Iterable[Step]) -> None:
    """Raise if a step's files changed, as the result would be stored under their old hashes."""
    for step in steps:
        if step.user_code and source_hash(step.user_code) != step.user_code_hash:
            raise EvalkitError(f"{step.user_code} was edited during the run: run it again")
        changed = step.changed_files()
        if changed:
            raise EvalkitError(f"{changed[0]} changed during the run: run it again")


@dataclass(frozen=True)
class Model:
    name: Annotated[str, LOCAL]
    revision: Annotated[str | None, LOCAL]
    dtype: Annotated[Literal["auto", "float32", "float16", "bfloat16"], MEASUREMENT]
    # Equal GPUs share a baseline, so `baseline_id` takes only the kind of device.
    device: Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$"), MEASUREMENT | MACHINE | RUN]
    attention: Annotated[str | None, MEASUREMENT]
    folder: Annotated[str, LOCAL | FOUND] = ""
    fingerprint: Annotated[str, MEASUREMENT | FOUND] = ""
    trust_remote_code: Annotated[bool, LOCAL] = False
    # More arguments for from_pretrained.
    model_args: Annotated[dict[str, Any], MEASUREMENT] = field(default_factory=dict)
    # It brings Python files of its own, and may run them.
    has_code: Annotated[bool, MEASUREMENT | FOUND] = False

    @property
    def keys(self) -> dict[str, Any]:
        """Return the keys that would load it again, on any device."""
        settings = select_fields(self, lambda tag: not tag & (FOUND | MACHINE))
        return {"model": settings.pop("name")} | settings


@dataclass(frozen=True)
class Provenance:
    """It says what a variant was judged on, as a record or a winner of format 2 tells it.

    A winner of today has only `searched` and `record`.
    """

    model: str
    # As `sign_weights` gives it. Format 1 has none.
    signature: list[str]
    # Hashes of the samples that the search used.
    searched: list[str]
    # As in a record: the kernels that timing chose, and the arguments of `generate`.
    choices: dict[str, str] = field(default_factory=dict)
    decoding: dict[str, Any] = field(default_factory=dict)
    # The keys that loaded the model, and `backend`.
    keys: dict[str, Any] = field(default_factory=dict)
    # Its `device`, `device_name` and `cpu_flags`.
    machine: dict[str, Any] = field(default_factory=dict)
    # A hash of each of the checkpoint's files, and the variant's `content` when it was judged.
    files: dict[str, str] = field(default_factory=dict)
    content: str = ""
    # The path of a winner's record.
    record: str = ""


@dataclass(frozen=True)
class Variant:
    """A variant is what one side runs: weights, and on them swaps or another runtime than torch."""

    label: Annotated[str, MEASUREMENT | FOUND]
    steps: tuple[Step, ...]
    # Loaded in place of the job's model.
    checkpoint: Model | None = None
    provenances: Annotated[tuple[Provenance, ...], LOCAL | FOUND] = ()
    runtime: Step | None = None

    @property
    def parts(self) -> tuple[Step, ...]:
        """Return its runtime alone if it has one, or else its swaps."""
        return (self.runtime,) if self.runtime else self.steps

    @property
    def covered(self) -> list[str]:
        """Return the names under which its coverage is reported."""
        names = [part.name for part in self.parts]
        return ["checkpoint", *names] if self.checkpoint else names

    @property
    def user_code(self) -> list[str]:
        return [step.user_code for step in self.steps if step.user_code]

    @property
    def has_user_code(self) -> bool:
        brings_code = self.checkpoint is not None and self.checkpoint.has_code
        return brings_code or bool(self.user_code)

    @property
    def content(self) -> str:
        """Return a hash of its swaps, their options and their files, wherever those lie."""
        steps = []
        for step in self.steps:
            options = step.options | step.file_hashes | {step.traits.code or "": None}
            steps.append([step.user_code_hash or step.swap, options])
        return digest(steps)

    @property
    def stops_loops(self) -> bool:
        return any(step.traits.stops_loops for step in self.steps)

    @property
    def is_exact(self) -> bool:
        """Tell whether its swaps change nothing but rounding."""
        return all(step.traits.exact or step.traits.role == "lossless" for step in self.parts)

    @property
    def is_remote(self) -> bool:
        return any(step.traits.remote for step in self.parts)

    @property
    def is_gguf(self) -> bool:
        return self.runtime is not None and self.runtime.swap == GGUF

    @property
    def is_simulated(self) -> bool:
        return any(step.traits.simulates for step in self.steps)

    @property
    def taints_process(self) -> bool:
        return self.has_user_code or any(step.traits.taints_process for step in self.steps)

    @property
    def calibration(self) -> Any:
        return max((step.calibration for step in self.steps), default=0)


UNCHANGED = Variant("none", ())
STOP_LOOPS = Step("stop_loops", "evalkit.swaps.loops:stop_loops", {})
LOSSLESS = Variant("lossless", (Step("lossless", "evalkit.swaps.lossless:lossless", {}),))


@dataclass(frozen=True)
class Data:
    source: Annotated[str, LOCAL]
    # For each part of a sample, the column names to look for.
    columns: Annotated[dict[str, list[str]], LOCAL]
    limit: Annotated[Count | None, LOCAL]
    seed: Annotated[int, Field(ge=0), MEASUREMENT | RUN]
    skip_bad_rows: Annotated[bool, LOCAL]
    revision: Annotated[str | None, LOCAL] = None
    answer: Annotated[AnswerKind, LOCAL] = "text"
    # `labels`, `baseline`, `none` for a metric that reads none, or a model that transcribes the
    # recordings which lack a transcript.
    reference: Annotated[str, MEASUREMENT | RUN] = "labels"
    synthetic: Annotated[bool, LOCAL] = False
    # How many samples are kept apart for the sides to calibrate on.
    calibration: Annotated[int, Field(ge=0), MEASUREMENT | FOUND | RUN] = 0
    # The number of a question's first choice.
    first_label: Annotated[Literal[0, 1], LOCAL] = 0
    # Where an `hf:` set was fetched to, so that no worker fetches it again.
    files: Annotated[list[str], LOCAL | FOUND] = field(default_factory=list)
    # The encoding of text files that have no byte-order mark.
    encoding: Annotated[str, LOCAL] = "utf-8"
    # Globs for the columns that are known to be no input.
    ignore_columns: Annotated[list[str], LOCAL] = field(default_factory=list)
    # For a task of lm-evaluation-harness: the user's own YAML files, and the one task that may
    # run the code that the model writes.
    include_path: Annotated[str | None, LOCAL] = None
    allow_code: Annotated[str | None, LOCAL] = None
    # How to load the baseline's tokenizer, by which such a task may size its documents.
    sized_by: Annotated[dict[str, Any], LOCAL | FOUND] = field(default_factory=dict)
    # The parts of a sample that name a file, beside `audio`.
    file_columns: Annotated[list[str], LOCAL] = field(default_factory=list)

    @property
    def file_parts(self) -> list[str]:
        """Return the parts of a sample that name a file, such as `audio`."""
        audio = ["audio"] if "audio" in self.columns else []
        return [*dict.fromkeys(audio + self.file_columns)]

    @property
    def has_reference_model(self) -> bool:
        return self.reference not in ("labels", "baseline", "none")

    @property
    def has_conversations(self) -> bool:
        return {"input", "tools"} <= self.columns.keys()

    @property
    def is_harness(self) -> bool:
        return self.source.startswith(HARNESS)

    @property
    def is_stream(self) -> bool:
        """Tell whether the rows are one running text, which the task cuts into windows."""
        return self.answer == "stream"


@dataclass(frozen=True)
class Draw:
    """Describe the samples that planning drew from the data for a job."""

    fingerprint: Annotated[str, MEASUREMENT | FOUND | RUN] = ""
    calibration_fingerprint: Annotated[str, MEASUREMENT | FOUND | RUN] = ""
    samples: Annotated[int, LOCAL | FOUND] = 0
    skipped: Annotated[int, LOCAL | FOUND] = 0
    untranscribed: Annotated[int, LOCAL | FOUND] = 0
    # The column that each part of a sample came from, and others that may be input too.
    columns_found: Annotated[dict[str, str], LOCAL | FOUND] = field(default_factory=dict)
    columns_unused: Annotated[list[str], LOCAL | FOUND] = field(default_factory=list)


@dataclass(frozen=True)
class Holdout:
    """It keeps the samples that a search or tries tuned on apart from those of a verdict."""

    # A search tries its candidates on this share of the samples, and confirms on the rest.
    part: Literal["all", "search", "confirm"] = "all"
    search_share: Annotated[float, Field(ge=0, lt=1)] = 0.0
    # Hashes of the searched samples that are left out.
    searched: list[str] = field(default_factory=list)
    # Hashes of searched samples that may neither be judged nor left out.
    refused: list[str] = field(default_factory=list)
    # How many of the part's samples a search has time for, if not all.
    most: int | None = None


@dataclass(frozen=True)
class TaskSpec:
    name: Annotated[str, MEASUREMENT]
    source: Annotated[str, MEASUREMENT]
    # Globs for the model classes that it takes.
    architectures: Annotated[list[str], LOCAL | FOUND]
    options: Annotated[dict[str, Any], MEASUREMENT] = field(default_factory=dict)
    user_code_hash: Annotated[str | None, MEASUREMENT | FOUND] = None


@dataclass(frozen=True)
class Timing:
    enabled: bool
    pairs: Count
    cache: Literal["hot", "cold"]
    resident: Literal["auto", "both", "one"] = "auto"


@dataclass(frozen=True)
class Job:
    task: TaskSpec
    metric: Annotated[str, MEASUREMENT | RUN]
    model: Model
    data: Data
    variant: Variant
    # The baseline's cache is keyed by whole batches.
    batch_size: Annotated[Count, MEASUREMENT | RUN]
    threads: Annotated[Count | None, MEASUREMENT | MACHINE]
    timing: Annotated[Timing, MEASUREMENT | MACHINE | RUN]
    criteria: Annotated[Criteria, CRITERION]
    timeout: Annotated[float, Field(gt=0, allow_inf_nan=False), LOCAL | MACHINE]
    cache_dir: Annotated[str, LOCAL | MACHINE]
    metric_hash: Annotated[str | None, MEASUREMENT | FOUND | RUN] = None
    backend: Annotated[Literal["auto", "torch", "triton"], MEASUREMENT | MACHINE | RUN] = "auto"
    baseline: Variant = UNCHANGED
    draw: Draw = field(default_factory=Draw)
    holdout: Annotated[Holdout, MEASUREMENT | FOUND | RUN] = field(default_factory=Holdout)
    # Stands for the machines that a launcher may send it to. Empty for this one.
    cluster: Annotated[str, MEASUREMENT | FOUND | RUN] = ""
    # Tells apart results whose users' code is the same, but read other files or variables.
    dependency_revision: Annotated[int, MEASUREMENT | FOUND | RUN] = 0
    stop_loops: Annotated[Literal["auto"] | bool, MEASUREMENT] = False
    # New for each command that asks a server, which may hold another model than it did before.
    run_id: Annotated[str, MEASUREMENT | FOUND | RUN] = ""
    # Whether an approval is for every shape that the model can meet, or only for the data's.
    shapes: Annotated[Literal["all", "tested"], MEASUREMENT | RUN] = "all"
    # The model that `reference` names, if any recording lacks a transcript.
    reference_model: Annotated[Model | None, MEASUREMENT | FOUND | RUN] = None

    @property
    def servers(self) -> list[Step]:
        return [step for step in self.steps if step.traits.remote]

    @property
    def suite_run(self) -> str | None:
        """Return the name that the checks of one variant's suite share, if it is in a suite."""
        return self.criteria.suite.run if self.criteria.suite else None

    @property
    def needs_weights(self) -> bool:
        """Tell whether any side runs the model's weights, and not a server's or a GGUF file's."""
        return sum(step.traits.brings_weights for step in self.steps) < len(SIDES)

    def weights_of(self, side: Variant) -> Model:
        return side.checkpoint or self.model

    def has_baselines_weights(self, side: Variant) -> bool:
        return self.weights_of(side).fingerprint == self.weights_of(self.baseline).fingerprint

    @property
    def models(self) -> list[Model]:
        return [*filter(None, (self.model, self.variant.checkpoint, self.baseline.checkpoint))]

    @property
    def swaps_one_model(self) -> bool:
        """Tell whether both sides are the job's own torch model, with at most swaps in it."""
        return not any(side.checkpoint or side.runtime for side in (self.baseline, self.variant))

    @property
    def loops_can_cost_more(self) -> bool:
        """Tell whether one looping output can cost more than its whole sample."""
        built_in = METRICS.get("wer" if self.metric == "auto" else self.metric)
        return bool(self.metric_hash or (built_in and built_in.length))

    @property
    def has_server(self) -> bool:
        return self.baseline.is_remote or self.variant.is_remote

    @property
    def guards_loops(self) -> bool:
        """Tell whether both sides decode under `stop_loops`, if the model generates."""
        if self.stop_loops != "auto":
            return self.stop_loops
        return self.loops_can_cost_more and not any(step.traits.decodes for step in self.steps)

    @property
    def scoring_code(self) -> list[str]:
        """Return the user's own task and metric, each as `file.py:name` or a dotted path."""
        targets = [self.task.source] if self.task.user_code_hash else []
        if self.metric_hash and not self.metric.startswith(EVALUATE):
            targets.append(self.metric)
        return targets

    @property
    def steps(self) -> tuple[Step, ...]:
        """Return the swaps and runtimes of both sides."""
        return *self.baseline.parts, *self.variant.parts

    @property
    def has_user_code(self) -> bool:
        sides = self.variant.has_user_code or self.baseline.has_user_code
        return bool(sides or self.task.user_code_hash or self.metric_hash)

    @property
    def needs_fresh_process(self) -> bool:
        """Tell whether users' code, Triton's interpreter or torch.compile taints its process."""
        taints = self.variant.taints_process or self.baseline.taints_process
        return taints or self.has_user_code or self.model.has_code or self.backend == "triton"

    @property
    def baseline_runs_clean(self) -> bool:
        """Tell whether the shared worker can run its baseline, and so fill the cache."""
        uses_triton = self.baseline.steps and self.backend == "triton"
        brings_code = self.task.user_code_hash or self.model.has_code
        return not (uses_triton or brings_code or self.baseline.taints_process)


def refuse_shared_files(job: Job, scoring_files: Collection[str]) -> None:
    """Raise if a kernel shares a file with a task or metric, which load before the guards look."""
    for step in job.steps:
        if (file := (step.user_code or "").rpartition(":")[0]) in scoring_files:
            raise UsageError(f"{file} is part of the task or metric: give the kernel its own file")


def keys_tagged(tags: Tag) -> set[str]:
    """Return the command line's keys for the fields of a job that have all of these tags."""
    return {name.rpartition(".")[2] for name, tag in field_tags(Job) if tags in tag}
