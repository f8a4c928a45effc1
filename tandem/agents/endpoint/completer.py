"""Answers one episode's requests. A request that its client retries gets the turn that was sampled for it."""

import asyncio
import hashlib
from collections import defaultdict
from dataclasses import dataclass

from tandem.agents.endpoint.protocol import ChatRequest, Completion
from tandem.agents.episode import Episode, SampledTurn
from tandem.chat.tool_calls import ToolCall, parse_reply, split_reasoning
from tandem.sample import Messages


@dataclass
class _PendingTurn:
    task: asyncio.Task[SampledTurn]
    num_waiting: int = 0
    completion: Completion | None = None
    """It is set once a client has been given the turn."""


class Completer:
    def __init__(self, episode: Episode) -> None:
        self.episode = episode
        self.conversations: dict[str, Messages] = {}
        """The messages up to each completion, by its id."""
        self._by_body = defaultdict[bytes, list[_PendingTurn]](list)
        self._call_ids: set[str] = set()

    async def complete(self, request: ChatRequest, body: bytes, *, is_retry: bool) -> Completion:
        """The same request again is a retry if its client says so, or hung up on it. Otherwise it gets a new sample.

        A turn that no client waits for to the end is not part of the episode.
        """
        same = self._by_body[hashlib.sha256(body).digest()]
        undelivered = [each for each in same if not each.completion]
        abandoned = [each for each in undelivered if not each.num_waiting]
        if not (pending := next(iter(abandoned + (undelivered + same[-1:]) * is_retry), None)):
            turn = self.episode.sample(request.messages, request.tools, request.max_tokens, request.stop)
            same.append(pending := _PendingTurn(asyncio.create_task(turn)))
        pending.num_waiting += 1
        try:
            sampled = await asyncio.shield(pending.task)
        finally:
            pending.num_waiting -= 1
        pending.completion = pending.completion or self._deliver(sampled, request)
        return pending.completion

    def close(self) -> None:
        for pending in (each for same in self._by_body.values() for each in same):
            pending.task.cancel()

    def _deliver(self, turn: SampledTurn, request: ChatRequest) -> Completion:
        text, episode = turn.new_text, self.episode
        stop = min((each for each in request.stop if each in text), key=text.index, default=None)
        text = text.partition(stop)[0] if stop else text
        parsed = split_reasoning(text)
        if request.body.allows_calls:
            parsed = parse_reply(text, episode.template.tokenizer, request.tools)
        key = "{}_{}_{}".format(*episode.place, len(episode.turns))
        calls = {self._id_of(call, f"{key}_{at}"): call for at, call in enumerate(parsed.calls) if not call.error}
        completion = Completion(
            id=key,
            content=parsed.content,
            ending="length" if turn.reply.finish_reason == "length" else "tool_calls" if calls else "stop",
            prompt_tokens=turn.length - len(turn.reply.tokens),
            completion_tokens=len(turn.reply.tokens),
            reasoning=parsed.reasoning,
            calls=calls,
            stop_sequence=stop,
        )
        episode.keep(turn, completion.as_message(turn.begun))
        self.conversations[key] = turn.messages[request.num_instructions :]
        return completion

    def _id_of(self, call: ToolCall, place: str) -> str:
        """Mistral's template labels a result with the id that the model wrote, so that one is used if it is new."""
        call_id = call.id if call.id and call.id not in self._call_ids else f"call_{place}"
        self._call_ids.add(call_id)
        return call_id
