"""The worker process. It answers its parent's requests, and sends it events meanwhile."""

import contextlib
import errno
import faulthandler
import json
import os
import signal
import sys
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

from evalkit.errors import Blame, EvalkitError, JobError, MisfitError, MissingDataError, summarize
from evalkit.masking import scrub
from evalkit.usercode.environment import remember_environment
from evalkit.usercode.targets import load_target
from evalkit.worker.heap import importing_quickly, keep_freed_memory
from evalkit.worker.process_tree import start_watchdog
from evalkit.worker.protocol import call_method, encode


def as_job_error(error: BaseException) -> JobError:
    failure = _explain(error)
    return JobError(scrub(str(failure)), failure.blame)


def _explain(error: BaseException) -> JobError:
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        remedy = "free some space, and the same command goes on from here"
        return JobError(f"the disk is full: {remedy}", Blame.OUTSIDE)
    if isinstance(error, EvalkitError):
        return JobError(
            str(error), Blame.MISFIT if isinstance(error, MisfitError) else Blame.VARIANT
        )
    if isinstance(error, SystemExit):
        return JobError(f"it exited the process, with code {error.code}")
    text = str(error).lower()  # torch's CPU allocator and Triton raise a plain RuntimeError
    if isinstance(error, MemoryError) or "out of memory" in text or "allocate memory" in text:
        remedy = "lower batch_size, or set timing.resident=one"
        return JobError(f"it ran out of memory: {remedy}", Blame.RESOURCES)
    if "active drivers" in text:
        remedy = "name the kernel as file.py:name, and it is interpreted"
        return JobError(f"Triton found no GPU: {remedy}")
    return JobError(f"it raised {summarize(error)}")


class Channel:
    """Holds the worker's end of its pipe. Calling it sends an event."""

    def __init__(self, descriptor: int) -> None:
        self.connection = Connection(descriptor)

    def __call__(self, **event: Any) -> None:
        self.connection.send_bytes(encode(event))


def serve(parent_fd: int, lifeline_fd: int, scratch: str, target: str, triton_device: str) -> None:
    """Set the process up, and answer requests by the methods of the class `target`."""
    remember_environment()
    start_watchdog(lifeline_fd, parent_fd, scratch)
    os.set_inheritable(parent_fd, False)
    with contextlib.suppress(OSError):  # when memory runs out, lose one row and not the sweep
        Path("/proc/self/oom_score_adj").write_text("1000")
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    faulthandler.register(signal.SIGALRM, chain=True)  # it ends, so that the stack is printed last
    with importing_quickly():
        if triton_device:
            interpret_without_gpu(triton_device)
        service = load_target(target)
    keep_freed_memory()  # after the imports, whose freed memory no model would reuse
    send = Channel(parent_fd)
    answer_requests(service(send, Path(scratch)), send)


def interpret_without_gpu(device: str) -> None:
    """Set TRITON_INTERPRET if there is no GPU. Call it before transformers imports Triton."""
    import torch

    from evalkit.store.identity import machine  # not before the watchdog's fork: it loads NumPy

    if device == "cpu" or not torch.cuda.is_available():
        machine()  # remembered as the parent saw it
        os.environ["TRITON_INTERPRET"] = "1"


def answer_requests(service: Any, send: Channel) -> NoReturn:
    while True:
        method, arguments = json.loads(send.connection.recv_bytes())
        try:
            send(answer=call_method(service, method, arguments))
        except BaseException as error:
            with contextlib.suppress(OSError):
                traceback.print_exc()
            failure = as_job_error(error)
            expected = type(error) in (EvalkitError, MisfitError, MissingDataError)
            send(error=str(failure), blame=failure.blame, expected=expected)


if __name__ == "__main__":
    serve(int(sys.argv[1]), int(sys.argv[2]), *sys.argv[3:])
