"""The chat template and stop tokens that a run trains with in place of the model's own. An export records them."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tandem.system.text import read_json


@dataclass(frozen=True)
class Chat:
    template: str | None = None
    """The text of the template that `data.template` names."""
    stop_tokens: Sequence[int] = ()
    """The tokens that end a turn in the template, but that a base model's files don't list."""

    def write_into(self, folder: Path) -> None:
        if self.template:
            (folder / "chat_template.jinja").write_text(self.template, encoding="utf-8")
            (folder / "chat_template.json").unlink(missing_ok=True)
            if (path := folder / "tokenizer_config.json").exists() and "chat_template" in (settings := read_json(path)):
                path.write_text(json.dumps(settings | {"chat_template": self.template}, indent=2))
        if self.stop_tokens:
            path, config = folder / "generation_config.json", read_json(folder / "config.json")
            settings = read_json(path) if path.exists() else {}
            before = settings.get("eos_token_id", config.get("eos_token_id"))
            ends = [*self.stop_tokens, *(before if isinstance(before, list) else [before] * (before is not None))]
            path.write_text(json.dumps(settings | {"eos_token_id": ends}, indent=2))
