"""Finds data sets of the `datasets` library: on the Hub, in a repository's layout, or saved."""

import contextlib
import json
import warnings
from pathlib import Path
from typing import Any
from unittest import mock

from evalkit.errors import EvalkitError, UsageError, suggest, summarize
from evalkit.files import digest, read_json, write_json

PREFIX = "hf:"


def fetch_split(source: str, revision: str | None) -> list[Path]:
    """Return the Arrow files of `hf:NAME[/CONFIG]:SPLIT`, or without the Hub those last fetched."""
    where, _, split = source.removeprefix(PREFIX).rpartition(":")
    if not where or not split:
        raise UsageError(f"data={source} names no split: write hf:NAME[/CONFIG]:SPLIT")
    import datasets
    from datasets.exceptions import DatasetGenerationError

    datasets.logging.set_verbosity_error()
    datasets.disable_progress_bars()
    name, config = _split_config(where)
    note = _note_path(source, revision)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            builder = datasets.load_dataset_builder(name, config, revision=revision)
            if not builder.config.data_files:  # the Hub is out of reach, and this is the cache
                return _noted_files(note) or _cached_files(builder, split, revision)
            files = _download_one_split(name, config, revision, split, builder.config.data_files)
    except EvalkitError:
        raise
    except Exception as error:
        if not Path(name).exists() and (files := _noted_files(note)):
            return files
        remedy = "check the name, your login and the network, or give a local file"
        cause = error.__cause__ if isinstance(error, DatasetGenerationError) else None
        if cause:  # the set was found, and could not be read
            remedy = "download it, and give its folder or manifest"
        raise EvalkitError(
            f"data={source} cannot be loaded ({summarize(cause or error)}): {remedy}"
        ) from None
    with contextlib.suppress(OSError):
        note.parent.mkdir(parents=True, exist_ok=True)
        write_json(note, {"files": [str(file) for file in files]})
    return files


def find_split(source: str, revision: str | None) -> list[Path]:
    """Return a split's Arrow files without downloading any, and so perhaps none."""
    where = source.removeprefix(PREFIX).rpartition(":")[0]
    if Path(_split_config(where)[0]).is_dir():
        return fetch_split(source, revision)
    return _noted_files(_note_path(source, revision))


def _note_path(source: str, revision: str | None) -> Path:
    """Return where a split's files are noted, as `datasets` cannot find one in its cache again."""
    from datasets.config import HF_DATASETS_CACHE

    return Path(HF_DATASETS_CACHE, "evalkit", f"{digest(source, revision)}.json")


def _download_one_split(
    name: str, config: str | None, revision: str | None, split: str, splits: Any
) -> list[Path]:
    import datasets

    if split not in splits:
        raise EvalkitError(f"{name} has no split {split}: {suggest(split, map(str, splits))}")
    only = {split: list(splits[split])}
    builder = datasets.load_dataset_builder(name, config, revision=revision, data_files=only)
    with mock.patch.object(datasets.Audio, "encode_example", _keep_audio_as_it_is):
        builder.download_and_prepare(verification_mode="no_checks")
    return _cached_files(builder, split, None)


def _keep_audio_as_it_is(_feature: Any, value: Any) -> dict[str, Any]:
    """Copy a clip undecoded, for which `datasets` itself demands torchcodec and FFmpeg."""
    from datasets.utils.file_utils import xopen

    if isinstance(value, dict):
        return {"bytes": value.get("bytes"), "path": value.get("path")}
    if Path(value).is_file():
        return {"bytes": None, "path": str(value)}
    with xopen(value, "rb") as member_of_archive:
        return {"bytes": member_of_archive.read(), "path": None}


def _cached_files(builder: Any, split: str, revision: str | None) -> list[Path]:
    if revision and builder.hash != revision:
        raise ConnectionError(f"the Hub is out of reach, and revision {revision} is not cached")
    return [Path(file["filename"]) for file in builder.as_dataset(split).cache_files]


def _noted_files(note: Path) -> list[Path]:
    files = [Path(file) for file in read_json(note)["files"]] if note.is_file() else []
    return files if all(file.is_file() for file in files) else []


def saved_files(folder: Path) -> list[Path]:
    """Return the Arrow files that `save_to_disk` wrote."""
    try:
        state = json.loads((folder / "state.json").read_bytes())
        return [folder / file["filename"] for file in state["_data_files"]]
    except (ValueError, KeyError, TypeError):
        raise EvalkitError(f"{folder / 'state.json'} is damaged: save the data set again") from None


def _split_config(where: str) -> tuple[str, str | None]:
    name, _, config = where.rpartition("/")
    if name and (Path(name) / "README.md").is_file() and not (Path(where) / "README.md").is_file():
        return name, config
    return (where, None) if Path(where).is_dir() or where.count("/") < 2 else (name, config)
