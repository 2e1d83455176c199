"""Reads YAML as people write and save it."""

from pathlib import Path
from typing import Any

import yaml

from evalkit.config.overrides import is_text_key
from evalkit.data.textfile import read_text
from evalkit.errors import UsageError

_MAX_BYTES, _MAX_VALUES = 1 << 22, 100_000


def read_yaml(path: Path, kind: str, blanks: bool = True) -> dict[str, Any]:
    """Read a file that Hydra does not compose. `kind` says what it should be, as in "a policy".

    Without `blanks`, a key that has no value is refused, where YAML would read it as null.
    """
    if not path.is_file():
        raise UsageError(f"{path} does not exist: give {kind}'s YAML file")
    if path.stat().st_size > _MAX_BYTES:
        raise UsageError(f"{path} is over 4 MiB, so it is not {kind}: give its YAML file")
    text = read_text(path)
    try:
        _check_tree(yaml.compose(text, yaml.SafeLoader), blanks)
        return restore_text_values(yaml.safe_load(text), path, kind.split()[-1])
    except UsageError:
        raise
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise UsageError(f"{path} cannot be used: {explain_yaml(error)}") from None


def explain_yaml(error: Exception) -> str:
    if isinstance(error, UnicodeError | yaml.reader.ReaderError):
        return "save it as UTF-8"
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
        return f"line {error.problem_mark.line + 1}: {error.problem}"
    return str(error).strip().partition("\n")[0]


def restore_text_values(values: Any, file: Path, group: str = "") -> dict[str, Any]:
    """Undo YAML's reading of `language: no` as false, and of `1234e56` as a number."""

    def restore(parsed: Any, written: Any, path: str) -> None:
        if isinstance(parsed, list) and isinstance(written, list):
            for item, spelled in zip(parsed, written, strict=False):
                restore(item, spelled, path)
        elif isinstance(parsed, dict) and isinstance(written, dict):
            for key, value in parsed.items():
                if isinstance(value, bool | int | float) and is_text_key(f"{path}{key}"):
                    parsed[key] = written.get(key, str(value))
                restore(value, written.get(key, {}), f"{path}{key}.")

    if not isinstance(values, dict):
        raise UsageError(f"{file} must hold keys and values")
    restore(values, yaml.load(read_text(file), yaml.BaseLoader) or {}, f"{group}.")
    return values


def _check_tree(root: Any, blanks: bool) -> None:
    """Refuse bad keys, such as repeats that YAML takes silently, and aliases that blow up."""
    pending = [root]
    for node in pending:
        if len(pending) > _MAX_VALUES:
            raise ValueError(f"its aliases give over {_MAX_VALUES:,} values")
        if isinstance(node, yaml.SequenceNode):
            pending += node.value
        elif isinstance(node, yaml.MappingNode):
            seen = set()
            for key, value in node.value:
                line = key.start_mark.line + 1
                if not key.tag.endswith((":str", ":merge")):
                    raise ValueError(f"line {line}: a key must be text: put it in quotes")
                if key.value in seen:
                    raise ValueError(f"line {line}: {key.value} is there twice: rename one")
                if not blanks and value.tag.endswith(":null") and not value.value:
                    raise ValueError(
                        f"line {line}: {key.value} has no value: give one, or remove it"
                    )
                seen.add(key.value)
                pending.append(value)
