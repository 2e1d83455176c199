"""Stops a grader that runs a model's text as code, as by `eval`, sympy's parser or a subprocess.

It keeps an honest grader from doing harm unasked. It is no sandbox.
"""

import contextlib
import functools
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from evalkit.errors import MisfitError

# Python's audit events. `ast.literal_eval` only compiles, and so may run.
_RUNS_CODE = {
    "exec", "os.exec", "os.fork", "os.forkpty", "os.posix_spawn", "os.spawn", "os.system",
    "subprocess.Popen",
}  # fmt: skip
# These run only code that they write themselves, or a task's own templates.
_GENERATORS = {"collections", "dataclasses", "typing", "jinja2"}
# For each grading under way: the frame that asked for it, and the modules that tried to run code.
_gradings: list[tuple[FrameType, list[str]]] = []


@contextlib.contextmanager
def refusing_code(task: str) -> Iterator[None]:
    """Block code that a grader runs, and raise at the end, as it may catch errors and score 0."""
    _install_hook()
    callers: list[str] = []
    _gradings.append((sys._getframe(2), callers))
    try:
        yield
    finally:
        _gradings.pop()
        if callers:
            raise MisfitError(
                f"{task} runs what the model writes as code (in {callers[0]}), with no sandbox: "
                f"if this machine may do that, add allow_code={task}"
            ) from None


@functools.cache
def _install_hook() -> None:
    sys.addaudithook(_audit)  # it can never be removed


def _audit(event: str, _arguments: Any) -> None:
    if not _gradings or event not in _RUNS_CODE:
        return
    (start, callers), frame = _gradings[-1], sys._getframe(1)
    module = str(frame.f_globals.get("__name__"))
    if module.partition(".")[0] not in _GENERATORS and not _is_importing(frame, start):
        callers.append(module)
        raise PermissionError("evalkit lets no grader run code without allow_code")


def _is_importing(frame: FrameType | None, start: FrameType) -> bool:
    """Tell whether the grader is importing a library, which runs that library's code."""
    while frame and frame is not start:
        if frame.f_code.co_filename.startswith("<frozen importlib"):
            return True
        frame = frame.f_back
    return False
