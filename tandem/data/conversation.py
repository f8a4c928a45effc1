"""Prompts and tool schemas, from the forms that data sets have them in to the one that chat templates take."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

from tandem.sample import Message, Messages

ROLES = {role: role for role in ("system", "user", "assistant", "tool", "ipython")}
"""By their other names too. A template drops a role that it doesn't know."""
ROLES |= {"human": "user", "gpt": "assistant", "model": "assistant", "developer": "system", "observation": "tool"}
WRITTEN_OUT = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from)["']""")


def as_prompt(value: Any) -> str | Messages:
    """Raises ValueError with the end of a sentence."""
    if isinstance(value, str) and WRITTEN_OUT.match(value):
        value = from_text(value)
    if isinstance(value, str) and value.strip():
        return value
    if isinstance(value, list) and value and all(isinstance(each, dict) for each in value):
        return list(map(as_message, value))
    raise ValueError(f"should be some text, or a list of messages with `role` and `content`, but is {value!r:.60}")


def as_message(given: Message) -> Message:
    if "role" not in given and isinstance(speaker := given.get("from"), str):
        given = {"role": speaker, "content": given.get("value"), "weight": given.get("weight")}  # ShareGPT's form
        if speaker == "function_call":
            calls = from_text(str(given["content"]))
            given = {"role": "assistant", "tool_calls": calls if isinstance(calls, list) else [calls]}
    role, content, calls = given.get("role"), given.get("content"), given.get("tool_calls")
    if isinstance(content, list):
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            raise ValueError("has a message with a part that isn't text")
        content = "".join(part["text"] for part in content)
    if not isinstance(role, str) or not (isinstance(content, str) or (content is None and calls)):
        raise ValueError("should be some text, or a list of messages that each have `role` and `content`")
    if role.strip().lower() not in ROLES:
        raise ValueError(f"has a message of {role!r:.40}, but the roles are system, user, assistant and tool")
    message = {name: value for name, value in given.items() if value is not None and name != "tool_calls"}
    message |= {"role": ROLES[role.strip().lower()], "content": content or ""}
    return message | {"tool_calls": list(map(_call, _objects(calls, "tool_calls")))} if calls else message


def is_taught(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


def as_tools(value: Any) -> list[dict[str, Any]]:
    return _objects(value, "tool schemas") if value else []


def from_text(text: str) -> Any:
    """A list or an object in a cell, as JSON or as pandas writes it."""
    for read in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            return read(text.strip())
    raise ValueError(f"should be JSON, but is {text!r:.60}")


def _objects(value: Any, what: str) -> list[dict[str, Any]]:
    value = from_text(value) if isinstance(value, str) else value
    if not isinstance(value, list) or not all(isinstance(each, dict) for each in value):
        raise ValueError(f"should have its {what} as a list of objects")
    return value


def _call(call: dict[str, Any]) -> dict[str, Any]:
    """OpenAI's arguments are JSON text, which a template would quote once more."""
    function = call.get("function", call)
    if not isinstance(function, dict) or "name" not in function:
        raise ValueError("has a tool call without a `name`")
    arguments = function.get("arguments") or {}
    function = function | {"arguments": from_text(arguments) if isinstance(arguments, str) else arguments}
    return (call if "function" in call else {"type": "function"}) | {"function": function}
