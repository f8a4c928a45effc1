"""Episodes on a real OpenEnv server."""

import asyncio
import json
import random
import re
from http.server import BaseHTTPRequestHandler

import pytest
import requests

from tandem.system.errors import InputError
from tests.commands import serving
from tests.episodes import running_agents

pytestmark = [pytest.mark.services, pytest.mark.anyio]

AGENT = "tandem.environments.openenv:play"


def bisecting(context):
    low, high = 1, int(re.search(r"1 to (\d+)", context)[1])
    for hint in re.findall("higher|lower", context):
        low, high = ((low + high) // 2 + 1, high) if hint == "higher" else (low, (low + high) // 2 - 1)
    return f'<think>{{"number": 0}}</think>I try {{"number": {(low + high) // 2}}}.'


def in_turn(*replies):
    return lambda context: replies[context.count("<|im_start|>assistant") - 1]


async def test_rewards_are_those_that_openenvs_own_client_gets(server, prompts):
    async with running_agents(prompts(f"openenv:{server}/many?highest=20@[:12]"), [AGENT], bisecting) as agents:
        samples = [sample for sample, _ in await agents.run(AGENT)]
    replies = [[each["content"] for each in sample.messages if each["role"] == "assistant"] for sample in samples]
    numbers = [[int(re.findall(r"\d+", text)[-1]) for text in each] for each in replies]
    seeds = [each.metadata["openenv"]["reset"]["seed"] for each in samples]
    games = {"url": f"{server}/many", "games": [*zip(seeds, numbers, strict=True)]}
    expected = requests.post(f"{server}/replay", json=games, timeout=60).json()

    assert ([each.reward for each in samples], len(set(expected)) > 2) == (expected, True)
    assert {(len(each.sequences), each.parts["done"]) for each in samples} == {(1, 1)}
    assert not any("secret" in context for context in agents.asked)


async def test_episodes_take_turns_on_a_server_with_one_session_and_outlast_its_pings(server, prompts):
    is_slow = [True]

    async def answer(context):
        await asyncio.sleep(2.6 if is_slow and is_slow.pop() else 0)
        return bisecting(context)

    async with running_agents(prompts(f"openenv:{server}/one@[:2]"), [AGENT], answer) as agents:
        scored = await agents.run(AGENT, samples=3)
    assert [failure for _, failure in scored] == [None] * 6
    for group in (scored[:3], scored[3:]):  # The row's seed gives each sample, and each rerun, the same game.
        assert len({json.dumps(sample.messages) for sample, _ in group}) == 1


async def test_the_model_is_told_of_a_bad_action_and_keeps_its_reward_at_a_limit(server, prompts):
    secret = random.Random(0).randint(1, 8)
    answer = in_turn("seven", '```json\n{"number": -1}\n```', "99", str(secret))
    found = prompts(f"openenv:{server}/many:all@[:1]")
    async with running_agents(found, [AGENT], answer) as agents:
        [(whole, _)] = await agents.run(AGENT)
        [(cut, _)] = await agents.run(AGENT, max_tokens=len(whole.response_tokens) - 4)
    assert (whole.reward, whole.parts) == (0.875, {"accuracy": 0, "done": 1, "refused_actions": 2})
    assert "number: Input should be a valid integer" in whole.messages[2]["content"]
    assert "No negative numbers." in whole.messages[4]["content"]
    assert (cut.reward, cut.parts["done"], cut.finish_reason) == (-0.125, 0, "length")


async def test_max_turns_and_a_prefill(server, prompts):
    found = prompts(f"openenv:{server}/many?max_turns=2@[:1]", prefill='{"number":')
    async with running_agents(found, [AGENT], lambda _: "99}") as agents:
        [(sample, _)] = await agents.run(AGENT)
    assert (sample.reward, len(agents.asked), len(sample.sequences)) == (-0.25, 2, 1)


async def test_an_environment_of_tools_shows_them(server, prompts):
    call = json.dumps({"type": "call_tool", "tool_name": "double", "arguments": {"number": 21}})
    async with running_agents(prompts(f"openenv:{server}/tools?max_turns=1@[:1]"), [AGENT], in_turn(call)) as agents:
        [(sample, failure)] = await agents.run(AGENT)
    assert failure is None
    assert all(each in agents.asked[0] for each in ('"name": "double"', "Double 21.", "tool_name"))
    assert "42" in sample.messages[-1]["content"]


def test_held_out_seeds_are_not_trained_on(server, rows):
    train, held_out = (
        {row["openenv"]["reset"]["seed"] for row in rows(f"openenv:{server}/many{part}")} for part in ("", ":eval")
    )
    assert (len(train), len(held_out), train & held_out) == (10_000, 200, set())


def test_another_kind_of_server_and_a_seed_are_refused(rows):
    with serving(BaseHTTPRequestHandler) as url:
        with pytest.raises(InputError, match="is no OpenEnv server"):
            rows(f"openenv:{url}")
        with pytest.raises(InputError, match="its own seed"):
            rows(f"openenv:{url}?seed=1")
