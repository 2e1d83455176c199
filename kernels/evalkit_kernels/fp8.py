"""A matmul of 8-bit floats (e4m3) by `torch._scaled_mm`, scaled per channel and per token."""

import torch
import torch.nn.functional as F

from evalkit_kernels.quantize import aligned, quantize_fp8


class Fp8Matmul:
    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        self._outputs = len(weight)
        self._codes, self._scales = quantize_fp8(aligned(weight))
        self._bias = None if bias is None else F.pad(bias, (0, len(self._codes) - len(bias)))
        self.nbytes = self._codes.nbytes + self._scales.nbytes

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        if not x.numel():
            return x.new_empty(*x.shape[:-1], self._outputs)
        codes, scales = self._quantize(x.reshape(-1, x.shape[-1]), self._codes.shape[1])
        # With a scale for each row, torch gives half precision only.
        dtype = torch.bfloat16 if x.dtype == torch.float32 else x.dtype
        bias = None if self._bias is None else self._bias.to(dtype)
        product = torch._scaled_mm(
            codes, self._codes.t(), scales[:, None], self._scales[None], bias,
            out_dtype=dtype, use_fast_accum=True,
        )  # fmt: skip
        product = product[:, : self._outputs].to(x.dtype).contiguous()
        return product.view(*x.shape[:-1], self._outputs)

    def _quantize(self, rows: torch.Tensor, width: int) -> tuple[torch.Tensor, torch.Tensor]:
        return quantize_fp8(F.pad(rows, (0, width - rows.shape[1])))
