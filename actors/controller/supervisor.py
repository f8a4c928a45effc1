"""Runs attempts until one finishes, the job is stopped, or an error comes that a restart would not cure."""

import sys
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from functools import partial

import ray

from actors.cluster import placement
from actors.cluster.idle_reaper import free_run, start_reaper
from actors.cluster.placement import ActorNames
from actors.cluster.reservation import reserve
from actors.controller.attempt import Attempt, NodeReturned
from actors.controller.evaluation import evaluate_alone
from actors.controller.ownership import owning
from actors.controller.rank_pool import RankPool
from actors.controller.recovery import RestartBudget
from actors.controller.rollout_client import RolloutClient
from actors.controller.stopping import Stop, Stopper
from actors.controller.trainer_group import TrainerGroup, TrainerLost
from actors.monitor.alerts import Alerts
from actors.monitor.hub_uploads import Uploader
from actors.monitor.step_logger import final_summary
from actors.monitor.tracking import tracking
from tandem.plan import Plan
from tandem.report.page import reporting
from tandem.run.fence import Fence
from tandem.run.folder import RunWriter
from tandem.system import paths
from tandem.system.errors import RunError, summary_of
from tandem.system.messages import STARTED, Recovery, count, how_to_resume, say


def supervise(plan: Plan, train: Callable[[Attempt], None], ranks: type[TrainerGroup] = TrainerGroup) -> None:
    """Owns the run, and calls `train` once for each attempt. A simulation passes its own trainer as `ranks`."""
    with owning(plan) as writer, closing(Alerts(plan)) as alerts:
        stopper, uploader = Stopper(plan, writer.fence), Uploader(plan.config.checkpoint, plan.folder)
        with tracking(plan, writer), reporting(plan.folder, writer.fence):
            try:
                placement.show_to_other_nodes(plan.folder.path, plan.model_folder, paths.home())
                start_reaper(plan, alerts.when_killed)
                _run_attempts(plan, writer, stopper, alerts, train, ranks)
            except Stop as stop:
                say(_end_run(plan, writer, state="stopped", free=stop.frees_servers))
                writer.note_end(f"Stopped, because {stop}.")
                alerts.on_end("stopped", f"Stopped, because {stop}.")
                uploader.finish(wait_long=False)
                sys.exit(stop.exit_code)
            except Exception as error:
                writer.fence.check()  # If another job has the run now, nothing is ours to record or to free.
                summary = summary_of(error)
                error.add_note(_end_run(plan, writer, state="failed", error=summary))
                writer.note_end(summary)
                alerts.on_end("failed", summary)
                raise
            _end_run(plan, writer, state="finished", free=True)
            writer.note_end("Finished.")
        uploader.finish(wait_long=True)
        say(summary := final_summary(plan))
        alerts.on_end("finished", summary)


def _run_attempts(
    plan: Plan,
    writer: RunWriter,
    stopper: Stopper,
    alerts: Alerts,
    train: Callable[[Attempt], None],
    ranks: type[TrainerGroup],
) -> None:
    rollout, limit = RolloutClient(plan, writer.fence, alerts.notify), plan.config.run.max_restarts
    say(f"{STARTED} Its logs are in {plan.folder.logs}.")
    rollout.free_outdated_servers(stopper.check)
    reservation = reserve(plan, stopper.check)
    with ExitStack() as held:
        if reservation and not plan.layout.colocated:
            held.callback(ray.util.remove_placement_group, reservation.group)
        rollout.start_servers(reservation)
        if not reservation:
            return evaluate_alone(plan, writer, rollout, stopper.check)
        pool, restarts = RankPool(plan, reservation), RestartBudget(limit)
        held.callback(pool.end_standbys)
        start_trainer = partial(ranks, pool, writer.fence)
        while True:
            try:
                with Attempt(pool.plan, writer, stopper, alerts, rollout, start_trainer) as attempt:
                    attempt.start()
                    return train(attempt)
            except NodeReturned:
                writer.note_end("A lost node came back.")
            except TrainerLost as error:
                writer.fence.check()
                if not restarts.spend(writer.record.get("step", 0)):
                    raise RunError(f"{error}\nIt is not replaced: run.max_restarts is {limit}.") from None
                writer.note_end(str(error).partition("\n")[0])
                alerts.notify(Recovery(f"{error}\nReplacing the trainer: {count(restarts.left, 'more restart')} left."))
            if change := pool.follow_nodes(stopper.check):
                alerts.notify(Recovery(change))


def _end_run(plan: Plan, writer: RunWriter, *, state: str, error: str | None = None, free: bool = False) -> str:
    """Records the run's state, and frees or keeps its servers. Returns a note on how to resume."""
    names, run = ActorNames(plan), plan.config.run
    is_up = placement.actors_named(names.server_actors) or placement.find_actor(names.session)
    keep = not free and run.on_failure == "keep" and bool(is_up) and plan.config.generates and not plan.config.eval.only
    with suppress(OSError):  # A full disk may be why we are here.
        if not keep:
            free_run(names)
            Fence.take(plan.folder.rollouts).release()
    with suppress(OSError):
        writer.update(state=state, error=error)
    return how_to_resume(plan.folder.quoted, run.idle_minutes if keep else None)
