from types import SimpleNamespace

import pytest

from actors.controller.recovery import RestartBudget, SkippedSteps, SpikeDetector
from tandem.run.folder import RunFolder, RunWriter
from tandem.system.errors import BadBatch


@pytest.mark.parametrize(
    ("limit", "deaths", "num_replaced"),
    [
        (0, [100], 0),
        (1, [3, 8, 13, 18], 4),
        (1, [3, 7], 1),
        (3, [10, 1000, 1000, 1001, 1002], 4),  # Progress is not saved up beyond the limit.
        (3, [19, 2, 12, 19], 3),  # Retrained steps earn nothing.
    ],
)
def test_only_deaths_in_quick_succession_use_up_the_restarts(limit, deaths, num_replaced):
    budget = RestartBudget(limit)
    assert [budget.spend(step) for step in deaths] == [n < num_replaced for n in range(len(deaths))]


def test_a_skipped_step_is_known_to_the_next_job_and_a_second_one_soon_after_stops_the_run(tmp_path):
    def next_job():
        return SkippedSteps(SimpleNamespace(trainer=SimpleNamespace(skip_steps=(2,))), RunWriter(RunFolder(tmp_path)))

    next_job().add([4], "It is nan.")
    with pytest.raises(BadBatch, match=r"Step 4 was skipped .* --trainer.skip_steps 2,4,24 --resume"):
        next_job().add([24], "It is nan.")
    next_job().add([25], "It is nan.")
    skipped = next_job()
    assert [step for step in range(30) if step in skipped] == [2, 4, 25]
    skipped.forget_after(4)
    assert [step for step in range(30) if step in skipped] == [2, 4]


def detector_after(folder, history, since=0, skip_spikes=True):
    (writer := RunWriter(RunFolder(folder))).begin_attempt()
    for step, values in enumerate(history, start=1):
        writer.add_metrics({"step": step, "step_seconds": 1, **values})
    trainer, optimizer = SimpleNamespace(skip_spikes=skip_spikes), SimpleNamespace(clip_grad=1)
    config = SimpleNamespace(trainer=trainer, optimizer=optimizer)
    return SpikeDetector(SimpleNamespace(config=config, folder=RunFolder(folder)), since)


@pytest.mark.parametrize(
    ("key", "history", "highest"),
    [
        ("grad_norm", [2, 3, 2, 2, 2], 300),
        ("grad_norm", [1e-6] * 5, 100),  # A solved task has next to no gradient until one answer is wrong.
        ("loss", [-4, 0.1, 0.1, 0.1, 0.1], 400),
        ("approx_entropy", [0.1] * 5, 2.1),
        ("approx_entropy", [1, 1, 1, 2, 3.5], 4),
    ],
)
def test_a_spike_is_judged_by_the_steps_that_an_earlier_job_recorded(key, history, highest, tmp_path):
    detector = detector_after(tmp_path, [{key: value} for value in history])
    assert [bool(detector.find(6, {key: highest * factor})) for factor in (0.99, 1.01)] == [False, True]


@pytest.mark.parametrize(("steps", "options"), [(4, {}), (5, {"since": 1}), (5, {"skip_spikes": False})])
def test_nothing_is_a_spike_without_five_like_steps_or_if_that_is_turned_off(steps, options, tmp_path):
    assert detector_after(tmp_path, [{"grad_norm": 1}] * steps, **options).find(steps + 1, {"grad_norm": 1e9}) is None
