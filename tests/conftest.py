import os

import hypothesis
import pytest

from tandem.environment import LOOPBACK, torch_network
from tests import tiny
from tests.commands import User

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
hypothesis.settings.load_profile("seeded")

pytest.register_assert_rewrite("tests.end_to_end.retrace", "tests.end_to_end.drill")

os.environ.update(torch_network(LOOPBACK))  # Tests open torch's sockets in this process too.


@pytest.fixture(scope="session")
def qwen(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("qwen"))


@pytest.fixture(scope="session")
def other_qwen(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("other_qwen"), seed=1)


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """It differs from `qwen` in all that it can: untied, sharded, with its own head size and Llama 3's RoPE."""
    rope = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    return tiny.save_model(
        tmp_path_factory.mktemp("llama"),
        "llama",
        shard_size="100KB",
        tie_word_embeddings=False,
        head_dim=32,
        num_key_value_heads=1,
        max_position_embeddings=16384,
        rope_parameters=rope | {"original_max_position_embeddings": 8192},
    )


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
