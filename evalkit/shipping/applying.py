"""Chooses the recipe that fits a model, and puts its variant into the model."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evalkit.errors import UsageError
from evalkit.job import Origin, Variant
from evalkit.runtimes.swapping import apply_variant, copy_sharing_weights, sign_weights
from evalkit.shipping.recipes import Recipe
from evalkit.store.identity import machine
from evalkit.swaps.backend import gpu_name
from evalkit.swaps.defaults import set_decoding
from evalkit.swaps.loops import can_loop
from evalkit.swaps.saving import forbid_saving
from evalkit.swaps.swap import Context


@dataclass(frozen=True)
class Fitted:
    recipe: Recipe
    # With `stop_loops`, if it ships with it.
    variant: Variant
    context: Context
    decoding: dict[str, Any]


def fit_recipe(
    model: Any,
    recipes: list[Recipe],
    backend: str | None,
    stop_loops: bool | None = None,
    check_model: bool = True,
) -> Fitted:
    if backend not in (None, "auto", "torch", "triton"):
        raise UsageError(f"backend={backend} is unknown: choose auto, torch or triton")
    signature, name = sign_weights(model), Path(getattr(model, "name_or_path", "")).name

    def fits(origin: Origin) -> bool:
        return (
            bool({*origin.signature} & {*signature}) if origin.signature else origin.model == name
        )

    fitting = [own for own in recipes if fits(own.origin)] or recipes
    fitting.sort(key=lambda own: not is_this_device(own, model))
    best, choices = fitting[0], dict[str, str]()
    for origin in (origin for origin in best.variant.origins if check_model and not fits(origin)):
        raise UsageError(
            f"the variant was judged on {origin.model}, and this model has other weights: "
            "judge it on this one, or pass check_model=False"
        )
    # Any CPU runs the kernels that were approved. Another kind of GPU times its own.
    for own in (
        own for own in reversed(fitting) if not gpu_name(model) or is_this_device(own, model)
    ):
        choices |= own.origin.choices
    if stop_loops is None and best.check:
        stop_loops = any(own.check and own.check.stop_loops for own in fitting)
    elif stop_loops is None:
        # A winner lists the guard if it had it. Such a model's usual metrics are judged under it.
        stop_loops = not best.is_judged and can_loop(model) and model.config.is_encoder_decoder
    decoding = dict(best.origin.decoding)
    if len({own.origin.decoding.get("language") for own in fitting}) > 1:
        decoding.pop("language", None)  # it was approved for several
    backend = backend or best.origin.keys.get("backend", "auto")
    return Fitted(best, best.with_guard(stop_loops), Context(backend, choices=choices), decoding)


def is_this_device(recipe: Recipe, model: Any) -> bool:
    """Of the kind that it was judged on. CPUs with the same instructions are one kind."""
    judged = recipe.origin.machine
    if gpu := gpu_name(model):
        return judged.get("device_name") == gpu
    is_cpu = judged.get("device") == "cpu"
    return is_cpu and judged.get("cpu_flags") == machine()["cpu_flags"]


def install(model: Any, fitted: Fitted) -> Any:
    # First on a copy, so that a variant which does not fit leaves the model as it was.
    apply_variant(copy_sharing_weights(model), fitted.variant, fitted.context)
    changed = apply_variant(model.eval(), fitted.variant, fitted.context)[0]
    set_decoding(changed, fitted.decoding)
    for own in (model, changed) if fitted.variant.steps else ():
        forbid_saving(own)
    return changed
