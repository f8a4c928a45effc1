"""Parses tool schemas, and removes the nulls that Arrow adds to give every row the fields of all the others."""

from typing import Any

from tandem.data.cells import as_object, from_text, is_blank

Tools = list[dict[str, Any]]
NESTED = ("function", "parameters", "properties", "items")


def as_tools(value: Any) -> Tools:
    tools = [] if is_blank(value) else list(map(_decoded, objects(value, "tool schemas")))
    return [_unpadded(tool) for tool in tools] if _is_padded(tools) else tools


def objects(value: Any, what: str) -> list[dict[str, Any]]:
    value = from_text(value) if isinstance(value, str) else value
    if isinstance(value, list):
        value = [from_text(each) if isinstance(each, str) else each for each in value]
    if not isinstance(value, list) or not all(isinstance(each, dict) for each in value):
        raise ValueError(f"should have its {what} as a list of objects")
    return value


def parameters_of(tools: Tools) -> dict[str, dict[str, Any]]:
    """Maps each tool's name to the schemas of its parameters."""
    functions = (tool.get("function", tool) for tool in tools)
    return {
        str(each.get("name")): each["parameters"].get("properties") or {}
        for each in functions
        if isinstance(each, dict) and isinstance(each.get("parameters"), dict)
    }


def admits_null(schema: Any) -> bool:
    if not isinstance(schema, dict):
        return False
    kinds, choices = schema.get("type"), schema.get("anyOf") or schema.get("oneOf") or []
    named = "null" in (kinds if isinstance(kinds, list) else [kinds])
    return named or bool(schema.get("nullable")) or any(map(admits_null, choices))


def _decoded(schema: Any, is_object: bool = True, holds_objects: bool = False) -> Any:
    """Parses nested JSON text. `datasets` stores an object that way if its fields differ between rows."""
    if (found := as_object(schema) if is_object or isinstance(schema, dict) else None) is None:
        return schema
    return {
        key: _decoded(value, holds_objects or key in NESTED, key == "properties" and not holds_objects)
        for key, value in found.items()
    }


def _is_padded(value: Any) -> bool:
    """Detects Arrow's padding by a null among `properties`, which no real schema has."""
    if isinstance(value, list):
        return any(map(_is_padded, value))
    if not isinstance(value, dict):
        return False
    properties = value.get("properties")
    return (isinstance(properties, dict) and None in properties.values()) or any(map(_is_padded, value.values()))


def _unpadded(schema: Any, required: bool = False) -> Any:
    """Removes the nulls. A null `default` of an optional parameter stays, since it may be real."""
    if isinstance(schema, list):
        return list(map(_unpadded, schema))
    if not isinstance(schema, dict):
        return schema
    kept = {}
    for key, value in schema.items():
        if key == "properties" and isinstance(value, dict):
            needed = schema.get("required") or []
            kept[key] = {name: _unpadded(each, name in needed) for name, each in value.items() if each is not None}
        elif value is not None or (key == "default" and not required):
            kept[key] = _unpadded(value)
    return kept
