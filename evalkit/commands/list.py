"""`evalkit list`."""

import argparse
import json
from typing import Any

from rich.text import Text

from evalkit.config.compose import TASK_FACTS
from evalkit.config.jobs import metrics_of
from evalkit.config.loader import ConfigLoader, built_in, describe
from evalkit.config.overrides import flatten_keys
from evalkit.masking import mask
from evalkit.terminal import show, wrap


def main(arguments: argparse.Namespace) -> int:
    loader = ConfigLoader(arguments.config_dir)
    lines: list[Text] = []
    for group in ("task", "variant", "suite"):
        lines.append(Text(f"{group}=", "bold underline"))
        for name, file in loader.files(group).items():
            values = {} if group == "suite" else loader.option(group, name)
            lines += wrap(f"{name} (yours)" if loader.is_users(group, name) else name, "  ", "bold")
            lines += wrap(describe(file), "      ", "")
            options = _format_task_keys(values) if group == "task" else _format_variant_keys(values)
            lines += wrap(options, "      ", "dim")
        lines.append(Text())
    keys = {k: v for k, v in built_in("config").items() if k != "defaults" and "${" not in str(v)}
    flat = flatten_keys(keys, whole=lambda _, inner: not inner)
    keys = dict(sorted(flat, key=lambda entry: "." in entry[0]))  # the sections go last
    lines.append(Text("other keys", "bold underline"))
    lines += wrap(f"model= data= metric= budget= batch_size= {_format_keys(keys)}", "  ", "")
    show(Text("\n").join(lines))
    return 0


def _format_task_keys(task: dict[str, Any]) -> str:
    shown = {key: task[key] for key in ("model", "data", "budget") if task.get(key)}
    shown |= {key: value for key, value in task.items() if key not in TASK_FACTS}
    return f"metric={'|'.join(metrics_of(task) or [str(task.get('metric'))])} {_format_keys(shown)}"


def _format_variant_keys(entries: dict[str, Any]) -> str:
    hidden = ("swap", "declares")
    return "; ".join(
        f"variant.{name}.*: {_format_keys({k: v for k, v in entry.items() if k not in hidden})}"
        for name, entry in entries.items()
        if isinstance(entry, dict)
    )


def _format_keys(values: dict[str, Any]) -> str:
    return " ".join(
        f"{key}={value if isinstance(value, str) and value.isprintable() else json.dumps(value)}"
        for key, value in mask(values).items()
    )
