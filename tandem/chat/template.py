"""Renders messages with a model's chat template, and works around what the template would drop or misread."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from tandem.chat.messages import REASONING
from tandem.chat.tokenizer import Tokenizer
from tandem.sample import Message, Messages
from tandem.system.errors import InputError

Tools = Sequence[dict[str, Any]]

TOOL_ROLES = ("tool", "ipython")
REPLY = "\ufdd2"
"""A placeholder for the assistant's reply, to find in the rendered text."""
HOW_TO_CALL = 'To call a tool, write <tool_call>{"name": ..., "arguments": {...}}</tool_call>. The tools are:'


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, options: Mapping[str, Any]) -> None:
        self.tokenizer, self._options = tokenizer, options
        self._variants: dict[str, ChatTemplate] = {}
        if unknown := [name for name in options if not tokenizer.template_uses(name)]:
            raise InputError(f"data.template_options: the chat template of {tokenizer.folder} has no {unknown[0]!r}.")

    def with_options(self, options: Mapping[str, Any]) -> "ChatTemplate":
        """Returns the template with a data row's options. It ignores those that were meant for another template."""
        if not (used := {name: value for name, value in options.items() if self.tokenizer.template_uses(name)}):
            return self
        if (key := json.dumps(used)) not in self._variants:
            if len(self._variants) > 64:
                self._variants.clear()
            self._variants[key] = ChatTemplate(self.tokenizer, {**self._options, **used})
        return self._variants[key]

    def prompt(self, messages: Messages, tools: Tools) -> tuple[str, list[int]]:
        """Renders a prompt to text and tokens. If the last message is the assistant's, the model continues it."""
        text = self.escaped_prompt(messages, tools)
        return self.tokenizer.control.unescape(text), self.encode(text)

    def escaped_prompt(self, messages: Messages, tools: Tools) -> str:
        if messages[-1]["role"] != "assistant":
            return self.render(messages, tools, add_generation_prompt=True)
        # The reply is appended as it is, since the template might add an empty reasoning block to it.
        opening = self.render(messages[:-1], tools, add_generation_prompt=True)
        reply = with_reasoning_in_text(messages[-1])["content"]
        return opening + (re.sub(r"^\s*<think>\n?", "", reply) if opening.rstrip().endswith("<think>") else reply)

    def between_turns(self, messages: Messages, new: Messages, tools: Tools) -> list[int]:
        """The tokens from the end of the assistant's turn, the last of `messages`, through `new` to its next turn."""
        # The earlier messages don't affect the result, and may contain anything, so they are blanked.
        earlier = [each | {"content": "."} for each in messages[:-1]]
        reply = {"role": "assistant", "content": REPLY}
        text = self.render([*earlier, reply, *self.escaped(new)], tools, add_generation_prompt=True)
        _, end, rest = text.partition(REPLY)[2].partition(self.ends[self.end_of_turn])
        if not end:
            raise InputError("the model's chat template ends the assistant's turn with no token of its own.")
        return self.encode_after_end(rest)

    def escaped(self, value: Any) -> Any:
        """Escapes the control tokens in all the strings of an agent's messages or tools. Tags like `<think>` stay."""
        if isinstance(value, dict):
            return {self.escaped(key): self.escaped(each) for key, each in value.items()}
        if isinstance(value, list):
            return list(map(self.escaped, value))
        return self.tokenizer.control.escape(value, keep_tags=True) if isinstance(value, str) else value

    def render(self, messages: Messages, tools: Tools, **how: bool) -> str:
        """Renders messages to text, in which the control tokens in tool results are escaped."""
        messages = list(map(self._adapted, messages))
        if tools and not self.tokenizer.template_uses("tools"):
            messages, tools = _with_tools_written_out(messages, tools), ()
        try:
            return self.tokenizer.render(messages, tools=list(tools) or None, **how, **self._options)
        except InputError:
            raise
        except Exception as error:  # A template is the model's own code, and may raise anything.
            raise InputError(f"the model's chat template refuses this conversation: {error}") from None

    def encode(self, rendered: str) -> list[int]:
        return self.tokenizer.control.encode(rendered)

    def encode_after_end(self, rendered: str) -> list[int]:
        """Encodes text that follows an end of turn. Some tokenizers would treat it differently at a text's start."""
        return self.encode(self.ends[self.end_of_turn] + rendered)[1:]

    @cached_property
    def token_after_reply(self) -> int | None:
        """The special token that the template writes after a reply."""
        text = self.render([{"role": "user", "content": "."}, {"role": "assistant", "content": REPLY}], ())
        return next(filter(self.tokenizer.special.__contains__, self.encode(text.rpartition(REPLY)[2])), None)

    @cached_property
    def end_of_turn(self) -> int:
        """The token that ends the assistant's turn. It is the template's, since a base model's EOS often differs."""
        return self.tokenizer.end_token if self.token_after_reply is None else self.token_after_reply

    @cached_property
    def ends(self) -> dict[int, str]:
        tokens = {self.end_of_turn, *self.tokenizer.stop_tokens}
        return {token: word for token in tokens if (word := self.tokenizer.word_of(token))}

    @cached_property
    def _calls_form(self) -> Callable[[Message], Message]:
        """Finds the form of tool calls that the template renders with their arguments."""
        call = {"type": "function", "function": {"name": "a_tool", "arguments": {"a_key": 1}}}
        question, reply = {"role": "user", "content": "."}, {"role": "assistant", "content": "", "tool_calls": [call]}
        for form in (dict, _with_json_arguments):
            with suppress(Exception):
                if "a_key" in self.tokenizer.render([question, form(reply)], **self._options):
                    return form
        return _with_calls_written_out

    def _adapted(self, message: Message) -> Message:
        if message["role"] in TOOL_ROLES:
            return message | {"content": self.tokenizer.control.escape(message["content"])}
        return self._calls_form(message) if "tool_calls" in message else message


def with_reasoning_in_text(message: Message) -> Message:
    if not message.get(REASONING):
        return message
    text = f"<think>\n{message[REASONING].strip()}\n</think>\n\n{message['content']}"
    if "tool_calls" in message and not message["content"]:  # The template puts a line break before a call.
        text = text.removesuffix("\n")
    return {name: value for name, value in message.items() if name != REASONING} | {"content": text}


def _with_tools_written_out(messages: Messages, tools: Tools) -> Messages:
    """Lists the tools in the system prompt, for a template that would silently drop them."""
    listing = "\n".join([HOW_TO_CALL, *(json.dumps(tool.get("function", tool), ensure_ascii=False) for tool in tools)])
    if messages[0]["role"] == "system":
        return [messages[0] | {"content": f"{messages[0]['content']}\n\n{listing}"}, *messages[1:]]
    return [{"role": "system", "content": listing}, *messages]


def _with_json_arguments(message: Message) -> Message:
    def as_text(function: dict[str, Any]) -> dict[str, Any]:
        return function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}

    calls = [call | {"function": as_text(call["function"])} for call in message["tool_calls"]]
    return message | {"content": message["content"] or None, "tool_calls": calls}


def _with_calls_written_out(message: Message) -> Message:
    calls = [{key: call["function"][key] for key in ("name", "arguments")} for call in message["tool_calls"]]
    written = [f"<tool_call>{json.dumps(call, ensure_ascii=False)}</tool_call>" for call in calls]
    others = {name: value for name, value in message.items() if name != "tool_calls"}
    return others | {"content": "\n".join(filter(None, [message["content"], *written]))}
