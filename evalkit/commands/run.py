"""`evalkit run`."""

import argparse
import shlex

from evalkit.config.loader import ConfigLoader
from evalkit.config.overrides import parse_overrides
from evalkit.gate.verdict import Verdict
from evalkit.planning.plan import plan_jobs, refuse_keys_of_others
from evalkit.planning.schedule import schedule_jobs
from evalkit.report.table import render_table
from evalkit.sweep.forecast import print_briefing
from evalkit.sweep.progress import Progress
from evalkit.sweep.runner import Sweep, first_share
from evalkit.terminal import show


def main(arguments: argparse.Namespace) -> int:
    sweeps = parse_overrides(arguments.keys)
    progress = Progress()
    refuse_keys_of_others(sweeps, "run")
    loader = ConfigLoader(arguments.config_dir)
    plan = plan_jobs(loader, sweeps, arguments.config_name, progress.warn)
    if arguments.plan:
        return print_briefing(plan, first_share(plan.jobs), progress)
    sweep = Sweep(schedule_jobs(plan.jobs, plan.out), plan.command("run", arguments.words))
    interrupted = False
    try:
        with progress:
            sweep.run_with_launcher(plan.launcher, progress)
    except KeyboardInterrupt:
        interrupted = True
    rows = sweep.rows()
    progress.say("")
    show(render_table(rows, arguments.details))
    out = shlex.quote(str(sweep.out))
    if interrupted:
        how = "starts again" if any(job.servers for job in plan.jobs) else "goes on from here"
        progress.say(f"Interrupted. The same command with out={out} {how}.")
        return 130
    progress.say(f"More: evalkit report {out} --details")
    return int(any(row.verdict is Verdict.ERROR for row in rows))
