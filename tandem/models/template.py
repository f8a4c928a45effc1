"""Where the turns of a conversation lie among its tokens, for any chat template.

A template may write earlier turns differently once later ones follow, as Qwen3's drops old thoughts. So turns are found
by counting the tokens that end them, and never by comparing whole renderings.
"""

import json
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import takewhile
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tandem.errors import InputError
from tandem.models.tokenizer import Tokenizer
from tandem.sample import Messages, Tokens

Tools = Sequence[dict[str, Any]]

HOW_TO_CALL = 'To call a tool, write <tool_call>{"name": ..., "arguments": {...}}</tool_call>. The tools are:'


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, options: Mapping[str, Any]) -> None:
        self.tokenizer, self._options = tokenizer, options
        if unknown := [name for name in options if not tokenizer.template_uses(name)]:
            raise InputError(f"data.template_options: the chat template of {tokenizer.folder} has no {unknown[0]!r}.")

    def prompt(self, messages: Messages, tools: Tools) -> str:
        """The text up to where the model goes on. A last message of the assistant's is a prefilled reply."""
        prefilled = messages[-1]["role"] == "assistant"
        return self._render(messages, tools, add_generation_prompt=not prefilled, continue_final_message=prefilled)

    def conversation(self, messages: Messages, tools: Tools) -> tuple[str, Tokens, NDArray[np.bool_]]:
        """Its text and tokens, and which of those the assistant wrote, the one that ends each turn included."""
        text = self._render(messages, tools)
        tokens, pieces = np.array(self.tokenizer.encode(text, rendered=True), np.int32), self._split(text)
        ends, mask = np.flatnonzero(np.isin(tokens, list(self.ends))), np.zeros(len(tokens), bool)
        for at in (at for at, message in enumerate(messages) if at and message["role"] == "assistant"):
            *earlier, opening = self._split(self._render(messages[:at], tools, add_generation_prompt=True))
            first = len(earlier)
            last = first + len(self._split(messages[at]["content"])) - 1
            said = self._split(self._render(messages[:at], tools))[first]
            if last >= len(ends) or not pieces[first].startswith(said):
                raise InputError(f"message {at + 1} can't be found in what the model's chat template makes of it.")
            start = ends[first - 1] + 1 if first else 0
            given = self._after_an_end(opening) if first else self.tokenizer.encode(opening, rendered=True)
            start += len(list(takewhile(lambda pair: pair[0] == pair[1], zip(given, tokens[start:], strict=False))))
            mask[start : ends[last] + 1] = True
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

    def _split(self, text: str, most: int = 0) -> list[str]:
        return re.split("|".join(map(re.escape, self.ends.values())), text, maxsplit=most)

    def _after_an_end(self, text: str) -> list[int]:
        """Some tokenizers begin a text otherwise than they go on with one."""
        return self.tokenizer.encode(self.ends[self.end_of_turn] + text, rendered=True)[1:]

    def _render(self, messages: Messages, tools: Tools, **how: bool) -> str:
        if not self.tokenizer.template_uses("tool_calls"):
            messages = list(map(_with_calls_written_out, messages))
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


def _with_calls_written_out(message: dict[str, Any]) -> dict[str, Any]:
    calls = [{key: call["function"][key] for key in ("name", "arguments")} for call in message.get("tool_calls", ())]
    written = [f"<tool_call>{json.dumps(call, ensure_ascii=False)}</tool_call>" for call in calls]
    return message | {"content": "\n".join(filter(None, [message["content"], *written]))} if calls else message
