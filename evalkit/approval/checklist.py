"""The checks that a variant must pass: a policy's, a suite's, or the one that the keys describe."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from evalkit.approval.project import Project
from evalkit.config.loader import ConfigLoader
from evalkit.config.overrides import YAML_SUFFIXES, Sweeps
from evalkit.config.policy import CheckSpec, Policy, read_policy
from evalkit.config.suites import SuiteChecks, open_requested_suite
from evalkit.errors import UsageError

T = TypeVar("T")


@dataclass(frozen=True)
class Checklist:
    loader: ConfigLoader
    config_name: str | None
    project: Project
    # The config keys of each check, by its name. A lone check has an empty name.
    keys: dict[str, Sweeps]
    policy: Policy | None
    # Empty unless a policy's file sets them.
    specs: dict[str, CheckSpec]
    suite: SuiteChecks | None

    @property
    def tuned(self) -> str:
        """Return the name of the check on which a search tunes."""
        return self.suite.suite.speed if self.suite else next(iter(self.keys))


def find_policy(loader: ConfigLoader, given: Sweeps, config_name: str | None) -> Path | None:
    """Return the policy that the keys or the config name, or else the project's."""
    written = loader.user_config(config_name).get("policy")
    named = exactly_one("policy", given.get("policy", [None])) or written
    return Project.here().find_policy(named and str(named))


def choose_checks(
    loader: ConfigLoader,
    given: Sweeps,
    config_name: str | None,
    on_out: Callable[[Path], None] = lambda out: None,
) -> Checklist:
    """Return the checks of the policy, else of the suite, else the one that the keys describe.

    `on_out` gets each `out` in a config or a policy, before anything else can go wrong.
    """
    project, written = Project.here(), loader.user_config(config_name)
    if "out" not in given and written.get("out"):
        on_out(Path(str(written["out"])))
    file = find_policy(loader, given, config_name)
    given = {key: values for key, values in given.items() if key != "policy"}
    policy, specs, keys = None, dict[str, CheckSpec](), {"": given}
    if file:
        policy, specs = read_policy(file)
        policy = replace(policy, file=project.relative(policy.file))
        first = next(iter(specs.values()))
        for out in filter(None, first.keys.get("out", [])):
            on_out(Path(out))
        loader = loader if loader.user_folder else ConfigLoader(first.config_dir)
        keys = {name: spec.with_command_line(given, policy.file) for name, spec in specs.items()}
        suite = first.suite
    elif suite := open_requested_suite(loader, given, config_name):
        name = str(given.get("suite", [written.get("suite")])[0])
        name = project.relative(name) if name.lower().endswith(YAML_SUFFIXES) else name
        policy, keys = Policy(name, suite.digest, {n: [] for n in suite.keys}, True), suite.keys
    if written.get("suite") and not suite:
        keys = {name: sweeps | {"suite": [None]} for name, sweeps in keys.items()}
    return Checklist(loader, config_name, project, keys, policy, specs, suite)


def exactly_one(what: str, values: list[T]) -> T:
    if len(values) != 1:
        raise UsageError(f"an approval takes exactly one {what}: compare several by `evalkit run`")
    return values[0]
