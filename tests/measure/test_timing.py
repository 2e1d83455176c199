"""Whole runs on a clock that only the models advance, so that every timing is known."""

import itertools
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from support import changed, results, run_here

from evalkit.measure.side import Side
from evalkit.runtimes.torch_model import TorchRuntime
from evalkit.tasks.classify import Classify


@pytest.fixture
def world(monkeypatch):
    """`seconds(side, number)` is the length of that scored call. `calls` lists their sides."""
    world = SimpleNamespace(now=0.0, queued=0.0, side=None, calls=[])
    forward, run = TorchRuntime.forward, Side.run

    def slow_forward(runtime, request):
        world.now += world.seconds(world.side, len(world.calls) - 1) if world.side else 0.001
        return forward(runtime, request)

    def noted_run(side, batch, timed, **options):
        world.side = "B" if side.variant.steps else "A"
        world.calls.append((world.side, batch.index))
        outcome = run(side, batch, timed)
        world.side = None
        return outcome

    monkeypatch.setattr(TorchRuntime, "forward", slow_forward)
    monkeypatch.setattr(Side, "run", noted_run)
    monkeypatch.setattr("evalkit.trials.clock.perf_counter", lambda: world.now)
    monkeypatch.setattr("evalkit.trials.clock._queued_seconds", lambda: world.queued)
    return world


@pytest.mark.parametrize(
    ("seconds", "verdict"), [(2.0, "APPROVED"), (2.99, "REJECTED"), (4.0, "REJECTED")]
)
def test_a_known_speedup_is_found_and_decides(sentiment, world, seconds, verdict):
    world.seconds = lambda side, _: 3.0 if side == "A" else seconds
    (row,) = run_here(*sentiment, "variant=gelu_tanh")
    assert row.speedup == pytest.approx(3 / seconds) and row.verdict == verdict
    assert row.speedup_low <= row.speedup <= row.speedup_high < 1.001 * row.speedup_low
    assert row.details["throughput"]["baseline"] == pytest.approx(8 / 3)


def test_the_order_cancels_a_drift_and_the_gain_of_going_second(sentiment, world):
    world.seconds = lambda _, number: (1 + number / 100) * (0.7 if number % 2 else 1)
    (row,) = run_here(*sentiment, "variant=gelu_tanh", "early_stop=false")
    assert "".join(side for side, _ in world.calls) == "ABBABAAB" * 3
    assert [index for _, index in world.calls] == [n // 2 for n in range(24)]
    assert row.speedup == pytest.approx(1) and row.verdict != "APPROVED"


def test_only_disturbed_pairs_are_timed_again_and_in_their_first_order(sentiment, world):
    disturbed = {2, 3, 8, 9, 12, 13}

    def seconds(side, number):
        world.queued += 5 * (number in disturbed)
        return (3 if side == "A" else 2) + 5 * (number in disturbed and side == "A")

    world.seconds = seconds
    (row,) = run_here(*sentiment, "variant=gelu_tanh")
    assert world.calls[24:] == [world.calls[number] for number in sorted(disturbed)]
    assert (row.speedup, row.verdict, row.samples) == (pytest.approx(1.5), "APPROVED", 96)
    pairs = results("out")[0].journal.read().seconds().tolist()
    assert [*itertools.chain(*pairs)] == pytest.approx([3, 2] * 12)


@pytest.mark.parametrize("resident", ["both", "one"])
def test_a_users_kernel_gains_nothing_from_inputs_that_it_has_seen(sentiment, world, resident):
    def seconds(side, number):
        is_first = world.calls.count(world.calls[number]) == 1
        is_disturbed = is_first and side == "A"
        world.queued += 0.5 * is_disturbed
        return 3 + 0.5 * is_disturbed if side == "A" else 3 if is_first else 0.1

    world.seconds = seconds
    Path("k.py").write_text("import torch\n\ndef f(x):\n    return torch.nn.functional.gelu(x)")
    kernel = "variant=custom", "variant.custom.kernel=k.py:f", "variant.custom.replaces=gelu"
    (row,) = run_here(*sentiment, *kernel, f"timing.resident={resident}", "early_stop=false")
    assert world.calls.count(("B", 0)) == 2 and row.speedup == pytest.approx(3 / 2.5), row.reason


def test_a_runaway_has_its_own_batch_timed_and_counts_for_its_share(sentiment, world, monkeypatch):
    read, late = Classify.read, 40

    def read_a_runaway(task, *arguments):
        is_late = world.calls[-1:] == [("B", late)]
        return [replace(prediction, runaway=is_late) for prediction in read(task, *arguments)]

    monkeypatch.setattr(Classify, "read", read_a_runaway)
    world.seconds = lambda side, number: (
        0.3 if side == "A" else 10 if world.calls[number][1] == late else 0.1
    )
    (row,) = run_here(*changed(sentiment, "variant=gelu_tanh", "batch_size=2", "timing.pairs=8"))
    timed = [pair["index"] for pair in results("out")[0].journal.read().pairs]
    assert timed == [0, 1, 2, 3, late, 4, 5, 6, 7]
    assert row.speedup == pytest.approx(48 * 0.3 / (47 * 0.1 + 10)) and row.verdict != "APPROVED"


@pytest.mark.parametrize(
    ("noise", "least", "pairs"), [(0.01, 1.02, 8), (0.01, 1.99, 24), (0.3, 1.02, 24)]
)
def test_slow_batches_are_timed_only_until_the_speed_is_clear(
    sentiment, world, noise, least, pairs
):
    world.seconds = lambda side, n: 10 if side == "A" else 5 * (1 + noise * (-1) ** (n // 2))
    keys = changed(sentiment, "variant=gelu_tanh", "batch_size=2")
    (row,) = run_here(*keys, f"min_speedup={least}")
    assert results("out")[0].journal.read().pair_count == pairs and row.samples == 96
    assert row.speedup == pytest.approx(2) and row.verdict == "APPROVED"
    (closer,) = run_here(*keys, "min_speedup=1.991")
    assert max(folder.journal.read().pair_count for folder in results("out")) == 24
    assert closer.verdict == ("APPROVED" if noise < 0.1 else "INCONCLUSIVE")


def test_timing_does_not_end_early_if_later_batches_are_slow(sentiment, world):
    def seconds(side, number):
        is_slow = world.calls[number][1] in range(10, 48, 6)
        return 10 if side == "A" else 50 if is_slow else 5

    world.seconds = seconds
    (row,) = run_here(*changed(sentiment, "variant=gelu_tanh", "batch_size=2"))
    assert results("out")[0].journal.read().pair_count == 24 and row.verdict != "APPROVED"
