"""Other libraries' private names that evalkit relies on. Each is used in one file only."""

import ast
import pkgutil
from collections import defaultdict
from importlib import util
from pathlib import Path

import pytest
import torch
import transformers
from support import ROOT

MODULE = torch.nn.Identity()
RULES = transformers.WhisperTimeStampLogitsProcessor(
    transformers.GenerationConfig(no_timestamps_token_id=1), 1
)
PRIVATE = {
    "evalkit/data/harness_scores.py": ["lm_eval.api.task:Task._filters"],
    "evalkit/guards/calls.py": ["torch.utils._pytree:tree_flatten"],
    "evalkit/guards/probes.py": [
        "torch.utils._python_dispatch:TorchDispatchMode",
        "torch._C:DispatchKeySet",
    ],
    "evalkit/guards/snapshots.py": [
        "torch.library:_impls",
        "torch._C:_get_fp32_precision_getter",
        "torch._C:_len_torch_dispatch_stack",
        "torch._C:_len_torch_function_stack",
        "torch.nn.modules.module:_global_forward_hooks",
        "torch.nn.modules.module:_global_forward_pre_hooks",
    ],
    "evalkit/measure/interpreter.py": [
        "triton.runtime.autotuner:Autotuner._bench",
        "triton.runtime.interpreter:_implicit_cvt",
    ],
    "evalkit/measure/memory.py": [
        "torch._C:_autograd._enable_record_function",
        "torch._C:_storage_Use_Count",
        "torch:UntypedStorage._cdata",
    ],
    "evalkit/measure/monitor.py": ["torch._dynamo.utils:counters"],
    "evalkit/quantizing/ggml_types.py": ["llama_cpp._ggml:libggml"],
    "evalkit/runtimes/llama_engine.py": ["llama_cpp._ggml:libggml"],
    "evalkit/runtimes/swapping.py": ["torch.nn:Module._compiled_call_impl"],
    "evalkit/scoring/counters.py": ["sacrebleu.metrics:BLEU._extract_corpus_statistics"],
    "evalkit/swaps/attention.py": ["transformers:PreTrainedConfig._attn_implementation"],
    "evalkit/swaps/compiled.py": ["torch._dynamo:config.fail_on_recompile_limit_hit"],
    "evalkit/swaps/cuda_graphs.py": ["transformers:PreTrainedModel._can_compile_fullgraph"],
    "evalkit/swaps/decoding.py": ["transformers:GenerationMixin._prepare_cache_for_generation"],
    "evalkit/swaps/experts.py": [
        "transformers.models.mixtral.modeling_mixtral:MixtralExperts._apply_gate"
    ],
    "evalkit/shipping/compressed.py": ["transformers:PreTrainedConfig._attn_implementation"],
    "evalkit/swaps/half.py": [
        "transformers:PreTrainedModel._keep_in_fp32_modules",
        "transformers:PreTrainedModel._keep_in_fp32_modules_strict",
    ],
    "evalkit/swaps/kernelbench.py": ["torch.utils._python_dispatch:TorchDispatchMode"],
    "evalkit/swaps/saving.py": ["torch.nn:Module._apply"],
    "evalkit/swaps/linears.py": ["torch.nn:Module._save_to_state_dict"],
    "evalkit/swaps/loops.py": ["transformers:GenerationMixin._get_stopping_criteria"],
    "evalkit/swaps/swap.py": [
        f"{__name__}:MODULE._forward_hooks",
        f"{__name__}:MODULE._forward_pre_hooks",
    ],
    "evalkit/swaps/rewrite.py": [f"{__name__}:MODULE._modules"],
    "evalkit/swaps/suppression.py": [
        "transformers:GenerationMixin._get_logits_processor",
        f"{__name__}:RULES._detect_timestamp_from_logprob",
    ],
    "evalkit/swaps/tensors.py": [
        "torch:Tensor._indices",
        "torch:Tensor._values",
        "torch:ops.mkldnn._nbytes",
        "torch._C:DisableTorchFunctionSubclass",
    ],
    "evalkit/sweep/launching.py": [
        "hydra._internal.callbacks:Callbacks",
        "hydra.core.utils:JobReturn._return_value",
        "joblib.externals.loky.reusable_executor:_executor",
    ],
    "evalkit/tasks/asr.py": ["transformers:WhisperTokenizer._decode_asr"],
    "evalkit/workbench/starters.py": ["transformers:PreTrainedConfig._attn_implementation"],
    "kernels/evalkit_kernels/fp8.py": ["torch:_scaled_mm"],
    "kernels/evalkit_kernels/graphs.py": ["torch._C:_cuda_clearCublasWorkspaces"],
    "kernels/evalkit_kernels/int8.py": ["torch:_int_mm"],
    "kernels/evalkit_kernels/floats_cpu.py": [
        "torch:ops.mkldnn._linear_pointwise",
        "torch:ops.mkldnn._reorder_linear_weight",
    ],
    "kernels/evalkit_kernels/weight_only.py": [
        "torch:_convert_weight_to_int4pack",
        "torch:_convert_weight_to_int4pack_for_cpu",
        "torch:_weight_int4pack_mm",
        "torch:_weight_int4pack_mm_for_cpu",
        "torch:_weight_int8pack_mm",
    ],
}
# Documented in spite of their underscore, or only the way to a name above.
PUBLIC = {"_current_frames", "_getframe", "_exit", "_target_", "_C"}


@pytest.mark.parametrize("name", [name for names in PRIVATE.values() for name in names])
def test_it_is_still_there(name):
    if "_cuda_" in name and not torch.version.cuda:  # a CPU build only declares it
        assert (
            f"def {name.partition(':')[2]}(" in Path(*torch.__path__, "_C/__init__.pyi").read_text()
        )
    elif name.startswith("llama_cpp"):
        assert pytest.importorskip(name.partition(":")[0]).libggml.ggml_backend_dev_count() > 0
    elif name.startswith("lm_eval"):  # set when a task is built
        assert "self._filters = " in Path(util.find_spec(name.partition(":")[0]).origin).read_text()
    else:
        pkgutil.resolve_name(name)


def test_no_other_file_uses_a_private_name():
    users, ours = defaultdict(set), set()
    for path in [*(ROOT / "evalkit").rglob("*.py"), *(ROOT / "kernels").rglob("*.py")]:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.FunctionDef):
                ours.add(node.name)
            elif isinstance(node, ast.Attribute) and node.attr[0] == "_" and node.attr[1] != "_":
                is_own = isinstance(node.value, ast.Name) and node.value.id in ("self", "cls")
                (ours.add(node.attr) if is_own else users[node.attr].add(path.relative_to(ROOT)))
    unlisted = [
        f"{file}: {name}"
        for name in users.keys() - ours - PUBLIC
        for file in users[name]
        if not any(
            name in listed.replace(":", ".").split(".") for listed in PRIVATE.get(str(file), [])
        )
    ]
    assert unlisted == []
