"""Turns prompts into scored, journalled batches. It holds nothing that the journal can't rebuild."""

import asyncio
import dataclasses
import sys
from collections.abc import Coroutine, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from actors.rollout.client import ServerClient
from actors.weights.link import Link
from tandem.config.schema import RolloutConfig
from tandem.data.order import draws, sample_seed
from tandem.data.prompts import Prompt
from tandem.errors import RunError
from tandem.models.tokenizer import Tokenizer
from tandem.rewards.pool import RewardError, RewardPool
from tandem.run.journal import Journal
from tandem.sample import Sample

T = TypeVar("T")

REQUESTS_PER_SERVER = 64
EVAL_PROMPTS_PER_REQUEST = 32


@dataclass(frozen=True)
class Task:
    """What to ask the servers, and how."""

    train: Sequence[Prompt]
    held_out: Sequence[Prompt]
    tokenizer: Tokenizer
    rollout: RolloutConfig
    seed: int
    shuffle: bool
    deterministic: bool


@dataclass(frozen=True)
class Order:
    """One sample to generate."""

    group: int
    prompt: Prompt
    seed: int


class Session:
    def __init__(self, task: Task, servers: Sequence[ServerClient], rewards: RewardPool, journal: Journal) -> None:
        self._task, self._servers, self._rewards, self._journal = task, servers, rewards, journal
        # A server takes its next request when it has finished one, so a slow one gets fewer. With one at a
        # time, timing can't change what is decoded together, and so can't change the bits.
        self._slots: asyncio.Queue[ServerClient] = asyncio.Queue()
        for server in list(servers) * (1 if task.deterministic else REQUESTS_PER_SERVER):
            self._slots.put_nowait(server)
        self._busy = asyncio.Lock()
        self._served: tuple[int, str] | None = None  # step and version; None while the weights are unknown or mixed

    async def join(self, link: Link) -> None:
        async with self._busy:
            size = len(self._servers) + 1
            await _all(server.join(link, rank, size) for rank, server in enumerate(self._servers, start=1))

    async def receive_weights(self, link: Link, attempt: int, step: int) -> None:
        async with self._busy:
            self._served, version = None, f"{attempt}.{step}"
            await _all(server.receive_weights(link, version) for server in self._servers)
            self._served = step, version

    async def batch(self, step: int) -> list[Sample]:
        """From the journal if it is there. Otherwise it is generated, and on disk before anyone sees it."""
        async with self._busy:
            if step in self._journal:
                return await asyncio.to_thread(self._journal.read, step)
            if self._served is None or self._served[0] != step - 1:
                raise RunError(f"Batch {step} is not in the journal, and the servers don't hold step {step - 1}.")
            task = self._task
            groups = []
            for draw in draws(step, task.rollout.prompts, len(task.train), task.seed, task.shuffle):
                prompt = task.train[draw.index]
                seeds = (sample_seed(task.seed, draw.epoch, prompt.row.index, n) for n in range(task.rollout.samples))
                groups.append([Order(draw.group, prompt, seed) for seed in seeds])
            samples = await self._collect(groups, task.rollout.temperature)
            await asyncio.to_thread(self._journal.write, step, samples)
            return samples

    async def evaluate(self) -> list[Sample]:
        """One greedy response to each held-out prompt."""
        async with self._busy:
            orders = [Order(number, prompt, seed=0) for number, prompt in enumerate(self._task.held_out)]
            size = EVAL_PROMPTS_PER_REQUEST
            return await self._collect([orders[at : at + size] for at in range(0, len(orders), size)], temperature=0)

    async def close(self) -> None:
        """Waits for the batch in flight to reach the journal."""
        async with self._busy:
            await self._rewards.close()
            await _all(server.close() for server in self._servers)

    async def _collect(self, requests: list[list[Order]], temperature: float) -> list[Sample]:
        failures: list[str] = []

        async def score(sample: Sample) -> Sample:
            try:
                return dataclasses.replace(sample, reward=await self._rewards.score(sample))
            except RewardError as error:
                failures.append(f"row {sample.row}, with the response {sample.response[:200]!r}:\n{error}")
                print(f"The reward failed on {failures[-1]}", file=sys.stderr)
                return sample

        async def generate_and_score(orders: list[Order]) -> list[Sample]:
            return await _all(map(score, await self._generate(orders, temperature)))

        samples = [sample for part in await _all(map(generate_and_score, requests)) for sample in part]
        if len(failures) == len(samples):
            raise RunError(f"The reward failed on all {len(samples)} samples. The first was {failures[0]}")
        return samples

    async def _generate(self, orders: list[Order], temperature: float) -> list[Sample]:
        prompts, seeds = [order.prompt.tokens for order in orders], [order.seed for order in orders]
        server = await self._slots.get()
        try:
            replies = await server.generate(prompts, seeds, self._task.rollout.max_tokens, temperature)
        finally:
            self._slots.put_nowait(server)
        expected = self._served[1] if self._served else None
        if other := {reply.weight_version for reply in replies} - {expected}:
            raise RunError(f"The server at {server.server.url} sampled from weights {other.pop()}, not {expected}.")
        return [
            Sample(
                group=order.group,
                row=order.prompt.row.index,
                prompt=order.prompt.text,
                prompt_tokens=order.prompt.tokens,
                response=self._task.tokenizer.decode(reply.tokens.tolist()),
                response_tokens=reply.tokens,
                logprobs=reply.logprobs,
                finish_reason=reply.finish_reason,
                weight_version=reply.weight_version,
                label=order.prompt.row.label,
                metadata=order.prompt.row.metadata,
            )
            for order, reply in zip(orders, replies, strict=True)
        ]


async def _all(coroutines: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Their results in order. The first error cancels the rest, and is raised as itself."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(coroutine) for coroutine in coroutines]
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [task.result() for task in tasks]
