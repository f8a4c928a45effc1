"""Lets only one job own a run: by a lock in Ray on its cluster, and by the run folder's fence everywhere."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import ray
from ray.util.placement_group import PlacementGroup

from actors.cluster.placement import ActorNames, find_group, try_to_own
from tandem.plan import Plan
from tandem.run import status
from tandem.run.fence import Fence
from tandem.run.folder import RunWriter
from tandem.run.heartbeat import Heartbeat
from tandem.system.messages import copy_to
from tandem.system.processes import user_name

CLAIM_SECONDS = 10
"""How long Ray may take to notice that the last job was killed. An owner with no heartbeat by then has hung."""


@contextmanager
def owning(plan: Plan) -> Iterator[RunWriter]:
    folder = plan.folder
    with ExitStack() as held:
        held.callback(ray.util.remove_placement_group, _claim(plan))
        writer = RunWriter(folder)
        held.callback(writer.fence.release)
        writer.update(state="starting", steps=plan.config.run.steps, user=user_name())
        for each in (folder.logs, folder.live, folder.rollouts):
            each.mkdir(exist_ok=True)
        copy_to(folder.logs / "job.log")
        for request in (folder.stop_request, folder.pause_request, folder.scale_request):
            request.unlink(missing_ok=True)
        fixed = "the run only evaluates" if plan.config.eval.only else plan.layout.fixed_servers
        held.callback(Heartbeat(folder.heartbeat("job"), lambda: {"fixed_servers": fixed}).close)
        Fence.take(folder.checkpoints).release()  # This fences off a replaced job's ranks, which may be saving.
        status.register(folder)
        yield writer


def _claim(plan: Plan) -> PlacementGroup:
    names, deadline = ActorNames(plan), time.monotonic() + CLAIM_SECONDS
    while True:
        if claim := try_to_own(names):
            return claim
        plan.folder.check_no_job()
        if time.monotonic() > deadline and (frozen := find_group(names.owner)):
            ray.util.remove_placement_group(frozen)
            deadline = time.monotonic() + CLAIM_SECONDS
        time.sleep(0.1)
