"""An integer matmul on the CPU: int8 weights per channel, uint8 activations per token.

With x ~ step * (q + zero) for each token and w ~ scale * k for each output channel,

    x @ w.T ~ step * (scale * (q @ k.T) + zero * scale * k.sum(1))

oneDNN or FBGEMM computes scale * (q @ k.T), accumulating in int32. Both give the same numbers, so
a token's result depends neither on the back end nor on the other tokens.
"""

import contextlib
import functools
import warnings
from collections.abc import Iterator

import torch

from evalkit_kernels.int8_passes import best_passes
from evalkit_kernels.quantize import quantize_weight

# Up to this many rows FBGEMM is the faster; above, oneDNN is.
FEW_ROWS = 32
# Rows per chunk: few enough that the passes before and after the matmul stay in cache.
CHUNK_ROWS = 1024
_CALLS_BEFORE_REPACKING = 3


class OneDnn:
    name, takes_bytes = "oneDNN", True

    def __init__(self, weight: torch.Tensor, scales: torch.Tensor) -> None:
        self._packed = torch.ops.onednn.qlinear_prepack(weight, None)
        self._scales = scales
        self._zeros = torch.zeros(len(scales), dtype=torch.long)

    def __call__(self, codes: torch.Tensor) -> torch.Tensor:
        return torch.ops.onednn.qlinear_pointwise(
            codes, 1.0, 0, self._packed, self._scales, self._zeros,
            None, 1.0, 0, torch.float32, "none", [], "",
        )  # fmt: skip

    def unpack(self) -> torch.Tensor:
        return self._packed.to_dense().t().contiguous()


class Fbgemm:
    name, takes_bytes = "FBGEMM", False

    def __init__(self, weight: torch.Tensor, scales: torch.Tensor) -> None:
        zeros = torch.zeros(len(scales), dtype=torch.long)
        with warnings.catch_warnings():
            # torch deprecates quantized tensors, but packs FBGEMM weights from nothing else.
            warnings.simplefilter("ignore", UserWarning)
            quantized = torch._make_per_channel_quantized_tensor(weight, scales.double(), zeros, 0)
        self._packed = torch.ops.quantized.linear_prepack(quantized, None)
        self._linear = torch.ops.quantized.linear_with_input_q_dq_qweight_dq_output_fp32.default

    def __call__(self, levels: torch.Tensor) -> torch.Tensor:
        return self._linear(levels, 1.0, 0, self._packed)  # rounds to uint8 as it packs


@functools.cache
def exact_weight_bits(backend: type[OneDnn] | type[Fbgemm]) -> int:
    """The widest weights that this back end multiplies exactly here, or 0 if it cannot run.

    Without VNNI, sums of two products saturate at 16 bits unless one operand stays within 7.
    """
    for bits in (8, 7):
        top = 2 ** (bits - 1) - 1
        try:
            matmul = backend(torch.full((64, 64), top, dtype=torch.int8), torch.ones(64))
            kind = torch.uint8 if backend.takes_bytes else torch.float32
            results = [matmul(torch.full((rows, 64), 255, dtype=kind)) for rows in (1, 64)]
        except (RuntimeError, AttributeError):
            return 0
        if all((result == 64 * 255 * top).all() for result in results):
            return bits
    return 0


def weight_bits() -> int:
    usable = [bits for bits in map(exact_weight_bits, (OneDnn, Fbgemm)) if bits]
    if not usable:
        raise RuntimeError("this build of torch has no working int8 matmul for this CPU")
    return min(usable)


@contextlib.contextmanager
def keeping_backends() -> Iterator[None]:
    """For calls whose shapes are not those that the layers should be fast on."""
    Int8Matmul.follows_shape = False
    try:
        yield
    finally:
        Int8Matmul.follows_shape = True


class Int8Matmul:
    """linear(x, weight, bias), holding one packed int8 copy of the weight."""

    follows_shape = True

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        codes, self._scales = quantize_weight(weight, weight_bits())
        self.out_features, self.in_features = codes.shape
        self._sums = codes.sum(dim=1) * self._scales
        self._bias = torch.zeros_like(self._sums) + (0 if bias is None else bias.detach().float())
        self._passes = best_passes()
        self.backend = (OneDnn if exact_weight_bits(OneDnn) else Fbgemm)(codes, self._scales)
        self._few_row_lead = 0

    @property
    def nbytes(self) -> int:
        return self.out_features * self.in_features + self._scales.nbytes + self._sums.nbytes

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        rows = x.reshape(-1, self.in_features).float().contiguous()
        count = rows.shape[0]
        if self.follows_shape and isinstance(self.backend, OneDnn):
            self._follow_shape(self.backend, count)
        if 0 < count <= CHUNK_ROWS:
            result = self._multiply(rows, None)
        else:
            result = rows.new_empty(count, self.out_features)
            for start in range(0, count, CHUNK_ROWS):
                self._multiply(rows[start : start + CHUNK_ROWS], result[start : start + CHUNK_ROWS])
        return result.view(*x.shape[:-1], self.out_features).to(x.dtype)

    def _follow_shape(self, backend: OneDnn, rows: int) -> None:
        """A layer that mostly sees few rows is decoding: repack it once, for FBGEMM."""
        self._few_row_lead += 1 if rows <= FEW_ROWS else -1
        if self._few_row_lead >= _CALLS_BEFORE_REPACKING and exact_weight_bits(Fbgemm):
            self.backend = Fbgemm(backend.unpack(), self._scales)

    def _multiply(self, rows: torch.Tensor, out: torch.Tensor | None) -> torch.Tensor:
        levels, scaling = self._passes.quantize(rows, self.backend.takes_bytes)
        product = self.backend(levels)
        out = product if out is None else out
        self._passes.finish(product, scaling, self._sums, self._bias, out)
        return out
