"""Gives each tensor a type, so that their harms add up to the least for each size of the whole."""

import numpy as np

from evalkit.worker.answers import Menu

# After each tensor, only the least harmful mix is kept in each of this many spans of size.
_SPANS = 8192


class Frontier:
    """Holds the mixes that no other beats in both size and harm, from the smallest on."""

    def __init__(self, menu: Menu) -> None:
        self._tensors = menu["tensors"]
        self.sizes, self.harms = np.array([menu["fixed_bytes"]]), np.zeros(1)
        # For each tensor, and each mix so far: which earlier mix it extends, and by which option.
        self._steps: list[np.ndarray] = []
        for options in self._tensors.values():
            sizes = np.add.outer(self.sizes, [option["bytes"] for option in options]).ravel()
            harms = np.add.outer(self.harms, [option["harm"] for option in options]).ravel()
            order = np.lexsort((harms, sizes))
            least_before = np.minimum.accumulate(np.append(np.inf, harms[order]))[:-1]
            kept = order[harms[order] < least_before]
            spans = (sizes[kept] - sizes.min()) * _SPANS // (np.ptp(sizes) + 1)
            # The smallest of all stays too.
            kept = kept[(np.diff(spans, append=_SPANS) > 0) | (kept == kept[0])]
            self.sizes, self.harms = sizes[kept], harms[kept]
            self._steps.append(kept)

    def types(self, mix: int) -> dict[str, str]:
        """Return each tensor's type in the mix of that number."""
        chosen = {}
        for (name, options), step in reversed(
            [*zip(self._tensors.items(), self._steps, strict=True)]
        ):
            mix, option = divmod(int(step[mix]), len(options))
            chosen[name] = options[option]["type"]
        return dict(reversed(chosen.items()))

    def smallest_within(self, harm: float) -> int:
        return int(np.argmax(self.harms <= harm))
