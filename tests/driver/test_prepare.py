import shutil
from contextlib import nullcontext

import pytest

from driver import prepare


@pytest.fixture
def conversions(tmp_path, monkeypatch):
    """Counts the torchruns. The first is real, and later ones copy its output to save time."""
    monkeypatch.setenv("TANDEM_HOME", str(tmp_path / "home"))
    calls, real = [], prepare.subprocess.run

    def run(command, **options):
        draft = command[-1].removeprefix("--save=")
        if calls:
            shutil.copytree(tmp_path / "first", draft)
        else:
            calls.append(real(command, **options))
            shutil.copytree(draft, tmp_path / "first")
            return calls[0]
        calls.append(calls[0])
        return calls[0]

    monkeypatch.setattr(prepare.subprocess, "run", run)
    return calls


def test_a_model_is_converted_once_and_again_if_the_result_is_not_whole(conversions, qwen, other_qwen):
    target = prepare.converted(qwen, nullcontext)
    assert (prepare.converted(qwen, nullcontext), len(conversions)) == (target, 1)
    other = prepare.converted(other_qwen, nullcontext)
    assert (other != target, len(conversions)) == (True, 2)

    damages = [
        lambda: next(target.glob("release/*.distcp")).write_bytes(b"half"),
        lambda: (target / "release/.metadata").unlink(),
        lambda: (shutil.rmtree(target), target.mkdir()),
        lambda: shutil.copytree(other, target, dirs_exist_ok=True),
    ]
    for number, damage in enumerate(damages, start=3):
        damage()
        assert (prepare.converted(qwen, nullcontext), len(conversions)) == (target, number)
