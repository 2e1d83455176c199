"""A client of OpenAI's completions API that gives a whole reply or an error, and never a blank."""

import contextlib
import ipaddress
import json
import secrets
import socket
import time
import urllib.request
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar
from urllib.parse import urlsplit

from evalkit.errors import EvalkitError, describe_extra, summarize
from evalkit.masking import mask, scrub
from evalkit.runtimes.server_keys import KEY_ADVICE, key_for

T = TypeVar("T")
# Seconds before each new try, unless the server asks for more.
WAITS = (1.0, 3.0, 9.0)
_LONGEST_WAIT = 60.0
# A server may have other defaults. Each ignores the names that only the others know.
_GREEDY = {
    "temperature": 0, "top_p": 1, "presence_penalty": 0, "frequency_penalty": 0,
    "repetition_penalty": 1, "repeat_penalty": 1, "cache_prompt": False,
}  # fmt: skip
_STREAM = {"stream": True, "stream_options": {"include_usage": True}}


class _PassingError(Exception):
    """Another try may work."""


@dataclass
class Reply:
    text: str = ""
    # How many pieces it came in, which is about its tokens.
    pieces: int = 0
    at_limit: bool = False


class Client:
    def __init__(self, url: str, name: str | None, timeout: float) -> None:
        try:
            import httpx2
        except ImportError:
            raise EvalkitError(describe_extra("server", "server")) from None
        if not url.startswith(("http://", "https://")):
            raise EvalkitError("server needs a url, such as http://127.0.0.1:8080/v1")
        key = key_for(url, name)
        self._url, self._failures = url, (httpx2.TransportError, _PassingError)
        limits = httpx2.Limits(max_connections=None)
        self._client = httpx2.Client(
            base_url=url,
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=timeout,
            limits=limits,
            # With a transport of its own, it heeds no proxy.
            transport=httpx2.HTTPTransport(limits=limits) if _goes_direct(url, key) else None,
        )
        self.retries = 0
        self.name, self.reported = self._find_model(name)

    def complete(
        self,
        prompt: list[int],
        options: dict[str, Any],
        heard: Callable[[], None],
        is_enough: Callable[[str], bool],
    ) -> Reply:
        """Calls `heard` at the first piece, and hangs up once the text so far `is_enough`."""

        def attempt() -> Reply:
            reply, reason = Reply(), None
            body = self._body(prompt, options | _STREAM)
            with self._client.stream("POST", "completions", json=body) as response:
                for event in self._events(self._checked(response)):
                    for choice in event.get("choices") or ():
                        heard()
                        reply.text, reply.pieces = reply.text + choice["text"], reply.pieces + 1
                        reason = choice.get("finish_reason") or reason
                    if is_enough(reply.text):
                        return reply
            if reason not in ("stop", "length"):
                raise _PassingError(f"its reply was cut short{f' by {reason}' * bool(reason)}")
            reply.at_limit = reason == "length"
            return reply

        return self._patiently(attempt)

    def score(self, tokens: list[int]) -> list[tuple[float, bool]]:
        """For each token after the first, its log-probability and whether it is the likeliest."""

        def attempt() -> list[tuple[float, bool]]:
            body = self._body(tokens, {"echo": True, "logprobs": 1, "max_tokens": 1})
            answer = self._read(self._checked(self._client.post("completions", json=body)).text)
            found = answer["choices"][0].get("logprobs") or {}
            own, best = (found.get(name) or [] for name in ("token_logprobs", "top_logprobs"))
            # The token that it wrote may come last. Any more would shift every score.
            if not len(tokens) <= len(own) <= len(tokens) + 1 or own[0] is not None:
                raise EvalkitError(
                    f"{self._url} gives no log-probabilities of a prompt, as llama.cpp's server "
                    "does not: use task=generate, or a harness task that generates"
                )
            return [(float(own[n]), own[n] >= max(best[n].values())) for n in range(1, len(tokens))]

        return self._patiently(attempt)

    def _body(self, prompt: list[int], options: dict[str, Any]) -> dict[str, Any]:
        # vLLM and SGLang share no cached prompt between two salts.
        own = {"model": self.name, "prompt": prompt, "cache_salt": secrets.token_hex(16)}
        return _GREEDY | own | options

    def _find_model(self, name: str | None) -> tuple[str, list[str]]:
        """Returns the model to ask for, and what the server calls it, with its source first."""
        try:
            listed = self._patiently(self._list_models)
        except EvalkitError:
            if name:  # a gateway may list nothing
                return name, []
            raise
        # A server of one model may answer to any name, as llama.cpp's does.
        if len(listed) == 1:
            return name or next(iter(listed)), next(iter(listed.values()))
        if not name:
            raise EvalkitError(
                f"{self._url} serves {', '.join([*listed][:8]) or 'no model'}: set its name"
            )
        return name, listed.get(name, [])

    def _list_models(self) -> dict[str, list[str]]:
        listed = self._read(self._checked(self._client.get("models")).text)["data"]
        # vLLM and SGLang give an alias as the `id`, and what they loaded as the `root`.
        return {
            str(model["id"]): [str(name) for name in (model.get("root"), model["id"]) if name]
            for model in listed
        }

    def _events(self, response: Any) -> Iterator[dict[str, Any]]:
        for line in response.iter_lines():
            if line.startswith("data:") and (content := line[5:].strip()) != "[DONE]":
                yield self._read(content)

    def _read(self, text: str) -> dict[str, Any]:
        answer = json.loads(text)
        if error := answer.get("error"):
            raise _PassingError(scrub(str(error))[:200])
        if ((answer.get("usage") or {}).get("prompt_tokens_details") or {}).get("cached_tokens"):
            raise EvalkitError(f"{self._url} reuses cached prompts: start it with that cache off")
        return answer

    def _checked(self, response: Any) -> Any:
        if (status := response.status_code) == 200:
            return response
        words = scrub(response.read().decode(errors="replace")).split()
        said = f"HTTP {status} {' '.join(words)[:200]}"
        if status in (408, 429) or status >= 500:
            asked = response.headers.get("Retry-After", "")
            raise _PassingError(said, min(int(asked), _LONGEST_WAIT) if asked.isdecimal() else 0)
        remedy = KEY_ADVICE if status in (401, 403) else "check its url and its name"
        raise EvalkitError(f"{self._url} refuses the request ({said.strip()}): {remedy}")

    def _patiently(self, attempt: Callable[[], T]) -> T:
        for wait in (*WAITS, None):
            try:
                return attempt()
            except (*self._failures, json.JSONDecodeError) as error:
                cause, *asked = (
                    error.args if isinstance(error, _PassingError) else [summarize(error)]
                )
            except (LookupError, TypeError, AttributeError, ValueError) as error:
                raise EvalkitError(
                    f"{self._url} does not answer as OpenAI's API does ({summarize(error)})"
                ) from None
            if wait is not None:
                time.sleep(max([wait, *asked]))
                self.retries += 1
        raise EvalkitError(
            scrub(f"{self._url} failed {len(WAITS) + 1} times ({cause}): check that it runs")
        )


def _goes_direct(url: str, key: str) -> bool:
    """Says whether requests must pass by any proxy, and refuses to show a proxy a secret."""
    parts = urlsplit(url)
    if _is_loopback(parts.hostname or ""):
        return True
    if parts.scheme == "https" or not (key or mask(url) != url):
        return False
    has_proxy = urllib.request.getproxies().keys() & {"http", "all"}
    if has_proxy and not urllib.request.proxy_bypass(parts.netloc.rpartition("@")[2]):
        raise EvalkitError(
            f"the key for {parts.hostname} would go in clear through your HTTP proxy: use an "
            f"https:// url, or add {parts.hostname} to no_proxy"
        )
    return True


def _is_loopback(host: str) -> bool:
    with contextlib.suppress(OSError):  # short forms, such as 127.1
        host = socket.inet_ntoa(socket.inet_aton(host))
    try:
        address = ipaddress.ip_address(host.removeprefix("::ffff:"))
    except ValueError:
        return host.rstrip(".").rpartition(".")[2] == "localhost"
    return address.is_loopback or address.is_unspecified
