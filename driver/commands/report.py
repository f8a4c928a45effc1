"""`tandem report`: writes one HTML page for a run, or for several to compare."""

import re
from pathlib import Path
from typing import Annotated

import typer

from driver.api.run import Run
from tandem.report.page import write_report
from tandem.report.samples import Wanted
from tandem.system.errors import InputError
from tandem.system.messages import printable
from tandem.system.paths import absolute


def report(
    run_dirs: Annotated[list[Path], typer.Argument(help="One run, several to compare, or a sweep's folder.")],
    output: Annotated[Path | None, typer.Option("--output", "-o", help="The page to write.")] = None,
    steps: Annotated[str, typer.Option(metavar="7,20", help="Show these steps' groups in full.")] = "",
    prompt: Annotated[str, typer.Option(metavar="[SOURCE:]ROW", help="Show this prompt's group at each step.")] = "",
) -> None:
    """It prints the page's path, which by default is the run's report.html, or comparison.html for several runs."""
    if not re.fullmatch(r"(\d+(,\d+)*)?", steps):
        raise InputError(f"--steps is {steps!r}, but it should be numbers with commas between, such as 7,20.")
    source, _, row = prompt.rpartition(":")
    if prompt and not re.fullmatch(r"\d+", row):
        raise InputError(f"--prompt is {prompt!r}, but it should be a row's number from 0, such as 17 or math:17.")
    wanted = Wanted(tuple(int(each) for each in steps.split(",") if each), (source, int(row)) if prompt else None)
    paths = [absolute(each) for each in run_dirs]
    inside = {each: [] if (each / "run.json").exists() else sorted(each.glob("*/run.json")) for each in paths}
    runs = [Run(path) for each, found in inside.items() for path in [file.parent for file in found] or [each]]
    if not output and len(paths) == 1 and inside[paths[0]]:
        output = paths[0] / wanted.file_name
    print(printable(str(write_report([each.folder for each in runs], output and absolute(output), wanted))))
