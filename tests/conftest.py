import functools
import os

import hypothesis
import pytest
import torch
import torch.distributed as dist
import transformers

from actors.compute import device
from tandem.planner.parallelism import Parallelism
from tandem.system.environment import LOOPBACK, torch_network
from tests import tiny
from tests.commands import User
from tests.device import DEVICE, PRETENDING

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
hypothesis.settings.load_profile("seeded")

pytest.register_assert_rewrite("tests.end_to_end.retrace", "tests.end_to_end.drill")

transformers.logging.disable_progress_bar()
torch.set_num_threads(1)  # Tiny models gain nothing from more, and lose much while another process has a core.
os.environ.update(torch_network(LOOPBACK))  # Tests open torch's sockets in this process too.


def pytest_sessionstart():
    if DEVICE == "cuda" and not torch.cuda.is_available():
        pytest.exit(
            f"These tests need a GPU, and torch {torch.__version__} finds none. Try `make test-pretend-gpu`.", 1
        )


def pytest_collection_modifyitems(config, items):
    """Tests for another device are left out, and not skipped, since a skip fails in CI."""
    others = {"gpu": DEVICE != "cuda", "pretend_gpu": not PRETENDING}
    left_out = [item for item in items if any(others.get(mark.name) for mark in item.iter_markers())]
    config.hook.pytest_deselected(items=left_out)
    items[:] = [item for item in items if item not in left_out]


@pytest.fixture(scope="session")
def cpu():
    return device.choose("cpu", "float32")


@pytest.fixture(scope="session")
def compute():
    return device.choose(DEVICE, "float32")


@pytest.fixture(scope="session")
def megatron(compute):
    """This process as the only rank."""
    from actors.trainer.patches.setup import start_megatron

    dist.init_process_group(compute.backend, store=dist.HashStore(), rank=0, world_size=1)
    start_megatron(compute, Parallelism())
    yield
    dist.destroy_process_group()


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """Gives the folder of one of `tiny.MODELS` or `tiny.WITHOUT_FAMILY`."""
    return functools.cache(
        lambda name: tiny.save_model(tmp_path_factory.mktemp(name), **(tiny.MODELS | tiny.WITHOUT_FAMILY)[name])
    )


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
def anyio_backend():
    return "asyncio"


@pytest.fixture
def user(tmp_path):
    someone = User(tmp_path)
    yield someone
    if any(someone.home.glob("heads/*/head.json")):
        someone.run("python", "-c", "from driver.commands.main import main; main(['down'])")  # It may not be installed.


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """In CI a skip is a failure: it means that something wasn't installed."""
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"Skipped in CI: {report.longrepr}"
    return report
