"""The verbs that take a run's settings: `run`, `preview`, `sweep`, and `eval`, which has servers and no trainer."""

import json
from pathlib import Path
from typing import Annotated

import typer

from driver.commands.options import Arguments, AsJson
from driver.settings.launchers import LAUNCHERS
from tandem.run import metrics
from tandem.run.folder import RunFolder
from tandem.system.errors import STOPPED, InputError
from tandem.system.messages import printable

DryRun = Annotated[bool, typer.Option("--dry-run", help="Check everything, and start nothing.")]
On = Annotated[str | None, typer.Option(metavar="SERVICE", help=f"Where to run: {', '.join(LAUNCHERS)}.")]
Site = Annotated[Path | None, typer.Option(metavar="FILE", help="The site's settings. Defaults to site.yaml.")]
Resume = Annotated[bool, typer.Option("--resume", help="Resume even though learning settings changed.")]


def run(
    arguments: Arguments,
    dry_run: DryRun = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the dry run as JSON.")] = False,
    detach: Annotated[bool, typer.Option("--detach", help="Return once the job is submitted.")] = False,
    on: On = None,
    site: Site = None,
    resume: Resume = False,
    extra_env_vars: Annotated[list[str] | None, typer.Option(metavar="TEXT", help="JSON, or quoted K=V words.")] = None,
) -> None:
    """FILE is a YAML file or an experiment's name. `tandem settings` lists every key.

    --model takes smollm2, qwen, another name from scripts/models/, a Hub id or a folder. With no data.train, the run
    trains on a built-in task.
    """
    from driver.execute import execute  # Here, so that `tandem run --help` is quick.

    if as_json and not dry_run:
        raise InputError("--json goes with --dry-run.")
    arguments = [*arguments, *(f"--extra-env-vars={text}" for text in extra_env_vars or []), *["--resume"] * resume]
    raise typer.Exit(execute(arguments, dry_run=dry_run, as_json=as_json, detach=detach, on=on, site=site))


def preview(
    arguments: Arguments,
    groups: Annotated[int, typer.Option(min=1, help="The most prompts in each of its two steps.")] = 8,
    as_json: AsJson = False,
    on: On = None,
    site: Site = None,
) -> None:
    """It takes `tandem run`'s arguments. It trains nothing, and leaves the run's own folder alone."""
    from driver.api.preview import preview_folder, preview_in
    from driver.display.terminal import show

    found = preview_in(preview_folder(arguments), arguments, groups, on, site, show)
    print(json.dumps({"run_dir": str(found.run.path), **found.figures}) if as_json else printable(str(found)))


def sweep(
    arguments: Arguments,
    over: Annotated[list[str] | None, typer.Option(metavar="KEY=A,B", help="A key that varies. Repeat it.")] = None,
    at_once: Annotated[int | None, typer.Option(min=1, help="How many run at a time. Defaults to what fits.")] = None,
    dry_run: DryRun = False,
    on: On = None,
    site: Site = None,
    resume: Resume = False,
) -> None:
    """It takes `tandem run`'s arguments. --run.dir is the folder for all the runs and their report."""
    from driver.api.grid import Grid, read_over
    from driver.api.sweep import Sweep
    from driver.display.terminal import show

    whole = Sweep(Grid.of([*arguments, *["--resume"] * resume], read_over(over or [])), on, site, show)
    at_once = whole.check(at_once)
    try:
        raise typer.Exit(0 if dry_run or whole.train(at_once) else 1)
    except KeyboardInterrupt:
        raise typer.Exit(STOPPED) from None


def evaluate(
    arguments: Arguments, dry_run: DryRun = False, as_json: AsJson = False, on: On = None, site: Site = None
) -> None:
    """FILE is a YAML file, an experiment's name, or a run's folder, which gives its settings and its final model."""
    from driver.api.inputs import config_of
    from driver.execute import execute

    if arguments and (folder := RunFolder(Path(arguments[0]).absolute())).record_file.exists():
        if not folder.hf.is_dir():
            raise InputError(f"{folder.path} has no final model yet. `tandem export` makes a --model of a checkpoint.")
        flags = [f"--model={folder.hf}", f"--run.dir={folder.path}/eval", "--random_weights=false", "--override={}"]
        given = {word.partition("=")[0] for word in arguments}
        defaults = [flag for flag in flags if flag.partition("=")[0] not in given]
        arguments = [str(folder.path / "config.yaml"), *defaults, "--checkpoint.load=null", *arguments[1:]]
    arguments = [*arguments, "--eval.only=true"]
    code = execute(arguments, dry_run=dry_run, as_json=as_json, on=on, site=site)
    if as_json and not (code or dry_run):
        run_dir = config_of(arguments).run.dir
        print(*map(json.dumps, metrics.read(RunFolder(run_dir).metrics)[-1:]))
    raise typer.Exit(code)
