"""`evalkit merge`."""

import argparse
from pathlib import Path

from evalkit.approval.combining import merge
from evalkit.approval.integrity import open_record
from evalkit.approval.outputs import write_merged
from evalkit.approval.project import Project
from evalkit.approval.staleness import WAIVABLE, Scope, find_changes
from evalkit.approval.summary import Standing, render_text
from evalkit.errors import EvalkitError
from evalkit.report.terminal import show


def main(arguments: argparse.Namespace) -> int:
    paths = [Path(path) for path in arguments.records]
    records = [*map(open_record, paths)]
    merged, project = merge(records), Project.of(arguments.project, paths[0])
    # The machine that merges need not have the weights or the data.
    scope = Scope(project.find_policy(arguments.policy), WAIVABLE)
    changes = find_changes(merged, project, scope)
    for why in changes.stale:
        raise EvalkitError(f"the merged record is stale ({why}): approve again")
    write_merged(Path(arguments.output), merged, paths)
    show(render_text(standing := Standing(merged, changes)))
    return standing.exit_code
