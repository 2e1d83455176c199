"""Packs a result's counts and timings, without its texts and names, and judges them."""

from dataclasses import asdict, fields
from typing import Any

import numpy as np

from evalkit.approval.record import RECORDED_FIGURES
from evalkit.gate.budget import parse_budget
from evalkit.gate.decision import Criteria, Evidence, decide
from evalkit.gate.metrics import find_metric
from evalkit.gate.stand_ins import StandIn
from evalkit.gate.units import Units
from evalkit.gate.verdict import Verdict
from evalkit.gate.whole_set import Scores

_TABLES = ("baseline", "variant", "pairs")
_RECORDS = {"scores": Scores, "stand_in": StandIn, "units": Units}


def pack_evidence(evidence: Evidence, metric_name: str) -> dict[str, Any]:
    packed = {field.name: getattr(evidence, field.name) for field in fields(evidence)}
    for name in _TABLES:
        packed[name] = np.ma.masked_invalid(packed[name]).tolist()
    if evidence.groups is not None:  # a speaker's name may be private
        numbers = {name: number for number, name in enumerate(dict.fromkeys(evidence.groups))}
        packed["groups"] = [None if name is None else numbers[name] for name in evidence.groups]
    for name in _RECORDS:
        packed[name] = packed[name] and asdict(packed[name])
    return packed | {"metric": [metric_name, *evidence.metric.stored[1:]]}


def unpack_evidence(packed: dict[str, Any]) -> Evidence:
    values: dict[str, Any] = {name: np.array(packed[name], dtype=np.float64) for name in _TABLES}
    values |= {
        "metric": find_metric(*packed["metric"]),
        "pairs": values["pairs"].reshape(-1, 2),
    }
    values |= {name: kind(**packed[name]) for name, kind in _RECORDS.items() if packed.get(name)}
    stored = {field.name: packed[field.name] for field in fields(Evidence) if field.name in packed}
    return Evidence(**stored | values)


def judge_evidence(
    packed: dict[str, Any], criteria: Criteria, share: float
) -> tuple[Verdict, str, dict[str, Any]]:
    """Return the verdict, the reason and the figures that packed evidence gives."""
    evidence = unpack_evidence(packed)
    judgement = decide(evidence, criteria, share)
    figures = {name: getattr(judgement, name) for name in RECORDED_FIGURES} | {
        "metric": evidence.metric.title,
        "loss_unit": parse_budget(criteria.budget, evidence.metric).unit,
        "samples": len(evidence.baseline),
    }
    return judgement.verdict, judgement.reason, figures
