"""Holds `evalkit.Workbench`, on which `profile`, `try` and `mcp` are built."""

import contextlib
import os
import re
import shlex
import signal
import time
from collections.abc import Iterator
from dataclasses import asdict, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import pydantic

from evalkit.approval.approving import plan_approval
from evalkit.approval.checklist import find_policy
from evalkit.approval.outputs import RECORD, write_approval
from evalkit.config.loader import ConfigLoader
from evalkit.config.overrides import flatten_keys, parse_overrides
from evalkit.config.policy import read_policy
from evalkit.config.variants import expand_variants
from evalkit.errors import EvalkitError, JobError, UsageError
from evalkit.files import write_text
from evalkit.gate.decision import Criteria
from evalkit.job import UNCHANGED, Holdout, Variant
from evalkit.masking import mask_word
from evalkit.planning.plan import plan_trials, refuse_keys_of_others
from evalkit.report.approvals import render_summaries
from evalkit.results.row import Row
from evalkit.store.history import Attempts, note_searched
from evalkit.store.tries import ProfileRow, Tries, TryResult, read_sources, read_try_result
from evalkit.sweep.progress import Cancelled, Progress
from evalkit.sweep.prospects import Prospect
from evalkit.usercode.targets import target_files
from evalkit.workbench.judging import as_broken
from evalkit.workbench.submissions import Submission, find_unfinished, read_submissions
from evalkit.workbench.variables import READ_AT_START, StageRequest, describe_changes, find_changes
from evalkit.workbench.words import SELECTORS, as_words, is_about_candidate
from evalkit.worker.client import Worker, scratch_folder
from evalkit.worker.forecast import Forecast
from evalkit.worker.protocol import Arguments, Proxy

if TYPE_CHECKING:
    from evalkit.workbench.fork_server import ForkServer
    from evalkit.workbench.stages import Stages

_SERVICE = "evalkit.workbench.fork_server:ForkServer"
_OUT = "runs/tries"
_SHORTAGE = "no kernel can be approved yet: apart from the samples that tries practise on"
_FORECAST = pydantic.TypeAdapter(Forecast)
Kernel = str | os.PathLike[str] | None


class Workbench:
    """A loaded baseline on which to try kernels. It takes the keys of `evalkit run`."""

    def __init__(
        self,
        *,
        config_dir: str | None = None,
        config_name: str | None = None,
        progress: Progress | None = None,
        **keys: Any,
    ) -> None:
        self._progress, self._resources = progress or Progress(), contextlib.ExitStack()
        self._progress.begin("workbench", None)
        self._worker: Worker[ForkServer] | None = None
        self._loaded: dict[str, Any] = {}
        self._variables_read: list[str] = []
        self.set_keys(config_dir, config_name, **keys)

    def set_keys(self, config_dir: str | None, config_name: str | None, **keys: Any) -> None:
        """Change the keys. The model stays loaded if only the budget or a verdict rule changes."""
        words = as_words(dict(flatten_keys(keys)))
        self._words = [word for word in words if not is_about_candidate(word)]
        self._candidate_words = [word for word in words if is_about_candidate(word)]
        self._config_dir, self._config_name = config_dir, config_name
        self._plan()

    def __enter__(self) -> "Workbench":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._worker = None
        self._resources.close()

    def profile(self, starters: Kernel = None) -> list[ProfileRow]:
        """List what `replaces` can name, by its share of time. `starters` is a folder to fill."""
        self._load_if_needed()
        if shortage := self._describe_shortage():
            self._progress.warn(shortage)
        rows = [row.copy() for row in self._study["rows"]]
        for row in rows:
            del row["names"]
        if starters is not None:
            with self._baseline_stages() as stages:
                texts = stages.starters()
            for row, name, text in zip(rows, _starter_names(rows), texts, strict=True):
                row["starter"] = text and _write_unless_present(Path(starters, name), text)
        return rows

    def attempt(self, kernel: Kernel = None, **keys: Any) -> TryResult:
        """Try a kernel on the practice share. It takes replaces, include, exclude and variant."""
        words, variant = self._variant_words(kernel, keys), None
        with contextlib.suppress(_UnreadableError):  # a mistaken key is refused before any wait
            variant = self._read_variant(words)
        self._load_if_needed()
        start, (number, folder) = time.monotonic(), self._tries.claim()
        self._reported: dict[str, Any] = {"found": {}, "files": []}
        files = [Path(re.sub(r":\w+$", "", os.fspath(kernel))).resolve()] if kernel else []
        if variant:
            files += [file for target in variant.user_code for file in target_files(target)]
        sources = read_sources(files)
        try:
            steps = (variant or self._read_variant(words)).steps
            stages = self._stage_proxy(folder, "try.timeout", self._timeout, TryResult)
            result = stages.run_try(
                steps=steps,
                criteria=self._criteria(),
                shortage=self._describe_shortage(),
                builds=self._builds,
            )
        except JobError as error:
            failure = {"error": str(error), "details": error.details}
            result = as_broken(read_try_result(self._reported["found"] | failure))
        except _UnreadableError as error:
            result = as_broken(TryResult(error=str(error)))
        submit = None
        if result.status == "promising":
            submit = self._approve_command([*words, f"out={os.path.relpath(folder)}/verdict"])
        result = replace(
            result,
            number=number,
            variant=variant.label if variant else Path(kernel or "").name,
            seconds=round(time.monotonic() - start, 2),
            folder=str(folder),
            submit=submit,
        )
        # A helper that is not Python never ran, so only the traceback names it.
        in_traceback = re.findall(r"^/.*?\.py(?=:)", "\n".join(result.details), re.M)
        self._tries.write(result, read_sources([*self._reported["files"], *in_traceback]) | sources)
        return result

    def submit(self, kernel: Kernel = None, **keys: Any) -> Row:
        """Run `approve` on samples that no try has seen. `row.details["record"]` is its file."""
        variant = self._read_variant(words := self._variant_words(kernel, keys))
        out = find_unfinished(self._tries.path, variant) or self._tries.claim("submission-")[1]
        if self._worker and self._worker.is_running:
            with self._fork_server() as server:
                server.free_device()
        if policy := self._find_policy():
            self._progress.warn(f"{policy.name} sets the test, unless the keys have policy=none")
        sweeps = parse_overrides(self._approve_words(words)) | {"out": [str(out)]}
        loader = ConfigLoader(self._config_dir)
        command = self._approve_command([*words, f"out={out}"])
        pending = plan_approval(loader, sweeps, self._config_name, self._progress.warn)
        with self._progress:
            result, (row, *_) = pending.run(command, self._progress)
        write_approval(out, result.record, render_summaries(result))
        return replace(row, details=row.details | {"record": str(out / RECORD)})

    def history(self) -> list[TryResult]:
        """Return every try so far with these keys and this `out`, in order."""
        return self._tries.read()

    def submissions(self) -> list[Submission]:
        """Return every submission so far with these keys and this `out`, with its verdict."""
        return read_submissions(self._tries.path)

    def _criteria(self) -> Criteria:
        """Return what the next submission would have to meet."""
        share = self._attempts.share(self._attempts.next_number())
        return self._job.criteria.with_error_share(share)

    def _describe_shortage(self) -> str:
        """Say why not even an exact kernel could be approved, or nothing if it could."""
        forecast = _FORECAST.validate_python(self._study["forecast"])
        warnings = Prospect(self._job, self._criteria(), forecast, is_exact=True).data_warnings()
        return f"{_SHORTAGE}, {'; and '.join(warnings)}" if warnings else ""

    def _plan(self) -> None:
        """Plan the baseline's job on the practice share, from the current keys."""
        sweeps, loader = parse_overrides(self._words), ConfigLoader(self._config_dir)
        refuse_keys_of_others(sweeps, "try")
        sweeps.pop("policy", None)  # it bears on a submission alone
        sweeps["variant"] = [["none"]]
        plan = plan_trials(loader, sweeps, self._config_name, self._progress.warn)
        job = plan.jobs[0]
        if len(plan.jobs) > 1 or not job.swaps_one_model or job.baseline.has_user_code:
            raise UsageError("tries take one value for each key, and a baseline of built-in swaps")
        holdout = Holdout("search", plan.number("search.share", below=1))
        self._job = replace(job, variant=UNCHANGED, holdout=holdout)
        self._try_seconds, self._timeout = plan.number("try.seconds"), plan.number("try.timeout")
        self._out = plan.out if plan.values["out"] else Path(_OUT)
        self._tries = Tries(self._job, self._out)
        self._builds = str(Path(job.cache_dir, "tries", job.model.fingerprint, "torch_extensions"))
        self._attempts, self._stamps = Attempts([job], self._out), self._stat_inputs()

    def _stat_inputs(self) -> list[Any]:
        job, data = self._job, Path(self._job.data.source)
        files = [data, *data.rglob("*"), *Path(job.model.folder).glob("*")]
        files += [file for target in job.scoring_code for file in target_files(target)]
        if self._config_dir:
            files += Path(self._config_dir).glob("*.y*ml")
            files += Path(self._config_dir).glob("task/*.y*ml")
        files = [path for path in files if path.is_file() and self._tries.path not in path.parents]
        stats = {path: path.stat() for path in files}
        return sorted((path, s.st_mtime_ns, s.st_size, s.st_ino) for path, s in stats.items())

    def _load_if_needed(self) -> None:
        if self._stat_inputs() != self._stamps:  # the data, the weights or a config has changed
            self._plan()
        self._tries.path.mkdir(parents=True, exist_ok=True)
        wanted = asdict(self._job) | {"criteria": None, "files": self._stamps}
        if self._worker and (cause := self._why_reload(self._worker, wanted)):
            self._progress.say(cause)
            self.close()
        if not self._worker:
            self._load()
            self._loaded, self._studied_seconds = wanted, 0.0
        if self._studied_seconds != self._try_seconds:
            self._progress.say("Running the baseline on the practice share.")
            with self._baseline_stages() as stages:
                self._study = stages.study(seconds=self._try_seconds)
            self._variables_read = self._study["variables"]
            self._studied_seconds = self._try_seconds
            self._temporary_files = [*self._scratch.iterdir()]
        note_searched(self._job, self._out, self._study["sample_hashes"])

    def _why_reload(self, worker: Worker[Any], wanted: dict[str, Any]) -> str | None:
        if not worker.is_running:
            return "The process that held the model was killed."
        if not all(path.exists() for path in self._temporary_files):
            return "The temporary folder was cleaned."
        read = self._variables_read  # by the user's own task or metric
        if names := [
            name
            for name in find_changes(self._environment, os.environ)
            if READ_AT_START.fullmatch(name) or any(fnmatchcase(name, glob) for glob in read)
        ]:
            return describe_changes(names)
        changed = [key for key in wanted if wanted[key] != self._loaded[key]]
        return f"This differs from the last try in its {changed[0]}." if changed else None

    def _load(self) -> None:
        self._progress.say(f"Loading {self._job.model.name}.")
        self._scratch = scratch = self._resources.enter_context(scratch_folder())
        self._environment, self._temporary_files = dict(os.environ), [scratch]
        # The first lets torch look for a GPU without starting CUDA.
        variables = {"PYTORCH_NVML_BASED_CUDA_CHECK": "1", "TORCH_EXTENSIONS_DIR": self._builds}
        self._worker = Worker(_SERVICE, scratch, self._on_event, self._job.model.device, variables)
        self._resources.callback(self._worker.stop)
        with self._fork_server(is_loading=True) as server:
            server.open(job=self._job)

    @contextlib.contextmanager
    def _baseline_stages(self) -> Iterator["Stages"]:
        """Yield the stages for work without a candidate, whose failure is the command's own."""
        try:
            yield self._stage_proxy(self._tries.path, "timeout", self._job.timeout)
        except JobError as error:
            raise EvalkitError(f"{error} (log: {self._tries.path / 'log.txt'})") from None

    def _stage_proxy(self, folder: Path, key: str, seconds: float, returns: Any = Any) -> "Stages":
        """Return a proxy of `Stages` that runs each call in a new process, logging to `folder`."""

        def forward(method: str, arguments: Arguments) -> Any:
            variables = find_changes(self._environment, os.environ)
            request = StageRequest(method, arguments, str(Path.cwd()), variables)
            with self._fork_server() as server:
                log = folder / "log.txt"
                reply = server.forward(request=request, log=log, seconds=seconds, key=key)
            if "error" not in reply:
                return _rounded(reply["answer"]) if returns is TryResult else reply["answer"]
            if self._progress.is_cancelled():
                raise Cancelled
            raise JobError(reply["error"], details=reply["details"])

        return cast("Stages", Proxy(forward, returns))

    @contextlib.contextmanager
    def _fork_server(self, is_loading: bool = False) -> Iterator["ForkServer"]:
        assert self._worker is not None
        log, self._is_loading = self._tries.path / "log.txt", is_loading
        try:
            yield self._worker.remote(log, self._job.timeout)
        except BaseException as error:
            self.close()  # it may still be at work on this request
            if isinstance(error, JobError):
                raise EvalkitError(f"{error} (log: {log})") from None
            raise

    def _on_event(self, **event: Any) -> None:
        if self._progress.is_cancelled():
            if self._is_loading or not self._worker:
                raise Cancelled
            self._worker.send_signal(signal.SIGUSR2)  # it ends the try, and keeps the model
        elif event.keys() & {"found", "files"}:
            self._reported |= _rounded(event)
        elif "waiting_for" in event:
            self._progress.update(**event)

    def _variant_words(self, kernel: Kernel, keys: dict[str, Any]) -> list[str]:
        """Return the key=value words of `run` that name this candidate."""
        given = self._candidate_words + as_words(dict(flatten_keys(keys)))
        for word in given:
            if not is_about_candidate(word):
                takes = f"{', '.join(SELECTORS)} and variant"
                raise UsageError(f"{word} is for the whole workbench: a try takes {takes}")
        options = dict(word.split("=", 1) for word in given if not word.endswith("=null"))
        options = {f"variant.custom.{k}" if k in SELECTORS else k: v for k, v in options.items()}
        stack = options.pop("variant", "")
        if kernel is not None:
            options = {"variant.custom.kernel": os.fspath(kernel)} | options
            stack = stack if "custom" in re.split(r"\W", stack) else f"custom+{stack}".rstrip("+")
        if stack in ("", "none"):
            raise UsageError("name a kernel to try, such as my_mlp.py:ModelNew, or a variant=")
        return as_words({"variant": stack} | options)

    def _read_variant(self, words: list[str]) -> Variant:
        sweeps = parse_overrides(words)
        options = {key.partition(".")[2]: values for key, values in sweeps.items() if "." in key}
        try:
            loader = ConfigLoader(self._config_dir)
            variants = expand_variants(loader, sweeps["variant"], options, {})
        except UsageError:
            raise
        except EvalkitError as error:
            raise _UnreadableError(str(error)) from None
        if len(variants) > 1 or not variants[0].steps or variants[0].checkpoint:
            raise UsageError(
                "a try takes one variant, made of swaps: judge others by `evalkit run`"
            )
        return variants[0]

    def _approve_words(self, words: list[str]) -> list[str]:
        """Put before `words` the workbench's own keys that `approve` and the policy accept."""
        kept = [word for word in self._words if not word.startswith(("out=", "try.", "search."))]
        if policy := self._find_policy():
            specs = read_policy(policy)[1].values()
            keys = ((word, word.partition("=")[0]) for word in kept)
            kept = [w for w, key in keys if key == "policy" or all(s.allows(key) for s in specs)]
        return kept + words

    def _find_policy(self) -> Path | None:
        loader = ConfigLoader(self._config_dir)
        return find_policy(loader, parse_overrides(self._words), self._config_name)

    def _approve_command(self, words: list[str]) -> str:
        flags = {"--config-dir": self._config_dir, "--config-name": self._config_name}
        given = [f"{flag}={value}" for flag, value in flags.items() if value]
        keys = map(mask_word, self._approve_words(words))
        return shlex.join(["evalkit", "approve", *given, *keys])


class _UnreadableError(EvalkitError):
    """A kernel's file is missing, or is not Python. That is a broken try, and ends no loop."""


def _write_unless_present(path: Path, text: str) -> str:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if not (path.exists() and path.stat().st_size):  # it may hold the user's work by now
            write_text(path, text)
    except OSError as error:
        raise EvalkitError(
            f"{path} cannot be written ({error.strerror}): mend that, or name another folder"
        ) from None
    return str(path)


def _starter_names(rows: list[ProfileRow]) -> list[str]:
    """Name each row's starter, with its weights' size where a class has several rows."""
    # In lower case, as the file of `linear` must differ from that of `Linear`.
    kinds, names = [row["replaces"].lower() for row in rows], list[str]()
    for row, kind in zip(rows, kinds, strict=True):
        needs_size = row["weights"] and kinds.count(kind) > 1
        size = "x".join(map(str, row["weights"][0])) if needs_size else ""
        name = f"{row['replaces']}_{size}".rstrip("_") + "_kernel"
        names.append(f"{name}_{len(names)}.py" if f"{name}.py" in names else f"{name}.py")
    return names


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _rounded(inner) for key, inner in value.items()}
    return float(f"{value:.4g}") if isinstance(value, float) else value
