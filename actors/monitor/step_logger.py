"""Formats each step's log line, warns of a growing log-prob gap, and sums up a finished run."""

import statistics
import time
from collections import deque

from tandem.config.schema import Config
from tandem.plan import Plan
from tandem.run import metrics
from tandem.run.metrics import Metrics
from tandem.system.messages import duration

SHOWN = {"reward": "reward {:.3f}", "teacher_kl": "teacher KL {:.3f}", "value_loss": "value loss {:.3f}"}
SHOWN |= {"margin": "margin {:.3f}", "entropy": "entropy {:.3g}", "grad_norm": "grad norm {:.3g}"}
SHOWN |= {"logprob_gap": "log-prob gap {:.1e}"}
TIMED_STEPS, GAP_STEPS, GAP_GROWTH = 20, 5, 3


class StepLogger:
    def __init__(self, config: Config, max_gap: float, *, routes_may_differ: bool = False) -> None:
        self._config, self._max_gap, self._routes_may_differ = config, max_gap, routes_may_differ
        self._ends = deque[float](maxlen=TIMED_STEPS + 1)
        self._gaps, self._usual_gap = deque[float](maxlen=GAP_STEPS), 0.0

    def on_step(self, step: int, values: Metrics) -> list[str]:
        shown = [f"step {step}/{self._config.run.steps}"]
        shown += [f"loss {values['loss']:.3f}"] if "loss" in values and not self._config.generates else []
        shown += [form.format(values[key]) for key, form in SHOWN.items() if key in values]
        shown += ["skipped"] * ("skipped" in values)
        shown += [f"{values['step_seconds']:.1f} s", f"{values['tokens_per_second']:,.0f} tokens/s"]
        if num_left := self._config.run.steps - step:
            shown.append(f"{duration(num_left * self._seconds_per_step(values['step_seconds']))} left")
        return ["  ".join(shown), *self._warn_if_gap_grew(values.get("logprob_gap"))]

    def _seconds_per_step(self, seconds: float) -> float:
        """Averages the time between the ends of recent steps, so that evaluations and checkpoints count."""
        self._ends.append(time.monotonic())
        return (self._ends[-1] - self._ends[0]) / (len(self._ends) - 1) if len(self._ends) > 1 else seconds

    def _warn_if_gap_grew(self, gap: float | None) -> list[str]:
        self._gaps.extend([] if gap is None else [gap])
        if len(self._gaps) < GAP_STEPS or "gap" in self._config.run.mute:
            return []
        now = statistics.median(self._gaps)
        usual = self._usual_gap = self._usual_gap or now
        if now <= max(GAP_GROWTH * usual, self._max_gap / 10):
            return []
        self._usual_gap = now
        return [f"WARNING: The log-prob gap has grown from {usual:.1e} to {now:.1e}. {self._cause_of_gap()}"]

    def _cause_of_gap(self) -> str:
        """Names each part of this run that makes the servers differ from the trainer."""
        rollout, causes = self._config.rollout, []
        if rollout.max_staleness:
            causes.append("The weights move in rollout.max_staleness steps: lower that or optimizer.lr.")
        if rollout.fp8:
            causes.append("The servers' weights are rounded to FP8: try --rollout.fp8 false.")
        if self._routes_may_differ:
            causes.append("The trainer may choose other experts than the servers did: see rollout.replay_routes.")
        remedy = "a lower optimizer.lr" if self._config.algorithm.tis else "--algorithm.tis 2"
        rounding = "Trainer and servers round differently, and a model that grows sharper magnifies that, often before"
        return " ".join([*(causes or [f"{rounding} a collapse. Try {remedy}."]), "Add --resume to the command."])


def final_summary(plan: Plan) -> str:
    folder = plan.folder
    if plan.config.run.preview:
        return f"Finished. The report is {folder.report}."
    if plan.config.eval.only:
        return f"Finished. The figures are in {folder.metrics}, and the responses in {folder.rollouts}/_eval."
    lines, gains = metrics.read(folder.metrics), []
    what, form = ("accuracy", ".1%") if plan.config.algorithm.name != "sft" else ("loss", ".3f")
    for name in plan.config.eval_sets:
        if values := [line[key] for line in lines if (key := metrics.eval_key(name, what)) in line]:
            subject = f"On {name}, {what}" if name else f"Held-out {what}"
            start = (
                "is" if plan.config.algorithm.name == "dpo" else f"went from {values[0]:{form}} to"
            )  # Pairs start tied.
            gains.append(f"{subject} {start} {values[-1]:{form}}.")
    what = "teacher_kl" if plan.config.algorithm.name == "distill" else "reward" if plan.config.generates else "loss"
    if not gains and len(values := [line[what] for line in lines if what in line]) > 1:
        gains.append(f"On the training batches, the {what} went from {values[0]:.3f} to {values[-1]:.3f}.")
    adapter = f" its adapter in {folder.adapter}," * bool(plan.config.lora.rank)
    return (
        f"{' '.join(['Finished.', *gains])}\nThe model is in {folder.hf},{adapter} and the report is {folder.report}."
    )
