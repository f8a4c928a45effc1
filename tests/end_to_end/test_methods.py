"""Whole runs with LoRA, a teacher, a critic and pairs: killed, exported, and on real SGLang."""

import json
import random
import time

import numpy as np
import peft
import pytest
import torch

from tandem.columns import ROUTES, TEACHER_LOGPROBS, flattened
from tandem.run.journal import read_batch
from tests import servers, sglang, tiny
from tests.actors.trainer import methods
from tests.commands import steps_of, succeeded, write_lines
from tests.servers import PROMPT

LORA = {"lora.rank": 4, "optimizer.lr": 3e-3}
PPO = {"algorithm.name": "ppo", "critic.warmup_steps": 1, "critic.lr": 1e-3, "optimizer.updates": 2}
TWO_TURNS = """
async def solve(talk):
    await talk.generate(3)
    talk.add("user", "Go on.")
    await talk.generate(3)
"""


def settings_of(method, drill, teacher):
    if method == "dpo":
        rows = [{"prompt": f"Say {n}", "chosen": f"It is {n}.", "rejected": "No" + "!" * n} for n in range(12)]
        write_lines(file := drill.task / "pairs.jsonl", rows)
        return {"algorithm.name": "dpo", "data.train": file, "data.eval": f"{file}@[:3]", "data.prompt_key": "prompt"}
    together = LORA | PPO | {"algorithm.distill": 0.1, "teacher.model": teacher, "algorithm.kl": 0.01}
    together |= {"rollout.top_p": 0.8, "optimizer.name": "muon"}
    distill = {"algorithm.name": "distill", "teacher.model": teacher}
    return {"lora": LORA, "ppo": PPO, "distill": distill, "together": together}[method]


def logits(model):
    return model(torch.tensor([PROMPT])).logits.detach()


def check_adapter(run_dir, base):
    adapted, merged = (
        logits(peft.PeftModel.from_pretrained(tiny.load(base), run_dir / "adapter")),
        tiny.load(run_dir / "hf"),
    )
    torch.testing.assert_close(adapted, logits(merged), atol=1e-4, rtol=0)
    assert (adapted - logits(tiny.load(base))).abs().max() > 0.1


@pytest.mark.parametrize(
    "method",
    [
        *(pytest.param(each, marks=pytest.mark.slow) for each in ("lora", "distill", "ppo", "dpo")),
        pytest.param("together", marks=pytest.mark.services),
    ],
)
def test_a_run_that_is_killed_at_a_random_moment_ends_with_an_unbroken_runs_bits(method, make_drill, qwen, other_qwen):
    unbroken, killed = make_drill(), make_drill()
    for each in (unbroken, killed):
        each.settings |= settings_of(method, each, other_qwen) | {"run.steps": 7}
    unbroken.run()
    steps = steps_of(unbroken.dir)
    killed.arm("optimizer-7")  # So that the run can't end before it is killed.
    killed.start()
    killed.says("step 3/7")
    time.sleep(random.Random(method).uniform(0, steps[-2]["time"] - steps[2]["time"]))
    killed.send("rank")
    with killed.at("optimizer-7"):
        pass
    assert "Attempt 2" in killed.ends(0)
    assert killed.same_bits_as(unbroken.dir)
    assert not torch.equal(logits(tiny.load(killed.dir / "hf")), logits(tiny.load(qwen)))
    assert max(line.get("logprob_gap", 0) for line in steps) < 1e-4
    if "teacher.model" in killed.settings:
        for each in read_batch(killed.dir / "rollouts", 7):
            expected = tiny.logprobs(tiny.load(other_qwen), each.prompt_tokens, each.response_tokens)
            assert each.columns[TEACHER_LOGPROBS].tolist() == pytest.approx(expected.tolist(), abs=1e-4)
    if "lora.rank" in killed.settings:
        check_adapter(killed.dir, qwen)
        succeeded(killed.user.tandem("export", killed.dir, killed.task / "exported"))
        torch.testing.assert_close(tiny.stored(killed.task / "exported"), tiny.stored(killed.dir / "hf"))


@pytest.mark.services
def test_sglang_samples_from_an_adapter_that_peft_made_and_goes_on_as_it_moves(drill, qwen):
    made = peft.get_peft_model(tiny.load(qwen), peft.LoraConfig(r=4, use_rslora=True, init_lora_weights=False))
    made.save_pretrained(drill.task / "theirs")
    drill.settings |= sglang.settings() | {"lora.load": drill.task / "theirs", "rollout.top_p": 0.8, "run.steps": 4}
    drill.settings |= {"optimizer.lr": 1e-2, "trainer.dp": 2}
    assert "only the adapter is sent" in drill.run()
    assert max(line["logprob_gap"] for line in steps_of(drill.dir)) < 1e-4

    batch, terms = read_batch(drill.dir / "rollouts", 1), []
    for each in batch:
        new = methods.nucleus_logprobs(made, each.prompt_tokens, each.response_tokens, 0.8, 0.7)
        new = new[range(len(new)), each.response_tokens]
        assert each.logprobs.tolist() == pytest.approx(new.tolist(), abs=1e-4)
        terms.append((-methods.advantage(each, batch) * new).mean())
    methods.mean(terms).backward()
    norm = torch.nn.utils.clip_grad_norm_(made.parameters(), 1e9).item()
    assert steps_of(drill.dir)[0]["grad_norm"] == pytest.approx(norm, rel=1e-3)
    assert (logits(made) - logits(tiny.load(drill.dir / "hf"))).abs().max() > 0.1
    check_adapter(drill.dir, qwen)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("engine", "fault", "message"),
    [
        ("embedded", "no-adapter", "without the adapter"),
        ("sglang", "no-adapter", "without the adapter"),
        ("embedded", "misnamed", "belongs to no linear layer"),
        ("sglang", "misnamed", "No server is left"),
    ],
)
def test_a_server_that_would_not_sample_from_the_adapter_gets_no_request(engine, fault, message, drill):
    drill.settings |= LORA | (sglang.settings() if engine == "sglang" else {}) | {"run.on_failure": "free"}
    drill.arm(fault)
    assert message in drill.run(code=1)
    assert not [*drill.dir.glob("rollouts/step_*")]


@pytest.mark.slow
def test_sglangs_routes_are_journalled_for_every_token_of_an_episode_and_merged_experts_are_served(drill, models):
    (drill.task / "agent.py").write_text(TWO_TURNS)
    drill.settings |= sglang.settings() | LORA | {"model": (folder := models("qwen3_moe")), "run.steps": 3}
    drill.settings |= {"rollout.agent": f"{drill.task}/agent.py:solve", "rollout.max_tokens": 60, "data.eval": "null"}
    drill.settings["rollout.replay_routes"] = True
    assert "replays the servers' routes" in drill.run()
    assert max(line["logprob_gap"] for line in steps_of(drill.dir)) < 1e-4
    model = tiny.load(folder)
    for each in read_batch(drill.dir / "rollouts", 1):
        fed = torch.tensor([[*each.prompt_tokens, *each.response_tokens[:-1]]])
        chosen = torch.stack(model(fed, output_router_logits=True).router_logits, 1).topk(2).indices.sort().values
        assert np.sort(flattened(each.columns, ROUTES)[0].reshape(-1, 2, 2)).tolist() == chosen.tolist()
    check_adapter(drill.dir, folder)


@pytest.mark.slow
def test_a_teacher_at_a_url_scores_stale_episodes_and_is_left_as_it_was(drill, other_qwen, tmp_path):
    (drill.task / "agent.py").write_text(TWO_TURNS)
    with servers.running("sglang", other_qwen, tmp_path) as teacher:
        drill.settings |= LORA | {"algorithm.name": "distill", "teacher.url": teacher.url, "run.deterministic": False}
        drill.settings |= {"rollout.agent": f"{drill.task}/agent.py:solve", "rollout.max_tokens": 60}
        drill.settings |= {"rollout.max_staleness": 1, "rollout.top_k": 20}
        assert "TANDEM_TEACHER_KEY" in drill.run(code=2)
        drill.env = {"TANDEM_TEACHER_KEY": teacher.key}
        drill.run()
        assert json.loads(teacher.call("model_info", "GET").text)["weight_version"] == "default"
    for each in read_batch(drill.dir / "rollouts", 6):
        expected = tiny.logprobs(tiny.load(other_qwen), each.prompt_tokens, each.response_tokens)
        assert each.columns[TEACHER_LOGPROBS].tolist() == pytest.approx(expected.tolist(), abs=1e-4)
    assert all("teacher_kl" in line and "reward" not in line for line in steps_of(drill.dir))
