"""Gives each folder of users' code its own imports: two kernels may both have an `impl.py`."""

import contextlib
import pkgutil
import re
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

from evalkit.errors import EvalkitError
from evalkit.usercode.dependencies import file_of, installed_package, is_library


@dataclass
class _Scope:
    # Its folder, and what its code has added to sys.path.
    paths: list[str]
    modules: dict[str, ModuleType] = field(default_factory=dict)


class _Ambiguous(ModuleType):
    """Stands for a name that two folders in use both have, so that no import gets the wrong one."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        raise EvalkitError(
            f"two folders of your code have a module {self.__name__}, and a function imports it: "
            "import it at the top of the file, or rename one"
        )


class _Imports:
    def __init__(self) -> None:
        self._scopes: dict[Path, _Scope] = {}
        self._active: list[Path] = []
        self._known_modules: set[str] = set()
        self._added_paths: list[str] = []

    def activate(self, folders: Sequence[Path]) -> None:
        """From now on, local imports find these folders' modules, and no other folder's."""
        if not folders or (folders := list(dict.fromkeys(folders))) == self._active:
            return
        self._put_away()
        scopes = [self._scopes.setdefault(folder, _Scope([str(folder)])) for folder in folders]
        for scope in scopes:
            sys.modules.update(scope.modules)
            self._added_paths += scope.paths
        sys.path[:0] = self._added_paths
        for name in _clashes(scopes):
            if name not in sys.modules or any(name in scope.modules for scope in scopes):
                sys.modules[name] = _Ambiguous(name)
        self._active, self._known_modules = list(folders), set(sys.modules)

    @contextlib.contextmanager
    def importing(self, folder: Path) -> Iterator[None]:
        self.activate([folder])
        before = Counter(sys.path)
        try:
            yield
        finally:
            added = list(Counter(sys.path) - before)
            own = [path for path in added if not installed_package(Path(path, "any"))]
            self._scopes[folder].paths[:0] = own
            self._added_paths += own

    def forget(self) -> None:
        """Users' modules will be read and run again."""
        self._put_away()
        self._scopes.clear()

    def _put_away(self) -> None:
        scopes = [self._scopes[folder] for folder in self._active]
        for name in sys.modules.keys() - self._known_modules if scopes else ():
            root = _import_root(name, sys.modules[name])
            for scope in scopes:
                if root in [Path(path).resolve() for path in scope.paths]:
                    scope.modules[name] = sys.modules[name]
        for name, module in list(sys.modules.items()) if scopes else ():
            if type(module) is _Ambiguous or any(s.modules.get(name) is module for s in scopes):
                del sys.modules[name]
        for path in self._added_paths:
            with contextlib.suppress(ValueError):
                sys.path.remove(path)
        self._active, self._added_paths = [], []


def refuse_shadowed(folder: Path, target: Path) -> None:
    """An installed package that is already imported would stand in for a helper of its name."""
    for helper in pkgutil.iter_modules([str(folder)]):
        name, file = helper.name, file_of(sys.modules.get(helper.name))
        if installed_package(Path(file)) in (None, folder) or is_library(file):
            continue
        imported = [Path(file_of(module)) for module in list(sys.modules.values())]
        own = [target, *(path for path in imported if path.parent == folder)]
        statement = re.compile(rf"^\s*(from|import) +{name}\b".encode(), re.MULTILINE)
        if any(f.stem != name and f.is_file() and statement.search(f.read_bytes()) for f in own):
            raise EvalkitError(
                f"`import {name}` gets the installed package, not your {name} in {folder}: "
                "rename yours"
            )


def _import_root(name: str, module: Any) -> Path | None:
    """The entry of sys.path in which a local module was found."""
    fields = getattr(module, "__dict__", {})
    place = next(iter(fields.get("__path__") or []), None) or fields.get("__file__")
    if not isinstance(place, str) or installed_package(Path(place)) or is_library(place):
        return None
    parents = Path(place).absolute().parents
    return parents[name.count(".")].resolve() if name.count(".") < len(parents) else None


def _clashes(scopes: list[_Scope]) -> list[str]:
    homes: dict[str, set[Path]] = {}
    for scope in scopes if len(scopes) > 1 else ():
        found = {m.name: m.module_finder for m in pkgutil.iter_modules(scope.paths)}
        for name, finder in found.items():
            homes.setdefault(name, set()).add(Path(getattr(finder, "path", "")).resolve())
    return [name for name, folders in homes.items() if len(folders) > 1]


IMPORTS = _Imports()
