"""Each Triton kernel against its torch reference: on CUDA if it is there, or else interpreted."""

import re
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from card import CAPABILITY, DEVICE, ON_GPU
from support import HELPERS
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

pytest.importorskip("triton")

from triton.tools.tensor_descriptor import TensorDescriptor

from evalkit_kernels import activations, fast_exp, fp8, norms, weight_only
from evalkit_kernels.gpu import activations as gpu_activations
from evalkit_kernels.gpu import fast_exp as gpu_fast_exp
from evalkit_kernels.gpu import fastest, int4, rotary, tiling
from evalkit_kernels.gpu import fp8 as gpu_fp8
from evalkit_kernels.gpu import int8 as gpu_int8
from evalkit_kernels.gpu import norms as gpu_norms
from evalkit_kernels.gpu import weight_only as gpu_weight_only
from evalkit_kernels.quantize import TOKEN_LEVELS, quantize_int4, quantize_weight

TOLERANCES = {torch.float32: 1e-5, torch.float16: 3e-3}
if DEVICE == "cuda":  # the interpreter gets it wrong
    TOLERANCES[torch.bfloat16] = 2e-2


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    """So that small inputs span several."""
    torch.manual_seed(0)
    monkeypatch.setattr(tiling, "INTERPRETED_SIDE", 32)
    monkeypatch.setattr(gpu_int8, "_BULK_ROWS", 256)


@pytest.fixture(params=TOLERANCES, ids=str)
def random(request):
    return lambda *shape: torch.randn(shape, device=DEVICE).to(request.param)


def awkward(random, width):
    yield random(1, width)
    yield random(0, width)
    yield random(2, 2 * width).chunk(2, dim=-1)[1]
    yield random(2, 19, 2 * width)[..., ::2]
    yield random(width, 35).t()
    yield random(3, 4, width).transpose(0, 1)
    yield random(5 * width + 1)[1:].view(5, width) * 30


def assert_close(result, expected, dtype, room=1):
    assert (result.shape, result.dtype) == (expected.shape, dtype)
    apart = (result.double() - expected).norm(dim=-1)
    assert (apart <= room * TOLERANCES[dtype] * expected.double().norm(dim=-1)).all()


@pytest.mark.parametrize("name", ["gelu_tanh", "gelu_sigmoid", "hard_silu"])
def test_activations(random, name):
    for x in awkward(random, 77):
        before = x.clone()
        result = getattr(gpu_activations, name)(x)
        assert_close(result, getattr(activations, name)(x.double()), x.dtype)
        assert torch.equal(x, before)


@pytest.mark.parametrize("width", [7, 576, 1025])
def test_norms(random, width):
    weight, bias = random(2 * width)[::2], random(width)
    for x in awkward(random, width):
        exact = x.double(), weight.double()
        assert_close(gpu_norms.rmsnorm(x, weight, 1e-6), norms.rmsnorm(*exact, 1e-6), x.dtype)
        for own in (bias, None):
            expected = norms.layernorm(*exact, None if own is None else own.double(), 1e-5)
            assert_close(gpu_norms.layernorm(x, weight, own, 1e-5), expected, x.dtype)


@pytest.mark.parametrize(("heads", "shared", "width"), [(4, 4, 64), (10, 2, 24)])
@pytest.mark.parametrize("angles", [1, 2])
def test_rotary(random, heads, shared, width, angles):
    q, k = random(2, 3, heads, width).transpose(1, 2), random(2, shared, width, 3).mT
    inputs = q, k, *random(angles, 3, 2 * width).chunk(2, dim=-1)
    exact = apply_rotary_pos_emb(*(x.double() for x in inputs))
    for found, expected in zip(rotary.rotate(*inputs), exact, strict=True):
        assert_close(found, expected, q.dtype)


def int8_reference(x, weight, bias):
    codes, scales = quantize_weight(weight)
    x = x.float()
    step = (x.amax(-1, True).clamp_min(1e-30) - x.amin(-1, True).clamp_max(0)) / TOKEN_LEVELS
    return F.linear((x / step).round() * step, codes * scales[:, None]) + bias


@pytest.mark.parametrize("outputs", [70, 72])  # the second suits Hopper's copy engine
@pytest.mark.parametrize("way", ["__call__", "by_torch"])
def test_int8(random, way, outputs):
    weight, bias = random(77, outputs).t(), random(outputs)
    matmul = getattr(gpu_int8.Int8Matmul(weight, bias), way)
    for x in [*awkward(random, 77), random(300, 77), random(3, 77) * 0, random(3, 77).abs()]:
        result, expected = matmul(x), int8_reference(x, weight, bias)
        assert result.shape == expected.shape
        # A value that lies between two levels may go either way, which moves its row a little.
        errors = (result - expected).norm(dim=-1) / expected.norm(dim=-1)
        assert (errors < 0.005 + TOLERANCES[x.dtype]).all()
        assert (errors > TOLERANCES[x.dtype]).sum() <= 0.1 * errors.numel() + 1


@pytest.mark.parametrize("way", ["__call__", "by_torch"])
def test_int8_does_not_saturate_and_keeps_nan_in_its_row(way):
    x = torch.ones(2, 64, device=DEVICE)
    x[1, 5] = torch.nan
    good, bad = getattr(gpu_int8.Int8Matmul(torch.ones(64, 64, device=DEVICE), None), way)(x)
    assert good.tolist() == pytest.approx([64] * 64) and bad.isnan().all()


@pytest.mark.skipif(DEVICE == "cuda", reason="test_int8 reaches it on a card that has the engine")
def test_the_kernel_for_hoppers_copy_engine_equals_the_plain_one(random, monkeypatch):
    def describe(tensor, _):  # on a GPU, the tuner sets the block's shape
        return TensorDescriptor.from_tensor(tensor, [32, 16 if tensor.is_floating_point() else 32])

    matmul, x = gpu_int8.Int8Matmul(random(72, 77), random(72)), random(300, 77)
    expected = matmul(x)
    monkeypatch.setattr(gpu_int8, "_bulk_cores", lambda device: 7)
    monkeypatch.setattr(gpu_int8, "_multiply", None)
    monkeypatch.setattr(gpu_int8, "TensorDescriptor", SimpleNamespace(from_tensor=describe))
    assert_close(matmul(x), expected.double(), x.dtype)


@pytest.mark.parametrize(("name", "dtype"), [("F", torch.float16), ("BF", torch.bfloat16)])
def test_the_constants_of_the_ptx_give_each_code_less_eight(name, dtype):
    """The interpreter cannot run PTX, so its three instructions are worked through here."""

    def halves(bits):
        return torch.from_numpy(np.asarray(bits, np.uint32).reshape(-1).view(np.int16)).view(dtype)

    packed = np.random.default_rng(0).integers(0, 2**32, 64, np.uint32)
    for j, ptx in enumerate(getattr(int4, f"_{name}LOAT16_PTX").value):
        one, offset, mask, magic, table = (int(n, 16) for n in re.findall(r"0x\w+", ptx))
        assert table == (0xF0 & 0xCC) | 0xAA  # lop3's way to say (a & b) | c
        assert f"fma.rn.{name.lower()}16x2" in ptx
        shifted = packed >> int(re.search(r"\$1, (\d+)", ptx)[1])
        found = halves(shifted & mask | magic).view(-1, 2) * halves(one) + halves(offset)
        assert found.flatten().tolist() == ((packed.view(np.int16) >> 4 * j & 15) - 8).tolist()


def test_int8_weights(random):
    weight, bias = random(70, 77), random(70)
    reference = weight_only.Int8Weights(weight.double(), bias.double(), packed=False)
    matmul = gpu_weight_only.Int8Weights(weight, bias)
    for x in awkward(random, 77):
        for way in (matmul, matmul.by_torch):
            assert_close(way(x), reference(x.double()), x.dtype)


@pytest.mark.parametrize(("width", "group"), [(77, 32), (576, 128), (1100, 32)])
def test_int4(random, width, group):
    weight = random(37, width)
    exact = quantize_int4(weight, group, weight.dtype).dequantize(torch.float64)
    bias = None if width == 576 else random(37)
    matmul = gpu_weight_only.Int4Weights(weight, bias, group)
    for x in list(awkward(random, width))[: 3 if width > 1000 else None]:
        for way in (matmul, matmul.by_torch):
            assert_close(way(x), x.double() @ exact.T + (0 if bias is None else bias), x.dtype)


@pytest.mark.skipif(CAPABILITY < (8, 0) and DEVICE == "cuda", reason="this card lacks it")
@pytest.mark.parametrize(("width", "group"), [(77, 32), (576, 128), (300, 256)])
def test_torchs_packed_int4(random, width, group):
    weight, bias = random(37, width), random(37)
    exact = quantize_int4(weight, group, torch.bfloat16).dequantize(torch.float64)
    matmul = weight_only.PackedInt4Weights(weight, bias, group)
    for x in awkward(random, width):
        room = 2e-2 / TOLERANCES[x.dtype]  # it computes in bfloat16
        assert_close(matmul(x), x.double() @ exact.T + bias, x.dtype, room)


@pytest.mark.skipif(CAPABILITY < (8, 9) and DEVICE == "cuda", reason="this card lacks it")
@pytest.mark.skipif(DEVICE == "cpu" and torch.__version__ < "2.13", reason="no scales by row")
def test_fp8(random):
    def rounded(values):
        scale = values.float().abs().amax(-1, True).clamp_min(1e-30) / 448
        return (values / scale).to(torch.float8_e4m3fn).double() * scale

    weight, bias = random(77, 70).t(), random(70)
    # The interpreter does not round to the nearest.
    for kernels in (fp8, gpu_fp8) if DEVICE == "cuda" else (fp8,):
        matmul = kernels.Fp8Matmul(weight, bias)
        assert matmul.nbytes == 80 * 80 + 4 * 80
        for x in [*awkward(random, 77), random(3, 77) * 0]:
            expected = rounded(x) @ rounded(weight).T + bias
            assert_close(matmul(x), expected, x.dtype, 2e-2 / TOLERANCES[x.dtype])
        x[1, 5] = torch.nan
        assert matmul(x).isnan().all(dim=1).tolist() == [False, True, False]


def test_the_faster_kernel_is_chosen_once_for_each_shape_and_a_given_choice_stands(monkeypatch):
    def ours(x):
        return len(x)

    ours.by_torch, ours.nbytes = (lambda x: 100 + len(x) / 2), 0
    monkeypatch.setattr(fastest, "time_call", lambda call: call())
    choices = {"layer, 64 rows": "torch"}
    matmul = fastest.Fastest(ours, "layer", choices)
    assert [matmul(torch.zeros(rows, 2)) for rows in (1, 20, 1000)] == [1, 110, 600]
    monkeypatch.setattr(fastest, "time_call", pytest.fail)
    assert matmul(torch.zeros(300, 2)) == 250
    assert choices["layer, 1 rows"] == "triton" and len(choices) == 3


@pytest.mark.parametrize("form", ["plain", "causal", "padded", "biased", "one query"])
@pytest.mark.parametrize(("width", "sharing", "degree"), [(24, 1, 1), (64, 2, 2), (8, 2, 3)])
def test_attention(random, form, width, sharing, degree):
    queries, keys = {"causal": (45, 45), "one query": (1, 70)}.get(form, (35, 70))
    q = random(2, queries, 2, width).transpose(1, 2) * 2
    k, v = random(2, 2 // sharing, keys, 2 * width).chunk(2, dim=-1)
    mask = random(1, 2, queries, keys) if form == "biased" else None
    if form == "padded":
        mask = q.new_zeros(2, 1, 1, keys)
        mask[0, ..., :40] = mask[1, ..., -3:] = torch.finfo(q.dtype).min
    arguments = q, k, v, mask, form == "causal", width**-0.5, degree
    assert_close(gpu_fast_exp.attention(*arguments), fast_exp.attention(*arguments), q.dtype)


@pytest.mark.parametrize("capability", [86, 90])
def test_every_kernel_compiles_and_fits(capability):
    script = [sys.executable, HELPERS / "compile_kernels.py", str(capability)]
    compiled = subprocess.check_output(script, text=True).split()
    kernels = "_activate _normalize _quantize_tokens _multiply _int8_matmul _int4_matmul _int4_vector _attend"
    kernels += " _int8_vector _widen_int8 _widen_int4 _add_parts _rotate"
    kernels += " _multiply_bulk _narrow_tokens" * (capability == 90)
    assert set(compiled) == set(kernels.split())


def test_a_lone_row_of_int4_is_launched_directly_and_gives_the_same(monkeypatch):
    from evalkit_kernels.gpu import int4

    if not ON_GPU:  # the interpreter stands in for a compiled kernel, and takes the same arguments

        def interpreted(tuner, _compiled, grid):
            sizes = {"BLOCK_N": 16, "RUNS": 16}
            return tuner.fn[(*grid(sizes), 1)], tuple(sizes.values())

        monkeypatch.setattr(int4, "direct_launch", interpreted)
    dtype = torch.float16 if ON_GPU else torch.float32
    weight, rows = (torch.randn(n, 256, dtype=dtype, device=DEVICE) for n in (40, 3))
    matmul, together = (int4.Int4Weights(weight, weight[:, 0], 64) for _ in range(2))
    found = torch.cat([matmul(row[None]) for row in rows])
    assert len(matmul._direct) == 1 and all(matmul._direct.values())
    assert (found - together(rows)).norm() < 2e-3 * found.norm()
