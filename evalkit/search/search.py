"""Runs one search, from its trials to a confirmed winner."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from evalkit.approval.checklist import Checklist
from evalkit.files import digest, write_json
from evalkit.gate.budget import parse_budget
from evalkit.gate.metrics import find_metric
from evalkit.job import STOP_LOOPS, Job, Variant
from evalkit.results.row import Row
from evalkit.search.confirming import Confirmation, Winner
from evalkit.search.fastest import SpeedSearch, describe_speed
from evalkit.search.schedule import OVERRUN, Schedule
from evalkit.search.smallest import SizeSearch
from evalkit.search.trials import open_trials
from evalkit.store.history import note_searched
from evalkit.store.identity import result_id
from evalkit.store.model_files import fingerprint
from evalkit.store.searches import SearchSummary
from evalkit.sweep.progress import Progress
from evalkit.text import format_duration

GOALS: dict[str, type[SpeedSearch | SizeSearch]] = {"speed": SpeedSearch, "size": SizeSearch}


@dataclass(frozen=True)
class Search:
    goal: str
    # With no variant of its own.
    job: Job
    ingredients: list[Variant]
    minutes: float
    out: Path
    command: str
    progress: Progress
    # All that a finalist must pass, of which `job` is one, and their jobs without a variant.
    checklist: Checklist
    checks: Sequence[Job]

    def run(self) -> tuple[SearchSummary, list[Row], Winner | None]:
        """Return what `search-ID.json` holds, the confirmed rows and the winner."""
        start = self.progress.clock()
        searched = replace(self.job, holdout=replace(self.job.holdout, part="search"))
        with open_trials(searched, self.out, self.progress) as trials:
            self.progress.begin("search", None)
            survey = trials.runner.survey()
            note_searched(self.job, self.out, survey["sample_hashes"])
            if self.job.baseline.is_gguf:  # a job of two files reads no checkpoint's weights
                bare = fingerprint(self.job.model, self.job.cache_dir, with_weights=False)
                of_files = replace(self.job, model=replace(self.job.model, fingerprint=bare))
                note_searched(of_files, self.out, survey["sample_hashes"])
            schedule = Schedule(self.job, survey, 60 * self.minutes).with_affordable_holdout()
            survey = schedule.survey
            if not schedule.is_possible:
                self.progress.warn(
                    f"confirming alone takes about {format_duration(schedule.confirming())}: set "
                    f"search.minutes={schedule.minutes_needed}, or the search has little time to "
                    "tune and still ends late"
                )
            stage = GOALS[self.goal](self.job, trials, survey, schedule, self.progress)
            finalists, found = stage.find_finalists(self.ingredients)
        labels = [variant.label for variant in finalists]
        if survey["stops_loops"]:  # the winner ships with the guard that it was judged under
            finalists = [
                Variant(f"{v.label}+stop_loops", (*v.steps, STOP_LOOPS)) for v in finalists
            ]

        def has_time() -> bool:
            end = self.progress.clock() - start + schedule.confirming(is_first=False)
            return end <= OVERRUN * schedule.seconds or not schedule.is_possible

        confirmation = Confirmation(self.checklist, self.job, survey, self.out, has_time)
        rows, winner = confirmation.run(finalists, self.command, self.progress)
        metric = find_metric(*survey["metric"])
        budget = parse_budget(self.job.criteria.budget, metric)
        summary: SearchSummary = {
            "samples": survey["samples"],
            "withheld": survey["withheld"],
            "shares_groups": survey["shares_groups"],
            "model": self.job.model.name,
            "metric": metric.title,
            "budget": budget.amount,
            "loss_unit": budget.unit,
            "trials": trials.count,
            "command": self.command,
            **found,
            "confirmed": [row.id for row in rows],
            "winner": None,
        }
        if winner:
            row = winner.timed
            summary |= {"winner": winner.file.name, "record": winner.record.name}
            figures = row.speedup, row.speedup_low, row.speedup_high
            summary |= {"winning": describe_speed(labels[winner.place], *figures)}
            if found.get("finalists"):
                summary["winning_types"] = found["finalists"][winner.place]
                summary["winning_size"] = row.size
        asked = [trials.folder.name, asdict(self.job.criteria), self.minutes, self.goal]
        asked += [result_id(job) for job in self.checks] if self.checklist.policy else []
        name = digest(asked, [asdict(variant) for variant in self.ingredients])[:10]
        write_json(self.out / f"search-{name}.json", summary, indent=1)
        return summary, rows, winner
