"""The real Hub client, against a stand-in."""

import pytest
from huggingface_hub import constants, hf_api

from actors.monitor import hub_uploads
from actors.monitor.hub_uploads import Uploader
from tandem.config.schema import CheckpointConfig
from tandem.run.folder import RunFolder
from tests import fakes
from tests.commands import serving, wait_for


@pytest.fixture
def hub(monkeypatch):
    with serving(handler := fakes.writable_hub()) as url:
        for name, value in {"ENDPOINT": url, "HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_XET": True}.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(hf_api.api, "endpoint", url)
        monkeypatch.setattr(hub_uploads, "FIRST_PAUSE", 0.01)
        monkeypatch.setenv("HF_TOKEN", "hf_madeup")
        yield handler


def start(folder, steps):
    for step in steps:
        (model := folder.upload(step)).mkdir(parents=True)
        (model / "config.json").write_text(f'{{"step": {step}}}')
        (model / "model.safetensors").write_bytes(b"weights of %d" % step)
    return Uploader(CheckpointConfig(hub_repo="team/model"), folder)


def test_models_arrive_in_order_after_an_outage(hub, tmp_path, capsys):
    hub.refusing = 403
    uploader = start(folder := RunFolder(tmp_path), [9, 10])
    wait_for(lambda: len(hub.requests) > 2)
    hub.refusing = None
    uploader.finish(wait_long=True)
    assert [(tag, files["model.safetensors"]) for tag, files in hub.tags.items()] == [
        ("step-9", b"weights of 9"),
        ("step-10", b"weights of 10"),
    ]
    assert (hub.created["visibility"], list(folder.uploads.iterdir())) == ("private", [])
    assert "WARNING: The push to team/model failed" in capsys.readouterr().out


def test_a_hub_that_stays_away_costs_no_model(hub, tmp_path, capsys):
    hub.refusing = 401
    start(folder := RunFolder(tmp_path), range(1, 7)).finish(wait_long=True)
    said = capsys.readouterr().out
    assert f"hf upload team/model {folder.upload(1)} . --private" in said
    assert "hf_madeup" not in said
    hub.refusing = None
    start(folder, []).finish(wait_long=True)
    assert list(hub.tags) == [f"step-{step}" for step in range(1, 7)]


def test_a_tag_that_is_there_stays(hub, tmp_path):
    hub.tags |= {"step-1": "an earlier run's", "step-1-2": "another's"}
    start(RunFolder(tmp_path), [1]).finish(wait_long=True)
    assert hub.tags == {"step-1": "an earlier run's", "step-1-2": "another's", "step-1-3": hub.commits[0]}


def test_a_public_repo_gets_no_private_model(hub, tmp_path, capsys):
    hub.private = False
    start(folder := RunFolder(tmp_path), [1]).finish(wait_long=True)
    said = capsys.readouterr().out
    assert ("it is public" in said, "hf upload" in said, hub.commits) == (True, False, [])
    assert folder.upload(1).is_dir()
