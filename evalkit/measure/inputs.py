"""Prepared batches, kept on disk for the other variants of a sweep."""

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


class PreparedBatches:
    def __init__(self, task: Task, scratch: Path | None, key: str) -> None:
        self._task, self._scratch, self._key = task, scratch, key
        self._last: tuple[list[str], dict[str, Any]] = [], {}

    def get(self, samples: list[Sample]) -> dict[str, Any]:
        if (names := [sample.id for sample in samples]) != self._last[0]:
            self._last = names, self._find(samples)
        return self._last[1]

    def _find(self, samples: list[Sample]) -> dict[str, Any]:
        """Load the batch from disk, or prepare it, and save it if that was slow."""
        if self._scratch is None:
            return self._task.prepare(samples)
        path = self._scratch / digest(self._key, [(s.cache_key, s.reference) for s in samples])
        if path.exists():
            return torch.load(path, weights_only=False)  # this command's own private folder
        start = time.monotonic()
        batch = self._task.prepare(samples)
        try:
            if time.monotonic() - start > _WORTH_KEEPING_SECONDS and self._has_room(self._scratch):
                with replacing(path) as file:
                    torch.save(batch, file)
        except (OSError, RuntimeError, pickle.PicklingError):
            self._scratch = None
        return batch

    @staticmethod
    def _has_room(folder: Path) -> bool:
        used = sum(path.stat().st_size for path in folder.iterdir())
        return used < _MAX_BYTES < shutil.disk_usage(folder).free


def copy_to_device(value: Any, device: torch.device, dtype: torch.dtype) -> Any:
    """Copy a batch for one side, so that neither can change what the other sees."""
    if isinstance(value, dict):
        return {name: copy_to_device(item, device, dtype) for name, item in value.items()}
    if isinstance(value, list):
        return [copy_to_device(item, device, dtype) for item in value]
    if isinstance(value, torch.Tensor):
        return value.to(device, dtype if value.is_floating_point() else None, copy=True)
    return value
