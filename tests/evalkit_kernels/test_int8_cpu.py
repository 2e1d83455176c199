import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

from evalkit_kernels import int8
from evalkit_kernels.int8_cpu import Int8Matmul, Native, OneDnn, exact_weight_bits, weight_bits
from evalkit_kernels.quantize import quantize_weight


@pytest.mark.parametrize("rows", [0, 1, 33, 1100])
def test_it_is_near_the_float_result_at_any_number_of_rows(rows):
    torch.manual_seed(0)
    x, weight, bias = torch.randn(rows, 2 * 77)[:, ::2], torch.randn(51, 77), torch.randn(51)
    expected, result = F.linear(x, weight, bias), Int8Matmul(weight, bias)(x)
    assert result.shape == expected.shape
    assert (result - expected).norm() <= 0.025 * expected.norm()


def on_backend(kind, weight, bias):
    if not exact_weight_bits(kind):
        pytest.skip("this CPU cannot run it")
    matmul = Int8Matmul(weight, bias)
    matmul.backend = kind(quantize_weight(weight, weight_bits())[0], matmul._terms)
    return matmul


def test_no_row_depends_on_its_neighbours_or_on_the_back_end():
    torch.manual_seed(0)
    x, matmul = torch.randn(64, 96), on_backend(OneDnn, torch.randn(40, 96), None)
    x[1] *= 100
    together = matmul(x)[0]
    alone = [matmul(x[:1])[0] for _ in range(6)][-1]
    assert isinstance(matmul.backend, Native if exact_weight_bits(Native) else OneDnn)
    torch.testing.assert_close(alone, together, rtol=1e-5, atol=1e-5)


def test_nan_is_not_rounded_away():
    assert Int8Matmul(torch.ones(4, 8), None)(torch.full((1, 8), torch.nan)).isnan().all()


def test_sums_do_not_saturate_without_vnni():
    script = (
        "import torch; from evalkit_kernels.int8_cpu import *\n"
        "print(Int8Matmul(torch.ones(64, 64), None)(torch.ones(64, 64)).min().item(), weight_bits())"
    )
    limits = {"ONEDNN_MAX_CPU_ISA": "AVX2"}
    total, bits = subprocess.check_output(
        [sys.executable, "-c", script], env=os.environ | limits
    ).split()
    assert float(total) == pytest.approx(64, rel=1e-4)
    assert int(bits) == 7


@pytest.mark.parametrize("width", [1, 31, 77, 2048])
@pytest.mark.parametrize("kind", [OneDnn, Native])
def test_both_back_ends_equal_the_same_arithmetic_in_torch(kind, width, monkeypatch):
    torch.manual_seed(0)
    x, weight, bias = torch.randn(170, width) * 30, torch.randn(33, width), torch.randn(33)
    x[0], x[1], x[2, -1], x[3, 0] = 0, x[1].abs(), torch.nan, torch.inf
    monkeypatch.setattr(int8, "quantize_weight", lambda w: quantize_weight(w, weight_bits()))
    ours, plain = on_backend(kind, weight, bias), int8.Int8Matmul(weight, bias)
    monkeypatch.setattr(Int8Matmul, "follows_shape", False)
    for rows, factors in ((170, None), (15, None), (7, torch.rand(width)), (4, None)):
        ours.factors = factors
        result, expected = ours(x[:rows]), plain(x[:rows] * (1 if factors is None else factors))
        assert not result[2:4].isfinite().any()
        result[2:4] = expected[2:4] = 0
        # A value that lies at a tie may take either code.
        assert (result - expected).norm() <= 2e-4 * expected.norm()
