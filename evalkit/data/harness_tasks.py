"""Finds the tasks of lm-evaluation-harness by name, and loads them with their documents."""

import contextlib
import functools
import inspect
import json
import logging
import os
import random
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import util
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import yaml

from evalkit.data.rows import shorten
from evalkit.data.sample import Sample
from evalkit.errors import (
    EvalkitError,
    MissingDataError,
    UsageError,
    describe_extra,
    suggest,
    summarize,
)
from evalkit.files import FileMemo, digest, digest_files
from evalkit.gate.metrics import HARNESS
from evalkit.job import Data

# These say where a task's files lie, and not what is in them.
_LOCATION_KEYS = ("dataset_path", "dataset_name", "dataset_kwargs", "metadata")
_LISTED_NAMES = 30
# The harness's own, so that both draw the same examples.
SEED = 1234


@dataclass(frozen=True)
class Subtask:
    """A subtask is one task of a group, or the only one."""

    name: str
    task: Any
    # A hash of all that makes its prompts and its scores.
    definition: str


def read_documents(data: Data, cache_dir: str) -> list[Sample]:
    """Return a sample per document, with `subtask` and `number` as input. Prompts come later."""
    tasks, samples = _load_tasks(data, cache_dir), []
    for name, task in tasks.items():
        with seeded():
            documents = list(task.eval_docs)
        subtask = Subtask(name, task, _hash_definition(task, documents))
        for number, document in enumerate(documents):
            key, shown = f"{name}/{number}", shorten(" | ".join(map(str, document.values())))
            inputs, group = {"subtask": subtask, "number": number}, name if len(tasks) > 1 else None
            variation = digest(subtask.definition, key)
            samples.append(
                Sample(key, inputs, None, group, 0, digest(document), shown, variation=variation)
            )
    return samples


def subtasks_of(samples: list[Sample]) -> list[Subtask]:
    by_name = {sample.input["subtask"].name: sample.input["subtask"] for sample in samples}
    return [by_name[name] for name in sorted(by_name)]


@contextlib.contextmanager
def seeded() -> Iterator[None]:
    """Seed as the harness does, then let the caller's random numbers go on as they were."""
    states = random.getstate(), np.random.get_state()
    random.seed(0)
    np.random.seed(SEED)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


def open_index(name: str, include_path: str | None, cache_dir: str, model: str = "") -> Any:
    """Return the harness's task manager, over as few of its 13,000 files as this name needs."""
    if not util.find_spec("lm_eval"):
        raise MissingDataError(describe_extra(f"task={HARNESS}{name}", "lm-eval"))
    from lm_eval import tasks

    logging.getLogger("lm_eval").setLevel(logging.ERROR)
    if include_path and not Path(include_path).is_dir():
        raise UsageError(f"include_path={include_path} is not a folder: give that of your YAML")
    included, home = [include_path] if include_path else [], Path(tasks.__file__)
    # Tasks that make up their own documents, such as RULER's, read the model's name from this.
    new_manager = functools.partial(tasks.TaskManager, metadata={"pretrained": model})
    manager = new_manager(include_path=included, include_defaults=False)
    if None not in _walk(manager.task_index, name):
        return manager
    with FileMemo(cache_dir, "lm_eval") as memo:
        folder = memo.get(home, _find_folders).get(name) if name not in manager.task_index else None
    folders = [home.parent / folder] if folder else []
    manager = new_manager(include_path=folders + included, include_defaults=not folder)
    if name not in manager.task_index:
        raise UsageError(_describe_unknown(name, manager.all_tasks, include_path))
    return manager


def _load_tasks(data: Data, cache_dir: str) -> dict[str, Any]:
    name = data.source.removeprefix(HARNESS)
    manager = open_index(name, data.include_path, cache_dir, data.sized_by.get("pretrained", ""))
    settings, allowed = [*filter(None, _walk(manager.task_index, name))], data.allow_code == name
    unsafe = UsageError(
        f"{name} runs the code that the model writes, with no sandbox: "
        f"if this machine may do that, add allow_code={name}"
    )
    # Before it is loaded, since to import such a task is to run its evaluator.
    if any(member.get("unsafe_code") for member in settings):
        if not allowed:
            raise unsafe
        os.environ["HF_ALLOW_CODE_EVAL"] = "1"
    import datasets

    datasets.disable_progress_bars()
    makes_documents = any("custom_dataset" in member for member in settings)
    loading = _loading_as_the_job(data.sized_by) if makes_documents else contextlib.nullcontext()
    try:
        with seeded(), loading:  # some tasks shuffle their choices
            tasks = manager.load([name])["tasks"]
    except Exception as error:
        is_absent = isinstance(error, OSError | ImportError)
        remedy = "install what it needs" if isinstance(error, ImportError) else "check its YAML"
        raise (MissingDataError if is_absent else EvalkitError)(
            f"the harness cannot load {name} ({summarize(error)}): {remedy}, and that its data "
            "can be reached"
        ) from error
    if not tasks:
        raise UsageError(f"the group {name} has no task: list some under `task`")
    for subtask, task in tasks.items():
        if getattr(task, "UNSAFE_CODE", False) and not allowed:
            raise unsafe
        if getattr(task, "MULTIMODAL", False):
            raise UsageError(f"{subtask} has images or sound in its prompts: choose a task of text")
    return dict(tasks)


def _loading_as_the_job(sized_by: dict[str, Any]) -> Any:
    """Load the tokenizer as the job says: a task would ignore its revision, and trust its code."""
    from transformers import AutoTokenizer

    load = AutoTokenizer.from_pretrained

    def load_as_asked(name: str, *arguments: Any, **options: Any) -> Any:
        if name == sized_by.get("pretrained"):
            options |= {key: sized_by[key] for key in ("revision", "trust_remote_code")}
        return load(name, *arguments, **options)

    return mock.patch.object(AutoTokenizer, "from_pretrained", load_as_asked)


def _walk(index: dict[str, Any], item: Any, outer: tuple[str, ...] = ()) -> Iterator[Any]:
    """Yield the settings of a task or a group and of all its members, or None if unknown."""
    inline = item if isinstance(item, dict) else {}
    name = str(inline.get("group") or inline.get("task")) if inline else str(item)
    if name in outer:
        raise UsageError(f"the group {name} holds itself: mend its YAML")
    entry = index.get(name)
    settings = ((entry.cfg or {}) if entry else {}) | inline
    is_defined = entry or isinstance(inline.get("task"), list) or "doc_to_text" in inline
    yield settings if is_defined else None
    members = settings.get("task") if entry is None or entry.cfg else sorted(entry.tags)
    if isinstance(members, list):
        for member in members:
            yield from _walk(index, member, (*outer, name))


def _find_folders(home: Path) -> dict[str, str]:
    """Map each name whose files all lie in one of the harness's folders to that folder."""
    from lm_eval.tasks import TaskManager

    index, folder_of = TaskManager().task_index, dict[str, str]()
    for name in index:
        with contextlib.suppress(UsageError):
            members = (item.get("group") or item.get("task") for item in _walk(index, name) if item)
            paths = (index[n].yaml_path for n in members if isinstance(n, str) and n in index)
            folders = {path.relative_to(home.parent).parts[0] for path in paths if path}
            if len(folders) == 1:
                folder_of[name] = folders.pop()
    return folder_of


def _describe_unknown(name: str, task_names: list[str], include_path: str | None) -> str:
    """Explain why a task was not found. The harness silently skips a file that it cannot read."""
    paths = sorted(Path(include_path).rglob("*.y*ml")) if include_path else []
    for path in paths:
        if name.encode() in path.read_bytes():
            try:
                yaml.compose(path.read_bytes())
            except yaml.YAMLError as error:
                return f"{path} cannot be used ({' '.join(str(error).split())[:200]}): mend it"
            return (
                f"the harness finds no task {name} in {path}: it must end in .yaml, say "
                f"`task: {name}`, and include only files that exist"
            )
    hint = suggest(name, task_names)
    if hint.count(",") > _LISTED_NAMES:
        hint = "`lm-eval ls tasks` lists them, and include_path=DIR adds your own"
    return f"the harness has no task {name}: {hint}"


def _hash_definition(task: Any, documents: list[Any]) -> str:
    settings = {k: v for k, v in vars(task.config).items() if k not in _LOCATION_KEYS}
    source = Path((task.config.metadata or {}).get("config_source", ""))
    folders = {source.parent} if source.is_file() else set()

    def name_code(function: Any) -> Any:
        with contextlib.suppress(TypeError):  # it is no function or class
            folders.add(Path(inspect.getfile(getattr(function, "func", function))).parent)
        return getattr(function, "__name__", None) or vars(function)

    named = json.dumps(settings, default=name_code)
    # A function may come through an `include`, and import what lies beside it.
    code = sorted({digest_files(folder.glob("*.py")) for folder in folders})
    examples = list(task.sampler.df) if hasattr(task, "sampler") else []
    return digest(named, str(task.VERSION), code, examples, documents)
