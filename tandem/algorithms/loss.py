"""The loss of each token. It works on torch's tensors without importing torch, which the driver must not."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tandem.algorithms.presets import Algorithm

if TYPE_CHECKING:
    from torch import Tensor

MAX_LOG_RATIO = 20
"""Far outside any clip. Beyond it, exp() soon overflows, and a clipped token's gradient would be 0 times infinity."""


@dataclass(frozen=True)
class Tokens:
    """What is known of each trained token."""

    logprobs: "Tensor"
    old: "Tensor"
    """By the trainer, before the step's first update."""
    served: "Tensor"
    advantages: "Tensor"
    lengths: "Tensor"
    """Of its sample."""
    sum_by_sample: Callable[["Tensor"], "Tensor"]
    """Gives each token the sum over its sample, part of which may be on another rank. It has no gradient."""
    reference: "Tensor | None" = None
    entropy: "Tensor | None" = None


def token_losses(tokens: Tokens, algorithm: Algorithm) -> tuple["Tensor", "Tensor"]:
    """Also says which tokens were clipped."""
    if algorithm.supervised:
        losses, clipped = -tokens.logprobs, tokens.logprobs.new_zeros(1).bool()
    else:
        losses, clipped = _policy_losses(tokens, algorithm)
    if algorithm.kl and algorithm.kl_in == "loss":
        assert tokens.reference is not None
        losses = losses + algorithm.kl * kl_estimate(tokens.logprobs - tokens.reference, algorithm.kl_estimator)
    if algorithm.entropy:
        assert tokens.entropy is not None
        losses = losses - algorithm.entropy * tokens.entropy
    return losses, clipped


def kl_estimate(drift: "Tensor", estimator: str) -> "Tensor":
    """Schulman's three, from a sampled token's log-prob less the reference model's."""
    if estimator == "k3":
        return (-drift).clamp(max=MAX_LOG_RATIO).expm1() + drift
    return drift.square() / 2 if estimator == "k2" else drift


def _policy_losses(tokens: Tokens, algorithm: Algorithm) -> tuple["Tensor", "Tensor"]:
    ratio, advantages = _ratio(tokens, algorithm.ratio), tokens.advantages
    bounded = ratio.clamp(1 - algorithm.clip_low, 1 + algorithm.clip_high)
    if algorithm.loss == "cispo":
        losses, clipped = -bounded.detach() * advantages * tokens.logprobs, bounded != ratio
    else:
        losses, clipped = -(advantages * ratio).minimum(advantages * bounded), advantages * bounded < advantages * ratio
    if algorithm.tis:
        losses = losses * (tokens.old - tokens.served).exp().clamp(max=algorithm.tis)
    return losses, clipped


def _ratio(tokens: Tokens, kind: str) -> "Tensor":
    change = tokens.logprobs - tokens.old
    if kind != "token":
        # Each token bears its sample's ratio, and a gradient whose mean over the sample is that ratio's gradient.
        total, own = tokens.sum_by_sample(change.detach()), change - change.detach()
        change = total / tokens.lengths + own if kind == "mean" else total + tokens.lengths * own
    return change.clamp(max=MAX_LOG_RATIO).exp()
