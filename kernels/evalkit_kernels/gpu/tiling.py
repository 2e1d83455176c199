"""Picks block sizes: autotuned on a GPU, and large in the interpreter, whose cost is per block."""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
import triton.testing

INTERPRETED = bool(triton.knobs.runtime.interpret)
# The side of a block in the interpreter. Triton allows 2^20 elements in one.
INTERPRETED_SIDE = 1024
MAX_ROW_WIDTH = 1 << 16
# Up to this many rows a tensor-core tile would be mostly padding.
VECTOR_ROWS = 1
_ROW_TILE = 4096


def tuned(
    blocks: dict[str, str], configs: list[tuple[int, ...]], key: list[str], before: Any = None
) -> Callable[[Any], Any]:
    """Return a decorator that tunes a kernel. `blocks` maps each block size to what it tiles.

    A config is those sizes, then warps and stages. The tuner skips one that does not fit the GPU.
    `before` sees each launch's arguments and block sizes.
    """
    if INTERPRETED:
        return triton.heuristics({name: _covering(size) for name, size in blocks.items()})
    options = [
        triton.Config(dict(zip(blocks, sizes, strict=True)), warps, stages, pre_hook=before)
        for *sizes, warps, stages in configs
    ]
    pruning = {"early_config_prune": _worth_trying}
    return triton.autotune(options, key, pruning, do_bench=time_call)


def direct_launch(tuner: Any, compiled: Any, grid: Callable[[Any], Any]) -> Any:
    """Return a launcher of what a tuned launch has just run, and its block sizes, or None.

    It skips Triton's tuner and its search for a compiled form, which take longer than a small
    kernel does. Its arguments must have the types, sizes and alignment of that launch's.
    """
    if INTERPRETED or compiled is None or torch.cuda.is_current_stream_capturing():
        return None
    sizes = tuner.best_config.kwargs
    return compiled[(*grid(sizes), 1, 1)[:3]], tuple(sizes.values())


def time_call(call: Callable[[], Any], quantiles: Any = None) -> Any:
    """Time a call in ms, with a cold cache. Triton's own tuner would take ten times as long."""
    return triton.testing.do_bench(call, 1, 8, quantiles=quantiles, return_mode="median")


def cdiv(size: int, block: int) -> int:
    """Divide, rounding up. Triton's own takes microseconds, which add up over many launches."""
    return -(-size // block)


def bucket(size: int) -> int:
    """Round a size up to share a tuning, which takes seconds: each batch has another length."""
    return next((limit for limit in (1, 16, 64, 256, 1024) if size <= limit), 4096)


def row_tiles(rows: int, width: int) -> tuple[tuple[int], dict[str, int]]:
    """Return the grid and the settings of a kernel that holds whole rows."""
    if width > MAX_ROW_WIDTH:
        raise ValueError(f"rows of {width:,} are over this kernel's limit of {MAX_ROW_WIDTH:,}")
    columns = 1 << (width - 1).bit_length()
    height = max(1, _ROW_TILE // columns)
    if INTERPRETED:
        height = max(1, min(INTERPRETED_SIDE**2 // columns, triton.next_power_of_2(rows)))
    warps = min(32, max(4, columns // 512))
    return (cdiv(rows, height),), {"ROWS": height, "COLUMNS": columns, "num_warps": warps}


def as_rows(x: torch.Tensor) -> torch.Tensor:
    """Return x in two dimensions with contiguous rows, copied only where no view is that."""
    rows = x.reshape(-1, x.shape[-1])
    return rows if rows.stride(1) == 1 else rows.contiguous()


def matmul_grid(rows: int, outputs: int, parts: int = 1) -> Callable[[Any], tuple[int, int]]:
    return lambda at: (
        cdiv(rows, at["BLOCK_M"]) * cdiv(outputs, at["BLOCK_N"]),
        parts,
    )


@triton.jit
def tile_corner(tile, rows, outputs, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    """Return a tile's first row and column. Neighbours go down 8 tiles, sharing weights in L2."""
    band = 8 * tl.cdiv(outputs, BLOCK_N)
    first, place = tile // band * 8, tile % band
    height = tl.minimum(tl.cdiv(rows, BLOCK_M) - first, 8)
    return (first + place % height) * BLOCK_M, place // height * BLOCK_N


@triton.jit
def matmul_tile(rows, outputs, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    """Return this program's rows and columns."""
    top, left = tile_corner(tl.program_id(0), rows, outputs, BLOCK_M, BLOCK_N)
    return top.to(tl.int64) + tl.arange(0, BLOCK_M), left.to(tl.int64) + tl.arange(0, BLOCK_N)


@triton.jit
def store_with_bias(out_ptr, result, bias_ptr, m, n, rows, outputs):
    if bias_ptr is not None:
        result += tl.load(bias_ptr + n, mask=n < outputs).to(tl.float32)[None, :]
    inside = (m < rows)[:, None] & (n < outputs)[None, :]
    tl.store(out_ptr + m[:, None] * outputs + n[None, :], result, mask=inside)


def _covering(size: str) -> Callable[[Any], int]:
    return lambda given: max(16, min(INTERPRETED_SIDE, triton.next_power_of_2(given[size])))


def _worth_trying(configs: list[Any], arguments: dict[str, Any], **_: Any) -> list[Any]:
    most = max(16, arguments.get("row_bucket", 4096))
    if getattr(next(iter(arguments.values())), "dtype", None) == torch.float32:
        most = min(most, 64)  # without tensor cores, a large tile spills and is slow to compile
    return [config for config in configs if config.kwargs.get("BLOCK_M", 0) <= most]
