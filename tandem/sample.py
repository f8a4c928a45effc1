"""The one type that goes from a server, through the reward and the journal, to the trainer."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

Tokens = NDArray[np.int32]


@dataclass(frozen=True, eq=False)
class Sample:
    group: int
    """Shared by the samples of one prompt, and by no others in the run."""
    row: int
    """The prompt's place in its file, from 0."""
    prompt: str
    """The text that the model saw, chat template included."""
    prompt_tokens: Tokens
    response: str
    """Decoded for rewards and people, without special tokens. It is never encoded again."""
    response_tokens: Tokens
    """What the server sampled, the stop token included."""
    logprobs: NDArray[np.float32]
    """The server's log-prob of each response token, after temperature."""
    finish_reason: str
    """`stop` if the model ended the response, `length` if `rollout.max_tokens` did."""
    weight_version: str
    label: Any = None
    metadata: dict[str, Any] = field(default_factory=dict)
    reward: float | None = None
    """None before scoring, and after it if the reward failed. Such a sample is not trained on."""
