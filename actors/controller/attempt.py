"""One attempt at a run: a fresh trainer together with the session. `train.py` is written against this class."""

import statistics
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from typing import NoReturn

from actors.cluster.remote import R
from actors.controller import evaluation
from actors.controller.recovery import SkippedSteps, SpikeDetector
from actors.controller.rollout_client import Batch, RolloutClient
from actors.controller.stopping import Stop, Stopper
from actors.controller.trainer_group import TrainerGroup, TrainerLost
from actors.controller.weight_pusher import WeightPusher
from actors.monitor.alerts import Alerts
from actors.monitor.step_logger import StepLogger
from actors.monitor.step_timer import StepTimer, rates
from actors.rollout.session import Handover, Session
from actors.rollout.worker import RolloutWorker
from actors.servers.fleet import Fleet, NeedsWeights
from actors.servers.monitor import WeightVersion
from tandem.algorithms.presets import Algorithm
from tandem.batch.statistics import preference_metrics
from tandem.plan import Plan
from tandem.run import batch_files, changes, trace
from tandem.run.folder import RunWriter
from tandem.run.metrics import Metrics, Stopwatch
from tandem.system.errors import BadBatch, Diverged, RunError, WrongWeights
from tandem.system.messages import Recovery, count, say

StartTrainer = Callable[[int], TrainerGroup]
"""Starts the ranks of the attempt with that number."""


class NodeReturned(Exception):
    """Ends an attempt that has fewer replicas than the cluster has room for again. Its last step is saved."""


class Attempt:
    """A context manager. On a stop or a RunError it saves a checkpoint if it can, and it always ends the ranks."""

    def __init__(
        self,
        plan: Plan,
        writer: RunWriter,
        stopper: Stopper,
        alerts: Alerts,
        rollout: RolloutClient,
        start_trainer: StartTrainer,
    ) -> None:
        self.config, self._plan = plan.config, plan
        self._writer, self._stopper, self._alerts, self._rollout = writer, stopper, alerts, rollout
        self._skipped = SkippedSteps(plan.config, writer)
        self._attempt = writer.begin_attempt()
        routes_may_differ = bool(plan.architecture.experts) and not plan.layout.replays_routes
        self._logger = StepLogger(plan.config, plan.max_logprob_gap, routes_may_differ=routes_may_differ)
        say(f"Attempt {self._attempt}: starting the trainer{' and the servers' * plan.config.generates}...")
        self.trainer = start_trainer(self._attempt)
        self._pusher = WeightPusher(plan, self.trainer, rollout, self._poll)
        self._timer = StepTimer(plan, writer.fence, lambda: rollout.call(Fleet.busy_seconds))
        self._longest_update = 0.0

    def __enter__(self) -> "Attempt":
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        try:
            if isinstance(error, Stop):
                say(f"Stopping, because {error}.")
                self._save_before_leaving()
            elif isinstance(error, RunError) and self._writer.fence.held:
                try:
                    self._save_before_leaving()
                except Diverged as cause:  # The divergence is what made the servers or the batch fail.
                    raise cause from None
                except (RunError, OSError):  # The first error is the one to show.
                    pass
        finally:
            self.trainer.end()

    def start(self) -> None:
        """Loads the newest state, and starts the session."""
        plan, writer = self._plan, self._writer
        # A start from the disk may take another course than the checkpoint in memory did, so it disowns that one.
        lineage, last_step = writer.record.get("lineage", ""), writer.record.get("step", 0)
        if not (in_memory := self.trainer.choose_checkpoint(lineage, last_step, self._stopper.check)):
            writer.update(lineage=uuid.uuid4().hex)
        if not plan.layout.colocated:
            self.trainer.load()
        step = self.trainer.step
        last_valid = changes.last_valid_batch(writer.record, plan.learning, step, self.config.public)
        self._rollout.start_session(last_valid, self._stopper.check)
        if last_valid is not None:
            self._skipped.forget_after(step)
        since = writer.record.get("learning_since", 0) if last_valid is None else step
        writer.save_config(given := plan.users_config or plan.config)
        writer.update(learning=plan.learning, learning_since=since, setup=changes.setup_of(given), step=step)
        ahead = min(batch_files.last_step(plan.folder.rollouts), self.config.run.steps) - step
        if in_memory:
            say(f"Resuming after step {step}, from the checkpoint in memory.")
        elif not self.trainer.is_at_start or ahead > 0:
            say(f"Resuming after step {step}, with {count(max(0, ahead), 'step')} to retrain from the journal.")
        self._first_step, self._spikes = step, SpikeDetector(plan, since)
        if plan.layout.colocated:  # The servers finish their batch first, and then free the GPUs.
            self._rollout.call(Session.sleep, poll=self._stopper.check)
            self.trainer.load()
        self.trainer.wait(self._stopper.check)
        writer.update(state="running", model_folder=str(plan.model_folder), chat=asdict(plan.chat))

    @property
    def replaying(self) -> bool:
        """Whether this step is being retrained: the newest batch that its weights may sample is done or under way."""
        step = self.trainer.step + 1 + self.config.rollout.max_staleness
        return step <= self.config.run.steps and self._rollout.call(Session.has_begun, step, poll=self._poll)

    def due(self, every: int) -> bool:
        """Whether the current step is a multiple of `every`, or the last one."""
        step = self.trainer.step
        return step == self.config.run.steps or (every > 0 and step % every == 0)

    def next_batch(self) -> Batch:
        self._check_stop()
        if self.trainer.can_grow():
            self.trainer.save(wait=True)
            raise NodeReturned
        if self.trainer.step > self._first_step:
            self.trainer.start_standbys()
        self._timer.begin_step()
        return self._with_weights(partial(self._wait_for_batch, {}))

    def train_on(self, batch: Batch) -> Metrics:
        self._check_stop()
        step, started = self.trainer.step + 1, time.monotonic()
        if self._plan.layout.colocated:
            self._rollout.call(Session.sleep, poll=self.trainer.poll)
        if step in self._skipped:
            return self._skip(batch)
        if spike := self._spikes.find(step, batch.metrics):
            self._undo_sampling_weights(step, spike)
        is_ahead = self.config.rollout.max_staleness and self._pusher.admitted
        handover = Handover(self.trainer.position, self._pusher.admitted) if is_ahead else None
        try:
            metrics = self.trainer.train(batch.shards, batch.cursors, lambda: self._rollout.poll(handover))
            if spike := self._spikes.find(step, metrics):
                self.trainer.discard_after(step - 1)
                raise BadBatch(spike)
        except WrongWeights as error:
            self._rollout.call(Session.discard, step)
            advice = "The batch is set aside. If such a gap is expected, raise trainer.max_logprob_gap."
            raise WrongWeights(f"Step {step}: {error} {advice}") from None
        except BadBatch as error:
            return self._skip_bad_batch(batch, step, error)
        self._longest_update = max(self._longest_update, time.monotonic() - started)
        return metrics

    def sync_weights(self) -> None:
        if self.config.generates and not self.replaying:
            self._push()

    def save(self) -> None:
        """Keeps a checkpoint of this step in memory, and begins one on disk if that is due."""
        if not (is_last := self.trainer.step == self.config.run.steps):
            self.trainer.save_in_memory(self._writer.record["lineage"])
        if self.due(self.config.checkpoint.every):
            self.trainer.save(wait=is_last)

    def evaluate(self) -> None:
        step = self.trainer.step
        if not self.config.eval_sets or (self.config.generates and self.replaying):
            return
        started = time.monotonic()
        say(f"Evaluating step {step}...")
        if self.config.generates:
            by_set = self._with_weights(lambda: self._rollout.call(RolloutWorker.evaluate, step, poll=self._poll))
        else:
            by_set = {name: self._held_out_loss(name) for name in self.config.eval_sets}
        evaluation.record(self._plan, self._writer, step, by_set, time.monotonic() - started)

    @contextmanager
    def recording(self, values: Metrics, timed: Stopwatch) -> Iterator[None]:
        """Logs the step's metrics after the block, even if the block raises, since the step may still be saved."""
        try:
            yield
            values = values | self._timer.server_idle()
        finally:
            values = values | timed.read()
            self._record_step(values | rates(values))
        self._timer.write_trace(self.trainer.step, lambda since: self._rollout.call(RolloutWorker.trace_events, since))

    def export(self) -> None:
        if not self.config.run.preview:
            say("Writing the model...")
            self.trainer.export()

    def _wait_for_batch(self, taken: dict[int, int]) -> Batch:
        """Meanwhile the trainer computes the gradient of the groups that have finished, if the run overlaps."""
        asking = self.trainer.position, self._plan.layout, taken, self._poll
        while self._plan.layout.overlaps and self.trainer.step + 1 not in self._skipped:
            groups, shards = self._rollout.early_part(*asking)
            if not groups:
                break
            with trace.span("train early"):
                self.trainer.accumulate(shards)
            taken |= groups
        return self._rollout.batch(*asking)

    def _skip(self, batch: Batch) -> Metrics:
        self.trainer.skip(batch.cursors)
        return {"skipped": 1}

    def _skip_bad_batch(self, batch: Batch, step: int, error: BadBatch) -> Metrics:
        if error.untouched:  # The batch is not to blame if the weights were broken before it.
            self.trainer.check_weights()
        self._skipped.add([step], f"Step {step}: {error}")
        problem = f"Step {step}: {error} The batch is skipped."
        if not error.untouched:
            raise TrainerLost(f"{problem} Its updates are undone.") from None
        self._alerts.notify(Recovery(problem))
        return self._skip(batch)

    def _undo_sampling_weights(self, step: int, spike: str) -> NoReturn:
        """Goes back to before each step whose weights may have sampled this batch, and skips those steps."""
        good, problem = max(0, step - 2 - self.config.rollout.max_staleness), f"Step {step}: {spike}"
        self._writer.update(lineage="")
        self.trainer.discard_after(good)
        self._rollout.call(Session.discard, step)
        self._skipped.add(range(good + 1, step), problem)
        raise TrainerLost(f"{problem} The updates since step {good} are undone, and their batches are skipped.")

    def _record_step(self, values: Metrics) -> None:
        step = self.trainer.step
        if faults := self._alerts.on_step(step):
            values = values | {"recoveries": len(faults)}
            self._writer.note_faults(step, faults)
        self._writer.add_metrics({"step": step, **values})
        self._writer.update(step=step)
        self._spikes.add(step, values)
        say("\n".join(self._logger.on_step(step, values)))
        evaluation.report_failures(self._plan, values)

    def _held_out_loss(self, name: str) -> Metrics:
        samples, values = self._rollout.call(RolloutWorker.held_out, name, poll=self._poll)
        if self.config.algorithm.name == "dpo":
            beta = Algorithm.of(self.config.algorithm, 1).beta
            return preference_metrics(self.trainer.log_ratios(samples), beta) | values
        loss = statistics.fmean(self.trainer.measure(samples), [each.num_trained for each in samples])
        return {"loss": loss} | values

    def _with_weights(self, ask: Callable[[], R]) -> R:
        """Calls `ask`, and pushes weights whenever a replaced server needs them, without waiting for the next step."""
        while True:
            try:
                return ask()
            except NeedsWeights:
                if self.trainer.intact:
                    self.trainer.check_weights()
                self._push()

    def _push(self) -> None:
        self._writer.fence.check()
        if self._plan.layout.colocated:
            self.trainer.sleep()
        self._pusher.push(WeightVersion(self._attempt, self.trainer.step))

    def _poll(self) -> None:
        self.trainer.poll()
        self._check_stop()

    def _check_stop(self) -> None:
        self._stopper.check(seconds_needed=1.5 * (self._longest_update + self.trainer.save_seconds))

    def _save_before_leaving(self) -> None:
        if self.trainer.intact:
            self.trainer.save(wait=True)
            if self.trainer.step:
                self._writer.update(step=self.trainer.step)
                say(f"The checkpoint of step {self.trainer.step} is saved.")
