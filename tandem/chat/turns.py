"""Computes the SFT loss mask: which tokens of a conversation the assistant wrote, for any chat template.

A template may render earlier turns differently once later ones follow (Qwen3's drops old reasoning), and may end only
the assistant's messages (DeepSeek's). So each other message gets a mark that shows where it was rendered, and the
assistant's turn is looked for between two marks.
"""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from tandem.chat import harmony
from tandem.chat.messages import REASONING, is_trained
from tandem.chat.template import ChatTemplate, Tools, with_reasoning_in_text
from tandem.chat.tool_calls import split_reasoning
from tandem.sample import Message, Messages, Tokens
from tandem.system.errors import InputError

MARK = re.compile("\ufdd1([0-9]+)\ufdd1")


@dataclass
class Conversation:
    text: str
    tokens: Tokens
    mask: NDArray[np.bool_]
    """True for what the assistant wrote, and for the token that ends each of its turns."""
    notes: list[str] = field(default_factory=list)
    """Warnings about what the template did to the conversation, each as the end of a sentence."""


def render_conversation(template: ChatTemplate, messages: Messages, tools: Tools) -> Conversation:
    """Tokenizes and masks. A turn whose reasoning the template drops is masked, or the model would learn to skip it."""
    if template.tokenizer.uses_harmony:
        messages = list(map(_with_reasoning_apart, messages))
    elif not template.tokenizer.template_uses(REASONING):
        messages = list(map(with_reasoning_in_text, messages))
    turns = _Turns(template, messages, tools)
    tokens = np.array(template.encode(turns.text), np.int32)
    found = Conversation(template.readable(turns.text), tokens, np.zeros(len(tokens), bool))
    cut, num_before, stop = 0, 0, None  # At `cut` a turn has ended, so what follows is encoded by itself.
    for at in (at for at, message in enumerate(messages) if at and message["role"] == "assistant"):
        base, opening = turns.opening(at, stop)
        stop, has_end = turns.end(at, base)
        encode = template.encode_after_end if cut else template.encode
        encoded = encode(turns.text[cut:stop])
        start = len(os.path.commonprefix([encode(turns.text[cut:base] + opening), encoded]))  # noqa: RUF071 (no paths)
        if is_trained(messages[at]):
            trained, note = _review(messages[at], at, turns.text[base:stop], has_end)
            found.mask[num_before + start : num_before + len(encoded)] = trained
            in_a_row = "two messages of the assistant's in a row are two turns" * turns.follows(at)
            found.notes += filter(None, [note, in_a_row])
        if has_end:
            cut, num_before = stop, num_before + len(encoded)
    if not found.mask.any():
        raise InputError("the model's chat template keeps none of the assistant's messages whole.")
    return found


class _Turns:
    """Finds where each of the assistant's turns begins and ends in the rendered text."""

    def __init__(self, template: ChatTemplate, messages: Messages, tools: Tools) -> None:
        self._template, self._tools, self._harmony = template, tools, template.tokenizer.uses_harmony
        ends = template.ends | template.template_ends
        self._ends = re.compile("|".join(map(re.escape, ends.values())) or "(?!)")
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
        """Whether this message directly follows another of the assistant's."""
        return at - 1 not in self._marks

    def opening(self, at: int, last_stop: int | None) -> tuple[int, str]:
        """Returns an offset before the turn, and the text from there that the model would be prompted with."""
        given = self._template.render(self._messages[:at], self._tools, add_generation_prompt=True)
        if not self.follows(at):
            mark = [*MARK.finditer(given)][-1]  # Not the last message's, if the template moves that to the top.
            base, opening = self._marks[int(mark[1])], given[mark.end() :]
            # GLM-4.7 shows a turn without reasoning as if thinking were off, and then `</think>` is in the prompt.
            closed = opening.removesuffix("<think>") + "</think>"
            is_off = self._template.next_role_ends_turn and self.text.startswith(closed, base)
            return base, closed if is_off else opening
        if last_stop is None:
            raise InputError(f"message {at + 1} can't be found in what the model's chat template makes of it.")
        return last_stop, self._ends.split(given)[-1]

    def end(self, at: int, base: int) -> tuple[int, bool]:
        """Returns the offset at which the turn stops, and whether a stop token ends it there."""
        limit = min((place for number, place in self._marks.items() if number > at and place >= base), default=None)
        message, given = self._messages[at], self._template.render(self._messages[:at], self._tools)
        before = "" if self.follows(at) else MARK.split(given)[-1]
        # The previous message may have a stop token of its own, and this one's text may contain some.
        before = os.path.commonprefix([before, self.text[base:]])  # noqa: RUF071
        skipped = len(self._ends.findall(before + message["content"] + message.get(REASONING, "")))
        ends = [*self._ends.finditer(self.text, base, limit or len(self.text))]
        ends = [end for end in ends if not (self._harmony and harmony.is_in_analysis(self.text, end.start()))]
        if len(ends) > len(self._ends.findall(before)):
            return ends[min(skipped, len(ends) - 1)].end(), True
        if at == len(self._messages) - 1:
            return len(self.text), False
        alone = MARK.split(self._template.render(self._messages[: at + 1], self._tools))[-1]
        return base + len(os.path.commonprefix([alone, self.text[base:]])), False  # noqa: RUF071

    def _with_whole_last_turn(self, text: str, last: Message) -> str:
        tail, end = MARK.split(text)[-1], self._template.ends.get(self._template.end_of_turn, "")
        if "tool_calls" in last:
            if not _contains(tail, _reasoning(last)):
                raise InputError("the model's chat template drops the thoughts of the last message.")
            return text + self._template.ends[self._template.end_of_call] * self._template.next_role_ends_turn
        # Once there is an answer, gpt-oss's template drops the reasoning of the calls before it. The model saw that.
        if self._harmony or not _contains(tail, last["content"]) or not _contains(tail, _reasoning(last)):
            return self._template.escaped_prompt(self._messages, self._tools) + end
        return text if self._ends.search(tail) else text + end


def _with_reasoning_apart(message: Message) -> Message:
    """Moves reasoning out of the text, where data for other models has it, so that it lands on its own channel."""
    if message["role"] != "assistant" or message.get(REASONING):
        return message
    split = split_reasoning(message["content"])
    return message | {REASONING: split.reasoning, "content": split.content}


def _marked(message: Message, at: int, place: Callable[[str], int]) -> Message:
    if message["role"] == "assistant":
        return message
    text = message["content"]
    return message | {"content": f"{text[: place(text)]}\ufdd1{at}\ufdd1{text[place(text) :]}"}


def _review(message: Message, at: int, written: str, has_end: bool) -> tuple[bool, str]:
    """Decides whether to train on a turn as the template rendered it, and gives a warning if there is one."""
    if not all(str(call["function"]["name"]) in written for call in message.get("tool_calls", ())):
        raise InputError(f"the model's chat template drops the tool calls of message {at + 1}, which has text too.")
    if not _contains(written, _reasoning(message)):
        return False, "the chat template drops the thoughts of an earlier turn, so that turn is not trained"
    if not _contains(written, message["content"]):
        if "tool_calls" in message:
            return True, "the chat template drops the text beside a tool call"
        return False, "the chat template drops some of an earlier turn, so that turn is not trained"
    return True, "" if has_end else "the chat template ends a turn with none of the model's stop tokens"


def _reasoning(message: Message) -> str:
    return message.get(REASONING) or message["content"].rpartition("</think>")[0].rpartition("<think>")[2]


def _contains(text: str, part: str) -> bool:
    """Whether `text` contains `part`, ignoring white space, which templates tidy."""
    return "".join(part.split()) in "".join(text.split())
