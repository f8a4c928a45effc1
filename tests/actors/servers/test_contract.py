"""What our client relies on, held against the embedded engine and against real SGLang."""

import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import save_file

from actors.servers import weight_sync
from actors.servers.client import Sampling, ServerClient
from actors.servers.process import ServerProcess, ServerSpec
from tandem.chat.tokenizer import Tokenizer
from tandem.models.config import read_architecture
from tandem.models.served import name_mismatch
from tandem.system.environment import LOOPBACK, torch_network
from tandem.system.errors import RunError
from tests import servers, sglang, tiny
from tests.commands import shell_env, wait_for
from tests.servers import PROMPT


@pytest.fixture(scope="module", params=["embedded", pytest.param("sglang", marks=pytest.mark.services)])
def server(request, qwen, tmp_path_factory):
    with servers.running(request.param, qwen, tmp_path_factory.mktemp("server")) as found:
        yield found


def problem_of(server, sender, folder):
    model = read_architecture(folder)
    held = server.ask(ServerClient.inspect_weights, model)
    assert len(held.checksums) == server.size
    return name_mismatch(model, held.names) or held.differs_from(sender.checksums([held.sharding]))


@pytest.mark.parametrize("temperature", [1.0, 0.7])
def test_logprobs_are_those_of_transformers_after_temperature(server, qwen, temperature):
    assert server.gap(qwen, temperature)[0] < 1e-4


@pytest.mark.parametrize("cut", [{"top_k": 3}, {"top_p": 0.2}])
def test_a_cut_distribution_is_sampled_from_and_the_whole_one_reported(server, qwen, cut):
    whole = (tiny.load(qwen)(torch.tensor([PROMPT])).logits[0, -1].detach() / 0.7).log_softmax(-1)
    ranked, order = whole.exp().sort(descending=True)
    kept = order[: cut.get("top_k") or int((ranked.cumsum(0) < 0.2).sum()) + 1].tolist()
    replies = server.sample(Sampling(1, 0.7, seeded=False, **cut), number=30)
    tokens = [int(reply.tokens[0]) for reply in replies]
    assert set(tokens) <= set(kept)
    assert [reply.logprobs[0] for reply in replies] == pytest.approx(whole[tokens].tolist(), abs=1e-4)


def test_a_greedy_reply(server, qwen):
    expected = tiny.load(qwen).generate(torch.tensor([PROMPT]), max_new_tokens=6, do_sample=False)[0, 6:].tolist()
    reply = server.generate(temperature=0, max_new_tokens=6).json()
    meta = reply["meta_info"]
    assert reply["output_ids"] == expected
    assert [entry[1:] for entry in meta["output_token_logprobs"]] == [[token, None] for token in expected]
    assert meta["finish_reason"].items() >= {"type": "length", "length": 6}.items()
    assert (meta["prompt_tokens"], meta["completion_tokens"]) == (6, 6)
    assert meta["weight_versions"] == [{"version": meta["weight_version"], "start": 0, "end": 6}]


def test_the_stop_token_is_in_the_ids_but_not_in_the_text(server):
    [first] = server.generate(temperature=0, max_new_tokens=1).json()["output_ids"]
    reply = server.generate(temperature=0, stop_token_ids=[first]).json()
    assert (reply["output_ids"], reply["text"]) == ([first], "")
    assert reply["meta_info"]["finish_reason"] == {"type": "stop", "matched": first}


def test_a_stop_string_ends_the_reply_with_the_token_that_completes_it(server, qwen):
    text_of, replies = (
        Tokenizer(qwen).reply_decoder(()),
        (server.generate(sampling_seed=n, max_new_tokens=30) for n in range(9)),
    )
    whole = (each.json()["output_ids"] for each in replies)
    seed, tokens, found = next(
        (n, t, f) for n, t in enumerate(whole) if (f := re.search(r"(?<=.)\w\w(?=.)", text_of(t), re.ASCII))
    )
    reply = server.generate(sampling_seed=seed, max_new_tokens=30, stop=["never this", found[0]]).json()
    end = next(end for end in range(30) if found[0] in text_of(tokens[:end]))
    assert [entry[1] for entry in reply["meta_info"]["output_token_logprobs"]] == tokens[:end]
    assert reply["meta_info"]["finish_reason"] == {"type": "stop", "matched": found[0]}


def test_a_seed_repeats_a_sample(server):
    one, again, two = (server.generate(sampling_seed=n, max_new_tokens=8).json()["output_ids"] for n in (1, 1, 2))
    assert one == again != two


def test_several_samples_of_several_prompts_come_as_one_flat_list(server):
    replies = server.generate([PROMPT, PROMPT[:3]], n=2, max_new_tokens=2).json()
    assert [reply["meta_info"]["prompt_tokens"] for reply in replies] == [6, 6, 3, 3]


@pytest.mark.parametrize(
    "wrong",
    [{"input_ids": []}, {"input_ids": [5] * 300}, {"max_new_tokens": 255}, {"temperature": -1}, {"max_tokens": 4}],
)
def test_a_wrong_request_gets_400(server, wrong):
    response = server.generate(**wrong)
    assert (response.status_code, "error" in response.json()) == (400, True)


def test_everything_but_health_wants_the_key(server):
    assert server.call("health", "GET", key="wrong").status_code == 200
    for endpoint in ("generate", "pause_generation", "update_weights_from_disk"):
        assert server.call(endpoint, key="wrong").status_code == 401


def test_a_request_sent_while_paused_waits(server):
    with ThreadPoolExecutor() as threads:
        assert server.call("pause_generation").ok
        pending = threads.submit(server.generate, max_new_tokens=2, ignore_eos=True)
        with pytest.raises(TimeoutError):
            pending.result(timeout=1)
        assert server.call("continue_generation").ok
        assert len(pending.result().json()["output_ids"]) == 2


@pytest.mark.slow
@pytest.mark.services
@pytest.mark.parametrize("server", ["sglang"], indirect=True)
def test_any_reply_of_the_scheduler_frees_a_health_check_that_got_none(server):
    with ThreadPoolExecutor() as threads:
        assert server.call("pause_generation").ok
        check = threads.submit(server.ask, ServerClient.check_health)
        try:
            with pytest.raises(TimeoutError):
                check.result(timeout=2)
            server.ask(ServerClient.describe)
            check.result(timeout=20)
        finally:
            assert server.call("continue_generation").ok


def test_an_aborted_request_answers_with_what_it_has(server):
    with ThreadPoolExecutor() as threads:
        pending = threads.submit(server.generate, max_new_tokens=240, ignore_eos=True, n=16)
        wait_for(lambda: pending.done() or server.call("flush_cache").status_code == 400)
        wait_for(lambda: server.call("abort_request", abort_all=True).ok and pending.done())
    reasons = {reply["meta_info"]["finish_reason"]["type"] for reply in pending.result().json()}
    assert "abort" in reasons


def test_a_server_adopts_a_version_for_its_own_weights_or_for_a_folders(server, qwen, other_qwen):
    for version, folder, held in (("7.0", other_qwen, other_qwen), ("8.0", None, other_qwen), ("9.0", qwen, qwen)):
        weight_sync.push_folder(folder, server, version) if folder else server.ask(ServerClient.set_version, version)
        gap, versions = server.gap(held)
        assert (gap < 1e-4, versions) == (True, {version})


def test_updates_keep_to_their_order(server):
    assert server.call("end_weight_update").status_code == 400
    assert server.call("destroy_weights_update_group", group_name="unknown").status_code == 400
    assert server.call("update_weights_from_distributed", names=[], dtypes=[], shapes=[]).status_code == 400
    assert [server.call(f"{verb}_weight_update").status_code for verb in ("begin", "begin", "end")] == [200, 400, 200]


def test_a_second_trainer_takes_over_from_one_that_died_while_sending(server, qwen, other_qwen):
    before = server.gap(qwen)[1]
    with pytest.raises(RunError, match="update_weights_from_distributed with 400"):
        server.push(other_qwen, "1.1", send_only=1)
    assert {server.call("model_info", "GET").json()["weight_version"]} == before
    for folder, version in ((other_qwen, "2.1"), (qwen, "3.0")):
        server.push(folder, version)
        gap, versions = server.gap(folder)
        assert (gap < 1e-4, versions) == (True, {version})


@pytest.mark.parametrize("mode", ["broadcast", "handles", "delta", "disk"])
def test_each_way_to_sync_wakes_a_server_with_exactly_the_new_weights(mode, server, qwen, other_qwen):
    for number, folder in enumerate((other_qwen, qwen)):
        server.ask(ServerClient.sleep)
        sender = server.push(folder, version := f"{mode}-{number}", mode)
        gap, versions = server.gap(folder)
        assert (gap < 1e-4, versions, problem_of(server, sender, folder)) == (True, {version}, None)


def check_a_delta(server, folder):
    sender = server.push(folder, "whole", "delta")
    for tensor in sender.tensors.values():
        tensor.view(-1)[3::97] *= 1.5
    assert "has other values" in problem_of(server, sender, folder)
    server.push_changes(sender, "changed")
    assert problem_of(server, sender, folder) is None
    server.push(folder, "again")


def test_a_delta_changes_exactly_the_weights_that_changed(server, qwen):
    check_a_delta(server, qwen)


def test_a_later_turn_reuses_an_earlier_one_until_the_weights_change(server, qwen, other_qwen):
    first = server.generate(prompt := list(range(50, 80)), max_new_tokens=6, ignore_eos=True).json()
    context = [*prompt, *first["output_ids"], 90, 91]
    for folder, cached in ((qwen, 35), (other_qwen, 0)):
        reply = server.generate(context, max_new_tokens=4, ignore_eos=True).json()
        expected = tiny.logprobs(tiny.load(folder), context, reply["output_ids"]).tolist()
        assert [each[0] for each in reply["meta_info"]["output_token_logprobs"]] == pytest.approx(expected, abs=1e-4)
        assert reply["meta_info"]["cached_tokens"] == cached
        server.push(qwen if folder == other_qwen else other_qwen, f"after-{cached}")


def test_a_tensor_under_an_unknown_name_is_refused_or_found_missing(server, qwen, other_qwen):
    name = "model.layers.1.post_attention_layernorm.weight"
    try:
        problem = problem_of(server, server.push(other_qwen, "4.0", misspell=name), other_qwen)
    except RunError as error:
        problem = str(error)
    assert name in problem
    server.push(qwen, "5.0")


def test_a_folder_without_weights_is_refused(server, tmp_path):
    server.call("pause_generation")
    assert server.call("update_weights_from_disk", model_path=str(tmp_path)).status_code == 400
    server.call("continue_generation")


@pytest.mark.services
def test_an_sglang_whose_scheduler_raises_exits_with_a_status_and_not_by_a_signal(qwen, tmp_path):
    model = shutil.copytree(qwen, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    spec = ServerSpec("sglang", model, "cpu", "float32", python=sglang.python(), options=sglang.OPTIONS)
    process = ServerProcess(spec, LOOPBACK, log := tmp_path / "log", shell_env(**torch_network(LOOPBACK)))
    try:
        assert wait_for(process.exit_code, 400) == 1
    finally:
        process.end()
    assert "Received sigquit from a child" in log.read_text()


@pytest.mark.services
def test_sglang_computes_an_odd_model_as_transformers_does_and_its_weights_are_checked(tmp_path):
    """On a CPU it pads an MLP of 80 to 96, and left alone it would ignore this attention_factor."""
    odd = {"intermediate_size": 80, "rope_parameters": tiny.YARN | {"attention_factor": 1.6}}
    first, second = (tiny.save_model(tmp_path / str(seed), seed=seed, **odd) for seed in range(2))
    with servers.running("sglang", first, tmp_path) as server:
        sender = server.push(second, "1.1")
        assert (server.gap(second)[0] < 1e-4, problem_of(server, sender, second)) == (True, None)
        name = "model.layers.1.mlp.down_proj.weight"
        (tensors := tiny.stored(second))[name][-1, -1] += 0.01
        save_file(tensors, (wrong := shutil.copytree(second, tmp_path / "wrong")) / "model.safetensors")
        server.push(wrong, "1.2")
        assert problem_of(server, sender, second) == f"has other values in {name}"


@pytest.mark.services
@pytest.mark.parametrize("mode", ["broadcast", "handles"])
def test_a_server_across_two_nodes_holds_the_shards_that_we_expect(mode, spanning):
    server, folders = spanning
    sender = server.push(folders[mode], mode, mode)
    assert (server.gap(folders[mode])[0] < 1e-4, problem_of(server, sender, folders[mode])) == (True, None)


@pytest.mark.services
def test_each_rank_of_a_server_takes_its_shard_of_a_delta(spanning):
    check_a_delta(spanning[0], spanning[1]["first"])


@pytest.fixture(scope="module")
def spanning(tmp_path_factory):
    """Untied, and with a vocabulary that it pads."""
    folder, shape = tmp_path_factory.mktemp("spanning"), {"vocab_size": 300, "intermediate_size": 128}
    names = ("first", "broadcast", "handles")
    models = {
        name: tiny.save_model(folder / name, "llama", n, tie_word_embeddings=False, **shape)
        for n, name in enumerate(names)
    }
    with servers.running("sglang", models["first"], folder, size=2, num_nodes=2) as server:
        yield server, models
