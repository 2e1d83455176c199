"""Collects the texts that any task of a language model has it read or write."""

import torch
from torch import Tensor

from evalkit.runtimes.runtime import Generation, LogLikelihood
from evalkit.runtimes.torch_model import TorchRuntime

# A longer text keeps its start and its end, as its gradients need memory for every token.
_LONGEST = 2048
# More gain little.
ENOUGH_TOKENS = 65536


class TextCollector(TorchRuntime):
    """Notes each text, with the places whose predictions count. It only pretends to score them."""

    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__(module)
        self.texts: list[LogLikelihood] = []
        self.tokens = 0

    def log_likelihood(self, request: LogLikelihood) -> Tensor:
        width = request.input_ids.shape[1]
        for row, tokens in enumerate(request.input_ids):
            places = request.places[request.places // width == row] % width
            if request.visible is None:
                self._add(tokens, places)
                continue
            # Of the texts that share the row, the one that ends last will do.
            for last in places.sort().values[-1:]:
                seen = request.visible[row].reshape(width, width)[last]
                self._add(tokens[seen], (seen.cumsum(0) - 1)[places[seen[places]]])
        vocabulary = len(self.module.get_output_embeddings().weight)
        return request.places.new_zeros(len(request.places), vocabulary, dtype=torch.float32)

    def generate(self, request: Generation) -> tuple[Tensor, int]:
        written, limit = super().generate(request)
        for prompt, row in zip(request.prompts(), written.tolist(), strict=True):
            end = next((n for n, token in enumerate(row) if token in request.end_tokens), len(row))
            tokens = torch.tensor(prompt + row[:end])
            self._add(tokens, torch.arange(len(prompt) - 1, len(tokens)))
        return written, limit

    def _add(self, tokens: Tensor, places: Tensor) -> None:
        if not len(places):
            return
        tokens, half = tokens[: int(places.max()) + 1], _LONGEST // 2
        if (cut := len(tokens) - _LONGEST) > 0:
            tokens = torch.cat([tokens[:half], tokens[-half:]])
            places = torch.cat([places[places < half], places[places >= half + cut] - cut])
        # As plain numbers, since no gradient may pass through what inference mode has made.
        with torch.inference_mode(False):
            text = torch.tensor([tokens.tolist()]), torch.tensor(places.tolist())
        self.texts.append(LogLikelihood(*text))
        self.tokens += len(tokens)
