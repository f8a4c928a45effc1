"""Finds a model's files: in a folder, in the Hub's cache, or on the Hub."""

import re
import sys
from dataclasses import dataclass
from pathlib import Path

from tandem.errors import InputError, did_you_mean, reason_of
from tandem.models.scripts import ALIASES, ModelScript, all_scripts, find_script
from tandem.models.vocabulary import vocabulary_file
from tandem.models.weights import COMPANION_FILES, INDEX, weight_files

WEIGHTS = ["model*.safetensors"]


class HubError(InputError):
    """The Hub refused, or could not be reached."""


@dataclass(frozen=True)
class ModelSource:
    name: str
    """A Hub id, or a folder's absolute path."""
    script: ModelScript | None = None

    @classmethod
    def of(cls, model: str) -> "ModelSource":
        if script := find_script(model):
            return cls(script.hub_id, script)
        if Path(model).is_absolute() and not Path(model).is_dir():
            raise InputError(f"--model {model}: there is no such folder.")
        if not Path(model).is_absolute() and not re.fullmatch(r"[\w.-]+/[\w.-]+", model):
            names = [*ALIASES, *(script.name for script in all_scripts())]
            raise InputError(
                f"--model {model} is not a known name, a Hub id (OWNER/NAME) or a folder.{did_you_mean(model, names)} "
                f"The names are {', '.join(names)}."
            )
        return cls(model)

    def at_hand(self, *, weights: bool) -> Path | None:
        """The folder, if it needs no download. This never uses the network."""
        if Path(self.name).is_absolute():
            return Path(self.name)
        from huggingface_hub import try_to_load_from_cache

        config = try_to_load_from_cache(self.name, "config.json")
        if not isinstance(config, str):
            return None
        folder = Path(config).parent
        needed = [
            vocabulary_file(folder),
            folder / "tokenizer_config.json",
            *(weight_files(folder) if weights else []),
        ]
        return folder if all(path.exists() for path in needed) else None

    def fetch(self, *, weights: bool) -> Path:
        """Downloads what is missing. The Hub's client locks each file, and renames it when whole."""
        if folder := self.at_hand(weights=weights):
            return folder
        from huggingface_hub import snapshot_download
        from huggingface_hub.utils import disable_progress_bars

        if not (weights and sys.stderr.isatty()):
            disable_progress_bars()
        try:
            # The config comes last: in the cache, it vouches for the files that a model may or may not have.
            snapshot_download(self.name, allow_patterns=[INDEX, *COMPANION_FILES, *(WEIGHTS if weights else [])])
            return Path(snapshot_download(self.name, allow_patterns=["config.json"]))
        except Exception as error:  # Its errors, its HTTP library's and the disk's share no other base.
            raise HubError(
                f"{self.name} could not be downloaded from the Hugging Face Hub: {reason_of(error)}\n"
                "For a gated or private model, set HF_TOKEN. Without the Hub, give a folder that holds the model: "
                f"--model /path/to/folder (`hf download {self.name} --local-dir DIR` makes one on another machine)."
            ) from None
