"""Which tokens of a conversation the assistant wrote, for any chat template.

A template may write earlier turns differently once later ones follow, as Qwen3's drops old thoughts, and may end no
message but the assistant's, as DeepSeek's. So each of the other messages gets a mark, which shows where it went, and a
turn is looked for between two marks.
"""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from tandem.chat.messages import REASONING, is_trained
from tandem.chat.template import ChatTemplate, Tools, with_thoughts_in_text
from tandem.sample import Message, Messages, Tokens
from tandem.system.errors import InputError

MARK = re.compile("\ufdd1([0-9]+)\ufdd1")


@dataclass
class Conversation:
    text: str
    tokens: Tokens
    mask: NDArray[np.bool_]
    """What the assistant wrote, with the token that ends each turn."""
    notes: list[str] = field(default_factory=list)
    """What the template makes of it that its author may not expect, each as the end of a sentence."""


def render_conversation(template: ChatTemplate, messages: Messages, tools: Tools) -> Conversation:
    """An earlier turn whose thoughts the template drops is only context, or the model would learn not to think."""
    if not template.tokenizer.template_uses(REASONING):
        messages = list(map(with_thoughts_in_text, messages))
    turns = _Turns(template, messages, tools)
    tokens = np.array(template.encode(turns.text), np.int32)
    found = Conversation(template.tokenizer.control.unescape(turns.text), tokens, np.zeros(len(tokens), bool))
    cut, num_before, stop = 0, 0, None  # At `cut` a turn has ended, so what follows is encoded by itself.
    for at in (at for at, message in enumerate(messages) if at and message["role"] == "assistant"):
        base, opening = turns.opening(at, stop)
        stop, has_end = turns.end(at, base)
        encode = template.encode_after_end if cut else template.encode
        own = encode(turns.text[cut:stop])
        start = len(os.path.commonprefix([encode(turns.text[cut:base] + opening), own]))  # noqa: RUF071 (no paths)
        if is_trained(messages[at]):
            trained, note = _review(messages[at], at, turns.text[base:stop], has_end)
            found.mask[num_before + start : num_before + len(own)] = trained
            found.notes += filter(
                None, [note, "two messages of the assistant's in a row are two turns" * turns.follows(at)]
            )
        if has_end:
            cut, num_before = stop, num_before + len(own)
    if not found.mask.any():
        raise InputError("the model's chat template keeps none of the assistant's messages whole.")
    return found


class _Turns:
    """Places in the rendered text."""

    def __init__(self, template: ChatTemplate, messages: Messages, tools: Tools) -> None:
        self._template, self._tools = template, tools
        self._ends = re.compile("|".join(map(re.escape, template.ends.values())) or "(?!)")
        plain = template.render(messages, tools)
        for place in (lambda text: len(text.rstrip()), lambda text: len(text) // 2):  # A template may look at its end.
            self._messages = [_marked(message, at, place) for at, message in enumerate(messages)]
            if MARK.sub("", text := template.render(self._messages, tools)) == plain:
                break
        else:
            raise InputError("the turns can't be found in what the model's chat template makes of them.")
        if (last := messages[-1])["role"] == "assistant":
            text = self._with_whole_last_turn(text, last)
        self.text, self._marks, removed = MARK.sub("", text), dict[int, int](), 0
        for mark in MARK.finditer(text):
            self._marks[int(mark[1])] = mark.start() - removed
            removed += len(mark[0])
        for at, message in enumerate(messages):
            if message["role"] != "assistant" and at not in self._marks:
                raise InputError(f"the model's chat template drops message {at + 1}, of the role {message['role']}.")

    def follows(self, at: int) -> bool:
        """Another message of the assistant's."""
        return at - 1 not in self._marks

    def opening(self, at: int, last_stop: int | None) -> tuple[int, str]:
        """A place before the turn, and what the model would be given from there on."""
        given = self._template.render(self._messages[:at], self._tools, add_generation_prompt=True)
        if not self.follows(at):
            mark = [*MARK.finditer(given)][-1]  # Not the last message's, if the template moves that to the top.
            return self._marks[int(mark[1])], given[mark.end() :]
        if last_stop is None:
            raise InputError(f"message {at + 1} can't be found in what the model's chat template makes of it.")
        return last_stop, self._ends.split(given)[-1]

    def end(self, at: int, base: int) -> tuple[int, bool]:
        """Where the turn stops, and whether a token ends it there."""
        limit = min((place for number, place in self._marks.items() if number > at and place >= base), default=None)
        message, given = self._messages[at], self._template.render(self._messages[:at], self._tools)
        said = "" if self.follows(at) else MARK.split(given)[-1]
        # The message before may have its own end, and this one's text may spell some.
        said = os.path.commonprefix([said, self.text[base:]])  # noqa: RUF071
        skipped = len(self._ends.findall(said + message["content"] + message.get(REASONING, "")))
        ends = [*self._ends.finditer(self.text, base, limit or len(self.text))]
        if len(ends) > len(self._ends.findall(said)):
            return ends[min(skipped, len(ends) - 1)].end(), True
        if at == len(self._messages) - 1:
            return len(self.text), False
        alone = MARK.split(self._template.render(self._messages[: at + 1], self._tools))[-1]
        return base + len(os.path.commonprefix([alone, self.text[base:]])), False  # noqa: RUF071

    def _with_whole_last_turn(self, text: str, last: Message) -> str:
        tail, end = MARK.split(text)[-1], self._template.ends.get(self._template.end_of_turn, "")
        if "tool_calls" in last:
            if not _holds(tail, _thoughts(last)):
                raise InputError("the model's chat template drops the thoughts of the last message.")
            return text
        if not _holds(tail, last["content"]) or not _holds(tail, _thoughts(last)):
            return self._template.escaped_prompt(self._messages, self._tools) + end
        return text if self._ends.search(tail) else text + end


def _marked(message: Message, at: int, place: Callable[[str], int]) -> Message:
    if message["role"] == "assistant":
        return message
    text = message["content"]
    return message | {"content": f"{text[: place(text)]}\ufdd1{at}\ufdd1{text[place(text) :]}"}


def _review(message: Message, at: int, written: str, has_end: bool) -> tuple[bool, str]:
    """Whether to train on a turn as the template has written it, and what to say of that."""
    if not all(str(call["function"]["name"]) in written for call in message.get("tool_calls", ())):
        raise InputError(f"the model's chat template drops the tool calls of message {at + 1}, which has text too.")
    if not _holds(written, _thoughts(message)):
        return False, "the chat template drops the thoughts of an earlier turn, so that turn is not trained"
    if not _holds(written, message["content"]):
        if "tool_calls" in message:
            return True, "the chat template drops the text beside a tool call"
        return False, "the chat template drops some of an earlier turn, so that turn is not trained"
    return True, "" if has_end else "the chat template ends a turn with none of the model's stop tokens"


def _thoughts(message: Message) -> str:
    return message.get(REASONING) or message["content"].rpartition("</think>")[0].rpartition("<think>")[2]


def _holds(text: str, part: str) -> bool:
    """But for white space, which templates tidy."""
    return "".join(part.split()) in "".join(text.split())
