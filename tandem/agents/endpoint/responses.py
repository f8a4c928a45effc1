"""OpenAI's `/v1/responses`."""

import time
from collections.abc import Iterator, Mapping
from typing import Annotated

from pydantic import Field

from tandem.agents.endpoint import protocol
from tandem.agents.endpoint.protocol import ChatRequest, Completion, Json, RequestBody
from tandem.chat.messages import REASONING
from tandem.data.conversation import AddImage
from tandem.sample import Message, Messages


class ResponsesBody(RequestBody):
    input: str | Annotated[list[Json], Field(max_length=protocol.MAX_MESSAGES)]
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    previous_response_id: str | None = None
    conversation: None = None


def read(body: bytes, earlier: Mapping[str, Messages], add_image: AddImage) -> ChatRequest:
    given = ResponsesBody.model_validate_json(body)
    items = [{"role": "user", "content": given.input}] if isinstance(given.input, str) else given.input
    system = [{"role": "system", "content": given.instructions}] if given.instructions else []
    before = earlier.get(given.previous_response_id.removeprefix("resp_")) if given.previous_response_id else []
    if before is None:
        raise ValueError(f"previous_response_id {given.previous_response_id!r:.80} is no response of this episode.")
    messages = protocol.conversation([*system, *before, *map(_as_message, items)], add_image)
    tools = list(map(protocol.tool_schema, given.tools or ()))
    return ChatRequest(given, messages, tools, given.max_output_tokens, num_instructions=len(system))


def _as_message(item: Json) -> Message:
    match item.get("type", "message"):
        case "message":
            return {"role": item["role"], "content": item["content"]}
        case "reasoning":
            parts = item.get("content") or item.get("summary") or ()
            return {"role": "assistant", REASONING: "".join(part["text"] for part in parts)}
        case "function_call":
            call = protocol.tool_call(item["call_id"], item["name"], item["arguments"])
            return {"role": "assistant", "tool_calls": [call]}
        case "function_call_output":
            return {"role": "tool", "tool_call_id": item["call_id"], "content": item["output"]}
    raise ValueError(f"input has an item of type {item['type']!r:.40}, which is not supported.")


def write(completion: Completion, request: ChatRequest) -> Json:
    status, output = "incomplete" if completion.ending == "length" else "completed", list[Json]()
    if completion.reasoning:
        content = [{"type": "reasoning_text", "text": completion.reasoning}]
        output.append({"type": "reasoning", "id": f"rs_{completion.id}", "summary": [], "content": content})
    if completion.content or not completion.calls:
        text = {"type": "output_text", "text": completion.content, "annotations": [], "logprobs": []}
        message = {"type": "message", "id": f"msg_{completion.id}", "role": "assistant", "status": status}
        output.append(message | {"content": [text]})
    for key, call in completion.calls.items():
        item = {"type": "function_call", "id": f"fc_{key}", "call_id": key, "status": "completed"}
        output.append(item | {"name": call.name, "arguments": protocol.arguments_text(call)})
    usage = {"input_tokens": completion.prompt_tokens, "output_tokens": completion.completion_tokens}
    details = {"input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0}}
    details |= {"output_tokens_details": {"reasoning_tokens": 0}}
    return {
        "id": f"resp_{completion.id}",
        "object": "response",
        "created_at": int(time.time()),
        "model": request.body.model,
        "status": status,
        "error": None,
        "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
        "output": output,
        "parallel_tool_calls": True,
        "tool_choice": request.body.tool_choice or "auto",
        "tools": request.body.tools or [],
        "usage": usage | {"total_tokens": sum(usage.values())} | details,
    }


def events(reply: Json) -> Iterator[Json]:
    begun: Json = reply | {"status": "in_progress", "output": [], "usage": None, "incomplete_details": None}
    found: list[tuple[str, Json]] = [("created", {"response": begun}), ("in_progress", {"response": begun})]
    for index, item in enumerate(reply["output"]):
        found += [(kind, {"output_index": index} | fields) for kind, fields in _item_events(item)]
    for number, (kind, fields) in enumerate([*found, (reply["status"], {"response": reply})]):
        yield {"type": f"response.{kind}", "sequence_number": number} | fields


def _item_events(item: Json) -> Iterator[tuple[str, Json]]:
    own = {"item_id": item["id"]}
    if item["type"] == "function_call":
        yield "output_item.added", {"item": item | {"arguments": "", "status": "in_progress"}}
        yield "function_call_arguments.delta", own | {"delta": item["arguments"]}
        yield "function_call_arguments.done", own | {"name": item["name"], "arguments": item["arguments"]}
    else:
        [part], own = item["content"], own | {"content_index": 0}
        yield "output_item.added", {"item": item | {"content": [], "status": "in_progress"}}
        yield "content_part.added", own | {"part": part | {"text": ""}}
        yield f"{part['type']}.delta", own | {"delta": part["text"], "logprobs": []}
        yield f"{part['type']}.done", own | {"text": part["text"], "logprobs": []}
        yield "content_part.done", own | {"part": part}
    yield "output_item.done", {"item": item}
