"""Starts a worker, passes it requests, and notices when it dies or hangs."""

import contextlib
import functools
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator
from multiprocessing import Pipe
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, Generic, TypeVar, cast

from evalkit.errors import Blame, JobError
from evalkit.worker.failures import with_details
from evalkit.worker.logs import WorkerOutput
from evalkit.worker.process_tree import WORKER_ID, kill_process_tree
from evalkit.worker.protocol import Arguments, Proxy, Report, encode

# What a scheduler, a closed terminal or a user sends.
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGINT)
# glibc keeps small freed blocks apart, where they stop large ones from merging. With inputs of
# ever new sizes, a heap that is never given back would grow to several times what is in use.
_HEAP = {"GLIBC_TUNABLES": "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0"}
# While a worker is silent, its parent reports an empty event this often, and may be cancelled then.
_PULSE_SECONDS = 0.25
Service = TypeVar("Service")


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    Path(tempfile.gettempdir()).mkdir(parents=True, exist_ok=True)  # it may have been cleaned away
    with tempfile.TemporaryDirectory(prefix="evalkit-", ignore_cleanup_errors=True) as scratch:
        yield Path(scratch)


class Worker(Generic[Service]):
    """A worker is a process that holds one service, which is named as `module:Class`.

    With `triton_device`, it interprets Triton kernels unless that device is a GPU.
    """

    # Importing torch and loading weights may take this long, whatever the timeout.
    patience = 1800
    # The key that gives a hung request more time.
    timeout_key = "timeout"

    def __init__(
        self,
        service: str,
        scratch: Path,
        report: Report,
        triton_device: str = "",
        environment: dict[str, str] | None = None,
    ) -> None:
        self._environment = environment or {}
        self._arguments, self._report = [str(scratch), service, triton_device], report
        self._process: subprocess.Popen[bytes] | None = None

    def remote(self, log: Path, timeout: float, returns: Any = Any) -> Service:
        """Return its service, whose methods take keywords and print to that log.

        An answer stays plain JSON, unless `returns` names its type.
        """
        return cast(Service, Proxy(functools.partial(self._call, log, timeout), returns))

    def _call(self, log: Path, timeout: float, method: str, arguments: Arguments) -> Any:
        if not self.is_running:  # if it died while idle, that is no job's fault
            self.stop()
        patient = self._process is None
        process = self._process or self.start()
        try:
            with self._output.logging_to(log):
                with contextlib.suppress(ConnectionError):
                    self._connection.send_bytes(encode([method, arguments]))
                return self._wait_for_answer(process, timeout, patient)
        except JobError as error:
            raise with_details(error, self._output.latest()) from None

    @property
    def is_running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def _wait_for_answer(self, process: Any, timeout: float, patient: bool) -> Any:
        while True:
            try:
                event = self._next_event(process, max(timeout, self.patience if patient else 0))
            except JobError:
                self.stop()
                raise
            if "answer" in event:
                return event["answer"]
            if "error" in event:
                if not event["expected"]:  # its state can no longer be trusted
                    self.stop()
                raise JobError(event["error"], Blame(event["blame"]))
            patient = event.pop("patient", False)
            self._report(**event)

    def send_signal(self, number: int) -> None:
        if self._process and self.is_running:
            os.kill(self._process.pid, number)

    def stop(self) -> None:
        if self._process is not None:
            kill_process_tree(self._process.pid, self._worker_id)
            self._process.wait()
            self._process = None
            self._output.close()
            self._connection.close()
            os.close(self._lifeline)

    def start(self) -> Any:
        """Start the process without waiting for it. A call starts one too, if none is running."""
        self._report(stage="starting")
        self._connection, other_end = Pipe()
        lifeline, self._lifeline = os.pipe()
        self._worker_id = os.environ.get(WORKER_ID, "") + uuid.uuid4().hex
        self._output = WorkerOutput()
        self._process = self._spawn(self._output.inlet, other_end.fileno(), lifeline)
        other_end.close()
        os.close(lifeline)
        return self._process

    def _spawn(self, output: int, *pipes: int) -> Any:
        # -P: a folder named `kernels` or `evalkit` where the user stands must not be imported.
        command = [sys.executable, "-P", "-u", "-m", "evalkit.worker.server"]
        quiet = {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "TOKENIZERS_PARALLELISM": "false"}
        return subprocess.Popen(
            [*command, *map(str, pipes), *self._arguments],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=pipes,
            start_new_session=True,
            env=_HEAP | os.environ | self._environment | quiet | {WORKER_ID: self._worker_id},
        )

    def _next_event(self, process: "subprocess.Popen[bytes]", timeout: float) -> dict[str, Any]:
        deadline = time.monotonic() + timeout
        while self._connection not in wait([self._connection, self._output.outlet], _PULSE_SECONDS):
            self._output.drain()
            self._report()
            if process.poll() is not None:  # a child of the kernel's holds the pipe open
                raise _explain_death(process.returncode)
            if time.monotonic() > deadline:
                self.send_signal(signal.SIGALRM)  # it prints where it is, and ends
                for _ in range(4):
                    time.sleep(0.05)
                    self._output.drain()
                reason = f"one batch took over {timeout:g} s (raise it by {self.timeout_key}=)"
                raise JobError(f"it hung: {reason}", Blame.RESOURCES)
        try:
            return json.loads(self._connection.recv_bytes())
        except (EOFError, OSError):
            while process.poll() is None:  # it may print more than the pipe holds as it ends
                self._output.drain()
                time.sleep(0.01)
            raise _explain_death(process.returncode) from None


def _explain_death(code: int) -> JobError:
    if code >= 0:
        return JobError(f"it exited the process, with code {code}")
    name = signal.Signals(-code).name
    if -code == signal.SIGKILL:
        reason = "it was killed, most likely for running out of memory: lower batch_size"
        return JobError(reason, Blame.OUTSIDE)
    if -code in _STOP_SIGNALS:
        return JobError(f"it was stopped by {name}: the same command resumes it", Blame.OUTSIDE)
    return JobError(f"it crashed with {name} ({signal.strsignal(-code)})")
