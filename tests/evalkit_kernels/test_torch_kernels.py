import pytest
import torch
import torch.nn.functional as F

from evalkit_kernels import fast_exp, weight_only
from evalkit_kernels.quantize import quantize_int4


def error(a, b):
    return float((a - b).norm() / b.norm())


def test_a_last_group_that_is_short_mixes_no_rows():
    torch.manual_seed(0)
    weight = torch.randn(4, 576) * torch.tensor([1e-3, 1, 1e3, 1])[:, None]
    quantized = quantize_int4(weight, 128, torch.float32)
    restored = quantized.dequantize(torch.float32)
    assert max(map(error, restored, weight)) < 0.12
    assert quantized.packed.nbytes == 4 * 640 // 2


@pytest.mark.parametrize("rows", [1, 5, 40])
@pytest.mark.parametrize("width", [77, 576])
def test_the_packed_kernels_differ_from_the_plain_ones_by_bfloat16_rounding(rows, width):
    torch.manual_seed(0)
    x, weight, bias = torch.randn(rows, 2 * width)[:, ::2], torch.randn(51, width), torch.randn(51)
    packed, plain = (weight_only.Int8Weights(weight, bias, p)(x) for p in (True, False))
    assert error(packed, plain) < 0.006 and error(plain, F.linear(x, weight, bias)) < 0.015
    exact = F.linear(x, quantize_int4(weight, 128, torch.bfloat16).dequantize(x.dtype), bias)
    assert error(weight_only.PackedInt4Weights(weight, bias, 128)(x), exact) < 0.006


@pytest.mark.parametrize(("degree", "worst"), [(1, 0.062), (2, 0.0027), (3, 0.00011)])
def test_the_polynomial_exponential_has_its_stated_error(degree, worst):
    x = torch.linspace(-20, 0, 20_001)
    assert 0.9 * worst < (fast_exp.exp2(x, degree) / x.exp2() - 1).abs().max() <= worst
    assert fast_exp.exp2(torch.tensor([-torch.inf]), degree) == 0


@pytest.mark.parametrize("causal", [False, True])
def test_fast_attention_is_near_the_exact_one_across_chunks(causal):
    torch.manual_seed(0)
    q, k, v = torch.randn(2, 4, 500, 16), torch.randn(2, 2, 500, 16), torch.randn(2, 2, 500, 16)
    exact = F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)
    assert error(fast_exp.attention(q, k, v, None, causal, 0.25, 3), exact) < 2e-4
