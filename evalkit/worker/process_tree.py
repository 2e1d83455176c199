"""Makes sure that no process outlives the command, however the command ends."""

import contextlib
import os
import shutil
import signal

import psutil

# Every descendant inherits this variable, even one that leaves the process group. A worker's
# own workers add to its value.
WORKER_ID = "EVALKIT_WORKER"


def kill_process_tree(group: int, worker_id: str) -> None:
    descendants = []
    with contextlib.suppress(psutil.Error):  # one may have left both the group and the mark behind
        descendants = psutil.Process(group).children(recursive=True)
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            is_ours = process in descendants or process.environ().get(WORKER_ID, "").startswith(
                worker_id
            )
            if is_ours and process.pid != os.getpid():
                process.kill()
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(group, signal.SIGKILL)


def start_watchdog(lifeline: int, events: int, scratch: str) -> None:
    """Fork a process that cleans up once the parent's end of `lifeline` closes.

    A thread would not do: a hung kernel can hold the interpreter lock. Call this before torch runs.
    """
    if os.fork():
        os.close(lifeline)
        return
    try:
        os.close(events)
        os.read(lifeline, 1)
        if os.getppid() == os.getpgrp():
            os.kill(os.getppid(), signal.SIGKILL)
        shutil.rmtree(scratch, ignore_errors=True)
        kill_process_tree(os.getpgrp(), os.environ[WORKER_ID])
    finally:
        os._exit(0)
