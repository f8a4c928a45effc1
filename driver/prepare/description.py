"""Reads a model's config and architecture, which needs none of its weights."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from driver.prepare.hub import HubError, ModelSource
from tandem.config.schema import Config
from tandem.models.architecture import Architecture
from tandem.models.config import SAVE_AGAIN, architecture_of, is_mxfp4, with_overrides
from tandem.models.model_args import check_model_args
from tandem.system.errors import InputError
from tandem.system.text import read_json


@dataclass(frozen=True)
class ModelDescription:
    config: dict[str, Any]
    """The contents of config.json, with the run's overrides."""
    architecture: Architecture
    folder: Path | None
    """The folder with the tokenizer. None if the config comes from a model script."""
    unchecked: str | None = None
    """Why a dry run had to trust the model script, if it had to."""

    def key(self, *more: object) -> str:
        return hashlib.sha256(json.dumps([self.config, *map(str, more)], sort_keys=True).encode()).hexdigest()[:16]


def describe(config: Config, model: ModelSource, *, may_guess: bool) -> ModelDescription:
    """Falls back on the model's script for random weights and, with `may_guess`, if the Hub can't be reached."""
    script, folder, unchecked = model.script, None, None
    try:
        folder = None if script and config.random_weights else model.fetch(weights=False)
    except HubError as error:
        if not (may_guess and script):
            raise
        unchecked = f"The model was not checked. {error}"
    if folder and (folder / "adapter_config.json").exists():
        raise InputError(f"{folder} holds a PEFT adapter, which has to be merged into its model first. {SAVE_AGAIN}")
    if folder:
        fields, source = read_json(folder / "config.json"), str(folder / "config.json")
    else:
        assert script
        fields, source = script.config(), script.source
    if config.random_weights or is_mxfp4(fields):  # MXFP4 is cast before the run.
        fields.pop("quantization_config", None)
    if folder and script:
        check_model_args(script.arguments, architecture_of(fields, source), script.source)
    fields = with_overrides(fields, config.override, source)
    scaling, parameters = fields.get("rope_scaling"), fields.get("rope_parameters") or {}
    if scaling and "rope_theta" in parameters and "rope_theta" not in {**fields, **scaling}:
        raise InputError(
            f"{source} has rope_scaling beside rope_parameters, so transformers and the servers would lose the RoPE "
            "base. Move its entries into rope_parameters, or give them as --override.rope_scaling."
        )
    source += ", with the overrides" * bool(config.override)
    return ModelDescription(fields, architecture_of(fields, source), folder, unchecked)
