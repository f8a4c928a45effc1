"""A mistake exits 2 with a message, before anything has started."""

import json
import os
import socket
import venv

import pytest

from tests import fakes
from tests.commands import flags, serving, succeeded, write_lines


def refused(user, *arguments, **env):
    before = set(user.folder.iterdir())
    result = user.run("python", "-m", "driver.execute", *arguments, **env)
    assert (result.returncode, result.stdout) == (2, ""), result.stderr
    assert "Traceback" not in result.stderr
    assert {path.name for path in set(user.folder.iterdir()) - before} <= {"hf-home"}
    return result.stderr


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"optimiser.lr": 1}, "Did you mean optimizer.lr"),
        ({"data.train": "missing.jsonl"}, "missing.jsonl does not exist"),
        ({"data.eval": "missing.jsonl"}, "missing.jsonl does not exist"),
        ({"data.train": "words.jsonl"}, "words.jsonl, line 2: the reward first_number needs a number"),
        ({"rollout.agent": "broken.py:f"}, "The agent"),
        ({"reward.name": "broken.py:f"}, "No module named 'no_such_module'"),
        ({"checkpoint.load": "missing"}, "missing does not exist"),
        ({"checkpoint.load": "."}, "holds no torch_dist checkpoint"),
        ({"model": "qwne"}, "Did you mean qwen"),
        ({"model": "./missing"}, "no such folder"),
        ({"model": "."}, "config.json does not exist"),
        ({"rollout.max_tokens": 250}, "No prompt fits"),
        ({"run.dir": "broken.py/run"}, "broken.py is not a folder"),
        ({"extra-env-vars": "[1]"}, "'[1]'"),
        ({"cluster.gpus_per_node": 1}, "needs 1 GPU (1 node of 1), but the cluster has 0"),
        ({"trainer.tp": 3}, "4 heads. A layout that can work: --trainer.tp 4"),
        ({"override.rope_thta": 5}, "Did you mean rope_theta"),
        ({"override.hidden_size": 128}, "but by config.json it is (320, 128)"),
        ({"rollout.engine": "sglang", "rollout.python": "./missing"}, "missing is no Python that runs here"),
        ({"rollout.sglang.quantization": "fp8"}, "SGLang can't take the trainer's weights"),
        ({"cluster.address": "auto"}, "should look like"),
    ],
)
def test_bad_input(settings, message, user, qwen, tandem):
    (user.folder / "broken.py").write_text("import no_such_module")
    write_lines(user.folder / "words.jsonl", [{"prompt": "a", "label": 1}, {"prompt": "b", "label": "Paris"}])
    code, output, errors = tandem("run", *flags({"model": qwen} | settings))
    assert (code, output, message in errors) == (2, "", True), errors
    assert {path.name for path in user.folder.iterdir()} == {"broken.py", "words.jsonl"}


def test_four_gpus_asked_of_two(user, qwen):
    path = f"{fakes.nvidia_smi(user.folder / 'bin', 'NVIDIA H100', 2)}:{user.env['PATH']}"
    message = refused(user, "--model", qwen, "--cluster.gpus_per_node", 4, PATH=path, CUDA_VISIBLE_DEVICES=None)
    assert "needs 4 GPUs (1 node of 4), but the cluster has 2" in message


def test_what_a_gpu_run_lacks_is_named(user, qwen):
    venv.create(user.folder / "bare")
    path = f"{fakes.nvidia_smi(user.folder / 'bin', 'NVIDIA H100', 1)}:{user.env['PATH']}"
    message = refused(user, "--model", qwen, "--rollout.python=bare/bin/python", PATH=path, CUDA_VISIBLE_DEVICES=None)
    assert "need sglang, sglang-kernel, flashinfer-python, torch-memory-saver" in message


def test_a_server_of_rollout_urls_that_is_not_there(user, qwen, closed_port):
    assert "gives no answer" in refused(user, "--model", qwen, "--rollout.urls", f"http://127.0.0.1:{closed_port}")


@pytest.fixture
def closed_port():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


def test_a_dead_cluster_is_not_replaced_by_a_head_of_ours(user, qwen, closed_port):
    assert "Nothing answers" in refused(user, "--model", qwen, RAY_ADDRESS=f"127.0.0.1:{closed_port}")


def hub_env(user, url):
    return {"HF_ENDPOINT": url, "HF_HOME": user.folder / "hf-home", "HF_HUB_CACHE": None, "HF_HUB_OFFLINE": None}


@pytest.mark.parametrize("status", [401, 403, 404])
def test_when_the_hub_refuses_the_message_says_how_to_give_a_folder(status, user):
    with serving(fakes.hub({}, status)) as url:
        message = refused(user, "--model", "qwen", **hub_env(user, url))
    assert "Qwen/Qwen2.5-0.5B-Instruct could not be downloaded" in message
    assert "--model /path/to/folder" in message


def test_when_the_hub_is_unreachable_too(user, closed_port):
    env = hub_env(user, f"http://127.0.0.1:{closed_port}")
    assert "--model /path/to/folder" in refused(user, "--model", "qwen", **env)
    here = user.tandem("run", "--model", "qwen", "--dry-run", **env)
    assert (here.returncode, "The model was not checked" in here.stderr) == (2, True)
    elsewhere = succeeded(user.tandem("run", "--model", "qwen", "--dry-run", "--cluster.hardware", "H100", **env))
    assert "On this machine: The model was not checked" in elsewhere.stderr


def test_a_download_that_contradicts_its_script_is_refused_before_its_weights_are_fetched(user, qwen):
    hub = fakes.hub({"Qwen/Qwen2.5-0.5B-Instruct": qwen})
    with serving(hub) as url:
        assert "qwen2.5-0.5B.sh has --num-layers 24" in refused(user, "--model", "qwen", **hub_env(user, url))
    assert not any(path.endswith(".safetensors") for _, path in hub.requests)


def test_train_py_outside_a_job_starts_no_ray(user, qwen):
    result = user.run("python", os.fspath(user.dry_run("--model", qwen)["entrypoint"][1]), "--model", qwen)
    assert (result.returncode, "entrypoint of a Ray job" in result.stdout) == (2, True)


def test_a_run_of_another_model_is_not_resumed(user, qwen):
    (user.folder / "run/checkpoints/iter_0000001").mkdir(parents=True)
    (user.folder / "run/run.json").write_text(json.dumps({"format": 1, "learning": {"model": "0123"}}))
    assert "trains another model" in refused(user, "--model", qwen, "--run.dir", "run", "--resume")
