"""Chooses a harness task's score and filter, and finds what it will ask of the model."""

from collections.abc import Callable
from typing import Any

from evalkit.data.harness_tasks import Subtask
from evalkit.errors import UsageError, suggest
from evalkit.gate.metrics import HARNESS

# By the name of the function that sums them up. Each is a score of summed counts.
_SUMMED = ("perplexity", "weighted_perplexity", "bleu", "chrf")
_SEVERAL = "judge them as the checks of a suite"


def choose_scoring(subtasks: list[Subtask], metric: str, asked: str | None) -> tuple[str, dict]:
    """Return the job's metric, and the options that its task gets from the harness."""
    tasks = [subtask.task for subtask in subtasks]
    kinds = {task.OUTPUT_TYPE.replace("multiple_choice", "loglikelihood") for task in tasks}
    if len(kinds) > 1:
        raise UsageError(f"its tasks make different requests ({_names(subtasks)}): {_SEVERAL}")
    kind, name = kinds.pop(), metric.removeprefix(HARNESS)
    scores = _common_names(subtasks, _usable_scores)
    if name == "flips" and kind == "loglikelihood_rolling":
        raise UsageError("this task has no answers to flip: use task=perplexity")
    if name not in ("auto", "flips", *scores):
        is_listed = name in subtasks[0].task.aggregation()
        cause = "is no sum over documents, and so has no bounds" if is_listed else "is unknown"
        raise UsageError(f"metric={name} {cause}: {suggest(name, [*scores, 'flips'])}")
    if name == "auto" and not scores:
        raise UsageError(
            f"{_names(subtasks)}: no one metric of theirs is a sum over documents: "
            f"set metric=flips, or {_SEVERAL}"
        )
    filters = _common_names(subtasks, lambda task: [filter_.name for filter_ in filters_of(task)])
    if asked is not None and asked not in filters:
        raise UsageError(f"filter={asked} is unknown: {suggest(asked, filters)}")
    if not filters:
        raise UsageError(f"its tasks have no filter in common ({_names(subtasks)}): {_SEVERAL}")
    score = name if name in scores else next(iter(scores), "")
    directions = {task.higher_is_better().get(score) for task in tasks}
    if name != "flips" and directions not in ({True}, {False}):
        raise UsageError(
            f"{_names(subtasks)}: it is not known which way {score} is better: "
            "give it one `higher_is_better`, true or false, in each `metric_list`"
        )
    chosen = name if name == "flips" else score if score in ("bleu", "chrf") else HARNESS + score
    return chosen, {"requests": kind, "score": score, "filter": asked or filters[0]}


def filters_of(task: Any) -> list[Any]:
    return list(task._filters)


def _common_names(subtasks: list[Subtask], listed: Callable[[Any], list[str]]) -> list[str]:
    first, *others = (listed(subtask.task) for subtask in subtasks)
    return [name for name in first if all(name in names for names in others)]


def _usable_scores(task: Any) -> list[str]:
    return [
        name
        for name, sum_up in task.aggregation().items()
        if (name.endswith(_SUMMED) and getattr(sum_up, "__name__", "") in _SUMMED)
        or (not name.endswith(_SUMMED) and _is_mean(sum_up))
    ]


def _is_mean(sum_up: Callable[[Any], float]) -> bool:
    """Tell whether it averages documents' numbers, or all items of their lists, as in IFEval."""
    for values in ([0.0, 0.0, 1.0], [[True], [False, False]]):
        try:
            return bool(abs(sum_up(values) - 1 / 3) < 1e-9)
        except Exception:  # it takes values of another form
            continue
    return False


def _names(subtasks: list[Subtask]) -> str:
    names = ", ".join(subtask.name for subtask in subtasks[:6])
    return f"{names}, ..." if len(subtasks) > 6 else names
