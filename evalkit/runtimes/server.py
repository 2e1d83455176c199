"""Runs on an OpenAI-compatible server that the user has started, a batch's rows in parallel."""

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PureWindowsPath
from typing import Annotated, Any

import torch
import transformers
from torch import Tensor

from evalkit.errors import EvalkitError
from evalkit.files import digest_file, files_in
from evalkit.runtimes.completions import Client
from evalkit.runtimes.runtime import Generation, Host, Runtime, TokenScores, bytes_in, end_rows
from evalkit.runtimes.server_keys import locate
from evalkit.swaps.swap import Range

# Servers take a seed of 32 bits, some of them with a sign.
_SEEDS = 1 << 31


class Server(Runtime):
    """Sends prompts as tokens, so that no template or opening token is applied twice."""

    name = "server"
    has_logits = False

    def __init__(
        self,
        host: Host,
        url: str | None,
        name: str | None,
        path: str | None,
        timeout: Annotated[float, Range(0.01)],
    ) -> None:
        self._client, self._path = Client(url or "", name, timeout), path
        self._tokenizer = host.load(transformers.AutoTokenizer)
        self.notes = [f"{self._client.name} at {url}"]
        reported = self._client.reported
        self.served = *locate(url or ""), (reported or [self._client.name])[0]
        if path and not _is_served(Path(path), reported):
            problem = f"serves {reported[0]}" if reported else f"does not list {self._client.name}"
            raise EvalkitError(
                f"{url} {problem}, and path pins {Path(path).name}: give the url and the path of "
                "one file, and start the server with no other name for it"
            )

    def generate(self, request: Generation) -> tuple[Tensor, list[int]]:
        if request.beams > 1:
            self.refuse("search with beams")
        options: dict[str, Any] = {"max_tokens": request.max_new_tokens}
        options["ignore_eos"] = bool(request.min_new_tokens)
        if sampling := request.sampling:
            names = ("temperature", "top_k", "top_p", "min_p")
            options |= {name: getattr(sampling, name) for name in names}
            options["top_k"] = sampling.top_k or -1  # the one value that every server takes for all
        first, prompts = threading.Lock(), request.prompts()

        def on_piece() -> None:
            if first.acquire(blocking=False):
                self.count_steps(1)

        def is_enough(text: str) -> bool:
            # This is on the clock, and tokenizing takes far longer than a look at the text.
            if not (request.has_stopped and any(stop in text for stop in request.stop)):
                return False
            return request.has_stopped(self._encode(text))

        def complete(row: int) -> Any:
            body = options | {"seed": request.seeds[row] % _SEEDS} if sampling else options
            return self._client.complete(prompts[row], body, on_piece, is_enough, self._encode)

        replies = _map_in_parallel(complete, range(len(prompts)))
        self.count_steps(max(reply.pieces for reply in replies) - 1)
        rows = [self._encode(reply.text) for reply in replies]
        return end_rows(rows, [reply.at_limit for reply in replies], request.end_token)

    def score_tokens(self, request: TokenScores) -> tuple[Tensor, Tensor]:
        rows, width = request.input_ids.tolist(), request.input_ids.shape[1]
        # Longest first: a text that another one begins with needs no request of its own.
        pairs = enumerate(zip(request.places.tolist(), request.targets.tolist(), strict=True))
        texts: list[list[int]] = []
        sources: dict[int, tuple[int, int]] = {}
        texts_by_row: dict[int, list[int]] = {}
        for number, (place, target) in sorted(pairs, key=lambda entry: -entry[1][0]):
            row, column = divmod(place, width)
            row_texts = texts_by_row.setdefault(row, [])
            text = next((n for n in row_texts if texts[n][column + 1] == target), None)
            if text is None:
                row_texts.append(text := len(texts))
                texts.append([*rows[row][: column + 1], target])
            sources[number] = text, column
        scores = _map_in_parallel(self._client.score, texts)
        picked = (scores[text][column] for _, (text, column) in sorted(sources.items()))
        log_probabilities, are_likeliest = zip(*picked, strict=True)
        return torch.tensor(log_probabilities), torch.tensor(are_likeliest)

    def take_retries(self) -> int:
        retries, self._client.retries = self._client.retries, 0
        return retries

    def weight_bytes(self) -> int | None:
        return bytes_in(Path(self._path)) if self._path else None

    def _encode(self, text: str) -> list[int]:
        # JSON may carry a character in two halves, or only one of them.
        text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        return self._tokenizer(text, add_special_tokens=False, verbose=False).input_ids


def _is_served(path: Path, reported: list[str]) -> bool:
    """Say whether the server's own name for its model stands for this file or folder."""
    if not reported:
        return False
    # A source that it gives beside an alias is what it really loaded.
    source = reported[0]
    if os.path.exists(source) and ("/" in source or Path(source).is_file()):  # noqa: PTH110 (any text)
        sides = ([*map(digest_file, files_in(side))] for side in (path, Path(source)))
        return path.samefile(source) or next(sides) == next(sides)
    name = PureWindowsPath(source).name.lower()  # it takes either kind of slash
    names = path.name, path.resolve().name, path.name.removesuffix(".gguf")
    in_hub_cache = f"models--{source.replace('/', '--')}" in path.absolute().parts
    return name in map(str.lower, names) or in_hub_cache


def _map_in_parallel(call: Callable[[Any], Any], rows: Sequence[Any]) -> list[Any]:
    with ThreadPoolExecutor(len(rows)) as pool:
        return list(pool.map(call, rows))
