"""`evalkit approve`."""

import argparse
import shlex
from pathlib import Path

from rich.text import Text

from evalkit.approval.approving import plan_approval
from evalkit.approval.outputs import RECORD, withdraw_approval, write_approval
from evalkit.config.loader import ConfigLoader
from evalkit.config.overrides import parse_overrides
from evalkit.planning.plan import refuse_keys_of_others
from evalkit.report.approvals import render_outcome, render_summaries
from evalkit.report.table import render_table
from evalkit.sweep.forecast import print_briefing
from evalkit.sweep.progress import Progress
from evalkit.terminal import show


def main(arguments: argparse.Namespace) -> int:
    """Withdraw any approval in `out`, and then measure, judge and write the new record."""
    on_out = (lambda out: None) if arguments.plan else withdraw_approval
    # First of all, as any other key may be a mistake.
    named = [word for word in arguments.keys if word.lstrip("+").startswith("out=")]
    for given in filter(None, parse_overrides(named).get("out", [])):
        on_out(Path(given))
    sweeps, progress = parse_overrides(arguments.keys), Progress()
    refuse_keys_of_others(sweeps, "approve")
    loader = ConfigLoader(arguments.config_dir)
    pending = plan_approval(loader, sweeps, arguments.config_name, progress.warn, on_out)
    if arguments.plan:
        return print_briefing(pending.plan, pending.next_share(), progress)
    command = pending.plan.command("approve", arguments.words)
    with progress.resumable(command):
        result, rows = pending.run(command, progress)
    write_approval(pending.plan.out, result.record, render_summaries(result))
    progress.say("")
    parts = [render_table(rows, arguments.details), render_outcome(result, brief=True)]
    show(Text("\n\n").join(parts))
    progress.say(f"To check it later: evalkit verify {shlex.quote(str(pending.plan.out / RECORD))}")
    return result.exit_code
