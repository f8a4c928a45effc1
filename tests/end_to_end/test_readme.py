"""The README's commands, as they stand there, and the docs' links."""

import re
import sys
from pathlib import Path

import pytest

from tests.commands import ROOT, steps_of, succeeded
from tests.end_to_end.test_installed import copy_of_checkout
from tests.end_to_end.test_real_models import smollm2  # noqa: F401 (a fixture)

PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md")]


@pytest.mark.slow
@pytest.mark.usefixtures("smollm2")
def test_the_readmes_commands(user):
    """`make setup` finds this venv, and ARGS keeps `make run` short and `make test` from starting anew."""
    copy_of_checkout(user.folder)
    (user.folder / ".venv").symlink_to(Path(sys.executable).parent.parent)
    script = "\n".join(re.findall(r"```sh\n(.*?)```", PAGES[0].read_text(), re.DOTALL))
    shorter = """make() {
        case $1 in run) ARGS='--run.steps 2' ;; test) ARGS='--collect-only tests/driver/settings/test_config.py' ;; esac
        ARGS=$ARGS command make --old-file=.venv/.installed "$@"
    }"""
    succeeded(user.run("bash", "-exc", f"{shorter}\n{script}"))
    assert [len(steps_of(run)) for run in sorted(user.folder.glob("runs/*"))] == [2, 3]
    assert "smollm2-mine" in (user.folder / "comparison.html").read_text()
