"""Settings of LoRA, a teacher, a critic and DPO that can't work, and functions that fail on a made-up batch."""

import json

import peft
import pytest

from driver.settings.load import parse
from tandem.algorithms.trial import try_out
from tandem.system.errors import RunError
from tests import tiny
from tests.commands import flags
from tests.training import make_algorithm

FUNCTIONS = """
def by_deviation(group): return (group.rewards - group.rewards.mean()) / group.rewards.std()
def averaged(tokens): return -(tokens.advantages * tokens.logprobs).mean()
def no_reference(tokens): return tokens.logprobs - tokens.columns["reference_logprobs"]
def largest(tokens): return tokens.logprobs * tokens.advantages.max()
def root(tokens): return tokens.logprobs.sqrt()
def wordy(tokens): return -tokens.logprobs, {"note": "fine"}
def centred(tokens): return -tokens.logprobs * (tokens.advantages - tokens.advantages.mean())
"""


@pytest.fixture(scope="module")
def files(qwen, llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mistakes")
    (folder / "mine.py").write_text(FUNCTIONS)
    for name, model, more in (("plain", qwen, {}), ("dora", qwen, {"use_dora": True}), ("other", llama, {})):
        peft.get_peft_model(tiny.load(model), peft.LoraConfig(r=2, **more)).save_pretrained(folder / name)
    file = tiny.save_model(folder / "teacher") / "tokenizer.json"
    file.write_text(file.read_text().replace("<|im_start|>", "<|start|>"))
    return folder


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lora.rank": 2, "lora.targets": "q_prj"}, "Did you mean q_proj"),
        ({"lora.targets": "q_proj"}, "need lora.rank"),
        ({"lora.load": "{}/dora"}, "it uses use_dora"),
        ({"lora.load": "{}/other"}, "and this model needs"),
        ({"lora.load": "{}"}, "has no adapter_config.json"),
        ({"lora.load": "{}/plain", "lora.rank": 4}, "lora.rank differs from that of lora.load, which is 2"),
        ({"algorithm.name": "distill"}, "needs teacher.model"),
        ({"teacher.model": "{}/teacher"}, "A teacher needs --algorithm.name distill"),
        ({"algorithm.name": "distill", "teacher.model": "{}/teacher"}, "its token 1 is '<|start|>'"),
        ({"critic.lr": 1}, "critic.lr is for a critic"),
        ({"algorithm.name": "ppo", "algorithm.normalize": "group"}, "A critic works by token"),
        ({"algorithm.name": "dpo"}, "DPO needs pairs"),
        ({"data.train": "builtin:lookup-pairs"}, "needs --algorithm.name dpo"),
        ({"algorithm.beta": 0.1}, "The weight of the KL term is algorithm.kl"),
        ({"algorithm.token_mask": "2,0.5"}, "a ratio below 1 and one above it"),
        ({"algorithm.router_loss": 0.01}, "the model has no experts"),
        ({"rollout.replay_routes": True}, "the model has no experts"),
        ({"optimizer.name": "muon", "trainer.offload_optimizer": True}, "can't go with trainer.offload_optimizer"),
        ({"algorithm.loss": "{}/mine.py:averaged"}, "On a made-up batch, algorithm.loss"),
    ],
)
def test_it_is_refused_before_the_run(settings, message, files, qwen, tandem):
    settings = {key: str(value).format(files) for key, value in settings.items()}
    code, _, errors = tandem("run", "--dry-run", *flags({"model": qwen} | settings))
    assert (code, message in errors) == (2, True), errors


def test_a_recipes_toy_evaluation_is_dropped_for_ones_own_rows():
    assert [parse(["dpo", *own]).config.data.eval for own in ([], ["--data.train=x.jsonl"])] == [
        "builtin:lookup-pairs-eval",
        None,
    ]


def test_a_teacher_that_is_too_large_is_refused_without_its_files(user):
    teacher = ["--algorithm.name=distill", "--teacher.model=qwen3-235B-A22B", "--cluster.hardware=H100"]
    assert "Raise teacher.tp" in user.tandem("run", "--model=qwen3-0.6B", *teacher, "--dry-run").stderr


def test_the_plan_counts_only_the_adapters_gradients_and_takes_its_shape_from_the_folder(files, qwen, tandem):
    plan = json.loads(tandem("run", "--dry-run", "--json", "--model", qwen, "--lora.load", files / "plain")[1])
    size = sum(each.numel() for each in tiny.stored(files / "plain").values())
    assert (plan["memory"]["gradients"], plan["memory"]["optimizer"]) == (4 * size, 8 * size)
    assert plan["layout"]["sends_adapter"]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("by_deviation", r"finite number for each sample. For the rewards \[1.0, 1.0"),
        ("no_reference", "KeyError: 'reference_logprobs'"),
        ("largest", "no tokens, as an idle rank has"),
        ("root", "not finite"),
        ("wordy", "wordy failed"),
    ],
)
def test_a_function_that_would_fail_in_a_run_fails_its_trial(name, message, files):
    algorithm = make_algorithm(**{"advantage" if name == "by_deviation" else "loss": f"{files}/mine.py:{name}"})
    with pytest.raises(RunError, match=message):
        list(try_out(algorithm, 8))


def test_a_loss_that_depends_on_the_packing_gets_a_warning(files):
    [warning] = try_out(make_algorithm(loss=f"{files}/mine.py:centred"), 8)
    assert "changes with the layout" in warning
    assert list(try_out(make_algorithm(loss=f"{files}/mine.py:no_reference", kl=0.1), 8)) == []
