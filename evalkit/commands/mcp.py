"""`evalkit mcp`: a workbench's four methods, as tools over stdio."""

import argparse
import asyncio
import contextlib
import json
import os
import threading
import time
from collections.abc import Callable
from dataclasses import asdict
from importlib import metadata, util
from pathlib import Path
from typing import Any

from evalkit.errors import EvalkitError, describe_extra
from evalkit.sweep.progress import Cancelled, Progress
from evalkit.workbench.bench import Workbench
from evalkit.workbench.words import as_keys

_INSTRUCTIONS = """Make a model faster with kernels of your own, within its accuracy budget.
Call profile with a folder for starters, edit a starter's ModelNew, and try it until the score stops
rising. Then submit the best one. A kernel is a file on this machine, written as file.py:name."""
_BRIEF = ("number", "variant", "status", "score", "speedup", "budget_used", "folder")
_PROGRESS_SECONDS = 1


class CallProgress(Progress):
    """Holds the state of the tool call that has the workbench."""

    def __init__(self) -> None:
        super().__init__()
        self.cancelled, self.status = threading.Event(), "starting"

    def is_cancelled(self) -> bool:
        return self.cancelled.is_set()

    def say(self, message: str) -> None:
        super().say(message)
        self.status = message

    def update(self, done: int | None = None, stage: str | None = None, **figures: Any) -> None:
        """Leave out the loss so far, which would tempt an agent to cancel and steer by it."""
        super().update(done, stage)
        if stage or done:
            self.status = stage or f"{done:,} samples are scored"


def main(arguments: argparse.Namespace) -> int:
    if util.find_spec("mcp") is None:
        raise EvalkitError(describe_extra("mcp", "mcp"))
    configs = {"config_dir": arguments.config_dir, "config_name": arguments.config_name}
    progress = CallProgress()
    with Workbench(**as_keys(arguments.keys) | configs, progress=progress) as bench:
        try:
            build_server(bench, progress).run("stdio")
        except* BrokenPipeError:  # the client left during a call
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    return 0


def build_server(bench: Workbench, progress: CallProgress) -> Any:
    """Return the MCP server of a workbench. `progress` is the one that the workbench was given."""
    from mcp.server import MCPServer
    from mcp.server.mcpserver import Context
    from mcp.server.mcpserver.exceptions import ToolError

    version = metadata.version("kernel-evalkit")
    server = MCPServer("evalkit", instructions=_INSTRUCTIONS, version=version)
    turn, folder = threading.Lock(), Path.cwd()

    def as_json(work: Callable[[], Any]) -> str:
        try:
            os.chdir(folder)  # another folder may have taken the place of this one
            return json.dumps(work(), allow_nan=False)
        except (EvalkitError, OSError) as error:
            raise ToolError(str(error)) from None

    def in_turn(work: Callable[[], Any], cancelled: threading.Event) -> str:
        with turn, contextlib.suppress(Cancelled):
            progress.cancelled = cancelled
            if not cancelled.is_set():
                return as_json(work)
        return ""

    async def answer(context: Context, work: Callable[[], Any]) -> str:
        """Run the work in a thread. The library cancels this if the client cancels, or leaves."""
        cancelled, start = threading.Event(), time.monotonic()
        task = asyncio.create_task(asyncio.to_thread(in_turn, work, cancelled))
        try:
            while not task.done():
                await context.report_progress(time.monotonic() - start, message=progress.status)
                await asyncio.wait([task], timeout=_PROGRESS_SECONDS)
            return task.result()
        finally:
            if not task.done():
                cancelled.set()
            progress.status = "starting"

    def tool(name: str) -> Any:
        return server.tool(name, structured_output=False)

    @tool("profile")
    async def profile(context: Context, starters: str | None = None) -> str:
        """Where the time goes. `starters` is a folder to fill with kernel files that pass."""
        return await answer(context, lambda: bench.profile(starters))

    @tool("try")
    async def try_kernel(
        context: Context,
        kernel: str | None = None,
        replaces: str | None = None,
        include: list[str] | None = None,
        exclude: list[str] | None = None,
        variant: str | None = None,
    ) -> str:
        """Tests a kernel in seconds, on practice data. Climb `score`, and follow `advice`.

        `replaces` is a name from profile, and a starter does not need it. `include` and
        `exclude` are globs of layers. `variant` stacks a built-in one, such as int8.
        """
        keys = {"replaces": replaces, "include": include, "exclude": exclude, "variant": variant}
        return await answer(context, lambda: asdict(bench.attempt(kernel, **keys)))

    @tool("submit")
    async def submit(
        context: Context,
        kernel: str | None = None,
        replaces: str | None = None,
        include: list[str] | None = None,
        exclude: list[str] | None = None,
        variant: str | None = None,
    ) -> str:
        """The verdict, on sealed data, in minutes. Each one that fails makes the next harder.

        So does one that is cancelled, unless you submit the same kernel again to finish it.
        """
        keys = {"replaces": replaces, "include": include, "exclude": exclude, "variant": variant}

        def judge() -> dict[str, Any]:
            row = bench.submit(kernel, **keys)
            names = ("verdict", "reason", "loss", "loss_high", "speedup", "speedup_low", "notes")
            return {name: getattr(row, name) for name in names} | {"record": row.details["record"]}

        return await answer(context, judge)

    @tool("history")
    def history(last: int = 20) -> str:
        """The best try, the latest ones, and each submission's verdict.

        A try's folder holds its source.
        """

        def recall() -> dict[str, Any]:
            tries = [{key: getattr(result, key) for key in _BRIEF} for result in bench.history()]
            promising = (row for row in tries if row["status"] == "promising")
            best = max(promising, key=lambda row: row["score"], default=None)
            return {
                "count": len(tries),
                "best": best,
                "latest": tries[max(len(tries) - last, 0) :],
                "submissions": [*map(asdict, bench.submissions())],
            }

        return as_json(recall)  # it only reads files, so it need not wait for a long call

    return server
