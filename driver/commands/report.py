"""`tandem report`."""

import re
from collections.abc import Sequence
from pathlib import Path

from tandem.report.page import render
from tandem.run.folder import RunFolder
from tandem.system.errors import InputError, naming_bad_paths
from tandem.system.messages import printable
from tandem.system.paths import absolute
from tandem.system.publish import write_file


@naming_bad_paths()
def report(run_dirs: Sequence[Path], output: Path | None, steps: str) -> None:
    folders = [RunFolder(absolute(each)) for each in run_dirs]
    if not re.fullmatch(r"(\d+(,\d+)*)?", steps):
        raise InputError(f"--steps is {steps!r}, but it should be numbers with commas between, such as 7,20.")
    if output and output.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--output is {output}, but its name should end in .html.")
    page = render(folders, [int(each) for each in steps.split(",") if each])
    # A running job would write over its own page.
    own = folders[0].report.with_name("steps.html") if steps else folders[0].report
    target = absolute(output or (own if len(folders) == 1 else "comparison.html"))
    try:
        write_file(target, page)
    except OSError as error:
        raise InputError(f"{target} can't be written: {error.strerror}. Name another file with --output.") from None
    print(printable(str(target)))
