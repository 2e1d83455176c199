"""`evalkit merge`."""

import argparse
from pathlib import Path

from evalkit.approval.combining import merge
from evalkit.approval.integrity import open_record, outdated
from evalkit.approval.record import write_record
from evalkit.approval.summary import Standing, render_text
from evalkit.errors import EvalkitError
from evalkit.report.terminal import show


def main(arguments: argparse.Namespace) -> int:
    records = [open_record(Path(path)) for path in arguments.records]
    for path, record in zip(arguments.records, records, strict=True):
        for why in outdated(record):
            raise EvalkitError(f"{path} is stale ({why}): approve again")
    standing = Standing(merge(records))
    write_record(Path(arguments.output), standing.record)
    show(render_text(standing))
    return standing.exit_code
