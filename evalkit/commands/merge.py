"""`evalkit merge`."""

import argparse
from pathlib import Path

from evalkit.approval.checking import check_records, find_record
from evalkit.approval.outputs import write_merged
from evalkit.approval.project import Project
from evalkit.approval.staleness import WAIVABLE, Scope
from evalkit.errors import EvalkitError
from evalkit.report.approvals import render_text
from evalkit.terminal import show


def main(arguments: argparse.Namespace) -> int:
    paths = [Path(path) for path in arguments.records]
    # The machine that merges need not have the weights or the data.
    scope = Scope(arguments.policy, WAIVABLE)
    result = check_records(paths, Project.of(arguments.project, paths[0]), scope)
    if result.changes.stale:
        raise EvalkitError(f"the merged record is stale ({result.changes.stale[0]}): approve again")
    write_merged(Path(arguments.output), result.record, [*map(find_record, paths)])
    show(render_text(result))
    return result.exit_code
