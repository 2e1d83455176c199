"""`evalkit verify`."""

import argparse
from pathlib import Path

from evalkit.approval.integrity import open_record
from evalkit.approval.project import Project, find_root
from evalkit.approval.staleness import find_changes
from evalkit.approval.summary import FORMATS, Standing, render_text
from evalkit.errors import UsageError
from evalkit.report.output import choose_format, deliver
from evalkit.report.terminal import show


def main(arguments: argparse.Namespace) -> int:
    path = Path(arguments.record).expanduser()
    path = path / "approval.json" if path.is_dir() else path
    record = open_record(path)
    project = Project(
        _root(arguments.project, path), [Path(f).resolve() for f in arguments.look_in]
    )
    policy = Path(arguments.policy).resolve() if arguments.policy else None
    changes = find_changes(record, project, arguments.strict, policy)
    standing = Standing(record, changes, arguments.strict, arguments.device)
    render = FORMATS.get(choose_format(arguments.format, arguments.output))
    deliver(render(standing) if render else render_text(standing), arguments.output)
    if arguments.output:
        show(render_text(standing))
    return standing.exit_code


def _root(given: str | None, record: Path) -> Path:
    """The checkout that the user stands in comes before the one that holds the record."""
    if given is None:
        here, beside = Path.cwd(), record.resolve().parent
        return find_root(here) or find_root(beside) or here
    if not Path(given).is_dir():
        raise UsageError(f"--project {given} is not a folder")
    return Path(given).resolve()
