import shutil

import pytest

from driver.cluster import torchrun
from driver.display.terminal import stage
from driver.prepare import conversion


@pytest.fixture
def conversions(tmp_path, monkeypatch):
    """Counts the torchruns. The first is real, and later ones copy its output to save time."""
    monkeypatch.setenv("TANDEM_HOME", str(tmp_path / "home"))
    calls, real = [], torchrun.run_tool

    def run(script, *more):
        calls.append(draft := script[-1].removeprefix("--save="))
        if len(calls) > 1:
            shutil.copytree(tmp_path / "first", draft)
        else:
            assert real(script, *more) == 0
            shutil.copytree(draft, tmp_path / "first")
        return 0

    monkeypatch.setattr(torchrun, "run_tool", run)
    return calls


def test_a_model_is_converted_once_and_again_if_the_result_is_not_whole(conversions, qwen, other_qwen):
    target = conversion.converted(qwen, stage)
    assert (conversion.converted(qwen, stage), len(conversions)) == (target, 1)
    other = conversion.converted(other_qwen, stage)
    assert (other != target, len(conversions)) == (True, 2)

    damages = [
        lambda: next(target.glob("release/*.distcp")).write_bytes(b"half"),
        lambda: (target / "release/.metadata").unlink(),
        lambda: (shutil.rmtree(target), target.mkdir()),
        lambda: shutil.copytree(other, target, dirs_exist_ok=True),
    ]
    for number, damage in enumerate(damages, start=3):
        damage()
        assert (conversion.converted(qwen, stage), len(conversions)) == (target, number)
