"""Tries a user's advantage and loss functions on a made-up batch. The driver runs this file in a process of its own.

It reads a pickled request on standard input. It writes its findings as JSON to standard output.
"""

import json
import os
import pickle
import sys
from collections.abc import Iterator

import numpy as np

from tandem.algorithms.advantages import Scores, sample_advantages
from tandem.algorithms.loss import TrainedTokens, token_losses
from tandem.algorithms.presets import Algorithm
from tandem.columns import LOGPROBS, TEACHER_LOGPROBS
from tandem.system.errors import RunError, TandemError

GROUPS, LENGTHS = np.array([0, 0, 0, 1, 1]), np.array([5, 1, 9, 3, 7])
REWARDS = np.array([1, 0, 0.5, 1, 1])
"""The second group's rewards are equal, which is where a division by their deviation fails."""


def try_out(algorithm: Algorithm, samples_per_group: int) -> Iterator[str]:
    """Raises RunError for a function that can't work, and yields a warning for one that may not."""
    if algorithm.advantage in algorithm.plugins:
        rewards = np.concatenate([np.resize(REWARDS[group == GROUPS], samples_per_group) for group in (0, 1)])
        groups = np.repeat([0, 1], samples_per_group)
        sample_advantages(Scores(groups, rewards, np.resize(LENGTHS, len(groups))), algorithm)
    if algorithm.loss not in algorithm.plugins:
        return
    whole, apart = _gradient(algorithm, [0, 1]), np.concatenate([_gradient(algorithm, [each]) for each in (0, 1)])
    _gradient(algorithm, [])
    if not np.isfinite(whole).all():
        raise RunError(f"algorithm.loss {algorithm.loss} has a loss or a gradient that is not finite.")
    if not np.allclose(whole, apart, rtol=1e-4, atol=1e-6):
        yield (
            f"WARNING: In algorithm.loss {algorithm.loss}, a token's loss depends on which other samples share its "
            "micro-batch, so the result changes with the layout. Use tokens.sum_by_sample in place of a sum or a mean."
        )


def _gradient(algorithm: Algorithm, groups: list[int]) -> np.ndarray:
    """Returns each token's loss and gradient, for a micro-batch of these groups."""
    import torch

    generator, owners = torch.Generator().manual_seed(0), np.repeat(np.arange(len(LENGTHS)), LENGTHS)
    here = torch.from_numpy(np.isin(GROUPS[owners], groups))
    sample, length = (torch.from_numpy(each)[here] for each in (owners, LENGTHS[owners]))

    def noise() -> torch.Tensor:
        return torch.randn(len(owners), generator=generator)[here]

    def sum_by_sample(values: torch.Tensor) -> torch.Tensor:
        return values.new_zeros(len(LENGTHS)).index_add_(0, sample, values.detach())[sample]

    names = [LOGPROBS, *["reference_logprobs"] * algorithm.has_reference, *[TEACHER_LOGPROBS] * bool(algorithm.distill)]
    logprobs = -0.5 - noise().abs()
    columns = {name: logprobs + 0.1 * noise() for name in names}
    columns |= {name: noise() for name in ("values", "returns") if algorithm.has_critic}
    old, advantages = logprobs + 0.1 * noise(), torch.tensor([1.0, -1, 0, 1, -1])[sample]
    entropy = -logprobs.requires_grad_() if algorithm.entropy else None
    tokens = TrainedTokens(
        logprobs.requires_grad_(), old, advantages, length, sum_by_sample, columns, algorithm, entropy
    )
    try:
        losses, _ = token_losses(tokens)
        [gradient] = torch.autograd.grad(losses.sum(), logprobs)
    except RuntimeError as error:
        size = f"{len(logprobs)} tokens" if groups else "no tokens, as an idle rank has"
        raise RunError(f"algorithm.loss {algorithm.loss} failed on a micro-batch of {size}: {error}") from None
    return torch.stack([losses.detach(), gradient], dim=1).numpy()


def main() -> None:
    findings = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # The user's code may print.
    settings, max_tokens, samples_per_group, code = pickle.load(sys.stdin.buffer)
    with findings:
        try:
            json.dump(
                {"warnings": list(try_out(Algorithm.of(settings, max_tokens, code), samples_per_group))}, findings
            )
        except TandemError as error:
            json.dump({"error": str(error)}, findings)


if __name__ == "__main__":
    main()
