"""Keeps a workbench open between commands, in a process that ends when it has been idle a while.

There is one for each working folder and `out`. Other variables replace it with a new one.
"""

import contextlib
import json
import os
import signal
import socket
import struct
import subprocess
import sys
import tempfile
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import filelock

from evalkit.errors import EvalkitError, summarize
from evalkit.files import digest

Message = dict[str, Any]
# A shell changes these from one command to the next.
_OF_THE_SHELL = ("_", "OLDPWD", "SHLVL", "COLUMNS", "LINES")


def ask_server(
    setup: Message, request: Message, idle: float, say: Callable[[str], None]
) -> Message:
    """`setup` holds the arguments of a Workbench. The reply is that of Responder.respond."""
    variables = {name: own for name, own in os.environ.items() if name not in _OF_THE_SHELL}
    version = sys.executable, Path(__file__).stat().st_mtime_ns
    prefix = f"{_folder_mark()}-{digest(setup.get('out'))[:6]}"
    path = _home() / f"{prefix}-{digest(variables, version)[:12]}"
    with filelock.FileLock(_home() / "lock"):
        if (link := _connect(path)) is None:
            stop_servers(prefix)
            link = _start(path)
            say(f"The model stays loaded for {idle:g} idle s, or until `evalkit try --stop`.")
    with Connection(link.detach()) as server, contextlib.suppress(EOFError, ConnectionError):
        server.send_bytes(json.dumps({"setup": setup, "request": request, "idle": idle}).encode())
        while "say" in (reply := json.loads(server.recv_bytes())):
            say(reply["say"])
        return reply
    raise EvalkitError("the workbench was stopped meanwhile: run the command again")


def stop_servers(prefix: str = "") -> int:
    """Those of this folder. Returns how many there were."""
    count = 0
    for path in _home().glob(f"{prefix or _folder_mark()}-*"):
        if link := _connect(path):
            with link:
                credentials = link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            os.kill(struct.unpack("3i", credentials)[0], signal.SIGTERM)
            count += 1
        path.unlink(missing_ok=True)
    return count


def _folder_mark() -> str:
    return digest(str(Path.cwd()))[:8]


def _home() -> Path:
    """Whoever can reach a socket can run code as this user."""
    (home := Path(tempfile.gettempdir(), f"evalkit-{os.getuid()}")).mkdir(0o700, exist_ok=True)
    if (status := home.lstat()).st_uid != os.getuid() or status.st_mode & 0o077:
        raise EvalkitError(f"{home} is not private to you: remove it, or pass --keep 0")
    return home


def _address(path: Path) -> str:
    """A socket's path may have only about 100 characters, so it is named through its folder."""
    return f"/proc/self/fd/{os.open(path.parent, os.O_PATH)}/{path.name}"


def _connect(path: Path) -> socket.socket | None:
    link = socket.socket(socket.AF_UNIX)
    if link.connect_ex(_address(path)) == 0:
        return link
    link.close()
    return None


def _start(path: Path) -> socket.socket:
    command = [sys.executable, "-P", "-m", __name__, str(path)]
    pipes: Any = {
        "stdin": subprocess.DEVNULL,
        "stdout": subprocess.PIPE,
        "stderr": subprocess.DEVNULL,
    }
    with subprocess.Popen(command, start_new_session=True, **pipes) as starter:
        starter.communicate()
    if (link := _connect(path)) is None:
        raise EvalkitError("no process could be left running: pass --keep 0")
    return link


def _serve(path: Path) -> None:
    if os.fork():
        return
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(_address(path))
        listener.listen()
        os.dup2(2, 1)  # which tells the command that it may connect
        from evalkit.workbench.commands import Responder

        responder = Responder()
        listener.settimeout(60)
        try:
            while True:
                with Connection(listener.accept()[0].detach()) as client:
                    if (idle := _answer(client, responder)) is not None:
                        listener.settimeout(idle)
        except TimeoutError:
            path.unlink(missing_ok=True)
        finally:
            responder.close()


def _answer(client: Connection, responder: Any) -> float | None:
    """Returns how long to wait for the next command."""

    def send(**message: Any) -> None:
        client.send_bytes(json.dumps(message).encode())

    with contextlib.suppress(EOFError, ConnectionError):  # the command was interrupted
        asked = json.loads(client.recv_bytes())
        try:
            send(**responder.respond(asked["setup"], asked["request"], lambda text: send(say=text)))
        except ConnectionError:
            raise
        except Exception as error:
            send(error=summarize(error), code=getattr(error, "exit_code", 1))
        return asked["idle"] if responder.is_open else 0.1
    return None


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))
