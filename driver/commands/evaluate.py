"""`tandem eval`: a run with servers and no trainer."""

import json
from collections.abc import Sequence
from pathlib import Path

from driver.execute import execute
from driver.launchers.site import split_site_flags
from driver.settings.load import parse
from tandem.run import metrics
from tandem.run.folder import RunFolder
from tandem.system.errors import InputError


def evaluate(
    arguments: Sequence[str], *, dry_run: bool, as_json: bool, on: str | None = None, site: Path | None = None
) -> int:
    """A run's folder stands for its settings and its final model."""
    if arguments and (run := RunFolder(Path(arguments[0]).absolute())).record_file.exists():
        if not run.hf.is_dir():
            raise InputError(f"{run.path} has no final model yet. `tandem export` makes a --model of a checkpoint.")
        own = [f"--model={run.hf}", f"--run.dir={run.path / 'eval'}", "--random_weights=false", "--override={}"]
        given = {word.partition("=")[0] for word in arguments}
        own = [flag for flag in own if flag.partition("=")[0] not in given]
        arguments = [str(run.path / "config.yaml"), *own, "--checkpoint.load=null", *arguments[1:]]
    arguments = [*arguments, "--eval.only=true"]
    code = execute(arguments, dry_run=dry_run, as_json=as_json, on=on, site=site)
    if as_json and not (code or dry_run):
        print(
            *map(json.dumps, metrics.read(RunFolder(parse(split_site_flags(arguments)[1]).config.run.dir).metrics)[-1:])
        )
    return code
