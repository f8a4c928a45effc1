import errno
import os
import re
import threading

import pytest
import torch
from torch.distributed.checkpoint import FileSystemReader

from actors.trainer.checkpoint import Saving
from tandem.models.adapters.lora import Lora
from tandem.system.errors import InputError, RunError
from tests import tiny
from tests.training import make_batch, make_trainer, save, weights

pytestmark = pytest.mark.usefixtures("megatron")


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
def test_a_checkpoint_goes_on_in_another_dtype_with_all_its_precision(saved, loaded, qwen, other_qwen, tmp_path):
    first, second = make_trainer(qwen, dtype=saved), make_trainer(other_qwen, dtype=loaded)
    first.train(make_batch(tiny.load(qwen)), 1)
    save(first, tmp_path / "c")
    assert second.load(tmp_path / "c")

    def state(trainer):
        shards = trainer.optimizer.shards()
        return [{"fp32_param": each.data} | shards[each].tensors for each in trainer.policy.parameters()]

    torch.testing.assert_close(state(second), state(first), rtol=0, atol=0)
    torch.testing.assert_close(weights(second), weights(first), rtol=1e-2, atol=0, check_dtype=False)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"vocab_size": 400}, r"its embedding.* is \(320, 64\)"),
        ({"vocab_size": 300}, r"its embedding.* is \(320, 64\)"),
        ({"tie_word_embeddings": False}, "its output_layer.weight is missing"),
        ({"family": "llama"}, "this one has no .*linear_qkv.bias"),
    ],
)
def test_a_checkpoint_of_another_model_is_refused(changes, message, qwen, tmp_path):
    save(make_trainer(qwen), tmp_path / "c")
    with pytest.raises(InputError, match=f"another model: {message}"):
        make_trainer(tiny.save_model(tmp_path / "other", **changes)).load(tmp_path / "c")


def test_a_checkpoint_holds_the_step_at_which_it_was_begun(qwen, other_qwen, tmp_path, monkeypatch):
    batch, trainer, later = make_batch(tiny.load(qwen)), make_trainer(qwen), make_trainer(other_qwen)
    trained, write = threading.Event(), Saving._write
    monkeypatch.setattr(Saving, "_write", lambda *arguments: trained.wait() and write(*arguments))
    trainer.train(batch, 1)
    trainer.offload.sleep()
    saving = trainer.begin_save(tmp_path / "c", copy=True)
    trainer.train(batch, 2)
    trainer.offload.sleep()
    trained.set()
    saving.finish()
    later.load(tmp_path / "c")
    later.train(batch, 2)
    torch.testing.assert_close(weights(later), weights(trainer), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("number", "kind", "message"), [(errno.EDQUOT, RunError, "disk is full"), (errno.EIO, OSError, "output")]
)
def test_a_failed_write_shows_its_cause(number, kind, message, qwen, tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(Saving, "_write", fail)
    with pytest.raises(kind, match=message):
        save(make_trainer(qwen), tmp_path / "c")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("more", [{"lora": Lora(4, 8)}, {"name": "muon"}], ids=["lora", "muon"])
def test_with_a_critic_a_resumed_trainer_has_the_same_bits(more, dtype, models, tmp_path):
    def make():
        options = {"algorithm": {"name": "ppo"}, "critic": {"warmup_steps": 1, "lr": 1e-3}, "dtype": dtype}
        return make_trainer(models("qwen3_moe"), **options, **more)

    unbroken, resumed, batch = make(), make(), make_batch(tiny.load(models("qwen3_moe")))
    start, warm_up = weights(unbroken), unbroken.train(batch, 1)
    assert ("grad_norm" in warm_up, warm_up["critic_grad_norm"] > 0) == (False, True)
    torch.testing.assert_close(weights(unbroken), start, rtol=0, atol=0)
    unbroken.train(batch, 2)
    unbroken.offload.sleep()
    save(unbroken, tmp_path)
    assert resumed.load(tmp_path)
    for step in (3, 4):
        assert resumed.train(batch, step) == unbroken.train(batch, step)
    torch.testing.assert_close(weights(resumed), weights(unbroken), rtol=0, atol=0)
    keys = FileSystemReader(tmp_path).read_metadata().state_dict_metadata
    assert all(re.search("lora_|value_head|num_updates", key) for key in keys) == ("lora" in more)


def test_a_checkpoint_without_a_critic_starts_one_from_its_policy_and_one_with_a_critic_loads_without(qwen, tmp_path):
    plain, batch = make_trainer(qwen), make_batch(tiny.load(qwen))
    plain.train(batch, 1)
    save(plain, tmp_path / "plain")
    ppo, muon = make_trainer(qwen, algorithm={"name": "ppo"}), make_trainer(qwen, name="muon")
    assert ppo.load(tmp_path / "plain")
    critic = ppo.trained["critic"].model
    assert torch.equal(critic.decoder.final_layernorm.weight, plain.policy.decoder.final_layernorm.weight)
    assert not critic.value_head.weight.any()
    save(ppo, tmp_path / "ppo")
    assert not muon.load(tmp_path / "ppo")  # Adam's moments are of no use to it.
    torch.testing.assert_close(weights(muon), weights(plain), rtol=0, atol=0)
