"""Reads the model scripts in `scripts/models/`, which give a model a short name, a Hub id and its MODEL_ARGS."""

import json
import re
import shlex
from dataclasses import dataclass
from typing import Any

from tandem.models.model_args import config_of
from tandem.system.errors import InputError
from tandem.system.paths import shipped

ALIASES = {"qwen": "qwen2.5-0.5B", "smollm2": "smollm2-135M"}


@dataclass(frozen=True)
class ModelScript:
    name: str
    hub_id: str
    arguments: tuple[str, ...]
    more_fields: dict[str, Any]
    """Its MODEL_CONFIG: the fields of `config.json` for which Megatron has no flag."""

    @property
    def source(self) -> str:
        return f"scripts/models/{self.name}.sh"

    def config(self) -> dict[str, Any]:
        return config_of(self.arguments, self.more_fields, self.source)


def all_scripts() -> list[ModelScript]:
    scripts = []
    for path in sorted(shipped("scripts/models").glob("*.sh")):
        text = path.read_text()
        hub_id = re.search(r"^HF_MODEL=(\S+)", text, re.M)
        array = re.search(r"^MODEL_ARGS=\((.*?)\)", text, re.M | re.S)
        if not hub_id or not array:
            raise InputError(f"{path} should set HF_MODEL=OWNER/NAME and MODEL_ARGS=(...).")
        more = re.search(r"^MODEL_CONFIG='(.*?)'", text, re.M | re.S)
        arguments = tuple(shlex.split(array[1], comments=True))
        scripts.append(ModelScript(path.stem, hub_id[1], arguments, json.loads(more[1]) if more else {}))
    return scripts


def find_script(name: str) -> ModelScript | None:
    wanted = ALIASES.get(name.lower(), name).lower()
    return next((script for script in all_scripts() if script.name.lower() == wanted), None)
