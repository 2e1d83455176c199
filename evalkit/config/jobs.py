"""Composed values to checked jobs."""

import os
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import pydantic

from evalkit.config.compose import TASK_FACTS, Choice
from evalkit.config.library import Library
from evalkit.data.columns import NOT_INPUTS
from evalkit.data.sample import column_key
from evalkit.data.sources import DEMO
from evalkit.errors import UsageError, suggest
from evalkit.files import default_cache_dir
from evalkit.gate.budget import usual_budget
from evalkit.gate.decision import Criteria
from evalkit.gate.metrics import EVALUATE, HARNESS, find_metric, is_users_metric, listed_name
from evalkit.job import Job, TaskSpec, Variant, is_built_in, refuse_shared_files
from evalkit.masking import mask
from evalkit.scoring.users import split_evaluate
from evalkit.usercode.targets import absolute_target, source_hash, target_files

_JOB = pydantic.TypeAdapter(Job)
_SECTIONS = {"criteria", "model", "data"}
_CRITERIA = [field.name for field in fields(Criteria) if field.name != "suite"]
_HARNESS_TASK = "evalkit.tasks.harness:harness_task"
# Options of that task which say where its data comes from.
_HARNESS_DATA = ("include_path", "allow_code")
_RUNNING = ("batch_size", "threads", "timing", "timeout", "backend", "stop_loops", "shapes")
_LOADING = ("revision", "dtype", "device", "attention", "trust_remote_code")
# These have keys of their own, or would load other files than those that were hashed.
_OWN_ARGUMENTS = (
    *_LOADING, "torch_dtype", "device_map", "attn_implementation", "subfolder", "variant",
    "gguf_file", "code_revision", "token", "output_loading_info", "use_safetensors", "config",
)  # fmt: skip


def build_job(choice: Choice, library: Library) -> Job:
    values, task = choice.values, choice.values["task"]
    harness = _read_harness_keys(values) if task["source"] == _HARNESS_TASK else {}
    for key, example in (("model", "a Hub id or a folder"), ("data", "a file or a folder")):
        if values[key] is None:
            raise UsageError(f"task={task['name']} needs {key}=, {example}")
    metric = str(values["metric"] or task["metric"])
    metric_hash = None
    if "overlap@10" in task["metrics"] and values["reference"] == "baseline":
        metric = "overlap@10" if metric == task["metric"] else metric
    if harness:
        is_ours = metric in ("auto", "flips", "bleu", "chrf")
        metric = metric if is_ours else HARNESS + metric.removeprefix(HARNESS)
    elif is_users_metric(metric):
        metric, metric_hash = _users_metric(metric, values["rule"])
    elif task["metrics"] and listed_name(metric) not in (*task["metrics"], task["metric"]):
        raise UsageError(
            f"metric={metric} does not fit task={task['name']}: "
            f"choose from {', '.join(task['metrics'])}"
        )
    if "kl" in task["metrics"] and (values["reference"] != "labels" or metric_hash):
        raise UsageError(
            f"task={task['name']} scores the text itself, and reports its KL from the baseline: "
            "leave out reference=, and choose one of its own metrics"
        )
    budget = str(values["budget"])
    if budget == "auto" and not harness:  # whose metric is known once its task is loaded
        budget = usual_budget(find_metric("wer" if metric == "auto" else metric))
    source = str(values["data"])
    if source.startswith(HARNESS) and not harness:
        raise UsageError(f"data={source} is a task: write task={source}")
    is_demo = source == DEMO and not Path(source).exists()
    parts = {
        "task": _task_spec(task, library),
        "metric": metric,
        "metric_hash": metric_hash,
        "model": {"name": str(values["model"])}
        | {key: values[key] for key in _LOADING}
        | {"model_args": mask(values["model_args"] or {})},
        "data": {
            "source": source
            if is_demo or source.startswith(("hf:", HARNESS))
            else _absolute(source),
            "synthetic": is_demo,
            "revision": values["data_revision"],
            "answer": task["answer"],
            "file_columns": [_part_of(name, task) for name in _as_names(task["file_columns"])],
            "ignore_columns": _as_names(values["ignore_columns"]),
            "calibration": max(choice.variant.calibration, choice.baseline.calibration),
            "columns": {
                part: names if isinstance(names, list) else [str(names)]
                for part, names in task["columns"].items()
                if names is not None
            },
        }
        | {
            key: values[key]
            for key in ("limit", "seed", "skip_bad_rows", "reference", "first_label", "encoding")
        }
        | ({"reference": "baseline"} if metric.startswith("overlap@") else {})
        | harness,
        "variant": choice.variant,
        "baseline": choice.baseline,
        "criteria": {key: values[key] for key in _CRITERIA} | {"budget": budget},
        "cache_dir": _absolute(values["cache_dir"] or default_cache_dir()),
    } | {key: values[key] for key in _RUNNING}
    try:
        job = _JOB.validate_python(parts)
    except pydantic.ValidationError as error:
        raise UsageError(_explain(error.errors()[0])) from None
    refuse_shared_files(job, {str(file) for target in job.judges for file in target_files(target)})
    for name in job.model.model_args.keys() & set(_OWN_ARGUMENTS):
        raise UsageError(f"model_args cannot set {name}: evalkit's own keys decide what is loaded")
    sides = (job.baseline, job.variant)
    graphs = all(any(s.options.get("cuda_graphs") for s in side.steps) for side in sides)
    if graphs and job.criteria.max_memory is not None:
        raise UsageError("compile's CUDA graphs share their memory on two sides: drop max_memory")
    for step in (step for step in job.steps if step.traits.decodes and job.guards_loops):
        raise UsageError(f"stop_loops=true cannot reach {step.name}'s decoding: leave it out")
    if job.swaps_one_model:
        return job
    baseline, variant = (_loaded_as_the_model(side, job) for side in sides)
    return replace(job, task=for_unlike_sides(job.task), baseline=baseline, variant=variant)


def _read_harness_keys(values: dict[str, Any]) -> dict[str, Any]:
    if not str(values["data"]).startswith(HARNESS):
        raise UsageError(
            f"write task={HARNESS}NAME. The harness finds its data and takes no data=, so for "
            "your own files put a task's YAML in include_path=DIR"
        )
    if values["reference"] != "labels":
        raise UsageError("to judge a harness task by the baseline's answers, set metric=flips")
    folder, allowed = (values["task"][key] for key in _HARNESS_DATA)
    model = str(values["model"])
    sized_by = {
        "pretrained": _absolute(model) if Path(model).is_dir() else model,
        "revision": values["revision"],
        "trust_remote_code": values["trust_remote_code"],
    }
    folder = folder and _absolute(folder)
    return {"include_path": folder, "allow_code": allowed, "sized_by": sized_by}


def _loaded_as_the_model(side: Variant, job: Job) -> Variant:
    other = side.checkpoint
    return replace(
        side, checkpoint=other and replace(job.model, name=other.name, revision=other.revision)
    )


def for_unlike_sides(task: TaskSpec) -> TaskSpec:
    """Only one of them might be able to share a prefix, and so do less work."""
    unshared = {"share_prefix": False} if "share_prefix" in task.options else {}
    return replace(task, options=task.options | unshared)


def _users_metric(metric: str, rule: str) -> tuple[str, str]:
    """With its path made absolute, and its source's hash."""
    if not metric.startswith(EVALUATE):
        target = absolute_target(metric, [Path.cwd()])
        return target, source_hash(target)
    if rule != "exact":
        raise UsageError(f"metric={metric} has no per-sample counts, so no bounds: add rule=exact")
    name, key = split_evaluate(metric)
    script = Path(name) if name.endswith(".py") else Path(name, f"{Path(name).name}.py")
    if not script.is_file():
        return metric, name
    return f"{EVALUATE}{script.resolve()}{f':{key}' if key else ''}", source_hash(f"{script}:all")


def _task_spec(task: dict[str, Any], library: Library) -> dict[str, Any]:
    spec = {key: task[key] for key in ("name", "source", "architectures")}
    facts = [*TASK_FACTS, *_HARNESS_DATA * (task["source"] == _HARNESS_TASK)]
    spec["options"] = mask({key: value for key, value in task.items() if key not in facts})
    if not is_built_in(task["source"]):
        own = [library.user_folder, library.user_folder / "task"] if library.user_folder else []
        spec["source"] = absolute_target(task["source"], [Path.cwd(), *own])
        spec["user_code_hash"] = source_hash(spec["source"])
    return spec


def _part_of(column: str, task: dict[str, Any]) -> str:
    """A task that names no inputs gets each column under its own name."""
    inputs = {p: own for p, own in task["columns"].items() if own and p not in NOT_INPUTS}
    if column in inputs or not inputs:
        return column
    for part, names in inputs.items():
        if column_key(column) in map(column_key, _as_names(names)):
            return part
    raise UsageError(f"file_columns={column} is no input of the task: {suggest(column, inputs)}")


def _as_names(value: Any) -> list[str]:
    return [str(name) for name in (value if isinstance(value, list) else [value]) if name]


def _absolute(path: str) -> str:
    return os.path.abspath(Path(path).expanduser())  # noqa: PTH100 (links keep their names)


def _explain(problem: Any) -> str:
    key = ".".join(str(part) for part in problem["loc"] if part not in _SECTIONS)
    if key == "device":
        return f"device={problem['input']} is unknown: choose auto, cpu, cuda or cuda:N"
    if key.startswith("stop_loops"):
        return f"stop_loops={problem['input']} is unknown: choose auto, true or false"
    if key.startswith("early_stop"):
        return f"early_stop={problem['input']} is unknown: choose true, false or both"
    expected = problem["msg"].removeprefix("Input ").partition(", unable")[0]
    return f"{key}={problem['input']} {expected.partition(', got')[0]}"
