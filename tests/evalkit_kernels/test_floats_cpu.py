"""The float kernels in C, against torch's."""

import shutil

import pytest
import torch
import torch.nn.functional as F

from evalkit_kernels import floats_cpu

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="no compiler")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("rows", [0, 1, 2, 3, 9])
@pytest.mark.parametrize(("outputs", "width"), [(1, 5), (7, 77), (130, 96)])
def test_our_linears_equal_torchs(rows, outputs, width):
    x, bias = torch.randn(2, rows, 2 * width)[..., ::2], torch.randn(outputs)
    weight = torch.randn(width, outputs).t().bfloat16().float()
    kinds = [floats_cpu.NativeLinear, floats_cpu.HalvedLinear][: 1 + (width == 96)]
    assert floats_cpu.HalvedLinear.is_exact(weight) == (width == 96)
    assert not floats_cpu.HalvedLinear.is_exact(weight + 1e-5)
    for kind in kinds:
        torch.testing.assert_close(kind(weight, bias)(x), F.linear(x, weight, bias))
        with pytest.raises(ValueError, match="float32 rows"):
            kind(weight, bias)(x[..., 1:])


@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (1, 70), (4, 9), (6, 6), (53, 53), (30, 67)])
@pytest.mark.parametrize("form", ["plain", "causal", "padded", "biased"])
def test_our_attention_equals_torchs(queries, keys, form):
    q = 3 * torch.randn(2, queries, 6, 64).transpose(1, 2)
    k, v = torch.randn(2, 2, 2, keys + 3, 64)[..., :keys, :]
    masks = {"padded": torch.rand(2, 1, queries, keys) < 0.6, "biased": torch.randn(1, 6, 1, keys)}
    mask, causal = masks.get(form), form == "causal"
    expected = F.scaled_dot_product_attention(q, k, v, mask, 0, causal, scale=0.2, enable_gqa=True)
    found = floats_cpu.attention(q, k, v, mask, causal, 0.2)
    torch.testing.assert_close(found.transpose(1, 2), expected, rtol=1e-4, atol=2e-5)
    q[0, 0, 0, 0] = torch.nan
    assert floats_cpu.attention(q, k, v, None, causal, 0.2)[0, 0, 0].isnan().all()
    assert floats_cpu.attention(q[..., :7], k[..., :7], v[..., :7], mask, causal, 0.2) is None


def test_our_gelu_equals_torchs_at_any_size():
    x = torch.cat([torch.linspace(-30, 30, 1001), torch.tensor([1e30, -1e4, 0, torch.nan])])
    torch.testing.assert_close(
        floats_cpu.gelu_tanh(x), F.gelu(x, approximate="tanh"), equal_nan=True
    )
