"""Finds what has changed since a record was made. No model is loaded, and no weight downloaded."""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from evalkit.approval import pins
from evalkit.approval.integrity import find_evalkit_changes
from evalkit.approval.project import Project, lies_outside
from evalkit.approval.record import Approval, Check
from evalkit.config.loader import ConfigLoader
from evalkit.config.overrides import YAML_SUFFIXES
from evalkit.config.policy import CheckSpec, read_policy
from evalkit.config.suites import open_suite
from evalkit.data.hub import PREFIX, find_split
from evalkit.data.selection import list_files, select_samples
from evalkit.data.sources import hash_listing, listing_files
from evalkit.errors import EvalkitError, MissingDataError
from evalkit.files import default_cache_dir, lfs_hash
from evalkit.job import Data, Job, Model
from evalkit.planning.plan import compose_plan
from evalkit.store.model_files import hash_checkpoint, is_weight_file
from evalkit.usercode.dependencies import ABSENT, Dependencies, hash_file
from evalkit.versions import USERS_CODE

WAIVABLE = ("weights", "data")
UNPROBED = "an older evalkit never probed its kernel on other shapes than the data's"
_FIRST_METHOD_WITH_PROBE = 7
_HUB_SECONDS = 3
_COMMIT = re.compile(r"[0-9a-f]{40}")
_USERS_SETTINGS = re.compile(r"\b(options\.|model_args\.|checkpoint\.name$|runtime\.swap$)")


@dataclass(frozen=True)
class Scope:
    """Holds what a verification demands of a record, and what it may skip or download."""

    # The file of the policy that it must follow, or "none". By default, the project's.
    policy: str | None = None
    # Which of WAIVABLE may be absent.
    waived: Sequence[str] = ()
    # May a Hub data set be downloaded?
    fetch: bool = False
    # Kinds of device that must have passed, beside the policy's.
    devices: Sequence[str] = ()
    # The caller checks the very weights that it ships, and may have neither network nor policy.
    ships: bool = False


@dataclass
class Changes:
    stale: list[str] = field(default_factory=list)
    # What is not here, and its kind: code, or one of WAIVABLE.
    unchecked: dict[str, str] = field(default_factory=dict)
    waived: Sequence[str] = ()
    breaks_policy: bool = False

    @property
    def blocking(self) -> list[str]:
        """Return the kinds of thing that are unchecked, and not waived."""
        return sorted({kind for kind in self.unchecked.values() if kind not in self.waived})


def find_changes(record: Approval, project: Project, scope: Scope) -> Changes:
    project.recall(record.checks[0].key)
    specs, breaches = _check_policy(record, project, scope)
    changes = Changes([*find_evalkit_changes(record), *breaches], {}, scope.waived, bool(breaches))
    files = (entry for check in record.checks for entry in check.dependencies.files.items())
    builds = {(name, file_hash) for name, file_hash in files if pins.is_machine_specific(name)}
    for check in record.checks:
        project.recall(check.key)
        try:
            with recompose_jobs(check, project) as (job, *more):
                if more:
                    changes.stale.append("its config now sweeps several jobs")
                _diff_code(check, job, project, builds, changes)
                _diff_inputs(check, job, specs.get(check.name), project, scope, changes)
        except (EvalkitError, OSError) as error:
            changes.stale.append(f"its config no longer works: {project.scrub(str(error))}")
    return replace(changes, stale=list(dict.fromkeys(changes.stale)))


@contextlib.contextmanager
def recompose_jobs(check: Check, project: Project) -> Iterator[list[Job]]:
    """Yield the jobs that a check's keys give today, in the folder where they were typed."""
    asked = check.asked
    folder = project.locate(asked.folder)
    with contextlib.chdir(folder if folder.is_dir() else project.root):  # git keeps no empty one
        loader = ConfigLoader(asked.config_dir and str(project.locate(asked.config_dir)))
        keys = {key: [value] for key, value in project.unpack(asked.keys).items()}
        yield compose_plan(loader, keys, asked.config_name).jobs


def _check_policy(
    record: Approval, project: Project, scope: Scope
) -> tuple[dict[str, CheckSpec], list[str]]:
    """Return the check specs of the policy that the record follows, or else how it breaks it."""
    demanded, followed = project.find_policy(scope.policy), record.policy
    if not followed:
        return {}, [f"it was not made under the policy {demanded.name}"] if demanded else []
    is_file = not followed.is_suite or followed.file.lower().endswith(YAML_SUFFIXES)
    file = demanded or project.locate(followed.file)
    if scope.ships and not demanded and (scope.policy or (is_file and not file.exists())):
        return {}, []
    try:
        if followed.is_suite and not demanded:
            folder = record.checks[0].asked.config_dir
            loader = ConfigLoader(folder and str(project.locate(folder)))
            suite = open_suite(str(file) if is_file else followed.file, loader, {})
            is_same = suite.digest == followed.digest
            return {}, [] if is_same else [f"the suite {followed.file} has changed"]
        policy, specs = read_policy(file)
    except EvalkitError as error:
        return {}, [project.scrub(str(error))]
    if policy.digest == followed.digest:
        return specs, []
    if project.relative(file) == followed.file:
        return {}, [f"the policy {file.name} has changed"]
    return {}, [f"it was not made under the policy {file.name}, but {followed.file}"]


def _diff_inputs(
    check: Check, job: Job, spec: CheckSpec | None, project: Project, scope: Scope, changes: Changes
) -> None:
    """Add to `changes` what differs in the check's settings, weights and data."""
    if spec and check.method_version < 3:  # those methods did not enforce all its terms
        changes.stale += _find_policy_breaches(check, spec, job)
    settings = _changed_settings(check, job, project)
    changes.stale += settings.values()
    if job.variant.user_code and check.method_version < _FIRST_METHOD_WITH_PROBE:
        changes.stale.append(UNPROBED)
    for server in (step for step in job.servers if not step.file_hashes):
        changes.unchecked[f"no path pins what {server.options['url']} served"] = "weights"
    if not scope.ships:
        for weights, model in zip(check.weights, job.models, strict=False):
            _diff_weights(weights, model, project, changes)
    elif job.data.is_harness or job.data.source.startswith(PREFIX):
        return
    if not any(key.startswith("data.") for key in settings):
        _diff_data(check, job.data, project, scope.fetch, changes)


def _find_policy_breaches(check: Check, spec: CheckSpec, job: Job) -> list[str]:
    try:
        spec.refuse_extra_calibration(job, check.figures.get("samples", 0))
        if check.asked.config_dir:
            spec.refuse_changed_job(job)
    except EvalkitError as error:
        return [f"it does not follow the policy: {error}"]
    return []


def _diff_code(
    check: Check, job: Job, project: Project, builds: set[tuple[str, str]], changes: Changes
) -> None:
    """Add edited code and variables to `changes`. Any binary in `builds` counts as unchanged."""
    then = check.kernel | check.other_code
    now = pins.pin_kernel(job.variant, project) | pins.pin_other_code(job, project)
    if check.versions.get(USERS_CODE) == 1:  # it lists guessed files, and is stale as it is
        then = {name: pinned for name, pinned in then.items() if name in now}
    for name, pinned in check.dependencies.files.items():
        if name in then:
            continue
        path = pins.locate_dependency(name, job, project)
        if pinned != ABSENT:
            then[name] = pinned
            if not path.exists() and path.suffix != ".py":
                path = project.search(name)
        if (current := hash_file(path)) != ABSENT:
            now[name] = current
    absent = [n for n in then if n not in now and (pins.is_machine_specific(n) or lies_outside(n))]
    changes.unchecked |= {f"{name} is not here": "code" for name in absent[:3]}
    # Each machine of a merged record built its own library, and this one has one of them.
    now |= {n: then[n] for n in then.keys() & now.keys() if (n, now[n]) in builds}
    changes.stale += _changed_files({n: then[n] for n in then if n not in absent}, now)[:20]
    for name in Dependencies(variables=check.dependencies.variables).changed():
        changes.stale.append(f"the kernel reads {name}, which has another value here")


def _changed_files(then: dict[str, str], now: dict[str, str], prefix: str = "") -> list[str]:
    def describe(name: str) -> str:
        return "is new" if name not in then else "is gone" if name not in now else "changed"

    return [f"{prefix}{name} {describe(name)}" for name in pins.differing_names(then, now)]


def _changed_settings(check: Check, job: Job, project: Project) -> dict[str, str]:
    then = pins.comparable_settings(check.config | asdict(replace(check.criteria, suite=None)))
    now = pins.comparable_settings(pins.pin_config(job, project) | asdict(job.criteria))
    # A later evalkit may have more keys of its own, and other column names to try.
    keys = [*then, *(key for key in now if key not in then and _USERS_SETTINGS.search(key))]
    # Swaps have gained this option since format 2.
    keys = [k for k in keys if k in then or now[k] or not k.endswith(".options.embeddings")]
    return {
        key: f"the config changed: {key} was {then.get(key)}, and is {now.get(key)}"
        for key in keys
        if then.get(key) != now.get(key) and not _has_more_aliases(key, then.get(key), now.get(key))
    }


def _has_more_aliases(key: str, then: Any, now: Any) -> bool:
    """Tell whether a column only gained aliases. If one picks another column, the hash differs."""
    return ".columns." in key and bool(then and now) and set(then) <= set(now)


def _diff_weights(weights: pins.Weights, model: Model, project: Project, changes: Changes) -> None:
    folder: Path | None = project.search(weights.name)
    commit = None
    if (named := Path(model.name).expanduser()).exists():
        folder = named
    elif weights.commit:
        commit, folder = _resolve_revision(model)
        if commit not in (None, weights.commit):
            changes.stale.append(
                f"{weights.name} moved from revision {weights.commit[:10]} to {str(commit)[:10]}"
            )
            return
    has_code = any(name.endswith(".py") for name in weights.files)
    now = hash_checkpoint(folder, has_code, default_cache_dir()) if folder else {}
    then = weights.files
    for name in list(now):
        if (pointed := lfs_hash(Path(str(folder), name))) and name in weights.sha256:
            now[name] = then[name] if pointed == weights.sha256[name] else pointed
        elif pointed and name in then:
            del now[name]
    if commit:  # it stands for the content, and a cache may hold more or fewer of its files
        now = then | {name: now[name] for name in now if name in then}
    here = {name: then[name] for name in then if name in now}
    if here != then and not any(map(is_weight_file, now)):
        then = here
        changes.unchecked[f"the weights of {weights.name} are not here"] = "weights"
    changes.stale += _changed_files(then, now, f"{weights.name}/")


def _resolve_revision(model: Model) -> tuple[str | None, Path | None]:
    """Return the commit that its revision names now, by the Hub or the cache, and its folder."""
    import huggingface_hub as hub

    def quietly(call: Callable[[], Any]) -> Any:
        with contextlib.suppress(Exception):  # offline, no login, no such file: all mean unknown
            return call()

    commit = model.revision if _COMMIT.fullmatch(model.revision or "") else None
    if commit is None:
        url = quietly(lambda: hub.hf_hub_url(model.name, "config.json", revision=model.revision))
        commit = quietly(lambda: hub.get_hf_file_metadata(url, timeout=_HUB_SECONDS).commit_hash)
    revision = commit or model.revision
    file = quietly(lambda: hub.try_to_load_from_cache(model.name, "config.json", revision=revision))
    folder = Path(file).parent if isinstance(file, str) else None
    return commit or (folder.name if folder else None), folder


def _diff_data(check: Check, data: Data, project: Project, fetch: bool, changes: Changes) -> None:
    pinned, cache_dir = check.data, default_cache_dir()
    changed, absent = f"the data {pinned.source} changed", f"the data {pinned.source} is not here"
    if (is_hub := data.source.startswith(PREFIX)) and not fetch:
        files = [str(file) for file in find_split(data.source, data.revision)]
        if not files and not _COMMIT.fullmatch(data.revision or ""):
            changes.unchecked[f"{absent}, and is fetched only with --strict"] = "data"
        if not files:
            return
        data = replace(data, files=files)
    elif not (is_hub or data.is_harness or data.synthetic or Path(data.source).exists()):
        data = replace(data, source=str(project.search(pinned.source)))
    try:
        now = select_samples(data, cache_dir)
    except EvalkitError as error:
        has_pointers, listing = _has_lfs_pointers(data), hash_listing(data)
        if has_pointers and (same := _match_pointers(pinned, data)) is not None:
            changes.stale += [] if same else [changed]
            return
        is_absent = is_hub or isinstance(error, MissingDataError)
        if has_pointers or (is_absent and listing in (None, pinned.listing)):
            changes.unchecked[f"{absent}, or not all of it"] = "data"
        else:
            changes.stale.append(f"{changed}, and cannot be read")
        return
    if (now.fingerprint, now.reserved_fingerprint) != (pinned.fingerprint, pinned.calibration):
        ungrouped = replace(now, samples=[replace(sample, group=None) for sample in now.samples])
        if ungrouped.fingerprint == pinned.fingerprint:
            changed = f"{pinned.source} names its speakers or groups, which it did not allow for"
        changes.stale.append(changed)
    elif check.method_version < 3 and len({s.digest for s in now.samples}) < len(now.samples):
        changes.stale.append(f"it counted the repeated rows of {pinned.source} as independent")
    elif now.unused_columns:
        changes.stale.append(f"{pinned.source} has a column that may be input, and was not read")


def _match_pointers(pinned: pins.Dataset, data: Data) -> bool | None:
    """Tell whether its Git LFS pointers stand for the pinned files, or None if they cannot tell."""
    if not pinned.sha256:
        return None
    try:
        sums = zip(pinned.sha256, pins.sha256_data(data, default_cache_dir()), strict=False)
        return all(then == now for then, now in sums)
    except EvalkitError:  # a table that is a pointer cannot name its clips
        return None


def _has_lfs_pointers(data: Data) -> bool:
    tables = listing_files(data)
    files = tables or [*Path(data.source).rglob("*")]
    if tables and data.file_parts and not any(map(lfs_hash, tables)):
        with contextlib.suppress(EvalkitError):
            files = list_files(data, default_cache_dir())
    return any(lfs_hash(file) for file in files if file.is_file())
