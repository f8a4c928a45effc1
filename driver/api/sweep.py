"""Trains every run of a grid, as many at once as fit, and writes one report. The same call again resumes it."""

import json
import os
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from driver.api.grid import Grid, sweep_folder
from driver.api.inputs import Experiment, Settings, flags_of
from driver.api.process import execute_elsewhere, print_line
from driver.api.run import Run
from driver.launchers.base import Show
from tandem.report import seeds
from tandem.report.page import write_report
from tandem.run.folder import RunFolder
from tandem.run.status import Status
from tandem.system.errors import InputError, TandemError
from tandem.system.hardware import num_cores
from tandem.system.messages import count

MAX_CHECKS, REPORT_SECONDS = 8, 120


class Sweep:
    def __init__(self, grid: Grid, on: str | None, site: Path | None, show: Show) -> None:
        self._grid, self._on, self._site, self._show = grid, on, site, show
        self.runs = {name: Run(grid.folder / name) for name in grid.runs}
        self._failed: list[str] = []
        self._steps: dict[str, int] = {}

    def check(self, at_once: int | None) -> int:
        """Makes a dry run of each, so that no mistake waits for its turn. Returns how many go at once."""
        self._show(f"Checking {count(len(self.runs), 'run')}...")
        with ThreadPoolExecutor(min(MAX_CHECKS, num_cores())) as pool:
            try:
                found = dict(zip(self.runs, pool.map(self._dry_run, self.runs), strict=True))
            finally:
                pool.shutdown(cancel_futures=True)
        by_settings: dict[str, str] = {}
        for name, each in found.items():
            settings = json.dumps(each["config"] | {"run": each["config"]["run"] | {"dir": ""}})
            if (first := by_settings.setdefault(settings, name)) != name and not self._on:  # A site's keys may vary.
                raise InputError(f"The runs {first} and {name} have the same settings.")
        self._steps = {name: each["config"]["run"]["steps"] for name, each in found.items()}
        if any(each["config"]["rollout"]["urls"] for each in found.values()) and (at_once := at_once or 1) > 1:
            raise InputError("The servers of rollout.urls hold one run's weights, so --at-once has to be 1.")
        if not at_once:
            gpus = [each.get("gpus", {}) for each in found.values()]
            fit = min(each["cluster"] // each["run"] if each.get("run") else 1 for each in gpus)
            at_once = len(found) if self._on else max(1, fit)  # A launcher's queue knows best.
        self._show(f"The runs go into {self._grid.folder}, {min(at_once, len(found))} at a time:")
        self._show("\n".join(f"  {name}{f' ({s.state})' if (s := self._status(name)) else ''}" for name in self.runs))
        return at_once

    def train(self, at_once: int) -> bool:
        """Returns whether no run has failed. One that does fail doesn't stop the others."""
        # A run that a killed sweep has left going holds its GPUs, so it takes its place first.
        waiting = sorted(self.runs, key=lambda name: not self.runs[name].is_going)
        shared = iter(waiting)

        def work() -> None:
            for name in shared:
                self._train(name)

        threads = [threading.Thread(target=work, daemon=True) for _ in range(min(at_once, len(waiting)))]
        try:
            for thread in threads:
                thread.start()
            for thread in threads:
                while _outlasts(thread, REPORT_SECONDS):
                    self._report(is_live=True)
        except KeyboardInterrupt:
            waiting.clear()
            self._interrupt()
            raise
        if folders := self._report(is_live=False):
            self._show(f"{seeds.as_text(folders)}\nThe report is {self._grid.folder / 'report.html'}.")
        else:
            self._show("This machine sees none of the runs. Run `tandem report` on one that does.")
        if unfinished := [name for name in self.runs if name in self._failed or not self._is_finished(name)]:
            problem = f"{count(len(unfinished), 'run')} of {len(self.runs)} did not finish: {', '.join(unfinished)}."
            self._show(f"WARNING: {problem} The same command resumes them.")
        return not self._failed

    def _dry_run(self, name: str) -> dict[str, Any]:
        options = {"dry_run": True, "as_json": True, "on": self._on, "site": self._site}
        try:
            return json.loads(execute_elsewhere(self._grid.runs[name], lambda _: None, **options))
        except InputError as error:
            raise InputError(f"{name}: {error}") from None

    def _train(self, name: str) -> None:
        run, show = self.runs[name], partial(self._show_for, name)
        try:
            status = self._status(name)
            if status and status.launch and self._is_finished(name):  # A new job would wait for nodes to find that out.
                return
            if not run.is_going:
                run.submit(self._grid.runs[name], self._on, self._site, show)
            run.follow(show)
        except (TandemError, OSError) as error:
            self._failed.append(name)
            show(f"error: {error}")

    def _interrupt(self) -> None:
        if self._on:
            return self._show("The jobs that are submitted go on. The same command follows them again.")
        self._show("Stopping the runs that are going. Ctrl-C again stops waiting for that.")
        for name in filter(self._status, self.runs):
            self.runs[name].stop(show=lambda _: None)
        return None

    def _report(self, *, is_live: bool) -> list[RunFolder]:
        folders = []
        for run in self.runs.values():
            with suppress(InputError):
                folders.append(run.folder)
        if folders:
            self._grid.folder.mkdir(parents=True, exist_ok=True)
            write_report(folders, self._grid.folder / "report.html", is_live=is_live)
        return folders

    def _status(self, name: str) -> Status | None:
        with suppress(InputError):  # It has not begun.
            return self.runs[name].status()
        return None

    def _is_finished(self, name: str) -> bool:
        return bool((status := self._status(name)) and (status.state, status.step) == ("finished", self._steps[name]))

    def _show_for(self, name: str, text: str) -> None:
        self._show("\n".join(f"[{name}] {line}" for line in text.split("\n")))


def _outlasts(thread: threading.Thread, seconds: float) -> bool:
    thread.join(seconds)
    return thread.is_alive()


def sweep(
    settings: Settings,
    over: Mapping[str, Sequence[Any]],
    *,
    experiment: Experiment = None,
    at_once: int | None = None,
    on: str | None = None,
    site: Path | None = None,
    accept_changes: bool = False,
    show: Show = print_line,
) -> list[Run]:
    """Trains a run for each combination of the values in `over`, and returns all once they have ended or failed."""
    if wrong := [key for key, values in over.items() if isinstance(values, str) or not hasattr(values, "__len__")]:
        raise InputError(f"`over` should have a list of values for {wrong[0]}.")
    source = [os.fspath(experiment)] if experiment else []
    first = {key: value for key, values in over.items() for value in list(values)[:1]}
    inputs = RunFolder(sweep_folder([*source, *flags_of(settings, None), *flags_of(first, None)])).inputs
    texts = {key: [flags_of({key: each}, inputs)[0].partition("=")[2] for each in own] for key, own in over.items()}
    whole = Sweep(
        Grid.of([*source, *flags_of(settings, inputs), *["--resume"] * accept_changes], texts), on, site, show
    )
    whole.train(whole.check(at_once))
    return list(whole.runs.values())
