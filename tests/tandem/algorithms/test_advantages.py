import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from tandem.algorithms.advantages import (
    Scores,
    sample_advantages,
    shaped_reward,
    token_weights,
)
from tandem.algorithms.presets import PRESETS, Algorithm
from tandem.algorithms.schedule import learning_rate
from tandem.batch.sharder import split_updates
from tandem.config.schema import OptimizerConfig
from tandem.system.errors import RunError
from tests.tiny import sample

GRPO = Algorithm()


def advantages(groups, rewards, algorithm):
    samples = [sample(group, reward=reward) for group, reward in zip(groups, rewards, strict=True)]
    return sample_advantages(Scores.of(samples, algorithm), algorithm).tolist()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda group: group.rewards.mean(), r"a finite number for each sample. For the rewards \[1.0, 1.0\]"),
        (lambda group: group.rewards * np.inf, r"it returned \[inf, inf\]"),
        (lambda group: group.reward, r"failed.*no attribute 'reward'"),
    ],
)
def test_a_wrong_advantage_function_is_named(function, message):
    with pytest.raises(RunError, match=f"(?s)mine.py:f.*{message}"):
        advantages([0, 0], [1, 1], Algorithm(advantage="mine.py:f", plugins={"mine.py:f": function}))


def test_a_function_that_fails_once_is_called_again():
    divisors = iter([0, 1, 1])
    plugins = {"mine.py:f": lambda group: group.rewards * (2 / next(divisors))}
    assert advantages([0, 1], [1, 3], Algorithm(advantage="mine.py:f", plugins=plugins)) == [2, 6]


def test_groups_are_known_by_id():
    assert advantages([7, 9, 7], [1, 5, 3], GRPO) == pytest.approx([-0.7071, 0, 0.7071], abs=1e-4)


@pytest.mark.parametrize("name", sorted(PRESETS.keys() - {"sft", "dpo", "ppo", "distill"}))
@pytest.mark.parametrize(("size", "reward"), [(16, 0.7), (3, 0.1)])
def test_equal_rewards_give_exactly_zero(name, size, reward):
    algorithm = Algorithm(**PRESETS[name], max_tokens=99)
    assert not sample_advantages(Scores.of([sample(reward=reward)] * size, algorithm), algorithm).any()


def test_a_missing_reward_is_left_out():
    assert advantages([0, 0, 0], [1, None, 0], Algorithm(normalize="none")) == [0.5, 0, -0.5]
    assert advantages([0, 0, 0], [1, None, 0], Algorithm(normalize="none", baseline="others")) == [1, 0, -1]


def test_the_token_mean_is_over_the_whole_batch():
    samples = [sample(response=[3] * length, reward=0) for length in (1, 3)]
    assert np.repeat(token_weights(samples, Algorithm(average="token")), [1, 3]) @ [1, 0, 0, 0] == 0.25


@pytest.mark.parametrize("average", ["sample", "token"])
def test_a_tools_tokens_are_not_in_the_denominator(average):
    with_tool = sample(response=[3] * 4, reward=0, mask=np.array([1, 0, 0, 1], bool))
    assert token_weights([with_tool], Algorithm(average=average)) == [1 / 2]


@pytest.mark.parametrize(
    ("average", "expected"),
    [("sample", [1 / 4, 1 / 12, 0, 1 / 8, 1 / 8]), ("token", [1 / 8, 1 / 8, 0, 1 / 8, 1 / 8])],
)
def test_samples_without_advantage_count_in_the_denominator_and_failed_ones_do_not(average, expected):
    batch = [(0, 1, 1.0), (0, 3, 0.0), (0, 5, None), (1, 2, 1.0), (1, 2, 1.0)]
    samples = [sample(group, response=[3] * length, reward=reward) for group, length, reward in batch]
    assert token_weights(samples, Algorithm(average=average)) == pytest.approx(expected)


def test_the_overlong_penalty_grows_over_the_last_tokens():
    soft = Algorithm(overlong=0.2, max_tokens=20)
    assert [shaped_reward(sample(response=[3] * n, reward=1), soft) for n in (1, 16, 17, 20)] == [1, 1, 0.75, 0]


@given(st.lists(st.integers(0, 12), min_size=1).map(sorted), st.data())
def test_updates_share_out_whole_groups_evenly(groups, data):
    parts = split_updates([sample(group) for group in groups], data.draw(st.integers(1, len(set(groups)))))
    assert [each for part in parts for each in part] == list(range(len(groups)))
    sizes = [len({groups[each] for each in part}) for part in parts]
    assert sum(sizes) == len(set(groups))
    assert 1 <= min(sizes) >= max(sizes) - 1


@pytest.mark.parametrize("schedule", ["linear", "cosine"])
def test_the_rate_falls_as_transformers_lets_it(schedule):
    adam = torch.optim.AdamW([torch.zeros(1)], lr=0.5)
    curve = transformers.get_scheduler(schedule, adam, num_warmup_steps=4, num_training_steps=20).lr_lambdas[0]
    settings = OptimizerConfig(lr=0.5, schedule=schedule, warmup_steps=2, updates=2)
    ours = [learning_rate(settings, 10, step, update) for step in range(1, 11) for update in (0, 1)]
    assert ours[:4] == [0.125, 0.25, 0.375, 0.5]  # transformers wastes its first update on a rate of 0.
    assert ours[4:] == pytest.approx([0.5 * curve(done) for done in range(4, 20)])


def test_the_rate_stays_at_its_floor():
    settings = OptimizerConfig(lr=1, min_lr=0.2, schedule="linear", decay_steps=2)
    assert [learning_rate(settings, 99, step) for step in (1, 2, 3, 4)] == pytest.approx([1, 0.6, 0.2, 0.2])
