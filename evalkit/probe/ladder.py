"""Lists the shapes to probe: around powers of two, where kernels change tiles and paths."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from evalkit.probe.inputs import Shape, Template

_MOST_ROWS, _DECODED_ROWS = 257, (2, 3, 5, 9, 17, 33, 65, 129)
# A row of audio or an image costs as much as a long text, so such batches climb in larger steps.
_COSTLY_ROWS, _COSTLY_VALUES = (2, 3, 17), 10_000
# Larger ones follow while they hold no more values than 33 images of 224 pixels square.
_MORE_COSTLY_ROWS, _MOST_VALUES = (33, 65, 129, 257), 5_000_000
# Kernels are written out for each of the smallest sizes, and some tiles are no power of two.
_OTHER_SIZES = {6, 7, 12, 24, 48}
# A linear layer gets all the tokens of a batch as its rows, so some shape must have this many.
_MANY_TOKENS = 8192
# Past this length, only the far side of each power of two is probed.
_FINE_LENGTH = 1024
_SHORT_TEXT, _LATE_TOKENS, _CHUNK = 7, 16, 16
# A large batch takes fewer steps, as each runs the output head on all of its rows.
_FEW_ROWS, _MORE_STEPS, _FEWER_STEPS = 8, 4, 2
# How far to go in a model that states no limit: in tokens, audio samples (65 s) and frames.
_UNSTATED = {"token": 4096, "audio sample": 1 << 20, "frame": 8192}
_NO_LIMIT = 1 << 24


@dataclass(frozen=True)
class LengthLimits:
    """Says how long an input the model takes, how far it decodes, and what length fits memory."""

    context: int
    decoded: int
    affordable: int

    @classmethod
    def of(cls, template: Template, config: Any, tokenizer: Any, free_bytes: int) -> "LengthLimits":
        stated = [getattr(config, "max_position_embeddings", None)]
        if template.kind != "causal":  # RoBERTa has two positions more than it can use
            stated.append(getattr(tokenizer, "model_max_length", None))
        limits = [limit for limit in stated if limit and 0 < limit < _NO_LIMIT]
        if template.unit != "token":
            context = _UNSTATED[template.unit]
            return cls(context, getattr(config, "max_target_positions", 448), context)
        context = min(limits, default=_UNSTATED["token"])
        # A kernel may hold three float32 copies of its attention scores, in half of the memory.
        heads = getattr(config, "num_attention_heads", None) or 8
        return cls(context, context, int((free_bytes / 2 / (12 * heads)) ** 0.5))


def usual_shape(template: Template, decodes: bool) -> Shape:
    """Return the shape of the calls that the task scores."""
    if template.kind == "encoder-decoder":
        return replace(template.shape, steps=2 * _MORE_STEPS, written=1)
    if template.kind == "causal" and decodes:
        return replace(template.shape, steps=_MORE_STEPS)
    return template.shape


def make_ladders(template: Template, reach: LengthLimits, can_decode: bool) -> list[list[Shape]]:
    """Return several series of shapes, each from the cheapest to the costliest."""
    if template.kind == "causal":
        return _causal_ladders(reach, can_decode)
    is_costly = template.main[0].numel() > _COSTLY_VALUES
    one = Shape(1, template.shape.length if is_costly else min(reach.context, _SHORT_TEXT))
    if not template.lengths:
        one = Shape(1, 0)
    more = (n for n in _MORE_COSTLY_ROWS if n * template.main[0].numel() <= _MOST_VALUES)
    rows = [*_COSTLY_ROWS, *more] if is_costly else _batch_sizes()
    ladders = [[one, *(replace(one, rows=n) for n in rows)]]
    if template.lengths:
        longest = min(reach.context, reach.affordable)
        ladders.append([Shape(1, n) for n in _lengths(longest, fine=not is_costly)])
    if template.unit == "token" and template.lengths:
        ladders.append(_wide_batches(reach, is_padded="attention_mask" in template.inputs))
    if template.kind == "encoder":
        return ladders
    ladders = [[_with_steps(replace(shape, written=1)) for shape in ladder] for ladder in ladders]
    # Each of these runs the encoder again.
    prompts = _prompt_lengths(min(reach.decoded, reach.affordable), factor=4 if is_costly else 2)
    return [*ladders, [_with_steps(replace(one, written=n)) for n in prompts]]


def thin_out(ladder: list[Shape]) -> list[Shape]:
    """Keep about one shape for each doubling, so that a slow model gets further."""
    kept = ladder[:1]
    for shape in ladder[1:]:
        is_odd = (shape.rows * (shape.length or 1)) % 2
        if shape is ladder[-1] or shape.steps or (is_odd and shape.size > 1.8 * kept[-1].size):
            kept.append(shape)
    return kept


def _causal_ladders(reach: LengthLimits, can_decode: bool) -> list[list[Shape]]:
    longest, short = min(reach.context, reach.affordable), min(reach.context, _SHORT_TEXT)
    lengths = _lengths(longest, fine=True)
    batches = [Shape(rows, short) for rows in _batch_sizes()]
    if not can_decode:
        return [[Shape(1, n) for n in lengths], batches, _wide_batches(reach, is_padded=False)]
    # A long pass is costly, so there the prompts of decoding stand for them.
    passes = [Shape(1, n) for n in lengths if n <= _FINE_LENGTH + 1]
    *prompts, last = _prompt_lengths(longest + 1, factor=2) or [1]
    prompts = [n if n <= _FINE_LENGTH else n + 1 for n in prompts]
    late = [_with_steps(Shape(1, n)) for n in (*prompts, last)]
    chunked = [_with_steps(Shape(1, min(last, _CHUNK + _SHORT_TEXT), chunk=_CHUNK))]
    many = [_with_steps(Shape(rows, 3)) for rows in _DECODED_ROWS]
    padded = [_with_steps(shape) for shape in _wide_batches(reach, is_padded=True)]
    shifted = [Shape(1, _LATE_TOKENS, start=reach.context - _LATE_TOKENS)]
    ladders = [passes, batches, late, many, padded, chunked]
    return [*ladders, shifted] if reach.context > _FINE_LENGTH else ladders


def _powers(most: int, factor: int = 2) -> Iterator[int]:
    power = 1
    while power <= most:
        yield power
        power *= factor


def _batch_sizes() -> list[int]:
    rows = {power + more for power in _powers(_MOST_ROWS) for more in (0, 1)}
    return sorted(rows - {1} | _OTHER_SIZES)


def _lengths(longest: int, fine: bool) -> list[int]:
    lengths = {1, longest, *(_OTHER_SIZES if fine else ())}
    for power in _powers(longest):
        is_fine = fine and power <= _FINE_LENGTH
        lengths |= {power - 1, power, power + 1} if is_fine else {power + 1}
    return sorted(length for length in lengths if 0 < length <= longest)


def _prompt_lengths(longest: int, factor: int) -> list[int]:
    """Return prompts after which the cache grows past a power of two, or to the model's limit."""
    last = longest - _MORE_STEPS
    return [*_powers(last - 1, factor), last] if last > 0 else []


def _wide_batches(reach: LengthLimits, is_padded: bool) -> list[Shape]:
    """Return batches that have both several rows and long ones."""
    longest = reach.context - _MORE_STEPS
    sizes = [(2, 6), (3, 70), (9, 300)]
    if 0 < longest < _MANY_TOKENS // 2:  # no single row comes near
        sizes.append((min(_MOST_ROWS, _MANY_TOKENS // min(longest, 300) + 1), 300))
    return [Shape(rows, min(length, longest), is_padded=is_padded) for rows, length in sizes]


def _with_steps(shape: Shape) -> Shape:
    return replace(shape, steps=_MORE_STEPS if shape.rows < _FEW_ROWS else _FEWER_STEPS)
