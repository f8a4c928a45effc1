"""The first two forms of a sample: a server's `Reply`, and the scored `Sample` that rewards and the journal see.

The other two are in `tandem.batch`: a replica's `Shard`, and a `MicroBatch`.
"""

import bisect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from tandem.columns import LOGPROBS, Columns, join_columns, pad_columns

Tokens = NDArray[np.int32]
Message = dict[str, Any]
Messages = list[Message]
Versions = list[tuple[int, str]]
"""Weight versions, each with the index of the first token that it sampled."""
Cursors = Mapping[str, int]
"""How many rows have been drawn from each training source. `data.train` has the empty name."""
Limit = Literal["max_tokens", "turn", "tool_results", "context", "max_sequences"]
FAILED = "reward_failed"
"""Among a sample's `parts`, this marks a reward that `reward.on_failure` gave."""


def num_shared(one: Tokens, other: Tokens) -> int:
    """Returns the length of the common prefix."""
    length = min(len(one), len(other))
    differs = one[:length] != other[:length]
    return first if length and differs[first := int(differs.argmax())] else length


def join_versions(versions: Versions, offset: int, more: Versions) -> Versions:
    """Appends the versions of the tokens that follow from `offset` on."""
    later = [(offset + first, version) for first, version in more]
    return versions + later[bool(versions and later and versions[-1][1] == later[0][1]) :]


def step_of(version: str) -> int:
    """Returns the step of a weight version, which is written ATTEMPT.STEP."""
    return int(version.rpartition(".")[2])


@dataclass(frozen=True, eq=False)
class Reply:
    """What a server sampled for one request."""

    tokens: Tokens
    columns: Columns
    finish_reason: str
    """`stop`, `length`, or `abort` if the server broke the request off."""
    weight_version: str
    later_versions: Versions = field(default_factory=list)

    @property
    def logprobs(self) -> NDArray[np.float32]:
        return self.columns[LOGPROBS]

    @property
    def versions(self) -> Versions:
        return [(0, self.weight_version), *self.later_versions]

    @classmethod
    def empty(cls, finish_reason: str) -> "Reply":
        return cls(np.zeros(0, np.int32), {LOGPROBS: np.zeros(0, np.float32)}, finish_reason, "")

    def continued(self, rest: "Reply", between: Sequence[int] | Tokens = ()) -> "Reply":
        """Appends the reply that continued this one: after an abort, or as a next turn after the tokens `between`."""
        if not len(self.tokens):
            return rest
        tokens = np.concatenate([self.tokens, np.array(between, np.int32), rest.tokens])
        columns = join_columns([self.columns, pad_columns(rest.columns, len(between))])
        later = join_versions(self.versions, len(self.tokens) + len(between), rest.versions)[1:]
        return Reply(tokens, columns, rest.finish_reason, self.weight_version, later)

    def until(self, has_stopped: Callable[[list[int]], bool]) -> "Reply":
        """Ends the reply with the first token at which `has_stopped` holds, if there is one."""
        tokens = self.tokens.tolist()
        if not has_stopped(tokens):
            return self
        end = bisect.bisect(range(len(tokens)), False, key=lambda size: has_stopped(tokens[:size]))
        later = [each for each in self.later_versions if each[0] < end]
        columns = {name: values[:end] for name, values in self.columns.items()}
        return Reply(self.tokens[:end], columns, "stop", self.weight_version, later)


@dataclass(frozen=True, eq=False)
class Sample:
    """One response to one prompt, or one episode of an agent."""

    group: int
    """The samples of one prompt share this number. No others have it, unless the run's `data.sources` change."""
    row: int
    """The prompt's index in its file, from 0."""
    prompt: str
    """The text that the model saw, chat template included."""
    prompt_tokens: Tokens
    response: str
    """The text of the response, or of its last turn, without the end token. It is never encoded again."""
    response_tokens: Tokens
    """The tokens that the server sampled, including the end token, and any that came between the model's turns."""
    logprobs: NDArray[np.float32]
    """The server's log-prob of each response token, after temperature, top-k and top-p, or 0 if it sampled none."""
    finish_reason: str
    """`stop` if the model ended the response, `length` if a limit on tokens did, `error` if its agent failed."""
    weight_version: str
    """The weights that sampled the first token."""
    label: Any = None
    metadata: dict[str, Any] = field(default_factory=dict)
    reward: float | None = None
    """None before scoring, and after it if the reward failed. Such a sample is not trained on."""
    parts: dict[str, float] = field(default_factory=dict)
    """The reward's named parts, which are logged. One is `accuracy`."""
    mask: NDArray[np.bool_] | None = None
    """Which response tokens are trained: those that the model wrote. None means all."""
    messages: Messages = field(default_factory=list)
    """The whole conversation, if an agent ran it."""
    later_versions: Versions = field(default_factory=list)
    """Where newer weights took over in mid-response, which needs `rollout.max_staleness` above 0."""
    columns: Columns = field(default_factory=dict)
    """Every per-token array of the response, by name. `logprobs` is always one of them."""
    source: str = ""
    """The name of the training source or the evaluation set, if it has one."""
    other_sequences: list["Sample"] = field(default_factory=list)
    """The sequences of an episode besides this one, which has its last turn. They share this one's reward."""
    cut_by: Limit | None = None
    """Which limit cut off an agent's episode. The journal doesn't keep it."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "columns", self.columns | {LOGPROBS: self.logprobs})

    @classmethod
    def of_tokens(cls, prompt: Tokens, response: Tokens, group: int = 0, row: int = 0, **more: Any) -> "Sample":
        """Makes a sample that no server generated, as for SFT or a check. It has no text, and its log-probs are 0."""
        return cls(group, row, "", prompt, "", response, np.zeros(len(response), np.float32), "stop", "", **more)

    @property
    def versions(self) -> Versions:
        return [(0, self.weight_version), *self.later_versions]

    @property
    def sequences(self) -> list["Sample"]:
        return [*self.other_sequences, self]

    @property
    def trained(self) -> NDArray[np.bool_] | slice:
        """An index that picks the trained tokens from an array over the response."""
        return slice(None) if self.mask is None else self.mask

    @property
    def num_trained(self) -> int:
        return len(self.response_tokens) if self.mask is None else int(self.mask.sum())

    @property
    def num_trained_in_episode(self) -> int:
        return sum(each.num_trained for each in self.sequences)
