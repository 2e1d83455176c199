"""One check, from the first probe to the verdict. It runs in a worker."""

import contextlib
import mmap
import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import pydantic
import torch

from evalkit.check import accuracy
from evalkit.check.cases import Case, copy_layout, make_cases
from evalkit.check.diagnosis import Result, diagnose
from evalkit.check.request import Finding, Request
from evalkit.check.speed import CONFIDENCE, time_kernel
from evalkit.errors import EvalkitError, summarize
from evalkit.gate.speed import Speed, describe_busy, judge_timings
from evalkit.gate.verdict import Verdict
from evalkit.guards.probes import Guarded
from evalkit.guards.snapshots import CheatError, ProcessSnapshot
from evalkit.measure.device import choose_device, describe_device, hold_device, set_threads
from evalkit.measure.events import Report
from evalkit.measure.interpreter import (
    NEVER_LAUNCHED,
    Launches,
    reaches_interpreter,
    watch_interpreter,
)
from evalkit.swaps.ops import OPS, Arguments, op_like, random_like
from evalkit.usercode.targets import load_kernel, use_imports_of

# More calls than a kernel could expect a check to make.
_SOAK_CALLS, _SOAK_SECONDS = 2000, 2.0
_FAR_STRIDE = 2**30


class Examiner:
    """What the parent may ask of the worker."""

    def __init__(self, report: Report, scratch: Path) -> None:
        self._report = report

    def examine(self, request: dict[str, Any]) -> dict[str, Any]:
        with torch.no_grad():
            asked = pydantic.TypeAdapter(Request).validate_python(request)
            self._examination = Examination(asked, self._report)
            return asdict(self._examination.run())

    def try_far_rows(self) -> bool | None:
        return self._examination.reaches_far_rows()


class Examination:
    def __init__(self, request: Request, report: Report) -> None:
        self._request, self._report = request, report
        set_threads(None)
        torch.manual_seed(request.seed)
        self._device = choose_device(request.device)
        self._like = torch.zeros(0, device=self._device).to(
            getattr(torch, request.dtype or "float")
        )
        watch_interpreter()
        self._snapshot = ProcessSnapshot()  # first: the reference may share the kernel's file
        reference = load_kernel(request.reference) if request.reference else None
        op = OPS[request.op] if request.op else op_like(reference)  # type: ignore[arg-type]
        self._op = replace(op, reference=reference or op.reference)
        halves = [] if request.dtype else [torch.float16, torch.bfloat16]
        self._cases = make_cases(request.op, self._op, self._like, halves)
        if request.capture is not None and request.op is not None:
            from evalkit.check.capture import capture_cases

            report(stage="capturing the model's tensors", patient=True)
            self._cases += capture_cases(request.capture, request.op, report)
        self._results: list[Result] = []
        self._notes: list[str] = []
        self._held: list[Arguments] = []

    def run(self) -> Finding:
        try:
            try:
                finding = self._examine()
            finally:
                self._snapshot.check()
        except CheatError as error:
            finding = Finding(Verdict.REJECTED, str(error), Verdict.REJECTED)
        return replace(
            finding,
            interpreted=Launches.count > 0,
            device=describe_device(self._device)["device_name"],
            cases=self._results,
            notes=self._notes,
        )

    def reaches_far_rows(self) -> bool | None:
        """Rows, or attention's batches, 2^30 elements apart. None if they cannot be tried."""
        shape = (3, 1, 8, 64) if self._request.op == "attention" else (3, 64)
        values = random_like(self._like, *shape)
        if (flat := self._far_memory(2 * _FAR_STRIDE + values.numel())) is None:
            return None
        x = flat.as_strided(shape, (_FAR_STRIDE, *values.stride()[1:]))
        arguments = self._op.complete(x.copy_(values))
        try:
            output = self._kernel.kernel(*arguments)
        except (AssertionError, ValueError, NotImplementedError):
            # It knows its limit and says so, unless it refuses these values in any layout.
            with contextlib.suppress(Exception):
                self._kernel.kernel(values.clone(), *arguments[1:])
                return True
            return None
        return self._judge(output, self._truth((values, *arguments[1:])), strict=True)["passed"]

    def _far_memory(self, size: int) -> torch.Tensor | None:
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | getattr(mmap, "MAP_NORESERVE", 0x4000)
        try:
            if self._device.type != "cpu":
                return self._like.new_empty(size)
            # Mapped and never touched. As much again lies before it, so that a wrapped offset
            # reads zeros and does not crash.
            memory = mmap.mmap(-1, 2 * size * self._like.element_size(), flags)
        except (OSError, torch.OutOfMemoryError):
            return None
        return torch.frombuffer(memory, dtype=self._like.dtype)[size:]

    def _examine(self) -> Finding:
        function = load_kernel(self._request.kernel)
        use_imports_of(filter(None, (self._request.reference, self._request.kernel)))
        self._snapshot.check()
        if self._request.op and self._op.install:
            self._op.check_signature(function, self._request.op)
        self._kernel = Guarded(function)
        for case in self._cases:
            self._try(case)
        self._soak()
        if self._request.backward and self._passed:
            self._try_gradients()
        if not Launches.finished and reaches_interpreter(function):
            reason = f"{NEVER_LAUNCHED}: launch it on any device, or name the fallback itself"
            return Finding(Verdict.INCONCLUSIVE, reason, Verdict.INCONCLUSIVE)
        timings = self._time() if self._passed_or_near and not Launches.count else []
        self._kernel.replay()
        return replace(self._conclude(timings), deterministic=self._kernel.is_deterministic)

    @property
    def _passed(self) -> bool:
        return all(result["passed"] for result in self._results)

    @property
    def _passed_or_near(self) -> bool:
        return self._passed or diagnose(self._results)[1]

    def _try(self, case: Case) -> None:
        self._report(stage=f"checking: {case.name}")
        own = tuple(map(copy_layout, case.arguments))
        self._held.append(own)  # a kernel may key its prepared weights by address
        try:
            # The kernel goes first, so no freed result of the reference's can pass for its own.
            output = (self._kernel.watch if self._results else self._kernel.probe)(own)
        except CheatError:
            raise
        except Exception as error:
            if case.kind == "ordinary":
                raise
            if case.optional:
                self._notes.append(f"not checked: it refuses {case.name} ({summarize(error)})")
                return
            figures = {"passed": False, "problem": f"raises {summarize(error)}"}
        else:
            if not isinstance(output, torch.Tensor):
                raise EvalkitError(f"it returns a {type(output).__name__}: return one tensor")
            output = output.clone()
            self._snapshot.check()
            figures = self._judge(output, self._truth(case.arguments), case.kind != "dtype")
        self._results.append({"name": case.name, "kind": case.kind} | figures)

    def _truth(self, arguments: Arguments) -> accuracy.Truth:
        try:
            return accuracy.find_truth(self._op.reference, arguments)
        except Exception as error:
            raise EvalkitError(
                f"the reference failed ({summarize(error)}): it must take the kernel's arguments "
                "in any dtype, float64 included, and return one tensor"
            ) from error

    def _judge(self, output: torch.Tensor, truth: accuracy.Truth, strict: bool) -> Result:
        """The user's tolerance is for the chosen dtype. Others cannot beat their own rounding."""
        asked = self._request.tolerance
        tolerance = asked if asked is not None and strict else max(asked or 0, truth.tolerance)
        return accuracy.compare(output, truth, tolerance, self._request.share)

    def _soak(self) -> None:
        x, *rest = self._held[0]
        deadline = time.monotonic() + _SOAK_SECONDS
        for _ in range(_SOAK_CALLS):
            self._kernel.kernel(torch.randn_like(x), *rest)
            if time.monotonic() > deadline:
                break
        self._kernel.replay()

    def _try_gradients(self) -> None:
        first_shapes = [case for case in self._cases if case.kind in ("ordinary", "shape")][::2]
        for case in first_shapes:
            weights = torch.randn_like(self._op.reference(*case.arguments))
            for position in (i for i, a in enumerate(case.arguments) if accuracy.is_float(a)):
                ours, theirs = (
                    accuracy.gradient_function(function, weights, position)
                    for function in (self._kernel.kernel, self._op.reference)
                )
                try:
                    output = ours(*case.arguments)
                except RuntimeError as error:
                    figures = {"passed": False, "problem": f"has no gradient ({summarize(error)})"}
                else:
                    figures = self._judge(output, accuracy.find_truth(theirs, case.arguments), True)
                name = f"{case.name}, gradient {position + 1}"
                self._results.append({"name": name, "kind": "gradient"} | figures)

    def _time(self) -> list[dict[str, Any]]:
        real = [case.arguments for case in self._cases if case.kind == "model"]
        arguments = max(real, key=lambda own: own[0].numel(), default=None)
        arguments = arguments or self._op.complete(random_like(self._like, *self._op.timed_shape))
        tolerance = self._request.tolerance or self._truth(arguments).tolerance
        self._held.append(tuple(map(copy_layout, arguments)))
        self._kernel.watch(self._held[-1])  # large tensors may take another path
        # The worst call so far: whether it fails, its largest error, and its figures.
        worst: tuple[tuple[bool, float], Result] = (False, -1.0), {}

        def verify(own: Arguments, output: torch.Tensor) -> None:
            nonlocal worst
            self._report(stage="timing")
            exact = self._op.reference(*accuracy.in_float64(own))
            truth = accuracy.Truth(exact, exact.to(own[0].dtype), tolerance)
            rank = True, torch.inf
            if (output.shape, output.dtype) == (exact.shape, own[0].dtype):
                errors = accuracy.row_errors(output, exact)
                within, largest = float((errors <= tolerance).double().mean()), float(errors.max())
                rank = within < self._request.share or largest == torch.inf, largest
            if rank > worst[0]:  # judging every call in full would take long
                worst = rank, self._judge(output, truth, True)

        timings = []
        with hold_device(self._device, self._report, f"a check of {self._request.kernel}"):
            for graphs in (False, True) if self._device.type == "cuda" else (False,):
                try:
                    timings += [
                        time_kernel(self._kernel, self._op, arguments, c, graphs, verify)
                        for c in ("hot", "cold")
                    ]
                except RuntimeError as error:
                    if not graphs:
                        raise
                    self._notes.append(f"not timed in a CUDA graph: {summarize(error)}")
        self._results.append({"name": "the worst timed call", "kind": "timed"} | worst[1])
        if (busy := max(timing["busy"] for timing in timings)) and not self._request.min_speedup:
            self._notes.append(describe_busy(busy))
        return timings

    def _conclude(self, timings: list[dict[str, Any]]) -> Finding:
        if not self._passed_or_near:
            return Finding(Verdict.REJECTED, diagnose(self._results)[0], Verdict.REJECTED)
        timings = [] if Launches.count else timings
        speed = (
            Speed(*(timings[0][key] for key in ("speedup", "low", "high"))) if timings else Speed()
        )
        reason = f"it matches the reference on all {len(self._results)} cases"
        verdict = accuracy_verdict = Verdict.APPROVED
        if not self._passed:
            verdict = accuracy_verdict = Verdict.REJECTED
            reason = diagnose(self._results)[0]
        elif Launches.count:
            verdict = Verdict.INCONCLUSIVE
            reason += ", but it was interpreted, so it has no speed; use a GPU"
        elif self._request.min_speedup:
            pairs, busy = np.array(timings[0]["pairs"]), timings[0]["busy"]
            verdict, why = judge_timings(pairs, busy, self._request.min_speedup, CONFIDENCE, "")
            link = "and" if verdict is Verdict.APPROVED else "but"
            reason += f", {link} {why}"
        return Finding(
            verdict, reason, accuracy_verdict, speed.speedup, speed.low, speed.high,
            approximate=not self._passed, timings=timings,
        )  # fmt: skip
