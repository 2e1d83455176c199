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
    """This stands in for a module that two active folders have, so no import gets the wrong one."""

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
        self._modules_before: set[str] = set()
        self._added_paths: list[str] = []

    def activate(self, folders: Sequence[Path]) -> None:
        """Make local imports find these folders' modules, and no other folder's."""
        if not folders or (folders := list(dict.fromkeys(folders))) == self._active:
            return
        self._deactivate()
        scopes = [self._scopes.setdefault(folder, _Scope([str(folder)])) for folder in folders]
        for scope in scopes:
            sys.modules.update(scope.modules)
            self._added_paths += scope.paths
        sys.path[:0] = self._added_paths
        for name in _clashing_names(scopes):
            if name not in sys.modules or any(name in scope.modules for scope in scopes):
                sys.modules[name] = _Ambiguous(name)
        self._active, self._modules_before = list(folders), set(sys.modules)

    @contextlib.contextmanager
    def importing(self, folder: Path) -> Iterator[None]:
        self.activate([folder])
        before = Counter(sys.path)
        try:
            yield
        finally:
            added = list(Counter(sys.path) - before)
            local = [path for path in added if not installed_package(Path(path, "any"))]
            self._scopes[folder].paths[:0] = local
            self._added_paths += local

    def forget(self) -> None:
        """Drop users' modules, so that they are read and run again."""
        self._deactivate()
        self._scopes.clear()

    def _deactivate(self) -> None:
        scopes = [self._scopes[folder] for folder in self._active]
        if scopes:
            for name in sys.modules.keys() - self._modules_before:
                root = _import_root(name, sys.modules[name])
                for scope in scopes:
                    if root in [Path(path).resolve() for path in scope.paths]:
                        scope.modules[name] = sys.modules[name]
            for name, module in list(sys.modules.items()):
                if type(module) is _Ambiguous or any(s.modules.get(name) is module for s in scopes):
                    del sys.modules[name]
        for path in self._added_paths:
            with contextlib.suppress(ValueError):
                sys.path.remove(path)
        self._active, self._added_paths = [], []


def refuse_shadowed(folder: Path, target: Path) -> None:
    """Raise if an installed package, already imported, stands in for a helper of its name."""
    for helper in pkgutil.iter_modules([str(folder)]):
        name, file = helper.name, file_of(sys.modules.get(helper.name))
        if installed_package(Path(file)) in (None, folder) or is_library(file):
            continue
        imported = [Path(file_of(module)) for module in list(sys.modules.values())]
        sources = [target, *(path for path in imported if path.parent == folder)]
        statement = re.compile(rf"^\s*(from|import) +{name}\b".encode(), re.MULTILINE)
        if any(
            f.stem != name and f.is_file() and statement.search(f.read_bytes()) for f in sources
        ):
            raise EvalkitError(
                f"`import {name}` gets the installed package, not your {name} in {folder}: "
                "rename yours"
            )


def _import_root(name: str, module: Any) -> Path | None:
    """Return the entry of sys.path in which a local module was found."""
    fields = getattr(module, "__dict__", {})
    place = next(iter(fields.get("__path__") or []), None) or fields.get("__file__")
    if not isinstance(place, str) or installed_package(Path(place)) or is_library(place):
        return None
    parents = Path(place).absolute().parents
    return parents[name.count(".")].resolve() if name.count(".") < len(parents) else None


def _clashing_names(scopes: list[_Scope]) -> list[str]:
    if len(scopes) < 2:
        return []
    homes: dict[str, set[Path]] = {}
    for scope in scopes:
        finders = {m.name: m.module_finder for m in pkgutil.iter_modules(scope.paths)}
        for name, finder in finders.items():
            homes.setdefault(name, set()).add(Path(getattr(finder, "path", "")).resolve())
    return [name for name, folders in homes.items() if len(folders) > 1]


IMPORTS = _Imports()
