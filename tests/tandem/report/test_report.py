import json
from dataclasses import replace

import pytest

from tandem.report import excerpts, seeds
from tandem.report.summary import curves, summarize
from tandem.run.fence import Fence
from tandem.run.journal import Journal
from tests import tiny
from tests.driver.conftest import tandem  # noqa: F401 (a fixture)
from tests.made_up_runs import HOSTILE, make_agent_run, make_run


def test_time_restarts_and_curves_by_hand(tmp_path):
    found = summarize(make_run(tmp_path, 5))
    phases = {"generating": 30, "training": 15, "syncing weights": 5}
    assert found["seconds"] == phases | {"starting": 27, "evaluating": 5, "training again": 10}
    assert [(each["steps"], each["end"][:6]) for each in found["attempts"]] == [([1, 3], "Killed"), ([3, 5], "</scri")]
    assert found["curves"][f"reward/{HOSTILE}"] == [[1, 1], [2, 1], [3, 2], [4, 2], [5, 2]]
    assert "loss" not in found["curves"]


def test_a_long_run_is_thinned_and_keeps_its_spikes(tmp_path):
    found = summarize(make_run(tmp_path, 2000))
    assert (len(found["curves"]["reward"]), found["curves"]["grad_norm"][3]) == (1000, [8, 25.5, 1, 50])
    assert len(found["batches"]) <= 26


def test_the_command(tandem, tmp_path):  # noqa: F811
    folder, _ = make_run(tmp_path / "a", 5), make_run(tmp_path / "b", 4)
    with folder.metrics.open("a") as file:
        file.write('{"step": 6, "rew')  # as while it is being written
    assert tandem("report", "a")[:2] == (0, f"{folder.report}\n")
    assert "characters left out" in folder.report.read_text()
    assert tandem("report", "a", "b", "--steps", "2")[1] == f"{tmp_path}/comparison.html\n"
    page = (tmp_path / "comparison.html").read_text()
    assert ("of step 2 " in page, "of step 1 " in page, "left out" in page) == (True, False, False)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere"], "holds no Tandem run"),
        (["a", "--steps", "9"], "It has steps 1 to 5"),
        (["a", "--steps", "last"], "such as 7,20"),
        (["a", "--prompt", "first"], "such as 17 or math:17"),
        (["a", "--prompt", "99"], "has no sample of row 99"),
        (["a", "-o", "a/metrics.jsonl"], "should end in .html"),
        (["a", "-o", "no/such.html"], "can't be written"),
    ],
)
def test_mistakes(arguments, message, tandem, tmp_path):  # noqa: F811
    make_run(tmp_path / "a", 5)
    code, _, errors = tandem("report", *arguments)
    assert (code, message in errors) == (2, True)


def test_steps_that_a_restart_left_behind_are_not_drawn():
    lines = [{"step": step, "step_seconds": 1, "reward": place} for place, step in enumerate([1, 2, 3, 4, 2])]
    assert curves(lines)["reward"] == [[1, 0], [2, 4]]


def test_an_agents_turns_are_shown_without_the_prompts_examples(tmp_path):
    texts = ["1+1?", "2", "2+2?", "a call", "4", "It is 4"]
    roles = ["user", "assistant", "user", "assistant", "tool", "assistant"]
    messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=True)]
    Journal(Fence.take(tmp_path)).write(1, [replace(tiny.sample(messages=messages), prompt="1+1? 2 2+2?")])
    [group] = excerpts.of_step(tmp_path, 1)
    assert group.responses[0].transcript == "[assistant] a call\n[tool] 4\n[assistant] It is 4"


def test_the_timeline_and_a_faults_cost_by_hand(tmp_path):
    found = summarize(make_run(tmp_path, 5))
    whole, sides = found["timeline"]["seconds"], found["timeline"]["sides"]
    assert whole == pytest.approx(27 + 5 + 60 + 6)  # The 945 seconds without a job are drawn as a tenth of the work.
    seconds = {
        side: {name: round(sum(each) * whole / 40_000) for name, each in own.items()} for side, own in sides.items()
    }
    both = {"starting": 27, "syncing weights": 6, "down": 6}
    assert seconds["trainer"] == both | {"waiting for the servers": 41, "training": 15, "training again": 3}
    assert seconds["servers"] == both | {"generating": 36, "waiting for the trainer": 18, "evaluating": 5}
    assert found["faults"] == [{"step": 4, "what": "Killed, or its machine was lost.", "seconds": 1027 - 55 - 10}]


def test_prompts_that_are_never_or_always_solved_and_their_histories(tmp_path):
    found = summarize(make_agent_run(tmp_path, 100))
    assert found["prompt_counts"] == {
        name: {"drawn": 10, "never": 1, "always": 1} for name in ("code", "games", "math")
    }
    assert found["listed"] == {
        kind: [(name, row) for name in ("code", "games", "math")] for kind, row in (("never", 0), ("always", 1))
    }
    rewards = [[step, 0 if step < 50 else 0.5] for step in range(10, 101, 10)]
    assert found["histories"]["math:9"] == {"rewards": rewards, "drawn": 10, "solved": 6, "scored": 20}
    groups = [*found["more_groups"], *(group for batch in found["batches"] for group in batch["groups"])]
    assert len({group["step"] for group in groups if (group["source"], group["row"]) == ("math", 9)}) >= 6
    first = groups[0]["responses"][0]
    assert [(turn["role"], turn["calls"]) for turn in first["turns"]] == [
        ("assistant", ['search({"for": "<b>needle"})']),
        ("tool", []),
        ("assistant", []),
    ]
    assert first["parts"].keys() == {"accuracy", "<i>style"}


def test_one_prompts_page_has_all_its_groups(tandem, tmp_path):  # noqa: F811
    make_agent_run(tmp_path / "a", 100)
    assert tandem("report", "a", "--prompt", "math:9")[1] == f"{tmp_path}/a/prompt.html\n"
    page = (tmp_path / "a/prompt.html").read_text()
    assert [step for step in range(1, 100) if f"math at step {step} of row 9" in page] == list(range(10, 100, 10))


def test_runs_that_differ_only_in_their_seed_are_merged(tandem, tmp_path):  # noqa: F811
    folders = [make_run(tmp_path / "sweep" / f"{lr}-{seed}", 4 + seed, lr) for lr in (1, 2) for seed in (0, 1)]
    for folder in folders:
        lr, seed = map(int, folder.path.name.split("-"))
        folder.config_file.write_text(
            json.dumps({"optimizer": {"lr": lr}, "run": {"seed": seed, "dir": str(folder.path)}})
        )
    first, second = seeds.over_seeds(folders)
    assert (first["name"], second["name"], first["finished"]) == ("optimizer.lr 1", "optimizer.lr 2", 2)
    spread = 0.1 / 2**0.5  # Step 2 has the rewards 2/4 and 2/5.
    assert first["curves"]["reward"][1] == pytest.approx([2, 0.45, 0.45 - spread, 0.45 + spread], abs=1e-4)
    assert first["final"] == {"eval/accuracy": "0.250 ± 0.000", "reward": "1.000 ± 0.000"}
    assert seeds.over_seeds(folders[::2]) == []
    assert tandem("report", "sweep")[1] == f"{tmp_path}/sweep/report.html\n"
