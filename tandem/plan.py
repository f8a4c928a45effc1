"""The plan that the driver hands to the actors: a run that has been checked, and whose model is ready."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tandem.chat.export import Chat
from tandem.config.schema import Config
from tandem.images.processor import Images
from tandem.images.store import ImageStore
from tandem.models.architecture import Architecture
from tandem.planner.layout import Layout
from tandem.plugins import UserCode
from tandem.run.checkpoints import Position
from tandem.run.folder import RunFolder


@dataclass(frozen=True)
class Plan:
    config: Config
    architecture: Architecture
    model_folder: Path
    """The folder with the model's Hugging Face files."""
    initial_checkpoint: Path | None
    """The converted model, or `checkpoint.load`. It may be gone once the run has checkpoints of its own."""
    frozen_checkpoints: Mapping[str, Path]
    """The weights of each model that the ranks hold beside the policy, by its role, and LoRA's `base`."""
    data_files: Mapping[str, Sequence[Path]]
    """The local files of each data source, by the source's name."""
    user_code: UserCode
    layout: Layout
    learning: dict[str, Any]
    """The settings that change what is learned. Files appear as digests of their contents."""
    one_node: bool
    """Whether the cluster is one machine, so that nothing needs to listen beyond loopback."""
    env: dict[str, str]
    secrets: dict[str, str] = field(repr=False)
    chat: Chat = field(default_factory=Chat)
    served_folders: Mapping[str, Path] = field(default_factory=dict)
    """The files of each frozen model that has a server of its own, by its role."""
    model_name: str | None = None
    """The model's Hub id or folder, by which an adapter names its base."""
    initial_position: Position = field(default_factory=Position)
    """Where `initial_checkpoint` is in the steps and the data. Only a branch starts anywhere but at 0."""
    users_config: Config | None = None
    """`config` with the user's paths, if it names copies that were uploaded with the job."""

    @property
    def max_logprob_gap(self) -> float:
        return self.config.trainer.max_logprob_gap or (0.01 if self.layout.dtype == "float32" else 0.25)

    @property
    def folder(self) -> RunFolder:
        return RunFolder(self.config.run.dir)

    def images(self) -> Images:
        return Images(self.model_folder, self.architecture, ImageStore(self.folder.images))
