"""The limit on the bytes that a variant would ship."""

import pydantic

from evalkit.errors import UsageError
from evalkit.gate.reasons import obstacle
from evalkit.gate.verdict import Verdict
from evalkit.text import format_size

_BYTES = pydantic.TypeAdapter(pydantic.ByteSize)


def parse_size(text: str) -> int:
    try:
        # The library would take a bare number for bytes.
        if text.rstrip()[-1:].isalpha() and (size := _BYTES.validate_python(text)) > 0:
            return size
    except pydantic.ValidationError:
        pass
    raise UsageError(f"max_size={text} is not a size: write its unit too, as in 100MB or 4GiB")


def judge_size(size: int | None, limit: str) -> tuple[Verdict, str]:
    if size is None:
        remedy = "give the runtime its file as path, or leave out max_size"
        return Verdict.INCONCLUSIVE, obstacle("its size is unknown", remedy)
    most = parse_size(limit)
    if size <= most:
        return Verdict.APPROVED, f"it takes {format_size(size)}, within {limit}"
    # Rounded, a size that is just over would read as the limit itself.
    shown = f"{size:,} bytes" if format_size(size) == format_size(most) else format_size(size)
    return Verdict.REJECTED, f"it takes {shown}, over {limit}"
