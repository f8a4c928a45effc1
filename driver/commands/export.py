"""`tandem export`: finds a checkpoint and its model's files, and runs the converter."""

import subprocess
import sys
from pathlib import Path
from typing import Annotated

import typer

from driver.prepare.hub import ModelSource
from driver.settings.load import model_name
from tandem.run import checkpoints
from tandem.run.folder import RunFolder
from tandem.system import paths
from tandem.system.environment import tool_environment
from tandem.system.errors import InputError


def export(
    source: Annotated[Path, typer.Argument(help="A run's folder for its newest checkpoint, or any checkpoint.")],
    output: Annotated[Path, typer.Argument(help="The folder to write.")],
    model: Annotated[str | None, typer.Option(help="Has the config and the tokenizer. Defaults to the run's.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace a model that OUTPUT holds.")] = False,
) -> None:
    checkpoint = checkpoints.find(paths.absolute(source), "tandem export")
    if model:
        origin = ModelSource.of(model_name(model)).fetch(weights=False)
    else:
        run = RunFolder(checkpoint.parent.parent)
        known = [Path(folder) for folder in (run.record().get("model_folder"), run.hf) if folder]
        if not (found := [folder for folder in known if (folder / "config.json").exists()]):
            raise InputError(f"The config and tokenizer for {checkpoint} were not found. Name its model with --model.")
        origin = found[0]
    tool = [sys.executable, "-P", str(paths.shipped("tools/convert_torch_dist_to_hf.py")), *["--force"] * force]
    folders = [f"--input-dir={checkpoint}", f"--output-dir={output}", f"--origin-hf-dir={origin}"]
    raise typer.Exit(subprocess.call([*tool, *folders], env=tool_environment()))
