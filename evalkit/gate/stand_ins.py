"""Allows for references that a model wrote. docs/method.md gives the measurements behind this."""

from dataclasses import dataclass

import numpy as np

from evalkit.gate.reasons import obstacle

# Less of a loss than this has never shown against a reference model that is trusted.
VISIBLE_SHARE = 0.6
# It is trusted if it makes at most this share of the baseline's errors on the transcribed samples,
# once the baseline has made enough errors on them to tell.
_BETTER, _TELLING_ERRORS = 0.8, 20
# Without those, it must be this much larger, and differ from the baseline on no more of the words.
_LARGER, _MOST_DISAGREEMENT = 1.5, 0.25


@dataclass(frozen=True)
class StandIn:
    """Says which samples a model has labelled, and what shows how good that model is."""

    # The numbers of those samples.
    labelled: list[int]
    # On samples that have a transcript: its errors, the baseline's, and the edits between the two.
    errors: float
    baseline_errors: float
    disagreements: float
    # Its size over the baseline's, or None if the two are different kinds of model.
    size_ratio: float | None

    @property
    def is_checked(self) -> bool:
        is_plainly_worse = self.errors > 2 * self.baseline_errors + 2
        return is_plainly_worse or max(self.errors, self.baseline_errors) >= _TELLING_ERRORS

    def visible_shares(self, samples: int, unit: str) -> np.ndarray:
        """Return, for each sample, the share of a true loss that its counts are sure to show."""
        shares = np.ones(samples)
        shares[self.labelled] = VISIBLE_SHARE
        if unit == "%" and self.is_checked and self.disagreements > self.baseline_errors:
            # Its own errors swell the baseline's, of which the budget is a share.
            shares[self.labelled] *= max(self.baseline_errors, 1) / self.disagreements
        return shares

    def describe_distrust(self, baseline: np.ndarray) -> str | None:
        """Return why its transcripts carry no approval, if so. `baseline` is that side's counts."""
        if self.is_checked:
            if self.errors <= _BETTER * self.baseline_errors:
                return None
            return obstacle(
                f"the reference model is not clearly better than the baseline ({self.errors:,.0f} "
                f"errors against {self.baseline_errors:,.0f} on your transcripts)",
                "give a stronger model as reference=",
            )
        errors, length = baseline[self.labelled].sum(axis=0)
        if (self.size_ratio or 0) >= _LARGER and errors <= _MOST_DISAGREEMENT * length:
            return None
        return obstacle(
            "nothing shows that the reference model is better than the baseline",
            "transcribe about 10 minutes of the audio, or give a larger model of the same kind",
        )
