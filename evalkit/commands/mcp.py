"""`evalkit mcp`: a workbench's four methods, as tools over stdio."""

import argparse
import json
import threading
from collections.abc import Callable
from dataclasses import asdict
from importlib import metadata, util
from typing import Any

from evalkit.errors import EvalkitError, describe_extra
from evalkit.workbench.bench import Workbench
from evalkit.workbench.words import as_keys

_INSTRUCTIONS = """Make a model faster with kernels of your own, within its accuracy budget.
Call profile with a folder for starters, edit a starter's ModelNew, and try it until the score stops
rising. Then submit the best one. A kernel is a file on this machine, written as file.py:name."""
_BRIEF = ("number", "variant", "status", "score", "speedup", "budget_used", "folder")


def main(arguments: argparse.Namespace) -> int:
    if util.find_spec("mcp") is None:
        raise EvalkitError(describe_extra("mcp", "mcp"))
    configs = {"config_dir": arguments.config_dir, "config_name": arguments.config_name}
    with Workbench(**as_keys(arguments.keys) | configs) as bench:
        build_server(bench).run("stdio")
    return 0


def build_server(bench: Workbench) -> Any:
    from mcp.server import MCPServer
    from mcp.server.mcpserver.exceptions import ToolError

    server, turn = (
        MCPServer(
            "evalkit", instructions=_INSTRUCTIONS, version=metadata.version("kernel-evalkit")
        ),
        threading.Lock(),
    )

    def answer(work: Callable[[], Any]) -> str:
        try:
            with turn:
                return json.dumps(work(), allow_nan=False)
        except (EvalkitError, OSError) as error:
            raise ToolError(str(error)) from None

    def tool(name: str) -> Any:
        return server.tool(name, structured_output=False)

    @tool("profile")
    def profile(starters: str | None = None) -> str:
        """Where the time goes. `starters` is a folder to fill with kernel files that pass."""
        return answer(lambda: bench.profile(starters))

    @tool("try")
    def attempt(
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
        return answer(lambda: asdict(bench.attempt(kernel, **keys)))

    @tool("submit")
    def submit(
        kernel: str | None = None,
        replaces: str | None = None,
        include: list[str] | None = None,
        exclude: list[str] | None = None,
        variant: str | None = None,
    ) -> str:
        """The verdict, on sealed data, in minutes. Each one that fails makes the next harder."""
        keys = {"replaces": replaces, "include": include, "exclude": exclude, "variant": variant}

        def judge() -> dict[str, Any]:
            row = bench.submit(kernel, **keys)
            names = ("verdict", "reason", "loss", "loss_high", "speedup", "speedup_low", "notes")
            return {name: getattr(row, name) for name in names} | {"record": row.details["record"]}

        return answer(judge)

    @tool("history")
    def history(last: int = 20) -> str:
        """The best try and the latest ones. Each one's folder holds its source."""

        def recall() -> dict[str, Any]:
            tries = [{name: getattr(own, name) for name in _BRIEF} for own in bench.history()]
            promising = (own for own in tries if own["status"] == "promising")
            best = max(promising, key=lambda own: own["score"], default=None)
            return {"count": len(tries), "best": best, "latest": tries[max(len(tries) - last, 0) :]}

        return answer(recall)

    return server
