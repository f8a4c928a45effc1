import pytest

from actors.servers import monitor


@pytest.fixture
def quick_probes(monkeypatch):
    monkeypatch.setattr(monitor, "PROBE_SECONDS", 0.02)
