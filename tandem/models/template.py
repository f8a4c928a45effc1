"""Where the turns of a conversation lie among its tokens, for any chat template.

A template may write earlier turns differently once later ones follow, as Qwen3's drops old thoughts. So turns are found
by counting the tokens that end them, and never by comparing whole renderings.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import takewhile
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tandem.data.conversation import is_taught
from tandem.errors import InputError
from tandem.models.tokenizer import Tokenizer
from tandem.sample import Message, Messages, Tokens

Tools = Sequence[dict[str, Any]]

HOW_TO_CALL = 'To call a tool, write <tool_call>{"name": ..., "arguments": {...}}</tool_call>. The tools are:'


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, options: Mapping[str, Any]) -> None:
        self.tokenizer, self._options = tokenizer, options
        if unknown := [name for name in options if not tokenizer.template_uses(name)]:
            raise InputError(f"data.template_options: the chat template of {tokenizer.folder} has no {unknown[0]!r}.")

    def prompt(self, messages: Messages, tools: Tools) -> str:
        """The text up to where the model goes on. A last message of the assistant's is a prefilled reply."""
        if messages[-1]["role"] != "assistant":
            return self._render(messages, tools, add_generation_prompt=True)
        # Not the template's own rendering of the reply, to which it may add empty thoughts.
        opening, reply = self._render(messages[:-1], tools, add_generation_prompt=True), messages[-1]["content"]
        return opening + (re.sub(r"^\s*<think>\n?", "", reply) if opening.rstrip().endswith("<think>") else reply)

    def conversation(self, messages: Messages, tools: Tools) -> tuple[str, Tokens, NDArray[np.bool_]]:
        """Its text and tokens, and which of those the assistant wrote, the one that ends each turn included.

        An earlier turn whose thoughts the template drops is only context, or the model would learn not to think.
        """
        text, last_message = self._render(messages, tools), messages[-1]
        if last_message["role"] == "assistant" and not _holds(text, last_message["content"]):
            if "tool_calls" in last_message:
                raise InputError("the model's chat template drops some of the last message.")
            text = self.prompt(messages, tools) + self.ends[self.end_of_turn]
        tokens, pieces = np.array(self.tokenizer.encode(text, rendered=True), np.int32), self._split(text)
        ends, mask = np.flatnonzero(np.isin(tokens, list(self.ends))), np.zeros(len(tokens), bool)
        for at in (at for at, message in enumerate(messages) if at and is_taught(message)):
            *earlier, opening = self._split(self._render(messages[:at], tools, add_generation_prompt=True))
            first, written = len(earlier), self._split(messages[at]["content"])
            last = first + len(written) - 1
            said = self._split(self._render(messages[:at], tools))[first]
            if last >= len(ends) or not pieces[first].startswith(said):
                raise InputError(f"message {at + 1} can't be found in what the model's chat template makes of it.")
            start = ends[first - 1] + 1 if first else 0
            given = self._after_an_end(opening) if first else self.tokenizer.encode(opening, rendered=True)
            start += len(list(takewhile(lambda pair: pair[0] == pair[1], zip(given, tokens[start:], strict=False))))
            mask[start : ends[last] + 1] = _holds(pieces[first], written[0])
        if not mask.any():
            raise InputError("the model's chat template keeps none of the assistant's messages whole.")
        return text, tokens, mask

    def between_turns(self, messages: Messages, new: Messages, tools: Tools) -> list[int]:
        """What follows the token that ended the assistant's turn, which is last in `messages`, until its next."""
        # What the model wrote makes no difference here, and may be anything.
        messages = [each | {"content": "."} if each["role"] == "assistant" else each for each in messages]
        num_ends = len(self._split(self._render(messages[:-1], tools, add_generation_prompt=True)))
        pieces = self._split(self._render([*messages, *new], tools, add_generation_prompt=True), most=num_ends)
        if len(pieces) <= num_ends:
            raise InputError("the model's chat template ends the assistant's turn with no token of its own.")
        return self._after_an_end(pieces[-1])

    @cached_property
    def end_of_turn(self) -> int:
        """A base model's own end token is often another."""
        text = self._render([{"role": "user", "content": "."}, {"role": "assistant", "content": "\1"}], ())
        special = (
            n for n in self.tokenizer.encode(text.rpartition("\1")[2], rendered=True) if not self.tokenizer.decode([n])
        )
        found = next(special, None)
        return self.tokenizer.end_token if found is None else found

    @cached_property
    def ends(self) -> dict[int, str]:
        tokens = {self.end_of_turn, *self.tokenizer.stop_tokens}
        return {token: word for token in tokens if (word := self.tokenizer.word_of(token))}

    @cached_property
    def _calls_form(self) -> Callable[[Message], Message]:
        """The first in which the template shows a call and its arguments."""
        call = {"type": "function", "function": {"name": "a_tool", "arguments": {"a_key": 1}}}
        question, reply = {"role": "user", "content": "."}, {"role": "assistant", "content": "", "tool_calls": [call]}
        for form in (dict, _with_calls_as_openai_has_them):
            with suppress(Exception):
                if "a_key" in self.tokenizer.render([question, form(reply)], **self._options):
                    return form
        return _with_calls_written_out

    def _split(self, text: str, most: int = 0) -> list[str]:
        return re.split("|".join(map(re.escape, self.ends.values())), text, maxsplit=most)

    def _after_an_end(self, text: str) -> list[int]:
        """Some tokenizers begin a text otherwise than they go on with one."""
        return self.tokenizer.encode(self.ends[self.end_of_turn] + text, rendered=True)[1:]

    def _render(self, messages: Messages, tools: Tools, **how: bool) -> str:
        messages = [self._calls_form(each) if "tool_calls" in each else each for each in messages]
        if tools and not self.tokenizer.template_uses("tools"):
            messages, tools = _with_tools_written_out(messages, tools), ()
        try:
            return self.tokenizer.render(messages, tools=list(tools) or None, **how, **self._options)
        except InputError:
            raise
        except Exception as error:  # A template is the model's own code, and may raise anything.
            raise InputError(f"the model's chat template refuses this conversation: {error}") from None


def _with_tools_written_out(messages: Messages, tools: Tools) -> Messages:
    """For a template that would drop them in silence."""
    listing = "\n".join([HOW_TO_CALL, *(json.dumps(tool.get("function", tool), ensure_ascii=False) for tool in tools)])
    if messages[0]["role"] == "system":
        return [messages[0] | {"content": f"{messages[0]['content']}\n\n{listing}"}, *messages[1:]]
    return [{"role": "system", "content": listing}, *messages]


def _holds(text: str, part: str) -> bool:
    """But for white space, which templates tidy."""
    return "".join(part.split()) in "".join(text.split())


def _with_calls_as_openai_has_them(message: Message) -> Message:
    def as_text(function: dict[str, Any]) -> dict[str, Any]:
        return function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}

    calls = [call | {"function": as_text(call["function"])} for call in message["tool_calls"]]
    return message | {"content": message["content"] or None, "tool_calls": calls}


def _with_calls_written_out(message: Message) -> Message:
    calls = [{key: call["function"][key] for key in ("name", "arguments")} for call in message["tool_calls"]]
    written = [f"<tool_call>{json.dumps(call, ensure_ascii=False)}</tool_call>" for call in calls]
    return {"role": message["role"], "content": "\n".join(filter(None, [message["content"], *written]))}
