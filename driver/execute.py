"""`python -m driver.execute`: checks a run, prepares its model, ensures a Ray head, submits the job and follows it."""

import os
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import psutil

from driver.cluster import connection, head, job, ray_node
from driver.cluster.job_environment import job_environment
from driver.display.terminal import job_progress, show, stage
from driver.launchers.site import split_site_flags
from driver.launchers.submit import Destination, launch_run
from driver.preflight import checks
from driver.preflight.checks import CheckedRun
from driver.preflight.dry_run import print_run
from driver.preflight.weights import prepare
from driver.settings import dotenv_file
from driver.settings.load import RunRequest, parse
from driver.staging import ray_upload
from tandem.config.schema import ClusterConfig, RunConfig
from tandem.planner.layout import declared_nodes
from tandem.run import secrets
from tandem.run.folder import RunFolder
from tandem.run.status import status_of
from tandem.system import paths
from tandem.system.environment import STARTED_AT, forwarded
from tandem.system.errors import STOPPED, InputError, RunError
from tandem.system.hardware import Node, this_node
from tandem.system.messages import STARTED, how_to_resume


def execute(
    arguments: Sequence[str],
    *,
    dry_run: bool = False,
    as_json: bool = False,
    detach: bool = False,
    on: str | None = None,
    site: Path | None = None,
    before_submit: Callable[[], object] | None = None,
    submit: bool = True,
    adapt: Callable[[RunRequest], RunRequest] = lambda request: request,
    until_started: bool = False,
) -> int:
    """Returns the exit status. `before_submit` is called once the model is ready and the head is up.

    `adapt` changes what the arguments ask for. With `until_started`, `detach` waits for the job on any Ray cluster.
    """
    if on:
        flags, arguments = split_site_flags(arguments)
        return launch_run(Destination(on, site, flags, dry_run, as_json, detach), arguments, adapt)
    if site:
        raise InputError("--site goes with --on.")
    request = adapt(parse(arguments))
    config = request.config
    os.environ.update({name: value for name, value in (config.env | request.secrets).items() if name.startswith("HF_")})
    foreign = connection.foreign_address(config.cluster.address)
    checked = _check(request, foreign, dry_run)
    entrypoint, env = _job_for(request, checked, foreign)

    if dry_run:
        print_run(checked.request.config if checked else config, checked, entrypoint, env, {}, as_json=as_json)
        return 0
    if checked and checked.finished:
        show("\n".join(checked.notes))
        return 0
    for note in request.notes:
        show(note)

    target = _prepare_and_connect(checked, config.run, foreign)
    if before_submit:
        before_submit()
    if not submit:
        return 0
    _store_secrets(request)
    with ray_upload.working_dir_for(request) if foreign else nullcontext() as working_dir:
        name = job.submit(target, entrypoint, env | {STARTED_AT: str(psutil.Process().create_time())}, working_dir)
    show(f"Submitted job {name} to {target.client.get_address()}. The run's folder is {config.run.dir}.")
    if detach:  # On our own head, wait the few seconds until `tandem status` and `tandem stop` can find the run.
        return 0 if foreign and not until_started else _wait_for_start(target, name)
    exit_code = _follow(target, name, config.run)
    if not (foreign or _launched()):
        show("The Ray head stays up for the next run. `tandem down` ends it, and all that is on it.")
    return exit_code


def _check(request: RunRequest, foreign: str | None, dry_run: bool) -> CheckedRun | None:
    if foreign and (unseen := ray_upload.missing_here(request.config)):
        show(f"{unseen} is not on this machine, so only the job can check the run.")
        return None
    find_nodes = partial(_find_nodes, request.config.cluster, foreign, dry_run)
    return checks.check(request, find_nodes, dry_run=dry_run, runs_here=not foreign)


def _job_for(request: RunRequest, checked: CheckedRun | None, foreign: str | None) -> tuple[list[str], dict[str, str]]:
    """Returns the job's entrypoint and its environment variables."""
    config = request.config
    host = None if foreign else ours.host if (ours := head.running()) else head.own_address()
    env = _homes(foreign=bool(foreign)) | secrets.job_variables(_secrets_file(config.run), request.secrets)
    if checked:
        env = job_environment(config, checked.layout, host, [node.address for node in checked.nodes], os.environ) | env
    if foreign:
        return ray_upload.entrypoint(request), forwarded(os.environ) | env | ray_upload.variables(config)
    return [sys.executable, str(paths.shipped("train.py")), *request.arguments()], env


def _prepare_and_connect(checked: CheckedRun | None, run: RunConfig, foreign: str | None) -> connection.Cluster:
    if not foreign and not head.running():
        head.clean_up_if_dead()  # The job of a dead head may linger, and pass for a live one.
    RunFolder(run.dir).check_no_job()
    if foreign:  # Its nodes may not share this machine's disks, so there the job prepares the model.
        return connection.connect_to_foreign(foreign)
    if checked and checked.request.config.cluster.nodes == 1:  # On several nodes, the job does it.
        prepare(checked, stage)
    with stage("Checking the Ray head" if head.running() else "Starting a Ray head"):
        return connection.connect_to_head(head.ensure())


def _store_secrets(request: RunRequest) -> None:
    from_file = {name: value for name, value in dotenv_file.for_the_job().items() if name not in request.config.env}
    from_launcher = secrets.load(os.environ)
    credentials = from_launcher | from_file | secrets.in_shell(os.environ) | request.secrets
    secrets.store(_secrets_file(request.config.run), credentials)


def _find_nodes(settings: ClusterConfig, foreign: str | None, dry_run: bool) -> list[Node]:
    if dry_run and settings.hardware:
        return declared_nodes(settings)
    if foreign:
        return connection.connect_to_foreign(foreign).nodes()
    if settings.nodes > 1 and (ours := head.running()):  # Other nodes may have joined it.
        return connection.connect_to_head(ours).nodes()
    return [this_node()]


def _secrets_file(run: RunConfig) -> Path:
    """A launched job keeps its secrets in the first node's scratch folder, which is deleted when the job ends."""
    return ray_node.folder() / "secrets.json" if _launched() else secrets.file_for(run.dir)


def _launched() -> bool:
    return ray_node.NODE_FOLDER in os.environ


def _homes(*, foreign: bool) -> dict[str, str]:
    """Someone else's cluster keeps its own HOME, and its own TANDEM_HOME unless the user names one."""
    if not foreign:
        return {"HOME": str(Path.home()), "TANDEM_HOME": str(paths.home())}
    return {"TANDEM_HOME": str(paths.home())} if os.environ.get("TANDEM_HOME") else {}


def _wait_for_start(target: connection.Cluster, name: str) -> int:
    shown: list[str] = []

    def show_and_keep(text: str) -> None:
        show(text)
        shown.append(text)

    try:
        return job.follow(target, name, show_and_keep, lambda: any(STARTED in each for each in shown)).exit_code
    except KeyboardInterrupt:  # `tandem stop` couldn't find this job yet.
        target.client.stop_job(name)
        raise


def _follow(target: connection.Cluster, name: str, run: RunConfig) -> int:
    folder, signals = RunFolder(run.dir), []
    earlier = folder.record()

    def stop_job(number: int, _: object) -> None:
        signals.append(number)
        if signals.count(signal.SIGINT) > 1:
            raise KeyboardInterrupt
        if len(signals) == 1:
            target.client.stop_job(name)
            show("Asked the job to checkpoint and exit. Ctrl-C again stops waiting for that.")

    before = {each: signal.signal(each, stop_job) for each in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)}
    try:
        with job_progress() as show_message:
            outcome = job.follow(target, name, show_message)
    except KeyboardInterrupt:
        show(f"The job is still stopping. `tandem status {folder.quoted}` shows what is running.")
        return STOPPED
    except RunError:
        if (record := folder.record()) == earlier or record.get("state") != "stopped":
            raise
        return STOPPED  # `tandem stop && tandem down` ends the cluster before Ray reports the job's end.
    finally:
        for each, handler in before.items():  # A launch script may continue after this.
            signal.signal(each, handler)
    if not outcome.explained and folder.record():
        kept = run.on_failure == "keep" and status_of(folder).servers
        show(how_to_resume(folder.quoted, run.idle_minutes if kept else None))
    return outcome.exit_code


if __name__ == "__main__":
    from driver.commands.main import main

    main(["run", *sys.argv[1:]])
