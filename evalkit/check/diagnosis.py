"""Names a kernel's fault from the cases that it failed."""

from evalkit.check.request import CaseResult

# Up to this relative error it is an approximation; past it, another function.
_APPROXIMATE = 0.25
_LAYOUTS = ("view", "shape", "form", "timed")
_FAULTS = {
    "ordinary": "it computes something else",
    "view": "it misreads views: honour strides, or call contiguous()",
    "shape": "it fails on awkward shapes: look at its masks and its last block",
    "form": "it gets one form of the operation wrong",
    "values": "it fails on extreme values",
    "model": "it fails on the model's own tensors",
    "dtype": "it fails in another dtype",
    "timed": "it gives wrong outputs when timed",
    "gradient": "its gradient is wrong",
}


def diagnose(results: list[CaseResult]) -> tuple[str, bool]:
    """Return the reason for a rejection, and whether the kernel is merely approximate."""
    failed = [result for result in results if not result["passed"]]
    failed.sort(key=lambda result: list(_FAULTS).index(result["kind"]))
    # An approximation is as far off on a view or an odd shape as on the plainest case.
    plain_passes = results[0]["passed"]
    gross = [r for r in failed if _is_far_off(r) or (plain_passes and r["kind"] in _LAYOUTS)]
    first = (gross or failed)[0]
    where = f"on the case '{first['name']}'"
    if first["problem"]:
        evidence = f"it {first['problem']} {where}"
        fault = _FAULTS[first["kind"]].partition(":")[0]
        return (evidence if first is results[0] else f"{fault}: {evidence}"), False
    evidence = (
        f"relative error {first['relative_l2']['max']:.1e} {where}, "
        f"where {first['tolerance']:.1e} is allowed"
    )
    if not gross and first["kind"] != "gradient":
        return f"it is only approximate ({evidence})", True
    fault, colon, remedy = _FAULTS[first["kind"]].partition(":")
    return f"{fault} ({evidence}){colon}{remedy}", False


def _is_far_off(result: CaseResult) -> bool:
    return bool(result["problem"]) or result["relative_l2"]["max"] > _APPROXIMATE
