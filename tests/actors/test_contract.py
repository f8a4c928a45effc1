"""What our client relies on, held against the embedded engine and against real SGLang."""

import asyncio
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
import requests
import torch

from actors.rendezvous import host_store
from actors.rollout.client import ServerClient, ServerInfo
from actors.weights.broadcast import BroadcastGroup
from actors.weights.link import GROUP_NAME, Link, make_buckets
from tandem.environment import torch_network
from tandem.errors import RunError
from tandem.paths import tail
from tests import tiny
from tests.commands import ROOT, shell_env, wait_for

KEY = "made-up"
PROMPT = [1, 40, 41, 42, 43, 44]
TIMEOUT = timedelta(seconds=60)


def sglang_command():
    python = Path(os.environ.get("SGLANG_VENV", ROOT / ".venv-sglang")) / "bin/python"
    if not python.exists():
        pytest.skip("SGLang is not installed: run `make test-services`")
    options = "--device cpu --attention-backend torch_native --sampling-backend pytorch --grammar-backend none"
    options += " --disable-overlap-schedule --max-total-tokens 8192 --max-running-requests 32 --skip-server-warmup"
    return [
        python,
        ROOT / "tests/services/sglang_on_cpu.py",
        *options.split(),
        "--api-key",
        KEY,
        "--admin-api-key",
        KEY,
    ]


class Server:
    def __init__(self, url, kind):
        self.url, self.kind = url, kind

    def call(self, endpoint, method="POST", key=KEY, **body):
        with requests.Session() as http:
            http.trust_env = False
            headers = {"Authorization": f"Bearer {key}"}
            return http.request(method, f"{self.url}/{endpoint}", json=body, headers=headers, timeout=120)

    def generate(self, input_ids=PROMPT, rid=None, **params):
        return self.call("generate", input_ids=input_ids, sampling_params=params, return_logprob=True, rid=rid)

    def through_client(self, use):
        async def run():
            client = ServerClient(ServerInfo(self.url, KEY), 120, 120)
            try:
                return await use(client)
            finally:
                await client.close()

        return asyncio.run(run())

    def gap(self, folder, temperature=1.0):
        """Between the log-probs of a group from this server and those of transformers."""
        prompts = [np.array(PROMPT, np.int32)] * 3
        replies = self.through_client(lambda client: client.generate(prompts, [1, 2, 3], 8, temperature))
        model = tiny.load(folder).requires_grad_(False)
        gaps = [abs(tiny.logprobs(model, PROMPT, r.tokens, temperature).numpy() - r.logprobs).max() for r in replies]
        return max(gaps), {reply.weight_version for reply in replies}


@pytest.fixture(scope="module", params=["embedded", pytest.param("sglang", marks=pytest.mark.services)])
def server(request, qwen, tmp_path_factory):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = sglang_command() if request.param == "sglang" else [sys.executable, "-m", "actors.engine"]
    command += ["--model-path", qwen, "--dtype", "float32", "--host", "127.0.0.1", "--port", str(port)]
    log, network = tmp_path_factory.mktemp("server") / "log", torch_network("127.0.0.1")
    with log.open("wb") as output:
        env = shell_env(TANDEM_SERVER_KEY=KEY, OMP_NUM_THREADS=1, **network)
        process = subprocess.Popen(command, env=env, stdout=output, stderr=output, start_new_session=True)
        found = Server(f"http://127.0.0.1:{port}", request.param)

        def healthy():
            assert process.poll() is None, tail(log, 40)
            with suppress(requests.ConnectionError):
                return found.call("health", "GET").ok

        try:
            wait_for(healthy, 400)
            yield found
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, 9)
            process.wait()


@pytest.mark.parametrize("temperature", [1.0, 0.7])
def test_logprobs_are_those_of_transformers_after_temperature(server, qwen, temperature):
    assert server.gap(qwen, temperature)[0] < 1e-4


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


def test_an_aborted_request_answers_with_what_it_has(server):
    with ThreadPoolExecutor() as threads:
        pending = threads.submit(server.generate, max_new_tokens=240, ignore_eos=True, n=16)
        wait_for(lambda: pending.done() or server.call("flush_cache").status_code == 400)
        wait_for(lambda: server.call("abort_request", abort_all=True).ok and pending.done())
    reasons = {reply["meta_info"]["finish_reason"]["type"] for reply in pending.result().json()}
    assert "abort" in reasons


def test_updates_keep_to_their_order(server):
    assert server.call("end_weight_update").status_code == 400
    assert server.call("destroy_weights_update_group", group_name="unknown").status_code == 400
    assert server.call("update_weights_from_distributed", names=[], dtypes=[], shapes=[]).status_code == 400
    assert [server.call(f"{verb}_weight_update").status_code for verb in ("begin", "begin", "end")] == [200, 400, 200]


def push(server, folder, version, give_up_after=None):
    """Plays the trainer's side against the real client."""
    tensors = {name: tensor.detach() for name, tensor in tiny.load(folder).named_parameters()}
    store = host_store("127.0.0.1", 2, TIMEOUT)
    buckets = make_buckets({name: tuple(tensor.shape) for name, tensor in tensors.items()}, 30_000)
    link = Link("127.0.0.1", store.port, "gloo", "float32", buckets)

    def send():
        group = BroadcastGroup(store, GROUP_NAME, "gloo", 0, 2, TIMEOUT)
        for tensor in list(tensors.values())[:give_up_after]:
            group.send(tensor)
        return None if give_up_after else group

    async def receive(client):
        await client.join(link, 1, 2)
        await client.receive_weights(link, version)

    with ThreadPoolExecutor() as threads:
        sending = threads.submit(send)
        server.through_client(receive)
        sending.result()


def test_a_second_trainer_takes_over_from_one_that_died_while_sending(server, qwen, other_qwen):
    before = server.gap(qwen)[1]
    with pytest.raises(RunError, match="update_weights_from_distributed with 400"):
        push(server, other_qwen, "1.1", give_up_after=9)
    assert {server.call("model_info", "GET").json()["weight_version"]} == before
    for folder, version in ((other_qwen, "2.1"), (qwen, "3.0")):
        push(server, folder, version)
        gap, versions = server.gap(folder)
        assert (gap < 1e-4, versions) == (True, {version})


def test_weights_from_a_folder(server, qwen, other_qwen, tmp_path):
    for folder, status in ((other_qwen, 200), (tmp_path, 400), (qwen, 200)):
        server.call("pause_generation")
        response = server.call("update_weights_from_disk", model_path=str(folder), weight_version=folder.name)
        server.call("continue_generation")
        assert response.status_code == status
        if response.ok:
            gap, versions = server.gap(folder)
            assert (gap < 1e-4, versions) == (True, {folder.name})
