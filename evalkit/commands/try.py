"""`evalkit try`. It imports little, since the work is done where the model is loaded."""

import argparse
import contextlib
import math
import sys
from typing import Any

from evalkit.errors import UsageError
from evalkit.text import print_error, printable
from evalkit.workbench.server import ask_server, stop_servers
from evalkit.workbench.words import as_keys, is_about_candidate


def main(arguments: argparse.Namespace) -> int:
    if arguments.stop:
        print(f"Workbenches stopped in this folder: {stop_servers()}.")
        return 0
    words = arguments.keys
    targets = (word for word in words if "=" not in word.partition(".py")[0].split("/")[0])
    kernel = next(targets, None)
    words = [word for word in words if word is not kernel]
    keys = as_keys([word for word in words if is_about_candidate(word)])
    return ask(arguments, [w for w in words if not is_about_candidate(w)], kernel=kernel, keys=keys)


def ask(arguments: argparse.Namespace, words: list[str], **request: Any) -> int:
    """Send the request to a workbench, print its reply, and return the exit code."""
    if not 0 <= arguments.keep < math.inf:
        raise UsageError("--keep must be a number of seconds, such as 600")
    setup = as_keys(words) | {key: getattr(arguments, key) for key in ("config_dir", "config_name")}
    request |= {"command": arguments.command, "format": arguments.format}
    if arguments.keep:
        reply = ask_server(setup, request, arguments.keep, _say)
    else:
        from evalkit.workbench.commands import Responder

        with contextlib.closing(Responder()) as responder:
            reply = responder.respond(setup, request, _say)
    if "error" in reply:
        print_error(reply["error"])
    else:
        print(reply["out"])
    return int(reply["code"])


def _say(message: str) -> None:
    print(printable(message), file=sys.stderr)
