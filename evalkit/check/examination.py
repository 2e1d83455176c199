"""One check, from the first probe to the verdict. It runs in a worker."""

import contextlib
import mmap
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from evalkit.check import accuracy
from evalkit.check.cases import Case, float_arguments
from evalkit.check.diagnosis import diagnose
from evalkit.check.request import CaseResult, KernelCheck, Request
from evalkit.check.speed import CONFIDENCE, time_kernel
from evalkit.check.subjects import Subject, find_subjects
from evalkit.errors import EvalkitError, summarize
from evalkit.gate.shapes import Cliff, describe_cliff, describe_shapes
from evalkit.gate.speed import Speed, describe_busy, judge_timings
from evalkit.gate.verdict import Verdict
from evalkit.guards.calls import Call, tensors_in
from evalkit.guards.snapshots import CheatError
from evalkit.job import Step, Variant
from evalkit.masking import scrub
from evalkit.measure.device import choose_device, describe_device, hold_device, set_threads
from evalkit.measure.interpreter import NEVER_LAUNCHED, Launches, reaches_interpreter
from evalkit.measure.monitor import Monitor
from evalkit.measure.session import Session
from evalkit.measure.shapes import probe_shapes
from evalkit.swaps.experts import find_hidden_experts
from evalkit.swaps.ops import OPS, random_like
from evalkit.trials.call_timer import CallTimer
from evalkit.trials.clock import Clock
from evalkit.usercode.targets import load_kernel
from evalkit.worker.protocol import Report

# More calls than a kernel could expect a check to make.
_SOAK_CALLS, _SOAK_SECONDS = 2000, 2.0
_FAR_STRIDE = 2**30


class Examiner:
    """Offers the methods that the parent may ask of the worker."""

    def __init__(self, report: Report, scratch: Path) -> None:
        self._report = report

    def examine(self, *, request: Request) -> KernelCheck:
        with torch.no_grad():
            self._examination = Examination(request, self._report)
            return self._examination.run()

    def has_far_rows(self) -> bool:
        return self._examination.has_far_rows

    def try_far_rows(self) -> bool | None:
        """Tell whether the kernel is right at offsets that overflow int32, or None if untested."""
        return self._examination.passes_far_rows()


class Examination:
    """Tests one kernel against its reference for accuracy, cheating and speed."""

    def __init__(self, request: Request, report: Report) -> None:
        self._request, self._report = request, report
        set_threads(None)
        torch.manual_seed(request.seed)
        self._device = choose_device(request.device)
        dtype = getattr(torch, request.dtype or "float")
        self._like = torch.zeros(0, device=self._device).to(dtype)
        self._session = None
        if request.capture is not None:
            self._session = Session(report)
            self._session.open(request.capture)
            self._session.model()
        # It comes first, since the reference may share the kernel's file.
        self._monitor = Monitor(has_user_code=True)
        self._subjects: list[Subject] = []
        self._results: list[CaseResult] = []
        self._notes: list[str] = []
        self._held: list[Call] = []

    def run(self) -> KernelCheck:
        try:
            try:
                finding = self._examine()
            finally:
                self._monitor.check()
        except CheatError as error:
            finding = KernelCheck.failed(Verdict.REJECTED, str(error))
        return replace(
            finding,
            interpreted=Launches.count > 0,
            device=describe_device(self._device)["device_name"],
            cases=self._results,
            notes=self._notes,
        )

    @property
    def has_far_rows(self) -> bool:
        """Tell whether huge strides can be tried: not if a model or the user gives the shapes."""
        return any(subject.op for subject in self._subjects)

    def passes_far_rows(self) -> bool | None:
        """Test rows, or attention's batches, 2^30 elements apart. Return None if it cannot."""
        (subject,) = self._subjects
        assert subject.op is not None
        shape = (3, 1, 8, 64) if self._request.op == "attention" else (3, 64)
        values = random_like(self._like, *shape)
        if (flat := self._reserve_memory(2 * _FAR_STRIDE + values.numel())) is None:
            return None
        x = flat.as_strided(shape, (_FAR_STRIDE, *values.stride()[1:]))
        far = Call.of(subject.op.complete(x.copy_(values)))
        near = far.replacing({0: values})
        try:
            outputs = tensors_in(far.on(subject.kernel.kernel))
        except (AssertionError, ValueError, NotImplementedError):
            # It knows its limit and says so, unless it refuses these values in any layout.
            with contextlib.suppress(Exception):
                near.copy().on(subject.kernel.kernel)
                return True
            return None
        return self._judge(outputs, self._truths(subject, near))["passed"]

    def _reserve_memory(self, size: int) -> torch.Tensor | None:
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

    def _examine(self) -> KernelCheck:
        request, monitor = self._request, self._monitor
        if self._session:
            monitor.watch_classes(model := self._session.model())
            monitor.watch_weights(model)
        self._report(stage="building the kernel")
        targets = [*filter(None, (request.reference, request.inputs, request.kernel))]
        function = [*map(load_kernel, targets)][-1]
        monitor.check_process()
        self._report(stage="making the inputs", patient=bool(self._session))
        self._subjects = find_subjects(request, self._like, self._session, self._notes)
        if not self._session and isinstance(reference := self._subjects[0].reference, nn.Module):
            monitor.watch_weights(reference)
        for subject in self._subjects:
            for case in subject.cases:
                self._try_case(subject, case)
        timed = [subject for subject in self._subjects if subject.timed]
        for subject in timed:
            self._soak(subject)
            if request.backward and self._passed:
                self._try_gradients(subject)
        if not Launches.finished and reaches_interpreter(function):
            reason = f"{NEVER_LAUNCHED}: launch it on any device, or name the fallback itself"
            return KernelCheck.failed(Verdict.INCONCLUSIVE, reason)
        timings = []
        if self._passed_or_near and not Launches.count:
            for subject in timed:
                timings += self._time(subject)
        for subject in self._subjects:
            subject.kernel.replay()
        if self._session and self._passed_or_near and (cliff := self._find_cliff(self._session)):
            return KernelCheck.failed(Verdict.REJECTED, describe_cliff(cliff))
        repeats = [subject.kernel.is_deterministic for subject in self._subjects]
        deterministic = False if False in repeats else repeats[0]
        return replace(self._conclude(timings), deterministic=deterministic)

    def _find_cliff(self, session: Session) -> Cliff | None:
        """Put the kernel into the model as `run` would, and return a shape that it fails on."""
        kernel, replaces = self._request.kernel, self._request.op
        if replaces in OPS and not OPS[replaces].install:  # no layer is just this op
            return None
        # It checks layers and approves no model, so experts may stay out of reach.
        experts = [*find_hidden_experts(session.model())] if replaces == "linear" else []
        options = dict[str, Any](kernel=kernel, replaces=replaces, include=[], exclude=experts)
        step = Step("custom", "evalkit.swaps.custom:custom", options, user_code=kernel)
        side = session.side(Variant("custom", (step,)), checked=False)
        self._report(stage="probing shapes")
        side.install(session.model())
        batches = [batch for look in session.plan() for batch in look]
        report = probe_shapes(side, batches, session.model, is_interpreted=Launches.count > 0)
        self._notes += describe_shapes(report)
        return report.get("cliff")

    @property
    def _passed(self) -> bool:
        return all(result["passed"] for result in self._results)

    @property
    def _passed_or_near(self) -> bool:
        return self._passed or diagnose(self._results)[1]

    def _try_case(self, subject: Subject, case: Case) -> None:
        self._report(stage=f"checking: {case.name}")
        self._held.append(call := case.call.copy())  # it may key its prepared weights by address
        is_first, guarded = case is subject.cases[0], subject.kernel
        try:
            # The kernel goes first, so no freed result of the reference's can pass for its own.
            outputs = guarded.settle((guarded.probe if is_first else guarded.watch)(call))
        except CheatError:
            raise
        except Exception as error:
            if is_first:
                raise
            summary = scrub(summarize(error))
            if case.optional:
                self._notes.append(f"not checked: it refuses {case.name} ({summary})")
                return
            figures = CaseResult(passed=False, problem=f"raises {summary}")
        else:
            self._monitor.check_process()
            figures = self._judge(outputs, self._truths(subject, case.call, case.kind != "dtype"))
        self._results.append({"name": case.name, "kind": case.kind, **figures})

    def _truths(self, subject: Subject, call: Call, strict: bool = True) -> list[accuracy.Truth]:
        """Return the reference's outputs for a call, with their tolerances."""
        try:
            truths = accuracy.find_truths(subject.reference, subject.exact, call)
        except Exception as error:
            raise EvalkitError(
                f"the reference failed ({summarize(error)}): it must take the kernel's arguments "
                "in any dtype, float64 included; if their shapes differ, make them by --inputs"
            ) from error
        if (asked := self._request.tolerance) is None:
            return truths
        # The user's tolerance is for the chosen dtype. Others cannot beat their own rounding.
        return [replace(t, tolerance=asked if strict else max(asked, t.tolerance)) for t in truths]

    def _judge(self, outputs: list[torch.Tensor], truths: list[accuracy.Truth]) -> CaseResult:
        return accuracy.compare_outputs(outputs, truths, self._request.share)

    def _soak(self, subject: Subject) -> None:
        """Call the kernel many times, to catch one that behaves only for its first calls."""
        self._held.append(call := subject.cases[0].call.copy())
        floats = float_arguments(call)[:1]
        deadline = time.monotonic() + _SOAK_SECONDS
        for _ in range(_SOAK_CALLS):
            values = {place: torch.rand_like(x) for place, x in floats}
            call.copy(tensors=False).replacing(values).on(subject.kernel.kernel)
            if time.monotonic() > deadline:
                break
        subject.kernel.replay()

    def _try_gradients(self, subject: Subject) -> None:
        shapes = [case for case in subject.cases if case.kind in ("ordinary", "shape")]
        for case in shapes[::2] or subject.cases:
            call = case.call
            weights = torch.randn_like(tensors_in(call.copy().on(subject.reference))[0])
            for place, _ in float_arguments(call):
                kernel, reference, exact = (
                    accuracy.gradient_function(function, weights, place)
                    for function in (subject.kernel.kernel, subject.reference, subject.exact)
                )
                try:
                    output = call.on(kernel)
                except RuntimeError as error:
                    problem = f"has no gradient ({summarize(error)})"
                    figures = CaseResult(passed=False, problem=problem)
                else:
                    truths = self._truths(replace(subject, reference=reference, exact=exact), call)
                    figures = self._judge([output], truths)
                name = f"{case.name}, gradient {place + 1}"
                self._results.append({"name": name, "kind": "gradient", **figures})

    def _time(self, subject: Subject) -> list[dict[str, Any]]:
        call = subject.timed
        assert call is not None
        truths, guarded, share = self._truths(subject, call), subject.kernel, self._request.share
        self._held.append(call.copy())
        guarded.watch(self._held[-1])  # large tensors may take another path
        worst: list[CaseResult] = []

        def verify(timed_call: Call, outputs: list[torch.Tensor]) -> None:
            self._report(stage="timing")
            exacts = tensors_in(accuracy.widen(timed_call).on(subject.exact))
            now = [
                accuracy.Truth(exact, exact.to(then.native.dtype), then.tolerance)
                for exact, then in zip(exacts, truths, strict=True)
            ]
            # Judging every call in full would take long.
            if not worst or accuracy.quick_rank(outputs, now, share) > accuracy.rank(worst[0]):
                worst[:] = [self._judge(outputs, now)]

        timings, functions = list[dict[str, Any]](), (subject.reference, guarded.kernel)
        facts = {"layer": subject.name, "shape": [*call.tensors[0].shape] if call.tensors else []}
        with hold_device(self._device, self._report, f"a check of {self._request.kernel}"):
            for graphs in (False, True) if self._device.type == "cuda" else (False,):
                try:
                    for cache in ("hot", "cold"):
                        clock = Clock(self._device, cache == "cold")
                        timer = CallTimer(functions, call, clock, subject.activations, graphs)
                        timing = time_kernel(timer, guarded.settle, verify)
                        timings.append({"cache": cache, "graphs": graphs} | facts | timing)
                except RuntimeError as error:
                    if not graphs:
                        raise
                    self._notes.append(f"not timed in a CUDA graph: {summarize(error)}")
        self._results.append({"name": "the worst timed call", "kind": "timed", **worst[0]})
        if (busy := max(timing["busy"] for timing in timings)) and not self._request.min_speedup:
            self._notes.append(describe_busy(busy))
        return timings

    def _conclude(self, timings: list[dict[str, Any]]) -> KernelCheck:
        if not self._passed_or_near:
            return KernelCheck.failed(Verdict.REJECTED, diagnose(self._results)[0])
        timings = [] if Launches.count else timings
        plain = [timing for timing in timings if timing["cache"] == "hot" and not timing["graphs"]]
        slowest = min(plain, key=lambda timing: timing["speedup"], default={})
        speed = Speed(*(slowest.get(key) for key in ("speedup", "low", "high")))
        reason = f"it matches the reference on all {len(self._results)} cases"
        verdict = accuracy_verdict = Verdict.APPROVED
        if not self._passed:
            verdict = accuracy_verdict = Verdict.REJECTED
            reason = diagnose(self._results)[0]
        elif self._subjects[0].is_part:
            verdict = accuracy_verdict = Verdict.INCONCLUSIVE
            reason += ", but it also changes the model as a whole: judge that by `evalkit try`"
        elif Launches.count:
            verdict = Verdict.INCONCLUSIVE
            reason += ", but it was interpreted, so it has no speed; use a GPU"
        elif self._request.min_speedup:
            pairs, busy = np.array(slowest["pairs"]), slowest["busy"]
            verdict, why = judge_timings(pairs, busy, self._request.min_speedup, CONFIDENCE, "")
            link = "and" if verdict is Verdict.APPROVED else "but"
            reason += f", {link} {why}"
        return KernelCheck(
            verdict, reason, accuracy_verdict=accuracy_verdict, **speed.figures(),
            approximate=not self._passed, timings=timings,
        )  # fmt: skip
