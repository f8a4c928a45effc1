"""Models of their true size. These download SmolLM2, and need 16 GiB of memory."""

import ipaddress
import os
import re
import shutil
import subprocess
import sys

import pytest
import torch
import transformers

from tandem.data.builtin.lookup import lookup_rows
from tandem.run.journal import read_batch
from tests import fakes, sglang, tiny
from tests.commands import flags, read_lines, serving, shell_env, steps_of, succeeded
from tests.driver.preflight.test_mistakes import hub_env
from tests.tandem.models.test_models import QWEN_HALF_B

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def smollm2():
    """Fetched by a process that may use the network, as this one may not."""
    code = "from driver.prepare.hub import ModelSource; print(ModelSource.of('smollm2').fetch(weights=True))"
    env = shell_env(HF_HUB_OFFLINE=os.environ.get("HF_HUB_OFFLINE"))
    return subprocess.check_output([sys.executable, "-c", code], env=env, text=True).strip()


def accuracy_by_transformers(folder):
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(folder, padding_side="left"), tiny.load(folder)
    rows = lookup_rows(held_out=True)
    inputs = tokenizer.apply_chat_template(
        [row["prompt"] for row in rows], continue_final_message=True, padding=True, return_tensors="pt"
    )
    outputs = model.generate(**inputs, max_new_tokens=8, do_sample=False)[:, inputs["input_ids"].shape[1] :]
    numbers = [re.findall(r"\d+", text)[:1] for text in tokenizer.batch_decode(outputs, skip_special_tokens=True)]
    return sum(found == [row["label"]] for found, row in zip(numbers, rows, strict=True)) / len(rows)


@pytest.mark.parametrize("engine", ["embedded", "sglang"])
def test_smollm2_learns_the_built_in_task(engine, user, smollm2):
    settings = flags(sglang.settings()) if engine == "sglang" else []
    succeeded(user.run("python", "-m", "driver.execute", "--model", "smollm2", *settings))
    run = user.folder / "runs/smollm2"
    before, after = (line["eval/accuracy"] for line in read_lines(run / "metrics.jsonl") if "eval/accuracy" in line)
    assert after - before >= 0.35
    assert (accuracy_by_transformers(smollm2), accuracy_by_transformers(run / "hf")) == (before, after)
    assert max(line["logprob_gap"] for line in steps_of(run)) < 1e-4


def test_smollm2_learns_two_turns_through_openais_client(user, smollm2):
    succeeded(user.tandem("run", "boxes"))
    run = user.folder / "runs/boxes"
    before, after = (line["eval/reward"] for line in read_lines(run / "metrics.jsonl") if "eval/reward" in line)
    print(f"Held-out reward went from {before:.1%} to {after:.1%}.")
    assert after - before >= 0.3
    assert max(line["logprob_gap"] for line in steps_of(run)) < 1e-4
    assert {line["sequences"] for line in steps_of(run)} == {32}


@pytest.mark.parametrize(("experiments", "goal"), [(["lora", "distill"], 0.75), (["ppo"], 0.75), (["dpo"], 0.9)])
def test_smollm2_learns_by_each_method(experiments, goal, user, smollm2):
    """The teacher is the model that LoRA has just trained."""
    for name in experiments:
        succeeded(user.tandem("run", name, *["--teacher.model=./runs/lora/hf"] * (name == "distill")))
        lines = read_lines(user.folder / "runs" / name / "metrics.jsonl")
        before, after = (line["eval/accuracy"] for line in lines if "eval/accuracy" in line)
        print(f"{name}: held-out accuracy went from {before:.1%} to {after:.1%}.")
        assert after > goal
        assert max(line.get("logprob_gap", 0) for line in lines) < 1e-4


def test_a_whole_run_with_a_cached_model_connects_only_to_loopback(user, smollm2):
    if not shutil.which("strace"):
        pytest.skip("needs strace")
    trace = [
        "strace",
        "-f",
        "--seccomp-bpf",
        "-qq",
        "-e",
        "trace=connect,sendto,sendmsg,sendmmsg",
        "-s0",
        "-o",
        "trace",
    ]
    run = "tandem run --model smollm2 --run.steps 2 --rollout.temperature 0.7; status=$?; tandem down; exit $status"
    succeeded(user.run(*trace, "bash", "-c", run, HF_HUB_OFFLINE=None))  # strace ends when the last process has.

    found = re.findall(r'inet_(?:addr\(|pton\(AF_INET6, )"([^"]+)"', (user.folder / "trace").read_text())
    assert len(found) > 20
    assert {each for each in found if not ipaddress.ip_address(each.removeprefix("::ffff:")).is_loopback} == set()
    assert max(line["logprob_gap"] for line in steps_of(user.folder / "runs/smollm2")) < 1e-4


def test_qwen_of_its_true_shape_comes_from_the_hub_and_trains(user):
    shape = {key: value for key, value in QWEN_HALF_B.items() if key != "model_type"}
    model = tiny.save_model(user.folder / "served", dtype=torch.bfloat16, initializer_range=0.02, **shape)
    (user.folder / "even.py").write_text("def reward(sample): return (sample.response_tokens % 2 == 0).mean()")
    with serving(fakes.hub({"Qwen/Qwen2.5-0.5B-Instruct": model})) as url:
        arguments = ["--run.steps=1", "--reward.name=even.py:reward", "--data.eval=null", "--rollout.prompts=2"]
        succeeded(user.run("python", "-m", "driver.execute", "--model", "qwen", *arguments, **hub_env(user, url)))

    [step] = steps_of(user.folder / "runs/qwen")
    reference = tiny.load(model)
    for sample in (samples := read_batch(user.folder / "runs/qwen/rollouts", 1))[:2]:
        expected = tiny.logprobs(reference, sample.prompt_tokens, sample.response_tokens)
        assert sample.logprobs.tolist() == pytest.approx(expected.tolist(), abs=1e-4)
    assert (len(samples), step["logprob_gap"] < 1e-4, step["grad_norm"] > 0) == (16, True, True)
