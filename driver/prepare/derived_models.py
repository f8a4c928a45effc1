"""Makes model folders under TANDEM_HOME for a model with an overridden config, or with random weights."""

import json
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

from driver.display.stages import StageReporter
from driver.prepare.description import ModelDescription
from driver.prepare.scratch import building
from tandem.chat.tokenizer import write_byte_tokenizer
from tandem.models.config import is_mxfp4, read_architecture
from tandem.models.weights import INDEX, check_weights, companions, fingerprint, weight_files, whole_digest
from tandem.system import paths
from tandem.system.environment import tool_environment
from tandem.system.errors import InputError
from tandem.system.processes import output_of
from tandem.system.text import read_json

TIMEOUT_SECONDS = 8 * 3600


def with_config(model: Path, description: ModelDescription) -> Path:
    """Returns a folder with the description's config, and links to the rest of the model."""
    files = [*companions(model), *(path.relative_to(model) for path in weight_files(model))]
    files += [Path(INDEX)] * (model / INDEX).exists()
    target = paths.home() / "models" / description.key(model, *sorted(files))
    if not _is_complete(description, target):
        with building(target, partial(_is_complete, description)) as draft:
            _write_config_and_links(draft, description, {file: model / file for file in files})
    return target


def with_random_weights(description: ModelDescription, seed: int, stage: StageReporter) -> Path:
    target = paths.home() / "models" / description.key(description.folder, "random", seed)
    if _is_complete(description, target):
        return target
    with stage("Drawing random weights"), building(target, partial(_is_complete, description)) as draft:
        origin, model = draft.with_name("origin"), description.folder
        links = {file: model / file for file in companions(model)} if model else {}
        _write_config_and_links(origin, description, links)
        if not model:
            write_byte_tokenizer(origin, description.architecture.vocab_size)
        tool = [sys.executable, "-P", str(paths.shipped("tools/make_random_model.py")), f"--seed={seed}"]
        command = [*tool, f"--origin-hf-dir={origin}", f"--output-dir={draft}"]
        output_of(command, f"Random weights were not written to {target.parent}", TIMEOUT_SECONDS, tool_environment())
    return target


def in_bfloat16(model: Path, stage: StageReporter) -> Path:
    """Returns the model itself unless it is in MXFP4, in which a server could not take a trainer's weights."""
    if not is_mxfp4(read_json(model / "config.json")):
        return model
    target = paths.home() / "models" / f"{fingerprint(model)}-{whole_digest(model)}"
    if not _has_weights(target):
        with stage("Casting the model from MXFP4"), building(target, _has_weights) as draft:
            tool = [sys.executable, "-P", str(paths.shipped("tools/mxfp4_cast_bf16.py"))]
            command = [*tool, f"--input-dir={model}", f"--output-dir={draft}"]
            output_of(command, f"{model} was not cast to bfloat16", TIMEOUT_SECONDS, tool_environment())
    return target


def _has_weights(folder: Path) -> bool:
    with suppress(InputError):
        return bool(check_weights(folder, read_architecture(folder)))
    return False


def _write_config_and_links(folder: Path, description: ModelDescription, links: dict[Path, Path]) -> None:
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(description.config, indent=2))
    for name, source in links.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).symlink_to(source)


def _is_complete(description: ModelDescription, folder: Path) -> bool:
    with suppress(InputError):
        return (folder / "config.json").is_file() and bool(check_weights(folder, description.architecture))
    return False
