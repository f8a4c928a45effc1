"""OpenAI's `/v1/chat/completions`."""

import time
from collections.abc import Iterator, Mapping
from typing import Annotated, Literal

from pydantic import Field

from tandem.agents.endpoint import protocol
from tandem.agents.endpoint.protocol import ChatRequest, Completion, Json, RequestBody
from tandem.data.conversation import AddImage
from tandem.sample import Messages


class ChatCompletionsBody(RequestBody):
    messages: list[Json] = Field(min_length=1, max_length=protocol.MAX_MESSAGES)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    stop: str | Annotated[list[str], Field(max_length=protocol.MAX_STOPS)] | None = None
    n: Literal[1] | None = None


def read(body: bytes, earlier: Mapping[str, Messages], add_image: AddImage) -> ChatRequest:
    given = ChatCompletionsBody.model_validate_json(body)
    tools = [protocol.tool_schema(tool.get("function", tool)) for tool in given.tools or ()]
    stop = tuple(filter(None, [given.stop] if isinstance(given.stop, str) else given.stop or ()))
    max_tokens = given.max_completion_tokens or given.max_tokens
    return ChatRequest(given, protocol.conversation(given.messages, add_image), tools, max_tokens, stop)


def write(completion: Completion, request: ChatRequest) -> Json:
    message = completion.as_message()
    if calls := completion.calls.items():
        written = [protocol.tool_call(key, call.name, protocol.arguments_text(call)) for key, call in calls]
        message |= {"content": completion.content or None, "tool_calls": written}
    usage = {"prompt_tokens": completion.prompt_tokens, "completion_tokens": completion.completion_tokens}
    return {
        "id": f"chatcmpl-{completion.id}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": request.body.model,
        "choices": [{"index": 0, "message": message, "finish_reason": completion.ending, "logprobs": None}],
        "usage": usage | {"total_tokens": sum(usage.values())},
    }


def events(reply: Json) -> Iterator[Json]:
    [choice], chunk = reply["choices"], reply | {"object": "chat.completion.chunk", "usage": None}
    delta = dict(choice["message"])
    if "tool_calls" in delta:
        delta["tool_calls"] = [call | {"index": index} for index, call in enumerate(delta["tool_calls"])]
    yield chunk | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]}
    last = {"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}
    yield chunk | {"choices": [last], "usage": reply["usage"]}
