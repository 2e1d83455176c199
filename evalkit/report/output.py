"""Where a command's result goes, and in which format. It never replaces a file of the user's."""

import re
from pathlib import Path

from rich.text import Text

from evalkit.errors import UsageError
from evalkit.files import write_text
from evalkit.report.terminal import show

_SUFFIXES = {"xml": "junit", "htm": "html", "markdown": "md"}
# How evalkit's reports start. Those in text and Markdown are known by both of their ends.
_STARTS = re.compile(
    r"""\s*(
        (\[\s*\])?\s*\Z
        | <\?xml[^>]*>\s*<testsuites[^>]*\ name="evalkit"
        | <!doctype\ html>.*?<title>evalkit\ report</title>
        | \[\s*\{\s*"id":\ "[0-9a-f-]+",\s*"variant":
        | \{\s*"variant":\ "[^\n]*",\s*"verdict":\ "[A-Z]+",\s*"reason":
        | id,variant,model,task,data,metric,reference,
    )""",
    re.DOTALL | re.VERBOSE,
)
_TITLES = re.compile(
    r"### [A-Z]+: |(### )?[\w.:\\-]+: [^\n]+ on [^\n]+, [\d,]+ (sample|check)"
    r"|[^\n]+, on [^\n]+: [A-Z]+|[^\n]+, one block at a time|[\d,]+ tries on "
)
_ENDS = re.compile(r"(In brackets: one-sided .{,200}\.|None\s+of\s+this\s+is\s+a\s+verdict\.)\s*\Z")
_LOOKED_AT = 2000


def choose_format(given: str | None, output: str | None) -> str:
    suffix = Path(output or "").suffix[1:].lower()
    return given or _SUFFIXES.get(suffix, suffix)


def is_own_report(path: Path) -> bool:
    """Or else empty, so that nothing is lost with it."""
    with path.open("rb") as file:
        start = file.read(_LOOKED_AT).decode("latin-1")
        file.seek(max(0, path.stat().st_size - _LOOKED_AT))
        end = file.read().decode("latin-1").replace("\n  ", " ")
    return bool(
        _STARTS.match(start) or (_TITLES.match(start.replace("\n  ", " ")) and _ENDS.search(end))
    )


def refuse_to_replace(path: Path, is_own: bool, key: str) -> None:
    if not is_own:
        raise UsageError(f"{path} is not evalkit's to replace: move it, or choose another {key}")
    if not path.stat().st_mode & 0o222:
        raise UsageError(f"{path} is read-only: choose another {key}")


def deliver(result: str | Text, output: str | None) -> None:
    if output is not None:
        text, path = result.plain if isinstance(result, Text) else result, Path(output)
        path.parent.mkdir(parents=True, exist_ok=True)
        if output.startswith(("/dev/std", "/dev/fd/")) or (path.exists() and not path.is_file()):
            with path.open("a", encoding="utf-8") as stream:  # such as /dev/stdout
                stream.write(text + "\n")
            return
        if path.exists():
            refuse_to_replace(path, is_own_report(path), "--output")
        write_text(path.resolve(), text + "\n")
    elif isinstance(result, Text):
        show(result)
    else:
        print(result)
