"""Groups and batches, from a server that follows a script."""

import asyncio
import itertools
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from actors.rollout.dynamic_sampling import DynamicSampler
from actors.rollout.episodes import TurnJournal
from actors.rollout.review.failures import FailureLimit
from actors.rollout.sampler import GroupToSample, PromptSet, Sampler
from actors.servers.client import Sampling
from tandem.algorithms.presets import Algorithm
from tandem.batch.statistics import pass_at_k
from tandem.rewards.pool import Scored
from tandem.run.checkpoints import Position
from tandem.run.fence import Fence
from tandem.run.turns import TurnFiles
from tandem.sample import Reply
from tandem.system.errors import RunError, summary_of
from tests.prompting import mixture_of, prompts_of, reviewer_of
from tests.tiny import sample


@pytest.fixture
def prompts(tmp_path, qwen):
    return prompts_of([{"prompt": "q"}], tmp_path, qwen)


def group_from(prompts, answer, stop=(), samples=1, turns=None, requests=None):
    """`answer` gets a context and its limit, and gives tokens and why they ended. `requests` gets the limits."""
    requests = [] if requests is None else requests

    async def generate(contexts, seeds, sampling, limits):
        requests.append(limits)
        replies = [await answer(context.tolist(), limit) for context, limit in zip(contexts, limits, strict=True)]
        return [
            Reply(np.array(each, np.int32), {"logprobs": -np.array(each, np.float32)}, why, "1.0")
            for each, why in replies
        ]

    async def score(group, name):
        return list(map(Scored, group))

    fleet = SimpleNamespace(generate=lambda step, request, *_: request(SimpleNamespace(generate=generate)))
    sampler, task = (
        Sampler(fleet, SimpleNamespace(score=score)),
        PromptSet(prompts, samples, Sampling(10, 1, stop=stop)),
    )
    return asyncio.run(sampler.groups(range(1), task, [GroupToSample(0, prompts[0], (0, 0), turns or TurnJournal())]))


def test_a_request_that_was_aborted_after_6_of_10_tokens_asks_for_4(prompts):
    asked = []

    async def answer(context, limit):
        asked.append((context[len(prompts[0].tokens) :], limit))
        return ([7] * 6, "abort") if len(asked) == 1 else ([8] * limit, "length")

    [(found, _)] = group_from(prompts, answer)
    assert asked == [([], 10), ([7] * 6, 4)]
    assert found.response_tokens.tolist() == (-found.logprobs).tolist() == [7] * 6 + [8] * 4
    assert found.finish_reason == "length"


def test_a_groups_interrupted_responses_go_on_in_one_request(prompts):
    script = [([5], "stop"), ([7] * 3, "abort"), ([], "abort"), ([], "abort"), ([], "abort")]
    script, requests = iter([*script, ([8] * 7, "abort"), ([9], "stop")]), []

    async def answer(context, limit):
        return next(script)

    group = group_from(prompts, answer, samples=3, requests=requests)
    assert requests == [[10, 10, 10], [7, 10], [7, 10]]
    found = [(each.response_tokens.tolist(), each.finish_reason) for each, _ in group]
    assert found == [([5], "stop"), ([7] * 3 + [8] * 7, "length"), ([9], "stop")]


def test_a_new_session_goes_on_from_what_came_back_at_the_last_sync(prompts, tmp_path):
    files, asked = TurnFiles(Fence.take(tmp_path)), []
    script = iter([([5], "stop"), ([7] * 3, "abort"), ([8] * 3, "abort"), None, ([9] * 4, "length")])

    async def answer(context, limit):
        asked.append(limit)
        await asyncio.sleep(0.01)
        return next(script) or 1 / 0

    async def append(*arguments):
        files.append(1, *arguments)

    with pytest.raises(ZeroDivisionError):
        group_from(prompts, answer, samples=2, turns=TurnJournal({}, append))
    group = group_from(prompts, answer, samples=2, turns=TurnJournal(files.read(1), append))
    assert asked == [10, 10, 7, 4, 4]
    assert [(-each.logprobs).tolist() for each, _ in group] == [[5], [7] * 3 + [8] * 3 + [9] * 4]


def test_a_stop_string_that_spans_an_abort_still_ends_the_response(prompts):
    parts = iter([("a<", "abort"), ("/b>c", "length")])

    async def answer(context, limit):
        text, why = next(parts)
        return prompts.template.encode(text), why

    [(found, _)] = group_from(prompts, answer, stop=("</b>",))
    assert (found.response, found.finish_reason, len(found.logprobs)) == ("a</b>", "stop", 5)


def batches(kinds, delays, wanted, algorithm, count=1):
    """A group's rewards differ if its kind is true, and fail if it is None."""

    async def make(group):
        for _ in range(delays[group % len(delays)]):
            await asyncio.sleep(0)
        kind = kinds[group % len(kinds)]
        rewards = [None, None] if kind is None else [0, int(kind)]
        return [Scored(sample(group, reward=each), "It failed." * (each is None)) for each in rewards]

    async def fill():
        filler, found = DynamicSampler(wanted, algorithm), []
        for _ in range(count):
            first = found[-1][-1].group + 1 if found else 0
            groups = await filler.fill(wanted, (partial(make, group) for group in itertools.count(first)), [])
            found.append([each.sample for group in groups for each in group])
        return found

    return asyncio.run(fill())


@given(
    kinds=st.lists(st.booleans(), min_size=1), delays=st.lists(st.integers(0, 9), min_size=1), wanted=st.integers(1, 6)
)
def test_dynamic_sampling_takes_the_first_groups_that_differ_however_long_each_takes(kinds, delays, wanted):
    first = 0
    for batch in batches(kinds, delays, wanted, Algorithm(dynamic_sampling=True, max_draws=3), count=3):
        differing = [group for group in range(first, first + 3 * wanted) if kinds[group % len(kinds)]]
        last = differing[wanted - 1] if len(differing) >= wanted else first + 3 * wanted - 1
        assert [each.group for each in batch[::2]] == list(range(first, last + 1))
        first = last + 1


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_batch_on_which_every_reward_fails_is_an_error(dynamic):
    with pytest.raises(RunError, match="failed on all 6 samples"):
        batches([None], [0], 3, Algorithm(dynamic_sampling=dynamic))


def test_the_trainer_gets_the_groups_that_differ_and_the_figures_are_of_all(prompts):
    [drawn], told = batches([False, True, None], [0], 2, algorithm := Algorithm(dynamic_sampling=True)), []
    samples, metrics = reviewer_of(algorithm, 2, told.append).review(drawn[2:], Position(), mixture_of(prompts))
    assert [each.group for each in samples] == [1, 1, 4, 4]
    assert (
        metrics.items() >= {"reward": 2 / 6, "filtered_groups": 2, "reward_failures": 2, "dropped_prompts": 1}.items()
    )
    assert [text.partition(" so far")[0] for text in told] == ["Dropped 1 prompt"]


def test_whole_batches_of_zero_are_warned_of_with_a_response(prompts):
    reviewer = reviewer_of(Algorithm(), 1, (told := []).append)
    for step in range(5):
        texts = ["It is 4, I think."] * 2
        batch = [sample(step, text=text, reward=float("</think>" in text)) for text in texts]
        reviewer.review(batch, Position(step, {"": step}), mixture_of(prompts))
    assert [text.startswith("WARNING") and "'It is 4, I think.'" in text for text in told] == [True] * 3
    assert "4 whole batches in a row scored 0" in told[-1]


@given(st.lists(st.lists(st.booleans(), min_size=5, max_size=5), min_size=1, max_size=4))
def test_pass_at_k_is_the_mean_over_all_choices_of_k(groups):
    samples = [sample(n, reward=0, parts={"accuracy": right}) for n, group in enumerate(groups) for right in group]
    chosen = {k: [any(each) for group in groups for each in itertools.combinations(group, k)] for k in (1, 2, 4, 5)}
    assert pass_at_k(samples) == pytest.approx({f"pass@{k}": np.mean(each) for k, each in chosen.items()})


def test_a_reward_that_keeps_failing_on_most_samples_stops_the_run():
    def batch(num_failed):
        failed = [Scored(sample(reward=None), "Traceback:\n  here\nKeyError: 'x'")] * num_failed
        return [[Scored(sample(reward=1))] * (64 - num_failed), failed]

    limit = FailureLimit(0.75)
    for num_failed in (63, 63, 48, 49, 63):
        limit.check(batch(num_failed))
    with pytest.raises(RunError, match="The reward failed on 63 of 64 samples") as raised:
        limit.check(batch(63))
    assert summary_of(raised.value).endswith("': KeyError: 'x'")


def test_groups_with_one_scored_sample_are_not_taken_for_equal_rewards(prompts):
    reviewer = reviewer_of(Algorithm(), 1, (told := []).append)
    for step in range(3):
        batch = [sample(step, reward=each) for each in (1, None)]
        reviewer.review(batch, Position(step, {"": step}), mixture_of(prompts))
    assert told == []


def test_a_filter_that_raises_costs_its_group():
    sampler = Sampler(None, None, group_filter=lambda group: 1 / group[0].reward)
    lost, kept = (asyncio.run(sampler.filtered([Scored(sample(reward=each))] * 2)) for each in (0, 1))
    assert [(each.sample.reward, "ZeroDivisionError" in each.failure) for each in lost] == [(None, True)] * 2
    assert [(each.sample.reward, each.failure) for each in kept] == [(1, None)] * 2
