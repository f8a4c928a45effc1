from types import SimpleNamespace

import pytest

from actors.controller.recovery import RestartBudget, SkippedSteps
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
    with pytest.raises(BadBatch, match=r"Step 4 was skipped .* --trainer.skip_steps 2,24 --resume"):
        next_job().add([24], "It is nan.")
    next_job().add([25], "It is nan.")
    skipped = next_job()
    assert [step for step in range(30) if step in skipped] == [2, 4, 25]
    skipped.forget_after(4)
    assert [step for step in range(30) if step in skipped] == [2, 4]
