"""Finds, hashes and imports code named as `file.py:name` or by a dotted path."""

import ast
import contextlib
import importlib
import importlib.machinery
import importlib.util
import os
import re
import sys
import sysconfig
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from evalkit.errors import EvalkitError, UsageError, suggest, summarize
from evalkit.files import digest_files

# A kernel may build or load these at run time, without an import.
_NATIVE_SUFFIXES = {".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp", ".ptx", ".so"}
_DATA_SUFFIXES = {
    ".bin", ".cubin", ".json", ".npy", ".npz", ".pkl", ".pt", ".pth", ".safetensors", ".toml",
    ".yaml", ".yml",
}  # fmt: skip

_PATH_LIKE = re.compile(r"[./]*\w[\w./ -]{0,200}")
_held: dict[str, Callable[..., Any]] = {}


@contextlib.contextmanager
def hold_function(function: Callable[..., Any]) -> Iterator[str]:
    """A target that names a live function, in this process only."""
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


def absolute_target(target: str, folders: list[Path]) -> str:
    """The same target, with a file's path resolved from the first folder that has it."""
    if target in _held:
        return target
    where, name = split_target(target)
    if not where.endswith(".py"):
        return target
    for folder in folders:
        if (path := folder / Path(where).expanduser()).is_file():
            return f"{path.resolve()}:{name}"
    raise EvalkitError(f"{where} does not exist: give the file's path from {folders[0]}")


def source_hash(target: str) -> str:
    return target if target in _held else digest_files(source_files(target))


def source_files(target: str) -> set[Path]:
    """The target's file and the local files that it imports, found without running them."""
    where, _ = split_target(target)
    if where.endswith(".py"):
        pending = [Path(where)]
        roots = [str(pending[0].parent), str(Path.cwd()), *sys.path]
    else:
        roots = [str(Path.cwd()), *sys.path]
        pending = list(_module_files(where, roots))
        if not pending and where.partition(".")[0] not in sys.builtin_module_names:
            raise EvalkitError(f"no module {where} was found: install it, or write file.py:name")
    found: set[Path] = set()
    own = {None, *map(installed_package, pending)}
    while pending:
        path = pending.pop()
        if path not in found:
            found.add(path)
            package = installed_package(path)
            if package not in own and package is not None:
                # Following its imports could take minutes. Its record lists its files' hashes.
                found.update(package.parent.glob(f"{package.stem}-*.dist-info/RECORD"))
            elif path.suffix == ".py" and not _is_library(path):
                pending += [file for file in _used_files(path, roots) if not _is_library(file)]
    return found


def load_target(target: str) -> Any:
    if target in _held:
        return _held[target]
    where, name = split_target(target)
    try:
        module = _import_file(Path(where)) if where.endswith(".py") else _import_module(where)
    except Exception as error:
        raise EvalkitError(f"importing {where} failed: {summarize(error)}") from error
    if not hasattr(module, name):
        known = [key for key, value in vars(module).items() if callable(value) and key[0] != "_"]
        raise EvalkitError(f"{where} has no {name}: {suggest(name, known)}")
    return getattr(module, name)


def _import_module(name: str) -> Any:
    if not name.startswith("evalkit") and str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    return importlib.import_module(name)


def _import_file(path: Path) -> Any:
    name = f"evalkit_user_{path.stem}_{digest_files([path])[:8]}"
    if name not in sys.modules:
        # Bytecode is keyed by size and whole seconds, so it can outlive a quick edit.
        sys.dont_write_bytecode = True
        sys.path.insert(0, str(path.parent))
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            exec(compile(path.read_bytes(), path, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def installed_package(path: Path) -> Path | None:
    places = ("site-packages", "dist-packages")
    return next((inner for inner in (path, *path.parents) if inner.parent.name in places), None)


def _is_library(path: Path) -> bool:
    """Is it part of Python, or of a library whose version the results record?"""
    if package := installed_package(path):
        return package.name in {"torch", "triton", "transformers", "numpy", "scipy", "evalkit"}
    return any(
        map(path.is_relative_to, (Path(sysconfig.get_path("stdlib")), Path(__file__).parent))
    )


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


def _used_files(path: Path, roots: list[str]) -> Iterator[Path]:
    try:
        tree = ast.parse(path.read_bytes(), path.name)
    except (SyntaxError, ValueError) as error:
        raise EvalkitError(f"{path} is not valid Python: {error}") from None
    named = list(_named_paths(tree, path.parent))
    # The code may add any folder that it names, or its own folder's parent, to sys.path.
    roots = [*roots, *(str(p) for p in [*named, path.parent, path.parent.parent] if p.is_dir())]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _module_files(alias.name, roots)
        elif isinstance(node, ast.ImportFrom):
            start = [str(path.parents[node.level - 1])] if node.level else roots
            for alias in node.names:
                yield from _module_files(f"{node.module or ''}.{alias.name}".lstrip("."), start)
    for file in filter(Path.is_file, named):
        if file.suffix in _NATIVE_SUFFIXES:  # with the headers that it may include
            yield from (p for p in file.parent.iterdir() if p.suffix in _NATIVE_SUFFIXES)
            for inner in (file.parent / "include", file.parent.parent / "include"):
                yield from (p for p in inner.rglob("*") if p.suffix in _NATIVE_SUFFIXES)
        elif file.suffix in _DATA_SUFFIXES or file.suffix == ".py":
            yield file


def _named_paths(tree: ast.AST, folder: Path) -> Iterator[Path]:
    """What exists under a name that the code spells, whole or as a folder and then a file."""
    texts = {n.value for n in ast.walk(tree) if isinstance(n, ast.Constant)}
    names = sorted(t for t in texts if isinstance(t, str) and _PATH_LIKE.fullmatch(t))
    places = {folder, folder.parent, Path.cwd()}
    for _ in range(2):
        found = {p.resolve() for at in places for n in names if os.access(p := at / n, os.R_OK)}
        yield from sorted(found)
        places = set(filter(Path.is_dir, found))
