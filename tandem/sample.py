"""The one type that goes from a server, through the reward and the journal, to the trainer."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

Tokens = NDArray[np.int32]
Message = dict[str, Any]
Messages = list[Message]
Versions = list[tuple[int, str]]
"""Weights, each with the place of the first token that it sampled."""


def extended(versions: Versions, offset: int, more: Versions) -> Versions:
    """For tokens that follow from `offset` on."""
    later = [(offset + first, version) for first, version in more]
    return versions + later[bool(versions and later and versions[-1][1] == later[0][1]) :]


def step_of(version: str) -> int:
    """A version is ATTEMPT.STEP."""
    return int(version.rpartition(".")[2])


@dataclass(frozen=True, eq=False)
class Reply:
    """What a server sampled for one request."""

    tokens: Tokens
    logprobs: NDArray[np.float32]
    finish_reason: str
    """`stop`, `length`, or `abort` if it was broken off."""
    weight_version: str
    later_versions: Versions = field(default_factory=list)

    @property
    def versions(self) -> Versions:
        return [(0, self.weight_version), *self.later_versions]

    def continued(self, rest: "Reply") -> "Reply":
        if not len(self.tokens):
            return rest
        tokens, logprobs = np.append(self.tokens, rest.tokens), np.append(self.logprobs, rest.logprobs)
        later = extended(self.versions, len(self.tokens), rest.versions)[1:]
        return Reply(tokens, logprobs, rest.finish_reason, self.weight_version, later)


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
    """Decoded for rewards and people, without its end token, and never encoded again. Of several turns, the last."""
    response_tokens: Tokens
    """What the server sampled, the stop token included, and whatever came between its turns."""
    logprobs: NDArray[np.float32]
    """The server's log-prob of each response token, after temperature. 0 where it didn't sample the token."""
    finish_reason: str
    """`stop` if the model ended the response, `length` if `rollout.max_tokens` did, `error` if its agent failed."""
    weight_version: str
    """Of the weights that sampled its first token."""
    label: Any = None
    metadata: dict[str, Any] = field(default_factory=dict)
    reward: float | None = None
    """None before scoring, and after it if the reward failed. Such a sample is not trained on."""
    parts: dict[str, float] = field(default_factory=dict)
    """The reward's named parts, which are logged. One is `accuracy`."""
    mask: NDArray[np.bool_] | None = None
    """Which response tokens are the model's own, and so are trained. None means all."""
    messages: Messages = field(default_factory=list)
    """The whole conversation, if an agent led it."""
    later_versions: Versions = field(default_factory=list)
    """Where newer weights took over, which needs `rollout.max_staleness` above 0."""

    @property
    def versions(self) -> Versions:
        return [(0, self.weight_version), *self.later_versions]

    @property
    def trained(self) -> NDArray[np.bool_] | slice:
        """Picks the model's own tokens from an array over the response."""
        return slice(None) if self.mask is None else self.mask

    @property
    def num_trained(self) -> int:
        return len(self.response_tokens) if self.mask is None else int(self.mask.sum())
