"""`evalkit search`."""

import argparse
import shlex
from dataclasses import replace

from rich.text import Text

from evalkit.approval.approving import plan_checks
from evalkit.approval.checklist import choose_checks
from evalkit.config.loader import ConfigLoader
from evalkit.config.overrides import Sweeps, parse_overrides
from evalkit.errors import UsageError, suggest
from evalkit.gate.verdict import Verdict
from evalkit.job import UNCHANGED, Holdout, Job, Variant
from evalkit.planning.plan import compose_plan, plan_trials, refuse_keys_of_others
from evalkit.report.searches import advise_without_winner, describe_winner, render_frontier
from evalkit.report.table import render_table
from evalkit.search.moves import role_of
from evalkit.search.race import FINALISTS
from evalkit.search.search import GOALS, Search
from evalkit.sweep.forecast import brief, print_briefing
from evalkit.sweep.progress import Progress
from evalkit.sweep.workers import start_workers
from evalkit.terminal import note_lines, show, wrap
from evalkit.text import format_duration, printable
from evalkit.traits import built_in_variants

# A search runs in this process, even if a config names a launcher.
_HERE: Sweeps = {"hydra/launcher": ["basic"]}
# Tried unless the command sets them.
_OPTIONS: Sweeps = {
    "merge_silence.stride": [8, 16, 32],
    "merge_silence.margin": [1.0, 0.3],
    "merge_tokens.share": [0.2, 0.35],
    "int8.smoothing": [None, 0.5],
    "shortlist.smoothing": [0.5],
    "drop_layers.part": ["block", "attention", "mlp"],
    "fast_exp.degree": [1],
}
# Whoever asks only for a size needs no speedup, unless a policy does.
_ANY_SPEED: Sweeps = {"min_speedup": [0]}
_FOR_SIZE: Sweeps = {"variant": [["gptq"]], "variant.gptq.bits": [4, 8]}


def main(arguments: argparse.Namespace) -> int:
    sweeps, loader = parse_overrides(arguments.keys), ConfigLoader(arguments.config_dir)
    refuse_keys_of_others(sweeps, "search")
    if any(len(values) > 1 for key, values in sweeps.items() if key.partition(".")[0] != "variant"):
        raise UsageError("search sweeps variants only: give every other key one value")
    progress = Progress()
    config_name = arguments.config_name
    tuning = {k: sweeps.pop(k) for k in [*sweeps] if k.partition(".")[0] in ("search", "variant")}
    checklist = choose_checks(loader, sweeps | {"variant": [["none"]]}, config_name)
    checklist = replace(checklist, keys={n: keys | _HERE for n, keys in checklist.keys.items()})
    loader, tuned = checklist.loader, checklist.keys[checklist.tuned]
    sweeps = {key: values for key, values in tuned.items() if key != "variant"} | tuning
    values = compose_plan(loader, _without_variants(sweeps), config_name).values
    if (goal := str(values["search"]["goal"])) not in GOALS:
        raise UsageError(f"search.goal={goal} is unknown: {suggest(goal, GOALS)}")
    if goal == "size" and values["min_speedup"] == "auto" and not checklist.specs:
        sweeps |= _ANY_SPEED
        checklist = replace(checklist, keys=checklist.keys | {checklist.tuned: tuned | _ANY_SPEED})
    plain = plan_trials(loader, _without_variants(sweeps), config_name, progress.warn)
    job = plain.jobs[0]
    jobs = _compose_ingredients(goal, job, sweeps, loader, config_name)
    if len(plain.jobs) > 1 or not all(j.swaps_one_model for j in jobs):
        raise UsageError("search tries swaps on one model: give no sweep, checkpoint or runtime")
    if goal == "speed" and not job.timing.enabled:
        raise UsageError("search must time its swaps: leave out timing.enabled")
    share = plain.number("search.share", below=1)
    job = replace(job, variant=UNCHANGED, holdout=Holdout(search_share=share))
    variants = [j.variant for j in jobs if j.variant.steps]
    ingredients = [v for v in variants if role_of(v) != "lossless"]  # every mix has it
    command, minutes = plain.command("search", arguments.words), plain.number("search.minutes")
    held_out = replace(job, variant=Variant("mix", ingredients[0].steps if ingredients else ()))
    held_out = replace(held_out, holdout=replace(job.holdout, part="confirm"))
    duration = (
        f"That is the part for confirming: the search keeps {share:.0%} apart to tune on, and "
        f"takes about {format_duration(60 * minutes)} (search.minutes)."
    )
    if arguments.plan:
        return print_briefing(replace(plain, jobs=[held_out]), 1 / FINALISTS, progress, duration)
    checks = plan_checks(checklist, progress.warn).plan.jobs if checklist.policy else [job]
    search = Search(
        goal, job, ingredients, minutes, plain.out, command, progress, checklist, checks
    )
    with progress.resumable(command):
        with start_workers(progress) as workers:
            brief([held_out], 1 / FINALISTS, workers, progress, False, duration, ingredients).say(
                progress
            )
        summary, rows, winner = search.run()
    lines = [render_frontier(summary)]
    if rows:
        lines += [Text("CONFIRMED on samples that the search never saw", "bold")]
        lines += [render_table(rows, arguments.details), Text()]
    if winner:
        file, record = (printable(shlex.quote(str(p))) for p in (winner.file, winner.record))
        lines += [Text(f"Winner: {file}", "bold green"), Text(f"Its record: {record}")]
        lines += wrap(describe_winner(summary), "", "")
        if winner.approval.verdict is Verdict.APPROVED:
            use = "Use it as variant=FILE, by evalkit.apply, or by evalkit export."
            lines += wrap(
                f"Serve it: llama-server -m {file}" if job.baseline.is_gguf else use, "", ""
            )
        else:  # the policy asks for other devices too
            lines += note_lines([f"Before it ships: {winner.approval.reason}."])
    else:
        advice = advise_without_winner(summary)
        lines += wrap(f"Nothing passed, so there is no winner. {advice}", "", "bold yellow")
    if goal == "size":
        again = f"With out={shlex.quote(str(plain.out))}, another budget or max_size is quick."
        lines += wrap(again, "", "dim")
    show(Text("\n").join(lines))
    return int(any(row.verdict is Verdict.ERROR for row in rows))


def _without_variants(sweeps: Sweeps) -> Sweeps:
    others = {key: values for key, values in sweeps.items() if not key.startswith("variant.")}
    return others | {"variant": [["none"]]}


def _compose_ingredients(
    goal: str, plain: Job, sweeps: Sweeps, loader: ConfigLoader, config_name: str | None
) -> list[Job]:
    """Return a job for each variant to mix. A GGUF file's types need none."""
    if plain.baseline.is_gguf:
        if goal != "size" or any(key.partition(".")[0] == "variant" for key in sweeps):
            raise UsageError(
                "a GGUF baseline is searched for size: set search.goal=size, and give no variant"
            )
        return []
    if goal == "size" and (
        sweeps.get("variant", [["gptq"]]) != [["gptq"]] or "variant.gptq.include" in sweeps
    ):
        raise UsageError(
            "search.goal=size takes only gptq, and chooses its layers: leave those out"
        )
    asked = _FOR_SIZE | sweeps if goal == "size" else _with_ingredients(sweeps, loader)
    return compose_plan(loader, asked, config_name).jobs


def _with_ingredients(sweeps: Sweeps, loader: ConfigLoader) -> Sweeps:
    """Add what to mix: every variant that needs nothing more, unless `variant=` names some."""
    given = {key.split(".")[1] for key in sweeps if "." in key}
    left_out = {
        variant.name
        for variant in built_in_variants().values()
        if variant.traits.kind != "swap"
        or variant.traits.stops_loops
        or variant.traits.simulates
        or (variant.traits.code and variant.name not in given)
    }
    stacks = sweeps.get("variant") or [[n] for n in loader.files("variant") if n not in left_out]
    alone = {
        stack[0] for stack in stacks if len(stack) == 1 and not loader.is_users("variant", stack[0])
    }
    options = {f"variant.{k}": v for k, v in _OPTIONS.items() if k.partition(".")[0] in alone}
    return options | sweeps | {"variant": stacks}
