"""Splits a reply into its reasoning, its text and its tool calls, in the forms that the model families write."""

import ast
import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from tandem.chat import harmony
from tandem.chat.adapter import MISTRAL_ID, Tools
from tandem.chat.messages import REASONING
from tandem.chat.tokenizer import Tokenizer
from tandem.sample import Message

Reader = Callable[[str, Tools], list[Any]]
"""It reads the calls in a piece of text, each as a dict with `name` and `arguments`."""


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
GLM_ARGUMENT = r"<arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>(?P<value>(?:(?!<arg_key>).)*?)</arg_value>"
GLM_CALL = XML_CALL | {"close": "</tool_call>", "content_args": {"tag_pattern": GLM_ARGUMENT}}
GLM_TEMPLATE = XML_TEMPLATE | {"fields": {"tool_calls": GLM_CALL}}
MISTRAL_CALL = re.compile(r"([^\s\[]+)\s*(?:\[CALL_ID\](\w*))?\[ARGS\](.*)", re.DOTALL)
STRING_OR_NAME = re.compile(
    r"""(?P<quote>"{3}|'{3}|["'])(?:\\.|.)*?(?:(?P=quote)|\Z)|(?<![\w.-])(?P<name>[^\W\d][\w.-]*)(?=\s*[(=])""",
    re.DOTALL,
)
JSON_CONSTANTS = {"true": True, "false": False, "null": None}


class _MalformedCallError(ValueError):
    """Its message tells the model how to write a call."""


@dataclass(frozen=True)
class ToolCall:
    name: str = ""
    arguments: dict[str, Any] = field(default_factory=dict)
    error: str | None = None
    """If the call can't be parsed, this is the message to give the model."""
    id: str = field(default="", compare=False)
    """The id that the model gave the call, as some of Mistral's do."""


@dataclass(frozen=True)
class ParsedReply:
    reasoning: str
    content: str
    """The rest of the text. A call that can't be parsed stays in it."""
    calls: list[ToolCall]


def split_reasoning(text: str) -> ParsedReply:
    if harmony.is_harmony(text):
        return _split_channels(harmony.read_messages(text))
    opening, closing = ("[THINK]", "[/THINK]") if text.lstrip().startswith("[THINK]") else ("<think>", "</think>")
    reasoning, end, content = text.rpartition(closing)
    return ParsedReply(reasoning.strip().removeprefix(opening).strip(), content.lstrip() if end else content, [])


def parse_reply(text: str, tokenizer: Tokenizer, tools: Tools) -> ParsedReply:
    """Accepts the common forms from any model, which covers a template without tools, and those of its own template."""
    if tokenizer.uses_harmony and harmony.is_harmony(text):
        return _parse_harmony(text)
    split, template = split_reasoning(text), tokenizer.template or ""
    content, calls = split.content, list[ToolCall]()
    if tokenizer.response_template and (found := _by_own_template(text, tokenizer.response_template, tools)):
        return found
    if tools and '"parameters": ' in template and (call := _llama(content)):
        return ParsedReply(split.reasoning, "", [call])
    if tokenizer.calls_in_metadata:
        content, calls = _glm4(content, tools)
    own = {form[0]: form for sign, form in OWN_FORMS.items() if sign in template}
    for opening, closing, read in ({form[0]: form for form in FORMS} | own).values():
        content, *pieces = content.split(opening)
        for piece in pieces:
            body, closed, rest = piece.partition(closing) if closing else (piece, "", "")
            made = _checked(read, body, tools) if closed or not closing else []
            calls += made
            content += rest if made and not any(call.error for call in made) else opening + piece
    for marker in SECTIONS * bool(calls):
        content = content.replace(marker, "")
    return ParsedReply(split.reasoning, content.strip() if calls else content, calls)


def with_parsed_content(message: Message, tokenizer: Tokenizer, tools: Tools) -> Message:
    """Parses a reply that was kept as raw text, if it is gpt-oss's or Mistral's: their templates need the fields."""
    if message["role"] != "assistant" or "tool_calls" in message:
        return message
    text, template = message["content"], tokenizer.template or ""
    is_mistrals = any(word in text and word in template for word in ("[TOOL_CALLS]", "[THINK]"))
    if not (is_mistrals or (tokenizer.uses_harmony and harmony.is_harmony(text))):
        return message
    parsed = parse_reply(text, tokenizer, tools)
    calls = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        for call in parsed.calls
        if call.name
    ]
    optional = {REASONING: parsed.reasoning, "tool_calls": calls}
    return message | {"content": parsed.content} | {name: value for name, value in optional.items() if value}


def _checked(read: Reader, body: str, tools: Tools) -> list[ToolCall]:
    try:
        calls = read(body, tools)
        json.dumps(calls, ensure_ascii=False, allow_nan=False).encode()  # Python also reads NaN and half a character.
    except _MalformedCallError as error:
        return [ToolCall(error=str(error))]
    except (ValueError, RecursionError, OverflowError) as error:
        return [ToolCall(error=f"The call is not JSON: {getattr(error, 'msg', 'it has a value that JSON lacks')}.")]
    return list(map(_as_call, calls or [None]))


def _as_call(call: Any) -> ToolCall:
    match call:
        case {"name": str(name)} if isinstance(arguments := call.get("arguments", {}), dict):
            has_id = isinstance(call.get("id"), str) and MISTRAL_ID.fullmatch(call["id"])
            return ToolCall(name, arguments, id=call["id"] if has_id else "")
    return ToolCall(error='A call has a "name", and "arguments" as an object.')


def _split_channels(messages: list[harmony.HarmonyMessage]) -> ParsedReply:
    reasoning = [each for each in messages if each.channel == "analysis" and not each.recipient]
    others = [each for each in messages if each.channel != "analysis" or each.recipient]
    return ParsedReply("\n\n".join(each.text for each in reasoning), "\n\n".join(each.text for each in others), [])


def _parse_harmony(text: str) -> ParsedReply:
    calls, rest = [], []
    for message in harmony.read_messages(text):
        if message.recipient:
            calls.append(_call_with_json(message.recipient, message.text))
        if not message.recipient or calls[-1].error:
            rest.append(message)
    return replace(_split_channels(rest), calls=calls)


def _call_with_json(name: str, arguments: str) -> ToolCall:
    """Even a broken call keeps its name, since gpt-oss's template shows the error as coming from that tool."""
    (call,) = _checked(lambda body, _: [{"name": name, "arguments": json.loads(body)}], arguments, ())
    return replace(call, name=name)


def _qwen(body: str, tools: Tools) -> list[Any]:
    if not body.lstrip().startswith("<function="):
        return [json.loads(body)]
    return [call["function"] for call in _parse(body, XML_TEMPLATE, tools).get("tool_calls", ())][:1]


def _glm(body: str, tools: Tools) -> list[Any]:
    if body.lstrip().startswith(("{", "<function=")):
        return _qwen(body, tools)
    name = re.sub(GLM_ARGUMENT, " ", body, flags=re.DOTALL).strip()
    if not re.fullmatch(r"[^\s<>]+", name):
        raise _MalformedCallError("A call is a name, and then pairs of <arg_key> and <arg_value>.")
    text = f"<function={name}>{body}</tool_call>"
    return [call["function"] for call in _parse(text, GLM_TEMPLATE, tools).get("tool_calls", ())][:1]


def _glm4(text: str, tools: Tools) -> tuple[str, list[ToolCall]]:
    """GLM-4 writes a tool's name on one line and JSON after it, and `<|assistant|>` before each further call."""
    names, rest, calls = [tool.get("function", tool).get("name") for tool in tools], [], list[ToolCall]()
    for piece in text.split("<|assistant|>"):
        name, _, arguments = piece.strip().partition("\n")
        is_call = name.strip() in names and arguments.startswith("{")
        calls += [_call_with_json(name.strip(), arguments)] if is_call else []
        rest += [] if is_call and not calls[-1].error else [piece]
    return "\n".join(rest), calls


def _mistral(body: str, _: Tools) -> list[Any]:
    """Older models write one list of all their calls. Newer ones write `name[ARGS]{...}` for each."""
    if found := MISTRAL_CALL.fullmatch(body.strip()):
        return [{"name": found[1], "id": found[2], "arguments": json.loads(found[3])}]
    return calls if isinstance(calls := json.loads(body), list) else [calls]


def _olmo(body: str, _: Tools) -> list[Any]:
    """Reads Python calls, one per line, whose values are Python's or JSON's literals. Nothing is evaluated."""
    names: dict[str, str] = {}

    def alias(found: re.Match[str]) -> str:  # Python would refuse a tool `get-time`, or an argument `from`.
        if not found["name"]:
            return found[0]
        names[short := f"_{len(names)}"] = found["name"]
        return short

    def read(statement: ast.stmt) -> dict[str, Any]:
        match statement:
            case ast.Expr(ast.Call(ast.Name(name), [], keywords)):
                values = {
                    names[each.arg or ""]: ast.literal_eval(_JsonConstants().visit(each.value)) for each in keywords
                }
                return {"name": names[name], "arguments": json.loads(json.dumps(values))}
        raise ValueError

    try:
        return list(map(read, ast.parse(STRING_OR_NAME.sub(alias, body.strip())).body))
    except (SyntaxError, ValueError, TypeError, KeyError, MemoryError):  # The last is for too deep a nesting.
        raise _MalformedCallError("A call is name(argument=value, ...), with JSON for each value.") from None


class _JsonConstants(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(JSON_CONSTANTS[node.id])


def _deepseek_call(body: str, _: Tools) -> list[Any]:
    """V3 and R1 write `function`, the name and a fenced block. V3.1 writes only the name and the arguments."""
    name, _separator, arguments = body.partition(_deepseek("tool", "sep"))
    if name == "function" and "```" in arguments:
        name, _fence, arguments = arguments.rstrip().removesuffix("```").partition("```json")
    return [{"name": name.strip(), "arguments": json.loads(arguments)}]


def _kimi(body: str, _: Tools) -> list[Any]:
    name, _separator, arguments = body.partition("<|tool_call_argument_begin|>")
    return [{"name": re.sub(r"^functions\.|:\d+$", "", name.strip()), "arguments": json.loads(arguments)}]


def _llama(text: str) -> ToolCall | None:
    """Llama's call is a whole reply, with nothing around it. So one that can't be parsed is just text."""

    def read(body: str, _: Tools) -> list[Any]:
        match json.loads(body):
            case {"name": name, "parameters": arguments}:
                return [{"name": name, "arguments": arguments}]
        return []

    (call,) = _checked(read, text.strip().removeprefix("<|python_tag|>"), ())
    return None if call.error else call


def _by_own_template(text: str, template: dict[str, Any], tools: Tools) -> ParsedReply | None:
    try:
        message = _parse(text, template, tools)
        calls = [_checked(_qwen, json.dumps(call["function"]), ())[0] for call in message.get("tool_calls") or ()]
    except (ValueError, LookupError, TypeError, RecursionError):
        return None
    reasoning = message.get("reasoning_content") or message.get("thinking") or ""
    return ParsedReply(reasoning, message.get("content") or "", calls) if calls else None


def _parse(text: str, template: dict[str, Any], tools: Tools) -> dict[str, Any]:
    from transformers.utils.chat_parsing import parse_response  # The import takes a second.

    return parse_response(text, template, prefix="", tools=list(tools))


FORMS: list[tuple[str, str, Reader]] = [
    ("<tool_call>", "</tool_call>", _qwen),
    (_deepseek("tool", "call", "begin"), _deepseek("tool", "call", "end"), _deepseek_call),
    ("<|tool_call_begin|>", "<|tool_call_end|>", _kimi),
]
"""Each form has the text before and after a call, and a function that reads what is between them."""
OWN_FORMS: dict[str, tuple[str, str, Reader]] = {
    "<arg_key>": ("<tool_call>", "</tool_call>", _glm),
    "[TOOL_CALLS]": ("[TOOL_CALLS]", "", _mistral),
    "<function_calls>": ("<function_calls>", "</function_calls>", _olmo),
}
"""These count only if the chat template has the key, since another model means something else by the same text."""
