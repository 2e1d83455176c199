"""`evalkit approve`."""

import argparse
import shlex
from pathlib import Path

from rich.text import Text

from evalkit.approval.drafting import draft_approval, withdraw_approval
from evalkit.approval.record import write_record
from evalkit.approval.summary import Standing, render_junit, render_markdown, render_outcome
from evalkit.config.library import Library
from evalkit.config.overrides import parse_overrides
from evalkit.files import write_text
from evalkit.report.terminal import render_table, show
from evalkit.sweep.planning import refuse_keys_of_others
from evalkit.sweep.progress import Progress
from evalkit.sweep.runner import Sweep


def main(arguments: argparse.Namespace) -> int:
    # First of all, as any other key may be a mistake.
    named = [word for word in arguments.keys if word.lstrip("+").startswith("out=")]
    for given in filter(None, parse_overrides(named).get("out", [])):
        withdraw_approval(Path(given))
    sweeps, progress = parse_overrides(arguments.keys), Progress()
    refuse_keys_of_others(sweeps, "approve")
    library = Library(arguments.config_dir)
    draft = draft_approval(library, sweeps, arguments.config_name, progress.warn)
    plan, out = draft.plan, draft.plan.out
    sweep = Sweep(plan.jobs, out, command := plan.command("approve", arguments.words))
    with progress.resumable(command):
        sweep.run_by(plan.launcher, progress)
    record, causes = draft.complete(sweep.jobs)
    standing = Standing(record, causes=causes)
    write_record(out / "approval.json", standing.record)
    write_text(out / "summary.md", render_markdown(standing) + "\n")
    write_text(out / "junit.xml", render_junit(standing) + "\n")
    progress.say("")
    table = render_table(sweep.rows(), arguments.details)
    show(Text("\n\n").join([table, render_outcome(standing)]))
    progress.say(f"To check it later: evalkit verify {shlex.quote(str(out / 'approval.json'))}")
    return standing.exit_code
