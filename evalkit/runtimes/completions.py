"""A client of OpenAI's completions API that gives a whole reply or an error, and never a blank."""

import contextlib
import ipaddress
import itertools
import json
import re
import secrets
import socket
import time
import urllib.request
from collections.abc import Callable, Iterator, Sized
from dataclasses import dataclass, replace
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

# What llama.cpp's server says in place of text that is no UTF-8. Another try would say the same.
_BAD_TEXT = re.compile(r"Failed to parse input|(invalid|incomplete) UTF-8")
# A server may hold back the tokens of an unfinished character.
_HELD_TOKENS = 3
_TOO_LONG = re.compile(r"context[ _](size|len|window|\d)|model[ _]len", re.IGNORECASE)
_CONTEXT_ADVICE = (
    "start it with a longer context for each request, or lower max_new_tokens, window or max_length"
)


class _BadTextError(ValueError):
    """The model wrote bytes that are no text, and the server gave up on the reply."""


class _TransientError(Exception):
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
        self._url, self._transport_error = url, httpx2.TransportError
        limits = httpx2.Limits(max_connections=None)
        self._client = httpx2.Client(
            base_url=url,
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=timeout,
            limits=limits,
            # With a transport of its own, it ignores any proxy.
            transport=httpx2.HTTPTransport(limits=limits) if _bypasses_proxy(url, key) else None,
        )
        self.retries = 0
        self.name, self.reported = self._find_model(name)

    def complete(
        self,
        prompt: list[int],
        options: dict[str, Any],
        on_piece: Callable[[], None],
        is_enough: Callable[[str], bool],
        encode: Callable[[str], Sized] = str.encode,
    ) -> Reply:
        """Stream a reply, calling `on_piece` as it comes, and hang up once its text `is_enough`.

        `encode` gives a text's tokens, for a server that does not count them.
        """

        def send() -> Reply:
            try:
                return stream(reply := Reply())
            except _BadTextError:
                # This sample's answer, as a decoder would mark it. The others go on.
                on_piece()
                return replace(reply, text=reply.text + "\N{REPLACEMENT CHARACTER}")

        def stream(reply: Reply) -> Reply:
            body, reason, written = self._body(prompt, options | _STREAM), None, None
            with self._client.stream("POST", "completions", json=body) as response:
                for event in self._events(self._check_status(response)):
                    for choice in event.get("choices") or ():
                        on_piece()
                        reply.text, reply.pieces = reply.text + choice["text"], reply.pieces + 1
                        reason = choice.get("finish_reason") or reason
                    written = (event.get("usage") or {}).get("completion_tokens", written)
                    if is_enough(reply.text):
                        return reply
            if reason not in ("stop", "length"):
                cause = f" by {reason}" if reason else ""
                raise _TransientError(f"its reply was cut short{cause}")
            if reason == "length":  # which a full context gives too
                reply.at_limit, most = True, options["max_tokens"]
                written = written or max(reply.pieces, len(encode(reply.text))) + _HELD_TOKENS
                if written < most:
                    raise EvalkitError(
                        f"{self._url} cut a reply short of max_new_tokens={most}, as its context "
                        f"was full at about {len(prompt) + written:,} tokens: {_CONTEXT_ADVICE}"
                    )
            return reply

        return self._with_retries(send)

    def score(self, tokens: list[int]) -> list[tuple[float, bool]]:
        """Return each token's log-probability and whether it is the likeliest, after the first."""

        def send() -> list[tuple[float, bool]]:
            body = self._body(tokens, {"echo": True, "logprobs": 1, "max_tokens": 1})
            response = self._check_status(self._client.post("completions", json=body))
            logprobs = self._parse(response.text)["choices"][0].get("logprobs") or {}
            scores, top = logprobs.get("token_logprobs") or [], logprobs.get("top_logprobs") or []
            # The token that it wrote may come last. Any more would shift every score.
            if not len(tokens) <= len(scores) <= len(tokens) + 1 or scores[0] is not None:
                raise EvalkitError(
                    f"{self._url} gives no log-probabilities of a prompt, as llama.cpp's server "
                    "does not: use task=generate, or a harness task that generates"
                )
            places = range(1, len(tokens))
            return [(float(scores[n]), scores[n] >= max(top[n].values())) for n in places]

        return self._with_retries(send)

    def _body(self, prompt: list[int], options: dict[str, Any]) -> dict[str, Any]:
        # vLLM and SGLang share no cached prompt between two salts.
        request = {"model": self.name, "prompt": prompt, "cache_salt": secrets.token_hex(16)}
        return _GREEDY | request | options

    def _find_model(self, name: str | None) -> tuple[str, list[str]]:
        """Return the model to ask for, and what the server calls it, with its source first."""
        try:
            listed = self._with_retries(self._list_models)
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
        listed = self._parse(self._check_status(self._client.get("models")).text)["data"]
        # vLLM and SGLang give an alias as the `id`, and what they loaded as the `root`.
        return {
            str(model["id"]): [str(name) for name in (model.get("root"), model["id"]) if name]
            for model in listed
        }

    def _events(self, response: Any) -> Iterator[dict[str, Any]]:
        """Yield a stream's events, split as bytes: JSON leaves U+2028 bare, which splits text."""
        rest = b""
        for chunk in itertools.chain(response.iter_bytes(), [b"\n"]):
            *lines, rest = re.split(rb"[\r\n]", rest + chunk)
            for line in lines:
                if line.startswith(b"data:") and (content := line[5:].strip()) != b"[DONE]":
                    yield self._parse(content.decode(errors="replace"))

    def _parse(self, text: str) -> dict[str, Any]:
        answer = json.loads(text)
        if error := answer.get("error"):
            self._raise_if_permanent(message := scrub(str(error))[:200])
            raise _TransientError(message)
        if ((answer.get("usage") or {}).get("prompt_tokens_details") or {}).get("cached_tokens"):
            raise EvalkitError(f"{self._url} reuses cached prompts: start it with that cache off")
        return answer

    def _check_status(self, response: Any) -> Any:
        if (status := response.status_code) == 200:
            return response
        words = scrub(response.read().decode(errors="replace")).split()
        message = f"HTTP {status} {' '.join(words)[:200]}"
        self._raise_if_permanent(message)
        if status in (408, 429) or status >= 500:
            asked = response.headers.get("Retry-After", "")
            wait = min(int(asked), _LONGEST_WAIT) if asked.isdecimal() else 0
            raise _TransientError(message, wait)
        remedy = KEY_ADVICE if status in (401, 403) else "check its url and its name"
        raise EvalkitError(f"{self._url} refuses the request ({message.strip()}): {remedy}")

    def _raise_if_permanent(self, error: str) -> None:
        """Raise the errors that come from the request itself, whatever their status."""
        if _BAD_TEXT.search(error):
            raise _BadTextError(error)
        if _TOO_LONG.search(error):
            raise EvalkitError(f"{self._url} has too short a context ({error}): {_CONTEXT_ADVICE}")

    def _with_retries(self, send: Callable[[], T]) -> T:
        for wait in (*WAITS, None):
            try:
                return send()
            except _TransientError as error:
                cause, *retry_after = error.args
            except (self._transport_error, json.JSONDecodeError) as error:
                cause, retry_after = summarize(error), []
            except (LookupError, TypeError, AttributeError, ValueError) as error:
                raise EvalkitError(
                    f"{self._url} does not answer as OpenAI's API does ({summarize(error)})"
                ) from None
            if wait is not None:
                time.sleep(max([wait, *retry_after]))
                self.retries += 1
        raise EvalkitError(
            scrub(f"{self._url} failed {len(WAITS) + 1} times ({cause}): check that it runs")
        )


def _bypasses_proxy(url: str, key: str) -> bool:
    """Say whether requests must avoid any proxy, and refuse to show a proxy a secret."""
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
