"""Reads a policy: the checks that a variant must pass, and on which kinds of device."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from evalkit.config.compose import compose_sweep
from evalkit.config.jobs import build_job, without_prefix_sharing
from evalkit.config.loader import ConfigLoader
from evalkit.config.overrides import Sweeps, flatten_keys
from evalkit.config.suites import SuiteChecks, open_requested_suite, read_checks, read_keys
from evalkit.errors import UsageError
from evalkit.files import digest
from evalkit.job import Job, keys_tagged
from evalkit.tags import FOUND, MACHINE, select_fields
from evalkit.traits import built_in_variants

# What a machine, or a kernel's author, may choose. Any other key could loosen the policy.
_FREE_KEYS = {"variant", "out", "hydra", *keys_tagged(MACHINE)}


@dataclass(frozen=True)
class Policy:
    file: str
    # A hash of its values and not of its text, so that a comment may change.
    digest: str
    # For each check, the kinds of device that must pass it. Any one will do if there is none.
    required: dict[str, list[str]]
    # It is only the suite that the command named, whose keys were the user's to change.
    is_suite: bool = False


@dataclass(frozen=True)
class CheckSpec:
    keys: Sweeps
    # The only folder from which its task or its baseline may come.
    config_dir: str | None
    # How many of its samples a variant may calibrate on. By default, what its swap takes unasked.
    calibration: int | None
    suite: SuiteChecks | None = None

    def allows(self, key: str) -> bool:
        """Tell whether a command may set that key."""
        return key not in self.keys and re.split(r"[./]", key)[0] in _FREE_KEYS

    def with_command_line(self, given: Sweeps, file: str) -> Sweeps:
        """Return the check's keys with the command's added, or raise if it may not set one."""
        for key in given:
            if not self.allows(key):
                raise UsageError(
                    f"{key} is the policy's to set: leave it out, change it in {file}, "
                    "or add policy=none"
                )
        return self.keys | given

    def refuse_changed_job(self, job: Job) -> None:
        """Raise if the job differs from the one that the policy gives without the user's config."""
        keys = {key: values for key, values in self.keys.items() if not key.startswith("variant.")}
        advice = "if the policy should use your own YAML files, name their folder as its config_dir"
        try:
            loader = ConfigLoader(self.config_dir)
            policy_job = build_job(
                compose_sweep(loader, keys | {"variant": [["none"]]}, "")[0], loader
            )
        except UsageError as error:
            raise UsageError(f"in the policy, {error}; {advice}") from None
        task = policy_job.task if job.swaps_one_model else without_prefix_sharing(policy_job.task)
        demanded, actual = (
            select_fields(each, lambda tag: not tag & (FOUND | MACHINE))
            for each in (replace(policy_job, task=task, variant=job.variant), job)
        )
        for part in demanded:
            if demanded[part] != actual[part]:
                raise UsageError(
                    f"your config changes the {part}, which is the policy's to set: {advice}"
                )

    def refuse_extra_calibration(self, job: Job, judged: int) -> None:
        """Raise if the variant takes more of the test's samples to calibrate on than it may."""
        limits = [
            values[0] for key, values in self.keys.items() if _sets_calibration_size(key, values[0])
        ]
        calibrating = [step for step in job.variant.steps if step.calibration]
        defaults = (built_in_variants()[step.swap].defaults["calibration"] for step in calibrating)
        limits += defaults if self.calibration is None else [self.calibration]
        taken, allowed = job.variant.calibration, max([job.baseline.calibration, *limits])
        if taken > allowed and (job.data.is_stream or judged != job.data.limit):
            raise UsageError(
                f"calibration={taken} takes its samples from the policy's test set, which allows "
                f"{allowed}: lower it, or set calibration in the policy"
            )


def read_policy(path: Path) -> tuple[Policy, dict[str, CheckSpec]]:
    """Return the policy and its checks' specs. A path starts from its folder, if found there."""
    shared, checks = read_checks(path, "a policy")
    if "suite" in shared:
        devices, spec = _read_spec(dict(flatten_keys(shared | {"checks": checks})), path)
        suite = open_requested_suite(ConfigLoader(spec.config_dir), spec.keys, "")
        if suite is None:
            raise UsageError(f"{path}: suite must be a name, such as llm, or a YAML file")
        specs = {name: replace(spec, keys=keys, suite=suite) for name, keys in suite.keys.items()}
        policy_hash = digest(shared, checks, suite.digest)
        return Policy(str(path), policy_hash, dict.fromkeys(specs, devices)), specs
    required, specs = {}, {}
    for name, written in checks.items():
        values = dict(flatten_keys(shared)) | dict(flatten_keys(written))
        required[name], specs[name] = _read_spec(values, path)
        if specs[name].keys.get("budget", [None]) in ([None], ["auto"]):
            raise UsageError(f"{path}: check {name} has no budget: give one, such as 1pp")
    return Policy(str(path), digest(shared, checks), required), specs


def _read_spec(values: dict[str, Any], path: Path) -> tuple[list[str], CheckSpec]:
    """Return the kinds of device that must pass a check, and the check's spec."""
    devices = values.pop("devices", None) or []
    devices = [str(d) for d in (devices if isinstance(devices, list) else [devices])]
    if not all(map(_words, devices)):
        raise UsageError(f"{path}: devices must be names, such as [cpu, H100]")
    calibration = values.pop("calibration", None)
    if calibration is not None and (type(calibration) is not int or calibration < 0):
        raise UsageError(f"{path}: calibration must be a number of samples, such as 16")
    folder = values.pop("config_dir", None)
    folder = folder and os.path.normpath(path.parent.absolute() / str(folder))
    return devices, CheckSpec(read_keys(values, path), folder, calibration)


def _sets_calibration_size(key: str, value: Any) -> bool:
    return key.startswith("variant.") and key.endswith(".calibration") and type(value) is int


def is_of_kind(machine: dict[str, Any], kind: str) -> bool:
    """Tell whether the machine is `cpu`, `cuda`, named like `RTX 3090`, or has that CPU flag."""
    wanted, device = _words(kind), machine.get("device")
    flags = machine.get("cpu_flags", []) if device == "cpu" else []
    if kind.lower() in (device, *flags) or (kind.lower() == "gpu" and device == "cuda"):
        return True
    is_type = wanted in ("cpu", "cuda", "gpu")  # a CPU's name may hold any of these words
    return not is_type and f" {wanted} " in f" {_words(machine.get('device_name', ''))} "


def _words(text: str) -> str:
    """Return the text in lower case, with single spaces in place of its punctuation."""
    return " ".join(re.findall(r"[a-z0-9]+", text.lower()))
