"""A process that runs many episodes. Async agents share the main thread's event loop, and a plain one gets a thread.

The endpoint, the deadlines and the connection to the session have a thread of their own, which no agent can block.
"""

import asyncio
import hashlib
import inspect
import itertools
import json
import math
import os
import socket
import threading
import traceback
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any

from actors.agents.agent_loop import AgentLoop
from actors.agents.protocol import (
    AgentSetup,
    Alive,
    Answer,
    Begin,
    Call,
    Cancel,
    EpisodeResult,
    EpisodeSpec,
    Finished,
    ToolRequest,
    TurnRequest,
    encode,
    receive,
)
from tandem.agents.endpoint.server import Endpoint
from tandem.agents.episode import ChatModel, Episode, OutOfTokens
from tandem.agents.talk import BlockingTalk, Talk
from tandem.chat.template import ChatTemplate
from tandem.plugins import load_agent, users_traceback
from tandem.rewards.worker import read_score
from tandem.sample import Reply, Sample, Tokens
from tandem.system.errors import InputError

TICK_SECONDS = 0.25
NO_RETURN = (
    "The agent returned no reward{}, and reward.name is from_agent. reward.on_failure gives such an episode a number."
)


class RunningEpisode:
    """An episode's link to the session. Any thread may use it."""

    def __init__(self, send: Callable[["RunningEpisode", TurnRequest | ToolRequest], Future[Any]], number: int) -> None:
        self._send, self.number = send, number
        self._counts = Counter[bytes]()
        self.outcome: Future[Any] = Future()
        """What the agent returned or raised."""
        self.calls: dict[int, tuple[TurnRequest | ToolRequest, Future[Any]]] = {}
        """The requests that the session has yet to answer."""
        self.is_wanted, self.idle_seconds = True, 0.0

    def key_of(self, *parts: bytes) -> str:
        digest = hashlib.sha256(b"\0".join(parts)).digest()[:12]
        self._counts[digest] += 1
        return f"{digest.hex()}.{self._counts[digest]}"

    def recall(self, key: str) -> Future[str | None]:
        return self._send(self, ToolRequest(key))

    def record(self, key: str, result: str) -> Future[None]:
        return self._send(self, ToolRequest(key, result))

    async def ask(self, context: Tokens, max_tokens: int, stop: tuple[str, ...], num_fed: int) -> Reply:
        key = self.key_of(repr((max_tokens, stop)).encode(), context.tobytes())
        return await asyncio.wrap_future(self._send(self, TurnRequest(key, context, max_tokens, stop, num_fed)))

    def answer(self, call: int, value: object) -> None:
        request, future = self.calls.pop(call)
        if not self.is_wanted:
            return future.set_exception(OutOfTokens("The episode is over."))
        if isinstance(request, TurnRequest):
            self.idle_seconds = 0
        return future.set_result(value)


class AgentWorker:
    def __init__(self, connection: socket.socket, setup: AgentSetup, template: ChatTemplate) -> None:
        self._connection, self._setup = connection, setup
        decoder = template.tokenizer.reply_decoder
        self._model = cache(lambda stop_tokens: ChatModel(template, decoder(stop_tokens), setup.architecture))
        self._episodes: dict[int, RunningEpisode] = {}
        self._call_numbers, self._is_spoilt = itertools.count(), False

    def run(self) -> None:
        self._agents, self._functions = AgentLoop[RunningEpisode](), dict[str, Callable[[Talk], Any] | InputError]()
        for name in self._setup.agents:
            try:
                self._functions[name] = load_agent(name, self._setup.code).function
            except InputError as error:
                self._functions[name] = error
        threading.Thread(target=self._serve_and_exit, name="endpoint", daemon=True).start()
        self._agents.run_forever()

    def _serve_and_exit(self) -> None:
        try:
            asyncio.run(self._serve())
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)

    async def _serve(self) -> None:
        self._loop, self._endpoint = asyncio.get_running_loop(), Endpoint()
        reader, self._writer = await asyncio.open_connection(sock=self._connection, limit=1 << 20)
        await self._endpoint.start()
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._keep_deadlines())
            while message := await receive(reader):
                match message:
                    case Begin(number, spec):
                        running = self._episodes[number] = RunningEpisode(self._call, number)
                        tasks.create_task(self._run(running, spec))
                    case Cancel(number) if number in self._episodes:
                        self._abandon(self._episodes[number])
                    case Answer(number, call, value) if number in self._episodes and self._episodes[number].is_wanted:
                        self._episodes[number].answer(call, value)
            os._exit(0)

    async def _run(self, running: RunningEpisode, spec: EpisodeSpec) -> None:
        if isinstance(agent := self._functions[spec.agent], InputError):
            return self._finish(running, EpisodeResult(failure=str(agent)))
        episode = Episode(spec.prompt, self._model(spec.stop_tokens), spec.limits, running.ask, spec.place)
        with self._endpoint.serving(episode) as key:
            talk = (Talk if inspect.iscoroutinefunction(agent) else BlockingTalk)(episode, self._endpoint.base_url, key)
            if isinstance(talk, BlockingTalk):
                talk.loop = self._loop
            self._agents.start(running, agent, talk, running.outcome)
            value, error = await asyncio.wrap_future(running.outcome)
        try:
            result = self._result(talk, value, error)
        except Exception as problem:
            result = EpisodeResult(failure=users_traceback(problem))
        return self._finish(running, result)

    def _result(self, talk: Talk, value: object, error: BaseException | None) -> EpisodeResult:
        if isinstance(error, BaseExceptionGroup):
            error = error.split(OutOfTokens)[1]
        # A client raises when the endpoint refuses a request for a limit. That ends the episode, and is no failure.
        if error and not isinstance(error, OutOfTokens) and not (talk.episode.at_limit and talk.episode.turns):
            sample = replace(talk.episode.as_sample(), finish_reason="error", messages=[], other_sequences=[])
            return EpisodeResult(replace(sample, label=None, metadata={}), users_traceback(error))
        sample = value if isinstance(value, Sample) else talk.as_sample()
        if sample.reward is not None and not math.isfinite(sample.reward):
            raise ValueError(f"The agent's reward is {sample.reward}.")
        if not sample.num_trained:
            return EpisodeResult(failure=str(error or "The agent never asked for a turn."))
        # The session must not have to import the user's classes, and sees what a reader of the journal will.
        try:
            text = json.dumps([sample.label, sample.metadata, sample.messages], ensure_ascii=False).encode()
        except (TypeError, ValueError) as problem:
            return EpisodeResult(failure=f"The agent's metadata and messages have to be JSON: {problem}")
        sample = replace(sample, **dict(zip(("label", "metadata", "messages"), json.loads(text), strict=True)))
        if value is None or isinstance(value, Sample):
            cause = " before it reached a limit on tokens" * talk.episode.at_limit
            return EpisodeResult(sample, score={"error": NO_RETURN.format(cause)})
        return EpisodeResult(sample, score=read_score(value, self._setup.reward_key))

    def _finish(self, running: RunningEpisode, result: EpisodeResult) -> None:
        if running.is_wanted:
            self._writer.write(encode(Finished(running.number, result)))
        self._abandon(running)
        self._episodes.pop(running.number, None)

    def _abandon(self, running: RunningEpisode) -> None:
        """Ends the agent where it can be ended. It keeps its deadline until it has, since it may be what hangs."""
        running.is_wanted = False
        self._agents.cancel(running)
        for call in list(running.calls):
            running.answer(call, None)

    def _call(self, running: RunningEpisode, request: TurnRequest | ToolRequest) -> Future[Any]:
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()

        def send() -> None:
            running.calls[call := next(self._call_numbers)] = request, future
            if running.is_wanted:
                self._writer.write(encode(Call(running.number, call, request)))
            else:
                running.answer(call, None)

        self._loop.call_soon_threadsafe(send)
        return future

    async def _keep_deadlines(self) -> None:
        """Counts ticks and not seconds, so that an overloaded machine makes no agent late."""
        blocked_seconds, limit = 0.0, self._setup.seconds
        while True:
            self._writer.write(encode(Alive(self._is_spoilt)))
            self._agents.ping()
            await asyncio.sleep(TICK_SECONDS)
            is_blocked, holder = self._agents.is_blocked, self._agents.holder()
            for running in list(self._episodes.values()):
                waits_for_the_loop = is_blocked and running is not holder and self._agents.is_async(running)
                running.idle_seconds += TICK_SECONDS * (not running.calls and not waits_for_the_loop)
                if running.idle_seconds > limit:
                    await self._give_up(running, blocks=is_blocked and running is holder)
            # What blocks the loop may belong to no episode, or to one that is over.
            is_unowned = is_blocked and not (holder and holder.number in self._episodes)
            if (blocked_seconds := (blocked_seconds + TICK_SECONDS) * is_unowned) > limit:
                print(f"The agents' event loop is blocked at:\n{self._agents.stack_of(None)}", flush=True)
                os._exit(1)

    async def _give_up(self, running: RunningEpisode, *, blocks: bool) -> None:
        what = "blocked its event loop" if blocks else "asked for no turn"
        late = f"The agent {what} for {self._setup.seconds:g} seconds (rollout.agent_seconds). It was at:\n"
        self._is_spoilt = True
        self._writer.write(encode(Alive(self._is_spoilt)))
        self._finish(running, EpisodeResult(failure=late + self._agents.stack_of(running)))
        with suppress(InvalidStateError):
            running.outcome.set_result((None, TimeoutError()))
        if blocks:  # The session runs the other episodes again.
            self._writer.transport.set_write_buffer_limits(0)
            await self._writer.drain()
            os._exit(1)
