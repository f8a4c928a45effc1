"""Builds a run's Session from its plan, and turns the session's samples into shards and metrics for the job."""

import asyncio
import os
import threading
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from actors.agents.host import AgentHost, LocalHost, spread
from actors.agents.pool import AgentPool
from actors.agents.protocol import AgentSetup
from actors.rollout import conversations
from actors.rollout.judge import ServedJudge
from actors.rollout.review.failures import Group
from actors.rollout.review.reviewer import Reviewer
from actors.rollout.sampler import PromptSet, Sampler
from actors.rollout.session import Session, SessionSpec
from actors.rollout.teacher import RemoteTeacher, with_teacher_logprobs
from actors.servers.client import Sampling, ServerInfo
from actors.servers.fleet import Fleet
from actors.servers.frozen import FrozenServer
from actors.servers.monitor import ExternalOwner, ServerLimits, ServerOwner, ServerState
from tandem.batch import early
from tandem.batch.shard import TrainingShard
from tandem.batch.sharder import BatchSharder
from tandem.batch.statistics import pass_at_k, staleness, summarize
from tandem.chat.tokenizer import Tokenizer
from tandem.config.task import Task
from tandem.data.order import Mixture
from tandem.data.prompts import Prompts, open_prompts, training_only
from tandem.models.config import read_architecture
from tandem.plan import Plan
from tandem.planner.layout import Layout, ServerKey
from tandem.plugins import LOADERS
from tandem.rewards.pool import RewardPool
from tandem.rewards.worker import RewardSetup
from tandem.run import checkpoints, trace
from tandem.run.checkpoints import Position
from tandem.run.fence import Fence
from tandem.run.heartbeat import Facts
from tandem.run.journal import Journal
from tandem.run.metrics import Metrics
from tandem.sample import Sample
from tandem.system.environment import JUDGE_KEY, SERVER_KEY, TEACHER_KEY
from tandem.system.errors import RunError
from tandem.system.hardware import num_cores

OtherHosts = Callable[[AgentSetup], list[tuple[AgentHost, int]]]
"""It starts a host for agents on each of the cluster's other nodes, and gives each with its number of CPUs."""


class RolloutWorker:
    def __init__(self, plan: Plan, row_copies: Path, notify: Callable[[str], None]) -> None:
        """`row_copies` is a folder that lasts as long as the job."""
        self._row_copies = row_copies
        self._plan, self._notify, config = plan, notify, plan.config
        self._sharder, self._images = BatchSharder.of(plan), plan.images()
        self._algorithm = self._sharder.algorithm
        self._reviewer = Reviewer(self._algorithm, config, notify)
        self.session: Session | None = None
        """SFT and DPO have none, since they generate nothing."""
        self._judge: ServedJudge | None = None
        self._teacher: RemoteTeacher | None = None
        self._frozen: dict[str, FrozenServer] = {}

    async def start(
        self, owners: Mapping[ServerKey, ServerOwner], fence: Fence, other_hosts: OtherHosts, *, is_first: bool
    ) -> None:
        """Reads the prompts, and starts the rewards, agents and fleet. `owners` are those of the run's own servers."""
        plan, config, rollout = self._plan, self._plan.config, self._plan.config.rollout
        if config.run.profile:
            trace.begin()
        if not config.generates:
            return await asyncio.to_thread(self._read_prompts)
        # With one request at a time, timing can't change what is decoded together, and so can't change the bits.
        serial = config.run.deterministic and plan.layout.device == "cpu"
        at_once = 1 if serial else rollout.concurrency * rollout.samples
        limits = ServerLimits(at_once, config.run.hang_seconds, rollout.timeout_seconds)
        setup, env = RewardSetup.of(config), dict(os.environ)
        for role in plan.layout.frozen_sizes:
            self._frozen[role] = FrozenServer(role, owners[role], limits, self._notify)
        if url := config.teacher.url:
            self._teacher = RemoteTeacher(ServerInfo(url, os.environ.get(TEACHER_KEY, "")), limits, self._notify)
        if "judge" in self._frozen:
            self._judge = ServedJudge(plan.served_folders["judge"], self._frozen["judge"])
            await self._judge.start()
            setup = replace(setup, judge=config.judge.model_copy(update={"url": self._judge.url}))
            env[JUDGE_KEY] = self._judge.key
        rewards = RewardPool(setup, plan.user_code, env, self._notify)
        agents = await self._start_agents(other_hosts) if config.agents else None
        await asyncio.gather(asyncio.to_thread(self._read_prompts), rewards.start())
        name = config.algorithm.filter
        group_filter = LOADERS["algorithm.filter"](name, plan.user_code).function if name else None
        external = [ExternalOwner(ServerInfo(url, os.environ.get(SERVER_KEY, ""))) for url in rollout.urls]
        own = {key: owner for key, owner in owners.items() if isinstance(key, int)}
        fleet = Fleet(own or dict(enumerate(external)), limits, self._notify, first_start=is_first)
        sampler = Sampler(
            fleet, rewards, agents, group_filter, self._frozen["judge"].ready if self._judge else None, self._notify
        )
        self.session = Session(self._session_spec(), fleet, sampler, Journal(fence), self._notify)
        return None

    async def close(self) -> None:
        for part in filter(None, [self.session, self._judge, self._teacher, *self._frozen.values()]):
            await part.close()

    async def early_part(self, after: Position, layout: Layout, taken: early.Taken) -> tuple[Any, ...]:
        """Returns the groups of the batch's next part, and a Shard for each replica. At its end, all are None."""
        assert self.session
        parallel = layout.parallel

        def part(groups: list[Group]) -> list[Sample]:
            scored = ([each.sample for each in group if each.sample.reward is not None] for group in groups)
            return early.next_part(scored, taken, layout.token_budget * parallel.cp * parallel.pp * parallel.dp)

        if not (samples := part(await self.session.early_groups(after, lambda groups: bool(part(groups))))):
            return (None,) * (1 + parallel.dp)
        return early.checksums(samples), *await self._shard(samples, layout, continues=bool(taken))

    async def batch(self, after: Position, layout: Layout, taken: early.Taken) -> tuple[Any, ...]:
        """Returns (the cursors after this batch, its metrics), and a Shard of what isn't `taken` for each replica."""
        config = self._plan.config
        if self.session:
            drawn = await self.session.batch(after)
            if keep := config.rollout.keep:
                oldest = min(checkpoints.saved_steps(self._plan.folder.checkpoints), default=0)
                await asyncio.to_thread(self.session.journal.drop_up_to, min(oldest, after.step + 1 - keep))
        else:
            drawn = await asyncio.to_thread(conversations.batch, self._mixture, after)
        samples, metrics = self._reviewer.review(drawn, after, self._mixture)
        if config.rollout.max_staleness:
            metrics |= staleness(drawn, after.step)
        rest = early.last_part(samples, taken)
        shards = await self._shard(rest, layout, continues=len(rest) < len(samples))
        return (self._mixture.advanced(after.cursors, drawn), metrics), *shards

    async def evaluate(self, step: int) -> dict[str, Metrics]:
        assert self.session
        return {
            name: summarize(samples) | pass_at_k(samples) | self._dropped(name, samples)
            for name, samples in (await self.session.evaluate(step)).items()
        }

    async def held_out(self, name: str) -> tuple[list[Sample], Metrics]:
        """Returns a held-out set of SFT or DPO, whose loss the trainer then computes."""
        samples = await asyncio.to_thread(conversations.whole, self._prompts[name])
        return samples, self._dropped(name, samples)

    async def trace_events(self, since: float) -> list[trace.Event]:
        return trace.events("session", 2, since)

    def status(self) -> Facts:
        """Returns what the session's heartbeat shows to `tandem status`."""
        servers = self.session.fleet.servers if self.session else []
        versions = {each.client.server.url: str(each.version) for each in servers if each.state is ServerState.SERVING}
        for role, frozen in self._frozen.items():
            versions |= {each.client.server.url: f"of the {role}" for each in frozen.fleet.servers}
        return {"versions": versions, "attached": self._plan.config.rollout.urls}

    async def _shard(self, samples: list[Sample], layout: Layout, *, continues: bool) -> list[TrainingShard]:
        sharder = replace(self._sharder, parallel=layout.parallel, token_budget=layout.token_budget)
        with trace.span("shard"):
            return await asyncio.to_thread(sharder.shard, samples, continues=continues)

    def _read_prompts(self) -> None:
        plan, config = self._plan, self._plan.config
        tokenizer = Tokenizer(plan.model_folder, plan.chat.template, self._images)
        self._prompts = open_prompts(config, plan.data_files, tokenizer, plan.architecture, self._row_copies)
        for name, prompts in (sources := training_only(self._prompts)).items():
            identity = plan.learning["data.sources"][name]["data"] if name else plan.learning["data.train"]
            if prompts.rows.spool.identity != identity:
                raise RunError(f"{config.sources[name].data} has changed since the job started.")
        for prompts in self._prompts.values():
            threading.Thread(target=prompts.rows.spool.save_copy, daemon=True).start()
        weights = {name: each.weight for name, each in config.sources.items()}
        self._mixture = Mixture(sources, weights, config.rollout.prompts, config.run.seed, config.data.shuffle)

    async def _start_agents(self, other_hosts: OtherHosts) -> AgentPool:
        plan, config, rollout = self._plan, self._plan.config, self._plan.config.rollout
        setup = AgentSetup(
            *(config.agents, plan.user_code, plan.model_folder, plan.architecture),
            seconds=rollout.agent_seconds,
            gib=rollout.agent_gib,
            template=plan.chat.template,
            template_options=config.data.template_options,
            reward_key=config.reward.key,
            images_folder=plan.folder.images,
        )
        local = LocalHost(setup)
        hosts = spread([(local, num_cores()), *other_hosts(setup)], rollout.agent_workers)
        await (pool := AgentPool(local, hosts, rollout.agent_seconds, rollout.max_episodes, self._notify)).start()
        return pool

    def _session_spec(self) -> SessionSpec:
        config, rollout = self._plan.config, self._plan.config.rollout
        seeded = config.run.deterministic or self._plan.layout.engine == "embedded"

        def prompt_set(name: str, task: Task, prompts: Prompts, **how: Any) -> PromptSet:
            how |= {"seeded": seeded, "stop_tokens": prompts.stop_tokens, "stop": rollout.stop, "images": self._images}
            sampling = Sampling(task.max_tokens, task.temperature, shares_prefixes=not config.run.deterministic, **how)
            return PromptSet(prompts, task.samples, sampling, name, task.reward, task.agent, rollout.max_sequences)

        how: dict[str, Any] = {"top_p": rollout.top_p, "top_k": rollout.mask_size, "ignore_eos": rollout.ignore_eos}
        how |= {"with_mask": bool(rollout.mask_size), "with_routes": self._plan.layout.replays_routes}
        sources = {k: prompt_set(k, task, self._mixture.prompts[k], **how) for k, task in config.sources.items()}
        if teacher := self._frozen.get("teacher") or self._teacher:
            folder = self._plan.served_folders.get("teacher")
            ask = partial(
                with_teacher_logprobs, teacher, model=read_architecture(folder) if folder else None, images=self._images
            )
            sources = {name: replace(each, ask_teacher=ask) for name, each in sources.items()}
        how = {"top_p": config.eval.top_p, "top_k": config.eval.top_k}
        held_out = {k: prompt_set(k, task, self._prompts[k], **how) for k, task in config.eval_sets.items()}
        run, max_left_out = config.run, config.reward.max_left_out
        return SessionSpec(
            self._mixture, sources, held_out, rollout, self._algorithm, run.seed, run.steps, max_left_out
        )

    def _dropped(self, name: str, samples: list[Sample]) -> Metrics:
        return {"dropped_prompts": len(self._prompts[name]) - len({sample.group for sample in samples})}
