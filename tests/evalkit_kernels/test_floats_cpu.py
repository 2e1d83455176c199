"""Our float kernels for the CPU, against torch's."""

import pytest
import torch
import torch.nn.functional as F

from evalkit_kernels import floats_cpu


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


@pytest.mark.parametrize(("kind", "form"), [("gelu", "none"), ("gelu_tanh", "tanh")])
def test_our_gelu_equals_torchs_at_any_size(kind, form):
    x = torch.cat([torch.linspace(-30, 30, 40_001), torch.tensor([1e30, -1e4, 0, torch.nan])])
    expected = F.gelu(x.double(), approximate=form).float()
    torch.testing.assert_close(
        floats_cpu.gelu(kind, x), expected, rtol=1e-6, atol=1e-6, equal_nan=True
    )


@pytest.mark.parametrize("width", [5, 64, 77])
def test_launches_run_in_order_on_several_threads_and_write_nothing_else(width):
    x, update, weight, bias = (*(100 + torch.randn(2, 9, width)), *torch.randn(2, width))
    matrix, total = torch.randn(width, width), x + update
    normed, out, after = torch.zeros(3, 9, width)
    expected = F.gelu(F.layer_norm(total, [width], weight, bias) @ matrix.t())
    launches = (
        floats_cpu.launch_layernorm(x, update, weight, bias, 1e-5, normed),
        floats_cpu.NativeLinear(matrix, None).launch(normed, out, out),
        floats_cpu.launch_gelu("gelu", out),
    )
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    floats_cpu.run_launches(*launches)
    torch.set_num_threads(threads)
    torch.testing.assert_close(out, expected, rtol=1e-3, atol=1e-3)
    assert torch.equal(x, total) and not after.any()
