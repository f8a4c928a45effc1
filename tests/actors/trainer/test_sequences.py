"""Episodes of several sequences, against a gradient worked out turn by turn on transformers' model."""

import asyncio
from dataclasses import replace

import numpy as np
import pytest
import torch

from tandem.agents.talk import Talk
from tandem.sample import Reply
from tests import tiny
from tests.prompting import episode_of, prompts_of
from tests.training import gradients, make_trainer

pytestmark = pytest.mark.usefixtures("megatron")

REWARDS = [1.0, 0.0, 0.25, 3.0]


async def lead(talk, kind):
    """The episodes have 1, 2, 2 and 3 sequences."""
    await talk.generate()
    if kind >= 2:  # A sub-agent shares the first turn.
        (other := talk.branch()).add("user", "Check it.")
        await other.generate()
    talk.add("user", "Go on.")
    await talk.generate()
    if kind % 2:
        talk.messages = [{"role": "system", "content": "A summary."}, {"role": "user", "content": "Finish."}]
        await talk.generate()


@pytest.fixture
def episodes(tmp_path, qwen):
    """Returns a group's samples, and for each the context and the tokens of its turns, as a server saw them."""
    prompts, model = prompts_of([{"prompt": "A long question. " * 4}], tmp_path, qwen), tiny.load(qwen)
    generator, samples, turns = np.random.default_rng(0), [], []

    async def ask(context, *_):
        turns[-1].append(
            (context, tokens := np.int32([*generator.integers(40, 99, generator.integers(1, 7)), tiny.END]))
        )
        return Reply(tokens, {"logprobs": tiny.logprobs(model, context, tokens).detach().numpy()}, "stop", "1.0")

    for kind, reward in enumerate(REWARDS):
        turns.append([])
        asyncio.run(lead(talk := Talk(episode_of(prompts, ask)), kind))
        samples.append(replace(talk.as_sample(), reward=reward))
    assert [len(each.sequences) for each in samples] == [1, 2, 2, 3]
    return samples, turns


def grpo(logprobs, rewards):
    advantages = (rewards - rewards.mean()) / (rewards.std(ddof=1) + 1e-6)
    return -sum(a * each.mean() for a, each in zip(advantages, logprobs, strict=True)) / len(rewards)


def by_token(logprobs, rewards):
    terms = [a * each for a, each in zip(rewards - rewards.mean(), logprobs, strict=True)]
    return -torch.cat(terms).mean()


def rloo(logprobs, rewards):
    advantages = rewards - (rewards.sum() - rewards) / (len(rewards) - 1)
    return -sum(a * each.sum() for a, each in zip(advantages, logprobs, strict=True)) / len(rewards)


@pytest.mark.parametrize(
    ("formula", "algorithm", "budget"),
    [
        (grpo, {}, 2000),
        (grpo, {"name": "gspo"}, 1),
        (by_token, {"average": "token", "normalize": "none"}, 250),
        (rloo, {"name": "rloo", "kl": 0.5}, 250),
    ],
)
def test_an_episode_counts_once_and_each_of_its_tokens_once(formula, algorithm, budget, episodes, qwen, other_qwen):
    (samples, turns), model, rewards = episodes, tiny.load(qwen), np.array(REWARDS)
    logprobs = [torch.cat([tiny.logprobs(model, *turn) for turn in own]) for own in turns]
    trainer = make_trainer(qwen, budget=budget, algorithm=algorithm, clip_grad=1e9)
    if "kl" in algorithm:
        with trainer.frozen["reference"].on_device() as reference:
            reference.load_state_dict(make_trainer(other_qwen).policy.state_dict())
        other = tiny.load(other_qwen)
        theirs = [sum(tiny.logprobs(other, *turn).sum().item() for turn in own) for own in turns]
        rewards -= 0.5 * (np.array([each.sum().item() for each in logprobs]) - theirs)
    formula(logprobs, rewards).backward()

    metrics = trainer.train(samples, 1)
    expected, ours = tiny.gradients(model), gradients(trainer)
    for key, gradient in expected.items():
        torch.testing.assert_close(ours[key], gradient, rtol=0, atol=1e-4 * gradient.abs().max())
    assert (metrics["trained_samples"], metrics["logprob_gap"] < 1e-5) == (4, True)


@pytest.mark.parametrize(("budget", "most_copies"), [(2000, 1), (300, 3)])
def test_a_shared_prefix_is_computed_once_in_each_micro_batch(budget, most_copies, episodes, qwen):
    samples, turns = episodes
    fed = [[*context, *tokens[:-1]] for own in turns for context, tokens in own]
    distinct = len({tuple(each[:end]) for each in fed for end in range(1, len(each) + 1)})
    computed = make_trainer(qwen, budget=budget).train(samples, 1)["computed_tokens"]
    assert distinct <= computed <= distinct + (most_copies - 1) * len(turns[0][0][0])
