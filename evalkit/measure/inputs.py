"""Prepared batches and the baseline's logits, kept on disk for the other variants of a sweep."""

import os
import pickle
import shutil
import time
from pathlib import Path
from typing import Any

import torch

from evalkit.data.sample import Sample
from evalkit.files import digest, replacing
from evalkit.tasks.task import Task

_MAX_BYTES = 2 << 30
# Batches that are quicker to prepare than this are not worth a file.
_WORTH_KEEPING_SECONDS = 0.02


class Scratch:
    """Keeps values by their batch in a command's own private folder, for as long as it has room."""

    def __init__(self, folder: Path | None, key: str) -> None:
        self._folder, self._key, self._is_full = folder, key, False

    def has(self, samples: list[Sample]) -> bool:
        return self._folder is not None and self._path(samples).exists()

    def get(self, samples: list[Sample]) -> Any:
        return torch.load(self._path(samples), weights_only=False) if self.has(samples) else None

    def put(self, samples: list[Sample], value: Any) -> None:
        if self._folder is None or self._is_full:
            return
        try:
            used = sum(entry.stat().st_size for entry in os.scandir(self._folder))
            self._is_full = not used < _MAX_BYTES < shutil.disk_usage(self._folder).free
            if not self._is_full:
                with replacing(self._path(samples)) as file:
                    torch.save(value, file)
        except (OSError, RuntimeError, pickle.PicklingError):
            self._is_full = True

    def _path(self, samples: list[Sample]) -> Path:
        assert self._folder is not None
        return self._folder / digest(self._key, [(s.cache_key, s.reference) for s in samples])


class PreparedBatches:
    def __init__(self, task: Task, scratch: Path | None, key: str) -> None:
        self._task, self._kept = task, Scratch(scratch, key)
        self._last: tuple[list[str], dict[str, Any]] = [], {}

    def get(self, samples: list[Sample]) -> dict[str, Any]:
        if (names := [sample.id for sample in samples]) != self._last[0]:
            self._last = names, self._kept.get(samples) or self._prepare(samples)
        return self._last[1]

    def _prepare(self, samples: list[Sample]) -> dict[str, Any]:
        start = time.monotonic()
        batch = self._task.prepare(samples)
        if time.monotonic() - start > _WORTH_KEEPING_SECONDS:
            self._kept.put(samples, batch)
        return batch


def copy_to_device(value: Any, device: torch.device, dtype: torch.dtype) -> Any:
    """Copy a batch for one side, so that neither can change what the other sees."""
    if isinstance(value, dict):
        return {name: copy_to_device(item, device, dtype) for name, item in value.items()}
    if isinstance(value, list):
        return [copy_to_device(item, device, dtype) for item in value]
    if isinstance(value, torch.Tensor):
        return value.to(device, dtype if value.is_floating_point() else None, copy=True)
    return value
