"""Soaks runs in random faults, and checks that they end as unbroken runs do and leave nothing behind."""

import argparse
import multiprocessing
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path

import psutil

from benchmarks.soak.faults import Fault
from benchmarks.soak.scenario import SCENARIOS, soak


def _ports_and_shared_memory() -> set[object]:
    return {*(each.laddr for each in psutil.net_connections() if each.status == "LISTEN"), *Path("/dev/shm").iterdir()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200, help="in each scenario")
    parser.add_argument("--scenarios", nargs="+", choices=SCENARIOS, default=list(SCENARIOS))
    parser.add_argument("--at-once", type=int, default=3, help="each scenario takes up to 5 GiB")
    parser.add_argument("--seed", type=int, default=0, help="it sets victims and delays; the machine sets the rest")
    arguments = parser.parse_args()

    with ProcessPoolExecutor(arguments.at_once, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        before, seeded = _ports_and_shared_memory(), enumerate(arguments.scenarios, arguments.seed)
        soaks = [pool.submit(soak, scenario, arguments.faults, seed) for seed, scenario in seeded]
        for done in as_completed(soaks):
            print(done.exception() or "", end="", file=sys.stderr, flush=True)
    faults = [fault for each in soaks for fault in each.result()]
    print(f"{len(faults):,} faults changed nothing.")
    for field in Fault._fields:
        print(f"By {field}: {dict(Counter(getattr(each, field) for each in faults).most_common())}")
    if left := _ports_and_shared_memory() - before:
        sys.exit(f"These ports and files are left: {left}")


if __name__ == "__main__":
    main()
