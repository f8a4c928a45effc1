import re
import shutil
import socket

import pytest
import torch
import transformers
from megatron.core import dist_checkpointing
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from safetensors.torch import load_file, save_file

from actors.trainer.model.specs import transformer_config
from actors.weights import files
from actors.weights.convert import to_hugging_face, to_torch_dist
from actors.weights.random_model import write_random_model
from tandem.planner.parallelism import Parallelism
from tandem.system.environment import LOOPBACK, torch_network
from tandem.system.errors import InputError
from tests import tiny
from tests.commands import ROOT, TORCHRUN, finish, succeeded
from tests.training import make_batch, make_trainer, save, weights

pytestmark = pytest.mark.usefixtures("megatron")


def assert_bit_for_bit(folder, source):
    torch.testing.assert_close(tiny.stored(folder), tiny.stored(source), rtol=0, atol=0)


EVERY_MODEL = tiny.MODELS | tiny.WITHOUT_FAMILY


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", EVERY_MODEL)
def test_every_tensor_comes_back_bit_for_bit(name, dtype, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "SHARD_ELEMENTS", 30_000)
    source = tiny.save_model(tmp_path / "source", dtype=dtype, **EVERY_MODEL[name])
    to_torch_dist(source, tmp_path / "dist", [])
    to_hugging_face(tmp_path / "dist", back := tmp_path / "back", source)
    assert_bit_for_bit(back, source)
    assert len(list(back.glob("*.safetensors"))) > 1
    torch.testing.assert_close(tiny.load(back).state_dict(), tiny.load(source).state_dict(), rtol=0, atol=0)
    assert transformers.AutoConfig.from_pretrained(back).dtype == dtype
    for companion in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "generation_config.json"):
        assert (back / companion).read_bytes() == (source / companion).read_bytes()


@pytest.mark.parametrize("name", EVERY_MODEL)
def test_a_trainer_loads_a_converted_model_and_its_checkpoint_is_exported(name, models, tmp_path):
    to_torch_dist(models(name), tmp_path / "dist", [])
    trainer = make_trainer(tiny.save_model(tmp_path / "other", seed=1, **EVERY_MODEL[name]))
    assert not trainer.load(tmp_path / "dist/release")
    stored = tiny.stored(models(name))
    copied = {key: each for key, each in stored.items() if key.startswith(("vision_tower", "multi_modal"))}
    torch.testing.assert_close(weights(trainer) | copied, stored, rtol=0, atol=0)
    trainer.train(make_batch(tiny.load(models(name))), 1)
    save(trainer, tmp_path / "saved")
    to_hugging_face(tmp_path / "saved", tmp_path / "back", models(name))
    torch.testing.assert_close(tiny.stored(tmp_path / "back"), weights(trainer) | copied, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["qwen", "qwen3_moe", "patchy_moe"])
def test_megatron_reads_our_checkpoints_and_we_read_its(name, models, cpu, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)  # Its writer calls these even on a CPU.
    monkeypatch.setattr(torch.cuda, "current_device", lambda: "cpu")
    to_torch_dist(models(name), tmp_path / "ours", [])
    ours = make_trainer(models(name)).policy
    config = transformer_config(shape := ours.architecture, cpu, Parallelism())
    stock = GPTModel(
        config,
        get_gpt_decoder_block_spec(config, False, normalization="RMSNorm"),
        ours.vocab_size,
        shape.context_length,
        share_embeddings_and_output_weights=shape.tied_embeddings,
        position_embedding_type="none",
    )

    def state():
        return {key: each for key, each in stock.sharded_state_dict().items() if "_extra_state" not in key}

    wanted = state()
    for key, each in wanted.items():  # With TransformerEngine, the norm before experts keeps its own name.
        if "pre_mlp" in key and key.replace("pre_mlp_layernorm", "mlp.router") in wanted:
            each.key = each.key.replace("mlp.linear_fc1.layer_norm_weight", "pre_mlp_layernorm.weight")
    stock.load_state_dict(dist_checkpointing.load(wanted, tmp_path / "ours/release"), strict=False)
    for key, parameter in stock.named_parameters():
        if expert := re.fullmatch(r"(.*mlp)\.experts\.local_experts\.(\d+)(.*)", key):
            assert parameter.equal(ours.get_parameter(expert[1] + expert[3])[int(expert[2])]), key
        else:
            assert parameter[: shape.vocab_size].equal(ours.get_parameter(key)[: shape.vocab_size]), key
    (tmp_path / "theirs").mkdir()
    dist_checkpointing.save(state(), tmp_path / "theirs")
    to_hugging_face(tmp_path / "theirs", tmp_path / "back", models(name))
    assert_bit_for_bit(tmp_path / "back", models(name))


def test_a_draft_layer_is_carried_along(models, tmp_path):
    source = shutil.copytree(models("deepseek"), tmp_path / "source")
    tensors = load_file(source / "model.safetensors") | {"model.layers.3.eh_proj.weight": torch.randn(64, 128)}
    save_file({name: each.clone() for name, each in tensors.items()}, source / "model.safetensors")
    to_torch_dist(source, tmp_path / "dist", [])
    to_hugging_face(tmp_path / "dist", tmp_path / "back", source)
    assert_bit_for_bit(tmp_path / "back", source)


@pytest.mark.slow
def test_two_nodes_convert_together_and_tandem_exports(user):
    source = tiny.save_model(user.folder / "source", dtype=torch.bfloat16, shard_size="50KB", **tiny.MODELS["deepseek"])
    with socket.create_server((LOOPBACK, 0)) as free:
        nodes = ["--nnodes=2", f"--master-addr={LOOPBACK}", f"--master-port={free.getsockname()[1]}"]
    tool = [ROOT / "tools/convert_hf_to_torch_dist.py", "--hf-checkpoint", source, "--save=out", "--hidden-size", 64]
    started = [user.start(*TORCHRUN, *nodes, f"--node-rank={n}", *tool, **torch_network(LOOPBACK)) for n in range(2)]
    assert ["Converting: 100%" in succeeded(finish(each)).stderr for each in started] == [True, False]
    first, second = (path.stat().st_size for path in user.folder.glob("out/release/*.distcp"))
    assert first == pytest.approx(second, rel=0.3)
    assert (user.folder / "out/latest_checkpointed_iteration.txt").read_text() == "release"

    assert "Name its model with --model" in user.tandem("export", "out", "back").stderr
    succeeded(user.tandem("export", "out", "back", "--model", source))
    assert_bit_for_bit(user.folder / "back", source)


def test_an_export_replaces_nothing_but_a_model_and_that_only_when_told(qwen, other_qwen, llama, tmp_path):
    to_torch_dist(qwen, dist := tmp_path / "dist", [])
    target = shutil.copytree(other_qwen, tmp_path / "target")
    (notes := tmp_path / "notes").mkdir()
    (notes / "thesis.txt").touch()
    for output, origin, replace, message in (
        (target, qwen, False, "add --force"),
        (notes, qwen, True, "something other than a model"),
        (target, target, True, "which is being read"),
        (target, llama, True, "is of another model"),
    ):
        with pytest.raises(InputError, match=message):
            to_hugging_face(dist, output, origin, replace=replace)
    assert_bit_for_bit(target, other_qwen)
    to_hugging_face(dist, target, qwen, replace=True)
    assert_bit_for_bit(target, qwen)

    (data := next(dist.glob("release/*.distcp"))).write_bytes(data.read_bytes()[:-5000])
    with pytest.raises(InputError, match=r"is damaged: __0_0\.distcp"):
        to_hugging_face(dist, target, qwen, replace=True)
    assert_bit_for_bit(target, qwen)


def test_model_args_that_contradict_the_config_stop_a_conversion(qwen, tmp_path):
    with pytest.raises(InputError, match=r"has --hidden-size 128, but .* that is 64"):
        to_torch_dist(qwen, tmp_path / "dist", ["--hidden-size", "128"])
    assert not (tmp_path / "dist").exists()


def test_random_weights_follow_their_seed_and_transformers_loads_them(models, tmp_path):
    for name, seed in (("one", 1), ("again", 1), ("two", 2)):
        write_random_model(models("deepseek"), tmp_path / name, seed)
    assert_bit_for_bit(tmp_path / "again", tmp_path / "one")
    one, two = (tiny.load(tmp_path / name) for name in ("one", "two"))
    assert (one.lm_head.weight - two.lm_head.weight).std().item() == pytest.approx(0.02 * 2**0.5, rel=0.05)
    assert tiny.logprobs(one, [1, 2], [3, 4]).exp().tolist() == pytest.approx([1 / 320] * 2, rel=0.7)
