"""The worker that keeps the baseline loaded. It never runs a kernel: each try gets a new process.

On a CPU that process is a fork, which takes milliseconds. A fork hangs once torch has run a
parallel op or started CUDA, so the keeper loads on one thread and runs nothing. On a GPU it is a
fresh worker, which loads the model while the next kernel is being written.
"""

import contextlib
import gc
import importlib
import json
import os
import signal
from pathlib import Path
from typing import Any

import torch

from evalkit.errors import JobError
from evalkit.measure.process_tree import MARK
from evalkit.measure.worker import Channel, answer_requests
from evalkit.sweep.supervisor import Worker
from evalkit.workbench.stages import Stages

_JOB_FILE = "job.json"
# Most tries would import these.
_LIKELY = ("torch._dynamo", "torch.utils.cpp_extension", "triton.language")


class Keeper:
    def __init__(self, channel: Channel, scratch: Path) -> None:
        self._channel, self._scratch = channel, scratch
        # The workbench sends it to end the try that is under way, and leave the model loaded.
        signal.signal(signal.SIGUSR2, lambda *_: setattr(self, "_is_cancelled", True))
        self._is_cancelled = False

    def open(self, job: dict[str, Any]) -> None:
        device = job["model"]["device"]
        self._forks = self._can_fork(device)
        if not self._forks:
            (self._scratch / _JOB_FILE).write_text(json.dumps(job))
            self._child = Worker(f"{__name__}:Spare", self._scratch, self._pass_on, device)
            return
        (stages := Stages(self._channel, self._scratch)).load(job, threads=1)
        for name in _LIKELY:
            with contextlib.suppress(ImportError):
                importlib.import_module(name)
        gc.freeze()  # or a child's collector would touch, and so copy, every page
        self._child = _Fork(stages, self._channel, self._pass_on)

    def ask(self, try_log: str, seconds: float, key: str, request: Any) -> dict[str, Any]:
        """Have a new process call Stages.answer. `key` is the one that sets `seconds`."""
        os.chdir(request["folder"])  # no process can start in a folder that is gone
        self._child.timeout_key, self._is_cancelled = key, False
        try:
            return {"answer": self._child.ask("answer", Path(try_log), seconds, **request)}
        except JobError as error:
            return {"error": str(error), "details": error.details}
        finally:
            self._child.stop()
            self._is_cancelled = False
            if not self._forks:
                self._child.start()

    def rest(self) -> None:
        """Frees the device."""
        self._child.stop()

    def _can_fork(self, device: str) -> bool:
        return device == "cpu" or not torch.cuda.is_available()

    def _pass_on(self, **event: Any) -> None:
        if self._is_cancelled:
            raise JobError("it was cancelled")
        if event:
            self._channel(**event, patient=True)  # the child's own timeout is what counts


class Spare(Stages):
    def __init__(self, channel: Channel, scratch: Path) -> None:
        super().__init__(channel, scratch)
        job = json.loads((scratch / _JOB_FILE).read_text())
        self.load(job, job["threads"])


class _Fork(Worker):
    """A worker that is a copy of this process, with the service as it stands."""

    patience = 0

    def __init__(self, service: Stages, channel: Channel, report: Any) -> None:
        super().__init__("", Path(), report)
        self._service, self._channel = service, channel

    def _spawn(self, output: int, *pipes: int) -> Any:
        if pid := os.fork():
            os.setpgid(pid, pid)
            return _Child(pid)
        try:
            os.environ[MARK] = self._mark
            self._connection.close()
            os.dup2(output, 1)
            os.dup2(output, 2)
            os.dup2(pipes[0], self._channel.connection.fileno(), inheritable=False)
            answer_requests(self._service, self._channel)
        finally:
            os._exit(1)


class _Child:
    """As much of Popen as a worker needs."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.returncode: int | None = None

    def poll(self) -> int | None:
        return self.wait(os.WNOHANG)

    def wait(self, flags: int = 0) -> int | None:
        if self.returncode is None and (found := os.waitpid(self.pid, flags))[0]:
            self.returncode = os.waitstatus_to_exitcode(found[1])
        return self.returncode
