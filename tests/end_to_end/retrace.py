import copy

import numpy as np
import pytest
import torch

from tandem.run.journal import read_batch
from tests import tiny
from tests.commands import steps_of


def check_transformers_retraces(run_dir, start, num_steps=6, staleness=0):
    """From its journal, with the settings of `make_task`."""
    model, weights = tiny.load(start), []
    adam = torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0)
    lines = {line["step"]: line for line in steps_of(run_dir)}
    assert list(lines) == list(range(1, num_steps + 1))
    for step, line in lines.items():
        samples = read_batch(run_dir / "rollouts", step)
        weights.append(copy.deepcopy(model))
        for each in samples:
            expected = np.zeros(len(each.logprobs))
            for first, version in each.versions:  # Each token has the log-prob of the weights that it names.
                trained = int(version.partition(".")[2])
                assert step - 1 - staleness <= trained < step
                theirs = tiny.logprobs(weights[trained], each.prompt_tokens, each.response_tokens, 0.7)
                expected[first:] = theirs[first:].detach()
            assert each.logprobs.tolist() == pytest.approx(expected.tolist(), abs=1e-3)
            assert each.reward == (each.response_tokens % 2 == 0).mean()
        adam.zero_grad()
        tiny.grpo_loss(model, samples, 0.7, tis=2 if staleness else None).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1).item()
        adam.step()
        assert line["grad_norm"] == pytest.approx(norm, rel=1e-3)
        assert (line["logprob_gap"] < 1e-4) == (not line.get("max_staleness"))
        assert line["reward"] == pytest.approx(sum(each.reward for each in samples) / 8)
        assert line["response_tokens"] == sum(len(each.response_tokens) for each in samples)

    first, trained = tiny.load(start), tiny.load(run_dir / "hf")
    vectors = [torch.nn.utils.parameters_to_vector(each.parameters()) for each in (first, trained, model)]
    assert (vectors[1] - vectors[2]).norm() < 0.02 * (vectors[2] - vectors[0]).norm()
    stale = tiny.logprobs(first, each.prompt_tokens, each.response_tokens, 0.7).detach().numpy()
    assert abs(stale - each.logprobs).mean() > 0.01  # So a server that kept its first weights would have shown.
