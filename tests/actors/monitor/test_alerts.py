from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from actors.monitor import alerts
from actors.monitor.alerts import Alerts
from tandem.run.folder import RunFolder
from tandem.system.messages import Recovery
from tests.commands import serving, wait_for
from tests.fakes import webhook


@pytest.fixture
def watched(tmp_path, monkeypatch):
    monkeypatch.setattr(alerts, "POLL_SECONDS", 0.01)
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    @contextmanager
    def watch(status=200):
        with serving(hook := webhook(status)) as url:
            config = SimpleNamespace(run=SimpleNamespace(webhook=f"{url}/made-up"))
            yield Alerts(SimpleNamespace(config=config, folder=RunFolder(tmp_path / "gsm8k"))), hook.posts

    return watch


def test_recoveries_are_counted_and_those_that_come_together_share_a_post(watched):
    with watched() as (run, posts):
        run.notify("Dropped 1 prompt.")
        assert run.on_step(1) == []
        run.notify(Recovery("Server 0 died.\nIts log."))
        wait_for(lambda: posts)
        for index in (1, 2, 3):
            run.notify(Recovery(f"Server {index} died."))
        assert (run.on_step(2), run.on_step(3)) == ([f"Server {n} died." for n in range(4)], [])
        run.on_end("failed", "It wrote <!channel>.")
    assert [(each["event"], each["step"], each["message"]) for each in posts] == [
        ("recovery", 1, "Server 0 died."),
        ("recovery", 3, "Server 1 died. The log has 2 more faults."),
        ("failed", 3, "It wrote <!channel>."),
    ]
    assert posts[-1]["text"] == "gsm8k, failed: It wrote &lt;!channel&gt;."


def test_each_stall_is_posted_once(watched, monkeypatch):
    monkeypatch.setattr(alerts, "STALL_SECONDS", 0.1)
    with watched() as (run, posts):
        wait_for(lambda: posts)
        run.on_step(1)
        wait_for(lambda: len(posts) > 1)
        run.close()
    assert [(each["event"], each["step"]) for each in posts] == [("stalled", None), ("stalled", 1)]


def test_a_refusal_is_a_warning_without_the_url(watched, monkeypatch, capsys):
    monkeypatch.setattr(alerts, "TRIES", 1)
    with watched(404) as (run, _):
        run.on_end("finished", "Finished.")
    assert capsys.readouterr().out == "tandem: WARNING: run.webhook did not take the event `finished`: Not Found\n"
