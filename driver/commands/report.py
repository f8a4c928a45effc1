"""`tandem report`: writes one HTML page for a run, or for several to compare."""

import re
from pathlib import Path
from typing import Annotated

import typer

from tandem.report.page import render
from tandem.run.folder import RunFolder
from tandem.system.errors import InputError
from tandem.system.messages import printable
from tandem.system.paths import absolute
from tandem.system.publish import write_file


def report(
    run_dirs: Annotated[list[Path], typer.Argument(help="One run, or several to compare.")],
    output: Annotated[Path | None, typer.Option("--output", "-o", help="The page to write.")] = None,
    steps: Annotated[str, typer.Option(metavar="7,20", help="Show these steps' groups in full.")] = "",
) -> None:
    """It prints the page's path, which by default is the run's report.html, or comparison.html for several runs."""
    folders = [RunFolder(absolute(each)) for each in run_dirs]
    if not re.fullmatch(r"(\d+(,\d+)*)?", steps):
        raise InputError(f"--steps is {steps!r}, but it should be numbers with commas between, such as 7,20.")
    if output and output.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--output is {output}, but its name should end in .html.")
    page = render(folders, [int(each) for each in steps.split(",") if each])
    # A page with --steps gets another name, since a running job keeps rewriting report.html.
    default = folders[0].report.with_name("steps.html") if steps else folders[0].report
    target = absolute(output or (default if len(folders) == 1 else "comparison.html"))
    try:
        write_file(target, page)
    except OSError as error:
        raise InputError(f"{target} can't be written: {error.strerror}. Name another file with --output.") from None
    print(printable(str(target)))
