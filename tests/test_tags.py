from dataclasses import dataclass, is_dataclass, replace

import pytest
from support import plan

from evalkit.job import Job, Step, Variant
from evalkit.store.identity import baseline_id, measurement_id, result_id
from evalkit.tags import CRITERION, LOCAL, MEASUREMENT, RUN, field_tags

FIELDS = dict(field_tags(Job))
# Where the type allows no arbitrary other value.
OTHER_VALUES = {
    "metric": "kl",
    "threads": 99,
    "stop_loops": True,
    "timing": {"pairs": 99},
    "criteria": {"budget": "99%"},
    "holdout": {"part": "search"},
}


@pytest.fixture(scope="module")
def job(sentiment):
    """A job that has every part: two checkpoints, swaps and runtimes."""
    (job,) = plan(*sentiment)
    step = Step("mine", "mine.py:swap", {})
    side = Variant("side", (step,), job.model, runtime=step)
    return replace(job, variant=side, baseline=side)


def with_other_value(part, path, whole_path):
    if isinstance(part, tuple) and path:
        return (with_other_value(part[0], path, whole_path),)
    if path:
        name, _, rest = path.partition(".")
        return replace(part, **{name: with_other_value(getattr(part, name), rest, whole_path)})
    other = OTHER_VALUES.get(whole_path)
    if is_dataclass(part):
        return replace(part, **other)
    return other or ({"other": 1} if isinstance(part, dict) else 99 if part == 0 else "other")


@pytest.mark.parametrize("path", FIELDS)
def test_each_field_has_one_role_and_changes_just_the_ids_that_it_should(job, path):
    tag, other = FIELDS[path], with_other_value(job, path, path)
    assert sum(role in tag for role in (MEASUREMENT, CRITERION, LOCAL)) == 1
    assert (measurement_id(other) != measurement_id(job)) == (MEASUREMENT in tag)
    assert (result_id(other) != result_id(job)) == (LOCAL not in tag)


@pytest.mark.parametrize(
    "path", [path for path in FIELDS if not path.startswith(("variant.", "baseline."))]
)
def test_only_a_field_of_the_run_may_share_the_baselines_predictions(sentiment, path):
    (job,) = plan(*sentiment)
    if MEASUREMENT in FIELDS[path] and RUN not in FIELDS[path]:
        assert baseline_id(with_other_value(job, path, path)) != baseline_id(job)
    elif path not in ("model.device", "metric_hash"):  # `baseline_id` names how these reach it
        assert baseline_id(with_other_value(job, path, path)) == baseline_id(job)


def test_a_field_without_a_tag_is_refused():
    @dataclass(frozen=True)
    class Newer(Job):
        temperature: float = 0.0

    with pytest.raises(TypeError, match=r"Newer\.temperature needs a tag"):
        list(field_tags(Newer))
