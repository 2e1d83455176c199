"""Resolves columns given by name, by number or by a path into one, and several joined by `+`."""

import contextlib
import json
import re
from collections.abc import Collection, Iterable
from typing import Any

from evalkit.data.sample import column_key
from evalkit.errors import UsageError

_STEP = re.compile(r"[^.\[\]]+")


def joined_names(column: str) -> list[str]:
    return [name.strip("_") for name in column.split("+")] if "+" in column else [column]


def wanted_names(wanted: dict[str, list[str]]) -> set[str]:
    """Return the names to look for, with the columns that are joined or that paths enter."""
    names = {column_key(name) for aliases in wanted.values() for name in aliases}
    names |= {name for column in names for name in joined_names(column)}
    return names | {_STEP.findall(path)[0] for path in names if "[" in path[1:]}


def deep_paths(wanted: dict[str, list[str]]) -> list[str]:
    return [name for name in wanted_names(wanted) if len(_STEP.findall(name)) > 1]


def follow_path(row: dict[str, Any], path: str) -> Any:
    """Return the value at a path such as `choices[0].text`, or None if the row has none there."""
    # A table's own column may have dots in its name.
    starts = [name for name in row if path.startswith((f"{name}.", f"{name}["))]
    if not starts:
        return None
    start = max(starts, key=len)
    value = row[start]
    for step in _STEP.findall(path[len(start) :]):
        if isinstance(value, str):  # a CSV holds objects written out
            with contextlib.suppress(ValueError, RecursionError):
                value = json.loads(value)
        if isinstance(value, dict):
            value = next((item for key, item in value.items() if column_key(key) == step), None)
        elif isinstance(value, list) and re.fullmatch(r"-?[0-9]{1,9}", step):
            value = value[int(step)] if -len(value) <= int(step) < len(value) else None
        else:
            return None
    return value


def column_numbers(names: Iterable[str]) -> set[str]:
    return {name for name in names if re.fullmatch("[0-9]{1,9}", name)}


def rename_numbered(columns: list[str], numbers: Collection[str]) -> list[str]:
    """Give each column that is asked for by its number that number as its name."""
    numbers = set(numbers).difference(columns)  # pandas may have named the columns 0, 1, 2
    if "0" in numbers:
        raise UsageError("there is no column 0: columns count from 1")
    return [str(n) if str(n) in numbers else name for n, name in enumerate(columns, 1)]
