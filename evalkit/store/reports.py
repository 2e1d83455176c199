"""Where a command's result goes, and in which format. It never replaces a file of the user's."""

import contextlib
import re
from pathlib import Path

from rich.text import Text

from evalkit.errors import UsageError
from evalkit.files import default_cache_dir, digest_file, write_text
from evalkit.terminal import show

_SUFFIXES = {"xml": "junit", "htm": "html", "markdown": "md"}
# The summaries of `approve` may come from another machine, so they are known by their form.
_JUNIT = re.compile(r"""\s*(<\?xml[^>]*>\s*<testsuites[^>]* name="evalkit"|\Z)""")
_TITLE = re.compile(r"### [A-Z]+: ")
_FOOTER = re.compile(r"In brackets: one-sided .{,200}\.\s*\Z")
_PEEK_BYTES = 2000


def choose_format(given: str | None, output: str | None) -> str:
    suffix = Path(output or "").suffix[1:].lower()
    return given or _SUFFIXES.get(suffix, suffix)


def is_own_report(path: Path) -> bool:
    """Tell whether the file looks like a summary of `approve`, which is set aside and not lost."""
    with path.open("rb") as file:
        start = file.read(_PEEK_BYTES).decode("latin-1")
        file.seek(max(0, path.stat().st_size - _PEEK_BYTES))
        end = file.read().decode("latin-1").replace("\n  ", " ")
    is_summary = _JUNIT.match(start) or (_TITLE.match(start) and _FOOTER.search(end))
    return bool(is_summary) or is_unchanged_report(path)


def is_unchanged_report(path: Path) -> bool:
    """Tell whether `write_report` has noted the hash of this very content."""
    return _receipt_path(path).exists()


def write_report(path: Path, text: str, like: Path | None = None) -> None:
    """Write a report and note its hash, so that `--output` may replace it while it is unchanged."""
    write_text(path, text, like)
    with contextlib.suppress(OSError):  # the next command then refuses, and nothing is lost
        receipt = _receipt_path(path)
        receipt.parent.mkdir(parents=True, exist_ok=True)
        receipt.touch()


def _is_safe_to_overwrite(path: Path, content: bytes) -> bool:
    if path.stat().st_size <= len(content) and path.read_bytes() in (b"", content):
        return True
    return is_unchanged_report(path)


def _receipt_path(report: Path) -> Path:
    return Path(default_cache_dir(), "reports", digest_file(report)).expanduser()


def refuse_to_replace(path: Path, is_own: bool, key: str) -> None:
    """Raise if the file is not evalkit's own, or is read-only."""
    if not is_own:
        raise UsageError(f"{path} is not evalkit's to replace: move it, or choose another {key}")
    if not path.stat().st_mode & 0o222:
        raise UsageError(f"{path} is read-only: choose another {key}")


def write_or_print(result: str | Text, output: str | None) -> None:
    if output is not None:
        text, path = result.plain if isinstance(result, Text) else result, Path(output)
        path.parent.mkdir(parents=True, exist_ok=True)
        if output.startswith(("/dev/std", "/dev/fd/")) or (path.exists() and not path.is_file()):
            with path.open("a", encoding="utf-8") as stream:  # such as /dev/stdout
                stream.write(text + "\n")
            return
        if path.exists():
            if not _is_safe_to_overwrite(path, (text + "\n").encode()):
                raise UsageError(
                    f"{path} is not a report just as evalkit wrote it here, and may hold your "
                    "edits: move or delete it, or choose another --output"
                )
            refuse_to_replace(path, True, "--output")
        write_report(path.resolve(), text + "\n")
    elif isinstance(result, Text):
        show(result)
    else:
        print(result)
