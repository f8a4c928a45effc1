"""Whole runs with agents: real clients, a mix of tasks, a judge and code, and all that may die on the way."""

import json
from collections import Counter

import pytest
import torch

from tandem.chat.template import ChatTemplate
from tandem.chat.tokenizer import Tokenizer
from tandem.run.journal import read_batch
from tests import sglang, tiny
from tests.commands import alive, flags, steps_of, succeeded, wait_for, write_lines
from tests.tandem.agents import clients

pytestmark = pytest.mark.slow

TEN_TURNS = """
import os, subprocess, time
from pathlib import Path
from openai import OpenAI
from tandem.agents.tools import journalled

HERE = Path(__file__).parent

@journalled
def tool(name):
    print(name, file=(HERE / "tools.log").open("a"), flush=True)
    return "ok"

def solve(talk):
    client, messages = OpenAI(base_url=talk.base_url, api_key=talk.api_key), talk.messages
    for turn in range(10):
        if turn == 8 and (HERE / f"hold-{talk.label}").exists():
            daemon = subprocess.Popen(["sleep", "600"], start_new_session=True)
            print(daemon.pid, file=(HERE / "held").open("a"), flush=True)
            time.sleep(600)
        reply = client.chat.completions.create(model="any", messages=messages[-3:], max_tokens=3).choices[0].message
        messages += [reply, {"role": "user", "content": tool(f"{talk.label} {talk.episode.place} {turn}")}]
    return sum(map(ord, reply.content)) % 5
"""
UNRULY = """
import asyncio, os, time

async def solve(talk):
    await talk.generate(2)
    number = 4 * talk.label + talk.episode.place[1]
    if number % 10 == 0:
        await [asyncio.sleep, block, crash][number // 10 % 3](600)
    talk.add("user", "More.")
    return len((await talk.generate(2)).text)

async def block(seconds): time.sleep(seconds)
async def crash(_): os._exit(1)
"""


def rows_by_source(run_dir, num_steps):
    batches = [read_batch(run_dir / "rollouts", step) for step in range(1, num_steps + 1)]
    groups = {each.group: each for batch in batches for each in batch}.values()
    return {name: [each.row for each in groups if each.source == name] for name in ("talks", "plain")}


@pytest.mark.drill("agent")
def test_a_mix_with_episodes_killed_at_turn_8_of_10_ends_in_the_same_bits(make_drill):
    whole, broken = make_drill(), make_drill()
    for drill in (whole, broken):
        (drill.task / "agent.py").write_text(TEN_TURNS)
        rows = write_lines(drill.task / "rows.jsonl", [{"prompt": f"q{n}", "label": n, "split": ""} for n in range(20)])
        for key in ("data.train", "data.eval", "data.prompt_key"):
            del drill.settings[key]
        drill.settings |= {"data.sources.plain": rows, "data.sources.talks.data": rows, "data.sources.talks.weight": 3}
        drill.settings |= {"data.sources.talks.agent": f"{drill.task}/agent.py:solve", "data.shuffle": False}
        drill.settings |= {"data.sources.talks.reward": "from_agent", "data.sources.talks.max_tokens": 99}
        drill.settings |= {"rollout.samples": 2}
    held = broken.task / "held"
    (broken.task / "hold-4").touch()
    broken.arm("optimizer-5")
    whole.start()
    broken.start()
    broken.until(lambda: held.exists() and len(held.read_text().split()) == 2)
    (broken.task / "hold-4").unlink()
    broken.until(lambda: len(list(broken.dir.glob("rollouts/_groups/*"))) == 1)  # Nothing else is being generated.
    broken.send("session")
    wait_for(lambda: not any(alive(int(pid)) for pid in held.read_text().split()), 10)
    with broken.at("optimizer-5"):
        broken.send("job")
    broken.ends(1)
    broken.run()
    whole.ends(0)

    assert broken.same_bits_as(whole.dir)
    assert rows_by_source(broken.dir, 6) == {"talks": list(range(9)), "plain": list(range(3))}
    for log in ("faults/generated.log", "tools.log"):
        done, needed = (Counter((each.task / log).read_text().splitlines()) for each in (broken, whole))
        assert (done, len(done) >= 9 * 2 * 10) == (needed, True)
    assert sum(line["sequences"] for line in steps_of(whole.dir)) == 9 * 2 * 9 + 3 * 2
    assert not list(broken.dir.glob("rollouts/_turns/*"))


def test_with_one_episode_in_ten_hanging_blocking_or_crashing_no_other_is_lost(drill):
    (drill.task / "agent.py").write_text(UNRULY)
    rows = write_lines(drill.task / "rows.jsonl", [{"prompt": f"q{n}", "label": n} for n in range(100)])
    drill.settings |= {"data.train": rows, "data.eval": "null", "data.prompt_key": "prompt", "run.steps": 50}
    drill.settings |= {"rollout.agent": f"{drill.task}/agent.py:solve", "reward.name": "from_agent"}
    drill.settings |= {"rollout.agent_seconds": 1, "rollout.max_tokens": 60, "run.deterministic": False}
    output = drill.run("--checkpoint.every=0")
    samples = [each for step in range(1, 51) for each in read_batch(drill.dir / "rollouts", step)]
    lost = sorted(4 * each.label + number % 4 for number, each in enumerate(samples) if each.reward is None)
    assert (len(samples), lost) == (400, list(range(0, 400, 10)))
    assert "rows.jsonl, line " in output
    assert "Replacing" not in output


@pytest.fixture(scope="module")
def tool_user(tmp_path_factory):
    """A tiny model that has learned to call `add`, and then to answer briefly."""
    folder = tiny.save_model(tmp_path_factory.mktemp("tool_user"), max_position_embeddings=1024, initializer_range=0.05)
    model, template = tiny.load(folder), ChatTemplate(Tokenizer(folder), {})
    messages = [{"role": "system", "content": clients.SYSTEM}, {"role": "user", "content": "Add."}]
    tools = [{"type": "function", "function": clients.ADD | {"parameters": clients.SCHEMA}}]
    _, prompt = template.prompt(messages, tools)
    call = '<tool_call>{"name":"add","arguments":{"b":2,"a":1}}</tool_call><|im_end|>\n<|im_start|>tool\n3<|im_end|>\n'
    responses = [template.encode(f"{call}<|im_start|>assistant\n{answer}<|im_end|>") for answer in ("3", "Three")]
    adam = torch.optim.Adam(model.parameters(), 5e-3)
    for _ in range(200):
        adam.zero_grad()
        (-sum(tiny.logprobs(model, prompt, each).mean() for each in responses)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        adam.step()
    model.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("engine", ["embedded", pytest.param("sglang", marks=pytest.mark.services)])
def test_real_clients_train_on_the_servers_own_logprobs(engine, regular, tool_user):
    (folder := regular.folder / f"clients-{engine}").mkdir()
    rows = [{"prompt": "Add.", "label": 3, "stream": each, "summarize": True} for each in (False, True)]
    data = str(write_lines(folder / "rows.jsonl", rows))
    sources = {name: {"data": data, "agent": f"{clients.__file__}:{name}"} for name in clients.NAMES}
    settings = {"model": tool_user, "run.dir": folder / "run", "run.steps": 2, "data.sources": json.dumps(sources)}
    settings |= {"reward.name": "from_agent", "rollout.prompts": 10, "rollout.samples": 2, "rollout.temperature": 0.7}
    settings |= {"trainer.skip_zero_advantage": False, "optimizer.lr": 1e-5, "trainer.dp": 1 + (engine == "embedded")}
    succeeded(regular.tandem("run", *flags(settings | (sglang.settings() if engine == "sglang" else {}))))

    assert [line["logprob_gap"] < 1e-4 < line["grad_norm"] for line in steps_of(folder / "run")] == [True, True]
    model, used_the_tool = tiny.load(tool_user), set()
    for sample in read_batch(folder / "run/rollouts", 1):
        assert (sample.reward is not None, len(sample.sequences)) == (True, 1 + (sample.source == "chat"))
        for each in sample.sequences:
            expected = tiny.logprobs(model, each.prompt_tokens, each.response_tokens, 0.7).detach().numpy()
            assert abs(expected - each.logprobs)[each.mask].max() < 1e-4
        if any(each["role"] == "tool" and each["content"] == "3" for each in sample.sequences[0].messages):
            used_the_tool.add((sample.source, sample.metadata["stream"]))
    assert used_the_tool == {(name, stream) for name in clients.NAMES for stream in (False, True)}


ASKS_THE_JUDGE = """
from tandem.rewards import judge

async def reward(sample):
    return {"reward": sample.response_tokens[0] % 2, "said": sum(map(ord, await judge.ask("Well?", max_tokens=4)))}
"""
WRITES_ITS_PROMPT = """
from dataclasses import replace

def solve(talk):  # A random model writes no programs.
    talk.generate(1)
    return replace(talk.as_sample(), response=f"x = 1\\n{talk.messages[0]['content']}")
"""
PROGRAMS = ["pass", "while True: pass", "import os\nwhile True: os.fork()", "bytearray(10**10)", "exit(0)"]


def test_a_served_judge_outlives_a_kill_and_programs_over_their_limits_score_0(drill, other_qwen):
    (drill.task / "judged.py").write_text(ASKS_THE_JUDGE)
    (drill.task / "writer.py").write_text(WRITES_ITS_PROMPT)
    rows = [{"prompt": each, "label": "assert x == 1"} for each in PROGRAMS]
    code = {"data": str(write_lines(drill.task / "code.jsonl", rows)), "prompt_key": "prompt", "reward": "code"}
    code["agent"] = f"{drill.task}/writer.py:solve"
    drill.settings |= {"judge.model": other_qwen, "reward.name": f"{drill.task}/judged.py:reward", "code.seconds": 1}
    drill.settings |= {"eval.sets.code": json.dumps(code), "run.steps": 4}
    drill.arm("optimizer-2")
    drill.start()
    with drill.at("optimizer-2"):
        drill.send("server", index=1)
    assert "The judge: " in drill.ends(0)

    judge, tokenizer = tiny.load(other_qwen), Tokenizer(other_qwen)
    _, question = ChatTemplate(tokenizer, {}).prompt([{"role": "user", "content": "Well?"}], ())
    reply = judge.generate(torch.tensor([question]), max_new_tokens=4, do_sample=False)[0, len(question) :].tolist()
    said = sum(map(ord, tokenizer.reply_decoder(())(reply)))
    assert [(line["reward/said"], line["reward_failures"]) for line in steps_of(drill.dir)] == [(said, 0)] * 4
    assert [each.reward for each in read_batch(drill.dir / "rollouts/_eval/code", 4)] == [1, 0, 0, 0, 0]
