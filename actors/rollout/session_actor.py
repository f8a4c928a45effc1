"""The Ray actor that builds a Session on its node, and carries calls to it."""

import asyncio
import os
from dataclasses import dataclass, replace
from typing import Any

from actors.cluster.node import enter_node
from actors.rollout import conversations
from actors.rollout.review import Reviewer
from actors.rollout.sampler import Agent, Sampler
from actors.rollout.session import Questions, Session, Target, Task
from actors.servers.client import Sampling, ServerInfo
from actors.servers.fleet import Action, Fleet
from actors.servers.monitor import ExternalOwner, Owner, ServerLimits, State, Version
from tandem.algorithms.presets import Algorithm
from tandem.batch.shards import BatchSharder
from tandem.batch.statistics import pass_at_k, staleness, summarize
from tandem.chat.tokenizer import Tokenizer
from tandem.data.prompts import TRAIN, Prompts, open_prompts
from tandem.plan import Plan
from tandem.plugins import LOADERS
from tandem.rewards.pool import RewardPool
from tandem.run import checkpoints, trace
from tandem.run.checkpoints import Position
from tandem.run.fence import Fence
from tandem.run.heartbeat import Facts, Heartbeat
from tandem.run.journal import Journal
from tandem.run.metrics import Metrics
from tandem.sample import Sample
from tandem.system.environment import SERVER_KEY
from tandem.system.errors import RunError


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
        Heartbeat(plan.folder.heartbeat("session"), self._facts)
        if config.run.profile:
            trace.begin()
        self._algorithm = Algorithm.of(config.algorithm, config.rollout.max_tokens)
        muted = (*config.run.mute, *["cut_off"] * config.rollout.ignore_eos)
        self._reviewer = Reviewer(self._algorithm, config.rollout.prompts, self._tell, muted)
        if not config.generates:
            self._prompts = await asyncio.to_thread(self._read_prompts)
            return
        rewards = RewardPool(config.reward, plan.user_code)
        self._prompts, _ = await asyncio.gather(asyncio.to_thread(self._read_prompts), rewards.start())
        rollout = config.rollout
        own = {key: LOADERS[key](name, plan.user_code).function for key, name in config.session_plugins.items()}
        agent = Agent(own["rollout.agent"], rollout.agent_seconds) if rollout.agent else None
        # With one request at a time, timing can't change what is decoded together, and so can't change the bits.
        at_once = (
            1 if config.run.deterministic and plan.layout.device == "cpu" else rollout.concurrency * rollout.samples
        )
        limits = ServerLimits(at_once, config.run.hang_seconds, rollout.timeout_seconds)
        owners: list[Owner] = [ExternalOwner(ServerInfo(url, os.environ.get(SERVER_KEY, ""))) for url in rollout.urls]
        self._fleet = Fleet(owners or [Keepers(each, plan) for each in keepers], limits, self._tell)
        sampler = Sampler(self._fleet, rewards, next(iter(self._prompts.values())), agent, own.get("algorithm.filter"))
        self._session = Session(self._task(), self._fleet, sampler, Journal(fence), self._tell)

    async def news(self) -> list[str]:
        """What the user has not been told yet."""
        news, self._news = self._news, []
        return news

    async def has_begun(self, step: int) -> bool:
        return self._session.has_begun(step)

    async def batch(self, after: Position) -> tuple[Any, ...]:
        """The next group and the batch's figures, and then each replica's share."""
        config, train = self._plan.config, self._prompts[TRAIN]
        if config.generates:
            drawn = await self._session.batch(after)
            if keep := config.rollout.keep:
                oldest = min(checkpoints.saved_steps(self._plan.folder.checkpoints), default=0)
                await asyncio.to_thread(self._session.journal.drop_up_to, min(oldest, after.step + 1 - keep))
        else:
            arguments = train, after, config.rollout.prompts, config.run.seed, config.data.shuffle
            drawn = await asyncio.to_thread(conversations.batch, *arguments)
        samples, metrics = self._reviewer.review(drawn, after, train)
        if config.rollout.max_staleness:
            metrics |= staleness(drawn, after.step)
        with trace.span("deal"):
            shares = await asyncio.to_thread(BatchSharder.of(self._plan).deal, samples)
        return (drawn[-1].group + 1, metrics), *shares

    async def busy_seconds(self) -> float:
        return self._session.fleet.busy_seconds

    async def trace_events(self, since: float) -> list[trace.Event]:
        return trace.events("session", 2, since)

    async def evaluate(self, step: int) -> dict[str, Metrics]:
        return {
            name: summarize(samples) | pass_at_k(samples) | self._dropped(name, samples)
            for name, samples in (await self._session.evaluate(step)).items()
        }

    async def held_out(self, name: str) -> tuple[list[Sample], Metrics]:
        """For SFT, whose trainer evaluates."""
        samples = await asyncio.to_thread(conversations.whole, self._prompts[name])
        return samples, self._dropped(name, samples)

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
        if self._fleet:
            await self._session.close()

    def _read_prompts(self) -> dict[str, Prompts]:
        plan = self._plan
        tokenizer = Tokenizer(plan.model_folder, plan.chat.template)
        prompts = open_prompts(plan.config, plan.data_files, tokenizer, plan.architecture)
        if TRAIN in prompts and prompts[TRAIN].rows.spool.identity != plan.learning["data.train"]:
            raise RunError(f"{plan.config.data.train} has changed since the job started.")
        return prompts

    def _task(self) -> Task:
        config, rollout = self._plan.config, self._plan.config.rollout
        seeded = config.run.deterministic or self._plan.layout.engine == "embedded"

        def questions(name: str, samples: int, sampling: Sampling) -> Questions:
            prompts = self._prompts[name]
            return Questions(prompts, samples, replace(sampling, seeded=seeded, stop_tokens=prompts.stop_tokens))

        train = None
        if TRAIN in self._prompts:
            sampling = Sampling(
                rollout.max_tokens, rollout.temperature, rollout.top_p, rollout.top_k, ignore_eos=rollout.ignore_eos
            )
            train = questions(TRAIN, rollout.samples, sampling)
        held_out = {
            name: questions(
                name, each.samples, Sampling(each.max_tokens, each.temperature, config.eval.top_p, config.eval.top_k)
            )
            for name, each in config.eval_sets.items()
        }
        return Task(train, held_out, rollout, self._algorithm, config.run.seed, config.data.shuffle, config.run.steps)

    def _dropped(self, name: str, samples: list[Sample]) -> Metrics:
        return {"dropped_prompts": len(self._prompts[name]) - len({sample.group for sample in samples})}

    def _tell(self, text: str) -> None:
        self._news.append(text)
        print(text, flush=True)

    def _facts(self) -> Facts:
        serving = [each for each in self._fleet.servers if each.state is State.SERVING] if self._fleet else []
        versions = {each.client.server.url: str(each.version) for each in serving}
        return {"versions": versions, "attached": self._plan.config.rollout.urls}
