"""Records which environment variables users' code reads."""

import contextlib
import os
import re
import sys
from collections.abc import Callable, Container, Iterator, Mapping
from pathlib import Path
from types import FrameType
from typing import Any

_SPELLED_NAME = re.compile(r"""["']([A-Z][A-Z0-9_]{2,})["']""")

# A worker's environment, before any library has changed it.
_given: dict[str, str] = {}


def remember_environment() -> None:
    _given.update(os.environ)


def given_environment() -> Mapping[str, str]:
    return _given or os.environ


@contextlib.contextmanager
def watching_variables(code: Container[str], note: Callable[[str], None]) -> Iterator[None]:
    """Call `note` with each variable's name that a frame of the files in `code` reads.

    Code that copies or scans the whole environment reads every name and uses few. It gets each name
    that its file spells, as a prefix such as `MY_*`.
    """
    environ: Any = type(os.environ)
    get, iterate = environ.__getitem__, environ.__iter__
    scans: set[tuple[Any, int]] = set()

    def users_frame() -> FrameType | None:
        torch = sys.modules.get("torch")
        if torch and torch.compiler.is_compiling():
            return None
        frame: FrameType | None = sys._getframe(2)
        while frame and frame.f_code.co_filename.startswith("<frozen "):  # os.getenv and the like
            frame = frame.f_back
        return frame if frame and frame.f_code.co_filename in code else None

    def get_and_note(mapping: Any, name: Any) -> Any:
        if (frame := users_frame()) and (frame.f_code, frame.f_lasti) not in scans:
            note(os.fsdecode(name))
        return get(mapping, name)

    def iterate_and_note(mapping: Any) -> Any:
        if (frame := users_frame()) and (frame.f_code, frame.f_lasti) not in scans:
            scans.add((frame.f_code, frame.f_lasti))
            for name in _SPELLED_NAME.findall(Path(frame.f_code.co_filename).read_text("latin-1")):
                note(f"{name}*")
        return iterate(mapping)

    environ.__getitem__, environ.__iter__ = get_and_note, iterate_and_note
    try:
        yield
    finally:
        environ.__getitem__, environ.__iter__ = get, iterate
