"""Takes what a worker prints to a log, in bounded memory and disk space."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from evalkit.masking import scrub

LOG_BYTES = 4 << 20
# What a log that outgrows this keeps of its start, and of its end. No pipe holds more.
_KEPT_BYTES = 1 << 20
_GAP = b"[evalkit left out the middle of this log, which was too long]\n"


class WorkerOutput:
    """Pipes a worker's output to a log. A worker that prints faster than it is read must wait."""

    def __init__(self) -> None:
        self.outlet, self.inlet = os.pipe()
        os.set_blocking(self.outlet, False)
        self._log: Path | None = None
        self._latest, self._is_open = bytearray(), True

    @contextlib.contextmanager
    def logging_to(self, log: Path) -> Iterator[None]:
        log.touch()
        self._log, self._latest = log, bytearray()
        try:
            yield
        finally:
            self.drain()
            self._log = None
            if self._latest:
                _scrub_log(log)

    def latest(self) -> str:
        """Return the end of what the last request printed."""
        return self._latest.decode(errors="replace")

    def drain(self) -> None:
        # The pipe may be empty. If the disk is full, the job itself will say so.
        with contextlib.suppress(OSError):
            if self._is_open and self._log:
                self._latest += (printed := os.read(self.outlet, _KEPT_BYTES))
                del self._latest[:-_KEPT_BYTES]
                _append(self._log, printed)

    def close(self) -> None:
        self.drain()
        self._is_open = False
        os.close(self.outlet)
        os.close(self.inlet)


def _append(log: Path, printed: bytes) -> None:
    """Append to the log, and cut out its middle if it would outgrow LOG_BYTES."""
    with log.open("a+b") as file:
        if (size := file.tell()) + len(printed) > LOG_BYTES:
            # Only whole lines are kept, since a secret that is cut in two would not be scrubbed.
            start = os.pread(file.fileno(), _KEPT_BYTES, 0).partition(_GAP)[0]
            end = os.pread(file.fileno(), _KEPT_BYTES, size - _KEPT_BYTES)
            file.truncate(start.rfind(b"\n") + 1)
            file.write(_GAP + end.partition(b"\n")[2])
        file.write(printed)


def _scrub_log(log: Path) -> None:
    with contextlib.suppress(OSError):
        text = log.read_text("utf-8", "surrogateescape")
        if (clean := scrub(text)) != text:
            log.write_text(clean, "utf-8", "surrogateescape")
