"""Quantizes tokens before oneDNN's int8 matmul, and scales its product afterwards.

torch takes a dozen passes over memory for this. Where there is a C compiler, two fused ones do it.
"""

import torch

from evalkit_kernels.native import library
from evalkit_kernels.quantize import TOKEN_LEVELS


class TorchPasses:
    """Runs both passes in torch. All tensors are contiguous, on the CPU, and float32."""

    def quantize(self, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return levels from 0 to 255, and each row's step and zero."""
        # Two reductions are ten times faster than aminmax.
        low = rows.amin(dim=1, keepdim=True).clamp_max_(0)
        step = rows.amax(dim=1, keepdim=True).clamp_min_(1e-30).sub_(low).div_(TOKEN_LEVELS)
        zero = low.div_(step).floor_()
        levels = (rows / step).sub_(zero)
        # Only the cast to int8 is vectorized, hence the detour; the xor adds 128 back.
        levels = levels.round_().sub_(128).to(torch.int8).view(torch.uint8).bitwise_xor_(128)
        return levels, torch.cat([step, zero], dim=1)

    def finish(
        self,
        product: torch.Tensor,
        scaling: torch.Tensor,
        sums: torch.Tensor,
        bias: torch.Tensor,
        out: torch.Tensor,
    ) -> None:
        torch.addcmul(bias, product.addcmul_(scaling[:, 1:], sums), scaling[:, :1], out=out)


class FusedPasses(TorchPasses):
    def quantize(self, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        count, width = rows.shape
        levels = torch.empty_like(rows, dtype=torch.uint8)
        scaling = rows.new_empty((count, 2))
        places = levels.data_ptr(), scaling.data_ptr()
        library("int8").quantize(rows.data_ptr(), count, width, TOKEN_LEVELS, *places)
        return levels, scaling

    def finish(
        self,
        product: torch.Tensor,
        scaling: torch.Tensor,
        sums: torch.Tensor,
        bias: torch.Tensor,
        out: torch.Tensor,
    ) -> None:
        library("int8").finish(
            product.data_ptr(), *product.shape,
            scaling.data_ptr(), sums.data_ptr(), bias.data_ptr(), out.data_ptr(),
        )  # fmt: skip


def best_passes() -> TorchPasses:
    return FusedPasses() if library("int8") else TorchPasses()
