"""Merges the most similar positions after a block of Whisper's encoder or of a ViT.

A merged position is the mean of those that it stands for, and adds log(their number) to its
attention scores. That bias travels from block to block on the hidden states' tensor. Each row loses
as many positions, so no result depends on its batch.
"""

import functools
from typing import Annotated, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from evalkit.swaps.attention import require_whole_masks
from evalkit.swaps.errors import MisfitError
from evalkit.swaps.swap import CallCounter, Coverage, Globs, Range, find_modules, hooks_of
from evalkit.swaps.whisper_padding import shorten_encoders

# Blocks that know no position's place, and how many of the first positions the head reads.
_BLOCKS = {"WhisperEncoderLayer": 0, "ViTLayer": 1, "DeiTLayer": 2}


def merge_tokens(
    model: Any, share: Annotated[float, Range(0, 0.5)] | None, include: Globs, exclude: Globs
) -> Coverage:
    kind, coverage = "block of a Whisper encoder or a ViT", Coverage()
    chosen = find_modules(model, _is_block, kind, include, exclude)
    require_whole_masks(model.config)
    if any("evalkit_merges" in vars(block) for block in chosen.values()):
        raise MisfitError("it merges after a block that already does: give each block one share")
    for block in filter(_is_block, model.modules()):
        if _take_bias not in hooks_of(block):
            block.register_forward_pre_hook(_take_bias, with_kwargs=True)
            block.register_forward_hook(_pass_bias_on, with_kwargs=True)
    share = 1 - 0.5 ** (1 / len(chosen)) if share is None else share
    for name, block in chosen.items():
        block.evalkit_merges = functools.partial(_merge, share, coverage.add(name))
    for encoder in shorten_encoders(model):
        encoder.keeps_times = False
    coverage.notes.append(f"keeps {(1 - share) ** len(chosen):.0%} of the positions")
    return coverage


def _is_block(module: nn.Module) -> bool:
    return type(module).__name__ in _BLOCKS


def _take_bias(_block: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    hidden, mask = args
    if mask is not None and (mask.dtype is torch.bool or mask.shape[2] > 1):
        raise MisfitError("merge_tokens takes no attention mask")
    return (hidden, getattr(hidden, "evalkit_bias", mask)), kwargs


def _pass_bias_on(block: Any, args: Any, _kwargs: dict[str, Any], hidden: Any) -> Tensor:
    bias = args[1]
    if merge := vars(block).get("evalkit_merges"):
        hidden, bias = merge(hidden, bias, _BLOCKS[type(block).__name__])
    hidden.evalkit_bias = bias
    return hidden


def _merge(
    share: float, counter: CallCounter, hidden: Tensor, bias: Tensor | None, protected: int
) -> tuple[Tensor, Tensor | None]:
    """Let each odd position choose an even one, and merge those that cost the least."""
    counter.count()
    rows, length, width = hidden.shape
    if not (count := int(share * (length - protected))):
        return hidden, bias
    sizes = hidden.new_ones(rows, length).float() if bias is None else bias[:, 0, 0].float().exp()
    directions = F.normalize(hidden[:, protected:].float(), dim=-1)
    similarity, target = _match(directions[:, 1::2], directions[:, ::2], is_sequence=not protected)
    source = torch.arange(protected + 1, length, 2, device=hidden.device).expand(rows, -1)
    target = protected + 2 * target
    # Ward's criterion: moving a position that stands for many changes more.
    cost = (1 - similarity) / (1 / sizes.gather(1, source) + 1 / sizes.gather(1, target))
    cheapest = cost.topk(count, largest=False).indices
    source, target = source.gather(1, cheapest), target.gather(1, cheapest)
    place = torch.ones_like(sizes, dtype=torch.long).scatter_(1, source, 0).view(-1).cumsum(0) - 1
    place = place.view(rows, length)
    place = place.scatter(1, source, place.gather(1, target)).view(-1)
    totals = sizes.new_zeros(rows * (length - count)).index_add_(0, place, sizes.view(-1))
    weights = (sizes.view(-1) / totals[place]).to(hidden.dtype)
    merged = hidden.new_zeros(len(totals), width)
    merged.index_add_(0, place, hidden.reshape(-1, width) * weights[:, None])
    return merged.view(rows, -1, width), totals.log().to(hidden.dtype).view(rows, 1, 1, -1)


def _match(odd: Tensor, even: Tensor, is_sequence: bool) -> tuple[Tensor, Tensor]:
    """Return each odd position's best cosine, and with whom. In audio, that is a neighbour."""
    if not is_sequence:
        return (odd @ even.transpose(1, 2)).max(dim=-1)
    before = torch.linalg.vecdot(odd, even[:, : odd.shape[1]])
    after = torch.linalg.vecdot(odd[:, : even.shape[1] - 1], even[:, 1:])
    after = F.pad(after, (0, before.shape[1] - after.shape[1]), value=-2.0)
    return before.maximum(after), torch.arange(odd.shape[1], device=odd.device) + (after > before)
