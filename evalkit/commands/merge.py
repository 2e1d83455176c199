"""`evalkit merge`."""

import argparse
from pathlib import Path

from evalkit.approval.combining import merge
from evalkit.approval.integrity import open_record
from evalkit.approval.record import write_record
from evalkit.approval.summary import Standing, render_text
from evalkit.report.terminal import show


def main(arguments: argparse.Namespace) -> int:
    standing = Standing(merge([open_record(Path(path)) for path in arguments.records]))
    write_record(Path(arguments.output), standing.record)
    show(render_text(standing))
    return standing.exit_code
