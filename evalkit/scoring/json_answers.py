"""Tells whether an answer is JSON, as a service would parse it, and fits a schema."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from evalkit.errors import UsageError, summarize

_MOST_SCHEMA_BYTES = 1 << 20


def read_schema(name: str) -> str:
    """Return a file's JSON Schema as one line, which is how a job and its record pin it."""
    import jsonschema

    path = Path(name).expanduser()
    if not path.is_file() or path.stat().st_size > _MOST_SCHEMA_BYTES:
        raise UsageError(f"schema={name} is no file of up to 1 MiB: give one with a JSON Schema")
    try:
        schema = _unwrap(json.loads(path.read_bytes()))
        (kind := jsonschema.validators.validator_for(schema)).check_schema(schema)
        if not schema.keys() & kind.VALIDATORS.keys():
            raise ValueError("it has no keyword such as type or properties")
        _refuse_outside_references(schema)
    except (ValueError, TypeError, AttributeError, RecursionError, jsonschema.SchemaError) as error:
        raise UsageError(f"{name} is no JSON Schema ({summarize(error)}): mend it") from None
    return json.dumps(schema, sort_keys=True, separators=(",", ":"))


def json_counter(schema: str | None) -> Callable[[Any, Any], list[float]]:
    """Return the counter of `valid_json`. With no schema, it takes any object or array."""
    import jsonschema

    rules = json.loads(schema) if schema else {"type": ["object", "array"]}
    validator = jsonschema.validators.validator_for(rules)(rules)

    def count(_reference: Any, answer: Any) -> list[float]:
        try:
            return [float(validator.is_valid(json.loads(str(answer), parse_constant=_refuse))), 1]
        except (ValueError, RecursionError):
            return [0.0, 1]

    return count


def _unwrap(schema: Any) -> Any:
    """Take the schema out of a request's `response_format`, as which it would allow anything."""
    for key in ("response_format", "json_schema", "schema"):
        schema = schema[key] if isinstance(schema.get(key), dict) else schema
    return schema


def _refuse_outside_references(schema: Any) -> None:
    """Raise for a `$ref` that leads nowhere, or to another file, which would be fetched."""
    from referencing import Registry
    from referencing.exceptions import Unresolvable
    from referencing.jsonschema import DRAFT202012

    root = DRAFT202012.create_resource(schema)
    resolver, parts = Registry().resolver_with_root(root), [schema]
    for part in parts:
        parts += part.values() if isinstance(part, dict) else part if isinstance(part, list) else ()
        for key in ("$ref", "$dynamicRef") if isinstance(part, dict) else ():
            try:
                resolver.lookup(target if isinstance(target := part.get(key), str) else "#")
            except Unresolvable:
                raise ValueError(f"{key} {target[:60]} is not in this file") from None


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is no JSON")
