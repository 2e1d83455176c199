"""Chooses the recipe that fits a model, and puts its variant into the model."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evalkit.errors import EvalkitError, UsageError
from evalkit.files import default_cache_dir
from evalkit.job import Provenance, Variant
from evalkit.runtimes.swapping import apply_variant, copy_sharing_weights, sign_weights
from evalkit.shipping.recipes import Recipe
from evalkit.store.identity import instruction_limits, machine
from evalkit.store.model_files import hash_checkpoint
from evalkit.swaps.backend import gpu_name
from evalkit.swaps.defaults import set_decoding
from evalkit.swaps.experts import EXPERTS, stacked_layers
from evalkit.swaps.loops import can_generate_text
from evalkit.swaps.saving import forbid_casting, forbid_saving, refuse_saving
from evalkit.swaps.shapes import Limits, refuse_other_shapes
from evalkit.swaps.swap import Context


class OtherModelError(EvalkitError, ValueError):
    """The model is not the one that was judged, as in its weights, dtype or kind of device."""


@dataclass(frozen=True)
class Fitted:
    """Holds the recipe chosen for a model, and all that is needed to install it."""

    recipe: Recipe
    # With `stop_loops`, if it ships with it.
    variant: Variant
    context: Context
    # All those that were judged on this model, in its dtype and on its kind of device.
    judged: list[Recipe]

    @property
    def decoding(self) -> dict[str, Any]:
        """Return the first decoding judged, or the first that samples, widened for the others."""
        judged = [r.provenance.decoding for r in self.judged if r.provenance.decoding]
        judged.sort(key=lambda settings: not settings.get("do_sample"))
        decoding = dict(judged[0]) if judged else {}
        if len({settings.get("language") for settings in judged}) > 1:
            decoding.pop("language", None)
        if "max_new_tokens" in decoding:
            decoding["max_new_tokens"] = max(s.get("max_new_tokens", 0) for s in judged)
        return decoding

    @property
    def tested_shapes(self) -> list[Limits]:
        """Return the limits that the model must be held to, unless some check covers all shapes."""
        checks = [recipe.check for recipe in self.judged if recipe.check]
        limits = [((check.evidence or {}).get("shapes") or {}).get("limits") for check in checks]
        return [] if None in limits else [*filter(None, limits)]


def fit_recipe(
    model: Any,
    recipes: list[Recipe],
    backend: str | None,
    stop_loops: bool | None = None,
    check_model: bool = True,
) -> Fitted:
    """Choose the recipe that best matches the model's weights, dtype and device."""
    if backend not in (None, "auto", "torch", "triton"):
        raise UsageError(f"backend={backend} is unknown: choose auto, torch or triton")
    if check_model and vars(model).get("save_pretrained") is refuse_saving:
        raise OtherModelError(
            "this model has a variant in it already: load it anew and apply one stack, as in a+b"
        )
    signature = sign_weights(model)
    fitting = [r for r in recipes if has_weights_of(r.provenance, model, signature)] or recipes
    fitting.sort(key=lambda recipe: len(_find_mismatches(recipe, model)))
    best, choices = fitting[0], dict[str, str]()
    if check_model:
        _refuse_other_model(best, model, signature)
    # Checks in another dtype, or on another kind of device, say nothing of this model.
    alike = [r for r in fitting if _find_mismatches(r, model) == _find_mismatches(best, model)]
    # Any CPU runs the kernels that were approved. Another kind of GPU times its own.
    for recipe in reversed(fitting):
        if not gpu_name(model) or was_judged_on_device(recipe, model):
            choices |= recipe.provenance.choices
    if stop_loops is None and best.check:
        stop_loops = any(recipe.check and recipe.check.stop_loops for recipe in fitting)
    elif stop_loops is None:
        # A winner lists the guard if it had it. Such a model's usual metrics are judged under it.
        stop_loops = (
            not best.is_judged and can_generate_text(model) and model.config.is_encoder_decoder
        )
    backend = backend or best.provenance.keys.get("backend", "auto")
    return Fitted(best, best.with_loop_guard(stop_loops), Context(backend, choices=choices), alike)


def has_weights_of(provenance: Provenance, model: Any, signature: list[str]) -> bool:
    if provenance.signature:
        return bool({*provenance.signature} & {*signature})
    return provenance.model == Path(getattr(model, "name_or_path", "")).name


def was_judged_on_device(recipe: Recipe, model: Any) -> bool:
    """Tell whether it was judged on the model's kind of GPU, or its CPU's instruction set."""
    judged = recipe.provenance.machine
    if gpu := gpu_name(model):
        return judged.get("device_name") == gpu
    return (
        judged.get("device") == next(model.parameters()).device.type
        and judged.get("cpu_flags") == machine()["cpu_flags"]
        and judged.get("instruction_limits", {}) == instruction_limits(machine())
    )


def find_changed_files(provenance: Provenance, folder: Path, cache_dir: str) -> list[str]:
    """List a checkpoint's files that are not as they were judged, absent and new ones included."""
    then = provenance.files
    # A Hub commit stands for its files, of which a cache may hold more or fewer.
    if not then or provenance.keys.get("revision") == folder.name:
        return []
    now = hash_checkpoint(folder, any(name.endswith(".py") for name in then), cache_dir)
    return sorted(name for name in then.keys() | now.keys() if then.get(name) != now.get(name))


def _refuse_other_model(recipe: Recipe, model: Any, signature: list[str]) -> None:
    problems = [
        f"on {provenance.model}, and this model has other weights: judge it on this one"
        for provenance in recipe.variant.provenances
        if not has_weights_of(provenance, model, signature)
    ]
    provenance, folder = recipe.provenance, Path(getattr(model, "name_or_path", "")).resolve()
    if str(folder) == provenance.keys.get("model"):  # the signature sees no config, and few weights
        for name in find_changed_files(provenance, folder, default_cache_dir()):
            if name in provenance.files and (folder / name).exists():
                problems.append(f"before {provenance.model}/{name} changed: approve it again")
    is_lossy = recipe.variant.provenances and not recipe.variant.is_exact
    if is_lossy and stacked_layers(model) and EXPERTS not in provenance.choices:
        problems.append("when no swap reached this model's experts: approve it again")
    if problems := problems or _find_mismatches(recipe, model):
        raise OtherModelError(f"the variant was judged {problems[0]}")


def _find_mismatches(recipe: Recipe, model: Any) -> list[str]:
    """List how the model would compute otherwise than the one that was judged."""
    judged, reasons = recipe.provenance.machine, []
    floats = (weight.dtype for weight in model.parameters() if weight.is_floating_point())
    dtype = str(next(floats, None)).removeprefix("torch.")
    if (wanted := recipe.provenance.keys.get("dtype", dtype)) != dtype:
        reasons.append(f"in {wanted}, and this model is in {dtype}: load it with dtype={wanted!r}")
    if judged and not was_judged_on_device(recipe, model):
        limits = [f"{name}={value}" for name, value in judged.get("instruction_limits", {}).items()]
        flags = [*judged.get("cpu_flags", []), *limits] if judged.get("device") == "cpu" else []
        kind = " ".join([str(judged.get("device_name")), *flags])
        reasons.append(f"on {kind}, and this model is on another: use a device of that kind")
    return reasons


def install(model: Any, fitted: Fitted, check_model: bool = True) -> Any:
    """Apply the variant in place, with its decoding settings and its guards against misuse."""
    # First on a copy, so that a variant which does not fit leaves the model as it was.
    apply_variant(copy_sharing_weights(model), fitted.variant, fitted.context)
    changed = apply_variant(model.eval(), fitted.variant, fitted.context)[0]
    set_decoding(changed, fitted.decoding)
    refuse_other_shapes(changed, fitted.tested_shapes)
    if fitted.variant.steps:
        for module in (model, changed):
            forbid_saving(module)
            if check_model and fitted.recipe.provenance.machine:
                forbid_casting(module)
    return changed
