"""Runs real agents in real workers, with no Ray, on a model that a test scripts in text."""

import asyncio
import inspect
from contextlib import asynccontextmanager
from types import SimpleNamespace

import numpy as np

from actors.agents.host import LocalHost
from actors.agents.pool import AgentPool
from actors.agents.protocol import AgentSetup
from actors.rollout.episodes import TurnJournal
from actors.rollout.sampler import GroupToSample, PromptSet, Sampler
from actors.servers.client import Sampling
from tandem.config.task import RewardConfig
from tandem.plugins import UserCode
from tandem.rewards.pool import RewardPool
from tandem.rewards.worker import RewardSetup
from tandem.sample import Reply


def scripted_model(prompts, answer, asked):
    """Returns an `Episode.ask`. `answer` maps the context's text to the reply's, and `asked` collects the contexts."""
    vocabulary = prompts.template.tokenizer._vocabulary
    decode = vocabulary.decoder(set())

    async def ask(context, max_tokens, stop=(), _num_fed=0):
        asked.append(text := decode(context.tolist()))
        reply = await found if inspect.isawaitable(found := answer(text)) else found
        tokens = [*vocabulary.encode(reply, add_special=False), prompts.template.end_of_turn]
        kept = np.array(tokens[:max_tokens], np.int32)
        whole = Reply(
            kept, {"logprobs": -kept.astype(np.float32)}, "length" if len(tokens) > max_tokens else "stop", "1.0"
        )
        return whole.until(lambda tokens: any(each in decode(tokens) for each in stop))

    return ask


@asynccontextmanager
async def running_agents(prompts, agents, answer, *, seconds=60, gib=None, workers=1, hosts=(), reward=None):
    """Yields an object whose `run(agent, rows)` returns each episode's Scored. The reward is the agent's by default."""
    tokenizer, asked, told = prompts.template.tokenizer, [], []
    code, ask = UserCode(tokenizer.folder), scripted_model(prompts, answer, asked)
    local = LocalHost(AgentSetup(agents, code, tokenizer.folder, prompts.model, seconds, gib, tokenizer.template))
    pool = AgentPool(local, hosts or [local] * workers, seconds, 4096, told.append)
    reward = reward or RewardConfig(name="from_agent", workers=1)
    rewards = RewardPool(RewardSetup([reward.name], reward), code)

    async def generate(contexts, seeds, sampling, limits):
        return [await ask(contexts[0], sampling.max_tokens, sampling.stop)]

    fleet = SimpleNamespace(generate=lambda steps, request, *_: request(SimpleNamespace(generate=generate)))
    sampler = Sampler(fleet, rewards, pool, notify=told.append)

    async def run(agent, rows=None, samples=1, max_tokens=1000, turns=None):
        task = PromptSet(prompts, samples, Sampling(max_tokens, 1), agent=agent, max_sequences=8)
        rows = range(len(prompts)) if rows is None else rows
        requests = [GroupToSample(row, prompts[row], (0, 0), turns or TurnJournal()) for row in rows]
        async with asyncio.timeout(100):
            return await sampler.groups(range(1), task, requests)

    try:
        await asyncio.gather(pool.start(), rewards.start())
        yield SimpleNamespace(run=run, asked=asked, told=told, local=local)
    finally:
        await sampler.close()
