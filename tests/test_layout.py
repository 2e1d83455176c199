import ast
import graphlib
import subprocess
import sys
from importlib import util
from pathlib import Path

import pytest
from support import HELPERS, ROOT, write_rows

# A part may import only those before it.
ORDER = [
    "swaps", "errors", "files", "masking", "text", "terminal", "usercode", "gate", "tags", "traits", "job", "scoring",
    "versions", "data", "migrations", "comparison", "store", "worker", "guards", "runtimes", "tasks", "trials", "probe", "quantizing",
    "measure", "check", "results", "config", "planning", "sweep", "approval", "search", "report", "workbench",
    "shipping", "api", "commands", "cli",
]  # fmt: skip
TESTS = ROOT / "tests"
TEST_CODE = [path for path in TESTS.rglob("*.py") if TESTS / "stored" not in path.parents]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield node.module
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_imports_point_one_way():
    for path in (ROOT / "evalkit").rglob("*.py"):
        part = path.relative_to(ROOT / "evalkit").parts[0].removesuffix(".py")
        for name in imports(path):
            if name.startswith("evalkit.") and not part.startswith("__"):
                assert ORDER.index(name.split(".")[1]) <= ORDER.index(part), f"{path}: {name}"


def test_no_modules_import_each_other():
    modules = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts): set(imports(path))
        for path in (ROOT / "evalkit").rglob("*.py")
    }
    assert "evalkit.cli" in graphlib.TopologicalSorter(modules).static_order()  # a cycle raises


def test_kernels_stand_alone_and_do_not_shadow_the_kernels_package():
    assert not (ROOT / "kernels" / "__init__.py").exists()
    for path in (ROOT / "kernels").rglob("*.py"):
        assert "evalkit" not in {name.split(".")[0] for name in imports(path)}


@pytest.mark.parametrize(
    "words",
    [
        ["--help"],
        ["list"],
        ["report", str(ROOT / "tests" / "stored" / "format-1"), "--budget=2pp"],
        ["compare", "a.jsonl", "b.jsonl", "--metric=bleu", "--rule=exact"],
    ],
)
def test_light_commands_do_not_import_torch(words):
    for name in ("a.jsonl", "b.jsonl"):
        write_rows(name, [{"id": 1, "reference": "a b c d e", "prediction": "a b c d e"}])
    script = (
        "import sys; sys.modules['torch'] = None; from evalkit.cli import main; sys.exit(main())"
    )
    done = subprocess.run([sys.executable, "-c", script, *words], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_the_swaps_can_ship_alone():
    """NumPy and safetensors come with transformers, and torchao is needed only by its own swap."""
    allowed = {"torch", "transformers", "numpy", "safetensors", "torchao", "evalkit_kernels"}
    for path in (ROOT / "evalkit" / "swaps").glob("*.py"):
        others = {name for name in imports(path) if not name.startswith("evalkit.swaps.")}
        assert {name.split(".")[0] for name in others} <= allowed | sys.stdlib_module_names, path


def test_tests_and_helpers_import_no_test_file_and_no_benchmark():
    forbidden = {"tests", "conftest", "benchmarks"}
    forbidden |= {path.stem for path in (ROOT / "benchmarks").glob("*.py")}
    forbidden |= {path.stem for path in TESTS.rglob("test_*.py")}
    for path in TEST_CODE:
        assert not forbidden & {name.split(".")[0] for name in imports(path) if name}, path


def test_each_test_folder_is_named_after_a_package_and_helpers_have_their_own():
    packages = {path.parent.name for path in (ROOT / "evalkit").glob("*/__init__.py")}
    folders = {TESTS, *(TESTS / name for name in (*packages, "evalkit_kernels", "gpu"))}
    for path in TEST_CODE:
        is_test = path.name.startswith("test_") or path.name == "conftest.py"
        assert path.parent in (folders if is_test else {HELPERS}), path


def test_no_test_folder_can_shadow_a_package():
    """transformers, for one, imports any package named `kernels` that it finds."""
    on_path = {Path(entry).resolve() for entry in sys.path}
    assert on_path & {path.parent.resolve() for path in TEST_CODE} == {HELPERS.resolve()}
    spec = util.find_spec("kernels")
    places = spec.submodule_search_locations if spec else []
    assert not any(TESTS in Path(place).parents for place in places)
