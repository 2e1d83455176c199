"""The worker process. It reads requests and writes events, one JSON object per line."""

import contextlib
import errno
import faulthandler
import json
import os
import sys
import traceback
from pathlib import Path
from typing import Any

from evalkit.errors import Blame, EvalkitError, JobError, summarize
from evalkit.masking import scrub
from evalkit.measure.family import start_watchdog
from evalkit.usercode.environment import remember_environment
from evalkit.usercode.targets import load_target

# While another run has its device, a worker reports `waiting_for` this often.
WAITING_SECONDS = 1


def as_job_error(error: BaseException) -> JobError:
    failure = _explain(error)
    return JobError(scrub(str(failure)), failure.blame)


def _explain(error: BaseException) -> JobError:
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        remedy = "free some space, and the same command goes on from here"
        return JobError(f"the disk is full: {remedy}", Blame.OUTSIDE)
    if isinstance(error, EvalkitError):
        return JobError(str(error))
    if isinstance(error, SystemExit):
        return JobError(f"it exited the process, with code {error.code}")
    text = str(error).lower()
    if isinstance(error, MemoryError) or "out of memory" in text or "allocate memory" in text:
        remedy = "lower batch_size, or set timing.resident=one"
        return JobError(f"it ran out of memory: {remedy}", Blame.RESOURCES)
    if "active drivers" in text:
        remedy = "name the kernel as file.py:name, and it is interpreted"
        return JobError(f"Triton found no GPU: {remedy}")
    return JobError(f"it raised {summarize(error)}")


def serve(
    requests_fd: int,
    events_fd: int,
    lifeline_fd: int,
    scratch: str,
    target: str,
    triton_device: str,
) -> None:
    """`target` is the class whose methods the requests name."""
    remember_environment()
    start_watchdog(lifeline_fd, events_fd, scratch)
    for descriptor in (requests_fd, events_fd):
        os.set_inheritable(descriptor, False)
    with contextlib.suppress(OSError):  # when memory runs out, lose one row and not the sweep
        Path("/proc/self/oom_score_adj").write_text("1000")
    faulthandler.enable()
    events = os.fdopen(events_fd, "w", buffering=1)

    def send(**event: Any) -> None:
        events.write(json.dumps(event) + "\n")

    from evalkit.measure.interpreter import interpret_without_gpu

    if triton_device:
        interpret_without_gpu(triton_device)
    from evalkit.measure.memory import keep_freed_memory

    keep_freed_memory()
    service = load_target(target)(send, Path(scratch))
    for line in os.fdopen(requests_fd):
        request = json.loads(line)
        try:
            with Path(request["log"]).open("ab") as log:
                os.dup2(log.fileno(), 1)
                os.dup2(log.fileno(), 2)
            send(answer=getattr(service, request["action"])(**request["arguments"]))
        except BaseException as error:
            with contextlib.suppress(OSError):
                traceback.print_exc()
            failure = as_job_error(error)
            send(error=str(failure), blame=failure.blame, expected=type(error) is EvalkitError)


if __name__ == "__main__":
    serve(int(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), *sys.argv[4:])
