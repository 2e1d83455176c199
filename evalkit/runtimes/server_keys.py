"""Decides which API key each server gets. A key goes only to the server that it was set for.

The parent decides, as only it sees every job. Workers inherit the decision in their environment.
"""

import json
import os
from collections import defaultdict
from collections.abc import Iterable
from urllib.parse import urlsplit

from evalkit.job import SIDES, Job
from evalkit.masking import hide

# Not OPENAI_API_KEY, which many people have set, and which would then go to any URL.
_SHARED = "EVALKIT_API_KEY"
_ASSIGNED = "EVALKIT_SERVER_KEYS"
_THIS_MACHINE = ("localhost", "127.0.0.1", "::1", "0.0.0.0", "::")
KEY_ADVICE = (
    f"set {_SHARED} if the command has one server, or else EVALKIT_BASELINE_API_KEY and "
    "EVALKIT_VARIANT_API_KEY, with one server on that side"
)


def assign_keys(jobs: Iterable[Job]) -> None:
    """Choose each server's key variable. One that could mean several servers is sent to none."""
    origins: dict[str, set[str]] = defaultdict(set)
    wanted: dict[str, list[str]] = defaultdict(list)
    for job in jobs:
        for side in SIDES:
            if not getattr(job, side).is_remote:
                continue
            options = getattr(job, side).runtime.options
            variable = f"EVALKIT_{side.upper()}_API_KEY"
            origin, path = locate(str(options["url"] or ""))
            origins[variable].add(origin)
            origins[_SHARED].add(origin)
            wanted[f"{origin}{path} {options['name']}"].append(variable)
    # From now on they are scrubbed, as a server may quote its key in an error.
    given = [name for name in origins if _read_key(name) and hide(_read_key(name))]
    usable = [name for name in given if len(origins[name]) == 1]
    assigned = {
        server: next((name for name in (*variables, _SHARED) if name in usable), "")
        for server, variables in wanted.items()
    }
    os.environ[_ASSIGNED] = json.dumps(assigned)


def key_for(url: str, name: str | None) -> str:
    assigned = json.loads(os.environ.get(_ASSIGNED, "{}"))
    return _read_key(assigned.get(f"{''.join(locate(url))} {name}", ""))


def locate(url: str) -> tuple[str, str]:
    """Return a URL's origin and its path, the same however they are spelled."""
    try:
        parts = urlsplit(url)
        port = parts.port or (443 if parts.scheme == "https" else 80)
    except ValueError:  # the client refuses it
        return url, ""
    host = "localhost" if parts.hostname in _THIS_MACHINE else parts.hostname
    return f"{parts.scheme}://{host}:{port}", parts.path.rstrip("/").removesuffix("/v1")


def _read_key(variable: str) -> str:
    return os.environ.get(variable, "").strip()
