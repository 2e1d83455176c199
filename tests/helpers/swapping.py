"""Applies a built-in variant to a copy of a model, and measures how far its outputs moved."""

from evalkit.config.loader import ConfigLoader
from evalkit.config.overrides import parse_overrides
from evalkit.config.variants import expand_variants
from evalkit.guards.probes import Guarded
from evalkit.runtimes.swapping import apply_variant, copy_sharing_weights
from evalkit.swaps.swap import Context

TORCH = Context("torch", guard=Guarded)


def swap(model, name, context=TORCH, **options):
    sweeps = parse_overrides([f"{name}.{key}={value}" for key, value in options.items()])
    (variant,) = expand_variants(ConfigLoader(), [[name]], sweeps, {})
    changed, (coverage,) = apply_variant(copy_sharing_weights(model), variant, context)
    return changed, coverage


def error(a, b):
    return float((a - b).norm() / b.norm())
