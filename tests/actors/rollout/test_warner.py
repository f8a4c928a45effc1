"""Each warning is provoked in every way that we know, and has to name that way."""

from contextlib import suppress
from dataclasses import replace

import pytest

from tandem.agents.episode import OutOfTokens
from tandem.agents.talk import Talk
from tandem.algorithms.presets import Algorithm
from tandem.data.order import Mixture
from tandem.run.checkpoints import Position
from tandem.sample import FAILED
from tests import tiny
from tests.episodes import scripted_model
from tests.prompting import episode_of, mixture_of, prompts_of, reviewer_of

MUTED = "--run.mute=equal_rewards,cut_off"


def warnings_of(reward, *flags, algorithm=None, same=0, length=8, parts=None, **fields):
    """Over three batches of three groups of two. With `same`, a group's responses are that many equal tokens."""

    def sample(group, place):
        tokens, own = [7] * same or [place] * length, reward(group, place)
        own_parts = {"accuracy": float((own or 0) >= 1)} | (parts or {})
        return tiny.sample(group, response=tokens, reward=own, parts=own_parts, **{"text": "words"} | fields)

    return told_of([sample(group, place) for group in range(3) for place in (0, 1)], flags, algorithm)


def told_of(drawn, flags, algorithm=None):
    reviewer = reviewer_of(algorithm or Algorithm(), 3, (told := []).append, "--rollout.max_tokens=8", *flags)
    for step in range(3):
        reviewer.review(drawn, Position(step), Mixture({}, {drawn[0].source: 1}, 3, 0, False))
    return told


def zero(*_):
    return 0.0


def by_prompt(group, _):
    return group % 2


def by_response(_, place):
    return place


@pytest.mark.parametrize(
    ("reward", "flags", "case", "cause"),
    [
        (zero, [], {}, "The task may be too hard, or the reward may want a form"),
        (zero, [], {"parts": {FAILED: 1}}, "they got reward.on_failure"),
        (zero, ["--reward.weight=0"], {}, "reward.weight is 0"),
        (
            zero,
            [],
            {"finish_reason": "length"},
            "100% of the responses were cut off. rollout.max_tokens (8) is too low",
        ),
        (zero, [], {"text": " "}, "All responses are empty"),
        (lambda *_: 1.0, [], {}, "the task is solved"),
        (lambda *_: 0.5, [], {}, "All samples scored 0.5: the task is too hard"),
        (lambda *_: 0.5, [], {"parts": {FAILED: 1}}, "they got reward.on_failure"),
        (lambda group, _: group / 4, [], {}, "differs between prompts and not between responses"),
        (by_prompt, [], {}, "always solved or never"),
        (by_prompt, [], {"same": 8}, "all the same: the model has collapsed"),
        (by_prompt, [], {"same": 2}, "all the same: they are too short to differ, or the model"),
        (
            by_prompt,
            ["--rollout.temperature=0.1"],
            {"same": 8},
            "all the same: rollout.temperature is too low, or the model",
        ),
        (by_prompt, ["--rollout.top_p=0.1"], {"same": 8}, "all the same: rollout.top_p or"),
        (by_response, [], {"finish_reason": "length"}, "rollout.max_tokens (8) is too low"),
        (by_response, [], {"finish_reason": "length", "length": 5}, "own limit on a turn's tokens"),
    ],
)
def test_a_warning_names_its_cause_and_can_be_muted(reward, flags, case, cause):
    assert cause in warnings_of(reward, *flags, **case)[0]
    assert warnings_of(reward, *flags, MUTED, **case) == []


def test_short_responses_that_used_to_differ_have_collapsed():
    reviewer = reviewer_of(Algorithm(), 2, (told := []).append)
    for step in range(4):
        drawn = [tiny.sample(n // 2, response=[n * (not step)], reward=n // 2) for n in range(4)]
        reviewer.review(drawn, Position(step), mixture_of(None))
    assert "all the same: the model has collapsed" in told[-1]


def test_a_healthy_batch_has_no_warning():
    assert warnings_of(by_response) == []


def test_a_source_with_its_own_limit_is_named():
    flags = [
        "--data.train=builtin:lookup",
        "--run.mute=gap",
        "--data.sources.a=a.jsonl",
        "--data.sources.a.max_tokens=5",
    ]
    [told] = warnings_of(by_response, *flags, source="a", finish_reason="length", length=5)
    assert "data.sources.a.max_tokens (5) is too low" in told


@pytest.mark.parametrize(
    ("reward", "flags", "cause"),
    [
        (by_prompt, [], "always solved or never"),
        (lambda _, place: place or None, [], "In 3, the reward or the agent failed"),
        (by_prompt, ["--algorithm.filter=mine.py:keep"], "algorithm.filter refuses too many"),
    ],
)
def test_dynamic_sampling_says_why_it_ran_out_of_draws(reward, flags, cause):
    assert cause in warnings_of(reward, MUTED, *flags, algorithm=Algorithm(dynamic_sampling=True))[0]


async def short_turn(talk):
    await talk.generate(3)


async def long_turns(talk):
    while True:
        await talk.generate()
        talk.add("user", "more")


async def long_result(talk):
    await talk.generate()
    talk.add("user", "word " * 100)
    await talk.generate()


async def new_histories(talk):
    for number in range(9):
        await talk.episode.sample([{"role": "user", "content": str(number)}], [])
        await talk.generate()
        talk.add("user", "more")


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("agent", "size", "context", "cause"),
    [
        (short_turn, 20, 4096, "The agent's own limit on a turn's tokens"),
        (long_turns, 100, 4096, "rollout.max_tokens (8) is too low"),
        (long_result, 20, 4096, "Tools' results and other messages took most of rollout.max_tokens"),
        (long_turns, 100, 200, "have filled data.max_tokens or the model's context"),
        (new_histories, 1, 4096, "have reached rollout.max_sequences"),
    ],
)
async def test_an_episode_that_is_cut_off_names_the_limit_that_it_met(agent, size, context, cause, tmp_path, qwen):
    prompts = prompts_of([{"prompt": "q"}], tmp_path, qwen, context=context)
    talk = Talk(episode_of(prompts, scripted_model(prompts, lambda _: "x" * size, []), 300, max_sequences=3))
    with suppress(OutOfTokens):
        await agent(talk)
    [told] = told_of([replace(talk.as_sample(), reward=each) for each in (0, 1)], [])
    assert cause in told
