"""The start of `train.py`: checks and prepares the run inside the job, since a plain `ray job submit` did neither."""

import os
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from driver.cluster import torchrun
from driver.cluster.job_environment import job_environment
from driver.cluster.nodes import join_cluster, probe_nodes, torchrun_across
from driver.cluster.ray_node import USER_HOME
from driver.display.stages import as_lines
from driver.preflight import checks
from driver.preflight.weights import prepare
from driver.settings.load import parse
from driver.staging import ray_upload
from tandem.plan import Plan
from tandem.run import secrets
from tandem.run.folder import RunFolder
from tandem.system import storage
from tandem.system.errors import TandemError, full_disk
from tandem.system.hardware import Node
from tandem.system.messages import say


@contextmanager
def enter_job(arguments: Sequence[str]) -> Iterator[Plan]:
    """Yields the run's plan. An error in the block becomes a message and an exit status."""
    with reporting_errors():
        yield _plan(arguments)


@contextmanager
def reporting_errors() -> Iterator[None]:
    try:
        yield
    except Exception as raised:
        error = full_disk(raised) or raised
        if not isinstance(error, TandemError):
            say(f"error: {traceback.format_exc().rstrip()}")
            sys.exit(1)
        say("\n".join([f"error: {error}", *getattr(raised, "__notes__", [])]))
        sys.exit(error.exit_code)


def _plan(arguments: Sequence[str]) -> Plan:
    if {"-h", "--help"} & set(arguments):
        print("usage: train.py [EXPERIMENT or FILE.yaml] [--dotted.key VALUE]...\n`tandem settings` lists the keys.")
        sys.exit(0)
    if USER_HOME in os.environ:
        os.environ["HOME"] = os.environ[USER_HOME]
    os.environ.update(ray_upload.uploaded_hidden_values())
    request = ray_upload.with_uploaded_paths(parse(arguments))
    config = request.config
    credentials = secrets.load(os.environ) | request.secrets
    os.environ.update(config.env | credentials)

    checked = checks.check(request, _nodes)
    if checked.finished:
        say("\n".join(checked.notes))
        sys.exit(0)
    RunFolder(config.run.dir).check_no_job()
    say(checked.layout.describe())
    # A conversion's ranks have to see each other's files.
    across = config.cluster.nodes > 1 and not storage.needs_commits()
    run_ranks = partial(torchrun_across, config.cluster.nodes) if across else torchrun.here
    prepared = prepare(checked, partial(as_lines, say), run_ranks)
    checked, config = prepared.checked, prepared.checked.request.config
    for note in (*checked.advice, *checked.notes):
        say(note)

    addresses = [node.address for node in checked.nodes]
    env = job_environment(config, checked.layout, addresses[0], addresses, os.environ)
    env |= {"HOME": os.environ["HOME"]} if USER_HOME in os.environ else {}
    os.environ.update(env)
    return Plan(
        config=config,
        architecture=checked.description.architecture,
        model_folder=prepared.model_folder,
        initial_checkpoint=prepared.initial_checkpoint,
        frozen_checkpoints=prepared.frozen_checkpoints,
        data_files=checked.data_files,
        user_code=checked.user_code,
        layout=checked.layout,
        learning=checked.learning,
        one_node=len(addresses) == 1 and not config.cluster.autoscale,
        env=env,
        secrets=credentials,
        chat=checked.chat,
        served_folders=prepared.served_folders,
        initial_position=checked.start,
        users_config=checked.request.users_config,
        model_name=str(prepared.model_folder) if config.override or config.random_weights else checked.model.name,
    )


def _nodes() -> list[Node]:
    join_cluster()
    return probe_nodes()
