"""A kernel loop with no language model in it: change one setting at a time, and keep what scores.

    python examples/hill_climb.py data=hf:stanfordnlp/sst2:validation budget=3pp

An agent does the same, and writes the kernel's text itself.
"""

import random
import sys
from pathlib import Path

import evalkit

KERNEL = '''import torch


class Kernel(torch.nn.Module):
    """DistilBERT's feed-forward layer, with only its strongest neurons."""

    def __init__(self, layer):
        super().__init__()
        strength = layer.lin1.weight.norm(dim=1) * layer.lin2.weight.norm(dim=0)
        kept = strength.topk(int(len(strength) * {kept})).indices
        weights = layer.lin1.weight[kept], layer.lin1.bias[kept], layer.lin2.weight[:, kept]
        self.up, self.shift, self.down = (weight.to(torch.{dtype}) for weight in weights)
        self.bias = layer.lin2.bias

    def forward(self, x):
        h = torch.nn.functional.linear(x.to(self.up.dtype), self.up, self.shift)
        return ({activation} @ self.down.T).to(x.dtype) + self.bias
'''
CHOICES = {
    "kept": [1.0, 0.875, 0.75, 0.625, 0.5, 0.25],
    "dtype": ["float32", "bfloat16"],
    "activation": ["torch.nn.functional.gelu(h)", "h.relu()"],
}
TRIES = 16


def main(keys: dict[str, str]) -> None:
    file, rng = Path("climbing/ffn.py"), random.Random(0)
    file.parent.mkdir(exist_ok=True)
    best, best_score, seen = {name: values[0] for name, values in CHOICES.items()}, 0.0, []
    with evalkit.Workbench(**{"task": "sst2"} | keys) as bench:
        for _ in range(TRIES):
            near = [best | {name: value} for name in CHOICES for value in CHOICES[name]]
            if not (fresh := [settings for settings in near if settings not in seen]):
                break
            seen.append(settings := rng.choice(fresh))
            file.write_text(KERNEL.format(**settings))
            found = bench.attempt(f"{file}:Kernel", replaces="FFN")
            print(f"{found.number:3} {found.status:10} {found.score:.2f}", *settings.values())
            if found.status == "promising" and found.score > best_score:
                best, best_score = settings, found.score
        if not best_score:
            sys.exit("Nothing was promising, so nothing is submitted.")
        file.write_text(KERNEL.format(**best))
        row = bench.submit(f"{file}:Kernel", replaces="FFN")
    print(f"{row.verdict}: {row.reason}\n{row.details['record']}")


if __name__ == "__main__":
    main(dict(word.split("=", 1) for word in sys.argv[1:]))
