"""`exclude` in a swap that follows another."""

import pytest
import tiny
from torch import nn

from evalkit import EvalkitError
from evalkit.swaps.custom import custom
from evalkit.swaps.drop_layers import drop_layers
from evalkit.swaps.linears import swap_linears
from evalkit.swaps.swap import Context


def swap(model, include=(), exclude=()):
    return swap_linears(model, lambda _: lambda *_: abs, [*include], [*exclude])


class Opaque(nn.Module):
    def __init__(self, layer):
        super().__init__()

    def forward(self, x):
        return x


EARLIER = {
    "gate_proj": lambda model: swap(model, ["gate_proj"]),
    "mlp.up_proj": lambda model: custom(model, Opaque, "LlamaMLP", [], [], Context()),
    "layers.1.*.q_proj": lambda model: drop_layers(model, [1], "attention", [], []),
}


@pytest.mark.parametrize("taken", EARLIER)
def test_exclude_may_name_what_an_earlier_swap_took_and_a_typo_is_still_an_error(taken):
    EARLIER[taken](model := tiny.build("llama"))
    with pytest.raises(EvalkitError, match="exclude=gate_prog matches no"):
        swap(model, exclude=["gate_prog"])
    with pytest.raises(EvalkitError, match=r"include=.* matches no"):
        swap(model, include=[taken])
    left = {name for name, layer in model.named_modules() if type(layer) is nn.Linear}
    assert set(swap(model, exclude=[taken]).counters) == left
