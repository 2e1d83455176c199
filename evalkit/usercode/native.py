"""Finds the headers and shared libraries of compiled code, which no Python hook sees."""

import os
import re
from pathlib import Path

from evalkit.usercode.dependencies import is_library

_C_SOURCES = {".c", ".cc", ".cpp", ".cxx", ".cu", ".cuh", ".h", ".hpp", ".inc", ".inl"}
_INCLUDE = re.compile(r'^\s*#\s*include\s*["<]([^">\n]+)', re.MULTILINE)


def find_headers(files: list[Path], inline: list[str], folders: list[Path]) -> set[Path]:
    """Return all that these files and `inline` sources include, from beside them or `folders`."""

    def read(file: Path) -> tuple[str, list[Path]]:
        return file.read_text("latin-1"), [file.parent, *folders]

    pending = [(text, folders) for text in inline]
    pending += [read(file) for file in files if file.suffix in _C_SOURCES and file.is_file()]
    headers: set[Path] = set()
    for text, places in pending:
        for name in _INCLUDE.findall(text):
            for header in (Path(os.path.normpath(place.absolute() / name)) for place in places):
                if header not in headers and header.is_file() and not is_library(str(header)):
                    headers.add(header)
                    pending.append(read(header))
    return headers


def find_sources(library: Path, folders: list[Path]) -> list[Path]:
    """Find a library's sources by its name or its symbols, as a checkout may build it anew."""
    places = {
        inner
        for folder in (library.parent, *folders)
        for inner in (folder, folder / "src", folder / "csrc")
    }
    sources = [f for place in places for f in place.glob("*") if f.suffix in _C_SOURCES]
    content = library.read_bytes() if sources and library.is_file() else b""
    stem = library.name.partition(".")[0]
    return [
        f
        for f in sources
        if stem in (f.stem, f"lib{f.stem}") or b"\0%s\0" % os.fsencode(f.name) in content
    ]


def mapped_libraries() -> set[str]:
    """Return the paths of the shared libraries that this process has loaded."""
    maps = Path("/proc/self/maps")
    text = maps.read_text() if maps.exists() else ""
    lines = [line.split(maxsplit=5) for line in text.splitlines()]
    return {line[5] for line in lines if len(line) == 6 and "x" in line[1] and line[5][0] == "/"}
