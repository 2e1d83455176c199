"""What differs between the suite's two forms: whole on a GPU, and small on a CPU."""

from unittest import mock

import pytest
import torch
from support import HELPERS, changed, run_here
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
CAPABILITY = torch.cuda.get_device_capability() if ON_GPU else (0, 0)
HALVES = ["float16", "bfloat16"] if CAPABILITY >= (8, 0) else ["float16"]
DTYPES = HALVES if ON_GPU else ["float32"]
CHEATS = HELPERS / "gpu_cheats.py"


def needs(*capability):
    reason = "needs a GPU" + (" of capability {}.{}".format(*capability) if capability else "")
    return pytest.mark.skipif(capability > CAPABILITY or not ON_GPU, reason=reason)


def cases(whole, small):
    return whole if ON_GPU else small


def judge(*keys):
    (row,) = run_here(*changed(keys))
    assert row.verdict != "ERROR", row.reason
    return row


def approved(*keys):
    row = judge(*keys)
    assert row.verdict == "APPROVED", row.reason
    assert row.details["machine"]["device"] == DEVICE and row.speedup > 0 and row.memory > 0
    return row


class Tape(TorchDispatchMode):
    """A CUDA graph's stand-in: it replays the same operations on the same memory, with no Python."""

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        assert function not in (aten.item.default, aten._local_scalar_dense.default), (
            "a graph cannot read a value"
        )
        result = function(*args, **(kwargs or {}))
        self.operations.append((function, args, kwargs or {}, result))
        return result

    @classmethod
    def record(cls, call, pool=None):
        with cls() as tape, mock.patch("torch.cuda.is_current_stream_capturing", lambda: True):
            output = call()

        def replay():
            for function, args, kwargs, result in tape.operations:
                again = function(*args, **kwargs)
                for old, new in zip(tree_leaves(result), tree_leaves(again), strict=True):
                    if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                        old.copy_(new)
            return output

        return output, replay


def replay_graphs_by_tape(monkeypatch):
    monkeypatch.setattr("evalkit.swaps.cuda_graphs.is_on_gpu", lambda model: True)
    monkeypatch.setattr("evalkit_kernels.graphs.record", Tape.record)
    monkeypatch.setattr("evalkit_kernels.graphs.new_pool", lambda: None)
