"""Copies into an exported folder the code and the files that its variant used."""

import inspect
import os
import shutil
import stat
import sys
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from evalkit.job import Step
from evalkit.runtimes.swapping import check_options
from evalkit.shipping.load import ExportedStep
from evalkit.shipping.privacy import refuse_private
from evalkit.usercode.dependencies import Dependencies, file_of, installed_package
from evalkit.usercode.targets import load_target, split_target
from evalkit_kernels import cpu

_SHIPPED = ("evalkit.swaps", "evalkit_kernels")


def copy_evalkit_code(folder: Path) -> None:
    """Copy the swaps and kernels that this process has imported."""
    for name, module in list(sys.modules.items()):
        if name.startswith(_SHIPPED) and (file := Path(file_of(module))).is_file():
            place = folder.joinpath(*name.split("."))
            _copy(file, place / file.name if file.stem == "__init__" else place.with_suffix(".py"))
    (folder / "evalkit" / "__init__.py").touch()
    for file in Path(file_of(cpu)).parent.glob("*.py"):  # each is imported when it is first needed
        _copy(file, folder / "evalkit_kernels" / "cpu" / file.name)


class UserFiles:
    """Holds the user's files that a variant read. They keep their layout, under `mine/`."""

    def __init__(self, steps: tuple[Step, ...], read: Dependencies) -> None:
        named = (file.absolute() for step in steps for file in step.files if step.user_code)
        paths = {path for path in (*map(Path, read.files), *named) if path.is_file()}
        self.files = sorted(path for path in paths if not installed_package(path))
        self._packages = {package.name for package in map(installed_package, paths) if package}
        self._root = Path(os.path.commonpath([path.parent for path in self.files] or [Path("/")]))

    def place(self, path: str | Path) -> str:
        """Return the file's path within the export."""
        return Path("mine", Path(path).absolute().relative_to(self._root)).as_posix()

    def copy_to(self, folder: Path, allowed: Sequence[str]) -> None:
        """Copy the files with their modes. `allowed` names those that may go though private."""
        refuse_private(self.files, self._root, allowed)
        for path in self.files:
            _copy(path, folder / self.place(path))
            shutil.copymode(path, folder / self.place(path))
        for inner in {p for f in self.files for p in f.parents if self._root in p.parents}:
            (folder / self.place(inner)).chmod(stat.S_IMODE(inner.stat().st_mode) | stat.S_IRWXU)

    def import_paths(self) -> list[str]:
        """Return the folders in which Python found the user's modules."""
        roots = {Path(path).absolute() for path in sys.path}
        used = (root for root in roots if any(f.is_relative_to(root) for f in self.files))
        return sorted(self.place(root) for root in used if root.is_relative_to(self._root))

    def requirements(self, more: list[str]) -> list[str]:
        """Return pinned requirements for `more` and the packages that the variant read."""
        owners = metadata.packages_distributions()
        names = more + [owner for name in sorted(self._packages) for owner in owners.get(name, [])]
        return [f"{n}=={metadata.version(n).partition('+')[0]}" for n in dict.fromkeys(names)]

    def describe(self, step: Step, folder: Path) -> ExportedStep:
        """Describe a step for load.py, and copy a built-in swap's files, such as a calibration."""
        swap, code = load_target(step.swap), step.traits.code
        given = {name: value for name, value in step.options.items() if name != code}
        files = {}
        for name in step.file_hashes:
            if (path := Path(given[name]).absolute()) in self.files:
                files[name] = self.place(path)
            else:
                files[name] = f"{name}-{step.file_hashes[name][:8]}{path.suffix}"
                _copy(path, folder / files[name])
        return {
            "swap": self._exported_target(step.swap),
            "options": {k: v for k, v in check_options(swap, given).items() if k not in files},
            "files": files,
            "code": {code: self._exported_target(step.user_code or "")} if code else {},
            "takes_context": "context" in inspect.signature(swap).parameters,
        }

    def _exported_target(self, target: str) -> str:
        where, name = split_target(target)
        is_copied = where.endswith(".py") and Path(where) in self.files
        return f"{self.place(where) if is_copied else where}:{name}"


def _copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, target)
