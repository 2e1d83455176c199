"""`evalkit verify`."""

import argparse
from pathlib import Path

from evalkit.approval.checking import check_records
from evalkit.approval.project import Project
from evalkit.approval.staleness import WAIVABLE, Scope
from evalkit.errors import UsageError
from evalkit.report.approvals import FORMATS, render_text
from evalkit.store.reports import choose_format, write_or_print
from evalkit.terminal import show


def main(arguments: argparse.Namespace) -> int:
    """Check that an approval record is intact and not stale, and return its exit code."""
    path = Path(arguments.record).expanduser()
    waived = [kind for text in arguments.allow_unchecked for kind in text.split(",")]
    refused = set(waived) - set(WAIVABLE)
    if refused:
        kind = min(refused)
        raise UsageError(f"--allow-unchecked {kind} is refused: only weights and data may be")
    project = Project.of(arguments.project, path, arguments.look_in)
    scope = Scope(arguments.policy, waived, arguments.strict, arguments.device)
    result = check_records([path], project, scope)
    render = FORMATS.get(choose_format(arguments.format, arguments.output))
    write_or_print(render(result) if render else render_text(result), arguments.output)
    if arguments.output:
        show(render_text(result))
    return result.exit_code
