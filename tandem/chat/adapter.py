"""Rewrites a conversation into the form that a chat template accepts, since templates differ in roles and fields.

What a template accepts is found by rendering small conversations, so a fine-tuned model's own template works too.
"""

import hashlib
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from tandem.chat.messages import REASONING
from tandem.chat.tokenizer import Tokenizer
from tandem.sample import Message, Messages
from tandem.system.errors import InputError

Tools = Sequence[dict[str, Any]]

TOOL_ROLES = ("tool", "ipython")
MISTRAL_ID = re.compile("[A-Za-z0-9]{9}")
HOW_TO_CALL = 'To call a tool, write <tool_call>{"name": ..., "arguments": {...}}</tool_call>. The tools are:'
HOW_OLMO_CALLS = "To call a function, write <function_calls>name(argument=value)</function_calls>."

PROBE, PROBE_ID = "a_probe", "a1b2c3d4e"
QUESTION, ANSWER = {"role": "user", "content": "."}, {"role": "assistant", "content": "."}
CALL = {"type": "function", "function": {"name": "a_tool", "arguments": {PROBE: 1}}}
CALLING = {"role": "assistant", "content": "", "tool_calls": [CALL | {"id": PROBE_ID}]}
RESULT = {"role": "tool", "content": "a_result", "tool_call_id": PROBE_ID}
SYSTEM = {"role": "system", "content": PROBE}


class MessageAdapter:
    def __init__(self, tokenizer: Tokenizer, options: Mapping[str, Any]) -> None:
        self._tokenizer, self._options = tokenizer, options

    def adapt(self, messages: Messages, tools: Tools) -> tuple[Messages, Tools]:
        """Returns what to give the template. Control tokens in tool results are escaped."""
        if tools and not self._tokenizer.template_uses("tools"):
            messages, tools = self._with_tools_in_system_prompt(messages, tools), ()
        if any("tool_calls" in each for each in messages) and self._needs_call_ids:
            messages = list(_with_call_ids(messages))
        if self._tokenizer.uses_harmony:
            messages, tools = list(map(_for_harmony, messages)), list(map(_with_description, tools))
        adapted: Messages = []
        follows_call = False
        for given in messages:
            if given["role"] in TOOL_ROLES:
                message = self._result(given, follows_call)
            elif given["role"] == "system" and not (self._takes_later_system if adapted else self._takes_system):
                message = given | {"role": "user"}
            else:
                follows_call = "tool_calls" in given
                message = self._calls_form(given) if follows_call else given
            if adapted and message["role"] == adapted[-1]["role"] == "user" and self._alternates:
                message = message | {"content": f"{adapted.pop()['content']}\n\n{message['content']}"}
            adapted.append(message)
        return adapted, tools

    @cached_property
    def results_need_call(self) -> bool:
        """Whether the template refuses a tool's result that follows no `tool_calls`, as gpt-oss's does."""
        return self._tool_role == "tool" and self._probe(QUESTION, ANSWER, RESULT, ANSWER) is None

    def _result(self, message: Message, follows_call: bool) -> Message:
        content = self._tokenizer.control.escape(message["content"])
        if self._tool_role is None or (not follows_call and self.results_need_call):
            return {"role": "user", "content": f"<tool_response>\n{content}\n</tool_response>"}
        return message | {"content": content} | ({} if self._tool_role == "tool" else {"role": self._tool_role})

    def _with_tools_in_system_prompt(self, messages: Messages, tools: Tools) -> Messages:
        """Lists the tools for a template that would silently drop them. OLMo 3 Think's has a field for them."""
        if self._takes_functions:
            text, fields = HOW_OLMO_CALLS, {"functions": json.dumps(list(tools), ensure_ascii=False)}
        else:
            listed = (json.dumps(tool.get("function", tool), ensure_ascii=False) for tool in tools)
            text, fields = "\n".join([HOW_TO_CALL, *listed]), {}
        if messages[0]["role"] == "system":
            return [messages[0] | fields | {"content": f"{messages[0]['content']}\n\n{text}"}, *messages[1:]]
        return [{"role": "system", "content": text} | fields, *messages]

    def _probe(self, *messages: Message) -> str | None:
        """Renders the messages, or returns None if the template refuses them."""
        try:
            return self._tokenizer.render(list(messages), **self._options)
        except Exception:  # A template is the model's own code, and may raise anything.
            return None

    def _keeps(self, *messages: Message, text: str = PROBE) -> bool:
        return text in (self._probe(*messages) or "")

    @cached_property
    def _calls_form(self) -> Callable[[Message], Message]:
        """The form of tool calls that the template renders with their arguments."""
        if self._tokenizer.calls_in_metadata:
            return _with_calls_in_metadata
        forms: list[Callable[[Message], Message]] = [dict, _with_json_arguments, _with_python_calls]
        return next((form for form in forms if self._keeps(QUESTION, form(CALLING))), _with_calls_written_out)

    @cached_property
    def _tool_role(self) -> str | None:
        """The template's name for the role of a tool's result. OLMo 3 Think and GLM-4 have their own."""
        calling = self._calls_form(CALLING)
        for role in ("tool", "ipython", "environment", "observation"):
            if self._keeps(QUESTION, calling, RESULT | {"role": role}, text=RESULT["content"]):
                return role
        return None

    @cached_property
    def _needs_call_ids(self) -> bool:
        return self._keeps(QUESTION, CALLING) and self._probe(QUESTION, CALLING | {"tool_calls": [CALL]}) is None

    @cached_property
    def _takes_functions(self) -> bool:
        return self._keeps(SYSTEM | {"content": ".", "functions": PROBE}, QUESTION)

    @cached_property
    def _takes_system(self) -> bool:
        """Some of Mistral's templates refuse a system prompt, and others drop it once the assistant has answered."""
        prompt = self._probe(SYSTEM, QUESTION)
        return prompt is not None and (PROBE not in prompt or self._keeps(SYSTEM, QUESTION, ANSWER))

    @cached_property
    def _takes_later_system(self) -> bool:
        return not self._tokenizer.uses_harmony and self._probe(QUESTION, ANSWER, SYSTEM, QUESTION) is not None

    @cached_property
    def _alternates(self) -> bool:
        return self._probe(QUESTION, QUESTION) is None


def _with_call_ids(messages: Messages) -> Iterator[Message]:
    """Gives each call an id of nine letters and digits, as Mistral demands. A result without one answers in order."""

    def valid(given: object) -> str:
        text = str(given)
        return text if MISTRAL_ID.fullmatch(text) else hashlib.sha256(ascii(text).encode()).hexdigest()[:9]

    unanswered: list[str] = []
    for at, message in enumerate(messages):
        if "tool_calls" in message:
            calls = [each | {"id": valid(each.get("id") or (at, n))} for n, each in enumerate(message["tool_calls"])]
            unanswered = [call["id"] for call in calls]
            yield message | {"tool_calls": calls}
        elif message["role"] in TOOL_ROLES:
            answered = valid(message.get("tool_call_id") or at)
            if answered not in unanswered and unanswered:
                answered = unanswered[0]
            unanswered = [each for each in unanswered if each != answered]
            yield message | {"tool_call_id": answered}
        else:
            yield message


def _for_harmony(message: Message) -> Message:
    """gpt-oss's template calls reasoning `thinking`. Beside a call it takes that or text, and renders both alike."""
    if len(message.get("tool_calls", ())) > 1:
        raise InputError("the model's chat template keeps only one tool call per message. Give each its own message.")
    if not (reasoning := message.get(REASONING)):
        return {name: value for name, value in message.items() if name != "thinking" or value}
    if "tool_calls" in message:
        return message | {"thinking": "\n\n".join(filter(None, [reasoning, message["content"]])), "content": ""}
    return message | {"thinking": reasoning}


def _with_description(tool: dict[str, Any]) -> dict[str, Any]:
    function = tool.get("function", tool)
    return {"type": "function", "function": function | {"description": function.get("description") or ""}}


def _with_json_arguments(message: Message) -> Message:
    def as_text(function: dict[str, Any]) -> dict[str, Any]:
        return function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}

    calls = [call | {"function": as_text(call["function"])} for call in message["tool_calls"]]
    return message | {"content": message["content"] or None, "tool_calls": calls}


def _with_python_calls(message: Message) -> Message:
    def as_text(function: dict[str, Any]) -> str:
        arguments = (f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in function["arguments"].items())
        return f"{function['name']}({', '.join(arguments)})"

    return message | {"function_calls": "\n".join(as_text(call["function"]) for call in message["tool_calls"])}


def _with_calls_in_metadata(message: Message) -> Message:
    functions = (call["function"] for call in message["tool_calls"])
    calls = [f"{each['name']}\n{json.dumps(each['arguments'], ensure_ascii=False)}" for each in functions]
    if message["content"]:
        return message | {"content": "<|assistant|>".join([message["content"], *calls])}
    name, _, content = "<|assistant|>".join(calls).partition("\n")
    return message | {"metadata": name, "content": content}


def _with_calls_written_out(message: Message) -> Message:
    calls = [{key: call["function"][key] for key in ("name", "arguments")} for call in message["tool_calls"]]
    written = [f"<tool_call>{json.dumps(call, ensure_ascii=False)}</tool_call>" for call in calls]
    others = {name: value for name, value in message.items() if name != "tool_calls"}
    return others | {"content": "\n".join(filter(None, [message["content"], *written]))}
