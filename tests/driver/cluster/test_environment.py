import json
import re
import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from driver.cluster.job_environment import job_environment
from driver.settings.load import parse
from tandem.planner.planning import plan_layout
from tandem.run import secrets
from tandem.system.environment import is_secret, parse_variables
from tandem.system.errors import InputError
from tandem.system.hardware import Node
from tandem.system.hidden_values import is_harmless
from tests.shapes import shape_of


def environment(*arguments, shell=None, nvlink=True):
    config = parse(["--model", "qwen", "--run.dir", "/r", *arguments]).config
    layout = plan_layout(config, [Node("10.0.0.2", 64, 8, "NVIDIA H100", nvlink)], shape_of("qwen")).layout
    return job_environment(config, layout, "10.0.0.1", ["10.0.0.2"], shell or {})


def test_variables_as_words():
    assert parse_variables('A=b=c B="x y" C=') == {"A": "b=c", "B": "x y", "C": ""}


def test_variables_as_json():
    assert parse_variables('{"N": 1, "T": true, "V": 1.10}') == {"N": "1", "T": "true", "V": "1.10"}


@pytest.mark.parametrize("text", ["[1]", "5", "A", '{"A": 1', 'A="x'])
def test_other_text_is_an_error_that_names_it(text):
    with pytest.raises(InputError, match=re.escape(re.split("[=:]", text)[0])):
        parse_variables(text)


@pytest.mark.parametrize("text", ['{"A": [1]}', '{"A": null}', "=1", "A-B=1"])
def test_a_variable_needs_a_name_and_a_plain_value(text):
    with pytest.raises(InputError):
        parse_variables(text)


def test_an_error_does_not_repeat_a_secret():
    with pytest.raises(InputError, match="HF_TOKEN") as error:
        parse_variables("HF_TOKEN=hunter2 oops")
    assert "hunter2" not in str(error.value)


@given(st.dictionaries(st.from_regex(r"[A-Z][A-Z_]*", fullmatch=True), st.text().filter(lambda text: "\0" not in text)))
def test_any_value_survives_either_form(variables):
    assert parse_variables(json.dumps(variables)) == variables
    assert parse_variables(shlex.join(f"{name}={value}" for name, value in variables.items())) == variables


def test_what_counts_as_a_secret():
    assert all(is_secret(name, "x") for name in ("HF_TOKEN", "WANDB_API_KEY", "AWS_SECRET_ACCESS_KEY", "DB_PASSWORD"))
    assert is_secret("OPENAI_API_KEY_2", "x")
    assert is_secret("HF_ENDPOINT", "https://me:x@mirror.example")
    assert not any(is_secret(name, "x") for name in ("TOKENIZERS_PARALLELISM", "HF_TOKEN_PATH", "MAX_TOKENS", "MONKEY"))
    assert not is_secret("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")


def test_the_defaults():
    env = environment(shell={"no_proxy": "corp.example"})
    assert env["no_proxy"] == env["NO_PROXY"] == "corp.example,localhost,127.0.0.1,10.0.0.1,10.0.0.2"
    expected = {"PYTHONUNBUFFERED": "1", "RAY_USE_UVLOOP": "0", "CUDA_DEVICE_MAX_CONNECTIONS": "1"}
    assert env.items() >= (expected | {"MASTER_ADDR": "10.0.0.1", "NCCL_NVLS_ENABLE": "1"}).items()
    assert environment(nvlink=False)["NCCL_NVLS_ENABLE"] == "0"
    assert not any("COREDUMP" in name for name in env)


def test_later_wins():
    shell = {"NCCL_NVLS_ENABLE": "0", "NCCL_DEBUG": "shell", "NVTE_A": "shell", "HF_TOKEN": "x", "EDITOR": "vi"}
    env = environment("--env.NCCL_DEBUG=config", "--env.NVTE_A=config", "--extra-env-vars=NVTE_A=extra", shell=shell)
    assert (env["NCCL_NVLS_ENABLE"], env["NCCL_DEBUG"], env["NVTE_A"]) == ("0", "config", "extra")
    assert not {"HF_TOKEN", "EDITOR"} & env.keys()


def test_core_dumps():
    env = environment("--cluster.cuda_core_dump", "true")
    assert env["CUDA_COREDUMP_FILE"] == "/r/cuda_coredump_%h.%p.%t"
    assert env["CUDA_ENABLE_COREDUMP_ON_EXCEPTION"] == env["CUDA_COREDUMP_SHOW_PROGRESS"] == "1"
    assert "skip_global_memory" in env["CUDA_COREDUMP_GENERATION_FLAGS"].split(",")


def test_the_job_computes_the_drivers_environment_again_from_its_own():
    arguments = ("--env.PYTHONPATH=/mine", "--env.no_proxy=corp.example")
    first = environment(*arguments, shell={"NCCL_DEBUG": "INFO"})
    assert environment(*arguments, shell=first) == first


def test_a_secret_that_was_asked_for_and_cannot_arrive_is_an_error(tmp_path):
    env = secrets.job_variables(tmp_path / "unseen.json", ["HF_TOKEN"])
    assert secrets.load(env | {"HF_TOKEN": "the cluster's own"}) == {}
    with pytest.raises(InputError, match="HF_TOKEN should have come in"):
        secrets.load(env)


def test_colocated_runs_get_no_expandable_segments_and_both_ends_of_a_broadcast_agree():
    shell = {"PYTORCH_CUDA_ALLOC_CONF": "max_split_size_mb:64,expandable_segments:True"}

    def env_of(*arguments):
        config = parse(["--model", "qwen", *arguments]).config
        layout = plan_layout(config, [Node("n", 64, 8)], shape_of("qwen")).layout
        return job_environment(config, layout, None, [], shell)

    assert env_of().items() >= (shell | {"NCCL_CUMEM_ENABLE": "1"}).items()
    assert env_of("--rollout.colocate")["PYTORCH_CUDA_ALLOC_CONF"] == "max_split_size_mb:64,expandable_segments:False"
    assert env_of("--rollout.urls=http://a:1")["NCCL_CUMEM_ENABLE"] == "0"


def test_what_describes_one_node_is_not_sent_to_the_others():
    env = environment(shell={"NCCL_HOSTID": "node-0", "NCCL_TOPO_FILE": "/node-0.xml", "NCCL_DEBUG": "INFO"})
    assert env.keys() & {"NCCL_HOSTID", "NCCL_TOPO_FILE", "NCCL_DEBUG"} == {"NCCL_DEBUG"}


@pytest.mark.parametrize(
    ("name", "value", "harmless"),
    [
        *[("NCCL_IB_PKEY", "0x8001", True), ("CUDA_HOME", "/opt/cuda", True), ("RETRIES", "12", True)],
        *[("HF_APIKEY", "abc", False), ("MODE", "abc", False), ("DOOR", "1234", False), ("DB_PASS", "12", False)],
        ("HF_ENDPOINT", "https://mirror/?key=abc", False),
    ],
)
def test_only_switches_and_the_settings_of_known_tools_are_harmless(name, value, harmless):
    assert is_harmless(name, value) == harmless
