"""A built-in part may give other outputs only under a new version.

stored/outputs.json holds what each version gave. A version that it lacks is added by the first run,
which fails once so that the file is committed. An entry is never rewritten.
"""

import contextlib
import json
import shutil
import zlib
from dataclasses import replace
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from unittest import mock

import filelock
import numpy as np
import pytest
import tiny
import torch
import trained
import transformers
from baseline_only import open_source
from card import replay_graphs_by_tape
from lm_eval_files import write_tasks
from reciting import said
from server_stand_in import StandIn
from support import (
    DEMO,
    GPT2,
    HONEST,
    ROOT,
    SENTENCES,
    WHISPER,
    plan,
    predict,
    reviews,
    write_files,
    write_rows,
)
from swapping import TORCH, WIDE, prefer_our_kernels, swap
from text_jobs import JOBS
from traced_kernel import trace

from evalkit.gate.metrics import find_metric
from evalkit.guards.calls import tensors_in
from evalkit.runtimes.ctranslate2 import CTranslate2
from evalkit.runtimes.gguf import Gguf
from evalkit.runtimes.onnx import OnnxRuntime
from evalkit.runtimes.runtime import Generation, Host, LogLikelihood, TokenScores
from evalkit.runtimes.sampling import Sampling
from evalkit.runtimes.server import Server
from evalkit.scoring.counters import find_counter
from evalkit.scoring.normalizers import find_normalizer, normalize_squad
from evalkit.swaps.swap import Context
from evalkit.tasks.divergence import compare_logits
from evalkit.usercode.dependencies import ABSENT
from evalkit.usercode.scopes import IMPORTS
from evalkit.versions import CHANGES, USERS_CODE, built_in_parts, current_versions, describe_changes

STORED = ROOT / "tests" / "stored" / "outputs.json"
PAIRS = [
    ("The colour of Mr. Smith's 2 cars <unk>, isn't it?", "the color of mister smith's two cars"),
    ("It costs $1,250.50 [noise] a day", "it costs 1250.50 a day, or -2.5"),
    ("IŞIK İstanbul'da", "ışık istanbul'da"),
    (SENTENCES[0], SENTENCES[0]),
]
UNSPACED = [("今天天气，很好。", "今天天气很坏"), ("วันนี้อากาศดีมาก", "วันนี้อากาศดี")]
TASKS = {
    "transcribe": ([], ["task=asr", f"model={WHISPER}", f"data={DEMO}", "limit=2"]),
    "Classify": (reviews()[4:8], ["task=sst2"]),
    "Answer": (JOBS["squad"][0][:3], ["task=squad"]),
    "Generate": (JOBS["generate"][0], ["task=generate", *JOBS["generate"][1]]),
    "Perplexity": (JOBS["perplexity"][0][:9], ["task=perplexity", *JOBS["perplexity"][1]]),
    "Choice": (JOBS["choice"][0], ["task=choice", f"model={GPT2}"]),
    "Chat": (
        [{"input": s[:20], "target": s[20:]} for s in SENTENCES[:3]],
        ["task=chat", "model=chat"],
    ),
    "harness_task": (
        [],
        [
            "task=lm_eval:choose",
            "include_path=tasks",
            "model=chat",
            "shots=1",
            "chat=true",
            "limit=6",
        ],
    ),
    "LastWord": (JOBS["last_word"][0][:6], ["task=last_word", f"model={GPT2}"]),
}
# The variant, the architecture and the options, where they are not the swap's name, llama and none.
SWAPS = {
    "merge_tokens": ("merge_tokens", "whisper", {}),
    "bfloat16": ("bf16", "llama", {}),
    "float16": ("fp16", "llama", {}),
    "custom": ("custom", "llama", {"kernel": f"{HONEST}:attention", "replaces": "attention"}),
    "quantize": ("torchao", "llama", {"config": "Int8WeightOnlyConfig"}),
    "fused_norm": ("fused_norm", "gemma2", {}),
    **{name: (name, "bert", {}) for name in ("gelu_sigmoid", "gelu_tanh")},
    "merge_silence": ("merge_silence", "whisper", {}),
    "shortlist": ("shortlist", "llama", {"margin": 0.5}),
    "crop_audio": ("crop_audio", "whisper", {"margin": 0.2}),
}
# What these lose is rounding, which differs between CPUs, so only its size is kept.
ROUNDING = {"bfloat16": 2**-7, "float16": 2**-10, "gptq": 2**-4}
TRAINED = {
    "Image": "image",
    "Tagging": "tagging",
    "Similarity": "similarity",
    "Retrieval": "retrieval",
}
# References and predictions, for the metrics that do not compare texts.
RANKED = [({"a": 2, "c": 1, "z": 1}, ["b", "a", "c"]), ({"b": 1}, ["b", "a", "c"])]
VALUES = {
    "top5": [("e", [*"abcdef"]), ("f", [*"abcdef"])],
    "entity_f1": [(["a", "b"], ["a"]), ([], ["c", "d"])],
    "valid_json": [(None, '{"a": 1}'), (None, '{"a": NaN}'), (None, "3")],
    "tool_calls": [
        ("f(a=1)", '{"name": "f", "arguments": {"a": 1.0}}'),
        ("f(a=1)", "f(a=2)"),
        ("No.", "Yes."),
    ],
    "spearman": [(1, 0.1), (1, 0.5), (2, 0.3), (5, 0.9)],
    **dict.fromkeys(["ndcg@10", "recall@10", "overlap@10"], RANKED),
}


def task_outputs(name):
    if name in TRAINED:  # training differs between CPUs, so only what it is asked is kept
        source = open_source(*trained.TASKS[TRAINED[name]](Path()), "limit=3")
        tensors = tensors_in(source.task.prepare(source.samples))
        sums = [[*tensor.shape, round(tensor.double().sum().item(), 1)] for tensor in tensors]
        return [[sample.reference for sample in source.samples], sums, source.task.describe()]
    rows, keys = TASKS[name]
    if "model=chat" in keys:
        write_tasks(Path("tasks"))
        shutil.copytree(
            plan("task=lm_eval:choose", "include_path=tasks", f"model={GPT2}")[0].model.folder,
            "chat",
        )
        turns = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
        Path("chat/chat_template.jinja").write_text(turns)
    found, _ = predict(*keys, *[f"data={write_rows('data.jsonl', rows)}"] * bool(rows))
    return [[key, found[key]["value"], found[key]["counts"]] for key in sorted(found)]


def metric_outputs(name):
    if name == "perplexity":
        return [find_metric(name).score(np.array([[30.0, 9], [2, 1]]))]
    if find_metric(name.removeprefix("squad_")).drift:
        logits = torch.arange(24.0).view(4, 6)
        sums = compare_logits(logits.sin(), logits.cos())
        return [
            find_metric(name).score(np.array([[3.0, 9], [2, 1]])),
            [float(sums[k]) for k in sorted(sums)],
        ]
    normalize = normalize_squad if name == "squad_f1" else str
    name, outputs = name.removeprefix("squad_"), []
    for pairs in [VALUES[name]] if name in VALUES else (PAIRS, UNSPACED, UNSPACED[1:]):
        references, predictions = zip(*pairs, strict=True)
        classes = sorted({*map(str, references), *map(str, predictions)})
        count = find_counter(find_metric(name), references, normalize, classes)
        counts = np.array([*map(count, references, predictions)], dtype=float)
        outputs.append([counts.tolist(), find_metric(name).score(counts)])
    return outputs


def normalizer_outputs(name):
    return [find_normalizer(name)(text) for pair in PAIRS + UNSPACED for text in pair]


def with_fixed_weights(model):
    for key, weight in model.named_parameters():  # whatever order transformers fills them in
        values = np.random.RandomState(zlib.crc32(key.encode())).standard_normal(weight.shape)
        weight.copy_(torch.tensor(0.15 * values + ("norm.weight" in key.lower())))
    return model


def top_logits(logits):
    """They lie far from 0, so that a CPU's rounding is a tiny share of each."""
    return logits.amax(dim=-1).flatten().tolist()


def left_padded_prompts(vocabulary):
    tokens = torch.tensor(np.random.RandomState(0).randint(3, vocabulary, (3, 5)))
    mask = torch.ones_like(tokens)
    mask[0, :2] = 0
    return {"input_ids": tokens, "attention_mask": mask}


def one_pass(name):
    model = with_fixed_weights(tiny.build("llama", **WIDE, num_hidden_layers=1))
    model.model.layers[0].mlp.bfloat16().float()  # such weights have a kernel of their own
    changed, coverage = swap(model, name, Context())
    logits = changed(tiny.inputs("llama")["input_ids"]).logits
    return [top_logits(logits), coverage.take_calls()]


def compiled_pass(_name):
    """Inductor is torch's and takes a minute, so the traced graphs run as they are."""
    graphs = []

    def run_as_traced(graph, _inputs):
        graphs.append(graph)
        return graph.forward

    try:
        with torch.compiler.set_stance(force_backend=run_as_traced):
            return [*one_pass("compile"), bool(graphs)]
    finally:
        torch.compiler.reset()


def decoding(name):
    """The second row ends early, some tokens are suppressed, and a cache has to grow."""
    model = with_fixed_weights(tiny.build("llama", **WIDE, num_hidden_layers=2))
    model.generation_config.update(suppress_tokens=[*range(20, 40)], eos_token_id=43)
    changed, coverage = swap(model, name, Context())
    first_row = []

    def watch(_tokens, scores):
        first_row.extend(top_logits(scores[0]))
        return scores

    tokens = changed.generate(
        **left_padded_prompts(99), max_new_tokens=12, logits_processor=[watch]
    )
    return [tokens.tolist(), first_row, coverage.take_calls()]


def whisper_steps(name):
    sizes = {"d_model": 64, "encoder_attention_heads": 2, "decoder_attention_heads": 2}
    changed, coverage = swap(with_fixed_weights(tiny.build("whisper", **sizes)), name)
    output = transformers.GenerationMixin.generate(
        changed,
        tiny.inputs("whisper")["input_features"],
        max_new_tokens=5,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return [top_logits(torch.stack(output.logits)), coverage.take_calls()]


def looping(_name):
    """Repetitions around the shortest that counts as a loop at the limit, and a long one."""
    scripts = [[*range(10, 70 - repeated), *[5] * repeated] for repeated in (16, 17)]
    scripts.append([3, 4, *[5, 6, 7] * 20])
    at_limit = [said("llama", script, max_new_tokens=60) for script in scripts]
    return [*at_limit, said("llama", [5, 6] * 200, max_new_tokens=400)]


def image_pass(name):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])
    model = with_fixed_weights(transformers.ResNetModel(config).eval())
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.weight += 1
            layer.running_mean -= 0.2
            layer.running_var += 0.5
    changed, coverage = swap(model, name)
    pixels = torch.arange(2.0 * 3 * 32 * 32).sin().view(2, 3, 32, 32)
    return [top_logits(changed(pixels).last_hidden_state.movedim(1, -1)), coverage.take_calls()]


def tf32_switch(name):
    """The rounding is the card's own. The swap decides when it is on."""
    with mock.patch("evalkit.swaps.tf32.require_gpu"):
        changed, _ = swap(tiny.build("llama"), name)
    matmul, during = torch.backends.cuda.matmul, []
    for layer in (changed.model.layers[0], changed.lm_head):
        layer.register_forward_hook(lambda *_: during.append(matmul.allow_tf32))
    changed(**tiny.inputs("llama"))
    return [during, matmul.allow_tf32]


# These leave the logits of a plain pass as they are, so each is run where it does its work.
EXERCISES = {
    **dict.fromkeys(["fused_projections", "packed_linears", "quick_ops"], one_pass),
    **dict.fromkeys(["lossless", "drop_finished", "preallocated_cache"], decoding),
    **dict.fromkeys(["quick_suppress", "cuda_graphs"], decoding),
    "compile_stacks": compiled_pass,
    **dict.fromkeys(["fused_steps", "cross_cache"], whisper_steps),
    "stop_loops": looping,
    "folded_convolutions": image_pass,
    "tf32": tf32_switch,
}


@torch.no_grad()
def swap_outputs(name):
    if name not in EXERCISES:
        return moved_logits(name)
    with pytest.MonkeyPatch.context() as monkeypatch:
        prefer_our_kernels(monkeypatch)
        if name == "cuda_graphs":
            replay_graphs_by_tape(monkeypatch)
            monkeypatch.setattr("evalkit.swaps.cuda_graphs._GROWTH", 8)
        return EXERCISES[name](name)


def moved_logits(name):
    variant, architecture, options = SWAPS.get(name, (name, "llama", {}))
    model, inputs = with_fixed_weights(tiny.build(architecture)), tiny.inputs(architecture)
    context = replace(TORCH, calibrate=lambda model: model(**inputs), kept=Path("kept"))
    with mock.patch("evalkit.swaps.quantized.require_gpu"):  # torch has fp8 on a CPU too
        changed, coverage = swap(model, variant, context, **options)
    with torch.compiler.set_stance("force_eager"):
        before, after = (side(**inputs).logits.float() for side in (model, changed))
    moved = (after - before) / before.square().mean().sqrt()
    if name in ROUNDING:
        moved = torch.tensor([0.1 < moved.square().mean().sqrt() / ROUNDING[name] < 10]).float()
    sample = [round(float(value), 6) for value in moved.flatten()[::50]]
    return {"matches": len(coverage.counters), "moved": sample}


# A thread of CTranslate2's may still hold the runtime, and aborts if it is the last to let go.
ENGINES = []


@torch.no_grad()
def gguf_outputs():
    pytest.importorskip("llama_cpp")
    from gguf_files import write_gguf

    model = with_fixed_weights(tiny.build("llama", vocab_size=400, num_hidden_layers=1))
    for part in (model, tiny._learn_tokenizer(SENTENCES[:40])):
        part.save_pretrained("model")
    host = Host(
        torch.device("cpu"), 1, None, "", "model", lambda auto: auto.from_pretrained("model")
    )
    runtime, prompts = (
        Gguf(host, str(write_gguf("model", "model.gguf")), "f32", "f32", False),
        left_padded_prompts(99),
    )
    greedy = Generation(prompts, 1, 6, [0], 0)
    sampled = replace(greedy, sampling=Sampling(0.7, top_p=0.9), seeds=[1, 2, 3])
    logits = runtime.log_likelihood(
        LogLikelihood(prompts["input_ids"], torch.tensor([0, 3, 6, 12]))
    )
    return [
        top_logits(logits),
        *(runtime.generate(asked)[0].tolist() for asked in (greedy, sampled)),
    ]


def runtime_outputs(name):
    if name == "Gguf":
        return gguf_outputs()
    sizes = trained.IDS | {"num_hidden_layers": 1}
    model = with_fixed_weights(tiny.build("llama", **sizes))
    for part in (model, trained.word_tokenizer()):
        part.save_pretrained("model")
    host = Host(
        torch.device("cpu"),
        1,
        lambda: model,
        "converted",
        "model",
        lambda auto: auto.from_pretrained("model"),
    )
    prompts = left_padded_prompts(len(trained.WORDS))
    tokens, places = prompts["input_ids"], torch.tensor([0, 3, 6, 12])
    generation = Generation(prompts, 1, 6, [trained.END], trained.PAD)
    if name == "OnnxRuntime":
        pytest.importorskip("onnxruntime")
        return top_logits(
            OnnxRuntime(host, None, None).log_likelihood(LogLikelihood(tokens, places))
        )
    if name == "CTranslate2":
        pytest.importorskip("ctranslate2")
        ENGINES.append(engine := CTranslate2(host, None, "default"))
        written, limits = engine.generate(generation)
        return [written.tolist(), limits]
    assert name == "Server", f"give {name} a request here"
    with StandIn("model") as stand_in, contextlib.ExitStack() as stack:
        stack.callback(stand_in.shutdown)
        server = Server(host, stand_in.url, None, None, 60)
        written, limits = server.generate(generation)
        scores = server.score_tokens(TokenScores(tokens, places, tokens.flatten()[places + 1]))
    return [written.tolist(), limits, *(column.tolist() for column in scores)]


def tracking_outputs(_name):
    write_files({"k/a.txt": "1", "k/b.py": "", "k/c": "1", "k/unread": "1"})
    found = trace('import b\nDEPENDS_ON = ["c"]', 'open(HERE + "/a.txt").close(); os.getenv("B_N")')
    IMPORTS.forget()
    files = {Path(p).name: digest for p, digest in found.files.items() if "k.py" not in p}
    # The other forms that `b` could take are named by the platform, so they cannot be stored.
    for name in ("__init__.py", f"b{EXTENSION_SUFFIXES[0]}", "b.so"):
        assert files.pop(name) == ABSENT
    return [files, found.variables]


def agree(now, then):
    if isinstance(then, dict) and "moved" in then:
        new, old = np.array(now["moved"]), np.array(then["moved"])
        is_near = np.linalg.norm(new - old) <= 0.15 * np.linalg.norm(old) + 3e-5
        return now["matches"] == then["matches"] and is_near
    if isinstance(then, list):
        return len(now) == len(then) and all(map(agree, now, then))
    return now == (pytest.approx(then, rel=1e-4) if isinstance(then, float) else then)


@pytest.mark.parametrize("part", built_in_parts())
def test_outputs_change_only_with_the_version(part, monkeypatch, tmp_path_factory):
    monkeypatch.setattr("evalkit_kernels.int8_cpu.weight_bits", lambda: 7)  # as on every CPU
    kind, _, name = ("tracking", "", "") if part == USERS_CODE else part.partition(" ")
    now = json.loads(json.dumps(globals()[f"{kind}_outputs"](name)))
    key = f"{part}, version {current_versions([part])[part]}"
    with filelock.FileLock(tmp_path_factory.getbasetemp().parent / "outputs.lock"):
        stored = json.loads(STORED.read_bytes())
        if key not in stored:
            lines = [
                json.dumps({k: v}, ensure_ascii=False)[1:-1]
                for k, v in (stored | {key: now}).items()
            ]
            STORED.write_text("{\n" + ",\n".join(sorted(lines)) + "\n}\n", "utf-8")
            pytest.fail(f"{key} is now in {STORED.name}: commit it")
    assert agree(now, stored[key]), f"add a line for {part} to evalkit/versions.py"


def test_every_part_that_a_record_may_name_is_still_known():
    released = {key.partition(", version")[0] for key in json.loads(STORED.read_bytes())}
    assert released | set(CHANGES) <= set(built_in_parts())
    assert "upgrade evalkit" in describe_changes({"swap int2": 1})[0]


def test_only_a_part_that_was_used_voids_a_record(monkeypatch):
    pinned = current_versions(["swap int8", "metric wer"])
    monkeypatch.setitem(CHANGES, "swap int4", ["it rounds to even"])
    assert describe_changes(pinned) == []
    monkeypatch.setitem(CHANGES, "swap int8", ["it rounds to even"])
    assert describe_changes(pinned) == ["the swap int8 has changed: it rounds to even"]
