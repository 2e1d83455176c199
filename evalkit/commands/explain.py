"""`evalkit explain`."""

import argparse
import json

from evalkit.config.loader import ConfigLoader
from evalkit.config.overrides import parse_overrides
from evalkit.errors import UsageError
from evalkit.planning.plan import plan_trials, refuse_keys_of_others
from evalkit.report.searches import render_explanation
from evalkit.search.explain import explain
from evalkit.sweep.progress import Progress
from evalkit.terminal import show


def main(arguments: argparse.Namespace) -> int:
    sweeps, progress = parse_overrides(arguments.keys), Progress()
    refuse_keys_of_others(sweeps, "explain")
    loader = ConfigLoader(arguments.config_dir)
    plan = plan_trials(loader, sweeps, arguments.config_name, progress.warn)
    if len(plan.jobs) > 1:
        raise UsageError("explain takes one variant and no sweep, as in variant=int8")
    tolerance, command = plan.number("explain.tolerance"), plan.command("explain", arguments.words)
    with progress.resumable(command):
        explanation = explain(plan.jobs[0], tolerance, plan.out, command, progress)
    if arguments.format == "json":
        print(json.dumps(explanation, indent=1, allow_nan=False))
    else:
        show(render_explanation(explanation))
    return int(any("error" in row for row in explanation["blocks"]))
