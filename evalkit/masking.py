"""Keeps keys, tokens and passwords out of jobs, and so out of every file and message.

A secret is replaced by a slow hash of itself, so that a changed value still shows. The value waits
in the environment, which workers inherit, and returns only where a swap or a model is given it.
"""

import functools
import hashlib
import json
import os
import re
from typing import Any

from evalkit.errors import EvalkitError

_ENV_PREFIX = "EVALKIT_SECRET_"
_MASK = re.compile(r"<hidden:([0-9a-f]{12})>")
_SECRET_NAME = re.compile(
    r"(^|[._-])(secrets?|pass(word|wd|phrase)s?|pwd|credentials?|auth(orization)?|cookies?)($|[._-])"
    r"|((^|[._-])key|(api|access)_?keys?|token|(api|access|hub|hf)_tokens)($|\.)"
)
_HARMLESS_NAME = re.compile(
    r"(pad|eos|bos|unk|sep|mask|stop)_token$|(sort|cache|group|answer)_key$"
)
# Each has the secret as its one group: a URL's login, a URL's parameter, and well-known tokens.
_SECRET_TEXTS = [
    re.compile(r"(?<=\w:/)/?([^\s/?#'\"]+)@"),
    re.compile(
        r"[?&][\w-]*(?:key|token|secret|password|sig|signature|credential)=([^\s&#'\"]+)", re.I
    ),
    re.compile(r"\b((?:hf|gh[pousr])_[A-Za-z0-9]{20,}|(?:github_pat_|sk-)(?=\S*[A-Z])[\w-]{20,})"),
]
# Shorter values would be found in any text.
_SHORTEST_SCRUBBED = 6


def mask(value: Any, name: str = "") -> Any:
    """Return the value with its secrets hidden. Its key, `name`, may say that all of it is one."""
    if isinstance(value, dict):
        return {key: mask(item, f"{name}.{key}") for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [mask(item, name) for item in value]
    is_text = isinstance(value, str) and value != ""
    # A token's number is no secret, but a password may be all digits.
    is_number = type(value) is int and not name.lower().endswith(("token", "key"))
    if (is_text or is_number) and is_secret_name(name):
        return hide(value)
    if is_text:
        for pattern in _SECRET_TEXTS:
            value = pattern.sub(lambda match: match[0].replace(match[1], hide(match[1])), value)
    return value


def is_secret_name(name: str) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
    return bool(_SECRET_NAME.search(words)) and not _HARMLESS_NAME.search(words)


def has_secret_text(text: str) -> bool:
    return any(pattern.search(text) for pattern in _SECRET_TEXTS)


def find_masks(value: Any) -> list[str]:
    return [match[0] for match in _MASK.finditer(repr(value))]


def mask_word(word: str) -> str:
    """Hide the secrets in one word of a command line, once its keys have been read."""
    key, equals, value = word.partition("=")
    return key + equals + scrub(mask(value, key)) if equals else scrub(word)


def scrub(text: str) -> str:
    """Hide the secrets in a message or a log, which may quote one anywhere."""
    hidden = {key: str(json.loads(raw)) for key, raw in os.environ.items() if _ENV_PREFIX in key}
    for name, secret in sorted(hidden.items(), key=lambda entry: -len(entry[1])):
        if len(secret) >= _SHORTEST_SCRUBBED:
            text = text.replace(secret, f"<hidden:{name.removeprefix(_ENV_PREFIX)}>")
    return str(mask(text))


def reveal(value: Any, name: str = "") -> Any:
    if isinstance(value, dict):
        return {key: reveal(item, key) for key, item in value.items()}
    if isinstance(value, list):
        return [reveal(item, name) for item in value]
    if not isinstance(value, str):
        return value

    def look_up(match: re.Match[str]) -> Any:
        if _ENV_PREFIX + match[1] not in os.environ:
            raise EvalkitError(
                f"the value of {name} was hidden when it was stored: type it again, "
                "or pass it to evalkit.apply as secrets=[VALUE]"
            )
        return json.loads(os.environ[_ENV_PREFIX + match[1]])

    whole = _MASK.fullmatch(value)
    return look_up(whole) if whole else _MASK.sub(lambda match: str(look_up(match)), value)


def hide(secret: str | int) -> str:
    """Return the secret's mask, which `reveal` knows from now on."""
    if _MASK.fullmatch(str(secret)):
        return str(secret)
    code = _slow_hash(str(secret))
    os.environ.setdefault(_ENV_PREFIX + code, json.dumps(secret))
    return f"<hidden:{code}>"


@functools.cache
def _slow_hash(secret: str) -> str:
    return hashlib.pbkdf2_hmac("sha256", os.fsencode(secret), b"evalkit", 100_000, dklen=6).hex()
