"""Converts keys to and from key=value words. It imports little, so that `try` starts at once."""

import os
from typing import Any

from evalkit.errors import UsageError

# Short for variant.custom.replaces and the like.
SELECTORS = ("replaces", "include", "exclude")


def is_about_candidate(word: str) -> bool:
    key = word.partition("=")[0]
    return key in (*SELECTORS, "variant") or key.startswith("variant.")


def as_words(keys: dict[str, Any]) -> list[str]:
    return [f"{key}={_as_text(key, value)}" for key, value in keys.items()]


def as_keys(words: list[str]) -> dict[str, Any]:
    for word in words:
        if "=" not in word:
            advice = "to try several kernels, name a list of them"
            raise UsageError(f"{word} is not key=value: {advice}")
    return dict(word.lstrip("+").split("=", 1) for word in words)


def _as_text(key: str, value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{','.join(_as_text(key, item) for item in value)}]"
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    if not isinstance(value, str | int | float | os.PathLike):
        raise UsageError(f"a workbench runs in other processes, so give {key} by its name or path")
    return str(value)
