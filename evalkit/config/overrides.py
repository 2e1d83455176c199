"""Parses command-line words into keys, each with the values that it sweeps."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from evalkit.errors import UsageError
from evalkit.job import SIDES
from evalkit.traits import built_in_variants

Sweeps = dict[str, list[Any]]

# Hydra's grammar would refuse ordinary paths, and turn revision 1234e56 into a number.
_PATH_KEYS = {"model", "data", "metric"}
_SINGLE_KEYS = {
    "out",
    "cache_dir",
    "prompt",
    "separator",
    "policy",
    "system",
    "encoding",
    "suite",
    "include_path",
    "schema",
}
_WORD_KEYS = {
    "task",
    "revision",
    "data_revision",
    "language",
    "budget",
    "max_size",
    "max_length_change",
    "device",
    "reference",
    "filter",
    "allow_code",
}
YAML_SUFFIXES = (".yaml", ".yml")
_SETTING = re.compile(r"\+{0,2}([A-Za-z_][\w./-]*)=(.*)", re.DOTALL)


def is_text_key(key: str) -> bool:
    """Tell whether the key's values stay text, even where they look like numbers or booleans."""
    *parents, last = key.split(".")
    if "model_args" in parents or "chat_options" in parents:
        return False
    if set(parents) & set(SIDES):  # a variant's option is text where a variant declares it so
        declared = (variant.traits for variant in built_in_variants().values())
        return any(last in (traits.code, *traits.files, *traits.text) for traits in declared)
    return last in _PATH_KEYS | _SINGLE_KEYS | _WORD_KEYS or "columns" in parents


def parse_overrides(words: list[str]) -> Sweeps:
    sweeps: Sweeps = {}
    for word in words:
        match = _SETTING.fullmatch(word)
        if not match:
            raise UsageError(f"{word} is not key=value: write, for example, variant=int8")
        sweeps[match[1]] = parse_values(match[1], match[2])
    return sweeps


def flatten_keys(
    keys: dict[str, Any], path: str = "", whole: Callable[[str, Any], bool] = lambda *_: False
) -> Iterator[tuple[str, Any]]:
    """Yield nested values by their dotted names. `whole` picks the dicts that are one value."""
    for key, value in keys.items():
        if isinstance(value, dict) and not whole(f"{path}{key}", value):
            yield from flatten_keys(value, f"{path}{key}.", whole)
        else:
            yield f"{path}{key}", value


def parse_values(key: str, text: str) -> list[Any]:
    last = key.rpartition(".")[2]
    if not text:
        raise UsageError(f"{key}= has no value: give one, or {key}=null")
    if key in SIDES:
        parts = [text] if is_gguf(text) and _names_a_file(text) else _split_at_commas(text)
        return [*map(parse_stack, parts)]
    if not is_text_key(key):
        return _parse_by_hydra(key, text)
    whole = last in _SINGLE_KEYS or (last not in _WORD_KEYS and _names_a_file(text))
    return [_unquote(part) for part in ([text] if whole else _split_at_commas(text))]


def parse_stack(value: Any) -> list[str]:
    """Return the names of the variants to stack, given `a+b`, `[a,b]` or a list."""
    if isinstance(value, list | tuple):
        return [name for part in value for name in parse_stack(part)]
    if (str(value).endswith(YAML_SUFFIXES) or is_gguf(str(value))) and _names_a_file(str(value)):
        return [str(value)]
    names = [name.strip() for name in re.split(r"[+,]", str(value).strip().strip("[]'\""))]
    if not all(names):
        raise UsageError(f"variant={value} has an empty name: write a+b to stack, a,b to sweep")
    return names


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def _names_a_file(text: str) -> bool:
    try:
        return any(Path(p).expanduser().exists() for p in (text, text.rpartition(":")[0]) if p)
    except (OSError, ValueError, RuntimeError):
        return False


def _split_at_commas(text: str) -> list[str]:
    """Split at the commas that are outside brackets and quotes."""
    parts, depth, quote = [""], 0, ""
    for character in text:
        if quote:
            quote = "" if character == quote else quote
        elif character in "'\"" and not parts[-1]:
            quote = character
        elif character == "," and depth == 0:
            parts.append("")
            continue
        else:
            depth += (character == "[") - (character == "]")
        parts[-1] += character
    return parts


def _unquote(text: str) -> str | None:
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        return text[1:-1]
    return None if text == "null" else text


def _parse_by_hydra(key: str, text: str) -> list[Any]:
    try:
        override = OverridesParser.create().parse_override(f"key={text}")
        if override.is_sweep_override():
            return [_unwrap_quoted(value) for value in override.sweep_iterator()]
        return [override.value()]
    except HydraException:
        if text.startswith(("[", "{")):
            raise UsageError(
                f"{key}={text} cannot be read: close its brackets, and quote odd items"
            ) from None
        return [_unquote(part) for part in _split_at_commas(text)]


def _unwrap_quoted(value: Any) -> Any:
    if isinstance(value, list):
        return [_unwrap_quoted(item) for item in value]
    if isinstance(value, dict):
        return {name: _unwrap_quoted(item) for name, item in value.items()}
    return getattr(value, "text", value)
