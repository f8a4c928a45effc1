"""Records evaluations, and runs one that has no trainer."""

import time
from contextlib import suppress

from actors.cluster.waiting import Meanwhile
from actors.controller.rollout_client import RolloutClient
from actors.servers.client import ServerClient
from actors.servers.fleet import NeedsWeights
from actors.servers.monitor import Version
from tandem.plan import Plan
from tandem.run.folder import RunWriter
from tandem.run.metrics import Metrics, eval_key
from tandem.system.errors import RunError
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
        culprit = "reward or the agent" if plan.config.rollout.agent else "reward"
        say(f"The {culprit} failed on {count(failures, 'sample')}, left out. See {plan.folder.logs}/session.log.")


def evaluate_alone(plan: Plan, writer: RunWriter, rollout: RolloutClient, meanwhile: Meanwhile) -> None:
    """Our own servers have loaded the model themselves. Someone else's are told to."""
    version = Version(writer.begin_attempt(), 0)
    rollout.start_session(None, meanwhile)
    writer.save_config(plan.config)
    writer.update(state="running")
    arguments = str(version), plan.model_folder if plan.config.rollout.urls else None
    while True:
        ids = [target.id for target in rollout.call("wanting", version, meanwhile=meanwhile)]
        outcome = rollout.call("update", ServerClient.adopt, dict.fromkeys(ids, arguments), meanwhile=meanwhile)
        if isinstance(outcome, str):
            raise RunError(outcome)
        rollout.call("admit", ids, version)
        with suppress(NeedsWeights):  # A server was replaced.
            started, by_set = time.monotonic(), rollout.call("evaluate", 0, meanwhile=meanwhile)
            return record(plan, writer, 0, by_set, time.monotonic() - started)
