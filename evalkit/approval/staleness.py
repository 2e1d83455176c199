"""What has changed since a record was made. No model is loaded, and no weight downloaded."""

import contextlib
import re
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from evalkit.approval import pins
from evalkit.approval.integrity import outdated
from evalkit.approval.policy import Terms, read_policy
from evalkit.approval.project import Project, lies_outside
from evalkit.approval.record import Approval, Check
from evalkit.config.library import Library
from evalkit.data.hub import PREFIX
from evalkit.data.selection import select_samples
from evalkit.errors import EvalkitError
from evalkit.files import default_cache_dir
from evalkit.job import Job, Model
from evalkit.sweep.checkpoints import hash_checkpoint, is_weight_file
from evalkit.sweep.planning import compose_plan
from evalkit.usercode.dependencies import ABSENT, Dependencies, hash_file
from evalkit.versions import USERS_CODE

_HUB_SECONDS = 3
_USERS_SETTINGS = re.compile(r"\b(options|model_args|file_hashes)\.")


@dataclass
class Changes:
    stale: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)


def find_changes(record: Approval, project: Project, fetch: bool, policy: Path | None) -> Changes:
    """With `fetch`, a Hub data set is downloaded. `policy` is one that the record must follow."""
    found = Changes(stale=outdated(record))
    terms: dict[str, Terms] = {}
    project.recall(record.checks[0].key)
    if record.policy and not policy:
        policy = project.locate(record.policy.file)
    if policy and not record.policy:
        found.stale.append(f"it was not made under the policy {policy.name}")
    elif policy and record.policy:
        try:
            now, terms = read_policy(policy)
            if now.digest != record.policy.digest:
                found.stale.append(f"the policy {policy.name} has changed")
                terms = {}
        except EvalkitError as error:
            found.stale.append(project.scrub(str(error)))
    for check in record.checks:
        project.recall(check.key)
        try:
            _examine(check, terms.get(check.name), project, fetch, found)
        except (EvalkitError, OSError) as error:
            found.stale.append(f"its config no longer works: {project.scrub(str(error))}")
    return Changes(*(list(dict.fromkeys(own)) for own in (found.stale, found.unchecked)))


def _examine(
    check: Check, terms: Terms | None, project: Project, fetch: bool, found: Changes
) -> None:
    asked = check.asked
    folder = project.locate(asked.folder)
    with contextlib.chdir(folder if folder.is_dir() else project.root):  # git keeps no empty one
        library = Library(asked.config_dir and str(project.locate(asked.config_dir)))
        keys = {key: [value] for key, value in project.unpack(asked.keys).items()}
        job, *more = compose_plan(library, keys, asked.config_name).jobs
        found.stale += ["its config now sweeps several jobs"] * bool(more)
        if terms and check.method_version < 3:  # approve then let two kinds of loosening pass
            found.stale += _loosened(check, terms, job)
        _check_code(check, job, project, found)
        settings = _changed_settings(check, job, project)
        found.stale += settings
        for weights, model in zip(check.weights, pins.models_of(job), strict=False):
            _check_weights(weights, model, project, found)
        if not any("data." in setting for setting in settings):
            _check_data(check, job, fetch, found)


def _loosened(check: Check, terms: Terms, job: Job) -> list[str]:
    try:
        terms.refuse_smaller_test(job, check.figures.get("samples", 0))
        if check.asked.config_dir:
            terms.refuse_other_test(job)
    except EvalkitError as error:
        return [f"it does not follow the policy: {error}"]
    return []


def _check_code(check: Check, job: Job, project: Project, found: Changes) -> None:
    then = check.kernel | check.other_code
    now = pins.pin_kernel(job.variant, project) | pins.pin_other_code(job, project)
    if check.versions.get(USERS_CODE) == 1:  # it lists guessed files, and is stale as it is
        then = {name: own for name, own in then.items() if name in now}
    read = {name: own for name, own in check.dependencies.files.items() if name not in then}
    for name, own in read.items():
        then |= {} if own == ABSENT else {name: own}
        if (current := hash_file(pins.locate_dependency(name, job, project))) != ABSENT:
            now[name] = current
    absent = [n for n in then if n not in now and (pins.is_machines_own(n) or lies_outside(n))]
    found.unchecked += [f"{name} is not here" for name in absent[:3]]
    found.stale += _changed_files({n: own for n, own in then.items() if n not in absent}, now)[:20]
    for name in Dependencies(variables=check.dependencies.variables).changed():
        found.stale.append(f"the kernel reads {name}, which has another value here")


def _changed_files(then: dict[str, str], now: dict[str, str], place: str = "") -> list[str]:
    def what(name: str) -> str:
        return "is new" if name not in then else "is gone" if name not in now else "changed"

    names = sorted(name for name in then.keys() | now.keys() if then.get(name) != now.get(name))
    return [f"{place}{name} {what(name)}" for name in names]


def _changed_settings(check: Check, job: Job, project: Project) -> list[str]:
    then = pins.comparable_settings(check.config | asdict(check.criteria))
    now = pins.comparable_settings(pins.pin_config(job, project) | asdict(job.criteria))
    # A later evalkit may have more keys of its own, and other column names to try.
    keys = [*then, *(key for key in now if key not in then and _USERS_SETTINGS.search(key))]
    return [
        f"the config changed: {key} was {then.get(key)}, and is {now.get(key)}"
        for key in keys
        if then.get(key) != now.get(key) and not _is_superset(key, then.get(key), now.get(key))
    ]


def _is_superset(key: str, then: Any, now: Any) -> bool:
    """If that picks another column, the data's hash will say so."""
    return ".columns." in key and bool(then and now) and set(then) <= set(now)


def _check_weights(weights: pins.Weights, model: Model, project: Project, found: Changes) -> None:
    folder: Path | None = project.locate(weights.name)
    if (named := Path(model.name).expanduser()).exists():
        folder = named
    elif weights.commit:
        commit, folder = _look_up(model)
        if commit not in (None, weights.commit):
            found.stale.append(
                f"{weights.name} moved from revision {weights.commit[:10]} to {str(commit)[:10]}"
            )
            return
    has_code = any(name.endswith(".py") for name in weights.files)
    now = hash_checkpoint(folder, has_code, default_cache_dir()) if folder else {}
    now = {name: own for name, own in now.items() if not _is_pointer(Path(str(folder), name))}
    then = weights.files
    if weights.commit:  # a cache may hold more or fewer of one commit's files
        now = {name: own for name, own in now.items() if name in then}
    if weights.commit or not any(map(is_weight_file, now)):
        then = {name: own for name, own in then.items() if name in now}
        found.unchecked += [f"the weights of {weights.name} are not here"] * (then != weights.files)
    found.stale += _changed_files(then, now, f"{weights.name}/")


def _is_pointer(path: Path) -> bool:
    """What Git LFS leaves in place of a file that was not fetched."""
    return path.stat().st_size < 1024 and path.read_bytes().startswith(b"version https://git-lfs")


def _look_up(model: Model) -> tuple[str | None, Path | None]:
    """The commit that its revision names now, by the Hub or else the cache, and its folder here."""
    import huggingface_hub as hub

    def quietly(call: Callable[[], Any]) -> Any:
        with contextlib.suppress(Exception):  # offline, no login, no such file: all mean unknown
            return call()

    commit = model.revision if re.fullmatch(r"[0-9a-f]{40}", model.revision or "") else None
    if commit is None:
        url = quietly(lambda: hub.hf_hub_url(model.name, "config.json", revision=model.revision))
        commit = quietly(lambda: hub.get_hf_file_metadata(url, timeout=_HUB_SECONDS).commit_hash)
    revision = commit or model.revision
    file = quietly(lambda: hub.try_to_load_from_cache(model.name, "config.json", revision=revision))
    folder = Path(file).parent if isinstance(file, str) else None
    return commit or (folder.name if folder else None), folder


def _check_data(check: Check, job: Job, fetch: bool, found: Changes) -> None:
    data, source, path = check.data, job.data.source, Path(job.data.source)
    if source.startswith(PREFIX) and not fetch:
        found.unchecked.append(f"the data {data.source} is fetched only with --strict")
        return
    try:
        now = select_samples(job.data, default_cache_dir())
    except EvalkitError as error:
        listing = pins.hash_listing(path)
        is_absent = re.search("does not exist|holds no manifest", str(error))
        if (listing and listing != data.listing) or not (is_absent or source.startswith(PREFIX)):
            found.stale.append(f"the data {data.source} changed, and cannot be read")
        else:
            found.unchecked.append(f"the data {data.source} is not here, or not all of it")
        return
    if (now.fingerprint, now.reserved_fingerprint) != (data.fingerprint, data.calibration):
        found.stale.append(f"the data {data.source} changed")
    elif check.method_version < 3 and len({s.digest for s in now.samples}) < len(now.samples):
        found.stale.append(f"it counted the repeated rows of {data.source} as independent")
