"""Launch scripts and hooks in slime's style, from `slime_style/`."""

import shutil
from pathlib import Path

import pytest
import yaml

from tandem.config.hidden import placeholder_for
from tandem.run.journal import read_batch
from tests import tiny
from tests.commands import ROOT, User, steps_of, succeeded, write_lines
from tests.end_to_end.retrace import check_transformers_retraces

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def slime_user(tmp_path_factory, qwen):
    """Someone who comes from slime."""
    folder = tmp_path_factory.mktemp("convert")
    shutil.copytree(Path(__file__).with_name("slime_style"), folder, dirs_exist_ok=True)
    shutil.copytree(qwen, folder / "models/tiny")
    rows = [{"prompt": f"Say {n}", "label": n, "metadata": {"number": n}} for n in range(15)]
    write_lines(folder / "train.jsonl", rows)
    user = User(folder, HOME=folder, TMPDIR="/tmp")
    yield user
    user.tandem("down")


def test_a_python_script_trains_through_execute_train_with_all_three_hooks(slime_user, qwen):
    run = slime_user.folder / "out"
    succeeded(slime_user.run("python", "launch.py", SLIME_SCRIPT_ENABLE_RAY_SUBMIT=0))
    assert (slime_user.folder / "tiny_torch_dist/latest_checkpointed_iteration.txt").read_text() == "release"
    assert not run.exists()

    options = ["--extra-env-vars", "WHOSE=config"]
    result = succeeded(
        slime_user.run("python", "launch.py", *options, SLIME_SCRIPT_NUM_ROLLOUT=2, WANDB_API_KEY="made-up")
    )
    assert "converted already" in result.stderr
    assert (slime_user.folder / "before.txt").read_text() == "once\nonce\n"
    config = yaml.safe_load((run / "config.yaml").read_text())
    assert (config["env"], config["wandb"]["project"]) == ({"WHOSE": placeholder_for("config"), "OTHER": "1"}, "launch")

    first, second = steps_of(run)
    assert (first["logprob_gap"] < 1e-4, first["kl"] < 1e-6 < second["kl"]) == (True, True)
    samples = read_batch(run / "rollouts", 1)
    assert [each.label for each in samples[::4]] == [0, 1, 2]
    assert (first["filtered_groups"], first["trained_samples"]) == (1, 8)
    model = tiny.load(qwen)
    for each in samples:
        assert (~each.mask).sum() == len(" and?")
        assert each.reward == (each.response_tokens % 2 == 0).mean()
        theirs = tiny.logprobs(model, each.prompt_tokens, each.response_tokens).detach().numpy()
        assert each.logprobs[each.mask] == pytest.approx(theirs[each.mask], abs=1e-3)
    shutil.rmtree(run)


def test_a_bash_script_trains_through_ray_job_submit(slime_user, qwen):
    succeeded(slime_user.run("python", "-c", "from driver.cluster import head; head.ensure()"))
    result = succeeded(slime_user.run("bash", "-c", 'eval "$(tandem env)" && bash launch.sh', TANDEM=ROOT))
    assert "No effect, since Tandem always does this: --balance-data" in result.stdout
    assert "few at step 3" in result.stdout
    check_transformers_retraces(run := slime_user.folder / "out", qwen)
    assert sorted(path.name for path in (slime_user.folder / "hf").iterdir()) == ["1", "3", "5"]
    exported, final = tiny.stored(slime_user.folder / "hf/5"), tiny.stored(run / "hf")
    assert all(exported[name].equal(tensor) for name, tensor in final.items())
    shutil.rmtree(run)
