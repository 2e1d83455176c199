"""`evalkit check`."""

import argparse
import math
import re
import shlex
import shutil
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from evalkit.check.request import KernelCheck, Request
from evalkit.config.loader import ConfigLoader
from evalkit.data.sources import DEMO
from evalkit.errors import Blame, JobError, UsageError
from evalkit.files import default_cache_dir, digest
from evalkit.gate.verdict import EXIT_CODES, Verdict
from evalkit.job import Job
from evalkit.planning.checkpoints import guess_task
from evalkit.planning.plan import plan_jobs
from evalkit.report.check import check_json, render_check
from evalkit.sweep.progress import Progress
from evalkit.terminal import show
from evalkit.text import printable
from evalkit.usercode.targets import absolute_target, source_hash
from evalkit.worker.client import Worker, scratch_folder

if TYPE_CHECKING:
    from evalkit.check.examination import Examiner

_SERVICE = "evalkit.check.examination:Examiner"
_WAIVER = "add --skip-far-rows if your tensors never reach 2^31 elements"
_FAR_ROWS = {
    Verdict.REJECTED: f"it fails on rows 2^30 elements apart: use int64 offsets, or {_WAIVER}",
    Verdict.INCONCLUSIVE: f"rows 2^30 elements apart could not be tried: free memory, or {_WAIVER}",
}


def main(arguments: argparse.Namespace) -> int:
    request = _read_request(arguments)
    checked = _examine(request, arguments.timeout, arguments.skip_far_rows)
    if checked.approximate:
        checked = replace(checked, next_command=_suggest_run_command(arguments, request))
    if arguments.format == "json":
        print(check_json(checked))
    else:
        show(render_check(checked))
    return EXIT_CODES[checked.verdict]


def _read_request(arguments: argparse.Namespace) -> Request:
    is_problem = arguments.kernel.endswith((".py", ":Model", ":ModelNew"))
    if not (arguments.op or arguments.reference or arguments.model or is_problem):
        raise UsageError("say what the kernel computes: --op gelu, or --reference file.py:name")
    if not 0 < arguments.share <= 1:
        raise UsageError(f"--share {arguments.share:g} must lie between 0 and 1, such as 0.99")
    for name in ("tolerance", "min_speedup", "timeout"):
        if not 0 <= (getattr(arguments, name) or 0) < math.inf:
            raise UsageError(f"--{name.replace('_', '-')} must be a number, and not negative")
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", arguments.device):
        raise UsageError(f"--device {arguments.device} is unknown: choose auto, cpu or cuda[:N]")
    if (arguments.data or arguments.task) and not arguments.model:
        raise UsageError("--data and --task give a model its inputs: add --model")
    sizes = [re.fullmatch(r"(\w+)=([0-9]+)", text) for text in arguments.set]
    if not all(sizes):
        raise UsageError("--set takes a size and a whole number, as in --set batch_size=4")
    targets: dict[str, Any] = {}
    for name, default in (("kernel", "ModelNew"), ("reference", "Model"), ("inputs", "get_inputs")):
        target = getattr(arguments, name)
        targets[name] = target and absolute_target(target, [Path.cwd()], default)
        if target:
            source_hash(targets[name])  # finds a missing module or a syntax error at once
    same = ("op", "device", "dtype", "tolerance", "share", "backward", "min_speedup", "seed")
    options: dict[str, Any] = {name: getattr(arguments, name) for name in same}
    options["sizes"] = {size[1]: int(size[2]) for size in sizes if size}
    return Request(**targets, **options, capture=_plan_capture_job(arguments))


def _plan_capture_job(arguments: argparse.Namespace) -> Job | None:
    """Plan a small job on `--model`, from which the kernel's real inputs are captured."""
    if not arguments.model:
        return None
    loader = ConfigLoader()
    keys = {name: [getattr(arguments, name)] for name in ("model", "device", "seed")}
    keys["data"] = [arguments.data or DEMO]
    keys["task"] = [arguments.task or guess_task(arguments.model, loader.architectures())]
    keys |= {"dtype": [arguments.dtype or "float32"], "limit": [3], "ignore_columns": ["*"]}
    if "reference" in loader.option("task", keys["task"][0]).get("columns", {}):
        keys["reference"] = ["baseline"]  # no labels are needed
    return plan_jobs(loader, keys).jobs[0]


def _examine(request: Request, timeout: float, skip_far_rows: bool) -> KernelCheck:
    with scratch_folder() as scratch, Progress() as progress:
        progress.begin(Path(request.kernel).name, None)
        worker: Worker[Examiner] = Worker(_SERVICE, scratch, progress.update, request.device)
        examiner = worker.remote(log := scratch / "log.txt", timeout)
        try:
            checked = worker.remote(log, timeout, KernelCheck).examine(request=request)
            if skip_far_rows or not examiner.has_far_rows():
                return checked.with_note("not checked: offsets past 2^31 elements")
            return _with_far_rows(checked, examiner)
        except JobError as error:
            details = error.details + _keep_log(log, request.kernel)
            return replace(KernelCheck.failed(Verdict.ERROR, str(error)), details=details)
        finally:
            worker.stop()


def _with_far_rows(checked: KernelCheck, examiner: "Examiner") -> KernelCheck:
    """Try rows that lie far apart. This comes last, as a wild offset may end the worker."""
    try:
        passed = checked.accuracy_verdict is not Verdict.APPROVED or examiner.try_far_rows()
    except JobError as error:
        passed = False if error.blame is Blame.VARIANT else None
    if passed:
        return checked
    verdict = Verdict.INCONCLUSIVE if passed is None else Verdict.REJECTED
    if checked.verdict is not Verdict.REJECTED:
        checked = replace(checked, verdict=verdict, reason=_FAR_ROWS[verdict])
    return replace(checked, accuracy_verdict=verdict)


def _keep_log(log: Path, kernel: str) -> list[str]:
    """Copy the log to the cache, which keeps each kernel's latest, and return a line naming it."""
    kept = Path(default_cache_dir(), "logs", f"check-{digest(kernel)[:10]}.txt")
    try:
        kept.parent.mkdir(parents=True, exist_ok=True)
        return [f"log: {shutil.copyfile(log, kept)}"]
    except OSError:
        return []


def _suggest_run_command(arguments: argparse.Namespace, request: Request) -> str | None:
    if arguments.op == "softmax" or not (arguments.op or request.capture):  # no layer is just that
        return None
    words = ["evalkit", "run"]
    if job := request.capture:
        data = arguments.data or DEMO
        words += [f"task={job.task.name}", f"model={arguments.model}", f"data={data}"]
    elif arguments.op in ("silu", "rmsnorm"):  # the demo's Whisper has neither
        words += ["task=perplexity", "model=HuggingFaceTB/SmolLM2-135M", "data=YOUR_TEXT.txt"]
    words += ["variant=custom", f"variant.custom.kernel={arguments.kernel}"]
    if arguments.op:
        words.append(f"variant.custom.replaces={arguments.op}")
    return printable(shlex.join(words))
