import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tandem.algorithms.gae import generalized_advantages, value_losses
from tandem.algorithms.presets import Algorithm


@given(st.lists(st.integers(0, 5), max_size=5), st.floats(0.1, 1))
def test_with_a_lambda_of_1_an_advantage_is_the_discounted_return_minus_the_value(lengths, gamma):
    generator, bounds = np.random.default_rng(0), np.cumsum([0, *lengths])
    rewards, (values, costs) = generator.random(len(lengths)), generator.random((2, bounds[-1]), np.float32)
    expected = [
        reward * gamma ** (end - 1 - at) - sum(costs[n] * gamma ** (n - at) for n in range(at, end)) - values[at]
        for reward, start, end in zip(rewards, bounds, bounds[1:], strict=False)
        for at in range(start, end)
    ]
    found = generalized_advantages(rewards, bounds, values, costs, Algorithm(gamma=gamma, lam=1))
    assert found.tolist() == pytest.approx(expected, abs=1e-5)


def test_a_value_that_has_moved_far_towards_its_return_has_no_gradient():
    values = torch.tensor([0.1, 0.5, -0.5], requires_grad=True)
    (losses := value_losses(values, torch.zeros(3), torch.ones(3), clip=0.2)).sum().backward()
    assert losses.tolist() == pytest.approx([0.405, 0.32, 1.125])
    assert values.grad.tolist() == pytest.approx([-0.9, 0, -1.5])
