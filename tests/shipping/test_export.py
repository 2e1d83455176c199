import json
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from support import CLIPS, DEMO, SENTENCES, WHISPER, results

import evalkit
from evalkit.commands.export import _choose_loading
from evalkit.data.audio import read_audio
from evalkit.job import Provenance, Variant
from evalkit.shipping import exporting
from evalkit.shipping.applying import fit_recipe
from evalkit.shipping.recipes import Recipe
from evalkit.store.identity import machine

TOKENS = torch.arange(3, 23)[None]
KERNEL = """
from pathlib import Path
import torch
from helper import HALF
SCALE = float(Path(__file__).with_name("scale.txt").read_text())
def silu(x):
    return x * torch.sigmoid(x * SCALE * 2 * HALF)
"""


@pytest.fixture
def folder(small_model):
    return small_model[1].partition("=")[2]


@pytest.fixture
def no_trial(monkeypatch):
    """It starts a process, and the test loads the folder itself."""
    monkeypatch.setattr(exporting, "_load_in_new_process", lambda *_: None)


def loader(path="shipped"):
    return runpy.run_path(f"{path}/load.py")


def write_kernel(text=KERNEL):
    Path("mine").mkdir()
    for name, content in {"k.py": text, "helper.py": "HALF = 0.5", "scale.txt": "1.01"}.items():
        Path("mine", name).write_text(content)
    return ["variant.custom.kernel=mine/k.py:silu", "variant.custom.replaces=silu"]


def test_an_approved_kernel_ships_with_its_files_calibration_and_choices(
    cli, no_workers, no_trial, small_model
):
    keys = ["variant=custom+int8+lossless", *write_kernel(), "variant.int8.smoothing=0.5"]
    cli(
        "approve",
        *small_model,
        *keys,
        "budget=50%",
        "timing.enabled=false",
        "min_speedup=0",
        "out=gate",
    )
    said = cli("export", "gate/approval.json", "--output", "shipped").out
    assert "!" not in said and "plain checkpoint" not in said
    recipe, (check,) = (
        json.loads(Path("shipped/export.json").read_text()),
        json.loads(Path("shipped/approval.json").read_text())["checks"],
    )
    assert recipe["choices"] == check["choices"] != {}
    files = [path for path in Path("shipped").rglob("*") if path.is_file()]
    assert not any(SENTENCES[0].encode() in path.read_bytes() for path in files)
    readable = Path("shipped/load.py").stat().st_mode & 0o444
    assert {path.stat().st_mode & 0o444 for path in files} == {readable}
    approved = results("gate")[0].journal.read().samples[0]
    start, end = map(int, approved["id"].split()[1].split("-"))
    shutil.rmtree("mine")
    shutil.move("shipped", "elsewhere")
    script = f"""
import sys, torch, transformers
sys.modules.update(dict.fromkeys(["hydra", "omegaconf", "pydantic", "xxhash", "psutil", "jiwer"]))
sys.meta_path[:] = [finder for finder in sys.meta_path if "editable" not in repr(finder).lower()]
sys.path.insert(0, "elsewhere")
from load import load
tokens = transformers.AutoTokenizer.from_pretrained("elsewhere")(open({small_model[2][5:]!r}).read()).input_ids
logits = load()(torch.tensor([tokens[max(0, {end} - 25) : {end} - 1]])).logits[0, {start - end}:]
assert all("elsewhere" in m.__file__ for n, m in sys.modules.items() if n.startswith("evalkit"))
print(torch.nn.functional.cross_entropy(logits, torch.tensor(tokens[{start}:{end}]), reduction="sum").item())
"""
    path = {"PATH": "/nowhere", "OMP_NUM_THREADS": "1"}  # and so no compiler
    loss = float(subprocess.check_output([sys.executable, "-c", script], env=path))
    variant, baseline = (approved[side]["counts"][0] for side in ("variant", "baseline"))
    assert abs(loss - variant) < abs(baseline - variant) / 20


def test_the_self_test_fails_on_other_weights_and_on_other_arithmetic(cli, no_trial, folder):
    assert (
        "nothing says that it is approved"
        in cli("export", "int8", f"model={folder}", "--output=shipped").out
    )
    shipped, other = loader(), transformers.AutoModelForCausalLM.from_pretrained(folder)
    expected = evalkit.apply(transformers.AutoModelForCausalLM.from_pretrained(folder), "int8")
    assert torch.equal(shipped["load"]()(TOKENS).logits, expected(TOKENS).logits)
    assert sys.modules["evalkit"] is evalkit
    other.model.layers[1].mlp.up_proj.weight.data[5, 7] += 1e-6
    other.save_pretrained("other")
    with pytest.raises(RuntimeError, match="not the weights"):
        shipped["load"]("other")
    kernel = Path("shipped/code/evalkit_kernels/int8_cpu.py")
    kernel.write_text(
        kernel.read_text().replace("weight, weight_bits())", "weight, weight_bits() - 1)")
    )
    with pytest.raises(RuntimeError, match="compute otherwise"):
        shipped["load"]()


@pytest.mark.parametrize(("part", "is_plain"), [("block", True), ("mlp", False)])
def test_dropped_blocks_are_also_a_plain_checkpoint(cli, no_trial, folder, part, is_plain):
    keys = [f"model={folder}", f"variant.drop_layers.part={part}"]
    said = cli("export", "drop_layers+lossless", *keys, "--output=shipped").out
    assert ("plain checkpoint" in said) == Path("shipped/config.json").exists() == is_plain
    if is_plain:
        plain = transformers.AutoModelForCausalLM.from_pretrained("shipped")
        assert len(plain.model.layers) == 3
        torch.testing.assert_close(
            plain(TOKENS).logits, loader()["load"]()(TOKENS).logits, atol=1e-4, rtol=0
        )


@pytest.mark.slow
def test_a_kernel_that_reads_a_fixed_path_is_refused_and_leaves_nothing(cli, folder):
    fixed = KERNEL.replace("Path(__file__)", f"Path({str(Path('mine/k.py').absolute())!r})")
    keys = [f"model={folder}", *write_kernel(fixed), "--output=out/shipped"]
    assert "scale.txt by a fixed path" in cli("export", "custom", *keys, code=1).err
    assert not list(Path("out").iterdir())


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["int8"], "needs model="),
        (["int8", "MODEL", "budget=1pp"], "no key of export"),
        (["int8", "MODEL", "variant.int8.smoothing=0.5"], "must calibrate on data"),
        (["onnxruntime", "MODEL"], "runs no torch model"),
        (["int8", "MODEL", "--output=taken"], "taken is not empty"),
    ],
)
def test_what_cannot_be_exported_is_refused(cli, folder, words, message):
    Path("taken").mkdir()
    Path("taken/notes.txt").touch()
    words = [word.replace("MODEL", f"model={folder}") for word in words]
    assert message in cli("export", "--output=shipped", *words, code=2).err
    assert not Path("shipped").exists() and Path("taken/notes.txt").exists()


def test_a_record_is_exported_only_as_and_where_it_was_approved(
    cli, no_workers, small_model, monkeypatch
):
    cli(
        "approve",
        *small_model,
        "variant=int8",
        "budget=50%",
        "timing.enabled=false",
        "min_speedup=0",
        "out=gate",
    )
    words = ["export", "gate/approval.json", "--output=shipped"]
    assert "judged with dtype=float32" in cli(*words, "dtype=bfloat16", code=2).err
    assert "would change what" in cli(*words, "variant.int8.exclude=lm_head", code=2).err
    assert (
        "judged with model_args.hidden_act=None"
        in cli(*words, "model_args.hidden_act=tanh", code=2).err
    )
    other = transformers.AutoModelForCausalLM.from_pretrained(
        shutil.copytree(small_model[1][6:], "m")
    )
    other.model.norm.weight.data.neg_()
    other.save_pretrained("changed")
    shutil.copy("changed/model.safetensors", "m")
    assert "model.safetensors is not as it was judged" in cli(*words, "model=m", code=1).err
    monkeypatch.setattr("evalkit.shipping.applying.machine", lambda: {"cpu_flags": ["other"]})
    assert "a device of that kind" in cli(*words, code=1).err


def test_the_check_that_fits_says_how_to_load_and_decode(folder):
    def judged(device, dtype, language):
        keys, decoding = {"model": folder, "dtype": dtype}, {"language": language, "num_beams": 2}
        origin = Provenance("model", [], [], {}, decoding, keys, machine() | {"device": device})
        return Recipe(Variant("none", (), provenances=(origin,)))

    recipes = [
        judged("cuda", "float16", "en"),
        *(judged("cpu", "float32", n) for n in ("en", "de")),
    ]
    chosen, job = _choose_loading(recipes, {"device": "cpu"})
    assert chosen == recipes[1:] and job.model.dtype == "float32"
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert fit_recipe(model, chosen, None).decoding == {"num_beams": 2}
    assert fit_recipe(model, chosen[1:], None).decoding["language"] == "de"


@pytest.mark.slow
def test_a_plain_pipeline_decodes_as_was_approved(cli, no_workers, no_trial):
    keys = [f"model={WHISPER}", f"data={DEMO}", "limit=3", "beams=2", "rule=exact", "budget=50pp"]
    cli(
        "approve",
        *keys,
        "variant=merge_silence+lossless",
        "language=en",
        "timing.enabled=false",
        "min_speedup=0",
        "out=gate",
    )
    cli("export", "gate/approval.json", "--output=shipped")
    applied = transformers.pipeline("automatic-speech-recognition", WHISPER)
    evalkit.apply(applied.model, "gate/approval.json")
    approved = {
        Path(s["id"]).name: s["variant"]["value"] for s in results("gate")[0].journal.read().samples
    }
    own = transformers.AutoProcessor.from_pretrained("shipped")
    parts = {"tokenizer": own.tokenizer, "feature_extractor": own.feature_extractor}
    plain = transformers.pipeline("automatic-speech-recognition", loader()["load"](), **parts)
    for pipe in (applied, plain, loader()["pipeline"]("automatic-speech-recognition")):
        rows = set()
        pipe.model.proj_out.register_forward_pre_hook(lambda _, x, rows=rows: rows.add(len(x[0])))
        assert {
            name: pipe(read_audio(DEMO / name, 16000))["text"].strip() for name in approved
        } == approved
        assert rows == {2}
        long = np.concatenate([read_audio(path, 16000) for path in CLIPS[:12]])
        assert len(long) > 35 * 16000 and SENTENCES[11].split()[-1] in pipe(long)["text"]
