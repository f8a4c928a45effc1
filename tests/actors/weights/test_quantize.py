import shutil
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Quantize

from actors.doctor.pair import LocalTrainer
from actors.servers import weight_sync
from actors.servers.client import ServerClient
from actors.weights.fp8 import dequantize
from actors.weights.transfer import flat
from actors.weights.transfer.quantize import gather_as_fp8
from actors.weights.transfer.sender import Sender
from tandem.models.config import read_architecture
from tandem.models.served import name_mismatch
from tests import servers, tiny
from tests.commands import ROOT
from tests.training import make_trainer

SHAPE = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 64, "num_attention_heads": 4}
SHAPE |= {"num_key_value_heads": 2, "moe_intermediate_size": 128}


@pytest.fixture(scope="module", params=["qwen3", "qwen3_moe"])
def sent(request, tmp_path_factory, megatron):
    folder = tiny.save_model(tmp_path_factory.mktemp("fp8"), **tiny.MODELS[request.param] | SHAPE)
    trainer = make_trainer(folder, dtype="bfloat16")
    gather, model = partial(gather_as_fp8, trainer.gather), read_architecture(folder)
    sender = Sender(model, gather, torch.device("cpu"), "fp8", 200_000, is_source=True)
    buckets = (flat.views(gather(each, None), flat.entries(each, "fp8")) for each in sender.buckets)
    return folder, sender, {name: tensor for each in buckets for name, tensor in each.items()}


def test_the_tensors_that_are_sent_are_those_of_transformers_quantizer(sent):
    (folder, _, ours), expected = sent, {}
    quantizer = Fp8Quantize(SimpleNamespace(quantization_config=FineGrainedFP8Config()))
    for name, tensor in tiny.stored(folder).items():
        is_quantized = ".layers." in name and tensor.dim() == 2 and ".gate." not in name
        expected |= quantizer.convert({name: tensor.bfloat16()}) if is_quantized else {name: tensor.bfloat16()}
    assert {name: (each.dtype, each.shape) for name, each in ours.items()} == {
        name: (each.dtype, each.shape) for name, each in expected.items()
    }
    for name, tensor in expected.items():
        assert torch.equal(ours[name].view(torch.uint8), tensor.view(torch.uint8)), name


@pytest.mark.services
@pytest.mark.parametrize("sent", ["qwen3"], indirect=True)
def test_sglang_starts_without_weights_and_samples_from_those_that_it_is_sent(sent, tmp_path):
    folder, sender, ours = sent
    rounded = {
        name: dequantize(each, ours[f"{name}_scale_inv"], [128, 128]) if f"{name}_scale_inv" in ours else each.clone()
        for name, each in ours.items()
        if not name.endswith("_scale_inv")
    }
    save_file(rounded, shutil.copytree(folder, tmp_path / "rounded") / "model.safetensors", {"format": "pt"})
    options = {"quantization": "fp8", "load_format": "dummy", "imports": ROOT / "tests/services/fp8_on_cpu"}
    with servers.running("sglang", folder, tmp_path, probe="model_info", dtype="bfloat16", **options) as server:
        weight_sync.connect(trainer := LocalTrainer(sender, folder, tmp_path), server)
        weight_sync.push(trainer, server, "broadcast", "1.0")
        assert server.gap(tmp_path / "rounded")[0] < server.gap(folder)[0] / 3
        assert problem_of(server, folder) is None


def problem_of(server, folder):
    held = server.ask(ServerClient.inspect_weights, model := read_architecture(folder))
    return name_mismatch(model, held.names) or held.checksums or None
