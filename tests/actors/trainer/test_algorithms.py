"""Whole steps of the trainer, against each paper's formula on transformers' model, and against TRL's loss."""

import copy
from collections import defaultdict
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import trl
from torch.nn.utils.rnn import pad_sequence

from tandem.algorithms.advantages import token_weights
from tandem.algorithms.loss import TrainedTokens, token_losses
from tandem.algorithms.presets import PRESETS
from tandem.run.fence import Fence
from tandem.run.journal import Journal
from tandem.system.errors import RunError
from tests import tiny
from tests.commands import ROOT
from tests.training import gradients, make_algorithm, make_batch, make_trainer

pytestmark = pytest.mark.usefixtures("megatron")

LONGEST, LR = 24, 2e-3
MEDIAN, SAPO = (f"{ROOT}/examples/extending/algorithm.py:{name}" for name in ("above_median", "sapo"))


def clipped(ratio, advantage, low=0.2, high=0.2):
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - low, 1 + high) * advantage)


def mean(values):
    return torch.stack(list(values)).mean()


def centred(one, rewards=lambda each: each.reward):
    return rewards(one) - np.mean([rewards(each) for each in one.peers])


def standardized(one, rewards=lambda each: each.reward):
    return centred(one, rewards) / (np.std([rewards(each) for each in one.peers], ddof=1) + 1e-6)


def k3(one):
    return (one.ref - one.new).exp() - (one.ref - one.new) - 1


def over_the_batch(one, batch, values):
    everything = torch.cat([values(each) for each in batch])
    return (values(one) - everything.mean()) / (everything.std(correction=0) + 1e-6)


def grpo(part, batch):
    return mean((clipped(o.ratio, standardized(o)) + 0.1 * k3(o)).mean() for o in part)


def dr_grpo(part, batch):
    return mean(clipped(o.ratio, centred(o)).sum() / LONGEST for o in part)


def dapo(part, batch):
    def shaped(o):
        return o.reward + min(0, (LONGEST - 12 - o.length) / 12)

    return torch.cat([clipped(o.ratio, standardized(o, shaped), high=0.28) for o in part]).mean()


def gspo(part, batch):
    return mean(clipped(o.ratio.prod() ** (1 / len(o.new)), standardized(o), 0.05, 0.06) for o in part)


def cispo(part, batch):
    return -torch.cat([o.ratio.clamp(max=1.1).detach() * standardized(o) * o.new for o in part]).mean()


def rloo(part, batch):
    def earned(o):
        return o.reward - 0.1 * (o.old - o.ref).sum()

    others = {id(o): mean(earned(each) for each in o.peers if each is not o) for o in part}
    return mean(clipped(o.ratio.prod(), earned(o) - others[id(o)]) for o in part)


def reinforce_plus_plus(part, batch):
    def returns(o):
        return torch.stack([o.reward - 0.1 * (o.old - o.ref)[t:].sum() for t in range(len(o.old))])

    return mean(clipped(o.ratio, over_the_batch(o, batch, returns)).mean() for o in part)


def with_baseline(part, batch):
    advantages = {id(o): over_the_batch(o, batch, lambda each: torch.full_like(each.old, centred(each))) for o in part}
    return mean((clipped(o.ratio, advantages[id(o)]) + 0.1 * (o.new - o.ref) ** 2 / 2).mean() for o in part)


def tis_and_entropy(part, batch):
    weights = {id(o): (o.old - o.served).exp().clamp(max=1.2) for o in part}
    return mean((weights[id(o)] * clipped(o.ratio, standardized(o)) - 0.05 * o.entropy).mean() for o in part)


def the_recipe(part, batch):
    def gated(o):
        advantage = o.reward - float(np.median([each.reward for each in o.peers]))
        tau = 1.0 if advantage > 0 else 1.05
        return -4 / tau * torch.sigmoid(tau * (o.ratio - 1)) * advantage

    return mean((gated(o) + 0.1 * k3(o)).mean() for o in part)


PAPERS = {
    the_recipe: {"advantage": MEDIAN, "loss": SAPO, "kl": 0.1},
    grpo: {"kl": 0.1},
    dr_grpo: {"name": "dr_grpo"},
    dapo: {"name": "dapo", "overlong": 0.5},
    gspo: {"name": "gspo", "clip_low": 0.05, "clip_high": 0.06},
    cispo: {"name": "cispo", "clip_high": 0.1},
    rloo: {"name": "rloo", "kl": 0.1},
    reinforce_plus_plus: {"name": "reinforce++", "kl": 0.1},
    with_baseline: {"name": "reinforce++_baseline", "kl": 0.1},
    tis_and_entropy: {"tis": 1.2, "entropy": 0.05},
}


def observe(samples, model, old, frozen):
    seen = []
    for each in (each for each in samples if each.reward is not None):
        logits = model(torch.tensor([[*each.prompt_tokens, *each.response_tokens]])).logits[0, :-1]
        entropy = torch.distributions.Categorical(logits=logits[len(each.prompt_tokens) - 1 :]).entropy()[each.mask]
        new, before, ref = (
            tiny.logprobs(m, each.prompt_tokens, each.response_tokens)[each.mask] for m in (model, old, frozen)
        )
        facts = {"group": each.group, "reward": each.reward, "length": len(each.response_tokens), "entropy": entropy}
        served = torch.from_numpy(each.logprobs[each.mask])
        seen.append(SimpleNamespace(new=new, old=before, ref=ref, served=served, ratio=(new - before).exp(), **facts))
    for one in seen:
        one.peers = [each for each in seen if each.group == one.group]
    return seen


@pytest.mark.parametrize("formula", PAPERS)
def test_two_updates_follow_the_papers_formula(formula, qwen):
    model, frozen = tiny.load(qwen), tiny.load(qwen).requires_grad_(False)
    trainer = make_trainer(qwen, algorithm=PAPERS[formula], budget=70, updates=2, lr=LR, eps=1e-3, clip_grad=1e9)
    with torch.no_grad():  # Away from the reference model.
        trainer.policy.decoder.final_layernorm.weight.mul_(1.2)
        model.model.norm.weight.mul_(1.2)
    batch = make_batch(model, gaps=True)
    batch = [replace(each, logprobs=each.logprobs + np.float32(0.3 * (-1) ** n)) for n, each in enumerate(batch)]
    old, adam = copy.deepcopy(model).requires_grad_(False), torch.optim.Adam(model.parameters(), lr=LR, eps=1e-3)
    losses = []
    for groups in ((0, 1), (2, 3)):
        seen = observe(batch, model, old, frozen)
        adam.zero_grad()
        losses.append(formula([each for each in seen if each.group in groups], seen))
        losses[-1].backward()
        adam.step()

    metrics = trainer.train(batch, 1)
    assert metrics["loss"] == pytest.approx(mean(losses).item(), rel=1e-3, abs=1e-5)
    assert metrics["clipped"] == 0 if formula is the_recipe else 0 < metrics["clipped"] < 0.5
    expected = tiny.gradients(model)
    ours = gradients(trainer)
    error = torch.stack([(ours[key] - gradient).norm() for key, gradient in expected.items()]).norm()
    assert error < 1e-3 * torch.stack([each.norm() for each in expected.values()]).norm()


PLUGINS = """
def weighted(tokens):
    return -tokens.columns["importance"] * tokens.logprobs

def averaged(tokens):
    return -(tokens.advantages * tokens.logprobs).mean()

def constant(tokens):
    return tokens.advantages

def with_metrics(tokens):
    return -tokens.logprobs, {"pg_clipfrac": tokens.logprobs[:1]}

def wrong_column(tokens):
    return tokens.logprobs - tokens.columns["ref_log_prob"]
"""


def test_a_column_reaches_the_loss_through_the_journal_and_packing_also_without_an_advantage(qwen, tmp_path):
    (tmp_path / "mine.py").write_text(PLUGINS)
    model, generator = tiny.load(qwen), np.random.default_rng(0)
    batch = [
        replace(each, reward=1.0, columns={"importance": generator.random(len(each.logprobs), np.float32)})
        for each in make_batch(model, gaps=True)
    ]
    journal = Journal(Fence.take(tmp_path))
    journal.write(1, batch)
    trainer = make_trainer(qwen, algorithm={"loss": f"{tmp_path}/mine.py:weighted"}, budget=45, clip_grad=1e9)
    metrics = trainer.train(journal.read(1), 1)

    def term(each):
        logprobs = tiny.logprobs(model, each.prompt_tokens, each.response_tokens)
        return -(torch.from_numpy(each.columns["importance"]) * logprobs)[each.mask].mean()

    (expected := mean(map(term, batch))).backward()
    assert metrics["loss"] == pytest.approx(expected.item(), rel=1e-5)
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1e9).item()
    assert metrics["grad_norm"] == pytest.approx(norm, rel=1e-4)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("averaged", "must return a loss for each of the"),
        ("with_metrics", "must return a loss .* A dict of metrics"),
        ("constant", "has no gradient"),
        ("wrong_column", r"failed:\n  File \S+mine.py.*\n(  .*\n)*KeyError: 'ref_log_prob'\nThe columns are logprobs"),
    ],
)
def test_a_mistake_in_a_loss_is_named(name, message, qwen, tmp_path):
    (tmp_path / "mine.py").write_text(PLUGINS)
    trainer = make_trainer(qwen, algorithm={"loss": f"{tmp_path}/mine.py:{name}"})
    with pytest.raises(RunError, match=f"mine.py:{name} {message}"):
        trainer.train(make_batch(tiny.load(qwen)), 1)


def trl_loss(trainer, settings, new, old, ref, served, advantages, entropy):
    """TRL's own method, given log-probs in place of a model's."""
    new, old, ref, served, entropy, mask = (
        pad_sequence(each, batch_first=True)
        for each in (new, old, ref, served, entropy, list(map(torch.ones_like, new)))
    )
    defaults = dict.fromkeys(("aux_loss_enabled", "use_vllm", "_entropy_bonus_enabled", "use_adaptive_entropy"), False)
    defaults |= {"top_entropy_quantile": 1, "off_policy_mask_threshold": None, "importance_sampling_level": "token"}
    defaults |= {"beta": 0.0, "epsilon_low": 0.2, "epsilon_high": 0.2, "max_completion_length": LONGEST}
    host = SimpleNamespace(
        **defaults | settings,
        args=SimpleNamespace(
            delta=None, use_bias_correction_kl=False, sapo_temperature_pos=1.0, sapo_temperature_neg=1.05
        ),
        model=SimpleNamespace(training=False),
        accelerator=SimpleNamespace(num_processes=1, device="cpu", gather=lambda x: x, reduce=lambda x, reduction: x),
        _metrics=defaultdict(lambda: defaultdict(list)),
        _get_per_token_logps_and_entropies=lambda *_, **__: (new, entropy, None),
    )
    inputs = dict.fromkeys(("prompt_ids", "prompt_mask", "completion_ids", "completion_mask"), mask)
    inputs |= {
        "advantages": advantages,
        "old_per_token_logps": old,
        "old_logps": old.sum(1),
        "ref_per_token_logps": ref,
    }
    return trainer._compute_loss(
        host, None, inputs | {"sampling_per_token_logps": served, "num_items_in_batch": mask.sum()}
    )


TIS = {"use_vllm": True, "vllm_importance_sampling_correction": True, "vllm_importance_sampling_mode": "token_truncate"}
TIS |= {"vllm_importance_sampling_clip_min": None, "vllm_importance_sampling_clip_max": 1.1}


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"kl": 0.1}, {"loss_type": "grpo", "beta": 0.1}),
        ({"name": "dr_grpo"}, {"loss_type": "dr_grpo"}),
        ({"name": "dapo"}, {"loss_type": "dapo", "epsilon_high": 0.28}),
        ({"name": "cispo", "clip_high": 0.1}, {"loss_type": "cispo", "epsilon_high": 1.1}),
        (
            {"name": "gspo", "clip_low": 0.05, "clip_high": 0.06},
            {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon_low": 0.05, "epsilon_high": 0.06},
        ),
        ({"name": "rloo"}, {}),
        ({"loss": SAPO}, {"loss_type": "sapo"}),
        ({"tis": 1.1}, {"loss_type": "grpo", **TIS}),
        (
            {"average": "token", "entropy": 0.1},
            {"loss_type": "dapo", "_entropy_bonus_enabled": True, "entropy_coef": 0.1},
        ),
    ],
)
def test_the_loss_and_its_gradient_are_trls(ours, theirs):
    torch.manual_seed(0)
    algorithm, lengths = make_algorithm(LONGEST, **ours), [1, 7, 3, 12, 5, 2, 9, 4]
    new = (-3 * torch.rand(sum(lengths))).requires_grad_()
    old, ref, served = (new.detach() + 0.2 * torch.randn_like(new) for _ in range(3))
    advantages, sizes, entropy = torch.randn(len(lengths)), torch.tensor(lengths), new**2

    def sum_by_sample(values):
        return torch.stack([each.sum() for each in values.split(lengths)]).repeat_interleave(sizes)

    by_token = (each.repeat_interleave(sizes) for each in (advantages, sizes))
    columns = {"logprobs": served, "reference_logprobs": ref}
    losses, metrics = token_losses(TrainedTokens(new, old, *by_token, sum_by_sample, columns, algorithm, entropy))
    weights = token_weights([tiny.sample(response=[1] * length, reward=0) for length in lengths], algorithm)
    loss = torch.tensor(weights).repeat_interleave(sizes) @ losses

    *logprobs, entropies = (each.split(lengths) for each in (new, old, ref, served, entropy))
    expected = trl_loss(trl.GRPOTrainer if theirs else trl.RLOOTrainer, theirs, *logprobs, advantages, entropies)
    assert ours.get("loss") == SAPO or 0 < metrics["clipped"].sum() < len(new)
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each, new, retain_graph=True) for each in (loss, expected)))


@pytest.mark.parametrize("name", sorted(PRESETS.keys() - {"sft", "dpo", "distill", "ppo"}))
def test_each_algorithm_teaches_a_tiny_model_to_write_even_tokens(name, qwen):
    torch.manual_seed(0)
    model, trainer = tiny.load(qwen), make_trainer(qwen, algorithm={"name": name, "kl": 1e-3}, updates=2, lr=3e-3)
    rewards = []
    for step in range(1, 21):
        model.load_state_dict(dict(trainer.tensors()), strict=False)
        tokens = torch.tensor([[5, 6]] * 32)
        with torch.no_grad():
            for _ in range(2):
                tokens = torch.cat([tokens, model(tokens).logits[:, -1].softmax(-1).multinomial(1)], dim=1)
        scores = (tokens[:, 2:] % 2 == 0).float().mean(1).tolist()
        trainer.train([tiny.sample(n // 8, each[:2], each[2:], scores[n]) for n, each in enumerate(tokens)], step)
        rewards.append(np.mean(scores))
    assert rewards[0] < 0.7 < 0.9 < np.mean(rewards[-3:]), rewards
