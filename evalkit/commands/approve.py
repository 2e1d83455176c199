"""`evalkit approve`."""

import argparse
import shlex
from pathlib import Path

from rich.text import Text

from evalkit.approval.drafting import draft_approval
from evalkit.approval.outputs import RECORD, withdraw_approval, write_approval
from evalkit.approval.summary import render_outcome
from evalkit.config.library import Library
from evalkit.config.overrides import parse_overrides
from evalkit.report.terminal import render_table, show
from evalkit.sweep.planning import refuse_keys_of_others
from evalkit.sweep.progress import Progress


def main(arguments: argparse.Namespace) -> int:
    # First of all, as any other key may be a mistake.
    named = [word for word in arguments.keys if word.lstrip("+").startswith("out=")]
    for given in filter(None, parse_overrides(named).get("out", [])):
        withdraw_approval(Path(given))
    sweeps, progress = parse_overrides(arguments.keys), Progress()
    refuse_keys_of_others(sweeps, "approve")
    library = Library(arguments.config_dir)
    draft = draft_approval(library, sweeps, arguments.config_name, progress.warn)
    command = draft.plan.command("approve", arguments.words)
    with progress.resumable(command):
        standing, rows = draft.run(command, progress)
    write_approval(draft.plan.out, standing)
    progress.say("")
    show(
        Text("\n\n").join(
            [render_table(rows, arguments.details), render_outcome(standing, brief=True)]
        )
    )
    progress.say(f"To check it later: evalkit verify {shlex.quote(str(draft.plan.out / RECORD))}")
    return standing.exit_code
