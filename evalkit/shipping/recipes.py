"""Reads what a record, a variant's file or its name says to put into a model."""

from dataclasses import dataclass, replace
from pathlib import Path

from evalkit.approval.checking import check_records, find_record, with_variant
from evalkit.approval.integrity import open_record
from evalkit.approval.outputs import RECORD
from evalkit.approval.project import Project
from evalkit.approval.record import Check
from evalkit.approval.staleness import UNPROBED, WAIVABLE, Scope, recompose_jobs
from evalkit.config.loader import ConfigLoader
from evalkit.config.overrides import YAML_SUFFIXES, Sweeps, parse_stack
from evalkit.config.variant_files import read_provenance
from evalkit.config.variants import expand_variants
from evalkit.errors import EvalkitError, UsageError
from evalkit.gate.verdict import Verdict
from evalkit.job import STOP_LOOPS, Job, Provenance, Variant
from evalkit.migrations import content_in_format_2


@dataclass(frozen=True)
class Recipe:
    """Holds a variant to ship, and what is known of how it was judged."""

    # Its provenances say which weights it was judged on, and how.
    variant: Variant
    # The rest is known only of a record's check.
    check: Check | None = None
    job: Job | None = None

    @property
    def provenance(self) -> Provenance:
        return next(iter(self.variant.provenances), Provenance("", [], []))

    @property
    def is_judged(self) -> bool:
        """Tell whether it was judged. A winner is not, once stacked or given other options."""
        return self.check is not None or self.provenance.content == content_in_format_2(
            self.variant
        )

    def with_loop_guard(self, wanted: bool) -> Variant:
        if not wanted or self.variant.stops_loops:
            return self.variant
        return replace(self.variant, steps=(*self.variant.steps, STOP_LOOPS))


def read_recipes(
    source: str, config_dir: str | None, policy: str | None, options: Sweeps | None = None
) -> list[Recipe]:
    """Return a recipe per check of a record (`stop_loops` first), or one for a bare variant."""
    path, stack = Path(source).expanduser(), [source]
    is_record = source.endswith(".json") or (path / RECORD).is_file()
    if not is_record:
        stack = parse_stack(source)
    elif options:
        raise UsageError(f"variant.{min(options)} would change what {source} approves: drop it")
    is_plain_file = len(stack) == 1 and not options and source.endswith(YAML_SUFFIXES)
    winner = read_provenance(path) if is_plain_file else None
    if is_record or (winner and winner.record):
        recipes = _read_approved(path, policy)
    else:
        (variant,) = expand_variants(ConfigLoader(config_dir), [stack], options or {}, {})
        if winner and variant.user_code:  # of format 1 or 2, which pins no helper
            raise EvalkitError(f"{path} is STALE ({UNPROBED}): approve variant={path}")
        if winner and winner.content not in ("", content_in_format_2(variant)):
            raise EvalkitError(f"{path} is STALE (it was edited): approve variant={path}")
        if demanded := Project.of(None, path).find_policy(policy):
            raise EvalkitError(
                f"{source} was not made under the policy {demanded.name}: "
                f"approve variant={source} and ship that record, or give policy=none"
            )
        provenances = tuple(filter(None, map(_provenance_from_record, variant.provenances)))
        recipes = [Recipe(replace(variant, provenances=provenances))]
    if recipes[0].variant.checkpoint:
        raise UsageError("a checkpoint is another model: load it with from_pretrained")
    if runtime := recipes[0].variant.runtime:
        raise UsageError(f"{runtime.name} runs no torch model: load its file with it")
    return recipes


def find_proofs(recipe: Recipe, source: str) -> dict[str, Path]:
    """Return the files that show its approval, by their names in an export."""
    path, proofs = Path(source).expanduser(), {}
    if recipe.check:
        proofs["approval.json"] = find_record(path)
    if recipe.is_judged and source.endswith(YAML_SUFFIXES) and path.is_file():
        proofs["variant.yaml"] = path
    return proofs


def _read_approved(path: Path, policy: str | None) -> list[Recipe]:
    project = Project.of(None, path)
    # A service need not have the test data, and brings the weights itself.
    result = check_records([path], project, Scope(policy, WAIVABLE, ships=True))
    status, reason = result.outcome
    if status != Verdict.APPROVED:
        absent = [name for name, kind in result.changes.unchecked.items() if kind not in WAIVABLE]
        why = [*result.changes.stale, *absent, reason][0]
        way_out = ", or give policy=none" if result.changes.breaks_policy else ""
        raise EvalkitError(
            f"{path} is {status} ({why}): approve again and ship that record{way_out}"
        )
    checks = sorted(result.record.checks, key=lambda check: not check.stop_loops)
    return [_as_recipe(check, project) for check in checks]


def _provenance_from_record(provenance: Provenance) -> Provenance | None:
    """Complete a winner's provenance from its record, or return None if that is gone."""
    if not provenance.record:
        return provenance
    if not (path := Path(provenance.record)).is_file():
        return None
    check, project = open_record(path).checks[0], Project.of(None, path)
    project.recall(check.key)
    return _as_recipe(with_variant(check, None, project), project).provenance


def _as_recipe(check: Check, project: Project) -> Recipe:
    weights = check.weights[0]
    with recompose_jobs(check, project) as (job, *_):
        name = weights.name if weights.commit else str(Path(job.model.name).expanduser().resolve())
    job = replace(job, model=replace(job.model, name=name, revision=weights.commit))
    keys = job.model.keys | {"dtype": check.machine["dtype"], "backend": job.backend}
    settings = check.choices, check.decoding, keys, check.machine, weights.files
    provenance = Provenance(Path(weights.name).name, check.signature, [], *settings)
    return Recipe(replace(job.variant, provenances=(provenance,)), check, job)
