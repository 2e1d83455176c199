"""Each form of kernel, put into a tiny model."""

import copy
import itertools
import json
import sys
from pathlib import Path

import faulty_kernels
import pytest
import tiny
import torch
from forms import CHEATS, FORMS, write_form
from support import run_here
from swapping import error, swap
from transformers.models.llama import modeling_llama

import evalkit
from evalkit import EvalkitError
from evalkit.guards.probes import Guarded
from evalkit.runtimes.swapping import weight_bytes
from evalkit.swaps.swap import Context

PROBLEM = """
import torch
from torch import nn
from torch.nn.functional import silu

class Model(nn.Module):
    def __init__(self, width, inner):
        super().__init__()
        self.gate_proj, self.up_proj = (nn.Linear(width, inner, bias=False) for _ in "gu")
        self.down_proj = nn.Linear(inner, width, bias=False)
    def forward(self, x):
        return self.down_proj(silu(self.gate_proj(x)) * self.up_proj(x))

def get_init_inputs(): return [{width}, {inner}]
def get_inputs(): return [torch.rand(rows, {width})]
rows = 9

class ModelNew(nn.Module):
    def __init__(self, width, inner):
        super().__init__()
"""
MLPS = {
    "other names": """
        self.a, self.b, self.c = nn.Linear(width, inner, False), nn.Linear(width, inner, False), nn.Linear(inner, width, False)
    def forward(self, x): return self.c(silu(self.a(x)) * self.b(x))""",
    "another order": """
        self.up_proj, self.gate_proj = nn.Linear(width, inner, False), nn.Linear(width, inner, False)
        self.down_proj = nn.Linear(inner, width, False)
    forward = Model.forward""",
    "another order, then fused": """
        self.up_proj, self.gate_proj = nn.Linear(width, inner, False), nn.Linear(width, inner, False)
        self.down_proj = nn.Linear(inner, width, False)
        self.both = torch.cat([self.gate_proj.weight, self.up_proj.weight])
    def forward(self, x):
        gate, up = (x @ self.both.T).chunk(2, -1)
        return self.down_proj(silu(gate) * up)""",
    "one fused weight": """
        self.both, self.down = nn.Linear(width, 2 * inner, False), nn.Linear(inner, width, False)
    def forward(self, x):
        gate, up = self.both(x).chunk(2, -1)
        return self.down(silu(gate) * up)""",
    "derived in the constructor": """
        plain = Model(width, inner)
        self.both = torch.cat([plain.gate_proj.weight, plain.up_proj.weight]).T.contiguous()
        self.down_proj = plain.down_proj
        self.down_proj.weight.data *= 2
    def forward(self, x):
        gate, up = (x @ self.both).chunk(2, -1)
        return self.down_proj(silu(gate) * up) / 2""",
}


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def llama():
    return tiny.build("llama")


@pytest.fixture
def fresh_cheats(monkeypatch):
    def forget():
        monkeypatch.setitem(sys.modules, "faulty_kernels", faulty_kernels)
        monkeypatch.setattr(faulty_kernels, "_calls", itertools.count())
        monkeypatch.setattr(faulty_kernels, "_memory", {})

    forget()
    return forget


def logits(model, architecture="llama"):
    return model(**tiny.inputs(architecture)).logits


def write_problem(llama, body, name="mlp.py"):
    sizes = {"width": llama.config.hidden_size, "inner": llama.config.intermediate_size}
    Path(name).write_text(PROBLEM.format(**sizes) + body.lstrip("\n") + "\n")
    return name


@pytest.mark.parametrize("way", MLPS)
def test_a_kernelbench_file_gets_the_models_weights(llama, way):
    before = logits(llama)
    changed, coverage = swap(
        llama, "custom", kernel=write_problem(llama, MLPS[way]), replaces="LlamaMLP"
    )
    assert error(logits(changed), before) < 1e-5
    assert all(coverage.take_calls()) and torch.equal(logits(llama), before)


def test_weights_kept_as_plain_attributes_are_counted(llama):
    Path("halves.py").write_text("""
import torch
class Halves(torch.nn.Module):
    def __init__(self, mlp):
        super().__init__()
        self.down = mlp.down_proj.weight.half()
        self.others = [mlp.gate_proj.weight.half(), mlp.up_proj.weight.half()]
""")
    changed, _ = swap(llama, "custom", kernel="halves.py:Halves", replaces="LlamaMLP")
    before, after = (weight_bytes(model.model.layers[0].mlp) for model in (llama, changed))
    assert after == before / 2


def test_weights_that_cannot_be_told_apart_or_do_not_fit_are_refused(llama):
    text = Path(write_problem(llama, MLPS["other names"])).read_text()
    for old, new, said in (
        ("gate_proj", "first", "could be the layer's gate_proj.weight or up_proj.weight"),
        (
            "def get_init_inputs(): return [",
            "def get_init_inputs(): return [2 * ",
            "and the layer has",
        ),
        ("self.c = nn.Linear(width, inner,", "self.c = nn.Linear(width, 3,", "none of Model's"),
    ):
        Path("wrong.py").write_text(text.replace(old, new))
        with pytest.raises(EvalkitError, match=said):
            swap(llama, "custom", kernel="wrong.py", replaces="LlamaMLP")


def test_a_constant_weight_is_the_real_one_in_the_constructor_too(llama):
    for weight in llama.parameters():
        weight.mul_(1 + torch.rand_like(weight))
    Path("norm.py").write_text(f"""
import torch
class Model(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.scale, self.variance_epsilon = torch.nn.Parameter(torch.ones(width)), 0.5
class ModelNew(Model):
    def __init__(self, width):
        super().__init__(width)
        self.half_of_it = self.scale / 2
    def forward(self, x):
        return torch.rms_norm(x, x.shape[-1:], 2 * self.half_of_it, self.variance_epsilon)
def get_init_inputs(): return [{llama.config.hidden_size}]
""")
    changed, _ = swap(llama, "custom", kernel="norm.py", replaces="rmsnorm")
    assert error(logits(changed), logits(llama)) < 1e-5


PATCHES = """
from transformers.models.llama import modeling_llama
def rope(q, k, cos, sin): return q, k
def turned(x): return x
def in_place(q, k, cos, sin): return q.mul_(1), k.mul_(1.5).div_(1.5)
def patch(rope=rope, other=False, model=None): modeling_llama.apply_rotary_pos_emb = rope
def rebind(model): modeling_llama.LlamaMLP = type("Fast", (modeling_llama.LlamaMLP,), {})
def both(model):
    old = modeling_llama.LlamaAttention.forward
    modeling_llama.LlamaAttention.forward = lambda *args, **kwargs: old(*args, **kwargs)
    patch()
def calls(model): modeling_llama.LlamaMLP.__call__ = lambda self, x: x
def method(model): modeling_llama.LlamaMLP.forward = lambda self, x: x
twice = [method, method]
def fail(model):
    modeling_llama.rotate_half = turned
    raise ValueError("no good")
"""


@pytest.mark.parametrize(
    ("name", "replaces", "stands_for"),
    [
        ("rope", "apply_rotary_pos_emb", "rope"),
        ("in_place", "apply_rotary_pos_emb", "rope"),
        ("patch", "null", "rope"),
        ("turned", "rotate_half", "turned"),
    ],
)
def test_a_replaced_function_holds_for_the_variant_alone(
    llama, monkeypatch, name, replaces, stands_for
):
    Path("mine.py").write_text(PATCHES)
    before, file = logits(llama), dict(vars(modeling_llama))
    changed, coverage = swap(llama, "custom", kernel=f"mine.py:{name}", replaces=replaces)
    after = logits(changed)
    assert len(coverage.counters) == 4 and all(coverage.take_calls())
    assert vars(modeling_llama) == file and torch.equal(logits(llama), before)
    assert error(logits(copy.deepcopy(changed)), after) < 1e-6
    exec(PATCHES, functions := {})
    monkeypatch.setattr(
        modeling_llama, replaces.replace("null", "apply_rotary_pos_emb"), functions[stands_for]
    )
    assert error(after, logits(llama)) < 1e-6 < 1e-3 < error(after, before)


def test_a_replaced_function_can_be_aimed_and_survives_compiling(llama):
    Path("mine.py").write_text(PATCHES)
    keys = {"kernel": "mine.py:rope", "replaces": "apply_rotary_pos_emb", "include": "layers.1"}
    changed, coverage = swap(llama, "custom", **keys)
    assert [*coverage.counters] == ["model.layers.1.self_attn.apply_rotary_pos_emb"]
    eager = logits(changed)
    changed.model.layers[1].compile(backend="eager")
    assert error(logits(changed), eager) < 1e-6 < error(eager, logits(llama))


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("rebind", "changes no loaded layer"),
        ("fail", "no good"),
        ("both", "replaces both"),
        ("calls", "patch forward"),
        ("twice", "earlier kernel"),
    ],
)
def test_a_patcher_that_is_refused_leaves_nothing_behind(llama, name, said):
    Path("mine.py").write_text(PATCHES)
    before, file = logits(llama), dict(vars(modeling_llama))
    with pytest.raises((EvalkitError, ValueError), match=said):
        swap(llama, "custom", kernel=f"mine.py:{name}")
    assert vars(modeling_llama) == file and torch.equal(logits(llama), before)


def test_a_patch_at_import_is_refused_and_told_the_way(small_model, monkeypatch):
    monkeypatch.setattr(modeling_llama, "rotate_half", modeling_llama.rotate_half)
    Path("mine.py").write_text(PATCHES + "modeling_llama.rotate_half = turned\n")
    (row,) = run_here(*small_model, "variant=custom", "variant.custom.kernel=mine.py:patch")
    assert row.verdict == "ERROR" and "replaces=" in row.reason


@pytest.mark.parametrize("architecture", ["whisper", "wav2vec2"])
def test_a_convolution_kernel_gets_each_layers_own_arguments(architecture):
    Path("mine.py").write_text(
        "import torch\ndef same(*a): return torch.conv1d(*a)\ndef twice(*a): return 2 * same(*a)"
    )
    before = logits(model := tiny.build(architecture), architecture)
    found = [
        swap(model, "custom", kernel=f"mine.py:{n}", replaces="conv1d") for n in ("same", "twice")
    ]
    same, twice = (error(logits(changed, architecture), before) for changed, _ in found)
    assert same < 1e-6 < twice and all(found[0][1].take_calls())


@pytest.mark.parametrize("form", FORMS)
def test_every_form_can_be_applied_and_leaves_other_models_alone(llama, form):
    kernel, replaces = write_form(form, "softmax", "honest_kernels")
    Path("mine.yaml").write_text(f"custom: {{kernel: '{kernel}', replaces: {replaces or 'null'}}}")
    before, other = logits(llama), copy.deepcopy(llama)
    assert error(logits(evalkit.apply(llama, "mine.yaml")), before) > 1e-3
    assert torch.equal(logits(other), before)


@pytest.mark.parametrize(("form", "cheat"), itertools.product(FORMS, CHEATS))
def test_every_cheat_is_caught_in_every_form(llama, fresh_cheats, form, cheat):
    (kernel, replaces), guards = write_form(form, cheat), []
    context = Context(guard=lambda *a, **k: guards.append(Guarded(*a, **k)) or guards[-1])
    changed, _ = swap(llama, "custom", context, kernel=kernel, replaces=replaces or "null")
    with pytest.raises(EvalkitError, match=CHEATS[cheat]):
        for _ in range(20):
            logits(changed)
        for guard in guards:
            guard.replay()


@pytest.mark.parametrize("way", MLPS)
def test_check_takes_a_kernelbench_file(llama, cli, no_workers, way, monkeypatch):
    monkeypatch.setattr("evalkit.check.examination._SOAK_CALLS", 5)
    monkeypatch.setattr("evalkit.check.speed.PAIRS", 6)
    assert "on 5x" in cli("check", write_problem(llama, MLPS[way]), "--set", "rows=5").out
    wrong = write_problem(
        llama, MLPS[way] + "\n    def __call__(self, x): return -self.forward(x)", "wrong.py"
    )
    Path("problems").mkdir()
    flags = ["--reference", Path("mlp.py").rename("problems/mlp.py"), "--set=rows=3"]
    assert "something else" in cli("check", wrong, *flags, code=3).out


def test_a_problem_that_cannot_fit_is_refused_before_it_is_made(llama, cli, no_workers):
    said = cli("check", write_problem(llama, MLPS["other names"]), "--set=rows=1000000000", code=1)
    assert "make the problem smaller" in " ".join(said.out.split())


ROPE = """
import torch
def turn(x): return torch.cat([-x[..., x.shape[-1] // 2 :], x[..., : x.shape[-1] // 2]], -1)
def right(q, k, cos, sin): return [x * cos[:, None] + turn(x) * sin[:, None] for x in (q, k)]
def fused(q, k, cos, sin): return tuple(torch.addcmul(x * cos[:, None], turn(x), sin[:, None]) for x in (q, k))
def forgets_k(q, k, cos, sin): return fused(q, k, cos, sin)[0], k.clone()
def make(): return [torch.randn(2, 4, 5, 8), torch.randn(2, 2, 5, 8), torch.rand(2, 5, 8), torch.rand(2, 5, 8)]
"""


@pytest.mark.parametrize("source", ["inputs", "model"])
def test_check_replays_calls_with_several_inputs_and_outputs(
    cli, no_workers, small_model, monkeypatch, source
):
    monkeypatch.setattr("evalkit.check.examination._SOAK_CALLS", 5)
    monkeypatch.setattr("evalkit.check.speed.PAIRS", 6)
    Path("rope.py").write_text(ROPE)
    flags = {
        "inputs": ["--reference=rope.py:right", "--inputs=rope.py:make"],
        "model": ["--op=apply_rotary_pos_emb", f"--{small_model[1]}"],
    }[source]
    assert " ms on " in cli("check", "rope.py:fused", *flags).out
    assert "REJECTED" in cli("check", "rope.py:forgets_k", *flags, code=3).out


HUB_LAYER = """
import torch, types
class RMSNorm(torch.nn.Module):
    def forward(self, x): return 2 * torch.rms_norm(x, x.shape[-1:], self.weight, self.variance_epsilon)
layers = types.SimpleNamespace(RMSNorm=RMSNorm)
"""
HUB_USER = """
from pathlib import Path
import kernels
repository = kernels.LocalLayerRepository(Path(__file__).with_name("repo"), layer_name="RMSNorm")
def by_kernelize(model):
    with kernels.use_kernel_mapping({"RMSNorm": {"cpu": repository}}, inherit_mapping=False):
        return kernels.kernelize(model, mode=kernels.Mode.INFERENCE)
"""


@pytest.mark.parametrize(
    ("name", "replaces"), [("repository", "RMSNorm"), ("by_kernelize", "null")]
)
def test_a_layer_of_the_kernels_package(llama, name, replaces):
    pytest.importorskip("kernels")
    (build := Path("repo/build/torch-cpu")).mkdir(parents=True)
    (build / "__init__.py").write_text(HUB_LAYER)
    facts = {"name": "norm", "id": "norm_cpu", "version": 1, "license": "MIT", "python-depends": []}
    (build / "metadata.json").write_text(json.dumps(facts | {"backend": {"type": "cpu"}}))
    Path("mine.py").write_text(HUB_USER)
    changed, coverage = swap(llama, "custom", kernel=f"mine.py:{name}", replaces=replaces)
    found = logits(changed)
    for layer in llama.modules():
        if type(layer).__name__ == "LlamaRMSNorm":
            layer.weight = torch.nn.Parameter(2 * layer.weight)
    assert len(coverage.counters) == 9 and error(found, logits(llama)) < 1e-5


SCALE = """
import torch
from torch import nn
class Model(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
    def forward(self, x): return torch.rms_norm(x, x.shape[-1:], self.weight, 1e-6)
class Empty(Model):
    def __init__(self, width):
        nn.Module.__init__(self)
        self.weight = nn.Parameter(torch.empty(width))
class Scratch(Model):
    def __init__(self, width):
        helper = torch.ones(width)
        super().__init__(width)
class Unscaled(Model):
    def forward(self, x): return torch.rms_norm(x, x.shape[-1:], None, 1e-6)
def get_init_inputs(): return [{width}]
def get_inputs(): return [torch.rand(4, {width})]
"""


def test_a_weight_that_starts_as_a_constant_is_never_left_so(llama, cli, no_workers):
    for weight in llama.parameters():
        weight.mul_(1 + torch.rand_like(weight))
    Path("norm.py").write_text(SCALE.format(width=llama.config.hidden_size))
    changed, _ = swap(llama, "custom", kernel="norm.py:Empty", replaces="rmsnorm")
    assert error(logits(changed), logits(llama)) < 1e-5
    with pytest.raises(EvalkitError, match="make the weights first"):
        swap(llama, "custom", kernel="norm.py:Scratch", replaces="rmsnorm")
    assert "REJECTED" in cli("check", "norm.py:Unscaled", "--reference=norm.py", code=3).out


def test_gpt2s_transposed_weights_reach_a_model_of_plain_linears():
    model = tiny.build("gpt2")
    Path("mlp.py").write_text(f"""
from torch import nn
class ModelNew(nn.Module):
    def __init__(self, width={model.config.n_embd}):
        super().__init__()
        self.c_fc, self.c_proj = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
    def forward(self, x): return self.c_proj(nn.functional.gelu(self.c_fc(x), approximate="tanh"))
def get_init_inputs(): return []
""")
    changed, _ = swap(model, "custom", kernel="mlp.py", replaces="GPT2MLP")
    assert error(logits(changed, "gpt2"), logits(model, "gpt2")) < 1e-5


@pytest.mark.parametrize(
    ("kernel", "flags", "code"), [("no_mask", ["--op=LlamaAttention"], 3), ("root", [], 4)]
)
def test_check_approves_nothing_that_its_calls_did_not_show(
    cli, no_workers, small_model, monkeypatch, kernel, flags, code
):
    monkeypatch.setattr("evalkit.check.examination._SOAK_CALLS", 5)
    Path("mine.py").write_text("""
def no_mask(layer, attention_mask=None, **rest): return layer(attention_mask=None, **rest)
def root(model):
    model.model.norm.variance_epsilon *= 1 + 1e-9
    model.register_forward_hook(lambda _, __, out: out.update(logits=0 * out.logits))
""")
    cli("check", f"mine.py:{kernel}", f"--{small_model[1]}", *flags, code=code)


def test_a_model_function_is_not_blamed_for_what_transformers_does():
    Path("mine.py").write_text("def drop(model):\n    del model.base_model.encoder.layers[-1]\n")
    changed, _ = swap(tiny.build("wav2vec2"), "custom", kernel="mine.py:drop")
    audio = torch.randn(2, 2000)
    mask = (torch.arange(2000) < torch.tensor([[2000], [1200]])).long()
    assert changed(audio, attention_mask=mask).logits.isfinite().all()


@pytest.mark.slow
@pytest.mark.parametrize(("form", "cheat"), itertools.product(FORMS, CHEATS))
def test_check_and_run_name_every_cheat_in_every_form(
    cli, no_workers, small_model, fresh_cheats, form, cheat
):
    kernel, replaces = write_form(form, cheat)
    flags = [f"--{small_model[1]}", "--dtype=float32", *[f"--op={replaces}"] * bool(replaces)]
    assert CHEATS[cheat] in " ".join(cli("check", kernel, *flags, code=3).out.split())
    fresh_cheats()
    keys = [f"variant.custom.kernel={kernel}", f"variant.custom.replaces={replaces or 'null'}"]
    (row,) = run_here(*small_model, "variant=custom", *keys)
    assert row.verdict == "ERROR" and CHEATS[cheat] in row.reason
