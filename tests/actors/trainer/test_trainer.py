import dataclasses

import pytest
import torch

from actors.trainer.model import logprobs
from actors.trainer.optim import adam
from tandem.batch.packing import pack_all, padded
from tandem.planner.parallelism import Parallelism
from tandem.system.errors import BadBatch, WrongWeights
from tests import tiny
from tests.training import REWARDS, gradients, make_batch, make_trainer, train_in_parts, weights

pytestmark = pytest.mark.usefixtures("megatron")


def clip(parameters, limit):
    return torch.nn.utils.clip_grad_norm_(parameters, limit).item()


@pytest.mark.parametrize("name", tiny.MODELS)
def test_the_logits_are_those_of_transformers(name, models, monkeypatch):
    reference, policy, found = tiny.load(models(name)), make_trainer(models(name)).policy, []
    tokens = torch.randint(100, (200,), generator=torch.Generator().manual_seed(0))
    normalizers = logprobs._normalizers
    monkeypatch.setattr(
        logprobs, "_normalizers", lambda logits, *rest: found.append(logits) or normalizers(logits, *rest)
    )
    policy(padded(pack_all([tiny.sample(0, tokens[:1], tokens[1:])]), 256), 1)
    ours, padding = found[0].cpu().tensor_split([reference.config.get_text_config().vocab_size], dim=1)
    torch.testing.assert_close(ours, reference(tokens[None, :-1]).logits[0], rtol=0, atol=2e-4)
    assert (found[0].shape[1] % 128, padding.exp().sum()) == (0, 0)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in tiny.MODELS),
        *((name, {"budget": 1}) for name in tiny.NEWER),  # Hardly a prefix is shared.
        *((name, {}) for name in tiny.WITHOUT_FAMILY),
        ("phi3", {"parallel": Parallelism(recompute=True), "temperature": 0.7}),
        ("qwen3_5", {"parallel": Parallelism(recompute=True)}),
        ("deepseek", {"parallel": Parallelism(recompute=True), "budget": 45}),
        ("qwen", {"temperature": 0.7, "algorithm": {"average": "token"}}),
        ("llama", {"budget": 45, "skip": False}),
        ("qwen", {"budget": 1}),
        ("qwen", {"chunk": 7}),
        ("qwen3_moe", {"budget": 1}),  # Some experts get no token.
    ],
)
def test_the_gradient_is_that_of_plain_transformers(name, options, models, monkeypatch):
    folder, options = models(name), dict(options)
    monkeypatch.setattr(logprobs, "LOGITS_PER_CHUNK", options.pop("chunk", 1000) * tiny.VOCABULARY)
    reference, temperature = tiny.load(folder), options.get("temperature", 1.0)
    batch = make_batch(reference, temperature=temperature)
    loss = tiny.grpo_loss(reference, batch, temperature, **options.get("algorithm", {}))
    loss.backward()

    trainer = make_trainer(folder, clip_grad=1e9, **options)
    metrics = trainer.train(batch, 1)
    expected = tiny.gradients(reference)
    ours = gradients(trainer)
    for key, gradient in expected.items():
        assert (ours[key] - gradient).norm() <= tiny.tolerance(key) * gradient.norm(), key
    assert metrics["grad_norm"] == pytest.approx(clip(reference.parameters(), 1e9), rel=1e-4)
    assert metrics["loss"] == pytest.approx(loss.item(), abs=1e-6)
    assert metrics["logprob_gap"] < 1e-5
    assert metrics["trained_samples"] == (8 if options.get("skip", True) else 12)


@pytest.mark.parametrize("average", ["sample", "token"])
@pytest.mark.parametrize("parts", [[[0], [1], [2]], [[1], [3, 0]], [[3, 2, 0]], [[1]]])  # Group 1 teaches nothing.
def test_a_gradient_that_is_accumulated_in_parts_is_that_of_the_whole_batch(qwen, parts, average):
    batch, trainer = make_batch(reference := tiny.load(qwen)), make_trainer(qwen, lr=0, algorithm={"average": average})
    (loss := tiny.grpo_loss(reference, batch, average=average)).backward()
    trainer.accumulate(trainer._sharder.shard(batch[:4])[0])  # That of a step which was given up.
    metrics, ours = train_in_parts(trainer, batch, *parts), gradients(trainer)
    norm = clip(reference.parameters(), 1e9)
    assert (metrics["grad_norm"], metrics["trained_samples"]) == (pytest.approx(norm, rel=1e-4), 8)
    assert metrics["loss"] == pytest.approx(loss.item(), abs=1e-6)
    for key, gradient in tiny.gradients(reference).items():
        assert torch.cosine_similarity(ours[key].flatten(), gradient.flatten(), dim=0, eps=0) > 0.999, key


@pytest.mark.parametrize(
    "algorithm",
    [{"name": "dr_grpo"}, {"name": "rloo", "kl": 0.1}, {"average": "group", "entropy": 0.01, "kl": 0.1, "tis": 2}],
)
def test_a_step_in_parts_has_the_metrics_of_a_whole_one(qwen, algorithm):
    batch, trainer = make_batch(tiny.load(qwen), gaps=True), make_trainer(qwen, lr=0, algorithm=algorithm)
    whole, in_parts = trainer.train(batch, 1), train_in_parts(trainer, batch, [2], [0, 1])
    assert in_parts == pytest.approx(whole, rel=1e-4, abs=1e-6)


@pytest.mark.parametrize(("lr", "diverged"), [(1e-3, False), (1e8, True), (1e30, True)])
def test_a_trainer_knows_when_its_weights_have_diverged(qwen, lr, diverged):
    trainer = make_trainer(qwen, lr=lr)
    trainer.train(make_batch(tiny.load(qwen)), 1)
    assert trainer.has_diverged() == diverged


def test_the_gap_is_the_mean_absolute_difference(qwen):
    batch = make_batch(tiny.load(qwen))
    off = [dataclasses.replace(each, logprobs=each.logprobs + (-1) ** n * 0.25) for n, each in enumerate(batch)]
    assert make_trainer(qwen).train(off, 1)["logprob_gap"] == pytest.approx(0.25, abs=1e-5)


def test_steps_follow_adamw_even_where_there_is_nothing_to_learn(llama):
    reference = tiny.load(llama)
    trainer = make_trainer(llama, beta1=0.8, beta2=0.95, eps=1e-4, weight_decay=0.1, clip_grad=0.5)
    groups = [
        {"params": [each for each in reference.parameters() if each.dim() == dim], "weight_decay": decay}
        for dim, decay in ((2, 0.1), (1, 0.0))
    ]
    adam, start = torch.optim.AdamW(groups, lr=1e-3, betas=(0.8, 0.95), eps=1e-4), weights(trainer)
    for seed, rewards in enumerate([REWARDS, [[1, 1], [0, 0]], REWARDS]):
        batch = make_batch(reference, seed, rewards)
        adam.zero_grad()
        tiny.grpo_loss(reference, batch).backward()
        norm = clip(reference.parameters(), 0.5)
        adam.step()
        metrics = trainer.train(batch, 1)
        assert metrics["grad_norm"] == pytest.approx(norm, rel=1e-4)
        assert metrics["logprob_gap"] < 1e-4
    for name, tensor in weights(trainer).items():
        expected = reference.get_parameter(name)
        assert (tensor - expected).norm() < 1e-2 * (expected - start[name]).norm(), name


def test_bfloat16_keeps_updates_that_are_too_small_for_it(qwen):
    reference = tiny.load(qwen)
    batch, trainer = make_batch(reference), make_trainer(qwen, dtype="bfloat16", lr=1e-6)
    tiny.grpo_loss(reference, batch).backward()
    masters = trainer.optimizer.megatron.get_parameters()
    before = [each.clone() for each in masters]
    metrics = trainer.train(batch, 1)
    assert metrics["grad_norm"] == pytest.approx(clip(reference.parameters(), 1), rel=0.05)
    assert {tensor.dtype for _, tensor in trainer.tensors()} == {torch.bfloat16}
    assert max((now - then).abs().max().item() for now, then in zip(masters, before, strict=True)) == pytest.approx(
        1e-6, 0.2
    )


def test_offloaded_moments_give_the_same_steps(qwen, monkeypatch):
    monkeypatch.setattr(adam, "ELEMENTS_AT_A_TIME", 1024)
    plain, offloaded = (
        make_trainer(qwen, Parallelism(offload_optimizer=each), weight_decay=0.1) for each in (False, True)
    )
    for seed in range(3):
        for each in (plain, offloaded):
            each.train(make_batch(tiny.load(qwen), seed), 1)
    torch.testing.assert_close(weights(offloaded), weights(plain), rtol=0, atol=0)
    assert offloaded.optimizer.state() == []


def test_a_refused_batch_leaves_no_trace(qwen):
    batch, trainer, spared = make_batch(tiny.load(qwen)), make_trainer(qwen), make_trainer(qwen)
    with pytest.raises(BadBatch, match=r"norm is (nan|inf)"):
        hook = trainer.policy.decoder.final_layernorm.register_forward_hook(lambda *given: given[2] * torch.inf)
        trainer.train(batch, 1)
    hook.remove()
    with pytest.raises(WrongWeights, match=r"are 0\.5 from"):
        trainer.train([dataclasses.replace(each, logprobs=each.logprobs - 0.5) for each in batch], 1, max_gap=0.1)
    for each in (trainer, spared):
        each.train(batch, 1, max_gap=0.1)
    torch.testing.assert_close(weights(trainer), weights(spared), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["qwen", "phi3"])
def test_the_entropy_is_logged_without_a_bonus(name, models):
    reference, entropies = tiny.load(models(name)), []
    batch = [each for each in make_batch(reference, temperature=0.7, gaps=True) if each.reward is not None]
    for each in batch:
        tokens = torch.tensor([[*each.prompt_tokens, *each.response_tokens[:-1]]])
        logits = reference(tokens).logits[0, len(each.prompt_tokens) - 1 :] / 0.7
        entropies += torch.distributions.Categorical(logits=logits).entropy()[each.mask].tolist()
    found = make_trainer(models(name), temperature=0.7, skip=False).train(batch, 1)
    assert found["entropy"] == pytest.approx(sum(entropies) / len(entropies), rel=1e-4)
