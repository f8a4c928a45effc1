"""Prints a dry run: the settings, the job's variables, the layout, and what a launcher would submit."""

import json
import textwrap
from collections.abc import Mapping
from dataclasses import asdict

import yaml

from driver.display.terminal import show
from driver.preflight.checks import CheckedRun
from tandem.config.schema import Config
from tandem.system.errors import InputError
from tandem.system.hidden_values import HIDDEN
from tandem.system.messages import printable

CLOSING_LINE = "This was a dry run: nothing was started."


def print_run(
    config: Config,
    checked: CheckedRun | None,
    entrypoint: list[str],
    env: dict[str, str],
    files: Mapping[str, str],
    *,
    as_json: bool,
) -> None:
    """Prints a settings file with the rest as comments, or JSON. It raises afterwards if a real run would fail."""
    if checked:
        config = config.with_changes("trainer", token_budget=checked.layout.token_budget)
    env = env | {name: value for name, value in config.env.items() if HIDDEN.fullmatch(value)}
    if as_json:
        report: dict[str, object] = {"config": config.model_dump(mode="json"), "env": env}
        report |= {"entrypoint": entrypoint, "files": files}
        if checked:
            report["layout"] = asdict(layout := checked.layout) | {"num_ranks": layout.num_ranks}
            report["memory"] = asdict(checked.memory)
            needed = sum(layout.trainer_bundles + layout.server_bundles) * (layout.device != "cpu")
            report["gpus"] = {"run": needed, "cluster": sum(node.gpus for node in checked.nodes)}
        print(json.dumps(report, indent=2))
    else:
        print(yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False, width=1000))
        print(textwrap.indent(yaml.safe_dump({"The job's variables": env}, sort_keys=False, width=1000), "# "))
        print_files(files)
    show("\n".join([*([checked.layout.describe(), *checked.advice, *checked.notes] if checked else []), CLOSING_LINE]))
    if checked and checked.blockers:
        raise InputError("\n".join(["A real run would stop here.", *checked.blockers]))


def print_files(files: Mapping[str, str]) -> None:
    for name, text in files.items():
        print(printable(f"--- {name} ---\n{text.rstrip()}\n"))
