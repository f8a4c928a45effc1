"""slime's flags, with its meanings and defaults."""

import json
import shlex

import pytest
import yaml
from hypothesis import example, given
from hypothesis import strategies as st

from driver.settings.load import parse
from driver.settings.slime import args_for_hooks
from tandem.algorithms.presets import Algorithm
from tandem.config import slime_flags
from tandem.system.errors import InputError
from tests.commands import write_lines
from tests.driver.conftest import tandem  # noqa: F401 (a fixture)

BASE = "--hf-checkpoint qwen --prompt-data rows.jsonl --num-rollout 30 --rollout-batch-size 32 --n-samples-per-prompt 8"
USUAL = """--actor-num-nodes 1 | --actor-num-gpus-per-node 4 | --colocate | --rollout-num-gpus 4
| --rollout-num-gpus-per-engine 2 | --num-gpus-per-node 4 | --sglang-mem-fraction-static 0.7
| --sglang-cuda-graph-bs 1 2 4 | --sglang-disable-radix-cache | --sglang-enable-dp-attention --sglang-dp-size 4
| --ref-load qwen_torch_dist | --load out | --save out | --save-interval 20 | --save-hf hf/{rollout_id}
| --prompt-data a.parquet@[0:100] | --input-key prompt | --label-key label | --metadata-key extra | --tool-key tools
| --apply-chat-template | --rollout-shuffle | --rollout-seed 7 | --num-epoch 2 | --rollout-max-response-len 8192
| --rollout-max-prompt-len 512 | --rollout-temperature 0.8 | --rollout-top-p 0.9 | --global-batch-size 128
| --num-steps-per-rollout 2 | --balance-data | --over-sampling-batch-size 64 | --partial-rollout | --rm-type deepscaler
| --rm-type math | --rm-type dapo | --reward-key score | --eval-interval 5 | --eval-prompt-data aime a.jsonl
| --n-samples-per-eval-prompt 16 | --eval-max-response-len 16384 | --eval-top-p 0.7 | --eval-top-k 1
| --advantage-estimator grpo | --advantage-estimator gspo | --advantage-estimator cispo
| --advantage-estimator reinforce_plus_plus | --advantage-estimator reinforce_plus_plus_baseline | --eps-clip 0.2
| --eps-clip-high 0.28 | --entropy-coef 0.00 | --use-kl-loss | --kl-loss-coef 0.00 | --kl-loss-type low_var_kl
| --use-kl-loss --kl-loss-coef 0.1 --kl-loss-type k1 | --use-kl-loss --kl-loss-coef 0.1 --kl-loss-type k2
| --kl-coef 0.01 | --use-tis | --calculate-per-token-loss | --loss-type policy_loss | --loss-type sft_loss
| --optimizer adam | --lr 1e-6 | --lr-decay-style constant | --lr-decay-style cosine | --min-lr 1e-7
| --lr-warmup-fraction 0.1 | --weight-decay 0.1 | --adam-beta1 0.9 | --adam-beta2 0.98 | --optimizer-cpu-offload
| --overlap-cpu-optimizer-d2h-h2d | --use-precision-aware-optimizer | --tensor-model-parallel-size 2
| --sequence-parallel | --pipeline-model-parallel-size 2 --decoder-last-pipeline-num-layers 10
| --context-parallel-size 2 | --expert-model-parallel-size 8 | --expert-tensor-parallel-size 1
| --recompute-granularity full | --recompute-method uniform | --recompute-num-layers 1 | --use-dynamic-batch-size
| --max-tokens-per-gpu 9216 | --attention-dropout 0.0 | --hidden-dropout 0.0 | --attention-dropout 0.1
| --hidden-dropout 0.1 | --accumulate-allreduce-grads-in-fp32
| --attention-softmax-in-fp32 | --attention-backend flash | --moe-token-dispatcher-type flex | --moe-enable-deepep
| --deterministic-mode | --use-wandb | --wandb-host https://wandb.example | --wandb-team lab | --wandb-project p
| --wandb-group g | --wandb-key made-up | --disable-wandb-random-suffix | --custom-rm-path my.rewards.grade
| --dynamic-sampling-filter-path slime.rollout.filter_hub.dynamic_sampling_filters.check_reward_nonzero_std
| --custom-generate-function-path my.agent.generate"""


def request_for(more=""):
    return parse(shlex.split(f"{BASE} {more}"))


def algorithm_for(more):
    return Algorithm.of(request_for(more).config.algorithm, 1)


@pytest.mark.parametrize("flag", [each.strip() for each in USUAL.split("|")])
def test_each_usual_flag_is_accepted(flag):
    assert request_for(flag).config.rollout.prompts == 32


def test_defaults_are_slimes_and_not_ours():
    expected = {"data.prompt_key": "input", "data.label_key": None, "data.chat_template": False, "data.shuffle": False}
    expected |= {"run.seed": 42, "optimizer.weight_decay": 0.01, "optimizer.schedule": "linear", "trainer.dp": 8}
    expected |= {"checkpoint.keep": None, "rollout.colocate": False, "wandb.mode": "disabled"}
    assert request_for().config.flat().items() >= expected.items()


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        ("--global-batch-size 64", {"optimizer.updates": 4}),
        ("--global-batch-size 64 --lr-warmup-iters 8", {"optimizer.warmup_steps": 2}),
        (
            "--actor-num-nodes 2 --tensor-model-parallel-size 4 --rollout-num-gpus 8 --rollout-num-gpus-per-engine 2",
            {"cluster.nodes": 3, "trainer.dp": 4, "rollout.servers": 4, "rollout.tp": [2]},
        ),
        (
            "--colocate --actor-num-gpus-per-node 4",
            {"cluster.nodes": 1, "rollout.servers": 4, "rollout.colocate": True},
        ),
        ("--sglang-mem-fraction-static 0.7", {"rollout.sglang": {"mem_fraction_static": "0.7"}}),
        ("--rm-type math", {"reward.name": "boxed"}),
        ("--custom-rm-path my.rewards.grade --rm-type math", {"reward.name": "my.rewards:grade"}),
        ("--lr 1e-5 --optimizer.lr 3e-6", {"optimizer.lr": 3e-6}),
    ],
)
def test_meanings(more, expected):
    assert request_for(more).config.flat().items() >= expected.items()


def test_the_loss_is_slimes_whatever_our_preset_has():
    assert (algorithm_for("--advantage-estimator cispo").average, algorithm_for("").average) == ("sample", "sample")
    assert algorithm_for("--calculate-per-token-loss").average == "token"
    assert algorithm_for("--advantage-estimator gspo").clip_high == 0.2
    assert algorithm_for("--kl-loss-coef 0.1").kl == 0  # It needs --use-kl-loss.
    loss = algorithm_for("--use-kl-loss --kl-loss-coef 0.1 --kl-loss-type low_var_kl")
    assert (loss.kl, loss.kl_in, loss.kl_estimator) == (0.1, "loss", "k3")
    assert algorithm_for("--kl-coef 0.2").kl_in == "reward"


def test_all_that_cannot_be_honoured_is_in_one_refusal():
    with pytest.raises(InputError) as refused:
        request_for("--advantage-estimator ppo --use-critic --rollout-temprature 1 --lr fast --global-batch-size 100")
    named = sorted(line.split()[0].rstrip(":") for line in str(refused.value).splitlines()[1:])
    assert named == ["--advantage-estimator", "--global-batch-size", "--lr", "--rollout-temprature", "--use-critic"]
    assert "Did you mean --rollout-temperature?" in str(refused.value)


def test_a_flag_without_effect_gets_a_note_and_a_key_becomes_a_secret():
    request = request_for("--balance-data --use-wandb --wandb-key made-up-77 --custom-rm-path a.b")
    assert any("No effect" in note and "--balance-data" in note for note in request.notes)
    assert request.secrets == {"WANDB_API_KEY": "made-up-77"}
    assert "made-up-77" not in " ".join(request.arguments())


WORDS = ["0", "-1", "2", "0.5", "nan", "x", "", "{}", "[]", "a b", "{x}"]
VALID = [{}, {"lr": ["0.5"], "rollout-shuffle": [], "save-interval": ["2"], "apply-chat-template-kwargs": ["{}"]}]


@given(st.dictionaries(st.sampled_from(sorted(slime_flags.KINDS)), st.lists(st.sampled_from(WORDS), max_size=2)))
@example(VALID[0])
@example(VALID[1])
def test_any_flags_give_a_message_or_a_run_that_our_flags_give_too(flags):
    try:
        request = parse(
            [*shlex.split(BASE), *(word for flag, words in flags.items() for word in (f"--{flag}", *words))]
        )
    except InputError:
        assert flags not in VALID
        return
    assert parse(request.arguments()).config == request.config


def test_a_dry_run_prints_a_yaml_file_that_gives_the_same_run(tandem, qwen, tmp_path):  # noqa: F811
    write_lines(tmp_path / "rows.jsonl", [{"input": f"Say {n}", "answer": str(n)} for n in range(40)])
    theirs = [*shlex.split(BASE), f"--hf-checkpoint={qwen}", "--label-key=answer", "--rm-type=math", "--swiglu"]
    theirs += ["--num-layers=2", "--add-qkv-bias", "--disable-bias-linear", "--group-query-attention"]
    theirs += ["--rollout-max-response-len=8", "--actor-num-gpus-per-node=1", "--global-batch-size=128", "--dry-run"]
    code, output, errors = tandem("run", *theirs)
    assert code == 0, errors
    (tmp_path / "same.yaml").write_text(output)
    again = json.loads(tandem("run", "same.yaml", "--dry-run", "--json")[1])["config"]
    assert again == yaml.safe_load(output) == json.loads(tandem("run", *theirs, "--json")[1])["config"]
    code, _, errors = tandem("run", *theirs, "--hidden-size=128")
    assert (code, "--hidden-size" in errors) == (2, True)


def test_hooks_get_the_runs_settings_and_no_credential(tmp_path):
    (custom := tmp_path / "custom.yaml").write_text("max_turns: 3")
    more = f"--custom-rm-path a.b --custom-config-path {custom} --rollout.temperature 0.5"
    request = request_for(f"""{more} --train-env-vars '{{"HF_TOKEN": "made-up-77"}}'""")
    assert args_for_hooks(request.config).items() >= {"max_turns": 3, "rollout_temperature": 0.5}.items()
    assert ("made-up-77" in " ".join(request.arguments()), request.secrets) == (False, {"HF_TOKEN": "made-up-77"})
    custom.write_text("search_api_key: made-up-77")
    request = request_for(more)
    assert ("made-up-77" in " ".join(request.arguments()), [*request.secrets.values()]) == (False, ['"made-up-77"'])


def test_only_a_load_that_is_the_save_may_be_empty(tmp_path):
    assert request_for(f"--load {tmp_path} --save {tmp_path}/").config.checkpoint.load is None
    assert request_for(f"--load {tmp_path}/other --save {tmp_path}").config.checkpoint.load == tmp_path / "other"
