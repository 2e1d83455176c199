"""Makes a model say what a script says, under the guard against loops."""

import itertools

import tiny
import torch
from swapping import swap

END = 2


def reciting(script, **options):
    """The options of `generate` that make row 0 follow the script, and any other end at once."""
    start, script = [], [*itertools.islice(script, 1000)]

    def lead(tokens, scores):
        start.append(start[0] if start else tokens.shape[1])
        step, forced = tokens.shape[1] - start[0], torch.full_like(scores, -1e4)
        rows = options.get("num_beams", 1)
        forced[:rows, script[step] if step < len(script) else END] = 0
        forced[rows:, END] = 0
        return forced

    return {"logits_processor": [lead], "eos_token_id": END, "do_sample": False} | options


def said(architecture, script, **options):
    model = swap(tiny.build(architecture, max_position_embeddings=1024), "stop_loops")[0]
    prompt = torch.full((2, 4), 7)
    tokens = model.generate(prompt, attention_mask=prompt > 0, **reciting(script, **options))
    row = tokens[0, 4 if architecture in tiny.CAUSAL else 1 :].tolist()
    return [*itertools.takewhile(lambda token: token != END, row)], tokens.shape[1]
