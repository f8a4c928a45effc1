"""Records evaluations, and runs one that has no trainer."""

import time
from contextlib import suppress

from actors.cluster.remote import Poll
from actors.controller.rollout_client import RolloutClient
from actors.controller.weight_pusher import RemoteServers
from actors.rollout.session import Session
from actors.rollout.worker import RolloutWorker
from actors.servers import weight_sync
from actors.servers.client import ServerClient
from actors.servers.fleet import Fleet, NeedsWeights
from actors.servers.monitor import WeightVersion
from tandem.plan import Plan
from tandem.run.folder import RunWriter
from tandem.run.metrics import Metrics, eval_key
from tandem.system.messages import count, say


def record(plan: Plan, writer: RunWriter, step: int, by_set: dict[str, Metrics], seconds: float) -> None:
    line = {eval_key(name, key): value for name, each in by_set.items() for key, value in each.items()}
    writer.add_metrics({"step": step, **line, "eval/seconds": seconds})
    for name, values in by_set.items():
        shown = [f"{key} {value:.1%}" for key, value in values.items() if key == "accuracy" or key.startswith("pass@")]
        shown += [f"{key} {values[key]:.3f}" for key in ("reward", "loss") if key in values]
        say(f"{name or 'held out'}{f' at step {step}' * (not plan.config.eval.only)}: {', '.join(shown)}")
        report_failures(plan, values)


def report_failures(plan: Plan, values: Metrics) -> None:
    if failures := values.get("reward_failures"):
        culprit = "reward or the agent" if plan.config.agents else "reward"
        outcome = ", left out" * (plan.config.reward.on_failure is None)
        say(f"The {culprit} failed on {count(failures, 'sample')}{outcome}. See {plan.folder.logs}/session.log.")


def evaluate_alone(plan: Plan, writer: RunWriter, rollout: RolloutClient, poll: Poll) -> None:
    """Evaluates without a trainer. The run's own servers have loaded the model, and external ones are told to."""
    version = WeightVersion(writer.begin_attempt(), 0)
    rollout.start_session(None, poll)
    writer.save_config(plan.users_config or plan.config)
    writer.update(state="running")
    while True:
        servers = RemoteServers(plan, rollout, rollout.call(Session.servers_to_update, version, poll=poll), poll)
        if plan.config.rollout.urls:
            weight_sync.push_folder(plan.model_folder, servers, str(version))
        else:
            servers.call_all(ServerClient.set_version, str(version))
        rollout.call(Fleet.admit, servers.ids, version)
        with suppress(NeedsWeights):  # A server was replaced.
            started, by_set = time.monotonic(), rollout.call(RolloutWorker.evaluate, 0, poll=poll)
            return record(plan, writer, 0, by_set, time.monotonic() - started)
