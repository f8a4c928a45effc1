import pytest

from tandem.algorithms.grpo import advantages, token_weights
from tandem.config.schema import AlgorithmConfig
from tests.tiny import sample


def test_groups_are_known_by_id():
    assert advantages([7, 9, 7], [1, 5, 3]) == pytest.approx([-0.7071, 0, 0.7071], abs=1e-4)


def test_equal_rewards_give_exactly_zero():
    assert advantages([0] * 16, [0.7] * 16) == [0] * 16
    assert advantages([0] * 3, [0.1] * 3) == [0] * 3


def test_a_missing_reward_is_left_out():
    first, missing, last = advantages([0, 0, 0], [1, None, 0])
    assert (first, last, missing) == (pytest.approx(0.7071, abs=1e-4), pytest.approx(-0.7071, abs=1e-4), None)


@pytest.mark.parametrize(("average", "expected"), [("sample", [1 / 4, -1 / 12]), ("token", [1 / 8, -1 / 8])])
def test_skipped_samples_count_in_the_denominator_and_failed_ones_do_not(average, expected):
    batch = [(0, 1, 1.0), (0, 3, 0.0), (0, 5, None), (1, 2, 1.0), (1, 2, 1.0)]
    samples = [sample(group, response=[3] * length, reward=reward) for group, length, reward in batch]
    weights = token_weights(samples, AlgorithmConfig(average=average))
    assert weights == pytest.approx([0.7071 * value for value in expected] + [0, 0, 0], abs=1e-4)
