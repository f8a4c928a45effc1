"""Anthropic's `/v1/messages`."""

import json
from collections.abc import Iterator, Mapping
from itertools import groupby

from pydantic import Field

from tandem.agents.endpoint import protocol
from tandem.agents.endpoint.protocol import ChatRequest, Completion, Json, RequestBody
from tandem.chat.messages import REASONING
from tandem.data.conversation import AddImage
from tandem.sample import Message, Messages

STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


class MessagesBody(RequestBody):
    messages: list[Json] = Field(min_length=1, max_length=protocol.MAX_MESSAGES)
    system: str | list[Json] | None = None
    max_tokens: int | None = Field(None, ge=1)
    stop_sequences: list[str] | None = Field(None, max_length=protocol.MAX_STOPS)
    thinking: Json | None = None


def read(body: bytes, earlier: Mapping[str, Messages], add_image: AddImage) -> ChatRequest:
    given = MessagesBody.model_validate_json(body)
    system = [{"role": "system", "content": _text(given.system)}] if given.system else []
    messages = protocol.conversation(
        [*system, *(each for message in given.messages for each in _split(message))], add_image
    )
    tools = [protocol.tool_schema(tool, "input_schema") for tool in given.tools or ()]
    return ChatRequest(given, messages, tools, given.max_tokens, tuple(filter(None, given.stop_sequences or ())))


def _split(message: Json) -> Iterator[Message]:
    """Makes a message of each block of the assistant's, and of each tool result. The user's text comes last."""
    role, content = message["role"], message["content"]
    texts = []
    for block in [{"type": "text", "text": content}] if isinstance(content, str) else content:
        match block["type"]:
            case "tool_result":
                yield {
                    "role": "tool",
                    "tool_call_id": block["tool_use_id"],
                    "content": _parts(block.get("content", "")),
                }
            case "tool_use":
                yield {"role": role, "tool_calls": [protocol.tool_call(block["id"], block["name"], block["input"])]}
            case "thinking" | "redacted_thinking":
                yield {"role": role, REASONING: block.get("thinking", "")}
            case _:
                texts.append(block)
    if texts or not content:
        yield {"role": role, "content": _text(texts, "") if role == "assistant" else _parts(texts)}


def _parts(content: str | list[Json]) -> str | list[Json]:
    """Joins the texts that follow each other, and leaves the images between them."""
    if isinstance(content, str):
        return content
    runs = ((is_image, list(run)) for is_image, run in groupby(content, lambda block: block["type"] == "image"))
    return [part for is_image, run in runs for part in (run if is_image else [{"text": _text(run)}])]


def _text(content: str | list[Json], separator: str = "\n\n") -> str:
    if isinstance(content, str):
        return content
    if others := [block["type"] for block in content if block["type"] != "text"]:
        raise ValueError(f"The request has a block of type {others[0]!r:.40}, but only text and tools are supported.")
    return separator.join(block["text"] for block in content)


def write(completion: Completion, request: ChatRequest) -> Json:
    assert isinstance(request.body, MessagesBody)
    blocks: list[Json] = []
    if completion.reasoning and (request.body.thinking or {}).get("type", "disabled") != "disabled":
        blocks.append({"type": "thinking", "thinking": completion.reasoning, "signature": completion.id})
    if completion.content or not completion.calls:
        blocks.append({"type": "text", "text": completion.content})
    for key, call in completion.calls.items():
        blocks.append({"type": "tool_use", "id": key, "name": call.name, "input": call.arguments})
    return {
        "id": f"msg_{completion.id}",
        "type": "message",
        "role": "assistant",
        "model": request.body.model,
        "content": blocks,
        "stop_reason": "stop_sequence" if completion.stop_sequence else STOP_REASONS[completion.ending],
        "stop_sequence": completion.stop_sequence,
        "usage": {"input_tokens": completion.prompt_tokens, "output_tokens": completion.completion_tokens},
    }


def events(reply: Json) -> Iterator[Json]:
    ending = {key: reply[key] for key in ("stop_reason", "stop_sequence")}
    begun: Json = reply | dict.fromkeys(ending) | {"content": [], "usage": reply["usage"] | {"output_tokens": 0}}
    yield {"type": "message_start", "message": begun}
    for index, block in enumerate(reply["content"]):
        empty: Json = {"input": {}}
        deltas = [{"type": "input_json_delta", "partial_json": json.dumps(block.get("input"))}]
        if block["type"] != "tool_use":
            empty = {key: "" for key in block if key != "type"}
            deltas = [{"type": f"{key}_delta", key: block[key]} for key in empty]
        yield {"type": "content_block_start", "index": index, "content_block": block | empty}
        yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
        yield {"type": "content_block_stop", "index": index}
    yield {"type": "message_delta", "delta": ending, "usage": reply["usage"]}
    yield {"type": "message_stop"}
