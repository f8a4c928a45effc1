"""Adapters, sampling masks and the scoring of prompts, in the embedded engine and in real SGLang."""

import base64
import pickle

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file

from actors.servers.client import Sampling, ServerClient
from actors.weights.adapter import deserialize, serialize
from driver.preflight.teacher import check_remote_teacher
from tandem.columns import SAMPLING_MASK
from tandem.models.adapters.lora import Lora
from tandem.system.errors import InputError, RunError
from tandem.system.text import read_json
from tests import servers, tiny
from tests.actors.trainer import methods
from tests.servers import PROMPT

WITH_LORA = {"enable_lora": True, "lora_strict_loading": True, "max_lora_rank": 4, "lora_target_modules": ["all"]}


@pytest.fixture(scope="module", params=["embedded", pytest.param("sglang", marks=pytest.mark.services)])
def server(request, qwen, tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    with servers.running(request.param, qwen, folder, lora_backend="torch_native", **WITH_LORA) as found:
        yield found


def test_a_prompt_is_scored_from_its_start_as_transformers_scores_it(server, qwen):
    sequences, starts = [[*PROMPT, 7, 8, 9], [*PROMPT, 7, 5], [*PROMPT, 7, 5], [3, 4]], [6, 6, 2, 1]
    for size in (3, 4):  # The first three share a prefix.
        replies = server.ask(ServerClient.score, [np.array(each, np.int32) for each in sequences[:size]], starts[:size])
        for reply, tokens, start in zip(replies, sequences, starts, strict=False):
            expected = tiny.logprobs(tiny.load(qwen), tokens[:start], tokens[start:])
            assert (reply.tokens.tolist(), reply.logprobs.tolist()) == (
                tokens[start:],
                pytest.approx(expected.tolist(), abs=1e-4),
            )


def test_the_mask_and_the_logprobs_are_those_of_the_truncated_distribution(server, qwen):
    for reply in server.sample(Sampling(5, 0.7, top_p=0.8, top_k=2048, with_mask=True)):
        expected = methods.nucleus_logprobs(tiny.load(qwen), PROMPT, reply.tokens, 0.8, 0.7).detach()
        kept = [sorted(np.frombuffer(each, np.int32)) for each in reply.columns[SAMPLING_MASK]]
        assert kept == [row.isfinite().nonzero()[:, 0].tolist() for row in expected]
        assert reply.logprobs.tolist() == pytest.approx(expected[range(len(kept)), reply.tokens].tolist(), abs=1e-4)


async def sample_with(client, folder, rename=str):
    tensors = {rename(name): each.clone() for name, each in load_file(folder / "adapter_model.safetensors").items()}
    await client.load_adapter(read_json(folder / "adapter_config.json"), serialize(tensors), folder.name)
    return await client.generate([np.array(PROMPT, np.int32)], [1], Sampling(8, 1))


def test_each_adapter_replaces_the_last_and_a_full_sync_removes_it(server, qwen, tmp_path):
    for name, settings in (("1.1", Lora(4, 8)), ("1.2", Lora(2, 3, ("q_proj", "v_proj")))):
        [reply] = server.ask(sample_with, folder := methods.random_adapter(qwen, tmp_path / name, settings))
        expected = tiny.logprobs(peft.PeftModel.from_pretrained(tiny.load(qwen), folder), PROMPT, reply.tokens)
        assert (reply.weight_version, reply.logprobs.tolist()) == (name, pytest.approx(expected.tolist(), abs=1e-4))
    server.push(qwen, "1.3", "disk")
    assert server.gap(qwen)[0] < 1e-4


def test_a_teacher_is_refused_for_another_vocabulary_even_if_its_files_are_elsewhere(
    server, qwen, tmp_path, monkeypatch
):
    check_remote_teacher(server.url, server.key, qwen, tiny.VOCABULARY)
    tiny.save_tokenizer(tmp_path)
    (file := tmp_path / "tokenizer.json").write_text(
        file.read_text().replace('"H"', '"?H"').replace('"I"', '"H"').replace('"?H"', '"I"')
    )
    with pytest.raises(InputError, match="another vocabulary: its token 42 is 'H', not 'I'"):
        check_remote_teacher(server.url, server.key, tmp_path, tiny.VOCABULARY)
    monkeypatch.setattr("driver.preflight.teacher.check_vocabulary", lambda *_: None)
    with pytest.raises(InputError, match="another vocabulary: it gives a text other token ids"):
        check_remote_teacher(server.url, server.key, tmp_path, tiny.VOCABULARY)


def test_an_adapters_pickle_holds_only_tensors():
    assert torch.equal(deserialize(serialize({"a": torch.ones(2).bfloat16()}))["a"], torch.ones(2).bfloat16())
    with pytest.raises(pickle.UnpicklingError, match=r"builtins\.print is not allowed"):
        deserialize(base64.b64encode(pickle.dumps(print)).decode())


def test_a_misnamed_tensor_gives_no_sample(server, qwen, tmp_path):
    """It comes last, because SGLang answers by ending."""
    folder = methods.random_adapter(qwen, tmp_path / "1.4", Lora(4, 8))
    with pytest.raises(RunError, match=r"belongs to no linear layer|was lost during /generate"):
        server.ask(sample_with, folder, lambda name: name.replace("1.self_attn.o_proj", "1.self_attn.out"))
