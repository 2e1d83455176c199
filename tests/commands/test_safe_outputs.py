"""No command loses a user's file or stores a secret, and no changed model is saved."""

import json
import os
import stat
from pathlib import Path

import pytest
import tiny
import torch
import transformers

import evalkit
from evalkit.masking import mask, reveal

QUICK = ["timing.enabled=false", "min_speedup=0", "variant=int8"]
SWAP = """\
from evalkit.swaps.rewrite import rewrite_model
from evalkit.swaps.swap import Context

def swap(model, api_key, url, prune_token):
    assert (api_key, url) == ("MADEUPkey1", "https://me:MADEUPpw@localhost/t?token=MADEUPquery")
    print(api_key, url)
    if prune_token == "fails":
        raise ValueError(f"{url} refused {api_key}")
    return rewrite_model(model, lambda m: m.classifier.register_forward_hook(lambda *_: None) and m, Context())
"""
VARIANT = 'mine: {swap: "s.py:swap", api_key: null, prune_token: a, url: "https://me:MADEUPpw@localhost/t?token=MADEUPquery"}'


@pytest.fixture
def approved(cli, sentiment, no_workers):
    cli("approve", *sentiment, *QUICK, "out=gate")
    return Path("gate/approval.json")


@pytest.mark.parametrize("name", ["summary.md", "junit.xml", "approval.json"])
def test_approve_leaves_other_files_of_its_names_alone(cli, sentiment, name):
    Path(name).write_text(mine := "<testsuites name='pytest'/>")
    for keys in (["budgte=2pp"], []):
        assert (
            "choose another out" in cli("approve", *sentiment, *QUICK, *keys, "out=.", code=2).err
        )
        assert Path(name).read_text() == mine


def test_an_annotated_summary_outlives_later_approvals(cli, sentiment, approved):
    summary = Path("gate/summary.md")
    summary.write_text(summary.read_text().replace("\n\n", "\n\nMy note.\n\n", 1))
    for _ in range(3):
        cli("approve", *sentiment, *QUICK, "out=gate")
    kept = ["My note." in path.read_text() for path in sorted(Path("gate").glob("summary.md*"))]
    assert kept == [False, False, True]


def test_output_replaces_only_a_report_and_keeps_its_mode(cli, sentiment, approved):
    Path("data.csv").write_text("id,text,label\n1,a,b\n")
    Path("k.py").write_text("def f(x): return x\n")
    commands = [["report", "gate"], ["verify", approved], ["merge", approved]]
    for target in ("data.csv", "k.py", approved, next(Path("gate").glob("*/result.json"))):
        before = Path(target).read_bytes()
        for words in commands:
            assert "choose another --output" in cli(*words, "--output", target, code=2).err
        assert Path(target).read_bytes() == before
    suffixes = [["txt", "md", "csv", "json", "xml", "html"], ["txt", "md", "json", "xml"], ["json"]]
    for words, own in zip(commands, suffixes, strict=True):
        for path in (Path(f"{words[0]}.{suffix}") for suffix in own):
            cli(*words, "--output", path)
            path.chmod(0o600)
            cli(*words, "--output", path)
            assert stat.S_IMODE(path.stat().st_mode) == 0o600
            path.chmod(0o400)
            assert "read-only" in cli(*words, "--output", path, code=2).err
    Path("notes.md").write_text(Path("report.md").read_text() + "\nMy own remark.\n")
    cli("report", "gate", "--output=notes.md", code=2)
    Path("notes.md").write_text("### My notes\n\n" + Path("report.md").read_text())
    cli("report", "gate", "--output=notes.md", code=2)
    approved.chmod(0o600)
    cli("approve", *sentiment, *QUICK, "out=gate")
    assert stat.S_IMODE(approved.stat().st_mode) == 0o600


@pytest.mark.parametrize("suffix", ["txt", "md", "csv", "json", "xml", "html"])
def test_output_keeps_a_report_that_was_annotated_anywhere(cli, approved, suffix):
    cli("report", "gate", "--output", path := Path(f"report.{suffix}"))
    written = path.read_bytes()
    for place in (len(written) // 2, len(written) - 1):
        path.write_bytes(annotated := written[:place] + b",ship this one" + written[place:])
        assert "move or delete it" in cli("report", "gate", "--output", path, code=2).err
        assert path.read_bytes() == annotated
    path.write_bytes(written)
    cli("report", "gate", "--budget=12pp", "--output", path)
    assert path.read_bytes() != written
    cli("report", "gate", "--output=gate/summary.md")  # which approve wrote


def test_merge_does_not_write_over_a_failure(cli, sentiment, approved):
    ruined = ["variant=drop_layers", "variant.drop_layers.layers=[1,2,3,4,5]"]
    cli("approve", *sentiment, *QUICK, *ruined, "out=bad", code=3)
    assert "records a failure" in cli("merge", approved, "--output=bad/approval.json", code=2).err
    cli("verify", "bad", code=3)


@pytest.mark.long
def test_secrets_reach_the_swap_and_no_file_and_a_change_still_shows(cli, sentiment):
    Path("s.py").write_text(SWAP)
    Path("mine.yaml").write_text(VARIANT)
    keys = [*sentiment, *QUICK, "variant=mine.yaml", "variant.mine.api_key=MADEUPkey1"]
    said = [cli("approve", *keys, "out=gate"), cli("verify", "gate")]
    said.append(cli("approve", *keys, "variant.mine.prune_token=fails", "out=bad", code=1))
    said.append(cli("report", "gate", "bad", "--output=gate/r.html", code=1))
    assert "refused <hidden:" in said[2].out
    paths = [*Path("gate").rglob("*"), *Path("bad").rglob("*")]
    texts = [*map(str, said + paths), *(p.read_text() for p in paths if p.is_file())]
    assert [text[:200] for text in texts if "MADEUP" in text] == []
    model = transformers.AutoModelForSequenceClassification.from_pretrained(sentiment[1][6:])
    for name in [name for name in os.environ if name.startswith("EVALKIT_SECRET_")]:
        del os.environ[name]  # as in another process
    with pytest.raises(evalkit.EvalkitError, match="api_key was hidden"):
        evalkit.apply(model, "gate/approval.json")
    evalkit.apply(model, "gate/approval.json", secrets=["MADEUPkey1"])
    for old, new in [("prune_token: a", "prune_token: b"), ("MADEUPpw", "other")]:
        Path("mine.yaml").write_text(VARIANT.replace(old, new))
        cli("verify", "gate", code=5)


@pytest.mark.parametrize(
    "options",
    [
        {"use_auth_token": "MADEUP"},
        {"apiKey": "MADEUP"},
        {"aws_secret_access_key": "MADEUP"},
        {"headers": {"Authorization": "Bearer MADEUP"}},
        {"proxies": {"https": "http://me:MADEUP@localhost:9"}},
        {"mirrors": ["https://MADEUP@localhost/a", "https://localhost/?a=1&X-Sig=MADEUP"]},
        {"note": "hf_MADEUPmadeupmadeupmadeup01"},
        {"password": 20240229},
        {"api_key": {"prod": "MADEUP"}, "token": {"hub": "MADEUP"}, "api_keys": ["MADEUP"]},
    ],
)
def test_a_secret_is_masked_and_comes_back_whole(options):
    masked = mask(options)
    assert "MADEUP" not in json.dumps(masked) and "20240229" not in json.dumps(masked)
    assert (mask(masked), reveal(masked)) == (masked, options)


def test_a_url_given_as_data_does_not_show_its_password(cli, sentiment):
    said = cli("run", *sentiment, "data=https://me:MADEUPword@localhost/a.csv", code=1).err
    assert "does not exist" in said and "MADEUP" not in said


def test_ordinary_options_stay_readable_and_a_lost_secret_is_asked_for():
    plain = {
        "max_new_tokens": 8,
        "pad_token": "<pad>",
        "keys": ["a"],
        "url": "https://localhost/a@b",
    }
    plain |= {"sort_key": "length", "path": "./hf_whisper_tiny_finetuned_v2"}
    assert mask(plain) == plain
    with pytest.raises(evalkit.EvalkitError, match="api_key was hidden"):
        reveal({"api_key": "<hidden:000000000000>"})


@pytest.mark.parametrize("variant", ["int8", "relu"])
def test_a_changed_model_cannot_be_saved(variant):
    model = tiny.build("gpt2")
    model.save_pretrained("saved")
    before = {path: path.read_bytes() for path in Path("saved").iterdir()}
    evalkit.apply(model, variant)(**tiny.inputs("gpt2"))
    for save in [model.save_pretrained, model.transformer.save_pretrained]:
        with pytest.raises(evalkit.EvalkitError, match="cannot be saved"):
            save("saved")
    assert {path: path.read_bytes() for path in Path("saved").iterdir()} == before
    if variant == "int8":
        with pytest.raises(evalkit.EvalkitError, match="cannot be saved"):
            model.state_dict()


def test_apply_takes_a_record_for_the_model_that_it_approved(cli, sentiment, no_workers):
    def load(**options):
        folder = sentiment[1].partition("=")[2]
        return transformers.AutoModelForSequenceClassification.from_pretrained(folder, **options)

    Path("k.py").write_text("import torch\ndef gelu(x): return x * torch.sigmoid(1.702 * x)\n")
    keys = ["variant=custom", "variant.custom.kernel=k.py:gelu", "variant.custom.replaces=gelu"]
    cli("approve", *sentiment, *QUICK, *keys, "out=gate")
    tokens, record = torch.tensor([[5, 6, 7]]), "gate/approval.json"
    assert not torch.equal(evalkit.apply(load(), record)(tokens).logits, load()(tokens).logits)
    with pytest.raises(evalkit.EvalkitError, match="this model is in bfloat16"):
        evalkit.apply(load(dtype=torch.bfloat16), record)
    tuned = load()
    tuned.classifier.weight.data *= 1.05
    with pytest.raises(evalkit.EvalkitError, match="has other weights"):
        evalkit.apply(tuned, record)
    evalkit.apply(tuned, record, check_model=False)
    Path("k.py").write_text("def gelu(x): return x\n")
    with pytest.raises(evalkit.EvalkitError, match=r"STALE \(k.py changed"):
        evalkit.apply(load(), record)
