"""Learns a model's sizes and tensors from transformers. A process that has no torch asks another, once."""

import hashlib
import json
import runpy
import sys
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from tandem.models.architecture import Architecture, Layer, Modules
from tandem.models.layers.generic import GenericAttention, GenericMlp
from tandem.models.rope import Rope
from tandem.models.rule import Rule
from tandem.system import paths
from tandem.system.environment import tool_environment
from tandem.system.errors import InputError
from tandem.system.processes import output_of
from tandem.system.publish import write_file

SCRIPT, SECONDS = Path(__file__).with_name("describe.py"), 600


def generic_architecture(config: Mapping[str, Any], source: str, reason: str) -> Architecture:
    found = dict(_described(json.dumps(config, sort_keys=True)))
    if "error" in found:
        raise InputError(f"{source}: {found['error']}.")
    rules = (
        Rule(name, {part: tuple(shape) for part, shape in parts.items()}, role=role, loaded_as=(name,))
        for name, role, parts in found.pop("tensors")
    )
    modules = Modules(config, tuple(rules), found.pop("other_names"))
    layer = Layer(GenericAttention(found.pop("shares_prefix")), GenericMlp(found.pop("num_active")))
    unused: dict[str, Any] = {"ffn_size": 0, "rope_size": 0, "rope": Rope(0), "norm_epsilon": 0}
    own = {"family": config["model_type"], "layers": (layer,) * found.pop("num_layers"), "copied": ("",)}
    return Architecture(**own, **unused, **found, modules=modules, generic_because=reason, has_known_names=False)


@cache
def _described(config: str) -> dict[str, Any]:
    if "torch" in sys.modules:
        return json.loads(runpy.run_path(str(SCRIPT))["as_json"](config))
    key = hashlib.sha256(f"{config} {version('transformers')}".encode() + SCRIPT.read_bytes()).hexdigest()[:16]
    cached = paths.home() / "architectures" / f"{key}.json"
    with suppress(OSError):
        return json.loads(cached.read_text())
    with tempfile.NamedTemporaryFile("w") as file:
        print(config, file=file, flush=True)
        command, env = [sys.executable, "-P", str(SCRIPT), file.name], tool_environment() | {"HF_HUB_OFFLINE": "1"}
        text = output_of(command, "transformers could not describe the model", SECONDS, env).rpartition("\n")[2]
    if "error" not in (found := json.loads(text)):  # Installing a package may mend an error.
        with suppress(OSError):
            cached.parent.mkdir(parents=True, exist_ok=True)
            write_file(cached, text)
    return found
