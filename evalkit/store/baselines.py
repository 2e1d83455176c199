"""Caches predictions by content, in one file per batch so that runs can share them."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from evalkit.data.sample import Sample
from evalkit.errors import EvalkitError
from evalkit.files import digest, read_json, write_json
from evalkit.job import Job
from evalkit.store.identity import baseline_id


class PredictionCache:
    def __init__(self, folder: Path, writable: bool) -> None:
        self.folder, self._writable = folder, writable

    def get(self, batch: list[Sample]) -> list[dict[str, Any]] | None:
        try:
            stored = read_json(self._path(batch))
            intact = stored["digest"] == digest(stored["predictions"])
        except (OSError, EvalkitError, KeyError):
            return None
        return stored["predictions"] if intact else None

    def put(self, batch: list[Sample], predictions: list[dict[str, Any]]) -> None:
        if self._writable:
            with contextlib.suppress(OSError):  # it only saves time
                self.folder.mkdir(parents=True, exist_ok=True)
                content = {"predictions": predictions, "digest": digest(predictions)}
                write_json(self._path(batch), content)

    @contextlib.contextmanager
    def claim(self, batch: list[Sample]) -> Iterator[bool]:
        """Lock the batch and yield True, or yield False while another worker is computing it."""
        with contextlib.ExitStack() as held:
            try:
                self.folder.mkdir(parents=True, exist_ok=True)
                held.enter_context(filelock.FileLock(self._path(batch).with_suffix(".lock"), 0))
                is_claimed = True
            except OSError as error:  # where no lock can be had, both compute it
                is_claimed = not isinstance(error, filelock.Timeout)
            yield is_claimed

    def _path(self, batch: list[Sample]) -> Path:
        # Keyed by the whole batch, as its neighbours can change a sample's rounding.
        return self.folder / f"{digest([sample.cache_key for sample in batch])}.json"


class BaselineCache(PredictionCache):
    def __init__(self, job: Job, writable: bool) -> None:
        super().__init__(Path(job.cache_dir, "baselines", baseline_id(job)), writable)
