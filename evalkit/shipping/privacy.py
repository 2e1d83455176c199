"""Keeps private files out of an export, which is made to be handed on."""

import re
import shlex
import stat
from collections.abc import Sequence
from pathlib import Path

from evalkit.errors import UsageError
from evalkit.masking import has_secret_text, is_secret_name

_KEY_FILE = re.compile(
    r"id_(rsa|dsa|ecdsa|ed25519).*|_?netrc|pgpass|htpasswd|kubeconfig|env(\.(?!py$).*)?"
    r"|.*\.(env|pem|ppk|p8|p12|pfx|jks|keystore|kdbx)"
)
_CREDENTIAL = re.compile(
    r"-----BEGIN [A-Z ]*PRIVATE KEY|\bBearer [\w.~+/-]{16,}|\blogin\s+\S+\s+password\s+\S"
    r"|\b(AKIA[A-Z0-9]{16}\b|AIza[\w-]{35}|(xox[abp]|glpat)-[\w-]{16,})"
)
# NAME=VALUE or "NAME": "VALUE". In code, only a quoted value is no expression.
_SETTING = r"""(?<![\w.-])([\w.-]+)["'\]]*[ \t]*(?:: *str *)?[:=][ \t]*"""
_QUOTED = re.compile(_SETTING + r"""["']([^\s"']{6,})["']""")
_BARE = re.compile(_SETTING + r"([^\s\"'\[{]{6,})")
# Outside code, also <NAME>VALUE, or a quoted phrase.
_TAGGED = re.compile(r"<([\w.-]+)>([^\s<]{6,})")
_PHRASE = re.compile(_SETTING + r"""["']([^\n"']{6,})["']""")
_CODE = {".py", ".c", ".cc", ".cpp", ".cxx", ".cu", ".cuh", ".h", ".hpp", ".inc", ".inl", ".ptx"}
_SCANNED_BYTES = 1 << 22


def refuse_private(files: Sequence[Path], root: Path, allowed: Sequence[str]) -> None:
    """Raise for the files under `root` that look private, unless the user has allowed each."""
    named = {Path(name).expanduser().resolve() for name in allowed}
    private = {
        _relative_to_cwd(path): reason
        for path in files
        if path.resolve() not in named and (reason := _why_private(path, root))
    }
    if private:
        reasons = "; ".join(f"{name} {reason}" for name, reason in private.items())
        raise UsageError(
            f"the export would hold files that the kernel reads and that look private ({reasons}): "
            f"keep the kernel from reading them, or add --allow-files {shlex.join(private)}"
        )


def _why_private(path: Path, root: Path) -> str | None:
    """Say why a file looks private. A link is judged by its own name and by its target's."""
    places = [p for name in (path, path.resolve()) for p in _unshared_paths(name, root)]
    if any(place.name.startswith(".") for place in places):
        return "is hidden"
    if any(not place.stat().st_mode & _public_mode_bit(place) for place in places):
        return "is not readable by others"
    for name in (path.name.lower(), path.resolve().name.lower()):
        if _KEY_FILE.fullmatch(name) or is_secret_name(name):
            return "is named like a secret"
    with path.open("rb") as file:
        text = file.read(_SCANNED_BYTES).decode("utf-8", "replace")
    return "seems to hold a secret" if _holds_secret(text, path.suffix in _CODE) else None


def _unshared_paths(path: Path, root: Path) -> list[Path]:
    """Return the file and its folders, less those that all the copied files lie in."""
    shared = {root, *root.parents, root.resolve(), *root.resolve().parents}
    return [place for place in (path, *path.parents) if place not in shared]


def _public_mode_bit(path: Path) -> int:
    return stat.S_IXOTH if path.is_dir() else stat.S_IROTH


def _holds_secret(text: str, is_code: bool) -> bool:
    if _CREDENTIAL.search(text) or has_secret_text(text):
        return True
    forms = [_QUOTED] if is_code else [_BARE, _PHRASE, _TAGGED]
    settings = [setting for form in forms for setting in form.findall(text)]
    # Attention has keys, and a vocabulary has tokens.
    return any(
        is_secret_name(name) and (name.lower() not in ("key", "token") or len(value) >= 32)
        for name, value in settings
    )


def _relative_to_cwd(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
