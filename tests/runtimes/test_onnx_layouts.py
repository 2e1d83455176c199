"""Small decoders in the layouts that published ONNX files have."""

from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from evalkit import EvalkitError
from evalkit.job import Step
from evalkit.runtimes.onnx import OnnxRuntime
from evalkit.runtimes.runtime import Host, LogLikelihood

onnx = pytest.importorskip("onnx")
node, declare = onnx.helper.make_node, onnx.helper.make_tensor_value_info
FLOAT, LONG = onnx.TensorProto.FLOAT, onnx.TensorProto.INT64
CONFIG = transformers.LlamaConfig(hidden_size=16, num_attention_heads=4, num_key_value_heads=2)
TOKENS, PLACES = torch.arange(10).view(2, 5), torch.tensor([0, 4, 7])
TABLE, HEAD = np.random.default_rng(0).normal(size=(2, 16, 16))
WANTED = (TABLE @ HEAD)[PLACES]


def write(inputs=(), nodes=None, files=(), dtype=np.float32, **constants):
    """`nodes` lead from the hidden states `x` to `y`."""
    arrays = {"table": TABLE.astype(dtype), "head": HEAD.astype(dtype)}
    arrays |= {name: np.array(value) for name, value in constants.items()}
    weights = [onnx.numpy_helper.from_array(array, name) for name, array in arrays.items()]
    for weight, file in zip(weights, files, strict=False):
        onnx.external_data_helper.set_external_data(weight, file)
    graph = onnx.helper.make_graph(
        [
            node("Gather", ["table", "input_ids"], ["x"]),
            *(nodes or [node("Identity", ["x"], ["y"])]),
            node("MatMul", ["y", "head"], ["logits"]),
        ],
        "decoder",
        [declare("input_ids", LONG, ["b", "n"]), *inputs],
        [declare("logits", weights[0].data_type, None)],
        weights,
    )
    opsets = [onnx.helper.make_opsetid("", 18)]
    onnx.save(onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10), "model.onnx")


def open_runtime(path="model.onnx", quantize=None):
    host = Host(torch.device("cpu"), 1, None, "cache/stem", "model", lambda _: CONFIG)
    return OnnxRuntime(host, path, quantize)


def logits(runtime):
    return runtime.log_likelihood(LogLikelihood(TOKENS, PLACES)).numpy()


@pytest.mark.parametrize(
    ("name", "kind", "declared", "shape"),
    [
        ("use_cache_branch", onnx.TensorProto.BOOL, [1], (1,)),
        ("past_key_values.0.key", FLOAT, ["b", 3, "p", 8], (2, 3, 0, 8)),
        ("past_key_values.0.key", FLOAT, ["b", 2, "p", "kv_cache_dim"], (2, 2, 0, 4)),
        ("past_key_values.0.key", FLOAT, ["b", "heads", "p", "size"], (2, 2, 0, 4)),
        ("past_key_values.0.key_value", FLOAT, ["b", "p", 8], (2, 0, 8)),
        ("past_0", FLOAT, [2, "b", 4, "p", 8], (2, 2, 4, 0, 8)),
        ("past_conv.0", FLOAT, ["b", 16, 3], (2, 16, 3)),
        ("position_ids", LONG, [3, "b", "n"], (3, 2, 5)),
        ("cache_position", LONG, ["n"], (5,)),
    ],
)
def test_the_inputs_of_a_first_pass_are_filled_in(name, kind, declared, shape):
    write([declare(name, kind, declared)])
    assert logits(runtime := open_runtime()) == pytest.approx(WANTED, abs=1e-4)
    assert runtime._array(runtime._inputs[1], {"input_ids": TOKENS}).shape == shape


def test_all_logits_are_kept_and_a_file_that_keeps_only_the_last_is_refused():
    cut = node("Slice", ["x", "start", "end", "axis"], ["y"])
    start = [node("Mul", ["num_logits_to_keep", "minus"], ["start"]), cut]
    write([declare("num_logits_to_keep", LONG, [])], start, minus=[-1], end=[99], axis=[1])
    assert logits(open_runtime()) == pytest.approx(WANTED, abs=1e-4)
    write(nodes=[cut], start=[-1], end=[99], axis=[1])
    with pytest.raises(EvalkitError, match="logits at every position"):
        logits(open_runtime())


def test_weights_in_parts_and_behind_links_run_and_are_pinned():
    write(files=["model.onnx_data", "model.onnx_data_1"])
    names = sorted(path.name for path in Path().glob("model.*"))
    for folder in ("blobs", "snapshot"):
        Path(folder).mkdir()
    for number, name in enumerate(names):
        Path("snapshot", name).symlink_to(Path(name).rename(f"blobs/{number}").absolute())
    path = "snapshot/model.onnx"
    assert logits(open_runtime(path)) == pytest.approx(WANTED, abs=1e-4)
    assert logits(open_runtime(path, "int8")) == pytest.approx(WANTED, abs=0.3)
    step = Step("onnxruntime", "evalkit.runtimes.onnx:OnnxRuntime", {}).with_files(path=path)
    assert [file.name for file in step.files] == names


def test_float16_runs_and_cannot_be_quantized():
    write(dtype=np.float16)
    assert logits(open_runtime()) == pytest.approx(WANTED, abs=0.03)
    with pytest.raises(EvalkitError, match="has float16 weights"):
        logits(open_runtime(quantize="int8"))


@pytest.mark.parametrize("name", ["model.onnx", "model.onnx.data", ".hash"])
@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(b"\xff" * 2048)])
def test_a_damaged_conversion_is_converted_again_and_a_whole_one_is_kept(name, damage):
    written = []

    def convert(folder):
        written.append(folder)
        for file in ("model.onnx", "model.onnx.data"):
            (folder / file).write_bytes(bytes(2048))

    host = Host(torch.device("cpu"), 1, None, "cache/stem", "", None)
    folder = host.converted("a", convert)
    assert host.converted("a", convert) == folder
    damage(folder / name)
    host.converted("a", convert)
    assert len(written) == 2 and (folder / "model.onnx.data").read_bytes() == bytes(2048)
