"""A whole run that mixes an environment of each library."""

import pytest
import yaml

from tandem.run.journal import read_batch
from tests import tiny
from tests.commands import read_lines, steps_of, succeeded

pytestmark = pytest.mark.services


def test_a_run_trains_on_all_three_and_finds_the_same_rows_again(user, server, tmp_path):
    model = tiny.save_model(tmp_path / "model", max_position_embeddings=1024)
    sources = {"gym": "reasoning-gym:chain_sum", "guess": f"openenv:{server}/many", "sums": "verifiers:sums"}
    settings = {
        "model": str(model),
        "run": {"dir": "run", "steps": 2},
        "data": {"sources": {name: f"{each}@[:8]" for name, each in sources.items()}},
        "eval": {"sets": {name: f"{each}:eval@[:2]" for name, each in sources.items()}},
        "rollout": {"prompts": 3, "samples": 4, "max_tokens": 24},
    }
    (tmp_path / "mix.yaml").write_text(yaml.safe_dump(settings))
    succeeded(user.tandem("run", "mix.yaml"))

    assert [line["logprob_gap"] < 1e-4 for line in steps_of(tmp_path / "run")] == [True, True]
    samples = [each for step in (1, 2) for each in read_batch(tmp_path / "run/rollouts", step)]
    assert sorted(each.source for each in samples if each.reward is not None) == sorted([*sources] * 8)
    for each in samples:
        if each.source == "sums":
            assert each.reward == pytest.approx(2 * each.parts["right"] + 0.5 * each.parts["brief"])
    logged = {key for line in read_lines(tmp_path / "run/metrics.jsonl") for key in line}
    assert {f"eval/{name}/reward" for name in sources} <= logged

    # The command and the job each list the rows. A file is named by its contents, and a restart needs the same ones.
    assert len(list(user.home.glob("data/*_environment.jsonl"))) == 6
