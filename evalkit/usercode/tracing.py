"""Records what users' code imports, opens, loads and reads from the environment, as it runs.

Python's audit hooks report most of it. Native code opens files unseen, so while a kernel is set
up, every path that its code holds or hands to a library counts as well.
"""

import contextlib
import functools
import os
import re
import sys
import sysconfig
import threading
from collections.abc import Iterator, Mapping
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from types import CodeType, FrameType, ModuleType
from typing import Any

import safetensors

from evalkit.errors import EvalkitError
from evalkit.files import default_cache_dir
from evalkit.usercode.dependencies import (
    ABSENT,
    AMBIENT,
    Dependencies,
    file_of,
    hash_file,
    hash_variable,
    installed_package,
    is_library,
)
from evalkit.usercode.environment import given_environment, watching_variables
from evalkit.usercode.native import find_headers, find_sources, mapped_libraries

# A file that reaches more than can be seen lists it under this name.
DECLARATION = "DEPENDS_ON"
# What these read is their own business, such as their caches.
_MACHINERY = re.compile(
    r"<frozen importlib|-packages/(triton|huggingface_hub)/|"
    r"/(torch/(_dynamo|_inductor|utils/cpp_ext)|evalkit_kernels/|importlib/metadata|tempfile\.py|linecache\.py)"
)
_CACHES = re.compile(r"/(\.triton|torch_extensions|torchinductor_[^/]*|__pycache__)/")
_SYSTEM = re.compile(
    r"/(proc|sys|dev(?!/shm/)|run(?!/media/)|etc|bin|lib|lib64|usr/(bin|lib|lib64|include))/"
)
_EXISTENCE_TESTS = ("exists", "isfile", "is_file")
_WRITING = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_LONGEST_PATH, _MOST_ITEMS = 4096, 1000
_EDITED = "edited while it ran"
# evalkit imports the target itself, and torch.compile what a compiled function imports.
_IMPORTING = ("_import_target", "IMPORT_NAME")

_current: list["Trace"] = []


class Trace:
    def __init__(self) -> None:
        self._environment = dict(given_environment())
        self._recorded = Dependencies()
        # The files whose frames are the user's.
        self._code: set[str] = set()
        # What was read and is not hashed yet, with its size and time as they were then.
        self._read: dict[str, tuple[int, int] | None] = {}
        self._possible_paths: set[str] = set()
        self._written: set[str] = set()
        # What it read and then wrote back, such as its settings. Those count as they were left.
        self._rewritten: set[str] = set()
        # Modules that it asked for, and where another file of that name would be found first.
        self._sought: set[tuple[str, str]] = set()
        self._has_run_programs = False
        self._libraries_before: set[str] | None = None

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        _install_audit_hook()
        open_tensors = safetensors.safe_open

        def open_and_note(filename: Any, *args: Any, **kwargs: Any) -> Any:
            self._on_audit_event("open", (filename, "r", 0), sys._getframe(1))
            return open_tensors(filename, *args, **kwargs)

        _current.append(self)
        safetensors.safe_open = open_and_note  # type: ignore[misc,assignment]
        sys.meta_path.insert(0, self)
        try:
            with watching_variables(self._code, self._note_variable):
                yield
        finally:
            safetensors.safe_open = open_tensors  # type: ignore[misc]
            sys.meta_path.remove(self)
            _current.pop()

    def dependencies(self) -> Dependencies:
        """Return what was read so far. A file keeps the hash that it had when first seen."""
        self._note_absent_modules()
        if self._libraries_before is not None:  # with those that a loaded one links to
            for path in mapped_libraries() - self._libraries_before:
                if not installed_package(Path(path)) and not path.startswith(default_cache_dir()):
                    self._note_file(path)
                    homes = [Path(file).parent for file in self._code]
                    self._possible_paths.update(map(str, find_sources(Path(path), homes)))
            self._libraries_before = None
        self._note_possible_paths()
        while self._read:
            path, then = self._read.popitem()
            if (now := _size_and_mtime(path)) or not then:  # else it was a temporary file
                is_valid = now == then or (self._has_run_programs and not then)  # it built the file
                self._recorded.files[path] = hash_file(Path(path)) if is_valid else _EDITED
        self._recorded.files.update({path: hash_file(Path(path)) for path in self._rewritten})
        files = {
            path: file_hash
            for path, file_hash in sorted(self._recorded.files.items())
            if path in self._rewritten or not self._is_written(path)
        }
        return Dependencies(files, dict(sorted(self._recorded.variables.items())))

    def find_spec(self, name: str, path: Any, target: Any = None) -> None:
        """Note each import, even one that then fails, as the first finder on sys.meta_path."""
        frame: FrameType | None = sys._getframe(1)
        while frame and _is_importer(frame.f_code):
            frame = frame.f_back
        file = frame.f_code.co_filename if frame else ""
        if file in self._code and not installed_package(Path(file)):
            folders = path or {str(Path(code).parent) for code in self._code}.intersection(sys.path)
            self._sought.update((name, folder) for folder in folders)

    def _note_absent_modules(self) -> None:
        sought, self._sought = self._sought, set()
        for name, folder in sought:
            is_imported = name in sys.modules
            if is_imported and is_library(file_of(sys.modules[name]) or __file__):
                continue
            last = name.rpartition(".")[2]
            is_optional = not is_imported and last == name
            for place in [folder, sysconfig.get_path("platlib")] if is_optional else [folder]:
                for form in (".py", "/__init__.py", EXTENSION_SUFFIXES[0], ".so"):
                    if not Path(place, last + form).exists():
                        self._note_file(Path(place, last + form))

    def add_code(self, file: str) -> None:
        if file not in self._code and not is_library(file) and Path(file).is_file():
            self._code.add(file)
            self._note_file(file, declared=True)
            if package := installed_package(Path(file)):
                for record in _records_of(package):  # it lists the hash of every other file
                    self._note_file(record)

    def add_module(self, module: ModuleType) -> None:
        """Add a module, what it declares, and what it took from modules imported before."""
        self.add_code(file_of(module))
        pending = [m for m in list(sys.modules.values()) if file_of(m) in self._code] + [module]
        for current in pending:
            file = file_of(current)
            if file not in self._code:
                continue
            self._declare(vars(current).get(DECLARATION, []), Path(file))
            if installed_package(Path(file)):
                continue
            for value in list(vars(current).values()):
                home = value if isinstance(value, ModuleType) else _defining_module(value)
                if home and file_of(home) not in self._code:
                    self.add_code(file_of(home))
                    pending.append(home)

    def _declare(self, names: Any, file: Path) -> None:
        for name in map(str, [names] if isinstance(names, str | Path) else names):
            if name.startswith("$"):
                self._recorded.variables[name[1:]] = hash_variable(name[1:], self._environment)
                continue
            if not (path := file.parent / Path(name).expanduser()).exists():
                raise EvalkitError(f"{DECLARATION} in {file} names {name}, which does not exist")
            for entry in [path / "**" / "*", *path.rglob("*")] if path.is_dir() else [path]:
                self._note_file(entry, declared=True)

    def _on_audit_event(self, event: str, args: tuple[Any, ...], frame: FrameType | None) -> None:
        if event.startswith("tempfile."):
            self._written.add(os.fsdecode(args[0]))
            return
        between = []
        while frame and frame.f_code.co_filename not in self._code:
            between.append(frame.f_code)
            frame = frame.f_back
        callers = [code for code in between if not _is_importer(code)]
        if event in ("exec", "import"):
            if (frame and not callers) or (callers and callers[0].co_name in _IMPORTING):
                self._on_import(args[0].co_filename if event == "exec" else args[1])
        elif frame and not any(_MACHINERY.search(code.co_filename) for code in between):
            self._on_access(event, args, is_glob=any("glob" in c.co_qualname for c in between))

    def _on_import(self, file: str | None) -> None:
        if file and not file.endswith(".py") and self._libraries_before is None:
            self._libraries_before = mapped_libraries()
        self.add_code(file or "")

    def _on_access(self, event: str, args: tuple[Any, ...], is_glob: bool) -> None:
        first = _as_text(args[0])
        if event == "subprocess.Popen" or event == "os.system":
            self._has_run_programs = True
            command, folder = (args[1], args[2] or "") if len(args) > 1 else (args[0], "")
            parts = [
                _as_text(p) or ""
                for p in (command if isinstance(command, list | tuple) else [command])
            ]
            words = [*parts, *(word.strip("'\"") for part in parts for word in part.split())]
            self._possible_paths.update(str(Path(folder, w.removeprefix("-I"))) for w in words)
        elif first is None:
            return
        elif event == "os.rename" or (event == "open" and args[2] & _WRITING):
            path = _absolute(_as_text(args[1]) or "" if event == "os.rename" else first)
            if event == "open" and args[2] & os.O_RDWR and not args[2] & os.O_TRUNC:
                self._note_file(path)
            was_read = self._read.get(path) or self._recorded.files.get(path, ABSENT) != ABSENT
            if was_read and not self._is_written(path):
                self._rewritten.add(path)
            self._written.add(path)
        elif event == "open":
            self._note_file(first)
        elif event == "ctypes.dlopen":
            self._libraries_before = self._libraries_before or mapped_libraries()
            self._possible_paths.add(first)
        elif "glob" in event:
            depth = ["**"] if event.endswith("rglob") else []
            pattern = args[1:2] if event.startswith("pathlib") else ()
            self._note_file(Path(first, *depth, *pattern))
        elif not is_glob:
            self._note_file(Path(first, "*"))

    def _is_written(self, path: str) -> bool:
        """Tell whether the code wrote the file, or made a folder that holds it."""
        return not self._written.isdisjoint([path, *map(str, Path(path).parents)])

    def _note_file(self, name: str | Path, declared: bool = False) -> None:
        path = _absolute(name)
        if path in self._recorded.files or path in self._read or Path(path).is_dir():
            return
        is_common = _SYSTEM.match(path) and not installed_package(Path(path))
        if not _CACHES.search(path) and (declared or not (is_common or is_library(path))):
            self._read[path] = _size_and_mtime(path)

    def _note_variable(self, name: str) -> None:
        if name not in self._recorded.variables and not AMBIENT.fullmatch(name):
            self._recorded.variables[name] = hash_variable(name, self._environment)

    def _on_call(self, frame: FrameType, event: str, _result: Any) -> Any:
        """Collect possible paths from the user's variables, and the arguments of their calls."""
        is_users = frame.f_code.co_filename in self._code
        if is_users or (frame.f_back and frame.f_back.f_code.co_filename in self._code):
            texts = _texts_among(frame.f_locals)
            self._possible_paths.update(texts)
            if frame.f_code.co_name in _EXISTENCE_TESTS and not is_users:
                for text in texts:
                    self._note_file(text)  # even if it is absent, as it may come to exist
        frame.f_trace_lines = False
        return self._on_call if is_users else None

    def _note_possible_paths(self) -> None:
        """Note the files that collected texts name, and C headers, which only a compiler opens."""
        # A copy of the environment holds paths that the code never uses.
        unread = {v for n, v in self._environment.items() if n not in self._recorded.variables}
        texts, self._possible_paths = self._possible_paths - unread, set()
        paths = [
            Path(t.removeprefix("-I")) for t in texts if len(t) < _LONGEST_PATH and "\0" not in t
        ]
        paths = [path for path in paths if os.access(path, os.R_OK)]
        folders, files = [p for p in paths if p.is_dir()], [p for p in paths if p.is_file()]
        inline = [text for text in texts if "#include" in text]
        for file in [*files, *find_headers([*files, *map(Path, self._read)], inline, folders)]:
            self._note_file(file)


def current_trace() -> Trace | None:
    return _current[-1] if _current else None


@contextlib.contextmanager
def watching_paths() -> Iterator[None]:
    """Collect the paths that a kernel's setup handles. It slows Python, so never time under it."""
    trace, before = current_trace(), sys.gettrace()
    if trace is None:
        yield
        return
    sys.settrace(tracer := trace._on_call)
    try:
        yield
    finally:
        if sys.gettrace() is tracer:  # else the guards will have something to say
            sys.settrace(before)


@functools.cache
def _install_audit_hook() -> None:
    """Install the audit hook, only once, as it cannot be removed."""
    events = {
        "ctypes.dlopen", "exec", "glob.glob", "import", "open", "os.listdir", "os.rename",
        "os.scandir", "os.system", "pathlib.Path.glob", "pathlib.Path.rglob", "subprocess.Popen",
        "tempfile.mkdtemp", "tempfile.mkstemp",
    }  # fmt: skip

    state = threading.local()

    def hook(event: str, args: tuple[Any, ...]) -> None:
        if event in events and _current and not getattr(state, "is_in_hook", False):
            state.is_in_hook = True  # the trace opens files too
            try:
                _current[-1]._on_audit_event(event, args, sys._getframe().f_back)
            finally:
                state.is_in_hook = False

    sys.addaudithook(hook)


def _is_importer(code: CodeType) -> bool:
    return "importlib" in code.co_filename


def _texts_among(variables: Mapping[str, Any]) -> list[str]:
    values = [value for name, value in list(variables.items()) if not name.startswith("__")]
    for _ in range(2):
        for value in list(values):
            if type(value) in (list, tuple, dict) and len(value) <= _MOST_ITEMS:
                values += value.values() if type(value) is dict else value
    return [text for value in values if (text := _as_text(value))]


def _as_text(value: Any) -> str | None:
    kind = type(value)  # isinstance would ask the object, and a lazy one may do anything
    is_path = (
        kind is str or issubclass(kind, Path) or (kind is bytes and len(value) < _LONGEST_PATH)
    )
    return os.fsdecode(value) if is_path else None


def _absolute(name: str | Path) -> str:
    return os.path.abspath(name)  # noqa: PTH100 (a link may be pointed elsewhere)


def _size_and_mtime(path: str) -> tuple[int, int] | None:
    try:
        status = Path(path).stat()
    except (OSError, ValueError):
        return None
    return status.st_size, status.st_mtime_ns


def _defining_module(value: Any) -> ModuleType | None:
    name = getattr(value, "__module__", None) if callable(value) else None
    return sys.modules.get(name) if isinstance(name, str) else None


@functools.cache
def _records_of(package: Path) -> list[Path]:
    """Find a package's RECORD files by what they list, as a distribution may have any name."""
    start = re.compile(rf"^{re.escape(package.name)}[/,]".encode(), re.MULTILINE)
    records = package.parent.glob("*.dist-info/RECORD")
    return [record for record in records if start.search(record.read_bytes())]
