"""Keeps a workbench open between commands, in a process that ends when it has been idle a while.

There is one for each working folder and `out`. It answers one command at a time, in that
command's folder and environment.
"""

import contextlib
import json
import os
import signal
import socket
import struct
import sys
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen
from typing import Any

import filelock

from evalkit.errors import EvalkitError, summarize
from evalkit.files import digest
from evalkit.workbench.variables import READ_AT_START, apply_changes, describe_changes, find_changes

Message = dict[str, Any]
# A shell changes these from one command to the next.
_SHELL_VARIABLES = ("_", "OLDPWD", "SHLVL", "COLUMNS", "LINES")
# How long a new server waits for its first command, and how often an idle one checks its socket.
_FIRST_WAIT_SECONDS, _CHECK_SECONDS = 60, 1


def ask_server(
    setup: Message, request: Message, idle: float, say: Callable[[str], None]
) -> Message:
    """Send a request to the server, started if need be. `setup` holds Workbench's arguments."""
    version = sys.executable, Path(__file__).stat().st_mtime_ns
    name = f"{_hash_cwd()}-{digest(setup.get('out'), version)[:12]}"
    asked = {"setup": setup, "request": request, "idle": idle}
    asked |= {"folder": str(Path.cwd()), "variables": _read_environment()}
    while True:
        with filelock.FileLock(_socket_folder() / "lock"):
            running = _connect(_socket_folder() / name)
            link = running or _start_server(_socket_folder() / name)
        if not running:
            say(f"The model stays loaded for {idle:g} idle s, or until `evalkit try --stop`.")
        reply: Message = {}
        with Connection(link.detach()) as server, contextlib.suppress(EOFError, ConnectionError):
            if running and not server.poll(1):
                say("Waiting for another command that uses this workbench.")
            server.recv_bytes()  # it is this command's turn
            reply = {"begun": True}
            server.send_bytes(json.dumps(asked).encode())
            while "say" in (reply := json.loads(server.recv_bytes())):
                say(reply["say"])
        if "code" in reply:
            return reply
        if "restart" in reply:
            say(reply["restart"])
        elif reply or not running:  # otherwise it ended before this command's turn
            raise EvalkitError("the workbench was stopped meanwhile: run the command again")


def stop_servers() -> int:
    """Stop the servers of the working folder, and return how many there were."""
    count = 0
    for path in _socket_folder().glob(f"{_hash_cwd()}-*"):
        if link := _connect(path):
            with link:
                credentials = link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            os.kill(struct.unpack("3i", credentials)[0], signal.SIGTERM)
            count += 1
        path.unlink(missing_ok=True)
    return count


def _read_environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name not in _SHELL_VARIABLES}


def _hash_cwd() -> str:
    return digest(str(Path.cwd()))[:8]


def _socket_folder() -> Path:
    """Return a private folder, as whoever can reach a socket can run code as this user."""
    (folder := Path(tempfile.gettempdir(), f"evalkit-{os.getuid()}")).mkdir(0o700, exist_ok=True)
    if (status := folder.lstat()).st_uid != os.getuid() or status.st_mode & 0o077:
        raise EvalkitError(f"{folder} is not private to you: remove it, or pass --keep 0")
    return folder


def _address(path: Path) -> str:
    """Name a socket through its folder, as its path may have only about 100 characters."""
    return f"/proc/self/fd/{os.open(path.parent, os.O_PATH)}/{path.name}"


def _connect(path: Path) -> socket.socket | None:
    link = socket.socket(socket.AF_UNIX)
    if link.connect_ex(_address(path)) == 0:
        return link
    link.close()
    return None


def _start_server(path: Path) -> socket.socket:
    path.unlink(missing_ok=True)
    command = [sys.executable, "-P", "-m", __name__, str(path)]
    starter = Popen(command, stdin=DEVNULL, stdout=PIPE, stderr=DEVNULL, start_new_session=True)
    with starter:
        starter.communicate()
    if (link := _connect(path)) is None:
        raise EvalkitError("no process could be left running: pass --keep 0")
    return link


class _Server:
    def __init__(self, path: Path) -> None:
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(_address(path))
        self._listener.listen()
        self._listener.settimeout(_CHECK_SECONDS)
        self._path, self._socket_file = path, path.stat()
        self._variables: dict[str, str] | None = None
        self._idle: float = _FIRST_WAIT_SECONDS
        os.dup2(2, 1)  # which tells the command that it may connect
        from evalkit.workbench.commands import Responder

        self._responder = Responder()

    def serve(self) -> None:
        """Answer commands until it has been idle too long, or a cleaner has removed its socket."""
        last = time.monotonic()
        with contextlib.closing(self._responder), contextlib.suppress(FileNotFoundError):
            while os.path.samestat(self._socket_file, self._path.stat()):
                with contextlib.suppress(TimeoutError):
                    client = Connection(self._listener.accept()[0].detach())
                    # These mean that the command was interrupted.
                    with client, contextlib.suppress(EOFError, ConnectionError, KeyboardInterrupt):
                        self._answer(client)
                    last = time.monotonic()
                if time.monotonic() - last >= self._idle:
                    return

    def _answer(self, client: Connection) -> None:
        def send(**message: Any) -> None:
            client.send_bytes(json.dumps(message).encode())

        send()
        asked = json.loads(client.recv_bytes())
        changes = find_changes(self._variables or asked["variables"], asked["variables"])
        if names := [*filter(READ_AT_START.fullmatch, changes)]:
            self._idle = 0
            self._responder.close()
            self._listener.close()
            return send(restart=describe_changes(names))
        apply_changes(changes)
        self._variables = asked["variables"]
        # A command sends nothing more, so there is something to read only once it has gone.
        self._responder.has_left = client.poll
        try:
            os.chdir(asked["folder"])  # another folder may have taken the place of this one
            setup, request = asked["setup"], asked["request"]
            send(**self._responder.respond(setup, request, lambda text: send(say=text)))
        except ConnectionError:
            raise
        except Exception as error:
            send(error=summarize(error), code=getattr(error, "exit_code", 1))
        finally:
            self._idle = asked["idle"] if self._responder.is_open else 0


if __name__ == "__main__" and not os.fork():
    _Server(Path(sys.argv[1])).serve()
