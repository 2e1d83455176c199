"""Names paths as a record holds them: relative to the project folder, and never absolute."""

import contextlib
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from evalkit.errors import EvalkitError, UsageError
from evalkit.files import default_cache_dir, read_json, write_json

OUTSIDE, PROJECT = "<outside>/", "<project>/"
# A path, with what may stand before and after it, as in `evaluate:/a/b.py:score`.
_PATH = re.compile(r"(evaluate:|hf:)?((?:/|~/|\.\./|<outside>/|<project>/).+?)(:[\w\[\]%]+)?")
_FOLDERS = re.compile(r"""(?<![\w.>:/~-])/(?:[^/\s'"]+/)+""")
_POLICIES = ("policy.yaml", "policy.yml")
_PROSE_KEYS = ("prompt", "separator", "system")


def find_root(start: Path) -> Path | None:
    return next((folder for folder in (start, *start.parents) if (folder / ".git").exists()), None)


@dataclass
class Project:
    root: Path
    # Folders that hold what the project lacks, by its name.
    look_in: list[Path] = field(default_factory=list)
    # Where those things are on this machine, as far as is known.
    places: dict[str, str] = field(default_factory=dict)
    # The names that a record gave to files which have moved since.
    moved: dict[Path, str] = field(default_factory=dict)

    @classmethod
    def here(cls) -> "Project":
        return cls(find_root(Path.cwd()) or Path.cwd())

    @classmethod
    def of(cls, given: str | None, record: Path, look_in: Sequence[str] = ()) -> "Project":
        """Find a record's project. The user's current checkout comes before the record's own."""
        if given is not None and not Path(given).is_dir():
            raise UsageError(f"--project {given} is not a folder")
        here = Path.cwd()
        root = Path(given) if given else find_root(here) or find_root(record.resolve().parent)
        return cls((root or here).resolve(), [Path(folder).resolve() for folder in look_in])

    def find_policy(self, given: str | None = None) -> Path | None:
        """Return the policy that a record must follow: the given one, or else the project's."""
        if given:
            return None if given == "none" else Path(given).expanduser().absolute()
        return next(filter(Path.is_file, (self.root / name for name in _POLICIES)), None)

    def relative(self, path: str | Path) -> str:
        """Name a path for a record. If it shares only `/` with the project, keep just its name."""
        path = Path(os.path.abspath(Path(path).expanduser()))  # noqa: PTH100 (links keep their names)
        if path in self.moved:
            return self.moved[path]
        if not path.is_relative_to(self.root) and path.resolve().is_relative_to(self.root):
            path = path.resolve()
        if path.is_relative_to(self.root):
            return path.relative_to(self.root).as_posix()
        near = os.path.commonpath([path, self.root]) != path.anchor
        name = os.path.relpath(path, self.root) if near else OUTSIDE + path.name
        for parent in path.parents:  # two files of one name are told apart by their folders
            if self.places.get(name, str(path)) != str(path) and not near:
                name = OUTSIDE + path.relative_to(parent.parent).as_posix()
        self.places[name] = str(path)
        return name

    def locate(self, name: str) -> Path:
        """Return where the named file is now, or else where it is missing."""
        last = PurePosixPath(name).name
        usual = Path("/absent", last) if name.startswith(OUTSIDE) else self.root / name
        if not lies_outside(name):
            return usual
        places = [*(f / last for f in self.look_in), usual, Path(self.places.get(name, usual))]
        return next((place for place in places if place.exists()), usual)

    def search(self, name: str) -> Path:
        """Locate a file, trying `look_in` too, as a checkout lacks what git ignores."""
        parts = PurePosixPath(name).parts
        elsewhere = [f.joinpath(*parts[n:]) for n in range(len(parts)) for f in self.look_in]
        elsewhere += [folder for folder in self.look_in if parts[-1:] == (folder.name,)]
        return next(filter(Path.exists, [self.locate(name), *elsewhere]), self.locate(name))

    def pack(self, value: Any, key: str = "", typed: bool = False) -> Any:
        """Replace absolute paths in settings by portable names. `unpack` undoes it if `typed`."""
        if isinstance(value, dict):
            return {name: self.pack(v, f"{key}.{name}", typed) for name, v in value.items()}
        if isinstance(value, list | tuple):
            return [self.pack(item, key, typed) for item in value]
        if not isinstance(value, str) or key.endswith(_PROSE_KEYS):
            return value
        if not (match := _PATH.fullmatch(value)):
            return value
        name = self.relative(match[2])
        packed = PROJECT + name if typed and not name.startswith(OUTSIDE) else name
        return f"{match[1] or ''}{packed}{match[3] or ''}"

    def unpack(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {name: self.unpack(item) for name, item in value.items()}
        if isinstance(value, list):
            return [self.unpack(item) for item in value]
        match = _PATH.fullmatch(value) if isinstance(value, str) else None
        if not match or not match[2].startswith((OUTSIDE, PROJECT)):
            return value
        return f"{match[1] or ''}{self.locate(match[2].removeprefix(PROJECT))}{match[3] or ''}"

    def scrub(self, text: str) -> str:
        """Remove the absolute folders from a message."""
        return _FOLDERS.sub("", text.replace(f"{self.root}/", ""))

    def remember(self, key: str) -> None:
        """Cache `places` on this machine, so that `verify` finds what the record only names."""
        with contextlib.suppress(OSError):
            if self.places:
                _places_file(key).parent.mkdir(parents=True, exist_ok=True)
                write_json(_places_file(key), {"places": self.places})

    def recall(self, key: str) -> None:
        """Load the `places` that `remember` cached under this key, if there are any."""
        with contextlib.suppress(OSError, EvalkitError, KeyError):
            self.places = read_json(_places_file(key))["places"]


def comparable(value: Any) -> Any:
    """Reduce a path outside the project to its name, as another machine may keep it elsewhere."""
    match = _PATH.fullmatch(value) if isinstance(value, str) else None
    if not match or not lies_outside(match[2]):
        return value
    return f"{match[1] or ''}{OUTSIDE}{PurePosixPath(match[2]).name}{match[3] or ''}"


def lies_outside(name: str) -> bool:
    return name.startswith((OUTSIDE, "../"))


def _places_file(key: str) -> Path:
    return Path(default_cache_dir(), "places", f"{key}.json")
