"""The docs' commands, with tiny models and data standing in for those that they name."""

import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest
import tiny
import transformers
from support import DEMO, ROOT, SENTENCES, WHISPER, reviews, value_of, write_files, write_rows

import evalkit
from evalkit.cli import main
from evalkit.config.loader import ConfigLoader, built_in
from evalkit.config.overrides import flatten_keys, parse_overrides
from evalkit.gate.verdict import EXIT_CODES
from evalkit.planning.plan import compose_plan
from evalkit.workbench.server import stop_servers

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "benchmarks" / "README.md"]
PAGES += sorted((ROOT / "docs").glob("*.md"))
# These need the Hub, a server or other kinds of model, and have tests of their own.
ONLY_COMPOSED = ("suite=", "task=lm_eval:", "task=chat", "variant=server", "task=image")
ONLY_COMPOSED += ("baseline=f16.gguf", "task=similarity", "task=retrieval", "task=tagging")


def commands(page):
    blocks = "".join(re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL))
    lines = [shlex.split(line, comments=True) for line in blocks.replace("\\\n", "").splitlines()]
    return [words for words in lines if words[:1] in (["evalkit"], ["cp"])]


def save_with_48_positions(whisper, folder):
    """An export's self-test decodes that many tokens."""
    shutil.copytree(whisper, folder)
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(whisper)
    positions = model.get_decoder().embed_positions.weight
    positions.data = positions.data.repeat(2, 1)[:48]
    model.config.max_target_positions = 48
    model.save_pretrained(folder)


@pytest.fixture(scope="module")
def stand_ins(small_model, sentiment, trained_keys, tmp_path_factory):
    folder, causal = tmp_path_factory.mktemp("models"), small_model[1].partition("=")[2]
    processor = transformers.AutoProcessor.from_pretrained(WHISPER)
    sizes = {"vocab_size": 51865, "num_mel_bins": 80, "max_source_positions": 1500}
    sizes |= {"d_model": 8, "encoder_attention_heads": 1, "max_target_positions": 13}
    tiny.build("whisper", **sizes, encoder_layers=3, decoder_layers=3).save_pretrained(
        folder / "asr"
    )
    processor.save_pretrained(folder / "asr")
    (folder / "asr" / "generation_config.json").unlink()
    tones = trained_keys("whisper")
    save_with_48_positions(value_of(tones, "model"), folder / "tones")
    return {
        "asr": folder / "asr",
        "classify": value_of(sentiment, "model"),
        "sst2": value_of(sentiment, "model"),
        "perplexity": causal,
        "generate": causal,
        "tones": [f"model={folder / 'tones'}", f"data={value_of(tones, 'data')}", "limit=8"],
    }


def lay_out_files(stand_ins):
    shutil.copytree(ROOT / "examples", "examples")
    for name in ("LibriSpeech/test-clean", "LibriSpeech/test-other", "calls"):
        Path(name).mkdir(parents=True)
        for number in range(4):
            shutil.copy(DEMO / f"00{number}.opus", name)
            Path(name, f"00{number}.txt").write_text(SENTENCES[number])
    Path("reviews.csv").write_text(
        "text,label\n" + "".join(f"{r['text']},{r['label']}\n" for r in reviews()[4:8])
    )
    Path("questions.csv").write_text("context,question,answer\n" + "a b,c,d\n" * 2)
    Path("trivia.csv").write_text("question,answer\n" + "c,d\n" * 2)
    for name in ("book.txt", "chats.txt"):
        Path(name).write_text(" ".join(SENTENCES[:8]))
    for name in ("fp32.csv", "int8.csv", "whisper-cpp.csv"):
        Path(name).write_text("id,reference,prediction\n1,a b,a b\n2,c,c\n")
    for name in ("before", "after"):
        Path(name).mkdir()
        log = [
            {
                "doc_id": n,
                "doc": {},
                "target": "0",
                "acc": 1,
                "metrics": ["acc"],
                "resps": [],
                "filtered_resps": [],
            }
            for n in range(2)
        ]
        write_rows(f"{name}/samples_piqa.jsonl", log)
    for name in ("mmlu/astronomy", "hellaswag"):
        Path("DATA/llm", name).mkdir(parents=True)
    Path("DATA/llm/hellaswag/validation.jsonl").touch()
    runpy.run_path("examples/local_suite.py")["write_suite"](Path("DATA"), Path("suite"))
    write_files(
        dict.fromkeys(["q4.gguf", "f16.gguf", "quants/Q8_0.gguf", "quants/Q4_K_M.gguf"], "")
    )
    Path("answer.json").write_text('{"type": "object"}')
    Path("distilled").symlink_to(stand_ins["perplexity"])
    policy = (ROOT / "docs" / "approvals.md").read_text().split("```yaml\n")[1].partition("```")[0]
    policy = policy.replace(WHISPER, str(stand_ins["asr"]))
    Path("policy.yaml.later").write_text(
        policy.replace("task: sst2", f"task: sst2, model: {stand_ins['sst2']}")
    )


def shrink(words, stand_ins, is_exported):
    """Keys are added, and those of a cluster are left out: launchers have tests of their own."""
    keys = dict(word.split("=", 1) for word in words if "=" in word)
    if (
        words[0] not in ("run", "search", "explain", "approve", "profile", "try")
        or "--stop" in words
        or "policy" in keys
    ):
        return words
    task = keys.get("task", "asr")
    if "/" in keys.get("reference", ""):
        words = [*words, f"reference={stand_ins['asr']}"]
    words = [w for w in words if not w.startswith(("hydra", "device=", "cache_dir=", "out=/"))]
    words += ["variant=int8", "variant.int8.smoothing=null"] * (
        words[0] == "search" and "search.goal" not in keys
    )
    words += ["window=16", "new_tokens=2"] * (task == "perplexity")
    words += ["max_new_tokens=2"] * (task == "generate")
    words += ["--keep=60"] * (words[0] in ("profile", "try"))
    words += ["timeout=60", "timing.pairs=1"]
    if is_exported and words[0] in ("approve", "search"):
        # Only an approval can be exported, and that takes a model which gets its samples right.
        words += ["rule=exact", "min_speedup=0", "budget=25pp"]
        if "timestamps" in keys:  # only the real Whisper has learnt those
            return [*words, "limit=1", "timing.enabled=false"]
        return [*words, *(stand_ins["tones"] if task == "asr" else [f"model={stand_ins[task]}"])]
    limit = 8 if Path("mine").exists() or words[0] == "profile" else 2
    return [*words, f"model={stand_ins[task]}", f"limit={limit}"]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if commands(page)], ids=lambda page: str(page.relative_to(ROOT))
)
def test_commands_run(page, stand_ins, no_workers, capsys, request, monkeypatch):
    monkeypatch.setattr("evalkit.shipping.exporting._load_in_new_process", lambda *_: None)
    # Compiling and timing kernels against each other are slow, and have tests of their own.
    monkeypatch.setattr("torch.compile", lambda function, **_: function)
    monkeypatch.setattr("evalkit.swaps.choosing._timed", {})
    monkeypatch.setattr("evalkit.swaps.choosing._fastest", lambda ways: next(iter(ways)))
    lay_out_files(stand_ins)
    request.addfinalizer(stop_servers)
    # A page may show an export before the approval that it needs.
    lines = sorted(commands(page), key=lambda line: line[1] == "export")
    never_run = set()
    for program, *words in lines:
        if "policy=policy.yaml" in words:  # from here on, the project has one
            shutil.copy("policy.yaml.later", "policy.yaml")
        if program == "cp":
            shutil.copy(*words)
        elif any(word.startswith(ONLY_COMPOSED) for word in words):
            assert compose_plan(ConfigLoader(), parse_overrides(words[1:])).jobs
            never_run |= {word.removeprefix("out=") for word in words if word.startswith("out=")}
        elif words[1:] and words[1].removesuffix("/approval.json") in never_run:
            assert words[0] in ("report", "verify")
        elif words[0] != "check":  # test_check.py runs it, in a process of its own
            code = main(shrink(words, stand_ins, is_exported=lines[-1][1] == "export"))
            assert_it_worked(words, code, capsys.readouterr())


def assert_it_worked(words, code, said):
    """Two samples of a random model settle little, but each command must do all that it says."""
    keys, shown = dict(w.split("=", 1) for w in words if "=" in w), f"{words}\n{said.out}{said.err}"
    verdicts = re.findall(
        r"\b(APPROVED|REJECTED|INCONCLUSIVE|ERROR|STALE)\b", " ".join(said.out.split())
    )
    assert not {"ERROR", "STALE"} & {*verdicts}, shown
    if "--plan" in words:
        assert code == 0 and said.out.startswith("Plan: "), shown
        return
    if words[0] in ("approve", "verify", "merge", "compare"):
        assert code == EXIT_CODES[verdicts[-1]], shown
        return
    assert code == 0, shown
    if words[0] == "run":
        assert len(verdicts) > keys.get("variant", "").count(","), shown
        assert not re.search(r"^\S+ +0 ", said.out, re.MULTILINE), shown  # a row with no samples
    elif words[0] == "export":
        assert Path(words[-1], "config.json" if "--format" in words else "load.py").exists(), shown
        assert "nothing says that it is approved" not in " ".join(said.out.split()), shown
    elif "--output" in words:
        assert "INCONCLUSIVE" in Path(words[words.index("--output") + 1]).read_text("utf-8"), shown
    else:
        assert said.out.strip() or "passes --filter" in said.err, shown


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists()
        titles = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]


def test_every_key_task_variant_and_python_name_is_documented():
    reference, tasks, variants = (
        (ROOT / "docs" / f"{n}.md").read_text() for n in ("reference", "tasks", "variants")
    )
    assert [name for name in ConfigLoader().files("task") if f"`{name}" not in tasks] == []
    keys = [key for key, _ in flatten_keys(built_in("config")) if key != "defaults"]
    names = [*keys, *(f"evalkit.{name}" for name in evalkit.__all__)]
    assert [name for name in names if f"`{name}" not in reference] == []
    assert [name for name in ConfigLoader().files("variant") if f"`{name}`" not in variants] == []
