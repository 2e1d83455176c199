import re
import shutil
from pathlib import Path

import pytest
from support import DEMO, GPT2, WHISPER, plan, warnings_of

from evalkit import EvalkitError
from evalkit.config.variant_files import read_variant_file, render_variant_file
from evalkit.store.identity import result_id


def labels(*keys, **options):
    return [job.variant.label for job in plan("limit=2", *keys, **options)]


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


def test_with_no_data_it_is_the_demo_and_says_that_it_is_synthetic():
    jobs = plan()
    assert len(jobs) == 3
    assert jobs[0].data.synthetic and jobs[0].criteria.budget == "5pp"


def test_commas_sweep_and_lists_or_plus_signs_stack():
    assert labels("variant=int8,[merge_silence,int8],int8+relu") == [
        "int8",
        "merge_silence+int8",
        "int8+relu",
    ]


def test_an_option_sweeps_only_the_variants_that_have_it():
    assert labels("variant=int8,drop_layers", "++variant.drop_layers.layers=[1],[2]") == [
        "int8",
        "drop_layers(layers=[1])",
        "drop_layers(layers=[2])",
    ]


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("+budgte=1pp", "did you mean budget"),
        ("variant=int9", "did you mean int8"),
        ("variant.merge_silence.strid=3", "did you mean stride"),
        ("variant.relu.include=x", "no variant in this run"),
        ("budget=1", "ambiguous"),
        ("batch_size=0", "batch_size=0 should be greater than 0"),
        ("timing.cache=warm", "'hot' or 'cold'"),
        ("metric=bleu", "does not fit task=asr"),
        ("metric=evaluate:wer", "add rule=exact"),
        ("int8", "not key=value"),
        (f"model={GPT2}", "is a GPT2LMHeadModel, and task=asr takes"),
        ("model=./nowhere", "does not exist"),
        ("variant=custom", "needs a kernel"),
    ],
)
def test_a_mistake_is_named_before_any_model_loads(key, message):
    with pytest.raises(EvalkitError, match=message):
        plan(key, "limit=2")


def test_ordinary_paths_just_work():
    shutil.copytree(DEMO, folder := "données/x (1), a=b")
    assert plan(f"data={folder}", f"model={WHISPER}", "limit=3")[0].draw.samples == 3


def test_a_users_yaml_wins_and_its_text_stays_text():
    write("mine/variant/int8.yaml", "int8:\n  swap: int8\n  include: [fc1]\n")
    write(
        "mine/variant/both.yaml",
        "a: {swap: int8, include: [encoder]}\nb: {swap: int8, include: [proj_out]}\n",
    )
    write("mine/task/norsk.yaml", f"defaults: [asr]\nlanguage: no\nmodel: {WHISPER}\ndata: demo\n")
    own, both = plan("task=norsk", "variant=int8,both", "limit=2", config_dir="mine")
    assert own.variant.steps[0].options["include"] == ["fc1"]
    assert len(both.variant.steps) == 2
    assert own.task.options["language"] == "no"


def test_a_users_whole_config_sets_keys_and_sweeps():
    write(
        "mine/night.yaml",
        "budget: 3pp\nhydra:\n  sweeper:\n    params:\n      variant: int8,relu\n",
    )
    jobs = plan("limit=2", config_dir="mine", config_name="night")
    assert [(job.variant.label, job.criteria.budget) for job in jobs] == [
        ("int8", "3pp"),
        ("relu", "3pp"),
    ]


def test_too_little_data_is_a_warning_before_the_work():
    (warning,) = warnings_of("limit=100", "budget=1pp", "variant=none")
    assert re.search(r"budget=1pp takes about \d\d minutes of audio", warning)


def test_an_edit_to_a_kernel_is_another_result():
    ids = []
    for slope in (1, 2, 1):
        write("mine.py", f"def f(x): return x * {slope}\n")
        ids.append(
            result_id(plan("variant=custom", "variant.custom.kernel=mine.py:f", "limit=2")[0])
        )
    assert ids[0] == ids[2] != ids[1]


def test_a_kernel_may_not_share_a_file_with_its_metric():
    write("mine.py", "def f(x): return x\n")
    with pytest.raises(EvalkitError, match="give the kernel its own file"):
        plan("variant=custom", "variant.custom.kernel=mine.py:f", "metric=mine.py:f")


def test_a_variants_file_means_the_same_under_any_config_and_survives_being_saved():
    Path("mine").mkdir()
    Path("mine/config.yaml").write_text("variant: {int8: {include: [fc1]}}")
    Path("own.py").write_text("def swap(model, clip=6, table=None): ...")
    Path("table.txt").write_text("1")
    Path("v.yaml").write_text(
        "int8: {}\nhalf: {swap: fp16}\nown: {swap: own.py:swap, clip: null, table: table.txt}"
    )
    (job,) = plan("variant=v.yaml", "limit=2", config_dir="mine")
    assert job.variant.steps[0].options["include"] == []
    Path("v.yaml").write_text(render_variant_file(job.variant.steps, Path()))
    assert plan("variant=v.yaml", "limit=2")[0].variant == job.variant
    Path("table.txt").write_text("2")
    assert plan("variant=v.yaml", "limit=2")[0].variant != job.variant


def test_a_folder_in_a_variants_file_lies_beside_it():
    Path("mine/q4").mkdir(parents=True)
    Path("mine/v.yaml").write_text("checkpoint: {path: q4}\nctranslate2: {path: q4}")
    assert [own["path"] for own in read_variant_file(Path("mine/v.yaml")).values()] == [
        "mine/q4"
    ] * 2
