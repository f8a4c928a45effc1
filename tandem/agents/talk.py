"""One sample's conversation. An agent drives it in text, and `Talk` tracks the tokens, loss mask and log-probs."""

import json
import re
from collections.abc import Awaitable, Callable
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tandem.data.conversation import as_message
from tandem.data.prompts import Prompt, Prompts
from tandem.sample import Messages, Reply, Sample, Tokens

TOOL_CALL = re.compile(r"<tool_call>((?:(?!<tool_call>).)*?)</tool_call>", re.DOTALL)

Generate = Callable[[Tokens, int], Awaitable[Reply]]
"""It samples a reply, given all tokens so far and the most new tokens allowed."""


class OutOfTokens(BaseException):
    """Ends an agent at `rollout.max_tokens`, even one that catches every Exception. The sample is still scored."""


@dataclass(frozen=True)
class ToolCall:
    name: str = ""
    arguments: dict[str, Any] = field(default_factory=dict)
    error: str | None = None
    """If the call can't be parsed, this is the message to give the model."""


@dataclass(frozen=True)
class Turn:
    text: str
    finish_reason: str
    """It is `stop`, or `length` if the turn's own `max_tokens` cut it off."""

    @property
    def tool_calls(self) -> list[ToolCall]:
        """The calls written as `<tool_call>{"name": ..., "arguments": {...}}</tool_call>`, after any thinking."""
        return list(map(_read_call, TOOL_CALL.findall(self.text.rpartition("</think>")[2])))


class Talk:
    def __init__(
        self, prompt: Prompt, source: Prompts, max_tokens: int, ask: Generate, place: tuple[int, int] = (0, 0)
    ) -> None:
        self.place = place
        """The number of the sample's group, and the sample's index in the group."""
        self.prompt, self.template, self.model = prompt, source.template.with_options(prompt.row.options), source.model
        self._text_of = source.text_of
        self.max_tokens, self.ask = max_tokens, ask
        self.label, self.tools = prompt.row.label, prompt.row.tools
        self.metadata = deepcopy(prompt.row.metadata)
        """Whatever an agent puts here reaches the reward and the journal, so it has to be JSON."""
        self._history, self._new = list(prompt.messages), list[dict[str, Any]]()
        self._so_far, self._mask, self._text, self._busy = Reply.empty("error"), list[bool](), "", False

    @property
    def messages(self) -> Messages:
        """A copy of the conversation so far."""
        return deepcopy([*self._history, *self._new])

    def add(self, role: str, content: str, **more: Any) -> None:
        """Adds a tool's result or a user's message. The model sees it in its next turn, and isn't trained on it."""
        if not self._mask or role == "assistant":
            raise ValueError("Call talk.add() only after talk.generate(), and with a role other than assistant.")
        self._new.append(as_message({"role": role, "content": str(content), **more}))

    async def generate(self, max_tokens: int | None = None) -> Turn:
        """Samples the assistant's next turn. If the last was cut off and nothing was added, it continues that."""
        if self._busy or (max_tokens is not None and max_tokens < 1):
            raise ValueError("talk.generate() can't run twice at once, and its max_tokens must be at least 1.")
        between = self._tokens_between_turns()
        if (left := self.max_tokens - len(self._so_far.tokens) - len(between)) < 1:
            self._so_far = replace(self._so_far, finish_reason="length")
            raise OutOfTokens
        context = np.concatenate([self.prompt.tokens, self._so_far.tokens, np.array(between, np.int32)])
        self._busy = True
        try:
            reply = await self.ask(context, min(left, max_tokens or left))
        finally:
            self._busy = False
        turn = self._append_turn(between, reply)
        if turn.finish_reason == "length" and len(self._so_far.tokens) >= self.max_tokens:
            raise OutOfTokens
        return turn

    def as_sample(self, group: int) -> Sample:
        """Returns the conversation as a sample, whose tokens end with the model's last turn."""
        sample, mask = self.prompt.as_sample(group, self._so_far, self._text), np.array(self._mask, bool)
        return replace(sample, label=self.label, metadata=self.metadata, mask=mask, messages=self.messages)

    def _tokens_between_turns(self) -> list[int]:
        ended = self._so_far.finish_reason == "stop"
        if not self._new:
            if ended:
                raise ValueError("The model has ended its turn. Add a message before you ask for the next.")
            return []
        end = [] if ended else [self.template.end_of_turn]
        return end + self.template.between_turns(self._history, self._new, self.tools)

    def _append_turn(self, between: list[int], reply: Reply) -> Turn:
        text, history = self._text_of(reply.tokens.tolist()), [*self._history, *self._new]
        # The turn may continue one that was prefilled or cut off.
        begun = history.pop()["content"] if history and history[-1]["role"] == "assistant" else ""
        self._history, self._new = [*history, {"role": "assistant", "content": begun + text}], []
        self._text = text if between else self._text + text
        self._so_far = self._so_far.continued(reply, between)
        self._mask += [False] * len(between) + [True] * len(reply.tokens)
        return Turn(begun + text, reply.finish_reason)


def _read_call(text: str) -> ToolCall:
    try:
        call = json.loads(text)
    except (ValueError, RecursionError) as error:
        return ToolCall(error=f"The call is not JSON: {getattr(error, 'msg', 'it is nested too deeply')}.")
    match call:
        case {"name": str(name), "arguments": dict(arguments)}:
            return ToolCall(name, arguments)
        case {"name": str(name)} if "arguments" not in call:
            return ToolCall(name)
    return ToolCall(error='A call has a "name", and "arguments" as an object.')
