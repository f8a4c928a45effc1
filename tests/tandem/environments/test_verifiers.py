"""Environments that are written for verifiers, run by the real package."""

import asyncio
import json
import re

import pytest

from actors.rollout.episodes import TurnJournal
from tandem.run.fence import Fence
from tandem.run.turns import TurnFiles
from tandem.system.errors import InputError
from tests.episodes import running_agents
from tests.prompting import prompts_of

pytestmark = [pytest.mark.services, pytest.mark.anyio]

AGENT = "tandem.environments.verifiers:play"


def last_message(context):
    return re.findall(r"(?s)<\|im_start\|>\w+\n(.*?)<\|im_end\|>", context)[-1]


async def test_rewards_are_the_tasksets_own_for_one_turn_several_turns_and_a_tool(rows, tmp_path, qwen):
    def answer(context):
        said = last_message(context)
        if "Door" in said:
            return (
                f"<tool_call>{json.dumps({'name': 'codes_find', 'arguments': {'door': int(said[5:-1])}})}</tool_call>"
            )
        return {"0+1": "1", "1+1": "three", "green": "no"}.get(said, said)

    def journal():
        files = TurnFiles(Fence.take(tmp_path))
        return TurnJournal(files.read(1), lambda *entry: asyncio.to_thread(files.append, 1, *entry))

    listed = [*rows("verifiers:sums:all@[:2]"), *rows("verifiers:echoes:all"), rows("verifiers:lookups:all@[:4]")[3]]
    async with running_agents(prompts_of(listed, tmp_path, qwen), [AGENT], answer) as agents:
        scored = await agents.run(AGENT, turns=journal())
        assert [failure for _, failure in scored] == [None] * 4
        right, wrong, echo, tool = (sample for sample, _ in scored)
        num_asked, [(again, _)] = len(agents.asked), await agents.run(AGENT, [2], turns=journal())
        assert (again.reward, len(agents.asked)) == (echo.reward, num_asked)  # As after a crash: no turn is new.
        [(cut, failure)] = await agents.run(AGENT, [2], max_tokens=len(echo.response_tokens) - 10)

    assert (right.reward, right.parts) == (2 + 0.5 / 2, {"accuracy": 1, "right": 1, "brief": 1 / 2, "turns": 1})
    assert (wrong.reward, wrong.messages[0]) == (pytest.approx(0.5 / 6), {"role": "system", "content": "Add."})
    assert (echo.reward, [each["content"] for each in echo.messages[::2]]) == (2, ["red", "green", "blue"])
    assert (tool.reward, tool.messages[-2]["role"], tool.messages[-1]["content"]) == (1, "tool", "code-21")
    assert [len(each.sequences) for each in (right, echo, tool)] == [1, 1, 1]
    assert (failure, cut.reward, cut.finish_reason) == (None, 1, "length")


def test_the_two_parts_are_disjoint_and_make_up_the_taskset(rows):
    def questions(source):
        return [row["prompt"][-1]["content"] for row in rows(source)]

    train, held_out, whole = (questions(f"verifiers:sums{part}?taskset.size=300") for part in ("", ":eval", ":all"))
    assert (sorted(train + held_out), len(whole), 15 < len(held_out) < 45) == (sorted(whole), 300, True)
    assert set(questions("verifiers:sums:eval")) < set(held_out)
    assert len(questions("verifiers:lookups:eval")) == 200


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("summs", "taskset 'summs' not found"),
        ("sums?taskset.sise=3", "taskset.sise\n  Extra inputs"),
        ("json", "exports no Taskset"),
        ('sums?taskset.task.judges=[{"id":"reference"}]', "has no base_url"),
        ("sums?agent.harness.id=bash", "needs a sandbox. Add .agent.runtime.type=docker"),
        ("hosted", "would run on prime, a hosted service"),
        ("sums?id=user-sim", "exactly one of the roles assistant, user"),
    ],
)
def test_a_wrong_name_a_hosted_judge_and_a_shell_on_this_machine_are_refused(rows, source, message):
    with pytest.raises(InputError, match=message):
        rows(f"verifiers:{source}")


def test_a_runtime_that_the_user_names_keeps_verifiers_own_harness():
    from tandem.environments.verifiers import _config

    agents = [_config("sums", json.dumps(options))[0].agent for options in ({}, {"agent.runtime.type": "docker"})]
    assert [(each.runtime.type, each.harness.id) for each in agents] == [
        ("subprocess", "tandem_chat"),
        ("docker", "bash"),
    ]


def test_another_role_can_have_its_own_model_and_a_judge_in_code_has_no_hosted_default():
    import verifiers.v1 as vf

    from tandem.environments.verifiers import NO_URL, _config

    other = {"user.client.type": "eval", "user.client.base_url": "http://127.0.0.1:8000/v1", "user.model": "other"}
    config, role = _config("sums", json.dumps({"id": "user-sim"} | other))
    assert (role, config.user.runtime.type, config.user.harness.id) == ("assistant", "subprocess", "tandem_chat")
    assert vf.Judge().config.base_url == NO_URL
