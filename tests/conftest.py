import functools
import os

import hypothesis
import pytest
import torch
import transformers

from tandem.environment import LOOPBACK, torch_network
from tests import tiny
from tests.commands import User

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
hypothesis.settings.load_profile("seeded")

pytest.register_assert_rewrite("tests.end_to_end.retrace", "tests.end_to_end.drill")

transformers.logging.disable_progress_bar()
torch.set_num_threads(1)  # Tiny models gain nothing from more, and lose much while another process has a core.
os.environ.update(torch_network(LOOPBACK))  # Tests open torch's sockets in this process too.


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """Gives the folder of one of `tiny.MODELS`."""
    return functools.cache(lambda name: tiny.save_model(tmp_path_factory.mktemp(name), **tiny.MODELS[name]))


@pytest.fixture(scope="session")
def qwen(models):
    return models("qwen")


@pytest.fixture(scope="session")
def other_qwen(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("other_qwen"), seed=1)


@pytest.fixture(scope="session")
def llama(models):
    return models("llama")


@pytest.fixture
def user(tmp_path):
    someone = User(tmp_path)
    yield someone
    if any(someone.home.glob("heads/*/head.json")):
        someone.tandem("down")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """In CI a skip is a failure: it means that something wasn't installed."""
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"Skipped in CI: {report.longrepr}"
    return report
