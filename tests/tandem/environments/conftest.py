"""`make test-environments` runs this folder in the venv that has the packages, so tests import them only when run."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tandem.config.data_source import Source
from tandem.environments.listing import rows_of
from tests.prompting import prompts_of

HERE = Path(__file__).parent


@pytest.fixture(autouse=True)
def private_home(tmp_path, monkeypatch):
    """verifiers keeps files in the home folder, and would read a login there."""
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("TANDEM_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("PRIME_INFERENCE_URL", raising=False)
    monkeypatch.setenv("PYTHONPATH", str(HERE / "tasksets"))
    monkeypatch.syspath_prepend(HERE / "tasksets")


@pytest.fixture(scope="session")
def server():
    """The URL of a real OpenEnv server. Requests wait in the socket's queue until it has started."""
    quiet = {"FASTMCP_CHECK_FOR_UPDATES": "off", "GRADIO_ANALYTICS_ENABLED": "False", "HF_HUB_OFFLINE": "1"}
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [f"{sys.prefix}/openenv/bin/python", HERE / "guessing_server.py", str(listener.fileno())]
        process = subprocess.Popen(command, pass_fds=[listener.fileno()], env=os.environ | quiet)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    yield url
    process.kill()
    process.wait()


@pytest.fixture
def rows():
    return lambda source: list(rows_of(Source.parse(source)))


@pytest.fixture
def prompts(rows, tmp_path, qwen):
    return lambda source, **settings: prompts_of(rows(source), tmp_path, qwen, label_key="label", **settings)
