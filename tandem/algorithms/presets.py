"""An algorithm is an advantage function, a loss function and their settings. The named ones are presets of those."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from tandem.config.algorithm import AlgorithmConfig
from tandem.plugins import LOADERS, UserCode

PRESETS: dict[str, dict[str, Any]] = {
    "grpo": {},
    "dr_grpo": {"normalize": "none", "average": "fixed"},
    "dapo": {"clip_high": 0.28, "average": "token", "dynamic_sampling": True, "overlong": 0.2},
    "gspo": {"ratio": "mean", "clip_low": 3e-4, "clip_high": 4e-4},
    "cispo": {"loss": "cispo", "clip_low": 1.0, "clip_high": 4.0, "average": "token"},
    "rloo": {"baseline": "others", "normalize": "none", "ratio": "product", "kl_in": "reward"},
    "reinforce++": {"baseline": "none", "normalize": "batch", "kl_in": "returns"},
    "reinforce++_baseline": {"normalize": "batch", "kl_estimator": "k2"},
    "ppo": {"advantage": "gae", "normalize": "batch", "average": "token", "kl_in": "returns"},
    "distill": {"distill": 1.0, "baseline": "none", "normalize": "none", "average": "token"},
    "sft": {"loss": "likelihood", "average": "token"},
    "dpo": {"loss": "dpo", "baseline": "none", "normalize": "none", "average": "group"},
}


@dataclass(frozen=True)
class Algorithm:
    """The settings of `AlgorithmConfig`, which explains each, with the preset filled in. The defaults are GRPO."""

    name: str = "grpo"
    advantage: str = "group_relative"
    baseline: str = "mean"
    normalize: str = "group"
    ratio: str = "token"
    loss: str = "ppo"
    clip_low: float = 0.2
    clip_high: float = 0.2
    average: str = "sample"
    dynamic_sampling: bool = False
    max_draws: int = 10
    overlong: float = 0.0
    kl: float = 0.0
    kl_in: str = "loss"
    kl_estimator: str = "k3"
    entropy: float = 0.0
    tis: float | None = None
    token_mask: tuple[float, float] | None = None
    sequence_mask: tuple[float, float] | None = None
    distill: float = 0.0
    gamma: float = 1.0
    lam: float = 0.95
    beta: float = 0.1
    router_loss: float = 0.0
    max_tokens: int = field(default=1, repr=False)
    """`rollout.max_tokens`."""
    source_tokens: Mapping[str, int] = field(default_factory=dict, repr=False)
    """The `max_tokens` of each training source."""
    plugins: Mapping[str, Callable[..., Any]] = field(default_factory=dict, repr=False)
    """The user's advantage and loss functions, under the names that `advantage` and `loss` give."""

    @classmethod
    def of(cls, settings: AlgorithmConfig, max_tokens: int, code: UserCode | None = None) -> "Algorithm":
        """The user's functions are imported only if `code` is given. The driver gives none."""
        given = settings.model_dump(exclude_none=True, exclude={"filter"})
        implied: dict[str, Any] = {"dynamic_sampling": True} if settings.filter else {}
        plugins = {name: LOADERS[key](name, code).function for key, name in settings.plugins.items()} if code else {}
        parts = PRESETS[settings.name] | implied | given
        return cls(**parts, max_tokens=max_tokens, plugins=plugins)

    @property
    def supervised(self) -> bool:
        """Whether the responses come from the data, and not from servers."""
        return self.name in ("sft", "dpo")

    @property
    def has_reference(self) -> bool:
        return bool(self.kl) or self.trains_pairs

    @property
    def has_critic(self) -> bool:
        return self.advantage == "gae"

    @property
    def trains_pairs(self) -> bool:
        """In DPO, a group is a chosen reply with the reward 1, and a rejected one with -1."""
        return self.name == "dpo"

    @property
    def compares_samples(self) -> bool:
        """Whether a group is known to teach nothing unless its rewards differ."""
        return self.advantage == "group_relative" and self.baseline != "none"

    @property
    def kl_in_advantage(self) -> bool:
        return bool(self.kl) and self.kl_in != "loss"

    @property
    def advantages_in_trainer(self) -> bool:
        """Whether advantages depend on the trainer's log-probs or values, so that the session can't compute them."""
        return self.kl_in_advantage or self.has_critic

    @property
    def learns_without_advantage(self) -> bool:
        """Whether a sample can have a gradient when its reward gives it no advantage. A user's loss may give it one."""
        return bool(self.entropy or self.kl or self.distill or self.router_loss) or self.loss in self.plugins

    def describe(self) -> str:
        changed = [each.name for each in fields(self)[1:] if each.repr and getattr(self, each.name) != each.default]
        if self.supervised or not changed:
            return f"The algorithm is {self.name}."
        parts = ", ".join(f"{key} {getattr(self, key)}" for key in changed)
        return f"The algorithm is {self.name}, which here differs from plain GRPO in: {parts}."
