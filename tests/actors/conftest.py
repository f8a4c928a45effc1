import pytest
import torch.distributed as dist

from actors import device
from actors.trainer.model import start_megatron
from tandem.parallelism import Parallelism


@pytest.fixture(scope="session")
def cpu():
    return device.choose("cpu", "float32")


@pytest.fixture(scope="session")
def megatron(cpu):
    """This process as the only rank."""
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    start_megatron(cpu, Parallelism())
    yield
    dist.destroy_process_group()
