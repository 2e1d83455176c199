"""`evalkit explain`."""

import argparse
import json

from evalkit.config.library import Library
from evalkit.config.overrides import parse_overrides
from evalkit.errors import UsageError
from evalkit.report.terminal import show
from evalkit.report.trials import render_explanation
from evalkit.search.explain import explain
from evalkit.sweep.planning import plan_jobs, refuse_keys_of_others
from evalkit.sweep.progress import Progress


def main(arguments: argparse.Namespace) -> int:
    sweeps = parse_overrides(arguments.keys)
    refuse_keys_of_others(sweeps, "explain")
    plan = plan_jobs(Library(arguments.config_dir), sweeps, arguments.config_name)
    if len(plan.jobs) > 1:
        raise UsageError("explain takes one variant and no sweep, as in variant=int8")
    with Progress() as progress:
        tolerance, command = (
            plan.number("explain.tolerance"),
            plan.command("explain", arguments.words),
        )
        found = explain(plan.jobs[0], tolerance, plan.out, command, progress)
    if arguments.format == "json":
        print(json.dumps(found, indent=1, allow_nan=False))
    else:
        show(render_explanation(found))
    return int(any("error" in row for row in found["blocks"]))
