import dataclasses
import errno
import os
import threading

import numpy as np
import pytest
import torch
from megatron.core.dist_checkpointing.strategies import filesystem_async
from megatron.core.transformer.torch_norm import WrappedTorchNorm
from megatron.core.utils import local_multi_tensor_scale

from actors import device
from actors.trainer import model as model_module
from actors.trainer.checkpoint import Saving
from actors.trainer.trainer import StepSettings, Trainer
from actors.weights.files import read_tensor
from actors.weights.mapping import export_tensors, import_tensors
from tandem.config.schema import AlgorithmConfig, OptimizerConfig
from tandem.errors import BadBatch, InputError, RunError, WrongWeights
from tandem.models.architecture import read_architecture
from tandem.models.weights import stored_tensors
from tests import tiny

pytestmark = pytest.mark.usefixtures("megatron")

REWARDS = [[1, 0, 0, 0.5], [1, 1, 1], [0, None, 2], [0, 1, 2]]


def make_trainer(folder, *, dtype="float32", temperature=1.0, budget=512, skip=True, average="sample", **optimizer):
    shape, stored = read_architecture(folder), stored_tensors(folder)
    settings = StepSettings(AlgorithmConfig(average=average), temperature, budget, skip, total_steps=9)
    trainer = Trainer(shape, device.choose("cpu", dtype), OptimizerConfig(**{"lr": 1e-3} | optimizer), settings)
    import_tensors(shape, trainer.policy.parameters_by_global_name(), lambda name: read_tensor(name, stored[name]))
    trainer.optimizer.megatron.reload_model_params()
    return trainer


def make_batch(reference, seed=0, rewards=REWARDS, temperature=1.0):
    generator, samples = np.random.default_rng(seed), []
    for group, own in enumerate(rewards):
        prompt = generator.integers(0, tiny.VOCABULARY, generator.integers(1, 40))
        for index, reward in enumerate(own):
            response = generator.integers(0, tiny.VOCABULARY, generator.integers(2, 20) if index else 1)
            if index == 3:  # the same response again, with another reward
                response = samples[-1].response_tokens
            served = tiny.logprobs(reference, prompt, response, temperature).detach().numpy()
            samples.append(tiny.sample(group, prompt, response, reward, logprobs=served))
    return samples


def clip(parameters, limit):
    return torch.nn.utils.clip_grad_norm_(parameters, limit).item()


def save(trainer, path):
    trainer.begin_save(path, copy=False).finish()


def weights(trainer):
    return {name: tensor.clone() for name, tensor in trainer.tensors()}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen", {}),
        ("llama", {}),
        ("qwen", {"temperature": 0.7, "average": "token"}),
        ("llama", {"budget": 45, "skip": False}),
        ("qwen", {"budget": 1}),
        ("qwen", {"chunk": 7}),
    ],
)
def test_the_gradient_is_that_of_plain_transformers(name, options, request, monkeypatch):
    folder, options = request.getfixturevalue(name), dict(options)
    monkeypatch.setattr(model_module, "LOGITS_PER_CHUNK", options.pop("chunk", 1000) * tiny.VOCABULARY)
    reference, temperature = tiny.load(folder), options.get("temperature", 1.0)
    batch = make_batch(reference, temperature=temperature)
    loss = tiny.grpo_loss(reference, batch, temperature, options.get("average", "sample"))
    loss.backward()

    trainer = make_trainer(folder, clip_grad=1e9, **options)
    metrics = trainer.train(batch, 1)
    gradients = {key: value.main_grad for key, value in trainer.policy.parameters_by_global_name().items()}
    ours = dict(export_tensors(read_architecture(folder), gradients))
    for key, parameter in reference.named_parameters():
        assert (ours[key] - parameter.grad).norm() <= 1e-4 * parameter.grad.norm(), key
    assert metrics["grad_norm"] == pytest.approx(clip(reference.parameters(), 1e9), rel=1e-4)
    assert metrics["loss"] == pytest.approx(loss.item(), abs=1e-6)
    assert metrics["logprob_gap"] < 1e-5
    assert metrics["trained_samples"] == (8 if options.get("skip", True) else 12)


def test_the_gap_is_the_mean_absolute_difference(qwen):
    batch = make_batch(tiny.load(qwen))
    off = [dataclasses.replace(each, logprobs=each.logprobs + (-1) ** n * 0.25) for n, each in enumerate(batch)]
    assert make_trainer(qwen).train(off, 1)["logprob_gap"] == pytest.approx(0.25, abs=1e-5)


def test_steps_follow_adamw_even_where_there_is_nothing_to_learn(llama):
    reference = tiny.load(llama)
    trainer = make_trainer(llama, beta1=0.8, beta2=0.95, weight_decay=0.1, clip_grad=0.5)
    groups = [
        {"params": [each for each in reference.parameters() if each.dim() == dim], "weight_decay": decay}
        for dim, decay in ((2, 0.1), (1, 0.0))
    ]
    adam, start = torch.optim.AdamW(groups, lr=1e-3, betas=(0.8, 0.95)), weights(trainer)
    for seed, rewards in enumerate([REWARDS, [[1, 1], [0, 0]], REWARDS]):
        batch = make_batch(reference, seed, rewards)
        adam.zero_grad()
        tiny.grpo_loss(reference, batch).backward()
        norm = clip(reference.parameters(), 0.5)
        adam.step()
        metrics = trainer.train(batch, 1)
        assert metrics["grad_norm"] == pytest.approx(norm, rel=1e-4)
        assert metrics["logprob_gap"] < 1e-4
    for name, tensor in trainer.tensors():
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


def resumed_and_unbroken(folder, other, path, **options):
    batches = [make_batch(tiny.load(folder), seed) for seed in range(3)]
    unbroken, resumed = make_trainer(folder, **options), make_trainer(other, **options)
    unbroken.train(batches[0], 1)
    save(unbroken, path)
    resumed.load(path)
    for batch in batches[1:]:
        unbroken.train(batch, 1)
        resumed.train(batch, 1)
    return weights(resumed), weights(unbroken)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_checkpoint_goes_on_bit_for_bit(dtype, qwen, other_qwen, tmp_path):
    torch.testing.assert_close(*resumed_and_unbroken(qwen, other_qwen, tmp_path / "c", dtype=dtype), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_sleeping_trainer_holds_no_gradients_and_measures_saves_and_wakes_unchanged(
    dtype, qwen, other_qwen, tmp_path
):
    batch = make_batch(tiny.load(qwen))
    awake, sleeper, resumed = (make_trainer(each, dtype=dtype) for each in (qwen, qwen, other_qwen))
    for each in (awake, sleeper):
        each.train(batch, 1)
    sleeper.offload.sleep()
    assert {each.main_grad.untyped_storage().nbytes() for each in sleeper.policy.parameters()} == {0}
    num_parameters = sum(each.numel() for each in sleeper.policy.parameters())
    assert sum(each.nbytes for each in sleeper.optimizer.state()) == num_parameters * (8 if dtype == "float32" else 12)
    assert sleeper.measure(batch) == awake.measure(batch)
    save(sleeper, tmp_path / "c")
    resumed.load(tmp_path / "c")
    for each in (awake, sleeper, resumed):
        each.train(batch, 2)
        torch.testing.assert_close(weights(each), weights(awake), rtol=0, atol=0)


def test_a_checkpoint_does_not_bring_back_its_learning_rate(qwen, tmp_path):
    batch, first, second = make_batch(tiny.load(qwen)), make_trainer(qwen), make_trainer(qwen, lr=0)
    first.train(batch, 1)
    save(first, tmp_path / "c")
    second.load(tmp_path / "c")
    second.train(batch, 1)
    torch.testing.assert_close(weights(second), weights(first), rtol=0, atol=0)


@pytest.mark.parametrize(("saved", "loaded"), [("float32", "bfloat16"), ("bfloat16", "float32")])
def test_a_checkpoint_of_another_dtype_gives_its_weights(saved, loaded, qwen, other_qwen, tmp_path):
    first, second = make_trainer(qwen, dtype=saved), make_trainer(other_qwen, dtype=loaded, lr=0)
    batch = make_batch(tiny.load(qwen))
    first.train(batch, 1)
    save(first, tmp_path / "c")
    with pytest.raises(InputError, match=f"trainer.dtype {saved}"):
        second.load(tmp_path / "c")
    second.load(tmp_path / "c", with_optimizer=False)
    second.train(batch, 1)
    torch.testing.assert_close(weights(second), weights(first), rtol=1e-2, atol=0, check_dtype=False)


def test_a_checkpoint_of_another_model_is_refused(qwen, tmp_path):
    save(make_trainer(qwen), tmp_path / "c")
    with pytest.raises(InputError, match=r"another model: its embedding.* is \(320, 64\)"):
        make_trainer(tiny.save_model(tmp_path / "larger", vocab_size=400)).load(tmp_path / "c")


def test_a_checkpoint_holds_the_step_at_which_it_was_begun(qwen, other_qwen, tmp_path, monkeypatch):
    batch, trainer, later = make_batch(tiny.load(qwen)), make_trainer(qwen), make_trainer(other_qwen)
    trained, write = threading.Event(), Saving._write
    monkeypatch.setattr(Saving, "_write", lambda *arguments: trained.wait() and write(*arguments))
    trainer.train(batch, 1)
    saving = trainer.begin_save(tmp_path / "c", copy=True)
    trainer.train(batch, 2)
    trained.set()
    saving.finish()
    later.load(tmp_path / "c")
    later.train(batch, 2)
    torch.testing.assert_close(weights(later), weights(trainer), rtol=0, atol=0)


def test_the_next_sleep_does_not_change_an_optimizer_that_is_being_written(qwen, other_qwen, tmp_path, monkeypatch):
    batch, trainer, later = make_batch(tiny.load(qwen)), make_trainer(qwen), make_trainer(other_qwen)
    slept, write = threading.Event(), Saving._write
    monkeypatch.setattr(Saving, "_write", lambda *arguments: slept.wait() and write(*arguments))
    trainer.train(batch, 1)
    trainer.offload.sleep()
    expected = [each.clone() for each in trainer.optimizer.state()]
    saving = trainer.begin_save(tmp_path / "c", copy=False)  # On a GPU, what is on the host gets no copy of ours.
    trainer.train(batch, 2)
    trainer.offload.sleep()
    slept.set()
    saving.finish()
    later.load(tmp_path / "c")
    torch.testing.assert_close(later.optimizer.state(), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("number", "kind", "message"), [(errno.EDQUOT, RunError, "disk is full"), (errno.EIO, OSError, "output")]
)
def test_a_failed_write_shows_its_cause(number, kind, message, qwen, tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(Saving, "_write", fail)
    with pytest.raises(kind, match=message):
        save(make_trainer(qwen), tmp_path / "c")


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


def test_a_second_update_follows_ppos_clipped_loss(qwen):
    reference, trainer = tiny.load(qwen), make_trainer(qwen, updates=2, clip_grad=1e9)
    batch, adam = make_batch(reference), torch.optim.AdamW(reference.parameters(), lr=1e-3, weight_decay=0)
    tiny.grpo_loss(reference, [each for each in batch if each.group < 2]).backward()
    norms = [clip(reference.parameters(), 1e9)]
    adam.step()
    adam.zero_grad()
    second, ratios = [each for each in batch if each.group >= 2 and each.reward is not None], []
    for each, advantage in zip(second, [-(0.5**0.5), 0.5**0.5, -1, 0, 1], strict=True):
        new = tiny.logprobs(reference, each.prompt_tokens, each.response_tokens)
        ratios.append(ratio := (new - torch.from_numpy(each.logprobs)).exp())
        (-torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean() / 5).backward()
    norms.append(clip(reference.parameters(), 1e9))
    assert ((torch.cat(ratios) - 1).abs() > 0.2).any()
    assert trainer.train(batch, 1)["grad_norm"] == pytest.approx(sum(norms) / 2, rel=1e-3)


def test_megatrons_norm_still_ignores_the_dtype(qwen):
    config = make_trainer(qwen, dtype="bfloat16").policy.config
    assert WrappedTorchNorm(config, hidden_size=4).weight.dtype == torch.float32


def test_megatrons_writer_still_asks_for_processes(qwen, tmp_path, monkeypatch):
    asked, get_context = [], filesystem_async.mp.get_context
    monkeypatch.setattr(filesystem_async.mp, "get_context", lambda method: asked.append(method) or get_context(method))
    save(make_trainer(qwen), tmp_path / "c")
    assert asked == ["fork"]


def test_megatrons_clipping_still_copies():
    gradients = [torch.ones(3)]
    with torch.profiler.profile() as profile:
        local_multi_tensor_scale(0, None, [gradients, gradients], 0.5)
    assert "aten::copy_" in {event.name for event in profile.events() if event.cpu_parent is None}
