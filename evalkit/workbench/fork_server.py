"""The worker that keeps the baseline loaded. It never runs a kernel: each try gets a new process.

On a CPU that process is a fork, which takes milliseconds. A fork hangs once torch has run a
parallel op or started CUDA, so this one loads on one thread and runs nothing. On a GPU it is a
fresh worker, which loads the model while the next kernel is being written.
"""

import contextlib
import gc
import importlib
import os
import signal
from pathlib import Path
from typing import Any

import pydantic
import torch

from evalkit.errors import JobError
from evalkit.job import Job
from evalkit.workbench.stages import Stages
from evalkit.workbench.variables import StageRequest
from evalkit.worker.client import Worker
from evalkit.worker.process_tree import WORKER_ID
from evalkit.worker.protocol import encode
from evalkit.worker.server import Channel, answer_requests

_JOB_FILE = "job.json"
# Most tries would import these.
_PRELOADED_MODULES = ("torch._dynamo", "torch.utils.cpp_extension", "triton.language")


class ForkServer:
    def __init__(self, channel: Channel, scratch: Path) -> None:
        self._channel, self._scratch = channel, scratch
        # The workbench sends it to end the try that is under way, and leave the model loaded.
        signal.signal(signal.SIGUSR2, lambda *_: setattr(self, "_is_cancelled", True))
        self._is_cancelled = False

    def open(self, *, job: Job) -> None:
        device = job.model.device
        self._forks = self._can_fork(device)
        if not self._forks:
            (self._scratch / _JOB_FILE).write_bytes(encode(job))
            service = f"{__name__}:StandbyWorker"
            self._child = Worker[Stages](service, self._scratch, self._relay_event, device)
            return
        (stages := Stages(self._channel, self._scratch)).load(job, threads=1)
        for name in _PRELOADED_MODULES:
            with contextlib.suppress(ImportError):
                importlib.import_module(name)
        gc.freeze()  # or a child's collector would touch, and so copy, every page
        self._child = _Fork(stages, self._channel, self._relay_event)

    def forward(self, *, request: StageRequest, log: Path, seconds: float, key: str) -> Any:
        """Have a new process answer the request. `key` names the setting behind the timeout."""
        os.chdir(request.folder)  # no process can start in a folder that is gone
        self._child.timeout_key, self._is_cancelled = key, False
        try:
            return {"answer": self._child.remote(log, seconds).answer(request=request)}
        except JobError as error:
            return {"error": str(error), "details": error.details}
        finally:
            self._child.stop()
            self._is_cancelled = False
            if not self._forks:
                self._child.start()

    def free_device(self) -> None:
        self._child.stop()

    def _can_fork(self, device: str) -> bool:
        return device == "cpu" or not torch.cuda.is_available()

    def _relay_event(self, **event: Any) -> None:
        if self._is_cancelled:
            raise JobError("it was cancelled")
        if event:
            self._channel(**event, patient=True)  # the child's own timeout is what counts


class StandbyWorker(Stages):
    """Loads the model ahead of the next try, where forking is not possible."""

    def __init__(self, channel: Channel, scratch: Path) -> None:
        super().__init__(channel, scratch)
        job = pydantic.TypeAdapter(Job).validate_json((scratch / _JOB_FILE).read_bytes())
        self.load(job, job.threads)


class _Fork(Worker[Stages]):
    """Runs a worker as a copy of this process, with the service as it stands."""

    patience = 0

    def __init__(self, service: Stages, channel: Channel, report: Any) -> None:
        super().__init__("", Path(), report)
        self._service, self._channel = service, channel

    def _spawn(self, output: int, *pipes: int) -> Any:
        if pid := os.fork():
            os.setpgid(pid, pid)
            return _Child(pid)
        try:
            os.environ[WORKER_ID] = self._worker_id
            self._connection.close()
            os.dup2(output, 1)
            os.dup2(output, 2)
            os.dup2(pipes[0], self._channel.connection.fileno(), inheritable=False)
            answer_requests(self._service, self._channel)
        finally:
            os._exit(1)


class _Child:
    """Gives a forked process as much of Popen's interface as a worker needs."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.returncode: int | None = None

    def poll(self) -> int | None:
        return self.wait(os.WNOHANG)

    def wait(self, flags: int = 0) -> int | None:
        if self.returncode is None:
            pid, status = os.waitpid(self.pid, flags)
            self.returncode = os.waitstatus_to_exitcode(status) if pid else None
        return self.returncode
