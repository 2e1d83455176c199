"""A result's measurements, one line per look, so that a cut-off run loses only its last look."""

import json
import os
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from evalkit.errors import EvalkitError
from evalkit.files import FORMAT_VERSION, parse_json
from evalkit.gate.decision import Evidence
from evalkit.gate.decoded import Decoded
from evalkit.gate.metrics import Metric, find_metric
from evalkit.gate.whole_set import Scores

Entry = dict[str, Any]


@dataclass
class Measurements:
    """docs/formats.md describes the entries."""

    setup: Entry = field(default_factory=dict)
    samples: list[Entry] = field(default_factory=list)
    batches: dict[int, Entry] = field(default_factory=dict)
    # For each swap, how often each module that it matched ran.
    calls: list[np.ndarray] = field(default_factory=list)
    scores: Scores | None = None
    # Of the baseline and the variant, each as if alone.
    peak_bytes: list[int] | None = None
    # Why earlier attempts ended in an error.
    failures: list[str] = field(default_factory=list)

    def add(self, entry: Entry) -> None:
        if "failure" in entry:
            self.failures.append(entry["failure"])
        if entry.get("restart"):
            self.samples, self.batches, self.calls, self.scores = [], {}, [], None
            self.peak_bytes = None
        self.peak_bytes = entry.get("peak_bytes", self.peak_bytes)
        if "setup" in entry:
            self.setup = entry["setup"]
        if "scores" in entry:
            self.scores = Scores(**entry["scores"])
        self.samples += entry.get("samples", [])
        self.batches |= {batch["index"]: batch for batch in entry.get("batches", [])}
        if calls := [np.array(counts) for counts in entry.get("calls", [])]:
            self.calls = [a + b for a, b in zip(self.calls, calls, strict=False)] or calls

    @property
    def metric(self) -> Metric:
        return find_metric(*self.setup["metric"])

    @property
    def pairs(self) -> list[Entry]:
        if self.setup["interpreted"]:  # it may have shown only after some were timed
            return []
        return [batch for batch in self.batches.values() if batch["baseline_seconds"] is not None]

    @property
    def workload(self) -> str:
        return self.setup.get("workload") or ("decode" if self.setup["decodes"] else "forward")

    @property
    def ran_away(self) -> bool:
        return any(s["baseline"]["runaway"] or s["variant"]["runaway"] for s in self.samples)

    @property
    def pairs_needed(self) -> int:
        """A loop costs more than many batches, so once one shows, no batch may stand for others."""
        if self.setup["timed_batches"] and self.ran_away:
            return int(self.setup["batches"])
        return int(self.setup["timed_batches"])

    def counts(self, side: str) -> np.ndarray:
        return np.array([sample[side]["counts"] for sample in self.samples], dtype=np.float64)

    def evidence(self) -> Evidence:
        groups = [sample["group"] for sample in self.samples]
        # Batches that shared a block share its luck, so they count as one pair.
        pairs: dict[Any, np.ndarray] = defaultdict(lambda: np.zeros(2))
        for batch in self.pairs:
            seconds = batch["baseline_seconds"], batch["variant_seconds"]
            pairs[batch.get("block", batch["index"])] += seconds
        checks = [batch["decoding"] for batch in self.pairs if "decoding" in batch]
        untimed = "timing.enabled=false left it untimed; time it, or set min_speedup=0"
        return Evidence(
            self.metric,
            self.counts("baseline"),
            self.counts("variant"),
            groups if any(groups) else None,
            self.setup["samples"],
            all(batch["finite"] for batch in self.batches.values()),
            np.array([*pairs.values()], dtype=np.float64).reshape(-1, 2),
            len(self.pairs) >= self.pairs_needed,
            None if self.setup["timed_batches"] else untimed,
            self.setup["interpreted"],
            self.setup["chance"],
            self.scores,
            self.peak_bytes,
            Decoded(**{k: sum(c[k] for c in checks) for k in checks[0]}) if checks else None,
        )


class Journal:
    def __init__(self, path: Path) -> None:
        self.path = path

    def read(self) -> Measurements:
        measurements = Measurements()
        try:
            for entry in self.entries():
                measurements.add(entry)
        except (KeyError, TypeError, ValueError):
            raise EvalkitError(
                f"{self.path} is damaged: restore it, or remove its folder"
            ) from None
        return measurements

    def entries(self) -> list[Entry]:
        return [parse_json(line, self.path) for line in self.whole_lines().splitlines()]

    def append(self, entry: Entry) -> None:
        line = json.dumps({"format_version": FORMAT_VERSION, **entry}, allow_nan=False) + "\n"
        with self.path.open("a+b") as file:
            file.seek(max(0, file.tell() - 1))
            if file.read(1) not in (b"", b"\n"):
                file.truncate(len(self.whole_lines()))
            file.write(line.encode())
            file.flush()
            os.fsync(file.fileno())

    def whole_lines(self) -> bytes:
        """A kill or a full disk can leave half a line at the end."""
        raw = self.path.read_bytes() if self.path.exists() else b""
        return raw[: raw.rfind(b"\n") + 1]
