"""Compiles each Triton kernel for a GPU that need not be there, as its launcher would.

python tests/helpers/compile_kernels.py 86          # each kernel's first config
python tests/helpers/compile_kernels.py 86 --all    # every config, in every dtype
"""

import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction

from evalkit_kernels.gpu import activations, fast_exp, fp8, int8, norms, rotary, weight_only

SHARED_BYTES = {86: 99 * 1024, 90: 227 * 1024}
TENSOR_CORES = {"_multiply", "_multiply_bulk", "_int8_matmul", "_int4_matmul", "_attend"}
capability, everything = int(sys.argv[1]), "--all" in sys.argv
launch = JITFunction.run


def compile_only(kernel, *args, **options):
    compiled = launch(kernel, *args, **options | {"warmup": True})
    assert f".target sm_{capability}" in compiled.asm["ptx"] and compiled.asm["cubin"]
    if kernel.__name__ in TENSOR_CORES and getattr(args[0], "dtype", None) != torch.float32:
        assert "mma" in compiled.asm["ptx"], f"{kernel.__name__} uses no tensor cores"
    print(kernel.__name__)
    return compiled


def compile_configs(tuner, *args, **options):
    configs = tuner.configs if everything else tuner.configs[:1]
    needs = []
    for config in configs:
        if config.pre_hook:
            config.pre_hook(dict(zip(tuner.arg_names, args, strict=False)) | config.kwargs)
        needs.append(tuner.fn.run(*args, **options, **config.all_kwargs()).metadata.shared)
    assert min(needs) <= SHARED_BYTES[capability], f"{tuner.fn.__name__} needs {needs} bytes"


triton.runtime.driver.set_active(
    SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
)
JITFunction.run, Autotuner.run = compile_only, compile_configs
int8._BULK_ROWS = 256
int8._bulk_cores = lambda device: 132 * (capability >= 90)

usual = torch.float16 if capability == 86 else torch.bfloat16
for dtype in (torch.float16, torch.bfloat16, torch.float32) if everything else (usual,):
    x, weight, bias = (torch.randn(shape).to(dtype) for shape in ((512, 1024), (512, 1024), (512,)))
    for function in (activations.gelu_tanh, activations.gelu_sigmoid, activations.hard_silu):
        function(x)
    norms.layernorm(x, x[0], x[1], 1e-5)
    norms.rmsnorm(x, x[0], 1e-5)
    for rows in (1, 16, 512):
        int8.Int8Matmul(weight, bias)(x[:rows])
        for layer in (
            weight_only.Int8Weights(weight, None),
            weight_only.Int4Weights(weight, bias, 64),
        ):
            layer(x[:rows])
            layer.by_torch(x[:1])
    if capability >= 89:
        fp8.Fp8Matmul(weight, None)._quantize(x, 1024)
    q = x[:128].view(1, 8, 256, 64)
    rotary.rotate(q, q, q[0, :1], q[0, :1])
    fast_exp.attention(q, q, q, None, True, 0.125, 2)
    fast_exp.attention(q, q, q, x[None, None, :256, :256], False, 0.125, 3)
