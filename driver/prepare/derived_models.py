"""Model folders that a run derives from its model, under TANDEM_HOME. Servers and converters read them as any other."""

import json
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from driver.display.stages import StageReporter
from driver.prepare.description import ModelDescription
from driver.prepare.scratch import scratch_beside
from tandem.chat.tokenizer import write_byte_tokenizer
from tandem.models.weights import INDEX, check_weights, companions, weight_files
from tandem.system import paths
from tandem.system.environment import tool_environment
from tandem.system.errors import InputError, RunError

DRAW_SECONDS = 8 * 3600


def with_config(model: Path, description: ModelDescription) -> Path:
    """The description's config, and links to the rest of the model."""
    files = [*companions(model), *(path.relative_to(model) for path in weight_files(model))]
    files += [Path(INDEX)] * (model / INDEX).exists()
    target = paths.home() / "models" / description.key(model, *sorted(files))
    if not _is_whole(target, description):
        with _building(target, description) as draft:
            _describe_in(draft, description, {file: model / file for file in files})
    return target


def with_random_weights(description: ModelDescription, seed: int, stage: StageReporter) -> Path:
    target = paths.home() / "models" / description.key(description.folder, "random", seed)
    if _is_whole(target, description):
        return target
    with stage("Drawing random weights"), _building(target, description) as draft:
        origin, model = draft.with_name("origin"), description.folder
        _describe_in(origin, description, {file: model / file for file in companions(model)} if model else {})
        if not model:
            write_byte_tokenizer(origin, description.architecture.vocab_size)
        tool = [sys.executable, "-P", str(paths.shipped("tools/make_random_model.py")), f"--seed={seed}"]
        command = [*tool, f"--origin-hf-dir={origin}", f"--output-dir={draft}"]
        result = subprocess.run(command, env=tool_environment(), capture_output=True, text=True, timeout=DRAW_SECONDS)
        if result.returncode:
            raise RunError(f"Random weights could not be written to {target.parent}:\n{result.stderr[-2000:]}")
    return target


def _describe_in(folder: Path, description: ModelDescription, links: dict[Path, Path]) -> None:
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(description.config, indent=2))
    for name, source in links.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).symlink_to(source)


@contextmanager
def _building(target: Path, description: ModelDescription) -> Iterator[Path]:
    """Yields a path to make. If another run was quicker, its folder stays, since it is the same."""
    with scratch_beside(target) as scratch:
        yield (draft := scratch / "draft")
        if not _is_whole(target, description):
            with suppress(FileNotFoundError):
                target.rename(draft.with_name("damaged"))
            draft.rename(target)


def _is_whole(folder: Path, description: ModelDescription) -> bool:
    with suppress(InputError):
        return (folder / "config.json").is_file() and bool(check_weights(folder, description.architecture))
    return False
