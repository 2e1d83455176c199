"""Makes the output of `evalkit try` and `evalkit profile`, in the process with the workbench."""

import json
import os
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from evalkit.report.tries import render_profile, render_try
from evalkit.sweep.progress import Progress
from evalkit.workbench.bench import Workbench


class Responder(Progress):
    """Answers commands with one workbench, whose progress it passes to the current command."""

    def __init__(self) -> None:
        super().__init__(quiet=True)
        self._bench: Workbench | None = None
        self._planned_with: Any = None
        self.has_left: Callable[[], bool] = lambda: False

    @property
    def is_open(self) -> bool:
        return self._bench is not None

    def say(self, message: str) -> None:
        self._say(message)

    def is_cancelled(self) -> bool:
        return self.has_left()

    def respond(self, setup: Any, request: Any, say: Callable[[str], None]) -> dict[str, Any]:
        """Run a `try` or `profile` request, and return its output and exit code."""
        self._say = say
        # A key or a config may quote a variable.
        if self._bench and self._planned_with != (setup, dict(os.environ)):
            self._planned_with = None  # in case they are refused
            self._bench.set_keys(**setup)
        self._bench = bench = self._bench or Workbench(**setup, progress=self)
        self._planned_with = setup, dict(os.environ)
        if request["command"] == "profile":
            data: Any = bench.profile(request["starters"])
            text, code = render_profile(data), 0
        else:
            result = bench.attempt(request["kernel"], **request["keys"])
            data, text, code = asdict(result), render_try(result), result.status == "broken"
        is_json = request["format"] == "json"
        return {
            "out": json.dumps(data, allow_nan=False) if is_json else text.plain,
            "code": int(code),
        }

    def close(self) -> None:
        if self._bench:
            self._bench.close()
