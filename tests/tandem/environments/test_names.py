"""How environments are named, and what is refused before a run. These tests need none of the packages."""

import os
import socket
import sys

import pytest

from driver.preflight.data import DataCheck
from driver.settings.load import parse
from tandem.config.data_source import EnvironmentName, Source
from tandem.system.errors import InputError, MissingPackage


def config_of(*flags):
    return parse(["--model=smollm2", *flags]).config


def test_a_name_has_a_part_options_and_a_slice():
    source = Source.parse(text := "openenv:http://127.0.0.1:8000:eval?level=3&word=a%26b&hard=True&sizes=[1,2]@[:5]")
    options = {"level": 3, "word": "a&b", "hard": True, "sizes": [1, 2]}
    assert EnvironmentName.parse(source.name) == EnvironmentName("openenv", "http://127.0.0.1:8000", "eval", options)
    assert (str(source), source.rows_needed) == (text, 5)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("openenv:wordle", "openenv:http://HOST:PORT"),
        ("openenv:http://me:word@127.0.0.1", "no password"),
        ("reasoning-gym:leg_counting:test", "reasoning-gym:NAME:eval"),
        ("verifiers:sums?size", "KEY=VALUE"),
    ],
)
def test_a_malformed_name_is_refused(source, message):
    with pytest.raises(InputError, match=message):
        config_of(f"--data.train={source}")


def test_an_environment_brings_its_agent_and_reward_to_its_own_set_only():
    config = config_of(
        *("--reward.name=math", "--data.sources.a=verifiers:sums", "--data.sources.b=reasoning-gym:maze"),
        *("--data.sources.c.data=reasoning-gym:maze", "--data.sources.c.reward=f1"),
        *("--eval.sets.a=builtin:arithmetic-eval", "--eval.sets.d=openenv:http://127.0.0.1:8000:eval"),
    )
    assert [(each.agent, each.reward) for each in config.tasks] == [
        ("tandem.environments.verifiers:play", "from_agent"),
        (None, "tandem.environments.reasoning_gym:score"),
        (None, "f1"),
        (None, "math"),
        ("tandem.environments.openenv:play", "from_agent"),
    ]


@pytest.mark.parametrize("library", ["reasoning-gym", "verifiers"])
def test_a_missing_package_is_named_with_its_pip_command(library, monkeypatch):
    check = DataCheck(config_of(f"--data.train={library}:any"), os.environ, may_skip=True)
    with monkeypatch.context() as patch, pytest.raises(MissingPackage, match=rf"pip install 'tandem-rl\[{library}]'"):
        patch.setattr(sys, "path", [])
        check.read("environment")


def test_a_server_that_is_down_stops_a_run_and_is_noted_by_a_dry_run():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        config = config_of(f"--data.train=openenv:http://127.0.0.1:{closed.getsockname()[1]}")
        (dry := DataCheck(config, os.environ, may_skip=True)).read("environment")
        assert "No server answers at" in dry.blockers[0]
        with pytest.raises(InputError, match="No server answers at"):
            DataCheck(config, os.environ, may_skip=False).read("environment")
