"""An episode's turns, as a tree of tokens. Agents deal in messages, and this finds the tokens that each one continues.

A history that begins with earlier turns continues their exact tokens. Any other starts a new branch, and each path
from a root to a leaf is one sequence to train on.
"""

import hashlib
from collections.abc import Awaitable, Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import orjson

from tandem.chat import harmony
from tandem.chat.template import ChatTemplate, Tools
from tandem.chat.tool_calls import with_parsed_content
from tandem.data.prompts import Prompt
from tandem.models.architecture import Architecture
from tandem.sample import Limit, Message, Messages, Reply, Sample, Tokens

CHARACTERS_PER_TOKEN = 32
"""Text with more characters than this for each token that is left is refused without being tokenized."""

Generate = Callable[[Tokens, int, tuple[str, ...], int], Awaitable[Reply]]
"""It samples a reply, given all tokens so far, the most new tokens allowed, further stop strings, and how many of the
tokens were fed in earlier turns."""


class OutOfTokens(BaseException):
    """Ends an agent at a limit on tokens or sequences, even one that catches every Exception. It is still scored."""


@dataclass(frozen=True)
class ChatModel:
    """What it takes to turn messages into a model's tokens, and its replies into text."""

    template: ChatTemplate
    text_of: Callable[[Sequence[int]], str]
    architecture: Architecture


@dataclass(frozen=True)
class EpisodeLimits:
    max_tokens: int
    """The most tokens in a sequence after its prompt."""
    max_length: int
    """The most tokens in a sequence with its prompt."""
    max_sequences: int


@dataclass(eq=False)
class SampledTurn:
    parent: "SampledTurn | None"
    given: Tokens
    """The tokens between the parent's reply and this one. For a root, they are the sequence's prompt."""
    reply: Reply
    history: Messages
    """The messages before this turn."""
    tools_key: bytes
    prompt: str
    """The text of the sequence's prompt."""
    begun: str
    """The beginning of the assistant's message, if it was prefilled or cut off before."""
    new_text: str
    length: int
    """The number of tokens in the sequence, up to the end of this turn."""
    used: int
    """The same without the prompt."""
    at_limit: bool
    has_ended: bool
    """Whether the model ended the message. It has not if it was cut off, or wrote a stop string."""
    key: bytes
    """A digest of all that led to this turn. Unlike the order of turns, it doesn't depend on timing."""
    messages: Messages = field(default_factory=list)
    """The history and this turn's message, as the agent was given it."""
    is_continued: bool = False

    @property
    def text(self) -> str:
        return self.begun + self.new_text

    def path(self) -> list["SampledTurn"]:
        turns = [self]
        while turns[-1].parent:
            turns.append(turns[-1].parent)
        return turns[::-1]


@dataclass
class _History:
    """A node in the trie of message histories. It has a turn if its last message is one that the model wrote."""

    children: dict[Hashable, "_History"] = field(default_factory=dict)
    turn: SampledTurn | None = None

    def child(self, key: Hashable) -> "_History":
        return self.children.setdefault(key, _History())


class Episode:
    def __init__(
        self, prompt: Prompt, model: ChatModel, limits: EpisodeLimits, ask: Generate, place: tuple[int, int] = (0, 0)
    ) -> None:
        self.prompt, self.model, self.limits, self.ask = prompt, model, limits, ask
        self.place = place
        """The number of the episode's group, and its index in the group."""
        self.template = model.template.with_options(prompt.row.options)
        self.turns: list[SampledTurn] = []
        """The turns that the agent has been given."""
        self.at_limit = False
        """Whether the last request was refused or cut off for one of the episode's limits."""
        self._histories, self._num_sequences = _History(), 0
        self._refused_by: Limit = "max_tokens"

    async def sample(
        self, messages: Messages, tools: Tools, max_tokens: int | None = None, stop: tuple[str, ...] = ()
    ) -> SampledTurn:
        """Samples the next turn, or the rest of a last message that is the assistant's. `keep` makes it count."""
        tools_key = orjson.dumps(list(tools), option=orjson.OPT_SORT_KEYS)
        parent, num_known = self._find_parent(messages, tools_key)
        begun = messages[-1]["content"] if messages and messages[-1]["role"] == "assistant" else None
        history = [*(parent.messages if parent else [])[:num_known], *messages[num_known:]]
        history = history if begun is None else history[:-1]
        if parent:
            room = min(self.limits.max_tokens - parent.used, self.limits.max_length - parent.length)
            prompt, given = parent.prompt, self._continuation(parent, messages, num_known, tools, room)
            used, length, left = parent.used + len(given), parent.length + len(given), room - len(given)
        else:
            prompt, given = self._new_prompt(messages, tools, tools_key)
            used, length, left = 0, len(given), min(self.limits.max_tokens, self.limits.max_length - len(given))
        if left < 1:
            raise self._too_long(parent)
        self._count_sequence(parent)

        earlier = [part for turn in (parent.path() if parent else ()) for part in (turn.given, turn.reply.tokens)]
        num_fed = parent.length - 1 if parent else 0
        reply = await self.ask(np.concatenate([*earlier, given]), min(left, max_tokens or left), stop, num_fed)
        size, key = (
            len(reply.tokens),
            hashlib.sha256((parent.key if parent else b"") + bytes(given) + bytes(reply.tokens)),
        )
        text = self.model.text_of(reply.tokens.tolist())
        return SampledTurn(
            *(parent, given, reply, history, tools_key, prompt, begun or "", text, length + size, used + size),
            at_limit=reply.finish_reason == "length" and size >= left,
            has_ended=reply.finish_reason == "stop" and int(reply.tokens[-1]) in self.template.ends,
            key=key.digest(),
        )

    def keep(self, turn: SampledTurn, message: Message) -> None:
        """Records that the agent got this turn as `message`. A history with that message then continues its tokens."""
        turn.messages, node = [*turn.history, message], self._histories.child(turn.tools_key)
        for each in turn.messages:
            node = node.child(_message_key(each))
        node.turn, self.at_limit = turn, turn.at_limit
        self._refused_by = self._limit_of(turn) if turn.at_limit else self._refused_by
        self.turns.append(turn)

    def as_sample(self) -> Sample:
        """Returns the sequence that has the last turn, with the others in it. A turn is trained in only one of them."""
        if not self.turns:
            return replace(self.prompt.as_sample(self.place[0], Reply.empty("error"), ""), mask=np.zeros(0, bool))
        parents, trained = {turn.parent for turn in self.turns}, set[SampledTurn]()
        leaves = [turn for turn in self.turns if turn not in parents]
        sequences = {leaf: self._sequence(leaf, trained) for leaf in sorted(leaves, key=lambda turn: turn.key)}
        *others, last = map(sequences.__getitem__, leaves)
        finish_reason = "length" if self.at_limit else last.finish_reason
        others = [replace(each, label=None, metadata={}) for each in others]
        cut_by = self._refused_by if self.at_limit else "turn" if finish_reason == "length" else None
        return replace(last, finish_reason=finish_reason, other_sequences=others, cut_by=cut_by)

    def _sequence(self, leaf: SampledTurn, trained: set[SampledTurn]) -> Sample:
        path, whole, masks, text = leaf.path(), Reply.empty("error"), [], ""
        for turn in path:
            between = turn.given if turn.parent else turn.given[:0]
            whole, text = whole.continued(turn.reply, between), ("" if len(between) else text) + turn.new_text
            masks += [np.zeros(len(between), bool), np.full(len(turn.reply.tokens), turn not in trained)]
        trained.update(path)
        sample, mask = self.prompt.as_sample(self.place[0], whole, text), np.concatenate(masks)
        return replace(sample, prompt=leaf.prompt, prompt_tokens=path[0].given, mask=mask, messages=leaf.messages)

    def _find_parent(self, messages: Messages, tools_key: bytes) -> tuple[SampledTurn | None, int]:
        """Returns the latest turn that the messages continue, and how many of them it accounts for."""
        node = self._histories.children.get(tools_key)
        best: tuple[SampledTurn | None, int] = None, 0
        for number, message in enumerate(messages, start=1):
            if node is None:
                break
            before, node = node, node.children.get(_message_key(message))
            if number < len(messages):
                best = (node.turn, number) if node and node.turn else best
            elif node and node.turn and not node.turn.has_ended:
                return node.turn, number
            elif message["role"] == "assistant" and not message.get("tool_calls"):  # The agent may have added to it.
                turns = [each.turn for each in before.children.values() if each.turn and not each.turn.has_ended]
                if begun := [turn for turn in turns if message["content"].startswith(turn.text)]:
                    return max(begun, key=lambda turn: len(turn.text)), number
        return best

    def _continuation(self, parent: SampledTurn, messages: Messages, num_known: int, tools: Tools, room: int) -> Tokens:
        """Returns the tokens from the end of the parent's reply to where the model goes on."""
        new, tokens = messages[num_known:], list[int]()
        if new:
            prefill = new.pop()["content"] if new[-1]["role"] == "assistant" else ""
        else:
            is_same = _message_key(messages[-1]) == _message_key(parent.messages[-1])
            prefill = "" if is_same else messages[-1]["content"].removeprefix(parent.text)
        self._check_size([*new, prefill], room, parent)
        if num_known < len(messages):
            *earlier, reply = parent.messages
            reply = with_parsed_content(reply, self.template.tokenizer, tools)
            end = int(parent.reply.tokens[-1]) if parent.has_ended else None
            tokens += self.template.between_turns([*earlier, reply], self._parsed(new, tools), tools, end)
            if prefill and self.template.tokenizer.uses_harmony:
                tokens += self.template.encode_after_end(harmony.FINAL)
        if prefill:
            tokens += self.template.encode_after_end(self.template.tokenizer.control.escape(prefill, keep_tags=True))
        return np.array(tokens, np.int32)

    def _new_prompt(self, messages: Messages, tools: Tools, tools_key: bytes) -> tuple[str, Tokens]:
        row = self.prompt
        if messages == row.messages and tools_key == orjson.dumps(row.row.tools, option=orjson.OPT_SORT_KEYS):
            return row.text, row.tokens
        if not messages:
            raise ValueError("There are no messages to answer.")
        self._check_size([*messages, *tools], self.limits.max_length, None)
        text, tokens = self.template.prompt(*self.template.escaped([self._parsed(messages, tools), list(tools)]))
        return text, np.array(tokens, np.int32)

    def _parsed(self, messages: Messages, tools: Tools) -> Messages:
        return [with_parsed_content(each, self.template.tokenizer, tools) for each in messages]

    def _check_size(self, parts: list[Any], room: int, parent: SampledTurn | None) -> None:
        if _num_characters(parts) > CHARACTERS_PER_TOKEN * room:
            raise self._too_long(parent)

    def _limit_of(self, turn: SampledTurn) -> Limit:
        """Returns the limit that a sequence meets first after this turn."""
        if self.limits.max_length - turn.length < self.limits.max_tokens - turn.used:
            return "context"
        generated = sum(len(each.reply.tokens) for each in turn.path())
        return "max_tokens" if 2 * generated >= self.limits.max_tokens else "tool_results"

    def _too_long(self, parent: SampledTurn | None) -> OutOfTokens:
        self.at_limit, self._refused_by = True, self._limit_of(parent) if parent else "context"
        return OutOfTokens(
            f"The prompt is too long: a sequence's maximum context length is {self.limits.max_length} tokens, of which "
            f"{self.limits.max_tokens} may follow its first prompt (rollout.max_tokens)."
        )

    def _count_sequence(self, parent: SampledTurn | None) -> None:
        if parent and not parent.is_continued:
            parent.is_continued = True
        elif self._num_sequences < self.limits.max_sequences:
            self._num_sequences += 1
        else:
            self.at_limit, self._refused_by = True, "max_sequences"
            raise OutOfTokens(f"The episode has {self._num_sequences} sequences, which is rollout.max_sequences.")


def _message_key(message: Message) -> Hashable:
    """Leaves out what clients change as they store a reply: ids, reasoning, outer white space and the order of keys."""
    if message["role"] != "assistant":
        return message["role"], message["content"]
    calls = (call["function"] for call in message.get("tool_calls", ()))
    return "assistant", message["content"].strip(), *((call["name"], _frozen(call["arguments"])) for call in calls)


def _frozen(value: Any) -> Hashable:
    if isinstance(value, dict):
        return frozenset((key, _frozen(each)) for key, each in value.items())
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


def _num_characters(value: Any) -> int:
    if isinstance(value, dict | list):
        return sum(map(_num_characters, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str) else 1
