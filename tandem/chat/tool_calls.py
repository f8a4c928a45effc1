"""Splits a reply into its reasoning, its text and its tool calls, in the forms that the model families write."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from tandem.chat.template import Tools
from tandem.chat.tokenizer import Tokenizer


def _deepseek(*words: str) -> str:
    return "<\uff5c{}\uff5c>".format("\u2581".join(words))


SECTIONS = [_deepseek("tool", "calls", end) for end in ("begin", "end")]
SECTIONS += [f"<|tool_calls_section_{end}|>" for end in ("begin", "end")]
"""DeepSeek and Kimi put these around all the calls of a turn."""
XML_ARGUMENTS = {"tag_pattern": r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>(?:(?!<parameter=).)*?)\n?</parameter>"}
XML_CALL = {
    "open_pattern": r"<function=(?P<name>[^>\n]+)>",
    "close": "</function>",
    "content": "xml-inline",
    "content_args": XML_ARGUMENTS,
    "repeats": True,
    "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
}
XML_TEMPLATE = {"start_anchor": "<tool_call>", "fields": {"tool_calls": XML_CALL}}
"""Qwen3-Coder's form, for transformers' parser, which gives each argument the type that the tool's schema declares."""


@dataclass(frozen=True)
class ToolCall:
    name: str = ""
    arguments: dict[str, Any] = field(default_factory=dict)
    error: str | None = None
    """If the call can't be parsed, this is the message to give the model."""


@dataclass(frozen=True)
class ParsedReply:
    reasoning: str
    content: str
    """The rest of the text. A call that can't be parsed stays in it."""
    calls: list[ToolCall]


def split_reasoning(text: str) -> ParsedReply:
    reasoning, end, content = text.rpartition("</think>")
    return ParsedReply(reasoning.strip().removeprefix("<think>").strip(), content.lstrip() if end else content, [])


def parse_reply(text: str, tokenizer: Tokenizer, tools: Tools) -> ParsedReply:
    """The forms can't be mistaken for each other, so all are accepted. That covers a template without tools too."""
    split = split_reasoning(text)
    content, calls = split.content, list[ToolCall]()
    if tokenizer.response_template and (found := _by_own_template(text, tokenizer.response_template, tools)):
        return found
    if tools and '"parameters": ' in (tokenizer.template or "") and (call := _llama(content)):
        return ParsedReply(split.reasoning, "", [call])
    for opening, closing, read in FORMS:
        content, *pieces = content.split(opening)
        for body, closed, rest in (piece.partition(closing) for piece in pieces):
            calls += [_checked(read, body, tools)] if closed else []
            content += rest if closed and not calls[-1].error else opening + body + closed + rest
    for marker in SECTIONS * bool(calls):
        content = content.replace(marker, "")
    return ParsedReply(split.reasoning, content.strip() if calls else content, calls)


def _checked(read: Callable[[str, Tools], Any], body: str, tools: Tools) -> ToolCall:
    try:
        call = read(body, tools)
        json.dumps(call, ensure_ascii=False, allow_nan=False).encode()  # Python also reads NaN and half a character.
    except (ValueError, RecursionError) as error:
        return ToolCall(error=f"The call is not JSON: {getattr(error, 'msg', 'it has a value that JSON lacks')}.")
    match call:
        case {"name": str(name), "arguments": dict(arguments)}:
            return ToolCall(name, arguments)
        case {"name": str(name)} if "arguments" not in call:
            return ToolCall(name)
    return ToolCall(error='A call has a "name", and "arguments" as an object.')


def _qwen(body: str, tools: Tools) -> Any:
    if not body.lstrip().startswith("<function="):
        return json.loads(body)
    return next((call["function"] for call in _parse(body, XML_TEMPLATE, tools).get("tool_calls", ())), None)


def _deepseek_call(body: str, _: Tools) -> Any:
    """V3 and R1 write `function`, the name and a fenced block. V3.1 writes only the name and the arguments."""
    name, _separator, arguments = body.partition(_deepseek("tool", "sep"))
    if name == "function" and "```" in arguments:
        name, _fence, arguments = arguments.rstrip().removesuffix("```").partition("```json")
    return {"name": name.strip(), "arguments": json.loads(arguments)}


def _kimi(body: str, _: Tools) -> Any:
    name, _separator, arguments = body.partition("<|tool_call_argument_begin|>")
    return {"name": re.sub(r"^functions\.|:\d+$", "", name.strip()), "arguments": json.loads(arguments)}


def _llama(text: str) -> ToolCall | None:
    """Llama's call is a whole reply, with nothing around it. So one that can't be parsed is just text."""

    def read(body: str, _: Tools) -> Any:
        match json.loads(body):
            case {"name": name, "parameters": arguments}:
                return {"name": name, "arguments": arguments}
        return None

    call = _checked(read, text.strip().removeprefix("<|python_tag|>"), ())
    return None if call.error else call


def _by_own_template(text: str, template: dict[str, Any], tools: Tools) -> ParsedReply | None:
    try:
        message = _parse(text, template, tools)
        calls = [_checked(_qwen, json.dumps(call["function"]), ()) for call in message.get("tool_calls") or ()]
    except (ValueError, LookupError, TypeError, RecursionError):
        return None
    reasoning = message.get("reasoning_content") or message.get("thinking") or ""
    return ParsedReply(reasoning, message.get("content") or "", calls) if calls else None


def _parse(text: str, template: dict[str, Any], tools: Tools) -> dict[str, Any]:
    from transformers.utils.chat_parsing import parse_response  # The import takes a second.

    return parse_response(text, template, prefix="", tools=list(tools))


FORMS: list[tuple[str, str, Callable[[str, Tools], Any]]] = [
    ("<tool_call>", "</tool_call>", _qwen),
    (_deepseek("tool", "call", "begin"), _deepseek("tool", "call", "end"), _deepseek_call),
    ("<|tool_call_begin|>", "<|tool_call_end|>", _kimi),
]
"""Each form has the text before and after a call, and a function that reads what is between them."""
