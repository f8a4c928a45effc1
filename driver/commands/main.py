"""The `tandem` command. Each verb imports what it needs itself, so that none waits for another's imports."""

import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from driver.settings import dotenv_file
from driver.settings.launchers import LAUNCHERS
from tandem.system.errors import InputError, TandemError
from tandem.system.messages import printable

app = typer.Typer(
    help="Post-train language models with reinforcement learning.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,  # They would print local variables, and so secrets.
    rich_markup_mode=None,
    context_settings={"help_option_names": ["--help"]},
)


TAKES_SETTINGS = {"allow_extra_args": True, "ignore_unknown_options": True}
DryRun = Annotated[bool, typer.Option("--dry-run", help="Check everything, and start nothing.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Detach = Annotated[bool, typer.Option("--detach", help="Return once the job is submitted.")]
On = Annotated[str | None, typer.Option(metavar="SERVICE", help=f"Where to run: {', '.join(LAUNCHERS)}.")]
Site = Annotated[Path | None, typer.Option(metavar="FILE", help="The site's settings. Defaults to site.yaml.")]


@app.command(
    context_settings=TAKES_SETTINGS,
    options_metavar="[EXPERIMENT or FILE.yaml] [--model M] [--dotted.key VALUE]... [OPTIONS]",
)
def run(
    context: typer.Context,
    dry_run: DryRun = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the dry run as JSON.")] = False,
    detach: Detach = False,
    on: On = None,
    site: Site = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on though what is learned has changed.")] = False,
    extra_env_vars: Annotated[
        list[str] | None, typer.Option(metavar="TEXT", help="A JSON object, or K=V words with shell quoting.")
    ] = None,
) -> None:
    """Run and follow a job. The same command again resumes it.

    --model takes smollm2, qwen, another name from scripts/models/, a Hub id or a folder. With no data.train, the run
    trains on a built-in task. `tandem settings` lists every key.
    """
    if as_json and not dry_run:
        raise InputError("--json goes with --dry-run.")
    from driver.execute import execute

    arguments = [*context.args, *(f"--extra-env-vars={text}" for text in extra_env_vars or [])]
    arguments += ["--resume"] if resume else []
    raise typer.Exit(execute(arguments, dry_run=dry_run, as_json=as_json, detach=detach, on=on, site=site))


@app.command(
    "eval",
    context_settings=TAKES_SETTINGS,
    options_metavar="[RUN_DIR, EXPERIMENT or FILE.yaml] [--model M] [--dotted.key VALUE]... [OPTIONS]",
)
def evaluate(
    context: typer.Context,
    dry_run: DryRun = False,
    as_json: AsJson = False,
    on: On = None,
    site: Site = None,
) -> None:
    """Evaluate a model on --data.eval or --eval.sets.NAME, with servers and no trainer."""
    from driver.commands.evaluate import evaluate

    raise typer.Exit(evaluate(context.args, dry_run=dry_run, as_json=as_json, on=on, site=site))


@app.command(context_settings=TAKES_SETTINGS | {"allow_interspersed_args": False}, add_help_option=False)
def torchrun(context: typer.Context) -> None:
    """Run any torch script across the nodes of Slurm, Modal or Lepton, or on this machine."""
    from driver.commands.torchrun import run_script

    raise typer.Exit(run_script(context.args))


@app.command(context_settings=TAKES_SETTINGS, options_metavar="FILE --model M [--dotted.key VALUE]... [OPTIONS]")
def data(
    context: typer.Context,
    rows: Annotated[int, typer.Option(min=0, help="How many rows to show. All are counted.")] = 3,
    as_json: AsJson = False,
) -> None:
    """Show what the model will see of a file, a Hub dataset or an experiment's data."""
    from driver.commands.data import show_data
    from driver.settings.load import split_source

    show_data(*split_source(context.args), as_json=as_json, num_shown=rows)


@app.command(context_settings=TAKES_SETTINGS, options_metavar="FILE --reward.name R [--dotted.key VALUE]... [OPTIONS]")
def score(
    context: typer.Context,
    response_key: Annotated[str, typer.Option(help="The column with the responses.")] = "response",
    as_json: AsJson = False,
) -> None:
    """Try a reward on a file whose rows have a response and a label."""
    from driver.commands.score import score
    from driver.settings.load import split_source

    raise typer.Exit(score(*split_source(context.args), response_key=response_key, as_json=as_json))


@app.command()
def experiments() -> None:
    """List the recipes that `tandem run` knows by name."""
    from driver.commands.experiments import listing

    print(listing())


@app.command()
def status(
    run_dir: Annotated[
        Path | None, typer.Argument(help="Without it, every run of this home that holds something.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show how far a run is, and what it holds."""
    from driver.commands import runs

    runs.status(run_dir, as_json=as_json)


@app.command()
def report(
    run_dirs: Annotated[list[Path], typer.Argument(help="One run, or several to compare.")],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Defaults to the run's report.html, or comparison.html.")
    ] = None,
    steps: Annotated[str, typer.Option(metavar="7,20", help="Show these steps' groups in full.")] = "",
) -> None:
    """Write one page with a run's curves, times, restarts and samples, and print its path."""
    from driver.commands.report import report

    report(run_dirs, output, steps)


@app.command()
def logs(
    run_dir: Path,
    process: Annotated[str | None, typer.Argument(help="job, session, trainer-N or server-N.")] = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the job ends.")] = False,
) -> None:
    """Show a run's log."""
    from driver.commands import runs

    runs.logs(run_dir, process, follow=follow)


@app.command()
def stop(
    run_dir: Path,
    wait_minutes: Annotated[float, typer.Option(min=0, help="How long to wait for the step and the checkpoint.")] = 30,
    keep: Annotated[bool, typer.Option("--keep", help="Leave servers and nodes for the next command.")] = False,
) -> None:
    """Checkpoint a run, stop it, and free its servers."""
    from driver.commands import runs

    runs.stop(run_dir, wait_minutes, keep=keep)


@app.command(context_settings=TAKES_SETTINGS)
def doctor(
    context: typer.Context,
    on: Annotated[str | None, typer.Option(metavar="SERVICE", help="Time an all-reduce on --cluster.nodes.")] = None,
    address: Annotated[str | None, typer.Option("--cluster.address", help="Also ask this cluster's nodes.")] = None,
    python: Annotated[str | None, typer.Option("--cluster.python", help="The interpreter there.")] = None,
    gpu: Annotated[bool, typer.Option("--gpu", help="Also try the trainer, the servers and each sync here.")] = False,
    sglang: Annotated[str | None, typer.Option("--rollout.python", help="The interpreter that has SGLang.")] = None,
) -> None:
    """Show the hardware and software that Tandem finds."""
    from driver.commands.doctor import doctor, try_gpu, try_network

    if on:
        raise typer.Exit(try_network(on, context.args))
    if context.args:
        raise InputError(f"{context.args[0]} is not an option of `tandem doctor`, or it goes with --on.")
    raise typer.Exit(doctor(address, python) or (try_gpu(sglang) if gpu else 0))


@app.command()
def models() -> None:
    """List the models that --model knows by name."""
    from driver.commands.models import listing

    print(listing())


@app.command()
def export(
    source: Annotated[Path, typer.Argument(help="A run's folder for its newest checkpoint, or any checkpoint.")],
    output: Annotated[Path, typer.Argument(help="The folder to write.")],
    model: Annotated[str | None, typer.Option(help="Has the config and the tokenizer. Defaults to the run's.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace a model that OUTPUT holds.")] = False,
) -> None:
    """Write a checkpoint as a Hugging Face model."""
    from driver.commands.export import export

    raise typer.Exit(export(source, output, model, force=force))


@app.command()
def settings() -> None:
    """List every setting, with its default."""
    from driver.commands.settings import reference

    print(reference(), end="")


@app.command()
def env() -> None:
    """Print the exports that let plain `ray` commands reach this home's head."""
    from driver.cluster import head

    ours = head.running()
    if ours is None:
        raise InputError("No Ray head of this TANDEM_HOME is running. `tandem run` starts one.")
    for name, value in ours.client_env().items():
        print(f"export {name}={shlex.quote(value)}")


@app.command()
def down() -> None:
    """End this home's Ray head, and everything on it."""
    from driver.cluster import head

    print("Ended the Ray head and all that was on it." if head.down() else "No Ray head of this home was running.")


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        dotenv_file.load()
        app(arguments, prog_name="tandem")
    except TandemError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(error.exit_code)
