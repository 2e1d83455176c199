"""Loads this folder's model, with its variant in it. It needs torch and transformers alone.

    from load import load, pipeline

    model = load()
    pipe = pipeline("automatic-speech-recognition")

`python load.py [WEIGHTS]` runs the self-test. `export.json` says what is loaded.
"""

import contextlib
import hashlib
import importlib
import importlib.util
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypedDict

import torch
import transformers
from safetensors.torch import load_file

HERE = Path(__file__).resolve().parent
_FORMAT_VERSION = 3
_PACKAGES = ("evalkit", "evalkit_kernels")
_OUTPUTS = ("logits", "start_logits", "end_logits", "last_hidden_state")
_KEPT_CLASSES = 256


class ExportedStep(TypedDict):
    swap: str
    options: dict[str, Any]
    # The options that name a file of this folder, and those that name code.
    files: dict[str, str]
    code: dict[str, str]
    takes_context: bool


class Manifest(TypedDict, total=False):
    """Holds what export.json says."""

    model: str
    revision: str | None
    model_class: str
    from_pretrained: dict[str, Any]
    device: str
    weights_hash: str
    variant: str
    steps: list[ExportedStep]
    paths: list[str]
    backend: str
    choices: dict[str, str]
    decoding: dict[str, Any]
    tested_shapes: list[Any]
    exported_on: str


class SelfTestError(RuntimeError):
    pass


def load(weights: Any = None, device: Any = None, check: bool = True) -> Any:
    """Load the model. `weights` is a folder or Hub id, if the checkpoint has moved since export."""
    manifest = _read_manifest()
    model = load_plain(manifest, weights, device)[0]
    if check and hash_weights(model) != manifest["weights_hash"]:
        raise SelfTestError(
            f"these are not the weights of {manifest['model']}: load that checkpoint"
        )
    with _own_packages(manifest["paths"]):
        make_context = _import("evalkit.swaps.swap:Context")
        context = make_context(manifest["backend"], choices=manifest["choices"])
        for step in manifest["steps"]:
            options = step["options"] | {name: str(HERE / p) for name, p in step["files"].items()}
            options |= {name: _import(target) for name, target in step["code"].items()}
            options |= {"context": context} if step["takes_context"] else {}
            model = _import(step["swap"])(model, **options).model or model
        _import("evalkit.swaps.defaults:set_decoding")(model, manifest["decoding"])
        _import("evalkit.swaps.saving:forbid_saving")(model)
        if check:
            self_test(model, manifest)
            _import("evalkit.swaps.saving:forbid_casting")(model)
        _import("evalkit.swaps.shapes:refuse_other_shapes")(model, manifest["tested_shapes"])
    return model


def pipeline(task: str, weights: Any = None, device: Any = None, **options: Any) -> Any:
    """Return transformers' pipeline around `load()`, with the arguments that were judged."""
    manifest, model = _read_manifest(), load(weights, device)
    names = ("chunk_length_s", "return_timestamps")
    judged = {name: value for name, value in manifest["decoding"].items() if name in names}
    if model.main_input_name == "pixel_values":
        # timm keeps its preprocessing in the checkpoint's own config.
        is_here = any(HERE.glob("*processor_config.json"))
        place, source = (HERE, {}) if is_here else _locate(manifest, weights)
        judged["image_processor"] = transformers.AutoImageProcessor.from_pretrained(place, **source)
        return transformers.pipeline(task, model=model, device=model.device, **judged | options)
    judged |= {
        "tokenizer": transformers.AutoTokenizer.from_pretrained(HERE),
        "device": model.device,
    }
    if (HERE / "preprocessor_config.json").exists():
        judged["feature_extractor"] = transformers.AutoFeatureExtractor.from_pretrained(HERE)
    is_ctc = type(model.config) in transformers.MODEL_FOR_CTC_MAPPING
    if is_ctc and not hasattr(model.config, "inputs_to_logits_ratio"):
        # Without it the pipeline takes each sample for a frame, and keeps only the first chunk.
        model.config.inputs_to_logits_ratio = _samples_per_frame(model, judged["feature_extractor"])
    return transformers.pipeline(task, model=model, **judged | options)


@torch.no_grad()
def _samples_per_frame(model: Any, extractor: Any) -> int:
    rate, frames = extractor.sampling_rate, []
    for seconds in (4, 8):
        silence = torch.zeros(seconds * rate).numpy()
        inputs = extractor(silence, sampling_rate=rate, return_tensors="pt")
        frames.append(model(**inputs.to(model.device, model.dtype)).logits.shape[1])
    return round(4 * rate / (frames[1] - frames[0]))


def load_plain(
    manifest: Manifest, weights: Any = None, device: Any = None
) -> tuple[Any, list[str]]:
    """Return the model without its variant, and the weights that the checkpoint lacks."""
    place, source = _locate(manifest, weights)
    model, report = getattr(transformers, manifest["model_class"]).from_pretrained(
        place, **source, **manifest["from_pretrained"], output_loading_info=True
    )
    for name, weight in model.requires_grad_(False).named_parameters():
        if name in report["missing_keys"]:  # such as an unused pooler, which would be random
            weight.zero_()
    return model.to(device or manifest["device"]).eval(), sorted(report["missing_keys"])


def hash_weights(model: Any) -> str:
    """Hash every value, whatever the names and the order that this transformers gives them."""
    values = (w.detach().cpu().contiguous().view(-1).view(torch.uint8) for w in model.parameters())
    digests = sorted(hashlib.sha256(value.numpy()).digest() for value in values)
    return hashlib.sha256(b"".join(digests)).hexdigest()


@torch.inference_mode()
def replay(model: Any, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Run the inputs named `CASE.in.NAME`, and return outputs named `CASE.out.NAME`."""
    outputs, device = {}, next(model.parameters()).device
    for case in sorted({key.partition(".")[0] for key in tensors}):
        start = f"{case}.in."
        inputs = {k.removeprefix(start): t for k, t in tensors.items() if k.startswith(start)}
        output = model(**{name: tensor.to(device, copy=True) for name, tensor in inputs.items()})
        for name in (name for name in _OUTPUTS if getattr(output, name, None) is not None):
            outputs[f"{case}.out.{name}"] = output[name][..., :_KEPT_CLASSES].cpu().contiguous()
    return outputs


def find_difference(model: Any, expected: dict[str, torch.Tensor]) -> float | None:
    """Return the relative error of the first output that is off by more than rounding."""
    for key, output in replay(model, expected).items():
        new, old = output.double(), expected[key].double()
        # Logits may share a large offset, which would hide any error.
        size = (old - old.mean() if old.numel() >= _KEPT_CLASSES else old).norm()
        error = float((new - old).norm() / size.clamp_min(1e-30))
        if not error <= max(1e-3, 2 * torch.finfo(output.dtype).eps):
            return error
    return None


def self_test(model: Any, manifest: Manifest) -> None:
    if (error := find_difference(model, load_file(HERE / "self_test.safetensors"))) is not None:
        raise SelfTestError(
            f"the outputs are off by {error:.2%} from those on {manifest['exported_on']}: either "
            "the checkpoint's config has changed, or this device or these libraries compute "
            "otherwise. Approve and export the variant here"
        )


def _locate(manifest: Manifest, weights: Any) -> tuple[Any, dict[str, Any]]:
    return (weights, {}) if weights else (manifest["model"], {"revision": manifest["revision"]})


def _read_manifest() -> Manifest:
    manifest = json.loads((HERE / "export.json").read_bytes())
    if manifest["format_version"] != _FORMAT_VERSION:
        raise SelfTestError("export.json is of another export than load.py: export it again")
    return manifest


@contextlib.contextmanager
def _own_packages(paths: list[str]) -> Iterator[None]:
    """Make imports find this folder's code, even beside an installed evalkit or another export."""

    def pop_modules() -> dict[str, Any]:
        names = [name for name in sys.modules if name.partition(".")[0] in _PACKAGES]
        return {name: sys.modules.pop(name) for name in names}

    others, folders = pop_modules(), [str(HERE / path) for path in ("code", *paths)]
    is_alone = not others and importlib.util.find_spec("evalkit") is None
    sys.path[:0] = folders
    try:
        yield
    finally:
        sys.path.remove(folders[0])  # a kernel's own folders stay: it may import when it is called
        if not is_alone:
            pop_modules()
            sys.modules.update(others)


def _import(target: str) -> Any:
    where, _, name = target.rpartition(":")
    if not where.endswith(".py"):
        return getattr(importlib.import_module(where), name)
    key = f"exported_{hashlib.sha256(bytes(HERE / where)).hexdigest()[:12]}"
    if key not in sys.modules:
        spec: Any = importlib.util.spec_from_file_location(key, HERE / where)
        spec.loader.exec_module(sys.modules.setdefault(key, importlib.util.module_from_spec(spec)))
    return getattr(sys.modules[key], name)


if __name__ == "__main__":
    try:
        load(sys.argv[1] if sys.argv[1:] else None)
    except SelfTestError as failure:
        sys.exit(f"FAILED: {failure}")
    print("The self-test passed.")
