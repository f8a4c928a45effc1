"""One attempt at a run: it brings up trainer and rollout, joins them, and records what happens."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import ray

from actors import placement
from actors.placement import Names, results
from actors.rollout.serving import Rollout
from actors.rollout.warden import Warden, free_run
from actors.trainer.ranks import Ranks
from tandem.messages import copy_to, count, say
from tandem.plan import Plan
from tandem.run import metrics
from tandem.run.journal import Journal


class Job:
    def __init__(self, plan: Plan, attempt: int) -> None:
        self.config, self.folder = plan.config, plan.folder
        self._attempt, self._timeout = attempt, plan.config.rollout.timeout_seconds

        self.rollout = rollout = Rollout(plan)
        rollout.drop_unfit_servers()
        trainer_group, server_group = placement.reserve(plan)
        self.trainer = Ranks(plan, trainer_group)
        rollout.start_servers(server_group)
        rollout.drain()
        journal = Journal(self.folder.rollouts)
        if self.folder.record().get("learning") != plan.learning:
            journal.set_aside(self.trainer.step, attempt)
        self.folder.save_config(plan.config)
        self.folder.update(learning=plan.learning, step=self.trainer.step)
        self._journalled = min(journal.last_step, self.config.run.steps)
        if attempt > 1 and self._journalled:
            replayed = count(max(0, self._journalled - self.trainer.step), "step")
            say(f"Resuming after step {self.trainer.step}, with {replayed} to retrain from the journal.")

        session_pid = rollout.start_session()
        trainer_pids = self.trainer.settle()
        [self._link] = results([self.trainer.first.offer_link.remote()], "opening the weights' link", self._timeout)
        calls = [side.join.remote(self._link) for side in (self.trainer.first, rollout.session)]
        results(calls, "linking trainer and servers", self._timeout)
        servers = [{"url": server.url, "pid": server.pid} for server in rollout.servers]
        self.folder.update(state="running", session_pid=session_pid, trainer_pids=trainer_pids, servers=servers)

    @property
    def caught_up(self) -> bool:
        """False while the journal already has the next batch, which then needs no weights on the servers."""
        return self.trainer.step >= self._journalled

    def sync_weights(self) -> None:
        receiving = self.rollout.session.receive_weights.remote(self._link, self._attempt, self.trainer.step)
        results([receiving, self.trainer.first.send_weights.remote()], "sending weights", self._timeout)

    def due(self, every: int) -> bool:
        """Every so many steps, and at the last one."""
        step = self.trainer.step
        return step == self.config.run.steps or (every > 0 and step % every == 0)

    def record_step(self, values: metrics.Metrics) -> None:
        step = self.trainer.step
        metrics.append(self.folder.metrics, {"step": step, **values, "attempt": self._attempt})
        self.folder.update(step=step)
        say(
            f"step {step}/{self.config.run.steps}  reward {values['reward']:.3f}  grad norm {values['grad_norm']:.3g}"
            f"  log-prob gap {values['logprob_gap']:.1e}  {values['step_seconds']:.1f} s"
        )
        self._report_failures(values)

    def evaluate(self) -> None:
        if self.config.data.eval:
            values, step = self.rollout.evaluate(), self.trainer.step
            line = {f"eval/{name}": value for name, value in values.items()}
            metrics.append(self.folder.metrics, {"step": step, **line, "attempt": self._attempt})
            say(f"held out at step {step}: accuracy {values['accuracy']:.1%}, reward {values['reward']:.3f}")
            self._report_failures(values)

    def _report_failures(self, values: metrics.Metrics) -> None:
        if failures := values["reward_failures"]:
            say(f"The reward failed on {count(failures, 'sample')}, left out. See {self.folder.logs / 'session.log'}.")


@contextmanager
def running(plan: Plan) -> Iterator[Job]:
    """Success frees everything. Failure leaves the servers and the session for the next attempt."""
    folder, run, names = plan.folder, plan.config.run, Names.of(plan)
    with placement.owning(plan):
        attempt = folder.begin_attempt()
        copy_to(folder.logs / "job.log")
        say(f"Attempt {attempt}: starting the trainer and the servers. Their logs are in {folder.logs}.")
        detached = {"name": names.warden, "lifetime": "detached", "get_if_exists": True, "max_restarts": -1}
        ray.remote(Warden).options(**detached, **placement.options(plan)).remote(names, run).set_patience.remote(run)
        try:
            yield Job(plan, attempt)
        except BaseException as error:
            with suppress(OSError):  # A full disk may be why we are here.
                folder.update(state="stopped" if isinstance(error, SystemExit | KeyboardInterrupt) else "failed")
            if run.on_failure == "keep" and placement.find_actor(names.keeper(0)):
                error.add_note(f"The servers stay up for {count(run.idle_minutes, 'minute')}, for the next attempt.")
            else:
                free_run(names)
            raise
        free_run(names)
        folder.update(state="finished")
    accuracies = [line["eval/accuracy"] for line in metrics.read(folder.metrics) if "eval/accuracy" in line]
    gain = f" Held-out accuracy went from {accuracies[0]:.1%} to {accuracies[-1]:.1%}." if accuracies else ""
    say(f"Finished.{gain} The model is in {folder.hf}.")
