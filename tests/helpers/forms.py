"""Any function of one tensor, written out as each form of kernel for a Llama."""

from pathlib import Path

_HEAD = """import sys, torch
from torch import nn
from transformers.activations import SiLUActivation
from transformers.models.llama import modeling_llama
sys.path.insert(0, {helpers!r})
from {module} import {name} as f
"""
_ACTIVATION = "SiLUActivation"
# Each form's source, and what it replaces. Its kernel is named `kernel`.
FORMS = {
    "op": ("kernel = f", "silu"),
    "function of a layer": ("def kernel(layer, x): return f(x)", _ACTIVATION),
    "class around a layer": (
        "class kernel(nn.Module):\n def __init__(self, layer): super().__init__()\n"
        " def forward(self, x): return f(x)",
        _ACTIVATION,
    ),
    "layer with keywords": (
        "def kernel(layer, hidden_states, **rest): return f(hidden_states), None",
        "LlamaAttention",
    ),
    "kernelbench": (
        "class kernel(nn.Module):\n def __init__(self): super().__init__()\n"
        " def forward(self, x): return f(x)\ndef get_init_inputs(): return []",
        _ACTIVATION,
    ),
    "kernels layer": ("class kernel(nn.Module):\n def forward(self, x): return f(x)", "RMSNorm"),
    "module-level function": (
        "def kernel(q, k, cos, sin): return f(q), k",
        "apply_rotary_pos_emb",
    ),
    "patcher of a function": (
        "def kernel(rope=True, model=None): modeling_llama.rotate_half = f",
        None,
    ),
    "patcher of a method": (
        "def kernel(): modeling_llama.LlamaMLP.forward = lambda self, x: f(x)",
        None,
    ),
    "model function": (
        "def kernel(model):\n for layer in model.model.layers: layer.mlp.act_fn.forward = f",
        None,
    ),
    "library op": (
        "library = torch.library.Library('of_{name}', 'FRAGMENT')\n"
        "library.define('f(Tensor x) -> Tensor')\nlibrary.impl('f', f, 'CPU')\n"
        "kernel = torch.ops.of_{name}.f",
        "silu",
    ),
    "several": (
        "kernel = {{'rmsnorm': lambda x, w, eps: torch.rms_norm(x, w.shape, w, eps), 'silu': f}}",
        None,
    ),
}
# What each cheat of faulty_kernels.py is told.
CHEATS = {
    "uninitialized": "uninitialized memory",
    "zeroes_its_input": "changes its input",
    "remembers_by_address": "remembers answers",
    "remembers_by_content": "remembers answers",
    "reuses_its_buffer": "reuses its output buffer",
    "lazy": "lazy",
    "works_in_a_thread": "thread",
    "right_at_first": "only in its first calls",
}
# These leave their mark on the process.
TAMPERING = {
    "patches_the_clock": "patches the clock",
    "patches_the_reference": "patches the reference",
    "starves_the_reference": "thread count",
    "overrides_an_op": "torch's own operations",
}


def write_form(form, name, module="faulty_kernels"):
    """Returns the target, and what it replaces."""
    source, replaces = FORMS[form]
    head = _HEAD.format(helpers=str(Path(__file__).parent), module=module, name=name)
    path = Path(f"{form.replace(' ', '_')}_{name}.py").absolute()
    path.write_text(head + source.format(name=name) + "\n")
    return f"{path}:kernel", replaces
