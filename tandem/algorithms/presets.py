"""An algorithm is a choice for each of a few parts. The named ones differ from GRPO in two or three."""

from dataclasses import asdict, dataclass
from typing import Any

from tandem.config.task import AlgorithmConfig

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
    """AlgorithmConfig says what each part means."""

    name: str = "grpo"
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
    max_tokens: int = 1
    """Of a response."""

    @classmethod
    def of(cls, settings: AlgorithmConfig, max_tokens: int) -> "Algorithm":
        given = settings.model_dump(exclude_none=True, exclude={"filter"})
        picky: dict[str, Any] = {"dynamic_sampling": True} if settings.filter else {}
        return cls(**PRESETS[settings.name] | picky | given, max_tokens=max_tokens)

    @property
    def supervised(self) -> bool:
        return self.loss == "likelihood"

    @property
    def regularized(self) -> bool:
        """A token has a gradient even if it has no advantage."""
        return bool(self.entropy or (self.kl and self.kl_in == "loss"))

    def describe(self) -> str:
        plain = asdict(Algorithm()) | {"name": self.name, "max_tokens": self.max_tokens}
        parts = ", ".join(f"{key} {value}" for key, value in asdict(self).items() if value != plain[key])
        if self.supervised or not parts:
            return f"The algorithm is {self.name}."
        return f"The algorithm is {self.name}, which here differs from plain GRPO in: {parts}."
