from dataclasses import replace

import pytest

from tandem.report import excerpts
from tandem.report.summary import curves, summarize
from tandem.run.fence import Fence
from tandem.run.journal import Journal
from tests import tiny
from tests.driver.conftest import tandem  # noqa: F401 (a fixture)
from tests.made_up_runs import HOSTILE, make_run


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
    assert group.responses[0].text == "[assistant] a call\n[tool] 4\n[assistant] It is 4"
