"""The recipe for an algorithm in docs/extending.md, as a whole run."""

import shutil
from statistics import fmean, median

import pytest

from tandem.run.journal import read_batch
from tests.commands import ROOT, flags, steps_of

pytestmark = pytest.mark.services


def test_a_file_of_ones_own_gives_the_advantage_and_the_loss(drill):
    file = shutil.copy(ROOT / "examples/extending/algorithm.py", drill.task)
    drill.settings |= {"algorithm.advantage": f"{file}:above_median", "algorithm.loss": f"{file}:sapo", "run.steps": 2}
    drill.run()
    steps = steps_of(drill.dir)
    assert len(steps) == 2
    for line in steps:
        samples = read_batch(drill.dir / "rollouts", line["step"])
        advantages = [each.reward - median(s.reward for s in samples if s.group == each.group) for each in samples]
        # In a step's only update the ratio is 1, and SAPO's gate is 2 / temperature.
        expected = fmean(-2 / (1 if each > 0 else 1.05) * each for each in advantages)
        assert line["loss"] == pytest.approx(expected, abs=1e-6)
        assert line["loss/gate"] == pytest.approx(fmean(2 / (1 if each > 0 else 1.05) for each in advantages))
        assert line["advantage/median"] == pytest.approx(
            fmean(s.reward - a for s, a in zip(samples, advantages, strict=True))
        )
        assert line["grad_norm"] > 0

    with (drill.task / "algorithm.py").open("a") as text:
        text.write("# An edit changes what is learned.\n")
    assert "algorithm.loss: sapo in code" in drill.run(*flags({"run.steps": 3}), code=2)
    assert "has no function 'sapa'. Did you mean" in drill.run("--algorithm.loss", f"{file}:sapa", code=2)
