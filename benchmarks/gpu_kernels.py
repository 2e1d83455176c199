"""The Triton kernels beside torch's float16 ones, on a GPU. It needs torch and triton alone.

Each side is timed as a CUDA graph with a cold L2 cache, in turns. Without a GPU it runs tiny sizes
in the interpreter, to show that it works, and times nothing.
"""

import functools
import os
import statistics
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F

ON_GPU = torch.cuda.is_available()
if not ON_GPU:
    os.environ["TRITON_INTERPRET"] = "1"
sys.path.insert(0, str(Path(__file__).parents[1] / "kernels"))

from evalkit_kernels import fp8 as torch_fp8  # noqa: E402
from evalkit_kernels import graphs  # noqa: E402
from evalkit_kernels import weight_only as torch_weight_only  # noqa: E402
from evalkit_kernels.gpu import activations, fast_exp, fp8, int8, norms, weight_only  # noqa: E402

ROUNDS = 30
SIDE = 4096 if ON_GPU else 64
Call = Callable[[], torch.Tensor]


@dataclass(frozen=True)
class Contest:
    name: str
    torchs: Call
    ours: Call
    tolerance: float
    # For a kernel that memory should limit: its input, whose plain copy sets the bandwidth.
    streamed: torch.Tensor | None = None


def random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda" if ON_GPU else "cpu").half()


def contests() -> Iterator[Contest]:
    bind = functools.partial
    weight = random(3 * SIDE, SIDE) / SIDE**0.5
    w8a8, w8 = int8.Int8Matmul(weight, None), weight_only.Int8Weights(weight, None)
    w4 = weight_only.Int4Weights(weight, None, 64)
    many, few = (SIDE, SIDE // 8), (1, 16, 64, SIDE) if ON_GPU else (1, 16)
    layers = [
        ("int8, Triton", w8a8, 0.03, many),
        ("int8, torch", w8a8.by_torch, 0.03, many),
        ("int8_weights, Triton", w8, 0.02, few),
        ("int8_weights, widened for torch", w8.by_torch, 0.02, many[:1]),
        ("int4, Triton", w4, 0.15, few),
        ("int4, widened for torch", w4.by_torch, 0.15, many[:1]),
        ("int4, torch's packed", torch_weight_only.PackedInt4Weights(weight, None, 64), 0.15, few),
    ]
    if ON_GPU and torch.cuda.get_device_capability() >= (8, 9):
        layers += [
            ("fp8, quantized by Triton", fp8.Fp8Matmul(weight, None), 0.06, many),
            ("fp8, quantized by torch", torch_fp8.Fp8Matmul(weight, None), 0.06, many),
        ]
    for name, layer, tolerance, sizes in layers:
        for x in (random(rows, SIDE) for rows in sizes):
            label = f"{name}, {len(x)} x {SIDE} x {len(weight)}"
            yield Contest(label, bind(F.linear, x, weight), bind(layer, x), tolerance)

    x, scale, bias = random(4 * SIDE, SIDE) + 0.5, random(SIDE), random(SIDE)
    for name, tolerance, torchs, ours in [
        ("gelu_tanh", 2e-3, F.gelu, activations.gelu_tanh),
        ("gelu_sigmoid", 0.015, F.gelu, activations.gelu_sigmoid),
        ("hard_silu", 0.08, F.silu, activations.hard_silu),
        (
            "layernorm",
            2e-3,
            lambda x: F.layer_norm(x, (SIDE,), scale, bias),
            lambda x: norms.layernorm(x, scale, bias, 1e-5),
        ),
        (
            "rmsnorm",
            2e-3,
            lambda x: F.rms_norm(x, (SIDE,), scale, 1e-6),
            lambda x: norms.rmsnorm(x, scale, 1e-6),
        ),
    ]:
        yield Contest(f"{name}, {len(x)} x {SIDE}", bind(torchs, x), bind(ours, x), tolerance, x)

    q, k, v = (random(2, 16 if ON_GPU else 1, SIDE // 2, 64) for _ in range(3))
    for causal in (False, True):
        yield Contest(
            f"fast_exp{', causal' * causal}, {' x '.join(map(str, q.shape))}",
            bind(F.scaled_dot_product_attention, q, k, v, is_causal=causal),
            bind(fast_exp.attention, q, k, v, None, causal, 0.125, 2),
            0.01,
        )


def time_in_turns(calls: list[Call]) -> list[float]:
    """Median microseconds."""
    replays = [graphs.record(call)[1] for call in calls]
    filler = torch.zeros(1 << 26, device="cuda")
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    times: list[list[float]] = [[] for _ in calls]
    for turn in range(ROUNDS):
        for side in sorted(range(len(calls)), reverse=bool(turn % 2)):
            filler.sum()  # reading evicts, and leaves no dirty lines to write back on the clock
            start.record()
            replays[side]()
            end.record()
            end.synchronize()
            times[side].append(1e3 * start.elapsed_time(end))
    return [statistics.median(own) for own in times]


def main() -> None:
    if ON_GPU and torch.cuda.get_device_capability() < (8, 0):
        return print("Triton needs compute capability 8.0, so this card takes torch's kernels.")
    print(
        f"{torch.cuda.get_device_name() if ON_GPU else 'interpreted'}, torch {torch.__version__}\n"
    )
    print("| kernel | relative error | speedup | microseconds | of a copy's bandwidth |")
    print("|---|---|---|---|---|")
    for contest in contests():
        expected = contest.torchs().float()
        error = float((contest.ours() - expected).norm() / expected.norm())
        if not error <= contest.tolerance:
            raise SystemExit(f"{contest.name} is wrong: its relative error is {error:.2g}")
        cells = ["not timed", "", ""]
        if ON_GPU:
            copies = [] if contest.streamed is None else [contest.streamed.clone]
            torchs, ours, *copy = time_in_turns([contest.torchs, contest.ours, *copies])
            share = f"{copy[0] / ours:.0%}" if copy else ""
            cells = [f"{torchs / ours:.2f}x", f"{torchs:.1f} -> {ours:.1f}", share]
        print(f"| {contest.name} | {error:.1e} | {' | '.join(cells)} |", flush=True)
    if not ON_GPU:
        print("\nTiming needs an NVIDIA GPU.")


if __name__ == "__main__":
    main()
