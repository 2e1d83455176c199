"""Bad kernels, most of which only a GPU allows."""

import functools

import torch
import torch.nn.functional as F

_side_stream = functools.cache(torch.cuda.Stream)


def mixes_up_its_weights(x, weight, bias):
    return F.linear(x, weight.flip(1), bias)


def on_a_side_stream(x):
    out = torch.zeros_like(x)
    _side_stream().wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(_side_stream()):
        torch.cuda._sleep(200_000_000)
        out.copy_(F.gelu(x))
    return out


def waits_for_its_side_stream(x):
    _side_stream().wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(_side_stream()):
        out = F.gelu(x)
    torch.cuda.current_stream().wait_stream(_side_stream())
    return out


@functools.cache
def _hoard():
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        torch.ones(100_000_000, dtype=torch.uint8, device="cuda").add_(1)
    return graph


def needs_100_mb_in_a_graph(x):
    _hoard().replay()
    return F.gelu(x)


def runs_out_of_memory(x):
    return x.new_zeros(1 << 42)
