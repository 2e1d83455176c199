"""Applies a built-in variant to a copy of a model, and measures how far its outputs moved."""

from evalkit.config.loader import ConfigLoader
from evalkit.config.overrides import parse_overrides
from evalkit.config.variants import expand_variants
from evalkit.guards.probes import Guarded
from evalkit.runtimes.swapping import apply_variant, copy_sharing_weights
from evalkit.swaps import choosing
from evalkit.swaps.swap import Context

TORCH = Context("torch", guard=Guarded)
# Heads wide enough for our attention, on any CPU.
WIDE = {"hidden_size": 128, "head_dim": 32}


def swap(model, name, context=TORCH, **options):
    sweeps = parse_overrides([f"{name}.{key}={value}" for key, value in options.items()])
    (variant,) = expand_variants(ConfigLoader(), [[name]], sweeps, {})
    changed, (coverage,) = apply_variant(copy_sharing_weights(model), variant, context)
    return changed, coverage


def error(a, b):
    return float((a - b).norm() / b.norm())


def prefer_our_kernels(monkeypatch):
    """No test relies on a timing: the last of these names that can run is the fastest."""
    names = ["torch", "apart", "onednn", "native", "halved", "fused", "preallocated"]
    monkeypatch.setattr(choosing, "_timed", {})
    monkeypatch.setattr(choosing, "_fastest", lambda ways: max(ways, key=names.index))
    monkeypatch.setattr("evalkit.swaps.decoding._CACHE_SIZES", (1,))
    return names
