"""What an agent is given: its row, a conversation that it can drive in text, and the address of its endpoint."""

import asyncio
from collections.abc import Callable, Sequence
from copy import copy, deepcopy
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

from tandem.agents.episode import Episode, OutOfTokens, SampledTurn
from tandem.chat.tool_calls import ParsedReply, ToolCall, parse_reply, split_reasoning
from tandem.data.conversation import as_message
from tandem.sample import Messages, Sample


@dataclass(frozen=True)
class Turn:
    text: str
    finish_reason: str
    """It is `stop`, or `length` if the turn's own `max_tokens` cut it off."""
    _parse: Callable[[str], ParsedReply] = field(default=split_reasoning, repr=False, compare=False)

    @property
    def tool_calls(self) -> list[ToolCall]:
        """The calls that the model wrote after any thinking."""
        return self._parse(self.text).calls


class Talk:
    def __init__(self, episode: Episode, base_url: str = "", api_key: str = "") -> None:
        self.episode, row = episode, episode.prompt.row
        self.base_url, self.api_key = base_url, api_key
        """The episode's endpoint, for OpenAI's or Anthropic's client."""
        self.label, self.tools = row.label, deepcopy(row.tools)
        self.metadata = deepcopy(row.metadata)
        """Whatever an agent puts here reaches the reward and the journal, so it has to be JSON."""
        self._messages, self._busy = list(episode.prompt.messages), False
        self._last: SampledTurn | None = None

    @property
    def env(self) -> dict[str, str]:
        """The endpoint as environment variables, for a program that the agent starts."""
        env = {"OPENAI_BASE_URL": self.base_url, "ANTHROPIC_BASE_URL": self.base_url.removesuffix("/v1")}
        return env | dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY"), self.api_key)

    @property
    def messages(self) -> Messages:
        """A copy of the conversation so far. Assign a list to replace it."""
        return deepcopy(self._messages)

    @messages.setter
    def messages(self, messages: Messages) -> None:
        try:
            self._messages = [as_message(each, self._add_image) for each in deepcopy(messages)]
        except (ValueError, AttributeError) as error:
            raise ValueError(f"talk.messages can't be set: the list {error}.") from None

    def add(self, role: str, content: Any, *, images: Sequence[Any] = (), **more: Any) -> None:
        """Adds a message, which the model sees in its next turn and isn't trained on. The assistant's is a prefill.

        `images` come before the text. Each is a path, a file's bytes or a PIL image.
        """
        parts = [*({"image": each} for each in images), {"text": str(content)}]
        try:
            message = as_message({"role": role, "content": parts, **more}, self._add_image)
        except ValueError as error:
            raise ValueError(f"talk.add: the message {error}.") from None
        if role == "assistant" and self._messages and self._messages[-1]["role"] == "assistant":
            message["content"] = self._messages.pop()["content"] + message["content"]
        self._messages.append(message)

    def branch(self, messages: Messages | None = None) -> Self:
        """Returns another conversation in this episode, as for a sub-agent. It starts as a copy, or from `messages`."""
        other = copy(self)
        other.messages, other._busy = self._messages if messages is None else messages, False
        return other

    async def generate(self, max_tokens: int | None = None) -> Turn:
        """Samples the assistant's next turn. If the last was cut off and nothing was added, it continues that."""
        if self._busy or (max_tokens is not None and max_tokens < 1):
            raise ValueError("talk.generate() can't run twice at once, and its max_tokens must be at least 1.")
        if self._last and self._last.has_ended and self._messages == self._last.messages:
            raise ValueError("The model has ended its turn. Add a message before you ask for the next.")
        self._busy = True
        try:
            turn = self._last = await self.episode.sample(list(self._messages), self.tools, max_tokens)
        finally:
            self._busy = False
        self.episode.keep(turn, {"role": "assistant", "content": turn.text})
        self._messages = list(turn.messages)
        if turn.at_limit:
            raise OutOfTokens
        parse = partial(parse_reply, tokenizer=self.episode.template.tokenizer, tools=self.tools)
        return Turn(turn.text, turn.reply.finish_reason, parse)

    def _add_image(self, part: Any) -> str:
        return self.episode.template.tokenizer.add_image(part, Path.cwd())

    def as_sample(self) -> Sample:
        """Returns the episode as a sample, whose tokens end with the model's last turn."""
        sample = replace(self.episode.as_sample(), label=self.label, metadata=self.metadata)
        has_last_turn = self.episode.turns[-1:] == [self._last]
        goes_on = has_last_turn and self._messages[: len(sample.messages)] == sample.messages
        return replace(sample, messages=self.messages) if goes_on else sample


class BlockingTalk(Talk):
    """The `talk` of an agent that is a plain function, and so runs in a thread."""

    loop: asyncio.AbstractEventLoop

    def generate(self, max_tokens: int | None = None) -> Turn:  # type: ignore[override]
        return asyncio.run_coroutine_threadsafe(super().generate(max_tokens), self.loop).result()
