import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from driver.launchers.modal import lease
from driver.launchers.modal.lease import Lease
from tandem.system.errors import InputError
from tests.fakes import ModalDict


@pytest.fixture
def store(monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.01)
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 30)
    return ModalDict()


def take(store, job, run_dir="/runs/a"):
    (taken := Lease(store, run_dir, job)).keep(lambda: None)
    return taken


def test_of_calls_that_start_together_one_owns_the_folder_until_it_ends(store):
    with ThreadPoolExecutor(8) as pool:
        calls = [pool.submit(take, store, f"job-{number}") for number in range(8)]
    [(number, owner)] = [(number, call.result()) for number, call in enumerate(calls) if not call.exception()]
    with pytest.raises(InputError, match=f"job-{number} is training /runs/a"):
        take(store, "late")
    take(store, "late", "/runs/b").release()
    assert not owner.lost
    owner.release()
    take(store, "late").release()


def test_an_owner_that_stops_renewing_is_replaced_and_learns_of_it(store, monkeypatch):
    silent, lost = Lease(store, "/runs/a", "first"), threading.Event()
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0.05)
    second = take(store, "second")
    silent.keep(lost.set)
    assert (lost.wait(10), second.lost) == (True, False)
    silent.release()
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 30)
    with pytest.raises(InputError, match="second is training"):
        take(store, "third")
    second.release()
