"""Splits a preference pair, in any of TRL's forms, into the prompt and the two replies."""

import os
from typing import Any, NamedTuple

from tandem.data.cells import is_blank
from tandem.data.conversation import as_prompt, is_completion
from tandem.data.schemas import Tools
from tandem.sample import Messages


class Replies(NamedTuple):
    chosen: str | Messages
    rejected: str | Messages
    continues_text: bool = False
    """Whether they go on from the prompt in mid-text, so that no chat template can apply."""


def read_reply(value: Any, tools: Tools) -> str | Messages:
    """A ValueError's message continues after the column's name."""
    if is_completion(value) or (isinstance(value, dict) and is_completion(value := [value])):
        messages = as_prompt(value, tools)
        if not any(isinstance(each, dict) and each["role"] == "assistant" for each in messages[-1:]):
            raise ValueError("should end with a message of the assistant's")
        return messages
    if is_blank(value) or isinstance(value, list | dict):
        raise ValueError(f"should be a reply's text or messages, but is {value!r:.60}")
    return str(value)


def split_pair(prompt: Any, chosen: str | Messages, rejected: str | Messages) -> tuple[Any, Replies]:
    """Without a prompt, or if both sides repeat it, the prompt is what they begin with."""
    if isinstance(chosen, str) and isinstance(rejected, str):
        if not is_blank(prompt):
            return prompt, Replies(chosen, rejected)
        shared = os.path.commonprefix([chosen[:-1], rejected[:-1]]).removesuffix(" ")  # noqa: RUF071 (no paths)
        return shared, Replies(chosen[len(shared) :], rejected[len(shared) :], continues_text=True)
    if isinstance(chosen, str) or isinstance(rejected, str):
        raise ValueError("and its other side should both be text, or both be messages")
    if not is_blank(prompt) and chosen[0]["role"] == rejected[0]["role"] == "assistant":
        return prompt, Replies(chosen, rejected)
    size = min(len(chosen), len(rejected)) - 1
    size = next((at for at in range(size) if chosen[at] != rejected[at]), size)
    if chosen[size]["role"] != "assistant" or rejected[size]["role"] != "assistant":
        raise ValueError(f"and its other side differ in message {size + 1}, which is a part of the prompt")
    return chosen[:size], Replies(chosen[size:], rejected[size:])
