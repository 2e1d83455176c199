import ast
import graphlib
import subprocess
import sys

import pytest
from support import ROOT, write_rows

# A part may import only those before it.
ORDER = [
    "swaps", "errors", "files", "masking", "text", "terminal", "usercode", "gate", "tags", "traits", "job", "scoring",
    "versions", "data", "migrations", "comparison", "store", "worker", "guards", "runtimes", "tasks", "trials", "probe",
    "measure", "check", "results", "config", "planning", "sweep", "approval", "search", "report", "workbench",
    "shipping", "api", "commands", "cli",
]  # fmt: skip


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield node.module
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_imports_point_one_way():
    for path in (ROOT / "evalkit").rglob("*.py"):
        own = path.relative_to(ROOT / "evalkit").parts[0].removesuffix(".py")
        for name in imports(path):
            if name.startswith("evalkit.") and not own.startswith("__"):
                assert ORDER.index(name.split(".")[1]) <= ORDER.index(own), f"{path}: {name}"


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
    """safetensors comes with transformers, and torchao is needed only by its own swap."""
    allowed = {"torch", "transformers", "safetensors", "torchao", "evalkit_kernels"}
    for path in (ROOT / "evalkit" / "swaps").glob("*.py"):
        others = {name for name in imports(path) if not name.startswith("evalkit.swaps.")}
        assert {name.split(".")[0] for name in others} <= allowed | sys.stdlib_module_names, path
