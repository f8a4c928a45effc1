"""The `tandem` command. It imports only the verb that was typed, so that none waits for another's imports."""

import inspect
import sys
from collections.abc import Sequence
from importlib import import_module

import typer

from driver.settings import dotenv_file
from tandem.system.errors import as_command

VERBS = {
    "run": ("run:run", "Run and follow a job. The same command again resumes it."),
    "preview": ("run:preview", "Sample a few groups, and estimate a step's time, before a real run."),
    "sweep": ("run:sweep", "Train a run for each combination of values. The same command again resumes."),
    "eval": ("run:evaluate", "Evaluate a model on --data.eval or --eval.sets.NAME."),
    "torchrun": ("torchrun:run_script", "Run any torch script on a launcher's nodes, or on this machine."),
    "data": ("data:show_data", "Show what the model will see of a dataset."),
    "score": ("score:score", "Try a reward on a file whose rows have a response and a label."),
    "experiments": ("listings:list_experiments", "List the recipes that `tandem run` knows by name."),
    "status": ("runs:status", "Show how far a run is, and what it holds."),
    "report": ("report:report", "Write a page with a run's curves, times, restarts and samples."),
    "logs": ("runs:logs", "Show a run's log."),
    "scale": ("runs:scale", "Add or drain servers while a run goes on."),
    "stop": ("runs:stop", "Checkpoint a run, stop it, and free its servers."),
    "doctor": ("doctor:doctor", "Show the hardware and software that Tandem finds."),
    "models": ("listings:list_models", "List the models that --model knows by name."),
    "export": ("export:export", "Write a checkpoint as a Hugging Face model."),
    "settings": ("listings:list_settings", "List every setting, with its default."),
    "env": ("head:env", "Print the exports that point `ray` commands at this home's head."),
    "down": ("head:down", "End this home's Ray head, and everything on it."),
}
"""Each verb's function in this package, and its summary. The function's docstring is the rest of its help."""


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    app = typer.Typer(
        help="Post-train language models with reinforcement learning.",
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,  # They would print local variables, and so secrets.
        rich_markup_mode=None,
    )
    with as_command():
        dotenv_file.load()
        for verb, (path, summary) in VERBS.items():
            module, _, name = path.partition(":")
            is_typed = arguments[:1] == [verb]
            function = getattr(import_module(f"driver.commands.{module}"), name) if is_typed else lambda: None
            # A verb with `arguments` gets the flags that typer doesn't know there. torchrun parses all of its own.
            parsing: dict[str, object] = {"ignore_unknown_options": "arguments" in function.__annotations__}
            parsing |= {"allow_interspersed_args": False, "help_option_names": []} if verb == "torchrun" else {}
            text = f"{summary}\n\n{inspect.getdoc(function) or ''}"
            app.command(verb, short_help=summary, help=text, context_settings=parsing)(function)
        app(arguments, prog_name="tandem")
