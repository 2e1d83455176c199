"""A harness grader may run a model's text as code only with `allow_code`."""

from pathlib import Path

import pytest
import trained
import yaml
from support import run_here, write_rows

GRADERS = """\
import ast, collections, os, subprocess, threading

def scored(run):
    def grade(doc, results):
        try:
            run("open('ran', 'w').close()" if results[0] else "")
        except BaseException:
            pass
        return {"right": float(results[0].strip() == doc["target"])}
    return grade

def in_thread(text):
    thread = threading.Thread(target=scored(exec), args=({"target": ""}, [text]))
    thread.start()
    thread.join()

def by_sympy(text):
    from sympy.parsing.sympy_parser import parse_expr
    parse_expr(text)

def without_code(text):
    import grader_helper
    collections.namedtuple("Pair", "a b")(ast.literal_eval(repr(text)), grader_helper.ONE)
    open("ran", "w").close()

evaluates, parses, threads, reads = map(scored, [eval, by_sympy, in_thread, without_code])
spawns = scored(lambda text: subprocess.run(["touch", "ran"]))
shells = scored(lambda text: os.system("touch ran"))
"""


def keys_of(grader, trained_keys):
    rows = [{"input": f"Question: {q} Answer:", "target": a} for q, a in trained.RECITALS[:8]]
    task = {
        "task": "graded",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(write_rows("rows.jsonl", rows))}},
        "test_split": "test",
        "doc_to_text": "input",
        "doc_to_target": "{{target}}",
        "generation_kwargs": {"until": ["."], "max_gen_toks": 20},
        "metric_list": [{"metric": "right", "aggregation": "mean", "higher_is_better": True}],
    }
    Path("graders.py").write_text(GRADERS)
    Path("graded.yaml").write_text(
        f"{yaml.safe_dump(task)}process_results: !function graders.{grader}\n"
    )
    model = next(key for key in trained_keys("generate") if key.startswith("model="))
    return [model, "task=lm_eval:graded", "include_path=.", "timing.enabled=false", "variant=none"]


@pytest.mark.parametrize("grader", ["evaluates", "parses", "threads", "spawns", "shells"])
def test_a_grader_that_runs_code_is_stopped_until_it_is_allowed(trained_keys, grader):
    keys = keys_of(grader, trained_keys)
    (row,) = run_here(*keys)
    assert row.verdict == "ERROR" and "add allow_code=graded" in row.reason
    assert not Path("ran").exists()
    (row,) = run_here(*keys, "allow_code=graded")
    assert row.value == 100 and Path("ran").exists(), row.reason


def test_a_grader_may_import_and_read_literals(trained_keys, monkeypatch):
    Path("grader_helper.py").write_text("ONE = eval('1')\n")
    monkeypatch.syspath_prepend(".")
    (row,) = run_here(*keys_of("reads", trained_keys))
    assert row.value == 100 and Path("ran").exists(), row.reason
