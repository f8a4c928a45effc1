"""The messages between the session and the agents' workers. Each is a pickle, on a connection that has shown a key."""

import asyncio
import pickle
import resource
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tandem.agents.episode import EpisodeLimits
from tandem.data.prompts import Prompt
from tandem.models.architecture import Architecture
from tandem.plugins import UserCode
from tandem.rewards.worker import Score
from tandem.sample import Sample, Tokens

KEY_BYTES, SIZE_BYTES = 32, 4


@dataclass(frozen=True)
class AgentSetup:
    """What all workers of a run need to know."""

    agents: list[str]
    code: UserCode
    model_folder: Path
    architecture: Architecture
    seconds: float
    gib: float | None = None
    template: str | None = None
    template_options: dict[str, Any] = field(default_factory=dict)
    reward_key: str | None = None
    images_folder: Path | None = None


@dataclass(frozen=True)
class HostAddress:
    """Where a node's fork server listens. Each connection to it gets a new worker."""

    host: str
    port: int
    key: bytes = field(repr=False)


@dataclass(frozen=True)
class EpisodeSpec:
    agent: str
    prompt: Prompt
    place: tuple[int, int]
    limits: EpisodeLimits
    stop_tokens: tuple[int, ...] = ()


@dataclass(frozen=True)
class EpisodeResult:
    sample: Sample | None = None
    failure: str | None = None
    score: Score | None = None
    """The agent's return value, read as a reward."""


@dataclass(frozen=True)
class TurnRequest:
    key: str
    context: Tokens
    max_tokens: int
    stop: tuple[str, ...]
    num_fed: int = 0
    """How much of the context earlier turns fed, and so have the routes of."""


@dataclass(frozen=True)
class ToolRequest:
    """Asks for a tool's journalled result or, if it has one, journals it."""

    key: str
    result: str | None = None


@dataclass(frozen=True)
class Begin:
    episode: int
    spec: EpisodeSpec


@dataclass(frozen=True)
class Cancel:
    episode: int


@dataclass(frozen=True)
class Answer:
    episode: int
    call: int
    value: Any


@dataclass(frozen=True)
class Call:
    episode: int
    call: int
    request: TurnRequest | ToolRequest


@dataclass(frozen=True)
class Finished:
    episode: int
    result: EpisodeResult


@dataclass(frozen=True)
class Alive:
    is_spoilt: bool
    """Whether an agent has hung in this worker, and may have left threads or processes behind."""


@dataclass(frozen=True)
class Exited:
    """The last message, which the worker's guard sends."""

    reason: str


def encode(message: object) -> bytes:
    content = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return len(content).to_bytes(SIZE_BYTES) + content


async def receive(reader: asyncio.StreamReader) -> object:
    """Returns the next message, or None once the connection has ended."""
    try:
        return pickle.loads(await reader.readexactly(int.from_bytes(await reader.readexactly(SIZE_BYTES))))
    except (EOFError, OSError, pickle.UnpicklingError):
        return None


def allow_many_connections() -> None:
    """Each running episode has a connection or two, and the usual limit of 1,024 files is only a default."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 1 << 20), most))
