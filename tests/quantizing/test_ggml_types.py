"""llama.cpp's types as grids, checked against the gguf package's own reader."""

import numpy as np
import pytest
import torch

pytest.importorskip("llama_cpp")

from evalkit.quantizing.ggml_types import types_for
from evalkit_kernels.feedback import Curvature, round_columns

TYPES = {kind.kind.name: kind for kind in types_for(256)}


@pytest.mark.parametrize("name", TYPES)
def test_any_codes_read_back_as_the_grid_says(name):
    torch.manual_seed(0)
    kind, weight = TYPES[name], torch.randn(6, 512)
    grid = kind.fit(weight, torch.ones(512))
    codes = torch.randint(len(grid.levels), weight.shape)
    low, span = (part.repeat_interleave(grid.group, dim=1) for part in (grid.low, grid.span))
    stored = kind.unpack(kind.pack(grid.blocks, codes.numpy().astype(np.uint8)))
    torch.testing.assert_close(stored, low + span * grid.levels[codes])


@pytest.mark.parametrize("name", TYPES)
def test_with_nothing_to_feed_back_it_rounds_as_well_as_llama_cpp(name):
    torch.manual_seed(0)
    kind, weight = TYPES[name], torch.randn(6, 512)
    weight[0], weight[1, :32] = 0, 0
    grid = kind.fit(weight, torch.ones(512))
    codes, values = round_columns(weight, grid, Curvature(torch.eye(512)))
    torch.testing.assert_close(kind.unpack(kind.pack(grid.blocks, codes.numpy())), values)
    assert (values - weight).norm() <= 1.0001 * (kind.unpack(grid.blocks) - weight).norm()
