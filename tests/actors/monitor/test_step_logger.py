"""What the user is told as a run goes on."""

from types import SimpleNamespace

import pytest

from actors.monitor import step_logger
from driver.settings.load import parse

STEP = {"reward": 0.5, "step_seconds": 4.0, "tokens_per_second": 1234}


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


@pytest.mark.parametrize(
    ("flags", "routes_may_differ", "cause"),
    [
        ([], False, "round differently"),
        (["--rollout.max_staleness=1"], False, "max_staleness steps"),
        (["--rollout.fp8"], False, "rounded to FP8"),
        ([], True, "other experts"),
    ],
)
def test_a_growing_gap_is_put_down_to_what_this_run_has(flags, routes_may_differ, cause):
    told = step_logger.StepLogger(parse(["--model=qwen", *flags]).config, 0.25, routes_may_differ=routes_may_differ)
    [warning] = [each for gap in [0.01] * 5 + [0.05] * 5 for each in told.on_step(1, STEP | {"logprob_gap": gap})[1:]]
    causes = ("round differently", "max_staleness steps", "rounded to FP8", "other experts")
    assert [each for each in causes if each in warning] == [cause]
