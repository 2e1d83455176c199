"""What each field of a job bears on. Every list of fields that evalkit needs comes from these tags.

A field carries exactly one of MEASUREMENT, CRITERION and LOCAL, and any of the three qualifiers.
A field with no tag holds a dataclass, whose fields are tagged in turn.
"""

from collections.abc import Callable, Iterator
from dataclasses import asdict, fields, is_dataclass
from enum import Flag, auto
from typing import Any, get_args


class Tag(Flag):
    # It can change what is measured, so results that differ in it share no measurements.
    MEASUREMENT = auto()
    # It changes only how measurements are judged.
    CRITERION = auto()
    # It changes no measurement, or only through something that is hashed, as a file's path does.
    LOCAL = auto()

    # evalkit works it out, so a record or a policy does not hold it as a setting.
    FOUND = auto()
    # Each machine chooses its own, so a policy leaves it free and merged records may differ in it.
    MACHINE = auto()
    # It bears on the run, and not on the baseline's prediction for a sample, which stays cached.
    RUN = auto()


MEASUREMENT, CRITERION, LOCAL, FOUND, MACHINE, RUN = Tag


def select_fields(value: Any, wanted: Callable[[Tag], bool]) -> Any:
    """Return a job, or a part of one, as nested dicts of the fields whose tags are wanted."""
    if isinstance(value, tuple):
        return [select_fields(item, wanted) for item in value]
    if value is None:
        return None
    selected = {}
    for field in fields(value):
        tag, inner = _tag_of(field.type), getattr(value, field.name)
        if tag is None:
            selected[field.name] = select_fields(inner, wanted)
        elif wanted(tag):
            selected[field.name] = asdict(inner) if is_dataclass(inner) else inner  # type: ignore[arg-type]
    return selected


def field_tags(kind: Any) -> Iterator[tuple[str, Tag]]:
    """Yield the dotted name and the tag of each field, and raise for a field that lacks one."""
    for field in fields(kind):
        nested = [*filter(is_dataclass, (field.type, *get_args(field.type)))]
        if tag := _tag_of(field.type):
            yield field.name, tag
        elif nested:
            yield from ((f"{field.name}.{name}", tag) for name, tag in field_tags(nested[0]))
        else:
            raise TypeError(f"{kind.__name__}.{field.name} needs a tag from {__name__}")


def _tag_of(annotation: Any) -> Tag | None:
    return next((extra for extra in get_args(annotation) if isinstance(extra, Tag)), None)
