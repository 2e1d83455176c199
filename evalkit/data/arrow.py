"""Reads Parquet and Arrow tables. A file that they embed is written to the cache once."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet
import xxhash

from evalkit.data.sample import Record
from evalkit.errors import EvalkitError, summarize
from evalkit.files import replacing

_ROWS_AT_A_TIME = 64


def read_arrow_file(path: Path, cache_dir: str) -> Iterator[Record]:
    try:
        if path.suffix.lower() == ".parquet":
            file = pyarrow.parquet.ParquetFile(path)
            schema, batches = file.schema_arrow, file.iter_batches(_ROWS_AT_A_TIME)
        else:
            source = pyarrow.memory_map(str(path))
            is_file = source.read(6) == b"ARROW1"
            source.seek(0)
            opened = (pyarrow.ipc.open_file if is_file else pyarrow.ipc.open_stream)(source)
            table = opened.read_all()
            schema, batches = table.schema, table.to_batches(_ROWS_AT_A_TIME)
        yield from _read_batches(path, batches, _class_names(schema), cache_dir)
    except pyarrow.ArrowException as error:
        raise EvalkitError(f"{path} is damaged ({summarize(error)}): copy it again") from None


def _read_batches(
    path: Path, batches: Iterable[Any], classes: dict[str, dict[int, str]], cache_dir: str
) -> Iterator[Record]:
    rows = (row for batch in batches for row in batch.to_pylist())
    for number, row in enumerate(rows, 1):
        for name, value in list(row.items()):
            content = value.get("bytes") if isinstance(value, dict) else value
            if isinstance(content, bytes):
                stored = _cache_embedded(content, cache_dir)
                given = value.get("path") if isinstance(value, dict) else None
                row[name] = {"path": str(stored), "name": given or stored.name}
            elif name in classes and isinstance(value, list):
                row.setdefault(f"{name}_name", [classes[name].get(item, item) for item in value])
            elif name in classes and value in classes[name]:
                row.setdefault(f"{name}_name", classes[name][value])
        yield Record(f"{path}, row {number}", row, path.parent)


def _class_names(schema: Any) -> dict[str, dict[int, str]]:
    """Return the class names that `datasets` recorded for each ClassLabel column."""
    if b"ClassLabel" not in (schema.metadata or {}).get(b"huggingface", b""):  # a slow import
        return {}
    import datasets

    try:
        features = datasets.Features.from_arrow_schema(schema)
    except (KeyError, TypeError, ValueError) as error:
        raise pyarrow.ArrowInvalid(f"its features cannot be read: {error}") from error
    kinds = {name: getattr(kind, "feature", kind) for name, kind in features.items()}
    return {
        name: dict(enumerate(kind.names)) for name, kind in kinds.items() if hasattr(kind, "names")
    }


def _cache_embedded(content: bytes, cache_dir: str) -> Path:
    path = Path(cache_dir, "embedded", xxhash.xxh3_128_hexdigest(content))
    if not path.is_file() or path.stat().st_size != len(content):
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            file.write(content)
    return path
