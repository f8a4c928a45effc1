"""Converts messages from the formats of data sets (OpenAI, ShareGPT, ms-swift) to the one that chat templates take."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from tandem.chat.messages import REASONING, is_trained, refuse_image
from tandem.data.cells import as_object, from_text
from tandem.data.schemas import Tools, admits_null, objects, parameters_of
from tandem.sample import Message, Messages

ROLES = {role: role for role in ("system", "user", "assistant", "tool", "ipython")}
"""This maps each name of a role to the standard one, since a template drops a role that it doesn't know."""
ROLES |= {"human": "user", "developer": "system"} | dict.fromkeys(("gpt", "model", "bot"), "assistant")
ROLES |= dict.fromkeys(("observation", "observations", "function", "tool_response", "function_response"), "tool")
CALL_ROLES = ("function_call", "tool_call")
"""A message with one of these roles holds only tool calls, as JSON."""
MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*["']?\{(?=[^}]*?["'](role|content|from|human)\\?["']\s*:)""", re.DOTALL)
"""Matches the start of a list of messages that a cell holds as text."""
HAS_A_REPLY = re.compile(r"""["'](role|from)\\?["']\s*:\s*\\?["'](assistant|gpt)\\?["']""")
IMAGE_PARTS = ("image", "image_url", "input_image")
AddImage = Callable[[Any], str]
"""Takes a message's part that is an image, and returns the text that stands for it."""


def as_prompt(value: Any, tools: Tools, add_image: AddImage = refuse_image) -> str | Messages:
    """Returns the prompt as text or standard messages. A ValueError's message continues after the column's name."""
    if isinstance(value, str) and value.strip() and not MESSAGES_AS_TEXT.match(value):
        return value
    if not (_is_a_list_of_objects(value) or (isinstance(value, str) and value.strip())):
        raise ValueError(f"should be some text, or a list of messages with `role` and `content`, but is {value!r:.60}")
    if isinstance(value, list) and all(map(_is_plain, value)):  # The fast path for the usual row.
        return value
    messages: Messages = []
    for given in _in_turns(objects(value, "messages")):
        message = as_message(given, add_image)
        if _role_of(given) in CALL_ROLES and messages and messages[-1]["role"] == "assistant":
            before = messages.pop()  # ms-swift has a turn's text and each of its calls as messages of their own.
            if before["content"] and is_trained(before) != is_trained(message):
                raise ValueError("trains only a part of one turn: its text, or its tool calls")
            message = before | {"tool_calls": [*before.get("tool_calls", []), *message["tool_calls"]]}
        messages.append(message)
    for function in (call["function"] for each in messages for call in each.get("tool_calls", ())):
        function["arguments"] = _unpadded_arguments(function, tools)
    return messages


def is_completion(label: Any) -> bool:
    """Says whether a label is a list of messages, and not the text of a reply, which may be JSON too."""
    if isinstance(label, str):
        return bool(MESSAGES_AS_TEXT.match(label) and HAS_A_REPLY.search(label))
    return _is_a_list_of_objects(label)


def _is_a_list_of_objects(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) or (isinstance(first, str) and first.startswith("{"))


def as_message(given: Message, add_image: AddImage = refuse_image) -> Message:
    role, message = _role_of(given), {name: value for name, value in given.items() if value is not None}
    if "role" not in message:  # ShareGPT's form
        message.pop("from", None)
        message["content"] = message.pop("value", None)
    content, calls = message.get("content"), message.pop("tool_calls", None) or message.pop("function_call", None)
    if role in CALL_ROLES:
        role, content, calls = "assistant", None, content
        if isinstance(calls, str):  # LLaMA-Factory has the thoughts before the JSON.
            before, _, text = calls.rpartition("</think>")
            message |= {REASONING: before.partition("<think>")[2].strip()} if before else {}
            try:
                calls = from_text(text)
            except ValueError as error:
                raise ValueError(f"has a tool call that {error}") from None
    if isinstance(content, list):
        content = "".join(
            _text_of(part, refuse_image if ROLES.get(role) == "assistant" else add_image) for part in content
        )
    if thoughts := message.get(REASONING) or message.get("reasoning") or message.get("thinking"):
        if not isinstance(thoughts, str):
            raise ValueError("has a message whose thoughts are not text")
        message[REASONING] = thoughts
    if not role or not (isinstance(content, str) or (content is None and (calls or thoughts))):
        raise ValueError("should be some text, or a list of messages that each have `role` and `content`")
    if role not in ROLES:
        raise ValueError(f"has a message of {role!r:.40}, but the roles are system, user, assistant and tool")
    message |= {"role": ROLES[role], "content": content or ""}
    if calls:
        message["tool_calls"] = list(map(_call, objects([calls] if isinstance(calls, dict) else calls, "tool_calls")))
    return message


def _is_plain(given: Any) -> bool:
    has_two = isinstance(given, dict) and len(given) == 2
    return has_two and given.get("role") in ("system", "user", "assistant") and isinstance(given.get("content"), str)


def _role_of(given: Message) -> str:
    name = given.get("role") or given.get("from")
    return name.strip().lower() if isinstance(name, str) else ""


def _in_turns(entries: list[dict[str, Any]]) -> Iterator[Message]:
    for entry in entries:
        if _role_of(entry) or "human" not in entry:
            yield entry
        else:  # ms-swift's pairs
            yield from ({"role": role, "content": entry[role]} for role in ("human", "assistant") if entry.get(role))


def _text_of(part: Any, add_image: AddImage) -> str:
    if isinstance(part, dict) and (part.get("type") in IMAGE_PARTS or part.keys() == {"image"}):
        return add_image(part)
    if not (isinstance(part, dict) and isinstance(part.get("text"), str)):
        kind = f", of type {part['type']!r:.30}" if isinstance(part, dict) and "type" in part else ""
        raise ValueError(f"has a message with a part that isn't text or an image{kind}")
    if part.get("loss") is False or part.get("weight") == 0:
        raise ValueError("trains only a part of one turn")
    return part["text"]


def _call(call: dict[str, Any]) -> dict[str, Any]:
    """Standardizes a tool call. It parses OpenAI's JSON text of arguments, which a template would quote again."""
    function = as_object(call.get("function", call))
    if not function or "name" not in function:
        raise ValueError("has a tool call without a `name`")
    arguments = function.get("arguments") or function.get("parameters") or {}
    function = function | {"arguments": from_text(arguments) if isinstance(arguments, str) else arguments}
    fields = {name: value for name, value in call.items() if value is not None} if "function" in call else {}
    return {"type": "function"} | fields | {"function": function}


def _unpadded_arguments(function: dict[str, Any], tools: Tools) -> Any:
    """Drops the null arguments that Arrow pads a call with, and restores the integers that pandas made floats."""
    arguments = function["arguments"]
    if not isinstance(arguments, dict) or None not in arguments.values():
        return arguments
    if (declared := parameters_of(tools).get(function["name"])) is None:
        return arguments
    kept = {
        name: value
        for name, value in arguments.items()
        if value is not None or admits_null(schema := declared.get(name)) or "default" in (schema or {})
    }
    if len(kept) == len(arguments):
        return kept
    return {name: int(each) if isinstance(each, float) and each.is_integer() else each for name, each in kept.items()}
