"""These run on a real GPU and on the pretend one. A real one compiles for each width, so the models share theirs."""

import functools

import pytest

from actors.compute import device
from actors.doctor import fixtures

COMMON = {"head_dim": 32, "max_position_embeddings": 1024}
"""With so short a context, no kernel is timed."""
SIZES = {"qwen3": fixtures.TINY | COMMON, "qwen3_moe": fixtures.SPARSE["qwen3_moe"] | COMMON}
SIZES["deepseek_v3"] = fixtures.SPARSE["deepseek_v3"] | {"max_position_embeddings": 1024}


@pytest.fixture(scope="session")
def half():
    return device.choose("cuda", "bfloat16")


@pytest.fixture(scope="session")
def bf16_models(tmp_path_factory):
    """Gives the folder of a bfloat16 model of one of SIZES, with changes."""

    @functools.cache
    def save(family, **changes):
        return fixtures.save_model(tmp_path_factory.mktemp(family), SIZES[family] | changes, family)

    return save
