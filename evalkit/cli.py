"""The command line. It imports a subcommand only to run it."""

import argparse
import importlib
import io
import os
import sys
from typing import Any

from evalkit.errors import EvalkitError
from evalkit.text import print_error, printable

_RUN_EXAMPLES = """\
examples:
  evalkit run                                       the demo, on built-in synthetic speech
  evalkit run task=asr model=openai/whisper-tiny data=LibriSpeech/test-clean \\
      variant=int8,merge_silence+int8 budget=1pp limit=400 out=runs/first
  evalkit run model=openai/whisper-tiny data=calls/ reference=openai/whisper-small \\
      variant=int8+lossless budget=1pp --plan
  evalkit run task=lm_eval:gsm8k model=M shots=5 chat=true variant=int8
  evalkit run suite=llm-quick model=M variant=int8_weights,int4,kv_cache
  evalkit run variant=drop_layers 'variant.drop_layers.layers=[1],[2]'
  evalkit run variant=int8,relu timing.enabled=false hydra/launcher=joblib

common keys:
  task, model, data   what to run: a task, a Hub id or a folder, and a file or a folder
  suite               in their place, several checks and one decision: a name or a file
  variant             what to try; variant.NAME.OPTION=VALUE sets its options
  budget              the allowed loss, such as 1pp or 2%
  limit, batch_size   how many samples, and how many at a time
  out                 where results go

Commas sweep, and + stacks variants. The same command with the same out resumes.
`evalkit list` shows the tasks, the variants, the suites and every key.
"""

_SEARCH_EXAMPLES = """\
examples:
  evalkit search model=openai/whisper-tiny data=LibriSpeech/test-clean budget=2pp out=runs/fast
  evalkit search task=sst2 budget=3pp search.minutes=10 variant=int8,drop_layers
  evalkit search task=chat model=./my-llm data=chats.jsonl baseline=f16.gguf search.goal=size

It takes the keys of `run`. variant= names what to mix: by default, all of `evalkit list`.
search.goal=size chooses each tensor's bits, and with a GGUF baseline it writes winner.gguf.
"""

_EXPLAIN_EXAMPLES = """\
examples:
  evalkit explain task=perplexity model=openai-community/gpt2 data=book.txt variant=int8

It takes the keys of `run`, for one variant, and explain.tolerance=0.01.
"""

_APPROVE_EXAMPLES = """\
examples:
  evalkit approve task=sst2 data=reviews.csv variant=int8 budget=2pp out=runs/gate
  evalkit approve variant=fast.yaml policy=policy.yaml out=runs/gate
  evalkit approve suite=llm model=M variant=int4 out=runs/gate

It takes the keys of `run`, for one variant, and writes approval.json, summary.md and junit.xml.
If the project has a policy.yaml, that sets the test, unless policy=none is given.
Exits 0 for APPROVED, 3 for REJECTED, 4 for INCONCLUSIVE and 1 for an error.
"""

_PROFILE_EXAMPLES = """\
examples:
  evalkit profile task=sst2 data=reviews.csv budget=2pp --starters mine

It takes the keys of `run`. Give `try` the same ones, and it finds the model loaded.
"""

_TRY_EXAMPLES = """\
examples:
  evalkit try mine/FFN_kernel.py task=sst2 data=reviews.csv budget=2pp
  evalkit try my_gelu.py:gelu task=sst2 data=reviews.csv replaces=gelu exclude=layer.5 --format json

It takes a kernel, the keys of `run`, and replaces=, include= and exclude=. variant=int8 stacks a
built-in one. The answer is no verdict: for that, run the `approve` command that it prints.
Exits 1 if the kernel is broken, and otherwise 0.
"""

_MCP_EXAMPLES = """\
examples:
  evalkit mcp task=sst2 data=reviews.csv budget=2pp

It takes the keys of `run`, and speaks the Model Context Protocol on stdin and stdout.
"""

_VERIFY_EXAMPLES = """\
examples:
  evalkit verify approval.json
  evalkit verify approval.json --allow-unchecked weights,data --output junit.xml

Exits as `approve` did, 4 if something is not here to be checked, 5 if the record is stale, and 1 if
it was edited.
"""

_MERGE_EXAMPLES = """\
examples:
  evalkit merge runs/cpu/approval.json runs/gpu/approval.json --output approval.json
"""

_EXPORT_EXAMPLES = """\
examples:
  evalkit export runs/gate/approval.json --output shipped
  evalkit export runs/fast/winner.yaml --output shipped
  evalkit export int8+lossless model=./my-model --output shipped
  evalkit export runs/gate/approval.json --format compressed-tensors --output packed

Its keys are model, revision, dtype, device, attention, backend, trust_remote_code, model_args.NAME
and variant.NAME.OPTION. A record or a search's winner brings its own, and must follow the project's
policy.yaml unless policy=none is given.
"""

_REPORT_EXAMPLES = """\
examples:
  evalkit report runs/first runs/second --output report.html
  evalkit report runs --filter verdict=APPROVED --filter 'model=*whisper*' --sort loss
"""

_CHECK_EXAMPLES = """\
examples:
  evalkit check my_gelu.py:gelu --op gelu
  evalkit check my_mlp.py:ModelNew --op LlamaMLP --model HuggingFaceTB/SmolLM2-135M
  evalkit check solution.py --reference level1/36_RMSNorm_.py --set batch_size=2
  evalkit check fused.py:swiglu --reference fused.py:slow --tolerance 1e-4 --share 0.99

Exits 0 for APPROVED, 3 for REJECTED, 4 for INCONCLUSIVE and 1 for an error.
"""

_COMPARE_EXAMPLES = """\
examples:
  evalkit compare fp32.csv whisper-cpp.csv --metric wer --budget 1pp
  evalkit compare before/samples_piqa.jsonl after/samples_piqa.jsonl

Each file is a table with id, reference, prediction and perhaps group, or an lm-eval sample log.
Exits 0 for APPROVED, 3 for REJECTED, 4 for INCONCLUSIVE and 1 for an error.
"""


def main(argv: list[str] | None = None) -> int:
    words = sys.argv[1:] if argv is None else argv
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    arguments = _parse(words)
    try:
        return int(importlib.import_module(f"evalkit.commands.{arguments.command}").main(arguments))
    except EvalkitError as error:
        print_error(str(error))
        return error.exit_code
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        print_error(f"{place}{error.strerror or error}")
        return 1
    except KeyboardInterrupt:
        return 130


def _parse(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="evalkit",
        description="Is a lossy kernel really faster, and is the model still good enough?",
    )
    parser.add_argument("--version", action=_ShowVersion, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    _add_measuring(commands)
    _add_kernel_loop(commands)
    _add_records(commands)
    _add_export(commands)
    _add_report(commands)
    _add_check(commands)
    _add_compare(commands)
    _add_list(commands)
    if not words:
        parser.print_help()
        parser.exit(2)
    arguments, extra = parser.parse_known_args(words)
    # Flags may stand between keys.
    if extra and ("keys" not in arguments or any(word.startswith("-") for word in extra)):
        hint = "keys are written as in task=generate, with no dashes"
        if "keys" not in arguments:
            hint = "it takes flags written as --name VALUE, and no keys"
        hint += f" (see evalkit {arguments.command} --help)"
        parser.error(f"unrecognized arguments: {printable(' '.join(extra))}: {hint}")
    if "keys" in arguments:
        arguments.keys += extra
    arguments.words = words[1:]
    return arguments


def _command(commands: Any, name: str, summary: str, examples: str) -> Any:
    """Add a subcommand whose help shows the examples before the flags."""
    style, text = argparse.RawDescriptionHelpFormatter, f"{summary.capitalize()}.\n\n{examples}"
    return commands.add_parser(name, help=summary, description=text, formatter_class=style)


def _add_measuring(commands: Any) -> None:
    run = _keyed(commands, "run", "measure variants against the baseline", _RUN_EXAMPLES)
    run.add_argument("-m", "--multirun", action="store_true", help="optional: commas always sweep")
    summary = "find the fastest mix of variants within the budget"
    search = _keyed(commands, "search", summary, _SEARCH_EXAMPLES)
    explain = _keyed(commands, "explain", "show where a variant's loss arises", _EXPLAIN_EXAMPLES)
    explain.add_argument("--format", choices=["table", "json"], default="table")
    summary = "gate one variant, and write a record to commit"
    for command in (run, search, _keyed(commands, "approve", summary, _APPROVE_EXAMPLES)):
        _add_details(command)
        plan = "say what the data can prove and how long it takes, and stop"
        command.add_argument("--plan", action="store_true", help=plan)


def _add_kernel_loop(commands: Any) -> None:
    profile = _keyed(commands, "profile", "show which layers take the time", _PROFILE_EXAMPLES)
    profile.add_argument("--starters", metavar="DIR", help="write a kernel file for each row")
    try_ = _keyed(commands, "try", "test a kernel in seconds, on practice data", _TRY_EXAMPLES)
    try_.add_argument("--stop", action="store_true", help="unload the model, and do no more")
    for command in (profile, try_):
        command.add_argument("--format", choices=["table", "json"], default="table")
        keep = "how long the model stays loaded after this command (600)"
        command.add_argument("--keep", type=float, default=600, metavar="SECONDS", help=keep)
    _keyed(commands, "mcp", "serve profile, try, submit and history to an agent", _MCP_EXAMPLES)


def _keyed(commands: Any, name: str, summary: str, examples: str) -> Any:
    """Add a subcommand that takes KEY=VALUE settings and a config."""
    command = _command(commands, name, summary, examples)
    command.add_argument("keys", nargs="*", metavar="KEY=VALUE")
    _add_config_dir(command)
    command.add_argument("--config-name", "-cn", metavar="NAME", help="a config in that folder")
    return command


def _add_details(command: Any) -> None:
    command.add_argument("--details", action="store_true", help="show the worst samples and more")


def _add_records(commands: Any) -> None:
    summary = "check that a record still holds"
    add = _command(commands, "verify", summary, _VERIFY_EXAMPLES).add_argument
    many: dict[str, Any] = {"action": "append", "default": []}
    add("record", metavar="RECORD", help="an approval.json, or a search's winner.yaml")
    add("--strict", action="store_true", help="download the Hub data that a check needs")
    add("--allow-unchecked", metavar="KINDS", help="may be absent: weights, data or both", **many)
    _add_project(add)
    add("--device", metavar="KIND", help="it must have passed on this, such as H100", **many)
    add("--look-in", metavar="DIR", help="holds files that the checkout lacks", **many)
    add("--format", choices=["table", "md", "json", "junit"])
    add("--output", metavar="FILE", help="write here; its suffix sets the format")
    summary = "join the records of several machines"
    add = _command(commands, "merge", summary, _MERGE_EXAMPLES).add_argument
    add("records", nargs="+", metavar="RECORD")
    add("--output", required=True, metavar="FILE", help="the merged record")
    _add_project(add)


def _add_export(commands: Any) -> None:
    summary = "write a folder that loads the changed model without evalkit"
    export = _command(commands, "export", summary, _EXPORT_EXAMPLES)
    export.add_argument("variant", metavar="VARIANT_OR_RECORD")
    export.add_argument("keys", nargs="*", metavar="KEY=VALUE")
    export.add_argument("--output", required=True, metavar="DIR", help="a new or empty folder")
    export.add_argument(
        "--format",
        choices=["python", "compressed-tensors"],
        default="python",
        help="code that applies the variant, or a checkpoint of packed weights for vLLM",
    )
    export.add_argument(
        "--allow-files",
        nargs="+",
        action="extend",
        default=[],
        metavar="FILE",
        help="copy these too, though they are hidden, private or look like secrets",
    )
    _add_config_dir(export)


def _add_project(add: Any) -> None:
    add("--project", metavar="DIR", help="by default, the git checkout that you stand in")
    add("--policy", metavar="FILE", help="demand this one, or none, and not the project's own")


def _add_report(commands: Any) -> None:
    summary = "show stored results, or judge them again"
    report = _command(commands, "report", summary, _REPORT_EXAMPLES)
    report.add_argument("folders", nargs="+", metavar="DIR", help="the out of a run, or of many")
    report.add_argument("--format", choices=["table", "md", "csv", "json", "html", "junit"])
    report.add_argument("--output", metavar="FILE", help="write here; its suffix sets the format")
    orders = ["speedup", "loss", "size", "memory", "variant", "verdict"]
    report.add_argument("--sort", choices=orders)
    report.add_argument(
        "--filter", action="append", default=[], metavar="KEY=GLOB", help="keep only such rows"
    )
    report.add_argument("--budget", help="judge the stored counts against this, such as 0.5pp")
    _add_details(report)


def _add_check(commands: Any) -> None:
    check = _command(commands, "check", "test one kernel against its reference", _CHECK_EXAMPLES)
    add = check.add_argument
    add("kernel", metavar="KERNEL", help="file.py:name, a KernelBench file, or a dotted path")
    add(
        "--op",
        metavar="NAME",
        help="gelu, silu, relu, softmax, layernorm, rmsnorm, linear, conv1d, conv2d or attention; "
        "with --model, also any class or function of that model",
    )
    add("--reference", metavar="FILE.py:NAME", help="your own, or a KernelBench problem's file")
    add("--inputs", metavar="FILE.py:NAME", help="a function that returns a list of arguments")
    add("--set", action="append", default=[], metavar="SIZE=N", help="resize a KernelBench problem")
    add("--model", help="check on the calls that this model makes, as it runs on --data")
    add("--data", help="by default, the demo's clips or their text")
    add("--task", help="the task that runs --model; by default, the one that fits it")
    add("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    add("--dtype", choices=["float32", "float16", "bfloat16"], help="check this one only")
    add("--tolerance", type=float, help="the relative L2 error allowed in a row")
    add("--share", type=float, default=1.0, help="the share of rows that must be within it")
    add("--backward", action="store_true", help="check gradients too")
    add("--min-speedup", type=float, help="let speed decide too")
    add("--skip-far-rows", action="store_true", help="its tensors never reach 2^31 elements")
    add("--seed", type=int, default=0)
    add("--timeout", type=float, default=300, help="seconds that one step may take")
    add("--format", choices=["table", "json"], default="table")


def _add_compare(commands: Any) -> None:
    summary = "judge predictions made by any other runtime"
    add = _command(commands, "compare", summary, _COMPARE_EXAMPLES).add_argument
    add("baseline", metavar="BASELINE")
    add("variant", metavar="VARIANT")
    add(
        "--metric",
        help="accuracy or macro_f1 for classes; wer, cer, exact_match, f1, bleu or chrf for text; "
        "or any that a sample log holds",
    )
    add(
        "--better",
        choices=["higher", "lower"],
        help="for a log's metric that evalkit does not know",
    )
    add("--filter", metavar="NAME", help="judge this filter of a log, and not all of them")
    for part in ("id", "reference", "prediction", "group"):
        add(f"--{part}-column", metavar="NAME", help="or BASELINE_NAME,VARIANT_NAME")
    add("--references", metavar="TABLE", help="take the references from it, by their ids")
    add("--skip-bad-rows", action="store_true", help="leave them out, and show their count")
    add("--budget", help="the allowed loss: 1pp by default, or 2%% for perplexity")
    add("--rule", choices=["confident", "exact"], default="confident")
    add("--confidence", type=float, default=0.95)
    add("--groups", choices=["sampled", "fixed"], default="sampled", help="fixed: no others matter")
    add("--stop-loops", action="store_true", help="the variant has a loop guard, or cannot loop")
    add("--max-new-tokens", type=int, default=448, metavar="N", help="how far a loop can run")
    add("--encoding", default="utf-8", help="of files with no byte-order mark, such as cp1252")
    add("--normalizer", choices=["general", "whisper_english", "answer", "squad", "none"])
    add("--format", choices=["table", "json"], default="table")


def _add_list(commands: Any) -> None:
    examples = "examples:\n  evalkit list\n  evalkit list --config-dir mine"
    _add_config_dir(_command(commands, "list", "show the tasks, variants and keys", examples))


def _add_config_dir(command: Any) -> None:
    command.add_argument("--config-dir", "-cd", metavar="DIR", help="your own YAML files")


class _ShowVersion(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from importlib import metadata

        print(f"evalkit {metadata.version('kernel-evalkit')}")
        parser.exit()
