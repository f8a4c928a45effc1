"""`python -m driver.execute`: check, prepare, ensure a head, submit, follow."""

import json
import os
import signal
import sys
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path

import psutil
import yaml

from driver import cluster, dotenv_file, head, job, preflight
from driver.display.terminal import job_progress, show, stage
from driver.preflight import Checked
from driver.prepare import prepare
from tandem import paths, secrets
from tandem.config.load import parse
from tandem.config.schema import ClusterConfig, RunConfig
from tandem.environment import STARTED_AT, job_environment
from tandem.errors import STOPPED
from tandem.hardware import Node, this_node
from tandem.layout import trusted_nodes
from tandem.messages import what_survives
from tandem.run.folder import RunFolder
from tandem.run.status import status_of


def execute(arguments: Sequence[str], *, dry_run: bool = False, as_json: bool = False, detach: bool = False) -> int:
    """Returns the exit status."""
    request = parse(arguments)
    config = request.config
    os.environ.update({name: value for name, value in (config.env | request.secrets).items() if name.startswith("HF_")})
    foreign = cluster.foreign_address(config.cluster.address)
    find_nodes = partial(_find_nodes, config.cluster, foreign, dry_run)
    checked = preflight.check(request, find_nodes, dry_run=dry_run, runs_here=not foreign)
    host = None if foreign else ours.host if (ours := head.running()) else head.own_address()
    if foreign and config.cluster.python:
        entrypoint = [config.cluster.python, "-P", "-m", "driver.train_here", *request.arguments()]
    else:
        entrypoint = [sys.executable, str(paths.shipped("train.py")), *request.arguments()]
    env = job_environment(config, checked.layout, host, [node.address for node in checked.nodes], os.environ)
    env |= _homes(foreign=bool(foreign)) | secrets.pointer(secrets.file_for(config.run.dir), request.secrets)

    if dry_run:
        _print_dry_run(checked, entrypoint, env, as_json=as_json)
        return 0
    if checked.finished:
        show("\n".join(checked.notes))
        return 0

    if not foreign and not head.running():
        head.clear_remains()  # The job of a dead head may linger, and pass for a live one.
    RunFolder(config.run.dir).check_no_job()
    if foreign:  # Its nodes may not share this machine's disks, so there the job prepares the model.
        target = cluster.connect_to_foreign(foreign)
    else:
        prepare(checked, stage)
        with stage("Checking the Ray head" if head.running() else "Starting a Ray head"):
            target = cluster.connect_to_head(head.ensure())
    from_file = {name: value for name, value in dotenv_file.for_the_job().items() if name not in config.env}
    secrets.store(secrets.file_for(config.run.dir), from_file | secrets.in_shell(os.environ) | request.secrets)
    name = job.submit(target, entrypoint, env | {STARTED_AT: str(psutil.Process().create_time())})
    show(f"Submitted job {name} to {target.client.get_address()}. The run's folder is {config.run.dir}.")
    if detach:  # On our own head the job has its run within seconds, and then `tandem status` and `stop` find it.
        return 0 if foreign else job.follow(target, name, show, to_the_end=False).exit_code
    exit_code = _follow(target, name, config.run)
    if not foreign:
        show("The Ray head stays up for the next run. `tandem down` ends it, and all that is on it.")
    return exit_code


def _find_nodes(settings: ClusterConfig, foreign: str | None, dry_run: bool) -> list[Node]:
    if dry_run and settings.hardware:
        return trusted_nodes(settings)
    if foreign:
        return cluster.connect_to_foreign(foreign).nodes()
    if settings.nodes > 1 and (ours := head.running()):  # Other nodes may have joined it.
        return cluster.connect_to_head(ours).nodes()
    return [this_node()]


def _homes(*, foreign: bool) -> dict[str, str]:
    """Someone else's cluster keeps its own HOME, and its own TANDEM_HOME unless the user names one."""
    if not foreign:
        return {"HOME": str(Path.home()), "TANDEM_HOME": str(paths.home())}
    return {"TANDEM_HOME": str(paths.home())} if os.environ.get("TANDEM_HOME") else {}


def _print_dry_run(checked: Checked, entrypoint: list[str], env: dict[str, str], *, as_json: bool) -> None:
    config = checked.request.config.model_dump(mode="json")
    if as_json:
        report: dict[str, object] = {"config": config, "env": env, "entrypoint": entrypoint, "files": {}}
        report["layout"] = asdict(checked.layout) | {"num_ranks": checked.layout.num_ranks}
        report["memory"] = asdict(checked.memory)
        print(json.dumps(report, indent=2))
    else:
        print(yaml.safe_dump({"config": config, "env": env}, sort_keys=False, width=1000))
    show(
        "\n".join(
            [checked.layout.describe(), *checked.advice, *checked.notes, "This was a dry run: nothing was started."]
        )
    )


def _follow(target: cluster.Cluster, name: str, run: RunConfig) -> int:
    folder, signals = RunFolder(run.dir), []

    def stop_job(number: int, _: object) -> None:
        signals.append(number)
        if signals.count(signal.SIGINT) > 1:
            raise KeyboardInterrupt
        if len(signals) == 1:
            target.client.stop_job(name)
            show("Asked the job to checkpoint and leave. Ctrl-C again stops waiting for that.")

    for each in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(each, stop_job)
    try:
        with job_progress() as show_message:
            outcome = job.follow(target, name, show_message)
    except KeyboardInterrupt:
        show(f"The job is still on its way out. `tandem status {folder.quoted}` shows what is running.")
        return STOPPED
    if not outcome.explained and folder.record():
        kept = run.on_failure == "keep" and status_of(folder).servers
        show(what_survives(folder.quoted, run.idle_minutes if kept else None))
    return outcome.exit_code


if __name__ == "__main__":
    from driver.cli import main

    main(["run", *sys.argv[1:]])
