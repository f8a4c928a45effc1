"""The Ray actor that builds a Session on its node, and carries calls to it."""

import asyncio
import os
from dataclasses import dataclass
from typing import Any

from actors.node import enter_node
from actors.rollout.client import Sampling, ServerInfo
from actors.rollout.fleet import Action, Fleet
from actors.rollout.place import Limits, Owner, State, Stranger, Version
from actors.rollout.session import Session, Target, Task
from tandem.data.prompts import Prompt, Renderer
from tandem.data.rows import read_rows
from tandem.environment import SERVER_KEY
from tandem.models.tokenizer import Tokenizer
from tandem.plan import Plan
from tandem.rewards.pool import RewardPool
from tandem.run import checkpoints
from tandem.run.checkpoints import Position
from tandem.run.fence import Fence
from tandem.run.journal import Journal
from tandem.run.metrics import Metrics, summarize
from tandem.run.pulse import Facts, Pulse
from tandem.sample import Sample


@dataclass(frozen=True)
class Keepers:
    """Those of one server, as its Owner."""

    actors: list[Any]
    plan: Plan

    async def start(self) -> ServerInfo:
        info = await self.actors[0].start.remote(self.plan)
        await asyncio.gather(*(actor.start.remote(self.plan, info) for actor in self.actors[1:]))
        return info

    async def stop(self, info: ServerInfo) -> None:
        await asyncio.gather(*(actor.stop.remote(info) for actor in self.actors))

    async def exit_code(self, info: ServerInfo) -> int | None:
        codes = await asyncio.gather(*(actor.exit_code.remote(info) for actor in self.actors))
        return next((code for code in codes if code is not None), None)


class SessionActor:
    def __init__(self) -> None:
        self._news: list[str] = []
        self._fleet: Fleet | None = None

    async def start(self, plan: Plan, keepers: list[list[Any]], fence: Fence) -> None:
        enter_node(plan, "session")
        self._plan, config = plan, plan.config
        Pulse(plan.folder.pulse("session"), self._facts)
        rewards = RewardPool(config.reward)
        task, _ = await asyncio.gather(asyncio.to_thread(self._read_task), rewards.start())
        # With one request at a time, timing can't change what is decoded together, and so can't change the bits.
        at_once = 1 if config.run.deterministic else config.rollout.concurrency
        limits = Limits(at_once, config.run.hang_seconds, config.rollout.timeout_seconds)
        owners: list[Owner] = [Stranger(ServerInfo(url, os.environ.get(SERVER_KEY, ""))) for url in config.rollout.urls]
        self._fleet = Fleet(owners or [Keepers(each, plan) for each in keepers], limits, self._tell)
        self._session = Session(task, self._fleet, rewards, Journal(fence), self._tell)

    async def news(self) -> list[str]:
        """What the user has not been told yet."""
        news, self._news = self._news, []
        return news

    async def has_begun(self, step: int) -> bool:
        return self._session.has_begun(step)

    async def batch(self, after: Position) -> tuple[list[Sample], tuple[int, Metrics]]:
        samples = await self._session.batch(after)
        if keep := self._plan.config.rollout.keep:
            oldest_checkpoint = min(checkpoints.saved_steps(self._plan.folder.checkpoints), default=0)
            await asyncio.to_thread(self._session.journal.drop_up_to, min(oldest_checkpoint, after.step + 1 - keep))
        return samples, (samples[-1].group + 1, summarize(samples))

    async def evaluate(self, step: int) -> Metrics:
        return summarize(await self._session.evaluate(step))

    async def discard(self, step: int) -> None:
        await self._session.discard(step)

    async def wanting(self, version: Version) -> list[Target]:
        return await self._session.wanting(version)

    async def update(self, action: Action, arguments: dict[str, tuple[Any, ...]]) -> list[Any] | str:
        return await self._session.fleet.update(action, arguments)

    async def probe(self, ids: list[str], version: Version) -> dict[str, Sample]:
        return await self._session.probe(ids, version)

    async def admit(self, ids: list[str], version: Version) -> None:
        self._session.fleet.admit(ids, version)

    async def sleep(self) -> None:
        await self._session.sleep()

    async def close(self) -> None:
        await self._session.close()

    def _read_task(self) -> Task:
        plan, config = self._plan, self._plan.config
        tokenizer = Tokenizer(plan.model_folder)
        renderer = Renderer(tokenizer, plan.architecture, config.data.chat_template, config.rollout.max_tokens)

        def load(source: str | None) -> list[Prompt]:
            rows = read_rows(source, config.data) if source else []
            prompts = renderer.render_all(rows) if rows else []
            if dropped := len(rows) - len(prompts):
                self._tell(
                    f"Dropped {dropped} of {len(rows)} prompts of {source}: with a response they exceed the context."
                )
            return prompts

        data, rollout = config.data, config.rollout
        seeded = config.run.deterministic or plan.layout.engine == "embedded"
        sampling = Sampling(rollout.max_tokens, rollout.temperature, rollout.top_p, rollout.top_k, seeded)
        return Task(load(data.train), load(data.eval), tokenizer, rollout, config.run.seed, data.shuffle, sampling)

    def _tell(self, text: str) -> None:
        self._news.append(text)
        print(text, flush=True)

    def _facts(self) -> Facts:
        serving = [each for each in self._fleet.servers if each.state is State.SERVING] if self._fleet else []
        versions = {each.client.server.url: str(each.version) for each in serving}
        return {"versions": versions, "attached": self._plan.config.rollout.urls}
