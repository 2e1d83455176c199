"""Writes a folder that a service loads without evalkit: by its own code, or as a checkpoint."""

import contextlib
import io
import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file

from evalkit.errors import EvalkitError, UsageError
from evalkit.files import write_json
from evalkit.job import UNCHANGED, Job, Model, Step, Variant
from evalkit.masking import find_masks
from evalkit.measure.device import choose_device
from evalkit.measure.loading import choose_dtype, explained_loading
from evalkit.measure.session import Session
from evalkit.planning.preflight import check_jobs
from evalkit.runtimes.swapping import (
    apply_variant,
    context_of,
    copy_sharing_weights,
    save_calibration,
    sign_weights,
)
from evalkit.shipping import compressed, load
from evalkit.shipping.applying import Fitted, find_changed_files, fit_recipe, has_weights_of
from evalkit.shipping.bundling import UserFiles, copy_evalkit_code
from evalkit.shipping.recipes import Recipe
from evalkit.store.identity import machine
from evalkit.swaps.backend import gpu_name
from evalkit.swaps.defaults import set_decoding
from evalkit.tasks.embedding import EmbeddingTask
from evalkit.usercode.scopes import IMPORTS
from evalkit.usercode.targets import load_target
from evalkit.usercode.tracing import Trace, watching_paths

# Runs load.py as a service would. The files that were copied must not be read in their old places.
_TRIAL = """
import json, os, runpy, sys
folder, originals = sys.argv[1], set(json.load(sys.stdin))
def refuse(event, args):
    if event == "open" and isinstance(args[0], str) and os.path.abspath(args[0]) in originals:
        sys.exit(f"the kernel reads {args[0]} by a fixed path: find it from __file__")
sys.addaudithook(refuse)
runpy.run_path(os.path.join(folder, "load.py"))["load"]()
"""
_POSITION_LIMITS = ("max_target_positions", "max_position_embeddings")


@dataclass
class Exported:
    variant: str
    requirements: list[str]
    # The user's files, by their places in the folder.
    copied: list[str]
    is_checkpoint: bool
    warnings: list[str]


def export(
    recipes: list[Recipe],
    job: Job,
    proofs: dict[str, Path],
    output: Path,
    allowed: Sequence[str],
    packed: bool = False,
) -> Exported:
    """Export the model that `job` names and loads. `proofs` are copied along, by their names.

    With `packed`, the folder is a checkpoint in the compressed-tensors format.
    """
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise UsageError(f"{output} is not empty: move it, or choose another --output")
    (parent := output.resolve().parent).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=parent, prefix=".export-") as scratch:
        (folder := Path(scratch, "model").absolute()).mkdir()
        exported = (
            _pack(recipes, job, folder) if packed else _assemble(recipes, job, folder, allowed)
        )
        for name, proof in proofs.items():
            shutil.copyfile(proof, folder / name)
        # safetensors writes files that a service under another user could not read.
        for path in folder.glob("*.safetensors"):
            shutil.copymode(next(folder.glob("*.json")), path)
        output.mkdir(exist_ok=True)
        for path in folder.iterdir():
            shutil.move(path, output)
    return exported


def _load_and_fit(recipes: list[Recipe], job: Job) -> tuple[load.Manifest, Any, Fitted]:
    manifest = _initial_manifest(job.model)
    if edited := find_changed_files(recipes[0].provenance, Path(job.model.folder), job.cache_dir):
        raise EvalkitError(
            f"{job.model.name}/{edited[0]} is not as it was judged: approve it again"
        )
    with explained_loading(job, "export"):
        manifest["model_class"], model = _load_as_judged(manifest, recipes[0], job.model)
    return manifest, model, fit_recipe(model, recipes, job.backend)


def _pack(recipes: list[Recipe], job: Job, folder: Path) -> Exported:
    """Write a checkpoint with packed weights, and check that transformers loads those very ones."""
    compressed.refuse_other_swaps(recipes[0].variant)  # before the long load
    _, model, fitted = _load_and_fit(recipes, job)
    changed, steps = copy_sharing_weights(model), []
    for number, step in enumerate(fitted.variant.steps):
        if compressed.is_lossy(step):  # the others come last, and take only what these leave
            steps.append(_calibrated(number, changed, fitted, folder.parent))
            changed = apply_variant(changed, Variant("", (steps[-1],)), fitted.context)[0]
    layers, inputs = (
        compressed.round_in_place(model, steps, fitted.context),
        _self_test_inputs(model),
    )
    expected, dtype = inputs | load.replay(model, inputs), model.dtype
    with contextlib.redirect_stderr(io.StringIO()):  # the library's progress bars
        describe = compressed.compress(model, layers)
    _save_model(model, fitted, folder)
    model.config.dtype = dtype  # it loads as it was judged, though its tensors may be narrower
    model.config.save_pretrained(folder)
    describe(folder)
    _save_processor(job, folder)
    with contextlib.redirect_stderr(io.StringIO()):
        reloaded = compressed.load_without_activation_rounding(folder, model)
    if (error := load.find_difference(reloaded, expected)) is not None:
        raise EvalkitError(
            f"transformers loads the packed checkpoint with outputs that are off by {error:.2%}: "
            "leave out --format"
        )
    left_out = [step.name for step in fitted.variant.steps if not compressed.is_lossy(step)]
    warnings = [f"a checkpoint has no place for {' or '.join(left_out)}"] if left_out else []
    if fitted.tested_shapes:
        warnings.append(
            "it was approved for the tested shapes only, and no engine will enforce that"
        )
    return Exported(fitted.variant.label, ["compressed-tensors"], [], True, warnings)


def _assemble(recipes: list[Recipe], job: Job, folder: Path, allowed: Sequence[str]) -> Exported:
    """Write the export's files into `folder`, and check that it loads by itself."""
    manifest, model, fitted = _load_and_fit(recipes, job)
    if find_masks([manifest, [step.options for step in fitted.variant.steps]]):
        raise UsageError("an option is a secret, which no export may hold: read it from a variable")
    manifest["weights_hash"], decoding = load.hash_weights(model), fitted.decoding
    inputs, trace = _self_test_inputs(model), Trace()
    IMPORTS.forget()  # what a module reads as it is imported must be seen
    changed, steps = copy_sharing_weights(model), []
    for number in range(len(fitted.variant.steps)):
        steps.append(ready := _calibrated(number, changed, fitted, folder.parent))
        with trace.recording(), watching_paths():
            changed = apply_variant(changed, Variant("", (ready,)), fitted.context)[0]
    with trace.recording(), watching_paths():
        expected = inputs | load.replay(changed, inputs)
    if expected.keys() == inputs.keys():
        raise EvalkitError("this model gives no logits, so it can have no self-test: use apply")
    save_file(expected, folder / "self_test.safetensors")
    user_files = UserFiles(tuple(steps), read := trace.dependencies())
    user_files.copy_to(folder, allowed)
    manifest |= {
        "variant": fitted.variant.label,
        "steps": [user_files.describe(step, folder) for step in steps],
        "paths": user_files.import_paths(),
        "backend": fitted.context.backend,
        "choices": fitted.context.choices,
        "decoding": decoding,
        "tested_shapes": fitted.tested_shapes,
        "exported_on": gpu_name(model) or " ".join([machine()["cpu"], *machine()["cpu_flags"]]),
    }
    write_json(folder / "export.json", manifest, indent=1)
    shutil.copyfile(load.__file__, folder / "load.py")
    copy_evalkit_code(folder / "code")
    _save_processor(job, folder)
    extras = ["pillow"] if model.main_input_name == "pixel_values" else []
    extras += ["timm"] if model.config.model_type == "timm_wrapper" else []
    extras += [package for step in steps for package in step.traits.packages]
    extras += ["triton"] if _mentions_triton(folder, user_files) else []
    # A chosen kernel may serve only shapes that the self-test lacks.
    is_chosen = not {"native", "halved"}.isdisjoint(fitted.context.choices.values())
    extras += ["numba"] if is_chosen or "evalkit_kernels.cpu.vectors" in sys.modules else []
    requirements = user_files.requirements(["torch", "transformers", *extras])
    (folder / "requirements.txt").write_text("".join(f"{line}\n" for line in requirements))
    copied = [user_files.place(path) for path in user_files.files]
    is_checkpoint = _save_checkpoint(model, fitted, inputs, folder)
    warnings = []
    if is_checkpoint and fitted.variant.stops_loops:
        warnings.append("the plain checkpoint lacks stop_loops, which only load.py installs")
    if read.variables:
        warnings.append(f"set as here what the kernel reads: {', '.join(read.variables)}")
    _load_in_new_process(folder, user_files)
    return Exported(fitted.variant.label, requirements, copied, is_checkpoint, warnings)


def _initial_manifest(model: Model) -> load.Manifest:
    device, is_local = choose_device(model.device), Path(model.name).expanduser().exists()
    dtype = str(choose_dtype(model, device)).removeprefix("torch.")
    options = {"attn_implementation": model.attention, "trust_remote_code": model.has_code}
    return {
        "model": model.folder if is_local else model.name,
        "revision": None if is_local else Path(model.folder).name,
        "from_pretrained": {"dtype": dtype} | options | model.model_args,
        "device": device.type,
    }


def _load_as_judged(manifest: load.Manifest, recipe: Recipe, spec: Model) -> tuple[str, Any]:
    """Return the model's class and the model. If no record names the class, the weights tell."""
    if recipe.check and (name := recipe.check.model_class) and hasattr(transformers, name):
        return name, load.load_plain(manifest | {"model_class": name}, spec.folder)[0]
    failures = []
    for name in _guess_classes(recipe, spec):
        try:
            model, missing = load.load_plain(manifest | {"model_class": name}, spec.folder)
        except ValueError as error:  # as an Auto class raises for a config that it does not know
            failures.append(error)
            continue
        if recipe.provenance.signature:
            fits = has_weights_of(recipe.provenance, model, sign_weights(model))
        else:
            fits = all(key.endswith(EmbeddingTask.unused_weights) for key in missing)
        if fits:
            return name, model
        failures.append(ValueError(f"a {name} would have other weights"))
    raise failures[0]


def _guess_classes(recipe: Recipe, spec: Model) -> list[str]:
    config = json.loads(Path(spec.folder, "config.json").read_bytes())
    names = []
    if recipe.job:
        task_class = getattr(load_target(recipe.job.task.source), "model_class", None)
        names.append(getattr(task_class, "__name__", ""))
    if spec.has_code:
        names += [name for name in config.get("auto_map", {}) if name.startswith("AutoModelFor")]
    names += config.get("architectures") or []
    if "pretrained_cfg" in config:  # timm's own config names no class of transformers
        names.append("AutoModelForImageClassification")
    names += ["AutoModelForCausalLM", "AutoModel"] if recipe.provenance.signature else ["AutoModel"]
    return [name for name in dict.fromkeys(names) if hasattr(transformers, name)]


def _calibrated(number: int, model: Any, fitted: Fitted, scratch: Path) -> Step:
    """Return that step with a saved calibration, on the samples that its approval set aside."""
    step = fitted.variant.steps[number]
    if not (step.calibration and (declared := step.traits.calibration)):
        return step
    if not (job := fitted.recipe.job) or not (check := fitted.recipe.check):
        raise UsageError(
            f"{step.name} must calibrate on data: export its record, or give its {declared.file}"
        )
    checks = [recipe.check for recipe in fitted.judged if recipe.check]
    hashes = ([h for key, h in c.choices.items() if key.startswith("gptq ")] for c in checks)
    if len({(c.data.calibration, *h) for c, h in zip(checks, hashes, strict=True)}) > 1:
        raise EvalkitError(f"{step.name} was calibrated anew for each check: export one's record")
    (job,) = check_jobs([job], lambda _: None)
    if job.draw.calibration_fingerprint != check.data.calibration:
        raise EvalkitError(f"{job.data.source} has changed since the approval: approve it again")
    session = Session(lambda **_: None, given=model)
    reserved = session.open(job).reserved
    context = session.side(UNCHANGED, checked=False).calibrating(reserved)
    context = context_of(fitted.variant, number, replace(context, choices=fitted.context.choices))
    return save_calibration(model, step, context, tempfile.mkstemp(".safetensors", dir=scratch)[1])


def _self_test_inputs(model: Any) -> dict[str, torch.Tensor]:
    """Make a short input and a longer one, as the two may run different kernels."""
    config, name, cases = model.config, model.main_input_name, {}
    generator = torch.Generator().manual_seed(0)
    shape: tuple[int, ...]
    limits = (getattr(config, key, 0) for key in _POSITION_LIMITS)
    for case, length in (("short", 2), ("long", min([48, *(n for n in limits if n and n > 0)]))):
        words = getattr(config.get_text_config(), "vocab_size", 1)
        inputs = {"input_ids": torch.randint(words, (1, length), generator=generator)}
        if config.is_encoder_decoder:
            inputs["decoder_input_ids"] = inputs["input_ids"].flip(1)
        if name == "input_values":
            inputs[name] = torch.randn(1, 4000 + 400 * length, generator=generator)
        elif name == "pixel_values":
            sizes = getattr(config, "pretrained_cfg", {}).get("input_size", [224])
            side = getattr(config, "image_size", None) or sizes[-1]
            shape = 2 if case == "long" else 1, getattr(config, "num_channels", 3), side, side
            inputs[name] = torch.randn(shape, generator=generator)
        elif config.model_type == "whisper":
            shape = 1, config.num_mel_bins, 2 * config.max_source_positions
            inputs[name] = torch.randn(shape, generator=generator) / 2
            inputs[name][..., shape[2] * length // 100 :] = -0.5  # as padding is
        elif name != "input_ids":
            raise EvalkitError(f"no self-test can be made for a model of {name}: use evalkit.apply")
        for key in {name, "decoder_input_ids"} & inputs.keys():
            is_float = inputs[key].is_floating_point()
            cases[f"{case}.in.{key}"] = inputs[key].to(model.dtype) if is_float else inputs[key]
    return cases


def _save_processor(job: Job, folder: Path) -> None:
    """Save the processor part by part, which is how the pipeline looks for it."""
    with contextlib.suppress(OSError, ValueError):  # a checkpoint need not have one
        options = {"trust_remote_code": job.model.has_code}
        processor = transformers.AutoProcessor.from_pretrained(job.model.folder, **options)
        parts = [getattr(processor, name, None) for name in ("tokenizer", "feature_extractor")]
        for part in [part for part in parts if part is not None] or [processor]:
            part.save_pretrained(folder)


def _save_model(model: Any, fitted: Fitted, folder: Path) -> None:
    """Save it as a checkpoint, with the decoding that was approved."""
    set_decoding(model, fitted.decoding)
    settings = getattr(model, "generation_config", None) if model.can_generate() else None
    if settings:  # save_pretrained refuses idle settings, such as a temperature without sampling
        model.generation_config = transformers.GenerationConfig()
    model.save_pretrained(folder)
    if settings:
        settings.to_json_file(folder / "generation_config.json")


def _mentions_triton(folder: Path, user_files: UserFiles) -> bool:
    if (folder / "code" / "evalkit_kernels" / "gpu").exists():
        return True
    return any(b"import triton" in f.read_bytes() for f in user_files.files if f.suffix == ".py")


def _save_checkpoint(model: Any, fitted: Fitted, inputs: Any, folder: Path) -> bool:
    """Save a plain checkpoint if the lossy steps leave one that loads with the same outputs."""
    steps = [
        s for s in fitted.variant.steps if s.traits.role != "lossless" and not s.traits.stops_loops
    ]
    if any(step.traits.role not in ("drop", "precision") for step in steps):
        return False
    model, coverages = apply_variant(model, Variant("", tuple(steps)), fitted.context)
    is_ordinary = not any(type(layer).__module__.startswith("evalkit") for layer in model.modules())
    if not is_ordinary or not any(coverage.weights for coverage in coverages):
        return False
    inputs = {k: t.to(model.dtype) if t.is_floating_point() else t for k, t in inputs.items()}
    _save_model(model, fitted, plain := folder.with_name("plain"))
    reloaded = type(model).from_pretrained(plain).to(model.device)
    if load.find_difference(reloaded, inputs | load.replay(model, inputs)) is not None:
        return False
    for path in plain.iterdir():
        path.replace(folder / path.name)
    return True


def _load_in_new_process(folder: Path, user_files: UserFiles) -> None:
    command = [sys.executable, "-B", "-c", _TRIAL, str(folder)]
    originals = json.dumps([str(path) for path in user_files.files])
    done = subprocess.run(
        command, input=originals, capture_output=True, text=True, cwd=folder.parent
    )
    if done.returncode:
        cause = (done.stderr.strip().splitlines() or ["it crashed"])[-1]
        raise EvalkitError(f"the exported model does not load by itself: {cause}")
