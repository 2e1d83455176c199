"""Validates composed values, and builds jobs from them."""

import os
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import pydantic

from evalkit.config.compose import TASK_FACTS, SweepPoint
from evalkit.config.loader import ConfigLoader
from evalkit.config.overrides import is_gguf
from evalkit.data.columns import NOT_INPUTS
from evalkit.data.sample import column_key
from evalkit.data.sources import DEMO
from evalkit.errors import UsageError, suggest
from evalkit.files import default_cache_dir
from evalkit.gate.budget import usual_budget
from evalkit.gate.decision import Criteria
from evalkit.gate.lengths import parse_length_change
from evalkit.gate.metrics import (
    EVALUATE,
    HARNESS,
    METRICS,
    find_metric,
    is_users_metric,
    listed_name,
)
from evalkit.gate.sizes import parse_size
from evalkit.job import Data, Job, Model, TaskSpec, Variant, is_built_in, refuse_shared_files
from evalkit.masking import mask
from evalkit.scoring.json_answers import read_schema
from evalkit.scoring.users import split_evaluate
from evalkit.usercode.targets import absolute_target, source_hash, target_files

_JOB = pydantic.TypeAdapter(Job)
_LEAST_SPEEDUP = 1.02
_SECTIONS = {"criteria", "model", "data"}
_HARNESS_TASK = "evalkit.tasks.harness:harness_task"
_SPEECH_TASK = "evalkit.tasks.asr:transcribe"
# Options of the harness's task which say where its data comes from.
_HARNESS_DATA = ("include_path", "allow_code")
# These have keys of their own, or would load other files than those that were hashed.
_RESERVED_MODEL_ARGS = (
    "revision", "dtype", "device", "attention", "trust_remote_code", "torch_dtype", "device_map",
    "attn_implementation", "subfolder", "variant", "gguf_file", "code_revision", "token",
    "output_loading_info", "use_safetensors", "config",
)  # fmt: skip


def build_job(point: SweepPoint, loader: ConfigLoader) -> Job:
    values, task = point.values, point.values["task"]
    harness = _harness_data_settings(values) if task["source"] == _HARNESS_TASK else {}
    for key, example in (("model", "a Hub id or a folder"), ("data", "a file or a folder")):
        if values[key] is None:
            raise UsageError(f"task={task['name']} needs {key}=, {example}")
    if is_gguf(name := str(values["model"])):
        raise UsageError(
            f"model= names the checkpoint, for its tokenizer: write baseline={name} or "
            f"variant={name}, and give model= the Hub id or folder that it was made from"
        )
    metric, metric_hash = _choose_metric(values, bool(harness))
    budget = str(values["budget"])
    if budget == "auto" and not harness:  # whose metric is known once its task is loaded
        budget = usual_budget(find_metric("wer" if metric == "auto" else metric))
    if str(values["data"]).startswith(HARNESS) and not harness:
        raise UsageError(f"data={values['data']} is a task: write task={values['data']}")
    model = {"name": str(values["model"]), "model_args": mask(values["model_args"] or {})}
    parts = _pick_field_values(Job, values) | {
        "task": _task_spec(_settle_options(task, metric, point.baseline), loader),
        "metric": metric,
        "metric_hash": metric_hash,
        "model": _pick_field_values(Model, values) | model,
        "data": _data_settings(point, metric) | harness,
        "variant": point.variant,
        "baseline": point.baseline,
        "criteria": _pick_field_values(Criteria, values) | _settle_criteria(values, budget),
        "cache_dir": _absolute(values["cache_dir"] or default_cache_dir()),
    }
    try:
        job = _JOB.validate_python(parts)
    except pydantic.ValidationError as error:
        raise UsageError(_explain_validation_error(error.errors()[0])) from None
    _refuse_conflicts(job)
    if job.swaps_one_model:
        return job
    baseline, variant = (_inherit_load_settings(side, job) for side in (job.baseline, job.variant))
    return replace(job, task=without_prefix_sharing(job.task), baseline=baseline, variant=variant)


def metrics_of(task: dict[str, Any]) -> list[str]:
    """Return a task's built-in metrics, with every error rate if it lists any one of them."""
    listed = task.get("metrics") or []
    error_rates = [name for name, metric in METRICS.items() if metric.counts_errors]
    return [*dict.fromkeys([*listed, *error_rates])] if {*listed} & {*error_rates} else listed


def _pick_field_values(cls: type, values: dict[str, Any]) -> dict[str, Any]:
    return {field.name: values[field.name] for field in fields(cls) if field.name in values}


def _choose_metric(values: dict[str, Any], is_harness: bool) -> tuple[str, str | None]:
    """Return the metric's name, and the hash of its source if it is the user's."""
    task = values["task"]
    metric, metric_hash = str(values["metric"] or task["metric"]), None
    if "overlap@10" in task["metrics"] and values["reference"] == "baseline":
        metric = "overlap@10" if metric == task["metric"] else metric
    if is_harness:
        is_built_in_metric = metric in ("auto", "flips", "bleu", "chrf")
        metric = metric if is_built_in_metric else HARNESS + metric.removeprefix(HARNESS)
    elif is_users_metric(metric):
        metric, metric_hash = _resolve_user_metric(metric, values["rule"])
    elif task["metrics"] and listed_name(metric) not in (*metrics_of(task), task["metric"]):
        raise UsageError(
            f"metric={metric} does not fit task={task['name']}: "
            f"choose from {', '.join(metrics_of(task))}"
        )
    if "kl" in task["metrics"] and (values["reference"] != "labels" or metric_hash):
        raise UsageError(
            f"task={task['name']} scores the text itself, and reports its KL from the baseline: "
            "leave out reference=, and choose one of its own metrics"
        )
    return metric, metric_hash


def _settle_criteria(values: dict[str, Any], budget: str) -> dict[str, Any]:
    """Return the criteria that are settled here. Whoever asks only for a size needs no speedup."""
    size, speedup = values["max_size"], values["min_speedup"]
    if size is not None:
        parse_size(size := str(size))
    if (change := values["max_length_change"]) is not None:
        parse_length_change(change := str(change))
    if speedup == "auto":
        speedup = 0 if size else _LEAST_SPEEDUP
    limits = {"max_size": size, "max_length_change": change, "min_speedup": speedup}
    return limits | {"budget": budget, "suite": None}


def _settle_options(task: dict[str, Any], metric: str, baseline: Variant) -> dict[str, Any]:
    """Spell out a text task's `workload=auto`, and put its schema in place of the file's name."""
    if not is_built_in(task["source"]):
        return task
    if task.get("workload") == "auto":  # a served file spends its time on writing
        return task | {"workload": "decode" if baseline.is_gguf else "forward"}
    if task.get("schema") and metric != "valid_json":
        raise UsageError("schema is read only by metric=valid_json: set that, or leave it out")
    return task | {"schema": read_schema(task["schema"])} if task.get("schema") else task


def _data_settings(point: SweepPoint, metric: str) -> dict[str, Any]:
    values, task = point.values, point.values["task"]
    source = str(values["data"])
    is_demo = source == DEMO and not Path(source).exists()
    reference = "baseline" if metric.startswith("overlap@") else _read_reference(values)
    return _pick_field_values(Data, values) | {
        "source": source if is_demo or source.startswith(("hf:", HARNESS)) else _absolute(source),
        "synthetic": is_demo,
        "revision": values["data_revision"],
        "answer": task["answer"],
        "reference": "none" if metric in METRICS and METRICS[metric].judges_form else reference,
        "file_columns": [_input_fed_by(name, task) for name in _as_names(task["file_columns"])],
        "ignore_columns": _as_names(values["ignore_columns"]),
        "calibration": max(point.variant.calibration, point.baseline.calibration),
        "columns": {
            part: names if isinstance(names, list) else [str(names)]
            for part, names in task["columns"].items()
            if names is not None
        },
    }


def _read_reference(values: dict[str, Any]) -> str:
    reference = str(values["reference"])
    if reference in ("labels", "baseline"):
        return reference
    if values["task"]["source"] != _SPEECH_TASK:
        raise UsageError(
            f"reference={reference} does not fit task={values['task']['name']}: choose labels or "
            "baseline, as only for speech can a model stand in for the labels"
        )
    if Path(reference).expanduser().exists():
        return _absolute(reference)
    if "/" not in reference:
        raise UsageError(
            f"reference={reference} is unknown: choose labels, baseline, or a stronger model's "
            "folder or Hub id, such as openai/whisper-small"
        )
    return reference


def _refuse_conflicts(job: Job) -> None:
    """Raise for keys that are each valid, and cannot go together."""
    if job.data.has_reference_model and is_users_metric(job.metric):
        raise UsageError(
            "how much of a loss a model's transcripts hide is known only for WER and CER: "
            "set metric=wer, or leave out reference="
        )
    scoring_files = {str(file) for target in job.scoring_code for file in target_files(target)}
    refuse_shared_files(job, scoring_files)
    if names := sorted(job.model.model_args.keys() & set(_RESERVED_MODEL_ARGS)):
        remedy = "evalkit's own keys decide what is loaded"
        if "gguf_file" in names:
            remedy = "give the file's path as a side, as in variant=q4.gguf"
        raise UsageError(f"model_args cannot set {names[0]}: {remedy}")
    sides = (job.baseline, job.variant)
    if any(side.checkpoint and is_gguf(side.checkpoint.name) for side in sides):
        raise UsageError("a GGUF file is no checkpoint: give its path alone, as in variant=q4.gguf")
    graphs = all(any(step.options.get("cuda_graphs") for step in side.steps) for side in sides)
    if graphs and job.criteria.max_memory is not None:
        raise UsageError("compile's CUDA graphs share their memory on two sides: drop max_memory")
    if job.guards_loops and (names := [step.name for step in job.steps if step.traits.decodes]):
        raise UsageError(f"stop_loops=true cannot reach {names[0]}'s decoding: leave it out")


def _harness_data_settings(values: dict[str, Any]) -> dict[str, Any]:
    if not str(values["data"]).startswith(HARNESS):
        raise UsageError(
            f"write task={HARNESS}NAME. The harness finds its data and takes no data=, so for "
            "your own files put a task's YAML in include_path=DIR"
        )
    if values["reference"] != "labels":
        raise UsageError("to judge a harness task by the baseline's answers, set metric=flips")
    folder, allow_code = (values["task"][key] for key in _HARNESS_DATA)
    model = str(values["model"])
    sized_by = {
        "pretrained": _absolute(model) if Path(model).is_dir() else model,
        "revision": values["revision"],
        "trust_remote_code": values["trust_remote_code"],
    }
    folder = folder and _absolute(folder)
    return {"include_path": folder, "allow_code": allow_code, "sized_by": sized_by}


def _inherit_load_settings(side: Variant, job: Job) -> Variant:
    if side.checkpoint is None:
        return side
    model = replace(job.model, name=side.checkpoint.name, revision=side.checkpoint.revision)
    return replace(side, checkpoint=model)


def without_prefix_sharing(task: TaskSpec) -> TaskSpec:
    """Turn it off for two different models, as only one might share, and so work less."""
    unshared = {"share_prefix": False} if "share_prefix" in task.options else {}
    return replace(task, options=task.options | unshared)


def _resolve_user_metric(metric: str, rule: str) -> tuple[str, str]:
    """Return a user's metric with its path made absolute, and the hash of its source."""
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


def _task_spec(task: dict[str, Any], loader: ConfigLoader) -> dict[str, Any]:
    spec = {key: task[key] for key in ("name", "source", "architectures")}
    facts = [*TASK_FACTS, *_HARNESS_DATA] if task["source"] == _HARNESS_TASK else [*TASK_FACTS]
    spec["options"] = mask({key: value for key, value in task.items() if key not in facts})
    if not is_built_in(task["source"]):
        folders = [loader.user_folder, loader.user_folder / "task"] if loader.user_folder else []
        spec["source"] = absolute_target(task["source"], [Path.cwd(), *folders])
        spec["user_code_hash"] = source_hash(spec["source"])
    return spec


def _input_fed_by(column: str, task: dict[str, Any]) -> str:
    """Return the input that a column feeds, or the column itself if the task names no inputs."""
    inputs = {p: names for p, names in task["columns"].items() if names and p not in NOT_INPUTS}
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


def _explain_validation_error(problem: Any) -> str:
    key = ".".join(str(part) for part in problem["loc"] if part not in _SECTIONS)
    if key == "device":
        return f"device={problem['input']} is unknown: choose auto, cpu, cuda or cuda:N"
    if key.startswith("stop_loops"):
        return f"stop_loops={problem['input']} is unknown: choose auto, true or false"
    if key.startswith("early_stop"):
        return f"early_stop={problem['input']} is unknown: choose true, false or both"
    expected = problem["msg"].removeprefix("Input ").partition(", unable")[0]
    return f"{key}={problem['input']} {expected.partition(', got')[0]}"
