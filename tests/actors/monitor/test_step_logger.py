"""What the user is told as a run goes on."""

from types import SimpleNamespace

import pytest

from actors.monitor import step_logger
from actors.rollout.review.reviewer import Reviewer
from driver.settings.load import parse
from tandem.algorithms.presets import Algorithm
from tandem.run.checkpoints import Position
from tests import tiny
from tests.prompting import mixture_of

STEP = {"reward": 0.5, "step_seconds": 4.0, "tokens_per_second": 1234}


def warnings_of(reward, text=lambda group, place: f"{group} {place}", ending="stop", muted=()):
    """Over three batches of two groups of two."""
    told = []
    reviewer = Reviewer(Algorithm(), 2, told.append, muted)
    places = [(group, place) for group in (0, 1) for place in (0, 1)]
    drawn = [tiny.sample(each[0], reward=reward(*each), text=text(*each), finish_reason=ending) for each in places]
    for step in range(3):
        reviewer.review(drawn, Position(step), mixture_of(None))
    return told


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        ({"reward": lambda *_: 0.0}, "a form that the model never writes"),
        ({"reward": lambda *_: 1.0}, "the task is solved"),
        ({"reward": lambda group, _: group}, "always solved or never"),
        ({"reward": lambda group, _: group, "text": lambda *_: "same"}, "temperature is too low"),
        ({"reward": lambda _, place: place, "ending": "length"}, "100% of the responses were cut off"),
    ],
)
def test_a_warning_names_the_likely_cause_and_can_be_muted(case, cause):
    assert cause in warnings_of(**case)[0]
    assert warnings_of(**case, muted=("equal_rewards", "cut_off")) == []


def test_a_healthy_batch_has_no_warning():
    assert warnings_of(lambda _, place: place) == []


def test_time_left_counts_what_lies_between_steps(monkeypatch):
    monkeypatch.setattr(step_logger, "time", SimpleNamespace(monotonic=iter([100, 110, 120]).__next__))
    told = step_logger.StepLogger(parse(["--model=qwen", "--run.steps=423"]).config, 0.01)
    lines = [told.on_step(step, STEP)[0] for step in (1, 2, 3)]
    assert lines[0] == "step 1/423  reward 0.500  4.0 s  1,234 tokens/s  28 min left"
    assert lines[2].endswith("1 h 10 min left")


def test_a_gap_that_grows_is_warned_of_once_and_a_spike_is_not():
    told = step_logger.StepLogger(parse(["--model=qwen"]).config, 0.25)
    gaps = [0.01] * 5 + [0.2] + [0.01] * 5 + [0.05] * 8
    warned = [step for step, gap in enumerate(gaps) if len(told.on_step(1, STEP | {"logprob_gap": gap})) > 1]
    assert warned == [13]
