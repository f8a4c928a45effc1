"""The loss of each token. To change the loss, edit this file, or name a function of your own in `algorithm.loss`.

It works on torch's tensors without importing torch, because the driver must not.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

from tandem.algorithms.presets import Algorithm
from tandem.plugins import users_traceback
from tandem.sample import LOGPROBS
from tandem.system.errors import RunError

if TYPE_CHECKING:
    from torch import Tensor

MAX_LOG_RATIO = 20
"""Far outside any clip. Beyond it, exp() soon overflows, and a clipped token's gradient would be 0 times infinity."""

Losses: TypeAlias = "Tensor | tuple[Tensor, Tensor]"
"""What a loss function returns: a loss for each token, and optionally a mask of the tokens that it clipped."""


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
    """The samples' columns, such as the server's `logprobs`, and `ROLE_logprobs` from each frozen model."""
    algorithm: Algorithm
    entropy: "Tensor | None" = None
    """It is computed only if `algorithm.entropy` is set."""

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


LOSSES: dict[str, Callable[[TrainedTokens], Losses]] = {"ppo": ppo, "cispo": cispo, "likelihood": likelihood}


def token_losses(tokens: TrainedTokens) -> tuple["Tensor", "Tensor"]:
    """Calls the loss function, and adds the terms that all share. Returns the losses and the mask of clipped tokens."""
    algorithm, shape = tokens.algorithm, tokens.logprobs.shape
    try:
        found: Any = (algorithm.plugins.get(algorithm.loss) or LOSSES[algorithm.loss])(tokens)
    except (LookupError, AttributeError, TypeError, ValueError, NameError) as error:  # The rank explains torch's own.
        known = f"The columns are {', '.join(tokens.columns)}. docs/extending.md lists what else `tokens` has."
        raise RunError(f"algorithm.loss {algorithm.loss} failed:\n{users_traceback(error)}{known}") from None
    losses, clipped = found if isinstance(found, tuple) and len(found) == 2 else (found, tokens.logprobs.new_zeros(()))
    if getattr(losses, "shape", None) != shape or getattr(clipped, "shape", None) not in (shape, ()):
        raise RunError(
            f"algorithm.loss {algorithm.loss} must return a loss for each of the {shape[0]} tokens, and not their "
            f"mean. Only a mask of the clipped tokens may come with it. It returned {found!r:.200}."
        )
    if losses.requires_grad != tokens.logprobs.requires_grad:
        raise RunError(f"algorithm.loss {algorithm.loss} has no gradient. Compute it from tokens.logprobs.")
    if algorithm.tis:
        losses = losses * (tokens.old_logprobs - tokens.server_logprobs).exp().clamp(max=algorithm.tis)
    if algorithm.kl and algorithm.kl_in == "loss":
        losses = losses + algorithm.kl * tokens.kl(algorithm.kl_estimator)
    if tokens.entropy is not None:
        losses = losses - algorithm.entropy * tokens.entropy
    return losses, clipped
