"""slime's sample and filter result, with the fields that its hooks use."""

import enum
from dataclasses import dataclass, field
from typing import Any

from tandem.sample import Sample


class SlimeStatus(enum.Enum):
    PENDING = "pending"
    COMPLETED = "completed"
    TRUNCATED = "truncated"
    ABORTED = "aborted"
    FAILED = "failed"


@dataclass
class SlimeSample:
    Status = SlimeStatus  # Hooks write `Sample.Status.COMPLETED`.
    group_index: int | None = None
    index: int | None = None
    prompt: Any = ""
    tokens: list[int] = field(default_factory=list)
    """The prompt's tokens, followed by the response's."""
    response: str = ""
    response_length: int = 0
    label: Any = None
    reward: Any = None
    loss_mask: list[int] | None = None
    rollout_log_probs: list[float] | None = None
    status: SlimeStatus = SlimeStatus.PENDING
    metadata: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, sample: Sample) -> "SlimeSample":
        return cls(
            group_index=sample.group,
            index=sample.row,
            prompt=sample.prompt,
            tokens=[*sample.prompt_tokens.tolist(), *sample.response_tokens.tolist()],
            response=sample.response,
            response_length=len(sample.response_tokens),
            label=sample.label,
            reward=sample.reward,
            loss_mask=None if sample.mask is None else sample.mask.astype(int).tolist(),
            rollout_log_probs=sample.logprobs.tolist(),
            status=cls.Status.TRUNCATED if sample.finish_reason == "length" else cls.Status.COMPLETED,
            metadata=sample.metadata,
        )

    def get_reward_value(self, args: Any) -> Any:
        return self.reward[args.reward_key] if isinstance(self.reward, dict) else self.reward

    def update_from_meta_info(self, args: Any, meta_info: dict[str, Any]) -> None:
        cut_off = meta_info["finish_reason"]["type"] == "length"
        self.status = self.Status.TRUNCATED if cut_off else self.Status.COMPLETED


@dataclass
class DynamicFilterOutput:
    keep: bool
    reason: str | None = None
