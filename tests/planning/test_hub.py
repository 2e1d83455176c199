"""Models and data sets from a stand-in for the Hub, into an empty cache."""

import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import hub_stand_in
import pytest
import transformers
from support import DEMO, HELPERS, WHISPER, reviews

from evalkit.planning.hub_model import SETTINGS_FILES
from evalkit.scoring.normalizers import find_normalizer
from evalkit.store.model_files import hash_checkpoint

# The Hub's address is read once, at import, so each question gets a process.
PLAN = """
import json, sys
from support import plan
from evalkit import EvalkitError
from evalkit.data.selection import select_samples
if any("hf:" in key for key in sys.argv):
    import datasets
    datasets.config.USE_PARQUET_EXPORT = False  # another server has that
try:
    jobs = plan(*sys.argv[1:])
except EvalkitError as error:
    sys.exit(print(json.dumps({"error": str(error)})))
if "datasets" in sys.modules:  # a worker must not need to fetch again
    del datasets.load_dataset, datasets.load_dataset_builder
samples = [select_samples(job.data, job.cache_dir).samples for job in jobs]
texts = [sorted((s.id, s.reference) for s in own) for own in samples]
print(json.dumps({"folder": jobs[0].model.folder, "samples": texts}))
"""


@pytest.fixture
def hub(tmp_path):
    with hub_stand_in.serve(tmp_path / "hub") as server:
        yield server


@pytest.fixture
def plan(hub, tmp_path):
    def run(*keys, **variables):
        variables |= {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HOME": str(tmp_path / "empty"),
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
            "NO_PROXY": "127.0.0.1",
            "PYTHONPATH": str(HELPERS),
        }
        usual = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        command = [sys.executable, "-c", PLAN, *keys]
        return json.loads(subprocess.check_output(command, env=usual | variables, timeout=200))

    return run


def test_a_sharded_model_comes_from_a_mirror_with_no_listing_and_then_from_the_cache(
    hub, plan, sentiment
):
    source, repo = sentiment[1].removeprefix("model="), hub.root / "me" / "mood"
    shutil.copytree(source, repo, ignore=shutil.ignore_patterns("*.safetensors"))
    model = transformers.AutoModelForSequenceClassification.from_pretrained(source)
    model.save_pretrained(repo, max_shard_size="100KB")
    needed = {path.name for path in repo.iterdir()}
    (repo / "pytorch_model.bin").write_text("the same weights again")
    keys = [*sentiment, "model=me/mood"]

    hub.failing = "tokenizer.json"
    assert "did not give tokenizer.json" in (said := plan(*keys)["error"]) and "403" in said
    hub.failing = ()
    found = plan(*keys)
    assert {path.name for path in Path(found["folder"]).iterdir()} == needed and len(needed) > 5
    assert plan(*keys, HF_HUB_OFFLINE="1") == found
    assert "RepositoryNotFound" in plan(*keys, "model=me/typo")["error"]


def test_every_file_that_a_tokenizer_reads_is_fetched():
    names = set()
    for path in Path(transformers.__file__).parent.glob("models/*/tokenization_*.py"):
        table = path.read_text().partition("VOCAB_FILES_NAMES = {")[2].partition("}")[0]
        names |= {word for word in table.split('"')[1::2] if "." in word}
    assert len(names) > 15 and names - set(SETTINGS_FILES) == set()


def test_whispers_normalizer_needs_no_download_and_equals_the_checkpoints(monkeypatch):
    own = transformers.AutoTokenizer.from_pretrained(WHISPER).english_spelling_normalizer
    monkeypatch.setattr("socket.socket.connect", lambda *_: 1 / 0)
    shipped = find_normalizer("whisper_english", Path())
    Path("normalizer.json").write_text(json.dumps(own))
    text = " ".join(own)
    assert shipped(text) == find_normalizer("whisper_english", Path())(text)
    assert shipped("The colour grey") == "the color gray"


def test_a_data_set_is_fetched_once_and_then_loads_offline(hub, plan, sentiment):
    (repo := hub.root / "datasets" / "me" / "reviews").mkdir(parents=True)
    for split, rows in (("test", reviews()[:8]), ("train", reviews())):
        (repo / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    keys = [*sentiment, "data=hf:me/reviews:test"]
    assert "cannot be loaded" in plan(*keys, HF_HUB_OFFLINE="1")["error"]
    found = plan(*keys)
    assert len(found["samples"][0]) == 8
    assert not [asked for asked in hub.asked if asked.startswith("GET") and "train" in asked]
    assert plan(*keys, HF_HUB_OFFLINE="1") == found


def test_audiofolder_and_webdataset_need_no_decoder(hub, plan):
    folder, shards = (hub.root / "datasets" / "me" / name / "test" for name in ("folder", "shards"))
    for place in (folder, shards):
        place.mkdir(parents=True)
    with tarfile.open(shards / "0.tar", "w") as archive:
        for name, text in (("000", "one"), ("001", "two")):
            shutil.copy(DEMO / f"{name}.opus", folder)
            Path("text").write_text(text)
            archive.add(DEMO / f"{name}.opus", f"{name}.opus")
            archive.add("text", f"{name}.txt")
    (folder / "metadata.csv").write_text("file_name,text\n000.opus,one\n001.opus,two\n")
    Path("model").mkdir()
    Path("model/config.json").write_text("{}")
    Path("model/model.safetensors").touch()

    found = plan("model=model", "data=hf:me/folder:test,hf:me/shards:test")
    assert found.get("samples") == [
        [["row 1", "one"], ["row 2", "two"]],
        [["000", "one"], ["001", "two"]],
    ], found


def test_every_file_that_is_fetched_is_hashed():
    for name in SETTINGS_FILES:
        Path(name).write_text("1")
    assert {*hash_checkpoint(Path(), False, "cache")} == {*SETTINGS_FILES}
