"""Shows a sweep's progress on stderr."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

from rich import progress as bars
from rich.console import Console
from rich.table import Column

from evalkit.gate.budget import decimals
from evalkit.gate.verdict import Verdict
from evalkit.results.row import Row
from evalkit.text import join_items, printable

_PLAIN_LINE_SECONDS = 30


class Cancelled(KeyboardInterrupt):
    """End the work as Ctrl-C does, because the client that asked for it has gone."""


class Progress:
    """Redraws only on an event, which comes between timed calls. A log gets plain lines."""

    def __init__(self, quiet: bool = False) -> None:
        self._console = Console(
            stderr=True, quiet=quiet, markup=False, highlight=False, emoji=False
        )
        self._bar = bars.Progress(
            _text_column("{task.description}", 36),
            bars.BarColumn(bar_width=16),
            bars.MofNCompleteColumn(),
            _text_column("{task.fields[status]}", 40),
            console=self._console,
            auto_refresh=False,
            transient=True,
            disable=quiet or not self._console.is_interactive,
        )
        self._task = self._bar.add_task("", total=None, status="", visible=False)
        self._title, self._last_line = "", time.monotonic()
        self._total: int | None = None
        self._holder: str | None = None
        self._seconds_aside = 0.0

    def __enter__(self) -> "Progress":
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    @contextlib.contextmanager
    def resumable(self, command: str) -> Iterator[None]:
        """Show the bar, and after Ctrl-C say how to go on."""
        try:
            with self:
                yield
        except KeyboardInterrupt:
            self.say(f"Interrupted. To finish it: {command}")
            raise

    def say(self, message: str) -> None:
        self._console.print(printable(message), soft_wrap=True)

    def warn(self, message: str) -> None:
        self.say(f"warning: {message}")

    def begin(self, title: str, total: int | None) -> None:
        self._title, self._total = printable(title), total
        self._bar.reset(
            self._task, total=self._total, description=self._title, visible=True, status=""
        )

    def clock(self) -> float:
        """Return seconds that leave out transcribing, and waiting for another run's device."""
        return time.monotonic() - self._seconds_aside

    def is_cancelled(self) -> bool:
        """Tell whether the client has gone. A server overrides this."""
        return False

    def update(self, done: int | None = None, stage: str | None = None, **figures: Any) -> None:
        if self.is_cancelled():
            raise Cancelled
        self._seconds_aside += figures.get("seconds_aside", 0)
        if stage is None:
            return
        if (holder := figures.get("waiting_for")) and holder != self._holder:
            self.say(f"Waiting for the device, which is timing {holder}.")
        self._holder = holder
        self._total = figures.get("total", self._total)
        parts = [stage] if stage else []
        if figures.get("loss") is not None:
            parts.append(f"loss {figures['loss']:+.{decimals(figures['unit'])}f}{figures['unit']}")
        if figures.get("speedup") is not None:
            parts.append(f"speedup {figures['speedup']:.2f}x")
        status = ", ".join(parts)
        self._bar.update(self._task, completed=done, total=self._total, status=status, refresh=True)
        if self._bar.disable and time.monotonic() - self._last_line > _PLAIN_LINE_SECONDS:
            self._last_line = time.monotonic()
            self.say(f"{self._title}: {f'{done}/{self._total}, ' if done else ''}{status}")

    def finish(self, row: Row) -> None:
        """Say how a row ended. Only a failure is final before the error rate is shared out."""
        self._bar.update(self._task, visible=False)
        self._last_line = time.monotonic()
        if row.verdict is Verdict.ERROR:
            self.say(f"{self._title}: {row.verdict}: {join_items(row.reason)}")
        elif row.verdict is Verdict.REJECTED:
            self.say(f"{self._title}: {row.verdict}")
        else:
            self.say(f"{self._title}: measured")


def _text_column(template: str, width: int) -> bars.TextColumn:
    column = Column(no_wrap=True, max_width=width, overflow="ellipsis")
    return bars.TextColumn(template, markup=False, table_column=column)
