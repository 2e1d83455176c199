"""An int8 matmul by `torch._int_mm`, for a GPU, with the arithmetic of int8_cpu.py."""

import torch
import torch.nn.functional as F

from evalkit_kernels.quantize import TOKEN_LEVELS, aligned, quantize_weight

# torch's kernel refuses 16 rows or fewer.
_FEWEST_ROWS = 32


class Int8Matmul:
    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        self._outputs = len(weight)
        self._codes, self._scales = quantize_weight(aligned(weight))
        self._sums = self._codes.sum(dim=1).float()
        self._bias = None if bias is None else bias.contiguous()
        self.nbytes = self._codes.nbytes + self._scales.nbytes + self._sums.nbytes

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        return self.by_torch(x)

    def by_torch(self, x: torch.Tensor) -> torch.Tensor:
        rows = x.reshape(-1, x.shape[-1]).float()
        low = rows.amin(dim=1, keepdim=True).clamp_max_(0)
        step = rows.amax(dim=1, keepdim=True).clamp_min_(1e-30).sub_(low).div_(TOKEN_LEVELS)
        zero = low.div_(step).floor_().add_(128)
        codes = (rows / step).sub_(zero).round_().clamp_(-128, 127).to(torch.int8)
        padding = 0, self._codes.shape[1] - rows.shape[1], 0, max(0, _FEWEST_ROWS - len(rows))
        product = torch._int_mm(F.pad(codes, padding).contiguous(), self._codes.t())
        product = torch.addcmul(product[: len(rows)], zero, self._sums).mul_(self._scales)
        product = product[:, : self._outputs].mul_(step)
        product = product if self._bias is None else product.add_(self._bias)
        return product.to(x.dtype).contiguous().view(*x.shape[:-1], self._outputs)
