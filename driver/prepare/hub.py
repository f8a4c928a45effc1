"""Finds a model's files: in a folder, in the Hub's cache, or on the Hub."""

import io
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tandem.chat.vocabulary import vocabulary_file
from tandem.models.scripts import ALIASES, ModelScript, all_scripts, find_script
from tandem.models.weights import COMPANION_FILES, INDEX, weight_files
from tandem.system.errors import InputError, did_you_mean, reason_of

WEIGHTS = ["model*.safetensors"]


class HubError(InputError):
    """The Hub refused, or could not be reached."""


class Meter:
    """Reads how far a download is from the Hub's own progress bars, which stay hidden."""

    def __init__(self) -> None:
        self._bars: list[Any] = []

    def share(self) -> float:
        bars = [bar for bar in self._bars if bar.unit == "B" and bar.total]
        return max(bars, key=lambda bar: (bar.total, bar.n)).n / max(bar.total for bar in bars) if bars else 0.0

    def bar_class(self) -> Any:
        from tqdm import tqdm

        bars = self._bars

        class Bar(tqdm):
            def __init__(self, *arguments: Any, name: str = "", **options: Any) -> None:
                super().__init__(*arguments, **options | {"file": io.StringIO(), "disable": False, "mininterval": 60})
                bars.append(self)

        return Bar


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

    def fetch(self, *, weights: bool, meter: Meter | None = None) -> Path:
        """Downloads what is missing. The Hub's client locks each file, and renames it when whole."""
        if folder := self.at_hand(weights=weights):
            return folder
        from huggingface_hub import snapshot_download
        from huggingface_hub.utils import disable_progress_bars

        disable_progress_bars()
        patterns = [INDEX, *COMPANION_FILES, *(WEIGHTS if weights else [])]
        try:
            # The config comes last: in the cache, it vouches for the files that a model may or may not have.
            snapshot_download(self.name, allow_patterns=patterns, tqdm_class=meter.bar_class() if meter else None)
            return Path(snapshot_download(self.name, allow_patterns=["config.json"]))
        except Exception as error:  # Its errors, its HTTP library's and the disk's share no other base.
            raise HubError(
                f"{self.name} could not be downloaded from the Hugging Face Hub: {reason_of(error)}\n"
                "For a gated or private model, set HF_TOKEN. Without the Hub, give a folder that holds the model: "
                f"--model /path/to/folder (`hf download {self.name} --local-dir DIR` makes one on another machine)."
            ) from None
