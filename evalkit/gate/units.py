"""Words an amount of data as its owner counts it, such as in minutes of audio."""

import math
from dataclasses import dataclass

from evalkit.text import count_of, format_duration

SECOND = "second"


@dataclass(frozen=True)
class Units:
    noun: str = "sample"
    # How many of those a sample holds, on average.
    per_sample: float = 1.0
    # What the data's groups are.
    group: str = "group"

    def exactly(self, samples: float) -> str:
        return self._format(samples * self.per_sample)

    def roughly(self, samples: float) -> str:
        """Word an estimate, rounded up to two figures."""
        amount = samples * self.per_sample
        step = 1 if self.noun == SECOND else 10 ** max(0, len(str(int(amount))) - 2)
        return f"about {self._format(math.ceil(amount / step) * step)}"

    def _format(self, amount: float) -> str:
        if self.noun == SECOND:
            return f"{format_duration(amount)} of audio"
        return count_of(round(amount), self.noun)
