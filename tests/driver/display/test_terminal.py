import io
import time

import pytest
from rich.console import Console

from driver.display import stages, terminal
from tests.commands import succeeded
from tests.made_up_runs import make_run


@pytest.fixture
def screen(monkeypatch):
    def make(is_terminal):
        plain = {"markup": False, "highlight": False, "width": 100, "_environ": {"TERM": "xterm"}}
        monkeypatch.setattr(terminal, "console", Console(file=io.StringIO(), force_terminal=is_terminal, **plain))
        return terminal.console.file.getvalue

    return make


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_models_text_cannot_drive_the_terminal(is_terminal, screen):
    seen = screen(is_terminal)
    with terminal.job_progress() as show:
        show("Evaluating \x1b]0;title\x07...")
        show("step 1/4  [red]<script>\x1b[5m\x9b2J")
    assert r"[red]<script>\x1b[5m\x9b2J" in seen()
    assert not any(each in seen() for each in ("\x1b]", "\x07", "\x1b[5m", "\x9b"))
    assert ("\x1b" in seen(), "25%" in seen()) == (is_terminal, is_terminal)


def test_without_a_terminal_a_stage_has_a_line_for_each_further_tenth(screen, monkeypatch):
    monkeypatch.setattr(stages, "LINE_SECONDS", 0.001)
    seen, shares = screen(False), [0.05, 0.31, 0.35, 0.72]
    with terminal.stage("Downloading it", lambda: shares.pop(0) if shares else 0.72):
        while shares:
            time.sleep(0.01)
    assert seen().splitlines() == ["Downloading it...", "Downloading it... 31%", "Downloading it... 72%"]


@pytest.mark.parametrize("arguments", [["--help"], ["status"], ["status", "run"]])
def test_the_quick_commands_import_nothing_heavy(arguments, user):
    make_run(user.folder / "run", 4)
    report = succeeded(user.tandem(*arguments, PYTHONPROFILEIMPORTTIME=1)).stderr
    imported = {line.split()[-1] for line in report.splitlines()}
    assert "typer" in imported
    assert not imported & {"aiohttp", "huggingface_hub", "numpy", "pyarrow", "ray", "torch", "transformers", "wandb"}
