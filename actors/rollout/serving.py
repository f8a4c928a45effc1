"""The job's handle on what outlives it: the servers' keepers and the session, as detached Ray actors."""

import os
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup

from actors import placement
from actors.node import enter_node
from actors.placement import Names, end_actor, find_actor, results
from actors.rollout.client import ServerClient, ServerInfo
from actors.rollout.keeper import Keeper, serving_settings
from actors.rollout.session import Session, Task
from actors.rollout.warden import free_servers
from actors.weights.link import Link
from tandem.data.prompts import Prompt, Renderer
from tandem.data.rows import read_rows
from tandem.errors import RunError
from tandem.messages import say
from tandem.models.tokenizer import Tokenizer
from tandem.plan import Plan
from tandem.rewards.pool import RewardPool
from tandem.run.journal import Journal
from tandem.run.metrics import Metrics, summarize
from tandem.sample import Sample


@dataclass(frozen=True)
class Batch:
    samples: ray.ObjectRef
    """They go from the session to the ranks without passing through the job."""
    metrics: Metrics


class Rollout:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._names = plan, Names.of(plan)
        self._timeout = plan.config.rollout.timeout_seconds
        self.session: Any = None
        self.servers: list[ServerInfo] = []

    def drain(self) -> None:
        """Lets an earlier job's session finish its batch, and ends it: its code and settings are that job's."""
        if earlier := find_actor(self._names.session):
            with suppress(RunError):  # If it is dead or stuck, its batch is generated again.
                results([earlier.close.remote()], "finishing the last attempt's batch", self._timeout)
            end_actor(self._names.session)

    def drop_unfit_servers(self) -> None:
        """Frees an earlier job's servers if their settings aren't this one's."""
        keeper = find_actor(self._names.keeper(0))
        with suppress(RunError):
            if keeper and results([keeper.settings.remote()], "asking a keeper", 60) == [serving_settings(self._plan)]:
                say("Attaching to the servers that are still running.")
                return
        if keeper:
            say("The servers' settings have changed: restarting them.")
            self.drain()
        free_servers(self._names)

    def start_servers(self, group: PlacementGroup) -> None:
        plan, names = self._plan, self._names
        detached = {"lifetime": "detached", "get_if_exists": True}
        keepers = [
            ray.remote(Keeper)
            .options(name=names.keeper(index), **detached, **placement.options(plan, group, index))
            .remote(index, serving_settings(plan))
            for index in range(plan.layout.num_servers)
        ]
        calls = [keeper.ensure_server.remote(plan) for keeper in keepers]
        self.servers = results(calls, "starting the servers", self._timeout)

    def start_session(self) -> int:
        """Returns its process id."""
        options = placement.options(self._plan) | {"name": self._names.session, "lifetime": "detached"}
        self.session = ray.remote(SessionActor).options(**options).remote()
        [(pid, notes)] = results(
            [self.session.start.remote(self._plan, self.servers)], "reading prompts", self._timeout
        )
        for note in notes:
            say(note)
        return pid

    def batch(self, step: int) -> Batch:
        samples, metrics = self.session.batch.options(num_returns=2).remote(step)
        return Batch(samples, *results([metrics], f"generating batch {step}", self._timeout))

    def evaluate(self) -> Metrics:
        return results([self.session.evaluate.remote()], "evaluating", self._timeout)[0]


class SessionActor:
    """Carries calls to a Session."""

    async def start(self, plan: Plan, servers: list[ServerInfo]) -> tuple[int, list[str]]:
        enter_node(plan, "session", uses_torch=False)
        config, notes = plan.config, []
        renderer = Renderer(
            Tokenizer(plan.model_folder), plan.architecture, config.data.chat_template, config.rollout.max_tokens
        )

        def load(source: str | None) -> list[Prompt]:
            rows = read_rows(source, config.data) if source else []
            prompts = renderer.render_all(rows) if rows else []
            if dropped := len(rows) - len(prompts):
                notes.append(
                    f"Dropped {dropped} of {len(rows)} prompts of {source}: with a response they exceed the context."
                )
            return prompts

        task = Task(
            train=load(config.data.train),
            held_out=load(config.data.eval),
            tokenizer=renderer.tokenizer,
            rollout=config.rollout,
            seed=config.run.seed,
            shuffle=config.data.shuffle,
            deterministic=config.run.deterministic,
        )
        rewards = RewardPool(config.reward)
        await rewards.start()
        clients = [ServerClient(server, config.rollout.timeout_seconds) for server in servers]
        self._session = Session(task, clients, rewards, Journal(plan.folder.rollouts))
        return os.getpid(), notes

    async def join(self, link: Link) -> None:
        await self._session.join(link)

    async def receive_weights(self, link: Link, attempt: int, step: int) -> None:
        await self._session.receive_weights(link, attempt, step)

    async def batch(self, step: int) -> tuple[list[Sample], Metrics]:
        samples = await self._session.batch(step)
        return samples, summarize(samples)

    async def evaluate(self) -> Metrics:
        return summarize(await self._session.evaluate())

    async def close(self) -> None:
        await self._session.close()
