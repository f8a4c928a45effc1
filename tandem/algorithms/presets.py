"""An algorithm is an advantage function, a loss function and their settings. The named ones are presets of those."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from tandem.config.task import AlgorithmConfig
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
    "sft": {"loss": "likelihood", "average": "token"},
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
    max_tokens: int = field(default=1, repr=False)
    """`rollout.max_tokens`."""
    source_tokens: Mapping[str, int] = field(default_factory=dict, repr=False)
    """The `max_tokens` of each training source."""
    frozen_roles: tuple[str, ...] = field(default=(), repr=False)
    plugins: Mapping[str, Callable[..., Any]] = field(default_factory=dict, repr=False)
    """The user's advantage and loss functions, under the names that `advantage` and `loss` give."""

    @classmethod
    def of(cls, settings: AlgorithmConfig, max_tokens: int, code: UserCode | None = None) -> "Algorithm":
        """The user's functions are imported only if `code` is given. The driver gives none."""
        given = settings.model_dump(exclude_none=True, exclude={"filter"})
        implied: dict[str, Any] = {"dynamic_sampling": True} if settings.filter else {}
        plugins = {name: LOADERS[key](name, code).function for key, name in settings.plugins.items()} if code else {}
        parts = PRESETS[settings.name] | implied | given
        return cls(**parts, max_tokens=max_tokens, frozen_roles=settings.frozen_roles, plugins=plugins)

    @property
    def supervised(self) -> bool:
        return self.loss == "likelihood"

    @property
    def compares_samples(self) -> bool:
        """Whether a group is known to teach nothing unless its rewards differ."""
        return self.advantage == "group_relative" and self.baseline != "none"

    @property
    def kl_in_advantage(self) -> bool:
        """Whether advantages depend on the trainer's log-probs, so that only the trainer can compute them."""
        return bool(self.kl) and self.kl_in != "loss"

    @property
    def learns_without_advantage(self) -> bool:
        """Whether a sample can have a gradient when its reward gives it no advantage. A user's loss may give it one."""
        return bool(self.entropy or self.kl) or self.loss in self.plugins

    def describe(self) -> str:
        changed = [each.name for each in fields(self)[1:] if each.repr and getattr(self, each.name) != each.default]
        if self.supervised or not changed:
            return f"The algorithm is {self.name}."
        parts = ", ".join(f"{key} {getattr(self, key)}" for key in changed)
        return f"The algorithm is {self.name}, which here differs from plain GRPO in: {parts}."
