"""A list that is kept both in the cache and under `out`, so that it outlives either."""

import contextlib
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import filelock
import pydantic

from evalkit.errors import EvalkitError
from evalkit.files import digest, parse_json, write_json

FOLDER = ".evalkit-history"
_REMEDY = (
    "restore it. Or remove this one file, and approve on fresh data from then on: evalkit would "
    f"forget each attempt, run or practice sample that no other copy in a {FOLDER} folder holds"
)


class Ledger:
    """Keep a list in several files, and read it as their union less any struck-out entry."""

    def __init__(self, name: str, entry_type: type, cache_dir: str, out: Path) -> None:
        self._schema = pydantic.TypeAdapter(tuple[list[entry_type], list[str]])  # type: ignore[valid-type]
        self._name, self._out = f"{name}.json", out.absolute()
        self._cached = Path(cache_dir, "history", self._name)
        self._beside_results = self._out / FOLDER / self._name

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the file lock under which the ledger is read and changed."""
        with _explaining_os_errors(self._cached.parent, "set cache_dir"):
            self._cached.parent.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(self._cached.with_suffix(".lock")):
                yield

    def read(self) -> list[Any]:
        entries: dict[str, Any] = {}
        struck: set[str] = set()
        for path in (self._cached, self._beside_results, *self._find_other_copies()):
            kept, gone = self._read_copy(path)
            entries |= kept
            struck |= gone
        return [entry for key, entry in entries.items() if key not in struck]

    def read_cache(self) -> list[Any]:
        """Return the entries of the cache's copy alone, which no git checkout can bring along."""
        return [*self._read_copy(self._cached)[0].values()]

    def change(self, add: Iterable[Any] = (), strike: Iterable[Any] = ()) -> None:
        added, struck = {digest(entry): entry for entry in add}, set(map(digest, strike))
        self._change_copy(self._cached, added, struck)
        self._change_beside_results(added, struck)

    def add_with_fallback(self, entry: Any) -> None:
        """Add one entry, for a command that needs no cache: the copy under `out` will do."""
        try:
            with self.locked():
                self.change(add=[entry])
        except EvalkitError:
            self._change_beside_results({digest(entry): entry}, set())

    def _change_beside_results(self, added: dict[str, Any], struck: set[str]) -> None:
        with _explaining_os_errors(self._out, "choose another out"):
            self._change_copy(self._beside_results, added, struck)
            if self._beside_results.exists():  # `out` may be a folder that is committed
                self._beside_results.with_name(".gitignore").write_text("*\n")

    def _find_other_copies(self) -> set[Path]:
        """Find the copies in nearby and usual `out` folders, as each command has its own `out`."""
        folders = {*self._out.parents}
        for parent in {self._out.parent, Path.cwd(), Path.cwd() / "runs"}:
            with contextlib.suppress(OSError):
                folders.update(parent.iterdir())
        copies = set()
        for path in (folder / FOLDER / self._name for folder in folders):
            # In a shared folder, another user's file must not pick what a verdict leaves out.
            with contextlib.suppress(OSError):
                if path.stat().st_uid == os.getuid():
                    copies.add(path)
        return copies - {self._beside_results}

    def _read_copy(self, path: Path) -> tuple[dict[str, Any], set[str]]:
        """Return its entries by their hashes, and the hashes that it has struck out."""
        stored = parse_json(path.read_bytes(), path, _REMEDY) if path.exists() else {"entries": []}
        entries, struck = stored.get("entries"), stored.get("struck", [])
        try:
            self._schema.validate_json(json.dumps([entries, struck]), strict=True)
        except pydantic.ValidationError:
            raise EvalkitError(f"{path} is damaged: {_REMEDY}") from None
        return {digest(entry): entry for entry in stored["entries"]}, set(struck)

    def _change_copy(self, path: Path, added: dict[str, Any], struck: set[str]) -> None:
        entries, gone = self._read_copy(path)
        if added.keys() <= entries.keys() and struck <= gone:
            return
        gone |= struck
        kept = [entry for key, entry in (entries | added).items() if key not in gone]
        path.parent.mkdir(parents=True, exist_ok=True)
        write_json(path, {"entries": kept, "struck": sorted(gone)})


@contextlib.contextmanager
def _explaining_os_errors(folder: Path, remedy: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise EvalkitError(
            f"earlier tries cannot be counted in {folder} ({error.strerror}): {remedy}"
        ) from None
