"""A request and its completion, in the one form that all three APIs are translated to and from."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from pydantic import BaseModel, ConfigDict, Field

from tandem.chat.messages import REASONING
from tandem.chat.tool_calls import ToolCall
from tandem.data.conversation import AddImage, as_message
from tandem.sample import Message, Messages

Json = dict[str, Any]
MAX_MESSAGES, MAX_TOOLS, MAX_STOPS = 10_000, 512, 16


class RequestBody(BaseModel):
    """The fields that all APIs have. Any that we don't name, such as `temperature`, are ignored."""

    model_config = ConfigDict(extra="ignore")

    model: str = "policy"
    stream: bool | None = False
    tools: list[Json] | None = Field(None, max_length=MAX_TOOLS)
    tool_choice: str | Json | None = None

    @property
    def allows_calls(self) -> bool:
        return bool(self.tools) and self.tool_choice not in ("none", {"type": "none"})


@dataclass(frozen=True)
class ChatRequest:
    body: RequestBody
    messages: Messages
    tools: list[Json]
    max_tokens: int | None
    stop: tuple[str, ...] = ()
    num_instructions: int = 0
    """How many of the first messages a later request doesn't inherit by `previous_response_id`."""


@dataclass(frozen=True)
class Completion:
    id: str
    content: str
    ending: Literal["stop", "length", "tool_calls"]
    prompt_tokens: int
    completion_tokens: int
    reasoning: str = ""
    calls: dict[str, ToolCall] = field(default_factory=dict)
    """The tool calls, by their ids."""
    stop_sequence: str | None = None

    def as_message(self, begun: str = "") -> Message:
        calls = [tool_call(key, call.name, call.arguments) for key, call in self.calls.items()]
        optional = {REASONING: self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": begun + self.content} | {k: v for k, v in optional.items() if v}


class Api(Protocol):
    """What the module of each API has."""

    def read(self, body: bytes, earlier: Mapping[str, Messages], add_image: AddImage) -> ChatRequest:
        """Raises ValueError for a bad request. `earlier` has the conversation up to each completion, by its id."""

    def write(self, completion: Completion, request: ChatRequest) -> Json: ...

    def events(self, reply: Json) -> Iterable[Json]:
        """Streams a finished reply."""


def tool_call(key: str, name: str, arguments: object) -> Json:
    return {"id": key, "type": "function", "function": {"name": name, "arguments": arguments}}


def tool_schema(tool: Json, parameters_key: str = "parameters") -> Json:
    """Converts a tool to the form that chat templates take."""
    if tool.get("type", "function") not in ("function", "custom") or not isinstance(tool.get("name"), str):
        raise ValueError(f"tools has one of type {tool.get('type')!r:.40}, but only named functions are supported.")
    given = {"name": tool["name"], "description": tool.get("description"), "parameters": tool.get(parameters_key)}
    return {"type": "function", "function": {key: value for key, value in given.items() if value is not None}}


def arguments_text(call: ToolCall) -> str:
    return json.dumps(call.arguments, ensure_ascii=False)


def conversation(given: Iterable[Message], add_image: AddImage) -> Messages:
    """Standardizes messages, and joins the assistant's consecutive ones, which are the parts of one turn."""
    messages: Messages = []
    for each in given:
        try:
            message = as_message(each | {"content": each.get("content") or ""}, add_image)
        except ValueError as error:
            raise ValueError(f"The request {error}.") from None
        if messages and message["role"] == messages[-1]["role"] == "assistant":
            before = messages.pop()
            message = before | {k: before[k] + v if k in before else v for k, v in message.items() if k in JOINED}
        messages.append(message)
    return messages


JOINED = ("content", REASONING, "tool_calls")
