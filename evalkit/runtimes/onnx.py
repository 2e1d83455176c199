"""Runs ONNX Runtime, on the user's own .onnx file or on one that is exported from the model."""

import functools
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
import transformers
from torch import Tensor

from evalkit.errors import EvalkitError, describe_extra, summarize
from evalkit.files import digest, digest_file
from evalkit.runtimes.runtime import Forward, Host, LogLikelihood, Runtime
from evalkit.runtimes.torch_model import TorchRuntime
from evalkit.traits import built_in_variants
from evalkit_kernels.int8_cpu import weight_bits

Feed = dict[str, Tensor]
# Answers a request from its tensors, on a torch model.
Ask = Callable[[TorchRuntime, Feed], tuple[Tensor, ...]]


class OnnxRuntime(Runtime):
    """Exports the model on the first request, which shows its inputs and outputs."""

    name = "onnxruntime"

    def __init__(self, host: Host, path: str | None, quantize: Literal["int8"] | None) -> None:
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        try:
            import onnx
            import onnxruntime
            import onnxscript  # noqa: F401
        except ImportError:
            raise EvalkitError(describe_extra("onnxruntime", "onnx")) from None
        self._onnx, self._ort, self._host, self._quantize = onnx, onnxruntime, host, quantize
        self._files = [] if path is None else self._files_of(Path(path))
        self._session: Any = None

    def forward(self, request: Forward) -> tuple[Tensor, ...]:
        def ask(runtime: TorchRuntime, feed: Feed) -> tuple[Tensor, ...]:
            return runtime.forward(Forward(feed, request.outputs))

        return self._run(request.inputs, request.outputs, ask)

    def log_likelihood(self, request: LogLikelihood) -> Tensor:
        def ask(runtime: TorchRuntime, feed: Feed) -> tuple[Tensor, ...]:
            return (runtime.log_likelihood(LogLikelihood(**feed)),)

        feed = {"input_ids": request.input_ids, "places": request.places}
        (logits,) = self._run(feed, ("logits",), ask)
        if any(wanted.name == "places" for wanted in self._inputs):  # as evalkit exports it
            return logits.float()
        if logits.shape[:-1] != request.input_ids.shape:
            raise EvalkitError(
                f"{self._files[0].name} gives logits of shape {tuple(logits.shape)} for tokens of "
                f"shape {tuple(request.input_ids.shape)}: export it with logits at every position"
            )
        return logits.flatten(0, 1)[request.places].float()

    def weight_bytes(self) -> int:
        return sum(file.stat().st_size for file in self._files)

    def _run(self, feed: Feed, outputs: tuple[str, ...], ask: Ask) -> tuple[Tensor, ...]:
        if self._session is None:
            self._open_session(feed, outputs, ask)
        arrays = {wanted.name: self._array(wanted, feed) for wanted in self._inputs}
        mask = feed.get("attention_mask")
        if mask is not None and "attention_mask" not in arrays and not mask.all():
            raise EvalkitError(f"{self._files[0].name} takes no attention_mask: set batch_size=1")
        try:
            results = self._session.run(self._outputs, arrays)
        except Exception as error:
            shapes = ", ".join(f"{name} {array.shape}" for name, array in arrays.items())
            raise EvalkitError(
                f"{self._files[0]} fails on {shapes} ({summarize(error)}): "
                "export it with a dynamic batch size and length"
            ) from error
        tensors = tuple(torch.from_numpy(array).to(self._host.device) for array in results)
        if self._on_logits:
            self._on_logits(tensors[0])
        return tensors

    def _array(self, wanted: Any, feed: Feed) -> np.ndarray:
        """Return a graph input. One that the task lacks is as in a first, unpadded pass."""
        kind = wanted.type.removeprefix("tensor(").rstrip(")").upper()
        dtype = self._onnx.helper.tensor_dtype_to_np_dtype(getattr(self._onnx.TensorProto, kind))
        if wanted.name in feed:
            return feed[wanted.name].cpu().numpy().astype(dtype, copy=False)
        rows, width = next(iter(feed.values())).shape[:2]
        if wanted.name.startswith("past"):
            return np.zeros(self._past_shape(wanted.shape, rows), dtype)
        usual = {"attention_mask": 1, "token_type_ids": 0, "use_cache_branch": False}
        usual |= dict.fromkeys(("num_logits_to_keep", "logits_to_keep"), width)
        places = dict.fromkeys(("position_ids", "cache_position"), np.arange(width))
        if wanted.name not in usual | places:
            raise EvalkitError(
                f"{self._files[0].name} needs the input {wanted.name}, and this task gives "
                f"{', '.join(feed)}: export it with those names"
            )
        sizes = zip(wanted.shape[::-1], (width, rows, 1), strict=False)
        shape = [fixed if isinstance(fixed, int) else free for fixed, free in sizes][::-1]
        return np.full(shape, (usual | places)[wanted.name], dtype)

    def _past_shape(self, declared: list[Any], rows: int) -> list[int]:
        """Return an empty cache's shape. Its usual axes are rows, heads, tokens and head size."""
        free = [axis for axis, size in enumerate(declared) if not isinstance(size, int)]
        sizes = dict.fromkeys(free, 0)
        if len(declared) == 4 and {1, 3} & sizes.keys() and self._host.folder:
            sizes[1], sizes[3] = self._key_heads
        sizes |= dict.fromkeys(free[:1], rows)
        return [sizes[axis] if axis in free else size for axis, size in enumerate(declared)]

    @functools.cached_property
    def _key_heads(self) -> tuple[int, int]:
        """Return the number of the model's key heads, and their size."""
        config = self._host.load(transformers.AutoConfig).get_text_config()
        count = config.num_attention_heads
        size = getattr(config, "head_dim", None) or config.hidden_size // count
        return getattr(config, "num_key_value_heads", None) or count, size

    def _open_session(self, feed: Feed, outputs: tuple[str, ...], ask: Ask) -> None:
        if not self._files:
            self._convert("float", lambda path: self._export(path, feed, outputs, ask))
        if self._quantize:
            self._convert(digest([*map(digest_file, self._files)]), self._to_int8)
        options = self._ort.SessionOptions()
        options.intra_op_num_threads, options.inter_op_num_threads = self._host.threads, 1
        # Its threads spin within a call, as they would alone, but never on the other side's clock.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        device = self._host.device
        provider = "CPUExecutionProvider" if device.type == "cpu" else "CUDAExecutionProvider"
        settings = {} if device.type == "cpu" else {"device_id": device.index}
        try:
            session = self._ort.InferenceSession(self._files[0], options, [(provider, settings)])
        except Exception as error:
            raise EvalkitError(f"{self._files[0]} cannot be run ({summarize(error)})") from error
        if session.get_providers()[0] != provider:
            raise EvalkitError("onnxruntime has no CUDA: install its GPU build, or set device=cpu")
        names = [output.name for output in session.get_outputs()]
        self._outputs = [*outputs] if {*outputs} <= {*names} else names[: len(outputs)]
        self._session, self._inputs = session, session.get_inputs()
        self.notes = [f"version {self._ort.__version__}, on {self._files[0]}"]

    def _convert(self, name: str, write: Callable[[Path], None]) -> None:
        """Write a model into the cache, unless it is there, and make it the one to run."""
        folder = self._host.converted(name, lambda draft: write(draft / "model.onnx"))
        self._files = self._files_of(folder / "model.onnx")

    def _export(self, path: Path, feed: Feed, outputs: tuple[str, ...], ask: Ask) -> None:
        class Exported(torch.nn.Module):
            def __init__(self, model: torch.nn.Module) -> None:
                super().__init__()
                self.model = model

            def forward(self, tensors: Feed) -> tuple[Tensor, ...]:
                return ask(TorchRuntime(self.model), tensors)

        try:
            with torch.inference_mode(False):
                # The exporter takes a size of 1 for a constant.
                example = {name: torch.cat([tensor, tensor]) for name, tensor in feed.items()}
                free = torch.export.Dim.AUTO
                sizes = {name: dict.fromkeys(range(t.ndim), free) for name, t in example.items()}
                torch.onnx.export(
                    Exported(self._host.load_model()).eval(), (), path, kwargs={"tensors": example},
                    input_names=[*feed], output_names=[*outputs], dynamic_shapes={"tensors": sizes},
                    dynamo=True, external_data=True, verbose=False,
                )  # fmt: skip
        except Exception as error:
            raise EvalkitError(
                f"the model cannot be exported ({summarize(error.__cause__ or error)}): "
                "export it yourself, and give the file as variant.onnxruntime.path"
            ) from error

    def _to_int8(self, path: Path) -> None:
        from onnxruntime.quantization import quantize_dynamic

        with tempfile.TemporaryDirectory(dir=path.parent.parent) as scratch:
            # onnx reads no weights through a link, and the Hub's cache has only links.
            copies = [shutil.copy(file, scratch) for file in self._files]
            model = self._onnx.load(copies[0])
        if any(w.data_type == self._onnx.TensorProto.FLOAT16 for w in model.graph.initializer):
            raise EvalkitError(
                f"{self._files[0].name} has float16 weights, and quantize=int8 takes float32: "
                "give the float32 file, or leave quantize out"
            )
        del model.graph.value_info[:]  # the quantizer transposes weights, and then trips over these
        quantize_dynamic(
            model, path, ["MatMul"], per_channel=True, reduce_range=weight_bits() < 8,
            use_external_data_format=True,
        )  # fmt: skip

    def _files_of(self, path: Path) -> list[Path]:
        """Return the model's file and the weights beside it, if a record can pin their names."""
        try:
            model = self._onnx.load(path, load_external_data=False)
        except Exception as error:
            raise EvalkitError(f"{path} is no ONNX model ({summarize(error)})") from None
        beside = sorted(set(_external_files(model)))
        pinned = built_in_variants()[f"{__name__}:OnnxRuntime"].traits.companions_of(path)
        if name := min(set(beside) - {file.name for file in pinned}, default=None):
            raise EvalkitError(
                f"{path} keeps weights in {name}, which is missing or which a record cannot pin: "
                f"put it beside the file, with both under their first names, or save the model "
                f"again with location={path.name}.data"
            )
        return [path, *map(path.with_name, beside)]


def _external_files(message: Any) -> Iterator[str]:
    """Yield the files that hold tensors, also those in a constant, a subgraph or a function."""
    if hasattr(message, "external_data"):
        yield from (entry.value for entry in message.external_data if entry.key == "location")
        return
    for field, value in message.ListFields():
        if field.message_type is not None:
            for inner in [value] if hasattr(value, "ListFields") else value:
                yield from _external_files(inner)
