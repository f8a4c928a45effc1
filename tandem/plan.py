"""What the driver hands to the actors: a run that has been checked, and whose model is ready."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tandem.chat.export import Chat
from tandem.config.schema import Config
from tandem.models.architecture import Architecture
from tandem.planner.layout import Layout
from tandem.plugins import UserCode
from tandem.run.folder import RunFolder


@dataclass(frozen=True)
class Plan:
    config: Config
    architecture: Architecture
    model_folder: Path
    """The Hugging Face files."""
    initial_checkpoint: Path | None
    """Where the run started: the converted model, or `checkpoint.load`. One with checkpoints may no longer have it."""
    reference_checkpoint: Path | None
    """The converted model, if the algorithm has a KL term."""
    data_files: Mapping[str, Sequence[Path]]
    """By source."""
    user_code: UserCode
    layout: Layout
    learning: dict[str, Any]
    """Whatever shapes what is learned, with files by their contents."""
    one_node: bool
    """The cluster is one machine, so nothing needs to listen beyond loopback."""
    env: dict[str, str]
    secrets: dict[str, str] = field(repr=False)
    chat: Chat = field(default_factory=Chat)

    @property
    def max_logprob_gap(self) -> float:
        return self.config.trainer.max_logprob_gap or (0.01 if self.layout.dtype == "float32" else 0.25)

    @property
    def folder(self) -> RunFolder:
        return RunFolder(self.config.run.dir)
