"""What the shape probe found, and the sentences that say it."""

from typing import Literal, NotRequired, TypedDict


class Cliff(TypedDict):
    """A cliff is a shape at which the variant is far worse than on the data's usual one."""

    layer: str
    shape: str
    problem: str


class ShapeReport(TypedDict):
    claim: Literal["all", "tested"]
    # The shapes on which the variant was compared with the plain model, in words.
    covered: list[str]
    # Those at which it raises an error, and those that the probe could not afford.
    not_covered: list[str]
    cliff: NotRequired[Cliff]
    # A sentence on an error that grows with the length, and is no cliff.
    growth: NotRequired[str]
    # With the claim "tested", what `swaps/shapes.py` holds a shipped model to.
    limits: NotRequired[dict[str, list[int]]]


def describe_cliff(cliff: Cliff) -> str:
    return f"it breaks on {cliff['shape']}: {cliff['layer']} {cliff['problem']}"


def describe_shapes(report: ShapeReport) -> list[str]:
    """Return the notes that a reader of a verdict must not miss."""
    notes = [report["growth"]] if "growth" in report else []
    if "cliff" not in report and (report["not_covered"] or "limits" in report):
        notes.append(describe_coverage(report))
    return notes


def describe_coverage(report: ShapeReport) -> str:
    """Return one sentence on the shapes that an approval holds for."""
    sentence = f"shapes covered: {', '.join(report['covered']) or 'those of the data'}"
    if report["claim"] == "tested" and "limits" in report:
        sentence += " (shapes=tested: the shipped model refuses others)"
    if report["not_covered"]:
        sentence += f"; not covered: {'; '.join(report['not_covered'])}"
    return sentence
