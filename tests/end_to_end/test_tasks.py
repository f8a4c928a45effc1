"""SFT, RL with a tool that starts from its result, and evaluation, as whole runs which transformers retraces."""

import json
import re

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
import transformers

from tandem.run.journal import read_batch
from tests import sglang, tiny
from tests.commands import flags, read_lines, steps_of, succeeded, write_lines

SFT_STEPS = 60
QUESTIONS = [(1, 2), (2, 4), (3, 1), (4, 4)]


def conversation(a, b):
    call = json.dumps({"name": "calculator", "arguments": {"expression": f"{a}+{b}"}})
    turns = [f"{a}+{b}", f"<tool_call>{call}</tool_call>", str(a + b), f"{a + b}"]
    return [
        {"role": role, "content": text}
        for role, text in zip(["user", "assistant", "tool", "assistant"], turns, strict=True)
    ]


@pytest.fixture(scope="module")
def sft_run(regular, qwen):
    """A run that teaches the tiny model to call the calculator."""
    (folder := regular.folder / "tools").mkdir()
    data = write_lines(folder / "conversations.jsonl", [{"messages": conversation(*each)} for each in QUESTIONS])
    settings = {"model": qwen, "run.dir": folder / "sft", "run.steps": SFT_STEPS, "optimizer.lr": 1e-2}
    settings |= {"data.train": data, "data.eval": data, "data.prompt_key": "messages", "checkpoint.every": 0}
    result = succeeded(regular.tandem("run", "sft", *flags(settings), "--trainer.token_budget=300"))
    assert "with 1 trainer rank in float32" in result.stderr
    return folder / "sft"


def loss_by_transformers(model, tokenizer):
    texts = [tokenizer.apply_chat_template(conversation(*each), tokenize=False) for each in QUESTIONS]
    encoded = tokenizer(texts, return_offsets_mapping=True, add_special_tokens=False, return_tensors="pt")
    labels = torch.full_like(encoded.input_ids, -100)
    for row, text in enumerate(texts):
        for turn in re.finditer(r"assistant\n(.*?<\|im_end\|>)", text):
            starts = encoded.offset_mapping[row, :, 0]
            trained = (turn.start(1) <= starts) & (starts < turn.end(1))
            labels[row, trained] = encoded.input_ids[row, trained]
    return model(encoded.input_ids, labels=labels).loss


@pytest.mark.slow
def test_sfts_loss_is_that_of_transformers(sft_run, qwen):
    model, tokenizer, steps = tiny.load(qwen), transformers.AutoTokenizer.from_pretrained(qwen), steps_of(sft_run)
    adam = torch.optim.AdamW(model.parameters(), weight_decay=0)
    for line in steps[:4]:
        adam.zero_grad()
        (loss := loss_by_transformers(model, tokenizer)).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        assert (line["loss"], line["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-3)
        adam.param_groups[0]["lr"] = line["lr"]
        adam.step()
    held_out = [line["eval/loss"] for line in read_lines(sft_run / "metrics.jsonl") if "eval/loss" in line]
    expected = [loss_by_transformers(tiny.load(each), tokenizer).item() for each in (qwen, sft_run / "hf")]
    assert held_out == pytest.approx(expected, rel=1e-4)
    assert [path.name for path in sft_run.glob("logs/*-0.log")] == ["trainer-0.log"]  # It has no server.


def tool_settings(sft_run):
    rows = [{"prompt": f"{a}+{b}", "label": a + b} for a, b in QUESTIONS]
    questions = write_lines(sft_run.parent / "questions.jsonl", rows)
    settings = {"model": sft_run / "hf", "data.train": questions, "data.eval": questions, "run.steps": 2}
    return settings | {
        "rollout.prompts": 2,
        "rollout.temperature": 0.9,
        "rollout.max_tokens": 130,
        "optimizer.lr": 2e-4,
    }


def check_turns(run_dir, start):
    assert [line["logprob_gap"] < 1e-4 < line["grad_norm"] for line in steps_of(run_dir)] == [True, True]
    model, tokenizer, num_answered = tiny.load(start), transformers.AutoTokenizer.from_pretrained(start), 0
    for each in read_batch(run_dir / "rollouts", 1):
        expected = tiny.logprobs(model, each.prompt_tokens, each.response_tokens, 0.9).detach().numpy()
        turns = np.split(abs(expected - each.logprobs), np.flatnonzero(np.diff(each.mask)) + 1)[::2]
        assert max(turn.mean() for turn in turns) < 1e-4
        if [message["role"] for message in each.messages] == ["user", "assistant", "tool", "assistant"]:
            result = each.messages[2]["content"]
            given = f"\n<|im_start|>tool\n{result}<|im_end|>\n<|im_start|>assistant\n"
            assert (len(turns), tokenizer.decode(each.response_tokens[~each.mask])) == (2, given)
            num_answered += result.isdigit()
    assert num_answered


@pytest.fixture(scope="module")
def rl_run(sft_run, regular):
    (regular.folder / "mine.py").write_text(
        "import os\ndef brief(s): return -len(s.response_tokens) * int(os.environ['ONE'])"
    )
    (regular.folder / ".env").write_text("ONE=1")
    settings = tool_settings(sft_run) | {"run.dir": sft_run.parent / "rl", "reward.add.mine:brief": 0.01}
    settings |= {"algorithm.name": "dapo", "algorithm.kl": 0.01, "optimizer.updates": 2}
    succeeded(regular.tandem("run", "calculator", *flags(settings)))
    return settings["run.dir"]


@pytest.mark.slow
def test_the_tool_example_trains_on_what_the_server_sampled_in_every_turn(rl_run, sft_run):
    check_turns(rl_run, sft_run / "hf")
    first, second = steps_of(rl_run)
    assert first["reward"] == pytest.approx(first["reward/math"] + 0.01 * first["reward/brief"])
    assert 0 < first["kl"] < second["kl"]


@pytest.mark.slow
@pytest.mark.services
def test_so_it_does_on_sglang(sft_run, regular):
    settings = tool_settings(sft_run) | {"run.dir": sft_run.parent / "sglang", "algorithm.entropy": 0.01}
    succeeded(regular.tandem("run", "calculator", *flags(settings | sglang.settings())))
    check_turns(settings["run.dir"], sft_run / "hf")


@pytest.mark.slow
def test_eval_alone_repeats_the_runs_last_evaluation_and_gives_pass_at_k(rl_run, regular):
    several = json.dumps({"data": f"{rl_run.parent}/questions.jsonl@[:2]", "samples": 4})
    result = succeeded(regular.tandem("eval", rl_run, "--eval.sets.few", several, "--json"))
    found, last = json.loads(result.stdout), read_lines(rl_run / "metrics.jsonl")[-1]
    scores = [key for key in last if "/" in key and key != "eval/seconds"]
    assert "eval/reward" in scores
    assert {key: found[key] for key in scores} == {key: last[key] for key in scores}
    table = pq.read_table(rl_run / "eval/rollouts/_eval/few").to_pydict()
    right = np.array([json.loads(each)["accuracy"] for each in table["parts"]]).reshape(2, 4)
    assert (found["eval/few/pass@1"], found["eval/few/pass@4"]) == (right.mean(), right.max(1).mean())
    assert [path.name for path in rl_run.glob("eval/logs/*-0.log")] == ["server-0.log"]  # It has no trainer.


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"algorithm.name": "dapo", "algorithm.kl": 0.1, "rollout.samples": 2, "rollout.max_tokens": 2},
        {"algorithm.name": "sft", "data.max_tokens": 100},
    ],
)
def test_dynamic_sampling_a_reference_model_and_sft_go_on_bit_for_bit(settings, make_drill):
    whole, broken = make_drill(), make_drill()
    whole.run(*flags(settings))
    broken.arm("optimizer-4")
    broken.start(*flags(settings))
    with broken.at("optimizer-4"):
        broken.send("job")
    broken.ends(1)
    broken.run(*flags(settings))
    assert broken.same_bits_as(whole.dir)
    assert any(line.get("filtered_groups") for line in steps_of(whole.dir)) == (settings["algorithm.name"] == "dapo")
