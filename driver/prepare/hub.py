"""Finds a model's files: in a folder, in the Hub's cache, or on the Hub."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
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


@contextmanager
def hub_client(what: str, advice: str = "", *, quiet: bool = True) -> Iterator[Any]:
    """Yields `huggingface_hub`, which is slow to import, and turns its failures into a HubError."""
    import huggingface_hub.utils

    if quiet:
        huggingface_hub.utils.disable_progress_bars()
    try:
        yield huggingface_hub
    except InputError:
        raise
    except Exception as error:  # Its errors, its HTTP library's and the disk's share no other base.
        reason = reason_of(error)
        raise HubError(f"{what} could not be downloaded from the Hugging Face Hub: {reason}{advice}") from None


class DownloadProgress:
    """Reads how far a download is from the Hub's own progress bars, which stay hidden."""

    def __init__(self) -> None:
        self._bars: list[Any] = []

    def fraction(self) -> float:
        bars = [bar for bar in self._bars if bar.unit == "B" and bar.total]
        return max(bars, key=lambda bar: (bar.total, bar.n)).n / max(bar.total for bar in bars) if bars else 0.0

    def bar_class(self) -> Any:
        from tqdm import tqdm

        bars = self._bars

        class HiddenBar(tqdm):
            def __init__(self, *arguments: Any, name: str = "", **options: Any) -> None:
                super().__init__(*arguments, **options | {"file": io.StringIO(), "disable": False, "mininterval": 60})
                bars.append(self)

        return HiddenBar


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

    def cached(self, *, weights: bool) -> Path | None:
        """Returns the model's folder if it needs no download. It never uses the network."""
        if Path(self.name).is_absolute():
            return Path(self.name)
        from huggingface_hub import try_to_load_from_cache

        config = try_to_load_from_cache(self.name, "config.json")
        if not isinstance(config, str):
            return None
        folder = Path(config).parent
        needed = [vocabulary_file(folder), folder / "tokenizer_config.json", *(weight_files(folder) if weights else [])]
        return folder if all(path.exists() for path in needed) else None

    def fetch(self, *, weights: bool, progress: DownloadProgress | None = None) -> Path:
        """Returns the model's folder, after downloading what is missing. The Hub's client does that atomically."""
        if folder := self.cached(weights=weights):
            return folder
        patterns = [INDEX, *COMPANION_FILES, *(WEIGHTS if weights else [])]
        advice = (
            "\nFor a gated or private model, set HF_TOKEN. Without the Hub, give a folder that holds the model: "
            f"--model /path/to/folder (`hf download {self.name} --local-dir DIR` makes one on another machine)."
        )
        with hub_client(self.name, advice) as hub:
            # The config comes last, so that a cached config proves that all optional files were downloaded too.
            hub.snapshot_download(self.name, allow_patterns=patterns, tqdm_class=progress and progress.bar_class())
            return Path(hub.snapshot_download(self.name, allow_patterns=["config.json"]))
