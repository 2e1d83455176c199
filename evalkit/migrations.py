"""Reads what formats 1 and 2 stored. Each upgrade changes parsed JSON in place."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

from evalkit.data.textfile import read_text
from evalkit.files import digest, read_json
from evalkit.job import SIDES, Draw, Holdout, Job, Provenance, Step, Variant
from evalkit.versions import parts_used

Stored = dict[str, Any]

_RENAMED = {
    "blind": "trivial_score",
    "doubt": "inconclusive_reason",
    "edition": "dependency_revision",
    "occasion": "run_id",
    "origins": "provenances",
}
# Format 1 pinned all built-in swaps by one hash. This is the one that it was released with.
_FORMAT_1_SWAPS = ("evalkit's kernel library", "3549f2496a7bdbbc927659b63e19281c")


def upgrade_job(job: Stored) -> None:
    _rename_keys(job)
    for side in job.keys() & {*SIDES}:
        _upgrade_side(job[side])
    for part, kind in (("draw", Draw), ("holdout", Holdout)):
        names = job["data"].keys() & {field.name for field in fields(kind)}
        job.setdefault(part, {name: job["data"].pop(name) for name in names})


def upgrade_measurements(stored: Stored) -> None:
    """Upgrade a line of a journal, or the evidence in a record."""
    _rename_keys(stored)
    _rename_keys(stored.get("scores") or {})
    # Which batch of a line held the runaway was not stored, so each counts as if it did.
    for batch in stored.get("batches", ()):
        if "ran_away" not in batch:
            samples = stored.get("samples", ())
            batch["ran_away"] = any(sample[side]["runaway"] for sample in samples for side in SIDES)


def upgrade_row(row: Stored) -> None:
    details = row["details"]
    if "settings" not in details:
        names = details.keys() & {"seed", "backend", "attention", "model_args"}
        timing = {f"timing.{name}": value for name, value in details.pop("timing").items()}
        details["settings"] = {name: details.pop(name) for name in sorted(names)} | timing
    if "throughput" not in row and row["speedup"] and (rates := details.get("throughput")):
        row |= {"throughput": rates["variant"], "baseline_throughput": rates["baseline"]}
        row["throughput_unit"] = rates["unit"]


def upgrade_check(check: Stored, version: int) -> None:
    """Upgrade one check of an approval record."""
    config, figures = check["config"], check["figures"]
    for side in SIDES:
        _upgrade_side(config[side])
    for name in ("calibration", "part", "search_share"):
        config["data"].pop(name, None)
    config.setdefault("shapes", "all")
    upgrade_measurements(check["evidence"] or {})
    check.get("versions", {}).pop("swap checkpoint", None)
    if version >= 3:
        return
    check["decoding"] = _upgrade_decoding(check.get("decoding", {}), config["task"]["options"])
    loops = figures.get("runaways") if check["method_version"] < 4 else None
    if loops and loops["variant"] > loops["baseline"]:
        warning = f"runaways {loops['baseline']} -> {loops['variant']}"
        figures["warnings"] = [*figures.get("warnings", []), warning]
    if version == 1:  # every part was then at version 1
        metric = check["evidence"]["metric"][0] if check["evidence"] else config["metric"]
        check["versions"] = dict.fromkeys(parts_used(config, metric), 1)
        for key in ("kernel", "other_code"):
            check[key] = dict(pin for pin in check[key].items() if pin != _FORMAT_1_SWAPS)


def read_older_winner(path: Path, found_on: Stored | None) -> Provenance | None:
    """Return what a winner without a record was judged on, or None if the file is no winner."""
    # Its first comment names its result, which may lie beside it.
    result = re.match(r"# Approved within .* result ([0-9a-f-]+)\.", read_text(path))
    file = result and next(path.parent.glob(f"*-{result[1]}/job.json"), None)
    job = read_json(file)["job"] if file else None
    if not found_on:
        return Provenance(Path(job["model"]["name"]).name, [], []) if job else None
    names = ("choices", "decoding", "keys", "machine", "files")
    settings: Stored = {name: dict(found_on.get(name, {})) for name in names}
    options = job["task"]["options"] if job else {}
    settings["decoding"] = _upgrade_decoding(settings["decoding"], options)
    settings["content"] = str(found_on.get("content", ""))
    signature, searched = found_on["signature"].split(), found_on["searched"].split()
    return Provenance(str(found_on["model"]), signature, searched, **settings)


def content_in_format_2(variant: Variant) -> str:
    """Return the hash that a winner of format 2 holds, when no swap took `embeddings`."""

    def as_then(step: Step) -> Step:
        options = {k: v for k, v in step.options.items() if (k, v) != ("embeddings", False)}
        return step if step.user_code else replace(step, options=options)

    return replace(variant, steps=tuple(map(as_then, variant.steps))).content


def tries_folder_of_format_2(job: Job, baseline_content: Any) -> str:
    """Return the name that format 2 gave to this job's folder of tries."""
    model, data = job.model, job.data
    name = digest(
        [asdict(job.task), job.metric, job.batch_size, job.criteria.budget, job.threads],
        [model.fingerprint, model.dtype, model.device, model.attention],
        [job.draw.fingerprint, data.limit, data.seed, job.holdout.search_share],
        [baseline_content, job.guards_loops],
        [job.metric_hash, model.model_args, job.backend],
    )
    return f"tries-{name[:10]}"


def describe_unscored_decoding(batches: Sequence[Mapping[str, Any]]) -> str | None:
    """Return why a decoding run of format 1, which scored one forward pass, proves nothing."""
    excess = sum(
        errors["decoded"] - 1.1 * (errors["scored"] + errors["baseline"]) - 1e-4 * errors["tokens"]
        for errors in (batch["decoding"] for batch in batches if "decoding" in batch)
    )
    reason = "it decodes otherwise than it was scored: run it again, to score its decoding"
    return reason if excess > 0 else None


def find_files_newer_than(journal: Path, files: list[Path]) -> list[str]:
    """Tell edits by their times, since format 1 kept no hashes of what a user's code read."""
    measured = journal.stat().st_mtime
    return [str(file) for file in files if file.exists() and file.stat().st_mtime > measured]


def _rename_keys(stored: Stored) -> None:
    for old in stored.keys() & _RENAMED.keys():
        stored[_RENAMED[old]] = stored.pop(old)


def _upgrade_side(side: Stored) -> None:
    _rename_keys(side)
    first = side["steps"][0]["swap"] if side["steps"] else None
    if side.get("checkpoint") and first == "evalkit.swaps.checkpoint:checkpoint":
        del side["steps"][0]
    for step in side["steps"]:
        if peaks_hash := step.pop("peaks_hash", None):
            step["file_hashes"] = {"peaks": peaks_hash}


def _upgrade_decoding(decoding: Stored, task_options: Stored) -> Stored:
    """Drop what format 2 took for settings: a timed workload, and a language that was detected."""
    dropped = {"prompt_tokens", "new_tokens"}
    if task_options.get("language", "auto") == "auto":
        dropped.add("language")
    return {name: value for name, value in decoding.items() if name not in dropped}
