"""Looks into the JSON schemas of tools' parameters."""

from typing import Any

Schema = dict[str, Any]
JSON_TYPES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}


def branches(schema: Any, root: Schema) -> list[Schema]:
    """The alternatives of a value's schema, each with at most one type."""
    found, pending, seen = list[Schema](), [schema], set[str]()
    while pending:
        one = pending.pop()
        if not isinstance(one, dict):
            found += [] if one is False else [{}]
        elif isinstance(reference := one.get("$ref"), str):
            target: Any = root
            for step in reference.split("/")[1:]:
                target = target.get(step) if isinstance(target, dict) else None
            pending += [_merged(one, target)] * (reference not in seen)
            seen.add(reference)
        elif isinstance(options := one.get("anyOf", one.get("oneOf")), list):
            pending += [_merged(one, option) for option in options]
        elif isinstance(options := [one["const"]] if "const" in one else one.get("enum"), list):
            found += [{"type": JSON_TYPES[type(value)], "const": value} for value in options]
        elif isinstance(one.get("type"), list):
            found += [one | {"type": kind} for kind in one["type"]]
        else:
            found.append(one)
    return found


def properties_of(schema: Schema) -> dict[str, Any]:
    properties = schema.get("properties")
    return properties if isinstance(properties, dict) else {}


def _merged(outer: Schema, inner: Any) -> Any:
    """An alternative, with the keywords that stand beside it."""
    beside = {key: value for key, value in outer.items() if key not in ("$ref", "anyOf", "oneOf")}
    return beside | inner if isinstance(inner, dict) else inner
