"""What users' code reads decides whether its results and records still hold."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from support import results, run_here, write_files
from traced_kernel import START, trace

from evalkit import EvalkitError
from evalkit.usercode.dependencies import hash_file
from evalkit.usercode.scopes import IMPORTS
from evalkit.usercode.targets import load_target, use_imports_of

needs_cc = pytest.mark.skipif(not shutil.which("cc"), reason="no compiler")


@pytest.fixture(autouse=True)
def own_imports():
    yield
    IMPORTS.forget()


@pytest.mark.parametrize(
    ("file", "code", "call"),
    [
        ("k/bits.json", 'open(f"{HERE}/bits.json").close()', ""),
        ("k/t/a.txt", 'Path(HERE, "t").joinpath("a" + ".txt").read_text()', ""),
        ("k/a.onnx", "", 'open(os.path.join(HERE, "a.onnx"), "rb").close()'),
        ("k/a.npy", "import numpy", 'numpy.fromfile(HERE + "/a.npy", "u1")'),
        ("k/v2.py", 'importlib.import_module("v" + str(2))', ""),
        ("k/late.py", "", "import late"),
        ("k/in_graph.py", 'import torch\n@torch.compile(backend="eager")\ndef g(x):\n    import in_graph\n    return x + 1', "g(torch.ones(1))"),
        ("k/saved.json", 'p = Path(HERE, "saved.json")\np.write_text(p.read_text() + " ")', ""),
        ("k/both.json", 'open(HERE + "/both.json", "a+").close()', ""),
        ("k/p/q.py", "import p.q", ""),
        ("lib/far.py", 'sys.path.append(HERE + "/../lib")\nimport far', ""),
        ("k/by_spec.py", 'import importlib.util as u\ns = u.spec_from_file_location("x", HERE + "/by_spec.py")\ns.loader.exec_module(u.module_from_spec(s))', ""),
        ("k/run.py", 'exec(open(HERE + "/run.py").read())', ""),
        ("k/for_cat.bin", 'subprocess.run(["cat", HERE + "/for_cat.bin"], capture_output=True)', ""),
        ("k/unseen.dat", 'DEPENDS_ON = ["unseen.dat"]', ""),
        ("k/tables/deep/a", 'DEPENDS_ON = ["tables"]', ""),
    ],
)  # fmt: skip
def test_a_file_counts_however_it_is_reached(file, code, call):
    write_files({file: "1", "k/notes.txt": "1"})
    found = trace(code, call)
    write_files({"k/notes.txt": "2"})
    assert found.changed() == []
    write_files({file: "2"})
    assert found.changed() == [str(Path(file).absolute())]


@pytest.mark.parametrize(
    "code",
    [
        'os.path.exists(HERE + "/tuned/a.json")',
        'Path(HERE, "tuned/a.json").is_file()',
        'try: open(HERE + "/tuned/a.json")\nexcept OSError: pass',
        'glob.glob(HERE + "/tuned/*.json")',
        'os.listdir(HERE + "/tuned")',
    ],
)
def test_a_file_that_was_looked_for_counts_once_it_exists(code):
    Path("k/tuned").mkdir(parents=True)
    found = trace(code)
    assert found.changed() == []
    write_files({"k/tuned/a.json": "1"})
    assert found.changed()


def test_tensors_that_native_code_opens_count():
    Path("k").mkdir()
    save_file({"a": torch.ones(1)}, "k/a.safetensors")
    torch.save(torch.ones(1), "k/b.pt")
    code = "import torch\nfrom safetensors.torch import load_file\n"
    found = trace(
        code + 'load_file(f"{HERE}/a.safetensors"), torch.load(f"{HERE}/b.pt", mmap=True)'
    )
    assert {Path(path).name for path in found.files} == {"k.py", "a.safetensors", "b.pt"}


@needs_cc
def test_a_library_counts_with_those_that_it_links_to():
    write_files(
        {"k/a.c": "int a(void) { return 1; }", "k/b.c": "int a(void); int b(void) { return a(); }"}
    )
    build = "cc -shared -fPIC a.c -o libinner.so.2 && cc -shared -fPIC b.c -L. -l:libinner.so.2 '-Wl,-rpath,$ORIGIN' -o libk.so.1"
    subprocess.run(build, shell=True, cwd="k", check=True)
    found = trace('ctypes.CDLL(f"{HERE}/libk.so.{1}")')
    names = {Path(path).name for path in found.files}
    assert names == {"k.py", "libk.so.1", "libinner.so.2", "a.c", "b.c"}


@needs_cc
def test_a_source_that_it_compiles_counts_with_its_headers_and_its_own_output_does_not():
    write_files(
        {"k/a.c": '#include "inc/a.h"\n', "k/inc/a.h": '#include "b.h"\n', "k/inc/b.h": "int b;"}
    )
    code = 'import tempfile\nout = tempfile.mkdtemp() + "/a.so"\n'
    code += 'subprocess.run(["cc", "-shared", "-fPIC", HERE + "/a.c", "-o", out], check=True)\n'
    found = trace(code + 'ctypes.CDLL(out)\nopen(HERE + "/log.txt", "a").close()')
    assert {Path(path).name for path in found.files} == {"k.py", "a.c", "a.h", "b.h"}


def test_an_installed_package_counts_whatever_its_distribution_is_named(monkeypatch):
    record = "site-packages/other_name-1.0.dist-info/RECORD"
    write_files({"site-packages/quick/__init__.py": "", record: "quick/core.so,sha256=a,1\n"})
    monkeypatch.syspath_prepend("site-packages")
    found = trace("import quick")
    del sys.modules["quick"]
    write_files({record: "quick/core.so,sha256=b,1\n"})
    assert found.changed() == [str(Path(record).absolute())]


@pytest.mark.parametrize(
    ("code", "call"),
    [
        ('os.environ["BITS"]', ""),
        ("", 'os.getenv("BITS")'),
        ('"BITS" in os.environ', ""),
        ('DEPENDS_ON = ["$BITS"]', ""),
    ],
)
def test_a_variable_counts_and_its_value_is_not_kept(monkeypatch, code, call):
    monkeypatch.setenv("BITS", "hunter2")
    found = trace(code, call)
    assert list(found.variables) == ["BITS"] and "hunter2" not in repr(found)
    monkeypatch.delenv("BITS")
    assert found.changed() == ["$BITS"]


def test_a_declared_file_must_exist():
    with pytest.raises(EvalkitError, match=r"names typo\.bin, which does not exist"):
        trace('DEPENDS_ON = ["typo.bin"]')


def test_line_endings_change_no_hash():
    Path("a").write_bytes(b"x\r\ny\r\n")
    Path("b").write_bytes(b"x\ny\n")
    assert hash_file(Path("a")) == hash_file(Path("b"))


@pytest.mark.parametrize("code", ["import impl\ndef f(): return impl.N", "def f():\n    import impl\n    return impl.N"])  # fmt: skip
def test_two_folders_each_get_their_own_helper(code):
    for number in (1, 2):
        write_files({f"v{number}/k.py": code, f"v{number}/impl.py": f"N = {number}"})
    targets = [f"{Path(name).absolute()}/k.py:f" for name in ("v1", "v2")]
    functions, answers = [*map(load_target, targets)], []
    for target, function in 2 * [*zip(targets, functions, strict=True)]:
        use_imports_of([target])
        answers.append(function())
    assert answers == [1, 2, 1, 2]


def test_each_side_runs_its_own_helper(sentiment):
    for name, body in (("v1", "x.relu()"), ("v2", "x * -1000")):
        write_files(
            {f"{name}/k.py": "from impl import f", f"{name}/impl.py": f"def f(x): return {body}"}
        )
        write_files({f"{name}/k.yaml": 'k: {swap: custom, kernel: "k.py:f", replaces: activation}'})
    (row,) = run_here(*sentiment, "baseline=v1/k.yaml", "variant=v2/k.yaml", "timing.enabled=false")
    assert row.details["changed"] > 0, row.reason


def test_a_changed_file_or_variable_is_measured_again_and_voids_the_record(
    cli, sentiment, no_workers, monkeypatch
):
    code = 'SCALE = json.load(open(f"{HERE}/s.json")) * int(os.getenv("SIGN", "1"))\n'
    code += "import torch\ndef f(x, w, b):\n    return torch.nn.functional.linear(x, w, b) * SCALE"
    write_files({"k/k.py": START + code, "k/s.json": "1"})
    keys = ["variant=custom", "variant.custom.kernel=k/k.py:f", "variant.custom.replaces=linear"]
    keys += [*sentiment, "variant.custom.include=classifier", "timing.enabled=false"]
    keys += ["min_speedup=0", "out=gate"]

    def approve(code):
        # A real worker starts with nothing imported.
        for name in [name for name in sys.modules if name.startswith("evalkit_user_")]:
            del sys.modules[name]
        cli("approve", *keys, code=code)

    approve(0)
    shutil.copy("gate/approval.json", "first.json")
    write_files({"k/s.json": "-1"})
    assert "k/s.json changed" in cli("verify", "first.json", code=5).out
    approve(3)
    write_files({"k/s.json": "1"})
    monkeypatch.setenv("SIGN", "-00001")
    assert "reads $SIGN" in cli("verify", "first.json", code=5).out
    approve(3)
    assert not any("-00001" in path.read_text() for path in Path("gate").rglob("*.json*"))
    monkeypatch.delenv("SIGN")
    approve(0)
    assert len(results("gate")) == 3
    assert json.loads(Path("gate/approval.json").read_text())["checks"][0]["machine"][
        "float32_precision"
    ]


@pytest.mark.parametrize(
    ("code", "added"),
    [
        ("try: import quicker\nexcept ImportError: pass", "k/quicker.py"),
        ('try: importlib.import_module("quicker")\nexcept ImportError: pass', "k/quicker.py"),
        ('import importlib.util\nimportlib.util.find_spec("quicker")', "k/quicker/__init__.py"),
        ("import helper", "k/helper/__init__.py"),
    ],
)
def test_a_module_that_was_looked_for_counts_once_it_exists(code, added):
    write_files({"k/helper.py": ""})
    found = trace(code)
    assert found.changed() == []
    write_files({added: ""})
    assert found.changed() == [str(Path(added).absolute())]


@pytest.mark.parametrize(
    "code",
    [
        'env = os.environ.copy()\nenv.get("MY_BITS")',
        'dict(os.environ).get("MY_BITS")',
        '[v for n, v in os.environ.items() if n.startswith("MY_")]',
    ],
)
def test_a_scan_of_the_environment_counts_the_names_that_the_code_spells(monkeypatch, code):
    write_files({"elsewhere": ""})
    monkeypatch.setenv("UNRELATED", str(Path("elsewhere").absolute()))
    found = trace(code)
    write_files({"elsewhere": "1"})
    monkeypatch.setenv("UNRELATED", "2")
    assert found.changed() == []
    monkeypatch.setenv("MY_BITS", "2")
    assert found.changed()


@needs_cc
@pytest.mark.parametrize("is_built", [False, True])
def test_a_library_that_is_built_when_missing_counts_with_its_sources(is_built):
    write_files({"k/src/act.c": "int a(void) { return 1; }", "k/other.c": ""})
    write_files({"k/build.sh": "cc -shared -fPIC src/act.c -o fast.so"})
    subprocess.run(["sh", "build.sh"] if is_built else ["true"], cwd="k", check=True)
    code = (
        'if not os.path.exists(HERE + "/fast.so"): subprocess.run(["sh", "build.sh"], cwd=HERE)\n'
    )
    found = trace(code + 'ctypes.CDLL(HERE + "/fast.so")')
    write_files({"k/other.c": "1"})
    assert found.changed() == []
    write_files({"k/src/act.c": "1"})
    assert found.changed()


def test_a_helper_with_the_name_of_an_imported_package_is_refused():
    write_files({"k/yaml.py": "act = 1"})
    trace("")
    with pytest.raises(EvalkitError, match="gets the installed package"):
        trace("try:\n    from yaml import act\nexcept ImportError: pass")


def test_a_folder_named_triton_hides_nothing(monkeypatch):
    Path("triton").mkdir()
    monkeypatch.chdir("triton")
    write_files({"k/a.txt": "1"})
    reader = 'eval(compile("lambda p: open(p).close()", "/envs/triton/lib/reader.py", "eval"))'
    found = trace(f"read = {reader}\nread(HERE + '/a' + '.txt')")
    assert str(Path("k/a.txt").absolute()) in found.files


@pytest.mark.skipif(not os.access("/dev/shm", os.W_OK), reason="no shared memory")
def test_a_project_in_shared_memory_is_tracked():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder, contextlib.chdir(folder):
        write_files({"k/impl.py": "1", "k/a.txt": "1"})
        found = trace("import impl\nopen(HERE + '/a.txt').close()")
    assert {f"{folder}/k/impl.py", f"{folder}/k/a.txt"} <= found.files.keys()
