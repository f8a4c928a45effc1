"""Builds a run's Session from its plan, and turns the session's samples into shards and metrics for the job."""

import asyncio
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from actors.rollout import conversations
from actors.rollout.review import Reviewer
from actors.rollout.sampler import Agent, Sampler
from actors.rollout.session import PromptSet, Session, SessionSpec
from actors.servers.client import Sampling, ServerInfo
from actors.servers.fleet import Fleet
from actors.servers.monitor import ExternalOwner, ServerLimits, ServerOwner, ServerState
from tandem.batch.sharder import BatchSharder
from tandem.batch.statistics import pass_at_k, staleness, summarize
from tandem.chat.tokenizer import Tokenizer
from tandem.data.prompts import TRAIN, Prompts, open_prompts
from tandem.plan import Plan
from tandem.plugins import LOADERS
from tandem.rewards.pool import RewardPool
from tandem.run import checkpoints, trace
from tandem.run.checkpoints import Position
from tandem.run.fence import Fence
from tandem.run.heartbeat import Facts
from tandem.run.journal import Journal
from tandem.run.metrics import Metrics
from tandem.sample import Sample
from tandem.system.environment import SERVER_KEY
from tandem.system.errors import RunError


class RolloutWorker:
    def __init__(self, plan: Plan, notify: Callable[[str], None]) -> None:
        self._plan, self._notify, config = plan, notify, plan.config
        self._sharder = BatchSharder.of(plan)
        self._algorithm = self._sharder.algorithm
        muted = (*config.run.mute, *["cut_off"] * config.rollout.ignore_eos)
        self._reviewer = Reviewer(self._algorithm, config.rollout.prompts, notify, muted)
        self.session: Session | None = None
        """SFT has none, since it generates nothing."""

    async def start(self, owners: Sequence[ServerOwner], fence: Fence) -> None:
        """Reads the prompts, and starts the rewards and the fleet. `owners` are those of the run's own servers."""
        plan, config, rollout = self._plan, self._plan.config, self._plan.config.rollout
        if config.run.profile:
            trace.begin()
        if not config.generates:
            self._prompts = await asyncio.to_thread(self._read_prompts)
            return
        rewards = RewardPool(config.reward, plan.user_code)
        self._prompts, _ = await asyncio.gather(asyncio.to_thread(self._read_prompts), rewards.start())
        plugins = {key: LOADERS[key](name, plan.user_code).function for key, name in config.plugins.items()}
        agent = Agent(plugins["rollout.agent"], rollout.agent_seconds) if rollout.agent else None
        # With one request at a time, timing can't change what is decoded together, and so can't change the bits.
        serial = config.run.deterministic and plan.layout.device == "cpu"
        at_once = 1 if serial else rollout.concurrency * rollout.samples
        limits = ServerLimits(at_once, config.run.hang_seconds, rollout.timeout_seconds)
        external = [ExternalOwner(ServerInfo(url, os.environ.get(SERVER_KEY, ""))) for url in rollout.urls]
        fleet = Fleet(external or owners, limits, self._notify)
        sampler = Sampler(fleet, rewards, next(iter(self._prompts.values())), agent, plugins.get("algorithm.filter"))
        self.session = Session(self._session_spec(), fleet, sampler, Journal(fence), self._notify)

    async def batch(self, after: Position) -> tuple[Any, ...]:
        """Returns (the next batch's first group, this batch's metrics), followed by one Shard for each replica."""
        config, train = self._plan.config, self._prompts[TRAIN]
        if self.session:
            drawn = await self.session.batch(after)
            if keep := config.rollout.keep:
                oldest = min(checkpoints.saved_steps(self._plan.folder.checkpoints), default=0)
                await asyncio.to_thread(self.session.journal.drop_up_to, min(oldest, after.step + 1 - keep))
        else:
            arguments = train, after, config.rollout.prompts, config.run.seed, config.data.shuffle
            drawn = await asyncio.to_thread(conversations.batch, *arguments)
        samples, metrics = self._reviewer.review(drawn, after, train)
        if config.rollout.max_staleness:
            metrics |= staleness(drawn, after.step)
        with trace.span("shard"):
            shards = await asyncio.to_thread(self._sharder.shard, samples)
        return (drawn[-1].group + 1, metrics), *shards

    async def evaluate(self, step: int) -> dict[str, Metrics]:
        assert self.session
        return {
            name: summarize(samples) | pass_at_k(samples) | self._dropped(name, samples)
            for name, samples in (await self.session.evaluate(step)).items()
        }

    async def held_out(self, name: str) -> tuple[list[Sample], Metrics]:
        """Returns a held-out set of SFT, whose loss the trainer then computes."""
        samples = await asyncio.to_thread(conversations.whole, self._prompts[name])
        return samples, self._dropped(name, samples)

    async def trace_events(self, since: float) -> list[trace.Event]:
        return trace.events("session", 2, since)

    def status(self) -> Facts:
        """Returns what the session's heartbeat shows to `tandem status`."""
        servers = self.session.fleet.servers if self.session else []
        versions = {each.client.server.url: str(each.version) for each in servers if each.state is ServerState.SERVING}
        return {"versions": versions, "attached": self._plan.config.rollout.urls}

    def _read_prompts(self) -> dict[str, Prompts]:
        plan = self._plan
        tokenizer = Tokenizer(plan.model_folder, plan.chat.template)
        prompts = open_prompts(plan.config, plan.data_files, tokenizer, plan.architecture)
        if TRAIN in prompts and prompts[TRAIN].rows.spool.identity != plan.learning["data.train"]:
            raise RunError(f"{plan.config.data.train} has changed since the job started.")
        return prompts

    def _session_spec(self) -> SessionSpec:
        config, rollout = self._plan.config, self._plan.config.rollout
        seeded = config.run.deterministic or self._plan.layout.engine == "embedded"

        def prompt_set(name: str, samples: int, sampling: Sampling) -> PromptSet:
            prompts = self._prompts[name]
            return PromptSet(prompts, samples, replace(sampling, seeded=seeded, stop_tokens=prompts.stop_tokens))

        train = None
        if TRAIN in self._prompts:
            sampling = Sampling(rollout.max_tokens, rollout.temperature, rollout.top_p, rollout.top_k)
            train = prompt_set(TRAIN, rollout.samples, replace(sampling, ignore_eos=rollout.ignore_eos))
        held_out = {}
        for name, each in config.eval_sets.items():
            sampling = Sampling(each.max_tokens, each.temperature, config.eval.top_p, config.eval.top_k)
            held_out[name] = prompt_set(name, each.samples, sampling)
        run = config.run
        return SessionSpec(train, held_out, rollout, self._algorithm, run.seed, config.data.shuffle, run.steps)

    def _dropped(self, name: str, samples: list[Sample]) -> Metrics:
        return {"dropped_prompts": len(self._prompts[name]) - len({sample.group for sample in samples})}
