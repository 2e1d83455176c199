"""Finds and imports code named as `file.py:name` or by a dotted path."""

import ast
import contextlib
import importlib
import importlib.machinery
import importlib.util
import sys
import uuid
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from evalkit.errors import EvalkitError, UsageError, suggest, summarize
from evalkit.files import digest, digest_files
from evalkit.usercode.scopes import IMPORTS, refuse_shadowed
from evalkit.usercode.tracing import current_trace, watching_paths

_held: dict[str, Callable[..., Any]] = {}


@contextlib.contextmanager
def hold_function(function: Callable[..., Any]) -> Iterator[str]:
    """Yield a target that names a live function, in this process only."""
    name = getattr(function, "__name__", type(function).__name__).strip("<>")
    # Its closure cannot be hashed, so its results are never taken for an earlier run's.
    target = f"python-{uuid.uuid4().hex}/{name}"
    _held[target] = function
    try:
        yield target
    finally:
        del _held[target]


def split_target(target: str) -> tuple[str, str]:
    where, _, name = target.rpartition(":" if ":" in target else ".")
    if not where or not name.isidentifier() or (target.endswith(".py") and ":" not in target):
        raise UsageError(f"{target} names no function: write file.py:name or package.module.name")
    return where, name


def absolute_target(target: str, folders: list[Path], default: str = "") -> str:
    """Return the target with its file's path resolved from the first folder that has it.

    A file by itself stands for its `default`.
    """
    if target in _held:
        return target
    if default and target.endswith(".py"):
        target += f":{default}"
    where, name = split_target(target)
    if not where.endswith(".py"):
        return target
    for folder in folders:
        if (path := folder / Path(where).expanduser()).is_file():
            return f"{path.resolve()}:{name}"
    raise EvalkitError(f"{where} does not exist: give the file's path from {folders[0]}")


def source_hash(target: str) -> str:
    """Hash the target's files. What they go on to read is recorded as they run."""
    if target in _held:
        return target
    files = target_files(target)
    for path in (file for file in files if file.suffix == ".py"):
        try:
            ast.parse(path.read_bytes(), path.name)
        except (SyntaxError, ValueError) as error:
            raise EvalkitError(f"{path} is not valid Python: {error}") from None
    return digest_files(files)


def target_files(target: str) -> list[Path]:
    """Return its file, or those of its module and the packages around it, without running any."""
    if target in _held:
        return []
    where, _ = split_target(target)
    if where.endswith(".py"):
        return [Path(where)]
    files = list(_module_files(where, [str(Path.cwd()), *sys.path]))
    if not files and where.partition(".")[0] not in sys.builtin_module_names:
        raise EvalkitError(f"no module {where} was found: install it, or write file.py:name")
    return files


def load_target(target: str) -> Any:
    if target in _held:
        return _held[target]
    where, name = split_target(target)
    is_built_in = where.startswith("evalkit.") and not where.endswith(".py")
    try:
        module = importlib.import_module(where) if is_built_in else _import_users(where)
    except EvalkitError:
        raise
    except Exception as error:
        raise EvalkitError(f"importing {where} failed: {summarize(error)}") from error
    if not hasattr(module, name):
        names = [key for key, value in vars(module).items() if callable(value) and key[0] != "_"]
        raise EvalkitError(f"{where} has no {name}: {suggest(name, names)}")
    return getattr(module, name)


def load_kernel(target: str) -> Any:
    kernel = load_target(target)
    if type(kernel).__module__.startswith("triton."):
        raise EvalkitError(f"{target} is a bare Triton kernel: name the function that launches it")
    # The last is a repository of Hugging Face's `kernels`.
    if not (callable(kernel) or isinstance(kernel, dict | list) or hasattr(kernel, "layer_name")):
        raise EvalkitError(f"{target} is not a function: name one")
    return kernel


def use_imports_of(targets: Iterable[str]) -> None:
    """Activate the targets' folders. Do so before they run: a function may import when called."""
    places = (split_target(target)[0] for target in targets if target not in _held)
    IMPORTS.activate([_folder_of(where) for where in places])


def _folder_of(where: str) -> Path:
    return Path(where).absolute().parent if where.endswith(".py") else Path.cwd()


def _import_users(where: str) -> ModuleType:
    # Bytecode is keyed by size and whole seconds, so it can outlive a quick edit.
    sys.dont_write_bytecode = True
    try:
        with IMPORTS.importing(_folder_of(where)), watching_paths():
            module = _import_target(where)
    finally:
        refuse_shadowed(_folder_of(where), Path(where))
    if trace := current_trace():
        trace.add_module(module)
    return module


def _import_target(where: str) -> ModuleType:
    """Import a module or a file. `tracing._IMPORTING` knows this function by its name."""
    if not where.endswith(".py"):
        return importlib.import_module(where)
    source = (path := Path(where)).read_bytes()
    name = f"evalkit_user_{digest(where, source.hex())[:12]}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            exec(compile(source, path, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _module_files(name: str, roots: list[str]) -> Iterator[Path]:
    # `pip install -e` leaves a finder of its own, and nothing on the path.
    finders = [f for f in sys.meta_path if "editable" in str(getattr(f, "__module__", "")).lower()]
    for part in name.split("."):
        spec = importlib.machinery.PathFinder.find_spec(part, roots)
        spec = spec or next(filter(None, (f.find_spec(part, None) for f in finders)), None)
        finders = []
        if spec is None:
            return
        if spec.origin:
            yield Path(spec.origin)
        roots = list(spec.submodule_search_locations or [])
