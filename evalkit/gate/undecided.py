"""Says why the data leaves a loss undecided, and how much more it would take."""

import math
from dataclasses import dataclass, field, replace

from evalkit.gate.budget import Budget
from evalkit.gate.excess import Excess, groups_to_prove
from evalkit.gate.reasons import obstacle
from evalkit.gate.units import Units
from evalkit.gate.verdict import Judgement, Verdict
from evalkit.text import count_of


@dataclass(frozen=True)
class Wording:
    """Holds the words for the user's data, and for the remedies that the command has."""

    units: Units = field(default_factory=Units)
    loop_guard: str = "lower max_new_tokens if the task has it, or in torch set stop_loops=true"
    fixed_groups: str = "groups=fixed"


def explain_undecided(
    judgement: Judgement,
    fixed: Judgement | None,
    excess: Excess,
    budget: Budget,
    confidence: float,
    wording: Wording,
) -> Judgement:
    """Give the judgement its reason. `fixed` is the one for the data's own groups, if any."""
    units, is_few = wording.units, excess.lacks_groups(confidence)
    if fixed is None or (fixed.verdict is Verdict.INCONCLUSIVE and not is_few):
        source = f", from more {units.group}s" if fixed else ""
        step = _ask_for_more(judgement, excess, budget, confidence, units, source)
        problem = f"too little data to decide: {_describe_reach(judgement, budget)}, over {budget}"
        return replace(judgement, reason=obstacle(problem, step))
    these = name_groups(excess.group_count, units)
    more_groups = f"more {units.group}s"
    if is_few:
        more_groups = groups_wanted(excess.group_count, confidence, units)
    elif judgement.samples_needed:
        more_groups = f"{units.roughly(judgement.samples_needed)} from more {units.group}s"
    if fixed.verdict is Verdict.INCONCLUSIVE:
        reach = _describe_reach(fixed, budget)
        problem = f"too little data: {reach} for {these}, and is unknown for others"
        more_data = _ask_for_more(fixed, excess, budget, confidence, units)
        step = f"{more_data}, and {more_groups} or {wording.fixed_groups}"
    else:
        problem = f"for {these} {fixed.reason}, but that is not shown for others"
        verb = "approve" if fixed.verdict is Verdict.APPROVED else "reject"
        step = f"use {wording.fixed_groups} to {verb} it for {these}, or give {more_groups}"
    return replace(judgement, reason=obstacle(problem, step))


def name_groups(count: int, units: Units) -> str:
    return f"this {units.group}" if count == 1 else f"these {count:,} {units.group}s"


def groups_wanted(count: int, confidence: float, units: Units) -> str:
    """Name the groups that it takes to speak for others, to someone who has `count` of them."""
    least = math.ceil(groups_to_prove(confidence))
    return count_of(least, units.group) + (" with equal shares" if count >= least else "")


def _describe_reach(judgement: Judgement, budget: Budget) -> str:
    if judgement.loss_high is None:
        return "the loss may be of any size"
    return f"the loss may be up to {budget.format_loss(judgement.loss_high)}"


def _ask_for_more(
    judgement: Judgement,
    excess: Excess,
    budget: Budget,
    confidence: float,
    units: Units,
    source: str = "",
) -> str:
    if not judgement.samples_needed:
        if excess.hides_losses and (judgement.loss or 0) < budget.amount:
            return "transcribe more of the audio, as a model's transcripts cannot settle it"
        return "change the variant or the budget: no data can settle a loss right at the budget"
    have = units.exactly(excess.samples).removesuffix(" of audio")
    step = f"give {units.roughly(judgement.samples_needed)} (you have {have}){source}"
    if (judgement.loss or 0) <= budget.amount:
        return step
    # That much data settles only a loss that stays as large as it seems.
    step += ", to reject it"
    to_approve = excess.samples_to_settle(excess.level(budget.amount), confidence, is_harmless=True)
    if to_approve and to_approve > judgement.samples_needed and (judgement.loss_low or 0) <= 0:
        step += f"; if it is harmless, approval takes {units.roughly(to_approve)}"
    return step
