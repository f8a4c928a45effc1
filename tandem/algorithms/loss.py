"""The loss of each token. To change the loss, edit this file, or name a function of your own in `algorithm.loss`.

It works on torch's tensors without importing torch, because the driver must not.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypeAlias

from tandem.algorithms.presets import Algorithm
from tandem.columns import LOGPROBS, TEACHER_LOGPROBS
from tandem.plugins import call_with_retry, users_traceback
from tandem.system.errors import RunError

if TYPE_CHECKING:
    from torch import Tensor

MAX_LOG_RATIO = 20
"""Far outside any clip. Beyond it, exp() soon overflows, and a clipped token's gradient would be 0 times infinity."""

TokenMetrics: TypeAlias = "dict[str, Tensor]"
"""Named values, each with one entry for every token or one for all."""
Losses: TypeAlias = "Tensor | tuple[Tensor, Tensor | TokenMetrics]"
"""What a loss function returns: a loss for each token, and optionally metrics or a mask of the clipped tokens."""


@dataclass(frozen=True)
class TrainedTokens:
    """What a loss function gets: the trained tokens of one micro-batch. Each tensor has one entry for each token."""

    logprobs: "Tensor"
    """From the policy as it is now. The gradient flows through these."""
    old_logprobs: "Tensor"
    """From the policy before the step's first update."""
    advantages: "Tensor"
    lengths: "Tensor"
    """The number of trained tokens in the token's sample."""
    sum_by_sample: Callable[["Tensor"], "Tensor"]
    """Gives each token the sum of some values over its sample, which may span ranks. The sum has no gradient."""
    columns: Mapping[str, "Tensor"]
    """The server's `logprobs`, and any `reference_logprobs`, `teacher_logprobs`, `values` and `returns`."""
    algorithm: Algorithm
    entropy: "Tensor | None" = None
    """It is there only if `algorithm.entropy` is set."""
    sum_by_pair: Callable[["Tensor"], "Tensor"] | None = None
    """In DPO, this is `sum_by_sample` over both replies of a pair."""

    @property
    def server_logprobs(self) -> "Tensor":
        """The trainer's stand in where the server has none, because an agent encoded the token anew."""
        return self.old_logprobs.where(self.columns[LOGPROBS].isnan(), self.columns[LOGPROBS])

    def ratio(self) -> "Tensor":
        """The importance ratio of the policy to the old policy, by token or by sample as `algorithm.ratio` says."""
        change, kind = self.logprobs - self.old_logprobs, self.algorithm.ratio
        if kind != "token":
            # Each token gets its sample's ratio, and a gradient whose mean over the sample is that ratio's gradient.
            total, zero = self.sum_by_sample(change.detach()), change - change.detach()
            change = total / self.lengths + zero if kind == "mean" else total + self.lengths * zero
        return change.clamp(max=MAX_LOG_RATIO).exp()

    def kl(self, estimator: str) -> "Tensor":
        """Estimates the KL divergence from the reference model, by Schulman's k1, k2 or k3."""
        log_ratio = self.logprobs - self.columns["reference_logprobs"]
        if estimator == "k3":
            return (-log_ratio).clamp(max=MAX_LOG_RATIO).expm1() + log_ratio
        return log_ratio.square() / 2 if estimator == "k2" else log_ratio


def ppo(tokens: TrainedTokens) -> Losses:
    """PPO's clipped objective. A clipped token has no gradient."""
    ratio, advantages = tokens.ratio(), tokens.advantages
    bounded = ratio.clamp(1 - tokens.algorithm.clip_low, 1 + tokens.algorithm.clip_high)
    return -(advantages * ratio).minimum(advantages * bounded), advantages * bounded < advantages * ratio


def cispo(tokens: TrainedTokens) -> Losses:
    """CISPO clips only the importance weight, so every token keeps a gradient."""
    ratio = tokens.ratio()
    bounded = ratio.clamp(1 - tokens.algorithm.clip_low, 1 + tokens.algorithm.clip_high)
    return -bounded.detach() * tokens.advantages * tokens.logprobs, bounded != ratio


def likelihood(tokens: TrainedTokens) -> Losses:
    """SFT's cross-entropy."""
    return -tokens.logprobs


def dpo(tokens: TrainedTokens) -> Losses:
    """Each token gets its pair's loss. The advantage is 1 in the chosen reply, and -1 in the rejected one."""
    assert tokens.sum_by_pair
    change = tokens.algorithm.beta * tokens.advantages * (tokens.logprobs - tokens.columns["reference_logprobs"])
    size = tokens.sum_by_pair(change.new_ones(len(change)))
    margin = tokens.sum_by_pair(change) + size * (change - change.detach())  # The mean over the pair has its gradient.
    return (-margin).logaddexp(margin.new_zeros(())), {"accuracy": margin > 0, "margin": margin}


LOSSES: dict[str, Callable[[TrainedTokens], Losses]] = {each.__name__: each for each in (ppo, cispo, likelihood, dpo)}


def token_losses(tokens: TrainedTokens) -> tuple["Tensor", TokenMetrics]:
    """Calls the loss function, and adds the terms that all share. Returns the losses and the metrics."""
    algorithm, shared = tokens.algorithm, {}
    if algorithm.distill:
        shared["teacher_kl"] = tokens.old_logprobs - tokens.columns[TEACHER_LOGPROBS]
        tokens = replace(tokens, advantages=tokens.advantages - algorithm.distill * shared["teacher_kl"])
    losses, metrics = _call(tokens)
    if algorithm.tis:
        losses = losses * (tokens.old_logprobs - tokens.server_logprobs).exp().clamp(max=algorithm.tis)
    if algorithm.token_mask or algorithm.sequence_mask:
        shared["masked"] = _out_of_bounds(tokens)
        losses = losses.masked_fill(shared["masked"], 0)
    if algorithm.kl and algorithm.kl_in == "loss":
        losses = losses + algorithm.kl * tokens.kl(algorithm.kl_estimator)
    if tokens.entropy is not None:
        losses = losses - algorithm.entropy * tokens.entropy
    return losses, metrics | shared


def _call(tokens: TrainedTokens) -> tuple["Tensor", TokenMetrics]:
    """Calls the loss function and checks its result. The metrics of a user's function get the prefix `loss/`."""
    name, plugins, shape = tokens.algorithm.loss, tokens.algorithm.plugins, tokens.logprobs.shape
    try:
        found: Any = call_with_retry(plugins[name], tokens) if name in plugins else LOSSES[name](tokens)
        losses, more = found if isinstance(found, tuple) and len(found) == 2 else (found, {})
        given = more if isinstance(more, Mapping) else {"clipped": more}
        metrics = {
            key: each if hasattr(each, "shape") else tokens.logprobs.new_tensor(each) for key, each in given.items()
        }
    except (LookupError, AttributeError, TypeError, ValueError, NameError) as error:  # The rank explains torch's own.
        known = (
            f"The columns are {', '.join(tokens.columns)}. The reference's need algorithm.kl, and tokens.entropy needs "
            "algorithm.entropy. docs/extending.md lists what else `tokens` has."
        )
        raise RunError(f"algorithm.loss {name} failed:\n{users_traceback(error)}{known}") from None
    if getattr(losses, "shape", None) != shape or any(each.shape not in (shape, ()) for each in metrics.values()):
        raise RunError(
            f"algorithm.loss {name} must return a loss for each of the {shape[0]} tokens, and not their mean. A dict "
            f"of metrics may come with it, each a number or one for each token. It returned {found!r:.200}."
        )
    if losses.requires_grad != tokens.logprobs.requires_grad:
        raise RunError(f"algorithm.loss {name} has no gradient. Compute it from tokens.logprobs.")
    return losses, {"loss/" * (name in plugins and key != "clipped") + str(key): each for key, each in metrics.items()}


def _out_of_bounds(tokens: TrainedTokens) -> "Tensor":
    """Marks the tokens for which the trainer and the server disagree by more than the algorithm's masks allow."""
    algorithm, log_ratio = tokens.algorithm, tokens.old_logprobs - tokens.server_logprobs
    outside = log_ratio.isnan()
    for bounds, by_sequence in ((algorithm.token_mask, False), (algorithm.sequence_mask, True)):
        if bounds:
            ratio = (tokens.sum_by_sample(log_ratio) / tokens.lengths if by_sequence else log_ratio).exp()
            outside |= (ratio < bounds[0]) | (ratio > bounds[1])
    return outside
