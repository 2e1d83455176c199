"""task=image: its data, its labels and its scores."""

import io
import shutil
from pathlib import Path

import datasets
import PIL.Image
import pytest
import torch
import trained
import transformers
from support import changed, plan, predict, run_here, value_of, write_rows
from swapping import error, swap

from evalkit import EvalkitError

CUES = trained.CUES


@pytest.fixture
def keys(trained_keys):
    return trained_keys("image")


def write_folders(names, each=2):
    for number, name in enumerate(names):
        Path("set", name).mkdir(parents=True)
        for copy in range(each):
            trained.picture(number + len(CUES) * copy).save(f"set/{name}/{copy}.PNG")
    return "data=set"


@pytest.fixture
def imagenet(keys):
    """The keys of a tiny model that has some of ImageNet's class names."""
    names = ["tench, Tinca tinca", "goldfish, Carassius auratus", *map("c{}".format, range(998))]
    names[134] = names[517] = "crane"
    names[214], names[999] = "Gordon setter", "toilet tissue, toilet paper"
    sizes = {"embedding_size": 8, "hidden_sizes": [16], "depths": [1]}
    config = transformers.ResNetConfig(**sizes, id2label=dict(enumerate(names)))
    transformers.ResNetForImageClassification(config).save_pretrained("wide")
    shutil.copy(Path(value_of(keys, "model"), "preprocessor_config.json"), "wide")
    return changed(keys, "model=wide")


def test_it_answers_as_the_pipeline_does_and_turns_a_photo_upright(keys):
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    forms = {"a.jpg": "CMYK", "b.png": "RGBA", "c.gif": "P", "d.webp": "RGB", "e.png": "L"}
    for row, (name, mode) in enumerate(forms.items()):
        image = trained.picture(row).convert(mode)
        image.paste(trained.picture(row + 3).convert(mode), (16, 0))
        image.save(name, exif=exif)
    data = write_rows("rows.jsonl", [{"image": name, "label": "alfa"} for name in forms])
    found, _ = predict(*changed(keys, f"data={data}"), "metric=top5")
    pipeline = transformers.pipeline("image-classification", value_of(keys, "model"))
    for name in forms:
        wanted = [own["label"] for own in pipeline(name)]
        assert (found[name]["value"], found[name]["counts"]) == (wanted, ["alfa" in wanted, 1])


def test_folders_a_table_and_parquet_give_the_same_samples(keys):
    from baseline_only import open_source

    write_folders(CUES)
    files = sorted(Path("set").rglob("*.PNG"))
    Path("set/.DS_Store").write_bytes(b"\0")
    lines = [f"{str(f).replace('/', chr(92))};{CUES.index(f.parent.name)}" for f in files]
    Path("table.csv").write_text("\r\n".join(["File Name;Label", *lines]), "utf-8-sig")
    features = {"image": datasets.Image(), "label": datasets.ClassLabel(names=CUES[::-1])}
    columns = {"image": [{"bytes": f.read_bytes()} for f in files]}
    columns |= {"label": [f.parent.name for f in files]}
    datasets.Dataset.from_dict(columns, datasets.Features(features)).to_parquet("set.parquet")
    sources = (
        open_source(*changed(keys, f"data={d}")) for d in ("set", "table.csv", "set.parquet")
    )
    first, *others = (sorted((s.digest, s.reference) for s in own.samples) for own in sources)
    assert len(set(first)) == 16 and others == [first, first]


def test_wordnet_ids_and_short_names_find_imagenets_classes(imagenet):
    from baseline_only import open_source

    names = ["n01440764", "n03126707-crane", "Gordon_setter", "toilet paper", "n02012849"]
    samples = open_source(*changed(imagenet, write_folders(names, 1))).samples
    assert {sample.id.partition("/")[0]: sample.reference for sample in samples} == {
        "n01440764": "tench, Tinca tinca",
        "n03126707-crane": "crane (517)",
        "n02012849": "crane (134)",
        "Gordon_setter": "Gordon setter",
        "toilet paper": "toilet tissue, toilet paper",
    }


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["cat", "tench"], r"data's labels \(cat; .*model's \(tench, goldfish, c0"),
        (["crane", "tench"], r"'crane \(134\)' or 'crane \(517\)'"),
        (["0", "1", "2"], r"\(0 to 2\) seem to number classes of its own"),
    ],
)
def test_labels_that_do_not_fit_get_no_score(imagenet, names, message):
    with pytest.raises(EvalkitError, match=message):
        predict(*changed(imagenet, write_folders(names)))


def test_bad_images_are_listed_and_can_be_left_out(keys):
    own = changed(keys, write_folders(CUES[:2]))
    trained.picture(0).save(whole := io.BytesIO(), "JPEG")
    Path("set/alfa/cut.jpg").write_bytes(whole.getvalue()[:-200])
    Path("set/alfa/page.png").write_text("<html>")
    PIL.Image.new("1", (9000, 9000)).save("set/alfa/huge.png")
    PIL.Image.new("1", (1, 9000)).save("set/alfa/thin.png")
    with pytest.raises(EvalkitError, match="4 bad rows") as refusal:
        plan(*own)
    for cause in ("is damaged", "is none of", "80 megapixels", "times as long"):
        assert cause in str(refusal.value)
    assert plan(*own, "skip_bad_rows=true")[0].draw.samples == 4


def test_a_record_follows_an_images_content(keys, cli, no_workers):
    cli("approve", *changed(keys, write_folders(CUES, 8)), "variant=int8", "out=out")
    cli("verify", "out/approval.json")
    trained.picture(500).save("set/alfa/0.PNG")
    assert "the data" in cli("verify", "out/approval.json", code=5).out


def test_top5_and_accuracy_do_not_share_a_cached_baseline(keys):
    rows = run_here(*changed(keys, "timing.enabled=false"), "metric=accuracy,top5", "variant=none")
    assert [(row.baseline, row.loss) for row in rows] == [(pytest.approx(100, abs=3), 0)] * 2


def test_a_users_task_gets_files_by_content_from_the_datas_folder(keys, sentiment):
    Path("mine.py").write_text(
        "import evalkit, transformers\n"
        "class Size(evalkit.Task):\n"
        "    model_class = transformers.AutoModel\n"
        "    def prepare(self, samples): return {}\n"
        "    def predict(self, model, batch): return None\n"
        "    def read(self, samples, batch, output):\n"
        "        return [evalkit.Prediction(open(s.input['scan']).read()) for s in samples]\n"
    )
    Path("far").mkdir()
    Path("far/a.bin").write_text("yes")
    write_rows("far/rows.jsonl", [{"scan": "a.bin", "label": "yes"}])
    own = "task=mine.py:Size", f"model={value_of(keys, 'model')}", "data=far/rows.jsonl"
    assert predict(*own, "file_columns=scan")[0]["row 1"]["counts"] == [1, 1]
    named = "task=classify", f"model={value_of(sentiment, 'model')}", own[2], "columns.text=scan"
    before = [plan(*job, "file_columns=scan")[0].draw.fingerprint for job in (own, named)]
    Path("far/a.bin").write_text("no")
    assert {plan(*job, "file_columns=scan")[0].draw.fingerprint for job in (own, named)}.isdisjoint(
        before
    )


@pytest.mark.parametrize(
    ("name", "options", "least", "most"),
    [
        ("lossless", {}, 0, 1e-5),
        ("int8", {"exclude": "classifier"}, 1e-4, 0.05),
        ("bf16", {"include": "encoder"}, 1e-4, 0.05),
    ],
)
def test_swaps_reach_convolutions_and_fold_their_norms(keys, name, options, least, most):
    model = transformers.AutoModelForImageClassification.from_pretrained(value_of(keys, "model"))
    x = torch.randn(2, 3, 37, 30, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        before, (own, _) = model(x).logits, swap(model, name, **options)
        assert least <= error(own(x).logits, before) < most and torch.equal(model(x).logits, before)
    assert type(own.resnet.encoder.stages[1].layers[0].shortcut.normalization) is torch.nn.Identity


def test_a_norm_is_not_folded_into_a_layer_that_is_also_read_without_it():
    class Block(torch.nn.Module):
        main_input_name = "pixel_values"

        def __init__(self):
            super().__init__()
            self.conv, self.norm = torch.nn.Conv2d(3, 4, 1), torch.nn.BatchNorm2d(4)
            self.norm.running_mean += 1

        def forward(self, x):
            return self.norm(y := self.conv(x)) + y

    model, x = Block().eval(), torch.randn(1, 3, 4, 4)
    torch.testing.assert_close(swap(model, "folded_convolutions")[0](x), model(x))
