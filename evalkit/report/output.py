"""Where a command's result goes, and in which format."""

from pathlib import Path

from rich.text import Text

from evalkit.files import write_text
from evalkit.report.terminal import show

_SUFFIXES = {"xml": "junit", "htm": "html", "markdown": "md"}


def choose_format(given: str | None, output: str | None) -> str:
    suffix = Path(output or "").suffix[1:].lower()
    return given or _SUFFIXES.get(suffix, suffix)


def deliver(result: str | Text, output: str | None) -> None:
    if output is not None:
        text = result.plain if isinstance(result, Text) else result
        Path(output).parent.mkdir(parents=True, exist_ok=True)
        if Path(output).is_file() or not Path(output).exists():
            write_text(Path(output).resolve(), text + "\n")
        else:  # such as /dev/stdout
            Path(output).write_text(text + "\n", encoding="utf-8")
    elif isinstance(result, Text):
        show(result)
    else:
        print(result)
