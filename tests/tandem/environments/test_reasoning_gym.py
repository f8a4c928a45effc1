"""reasoning-gym's tasks, against the real package's own questions and scores."""

import inspect
import os
import re
from types import SimpleNamespace

import pytest

from driver.prepare import environment_rows
from tandem.config.data_source import Source
from tandem.system.errors import InputError

pytestmark = pytest.mark.services


def scored(row, response, prompt=""):
    from tandem.environments.reasoning_gym import score

    return score(SimpleNamespace(metadata=row, response=response, prompt=prompt))


@pytest.mark.parametrize("task", ["leg_counting", "rearc", "countdown", "spiral_matrix", "fraction_simplification"])
def test_questions_and_scores_are_the_packages_own(rows, task):
    import reasoning_gym

    dataset = reasoning_gym.create_dataset(task, seed=0)
    for row, entry in zip(rows(f"reasoning-gym:{task}:all@[:3]"), dataset, strict=False):
        assert row["prompt"].startswith(entry["question"].strip())
        answers = entry["answer"], f"I {entry['answer']}", "7"
        rewards = [scored(row, f"Let me see. <answer>\n{each}\n</answer> Done.") for each in answers]
        assert (rewards, rewards[0]) == ([dataset.score_answer(each, entry) for each in answers], 1)


def test_only_a_tagged_answer_after_the_thinking_counts(rows):
    [row] = rows("reasoning-gym:leg_counting@[:1]")
    tagged = f"<answer>{row['label']}</answer>"
    wrong = [f"It is {row['label']}", f"<think>{tagged}</think>", f"<think>{tagged}", f"{tagged}<answer>x</answer>"]
    assert [scored(row, each) for each in wrong] == [0] * 4
    assert scored(row, tagged, prompt="<think>\n") == 0
    assert scored(row, f"{row['label']}</answer>", prompt="assistant\n<answer>") == 1
    assert 0 < scored(row, f"<answer>{row['label']} legs</answer>") < 1
    assert scored(rows("reasoning-gym:boxnet@[:1]")[0], "<answer>3</answer>") == 0  # Its scorer raises.


def test_no_scorer_runs_a_models_code(rows, tmp_path):
    from reasoning_gym.factory import DATASETS

    runs_the_answer = re.compile(r"\b(eval|exec|parse_expr|sympify)\(answer")
    tasks = [name for name, (kind, _) in DATASETS.items() if runs_the_answer.search(inspect.getsource(kind))]
    code = f"open({str(tmp_path / 'ran')!r}, 'w')"
    spelled = "+".join(f"chr({ord(each)})" for each in code)
    for task in tasks:
        found = rows(f"reasoning-gym:{task}:all@[:20]")
        assert [scored(found[0], f"<answer>{each}</answer>") for each in (code, f"exec({spelled})")] == [0, 0]
        assert {scored(row, f"<answer>{row['label']}</answer>") for row in found} == {1}
    assert (len(tasks), list(tmp_path.glob("ran"))) == (9, [])


def test_a_task_with_few_questions_still_shares_none_between_the_parts(rows):
    options = "?min_terms=2&max_terms=2&min_digits=1&max_digits=1"
    train, held_out = (
        [row["prompt"] for row in rows(f"reasoning-gym:chain_sum{part}{options}")] for part in ("", ":eval")
    )
    assert (len({*train, *held_out}), len(train) + len(held_out), len(held_out) > 5) == (200, 200, True)


def test_a_task_that_ends_at_its_size_goes_on_with_another_seed(rows):
    assert len({row["prompt"] for row in rows("reasoning-gym:list_functions@[:1200]")}) == 1200


def test_rows_are_the_same_in_any_process_and_are_made_once(tmp_path, monkeypatch):
    source, files = Source.parse("reasoning-gym:word_ladder@[:3]"), []
    for seed in "12":
        monkeypatch.setenv("TANDEM_HOME", str(tmp_path / seed))
        files.append(environment_rows.write([source], tmp_path, {**os.environ, "PYTHONHASHSEED": seed})[source])
    assert (files[0].read_text(), len(files[0].read_text().splitlines())) == (files[1].read_text(), 3)
    written = files[1].stat().st_ino
    assert environment_rows.write([source], tmp_path, os.environ)[source].stat().st_ino == written


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("leg_counting?seed=1", "no option 'seed'. Its options are: min_animals, "),
        ("leg_counting?min_animals=0", "refuses these options: min_animals must be positive"),
    ],
)
def test_a_wrong_option_is_refused(rows, source, message):
    with pytest.raises(InputError, match=message):
        rows(f"reasoning-gym:{source}")


def test_the_driver_names_the_source_with_a_wrong_task(tmp_path):
    sources = map(Source.parse, ["reasoning-gym:chain_sum@[:1]", "reasoning-gym:leg_countin"])
    with pytest.raises(InputError, match=r"^reasoning-gym:leg_countin: .* no task .* Did you mean leg_counting\?$"):
        environment_rows.write(sources, tmp_path, os.environ)
