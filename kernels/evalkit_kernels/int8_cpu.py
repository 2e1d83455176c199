"""An integer matmul on the CPU: int8 weights per channel, uint8 activations per token.

With x ~ step * (q + zero) for each token and w ~ scale * k for each output channel,

    x @ w.T ~ step * (scale * (q @ k.T) + zero * scale * k.sum(1))

oneDNN or our own kernel computes q @ k.T, accumulating in int32. Both give the same sums, so a
token's result depends neither on the back end nor on the other tokens.
"""

import contextlib
import functools
from collections.abc import Iterator

import torch
import torch.nn.functional as F

from evalkit_kernels.cpu import library
from evalkit_kernels.floats_cpu import address_of, checked
from evalkit_kernels.quantize import TOKEN_LEVELS, quantize_weight

# Above this many rows, oneDNN is the faster on a CPU with AMX.
FEW_ROWS = 32
# Rows per chunk: few enough that the passes before and after the matmul stay in cache.
CHUNK_ROWS = 1024
_CALLS_BEFORE_REPACKING = 3


def quantize_rows(x: torch.Tensor, factors: int = 0) -> tuple[torch.Tensor, torch.Tensor]:
    """Return codes from 0 to 255, and each row's step and zero."""
    x = checked(x, width := x.shape[-1])
    codes, scaling = torch.empty_like(x, dtype=torch.uint8), x.new_empty((*x.shape[:-1], 2))
    given = x.data_ptr(), factors, x.numel() // width, width
    library("int8").quantize(x.numel(), *given, codes.data_ptr(), scaling.data_ptr())
    return codes, scaling


def widen_rows(codes: torch.Tensor, scaling: torch.Tensor) -> torch.Tensor:
    return (codes + scaling[..., 1:]).mul_(scaling[..., :1])


class OneDnn:
    def __init__(self, codes: torch.Tensor, terms: torch.Tensor) -> None:
        self._packed = torch.ops.onednn.qlinear_prepack(codes, None)
        # Its rows are each output's scale, its scaled sum of codes, and its bias.
        self._scales, self._sums, self._bias = terms
        self._zeros = torch.zeros(len(codes), dtype=torch.long)

    def __call__(self, x: torch.Tensor, factors: int = 0) -> torch.Tensor:
        rows = x.view(-1, x.shape[-1])
        if 0 < len(rows) <= CHUNK_ROWS:
            result = self._multiply(rows, factors, None)
        else:
            result = rows.new_empty(len(rows), len(self._sums))
            for start in range(0, len(rows), CHUNK_ROWS):
                chunk = slice(start, start + CHUNK_ROWS)
                self._multiply(rows[chunk], factors, result[chunk])
        return result.view(*x.shape[:-1], len(self._sums))

    def unpack(self) -> torch.Tensor:
        return self._packed.to_dense().t()

    def _multiply(self, rows: torch.Tensor, factors: int, out: torch.Tensor | None) -> torch.Tensor:
        levels, scaling = quantize_rows(rows, factors)
        product = torch.ops.onednn.qlinear_pointwise(
            levels, 1.0, 0, self._packed, self._scales, self._zeros,
            None, 1.0, 0, torch.float32, "none", [], "",
        )  # fmt: skip
        out = product if out is None else out
        library("int8").finish(
            product.numel(), product.data_ptr(), *product.shape,
            scaling.data_ptr(), self._sums.data_ptr(), self._bias.data_ptr(), out.data_ptr(),
        )  # fmt: skip
        return out


class Native:
    """Quantizes, multiplies and scales in one call."""

    def __init__(self, codes: torch.Tensor, terms: torch.Tensor) -> None:
        if not library("vectors").MULTIPLIES_BYTES:
            raise RuntimeError("this kernel needs AVX2")
        panel, self._kernel = library("vectors").LANES, library("int8").linear
        self._outputs, self._width = codes.shape
        codes = F.pad(codes, (0, -self._width % 4, 0, more := -self._outputs % panel))
        self._packed = codes.reshape(len(codes) // panel, panel, -1, 4).transpose(1, 2).contiguous()
        self._terms = F.pad(terms, (0, more)).view(3, -1, panel).transpose(0, 1).contiguous()

    def __call__(self, x: torch.Tensor, factors: int = 0) -> torch.Tensor:
        out = x.new_empty((*x.shape[:-1], self._outputs))
        room = x.new_empty(x.numel() // self._width * (2 + self._packed.shape[1]))
        self._kernel(x.numel() * self._outputs // 8, *self._arguments(x, factors, out, room))
        return out

    def launch(self, x: torch.Tensor, factors: int, out: torch.Tensor, room: torch.Tensor) -> bytes:
        return self._kernel.launch(*self._arguments(x, factors, out, room))

    def _arguments(
        self, x: torch.Tensor, factors: int, out: torch.Tensor, room: torch.Tensor
    ) -> tuple[int, ...]:
        """`room` takes each row's step and zero, and then each row's codes."""
        rows = x.numel() // self._width
        return (
            x.data_ptr(), factors, rows, self._width, self._packed.data_ptr(),
            self._terms.data_ptr(), self._outputs,
            room.data_ptr(), room.data_ptr() + 8 * rows, out.data_ptr(),
        )  # fmt: skip


@functools.cache
def exact_weight_bits(backend: type[OneDnn] | type[Native]) -> int:
    """Return the widest weights that this back end multiplies exactly, or 0 if it cannot run.

    Without VNNI, sums of two products saturate at 16 bits unless one operand stays within 7.
    """
    terms = torch.tensor([[1.0], [0.0], [0.0]]).repeat(1, 64)
    for bits in (8, 7):
        top = 2 ** (bits - 1) - 1
        try:
            matmul = backend(torch.full((64, 64), top, dtype=torch.int8), terms)
            results = [matmul(torch.full((rows, 64), float(TOKEN_LEVELS))) for rows in (1, 64)]
        except (RuntimeError, AttributeError):
            return 0
        if all((result == 64 * TOKEN_LEVELS * top).all() for result in results):
            return bits
    return 0


def weight_bits() -> int:
    usable = [bits for bits in map(exact_weight_bits, (OneDnn, Native)) if bits]
    if not usable:
        raise RuntimeError("this build of torch has no working int8 matmul for this CPU")
    return min(usable)


@contextlib.contextmanager
def keeping_backends() -> Iterator[None]:
    """Stop layers from repacking meanwhile, for calls whose shapes they need not be fast on."""
    Int8Matmul.follows_shape = False
    try:
        yield
    finally:
        Int8Matmul.follows_shape = True


class Int8Matmul:
    """Computes linear(x, weight, bias), and holds one packed int8 copy of the weight."""

    follows_shape = True

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        codes, scales = quantize_weight(weight, weight_bits())
        bias = torch.zeros_like(scales) if bias is None else bias.detach().float()
        self._terms = torch.stack([scales, codes.sum(dim=1) * scales, bias])
        self._width, self.nbytes = codes.shape[1], codes.nbytes + 2 * scales.nbytes
        use_native = exact_weight_bits(Native) and not (
            library("vectors").HAS_AMX and exact_weight_bits(OneDnn)
        )
        self.backend = (Native if use_native else OneDnn)(codes, self._terms)
        self._few_row_lead = 0
        # If set, float32 numbers by which each input is multiplied first.
        self.factors: torch.Tensor | None = None

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        if x.dtype is not torch.float32:
            return self(x.float()).to(x.dtype)
        if self.follows_shape and isinstance(self.backend, OneDnn):
            self._follow_shape(self.backend, x.numel() // self._width)
        return self.backend(checked(x, self._width), address_of(self.factors))

    def launch(self, x: torch.Tensor, out: torch.Tensor, room: torch.Tensor) -> bytes | None:
        """Describe a call for `run_launches`, or return None if it cannot be made that way."""
        if isinstance(self.backend, OneDnn) and self.follows_shape and exact_weight_bits(Native):
            self.backend = Native(self.backend.unpack(), self._terms)
        if isinstance(self.backend, OneDnn):
            return None
        return self.backend.launch(x, address_of(self.factors), out, room)

    def _follow_shape(self, backend: OneDnn, rows: int) -> None:
        """Repack once for our kernel if the layer mostly sees few rows, as it does in decoding."""
        self._few_row_lead += 1 if rows <= FEW_ROWS else -1
        if self._few_row_lead >= _CALLS_BEFORE_REPACKING and exact_weight_bits(Native):
            self.backend = Native(backend.unpack(), self._terms)
