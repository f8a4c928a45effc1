"""One rank of the trainer: it holds the models, and takes a shard through a training step."""

import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from itertools import chain, pairwise
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from actors.compute.device import Compute
from actors.compute.fusion import main_grad
from actors.trainer import checkpoint
from actors.trainer.accumulation import Accumulation
from actors.trainer.critic import Critic
from actors.trainer.gather import Gather
from actors.trainer.model.base import ModelOptions
from actors.trainer.objective import Objective
from actors.trainer.offload import Offload
from actors.trainer.passes import Passes, without_routes
from actors.trainer.roles import FrozenModel, TrainedModel, build_model
from actors.weights.buckets import Bucket
from tandem.algorithms.advantages import Floats, advantages_with_kl
from tandem.algorithms.presets import Algorithm
from tandem.algorithms.schedule import learning_rate
from tandem.batch.packing import MicroBatch, pack
from tandem.batch.routing import balance_inputs
from tandem.batch.shard import Shard, TrainingShard, UpdateBatch
from tandem.batch.sharder import BatchSharder
from tandem.columns import LOGPROBS, Columns
from tandem.config.algorithm import CriticConfig
from tandem.config.schema import OptimizerConfig
from tandem.images.processor import Images
from tandem.models.adapters.lora import Lora, Variant, adapter_shapes
from tandem.models.architecture import Architecture
from tandem.models.table import tensor_shapes
from tandem.planner.parallelism import Parallelism
from tandem.run.metrics import Metrics
from tandem.sample import Sample
from tandem.system.errors import BadBatch, WrongWeights

PROBE_TOKENS, LARGEST_WEIGHT = 16, 1e6
SUMMED, OF_FIRST_UPDATE = ("trained_samples", "computed_tokens"), ("lr", "logprob_gap")


@dataclass(frozen=True)
class StepSettings:
    algorithm: Algorithm
    temperature: float
    token_budget: int
    skip_zero_advantage: bool
    total_steps: int
    frozen_roles: Sequence[str] = ()
    lora: Lora | None = None
    critic: CriticConfig = field(default_factory=CriticConfig)
    seed: int = 0
    images: Images | None = None
    train_vision: bool = False


class Trainer:
    """Call `start_megatron` first. All ranks make the same calls, each with its replica's shard."""

    def __init__(
        self,
        model: Architecture,
        compute: Compute,
        parallel: Parallelism,
        optimizer: OptimizerConfig,
        step: StepSettings,
        on_progress: Callable[[], None] = lambda: None,
    ) -> None:
        self._compute, self._settings, self._model, algorithm = compute, step, model, step.algorithm
        self._passes = Passes(compute, parallel, step.temperature, on_progress)
        self.frozen = {role: FrozenModel(model, compute, parallel, step.images) for role in step.frozen_roles}
        options = ModelOptions(step.lora, step.seed, images=step.images, train_vision=step.train_vision)
        options = replace(options, trains_entropy=bool(algorithm.entropy))
        self.policy = build_model(model, compute, parallel, options)
        self.trained = {"policy": TrainedModel(self.policy, optimizer, compute)}
        self._critic: Critic | None = None
        if algorithm.has_critic:
            its_own = optimizer.model_copy(
                update={"lr": step.critic.lr, "min_lr": min(optimizer.min_lr, step.critic.lr)}
            )
            values = build_model(model, compute, parallel, replace(options, is_critic=True))
            self.trained["critic"] = TrainedModel(values, its_own, compute)
            self._critic = Critic(self.trained["critic"], step.critic, algorithm, self._passes)
        self.optimizer, self.offload = self.trained["policy"].optimizer, Offload(self.trained.values(), compute.device)
        self._gather, self._dtype = Gather(self.policy), str(compute.dtype).removeprefix("torch.")
        self._replica = parallel_state.get_data_parallel_rank()
        self._sharder = BatchSharder(
            algorithm, model, parallel, step.token_budget, optimizer.updates, step.skip_zero_advantage
        )

    def accumulate(self, part: TrainingShard) -> None:
        """Computes the gradient of some whole groups, for the step that `train` ends with a shard that `continues`."""
        if not part.continues:
            self._early, self._passes.flops = Accumulation(part.denominator), 0
            self.trained["policy"].zero_gradient()
        shard, [update] = self._early.add(part, is_last=False), part.updates
        if update.num_samples:
            batches = [pack(shard, groups, self._model) for groups in update.packing]
            columns, _ = self._columns(shard, [batches], policy_moves=True)
            objective = Objective(self._settings.algorithm, self._compute, shard, columns)
            if self._early.objective:
                objective.include(self._early.objective, 1)
            with (policy := self.trained["policy"]).without_reduction():
                self._passes.gradient(policy, batches, objective, learns=True, entropy=True)
            self._early.objective = objective

    def train(self, batch: TrainingShard | Sequence[Sample], step: int, max_gap: float | None = None) -> Metrics:
        """Runs one step. A run passes the shard that its session made; checks and benchmarks may pass the samples.

        If the log-prob gap is over `max_gap`, it raises WrongWeights and learns nothing.
        """
        shard = batch if isinstance(batch, TrainingShard) else self._sharder.shard(batch)[self._replica]
        algorithm, critic = self._settings.algorithm, self._critic
        if shard.continues:
            shard = self._early.add(shard, is_last=True)
        else:
            self._passes.flops = 0
        is_warming_up = critic is not None and step <= critic.settings.warmup_steps
        micro_batches = [[pack(shard, groups, self._model) for groups in update.packing] for update in shard.updates]
        columns, old = self._columns(shard, micro_batches, policy_moves=not is_warming_up)
        self.offload.wake()
        results = []
        for number, (update, batches) in enumerate(zip(shard.updates, micro_batches, strict=True)):
            learns = update.num_samples > 0 and not is_warming_up
            metrics = self._gradient(shard, columns | old if number and learns else columns, update, batches, learns)
            if number == 0 and max_gap is not None and metrics["logprob_gap"] > max_gap and not algorithm.supervised:
                raise WrongWeights(
                    f"the servers' log-probs are {metrics['logprob_gap']:.3g} from the trainer's, so one holds other "
                    "weights than it was sent. Nothing was learned from them.",
                    untouched=True,
                )
            if not is_warming_up:  # With nothing to learn the gradient is 0, and Adam still steps.
                metrics["grad_norm"], metrics["lr"] = self._update("policy", step, number, untouched=number == 0)
            if critic and update.num_samples:
                metrics |= critic.gradient(shard, columns, batches)
                metrics["critic_grad_norm"], _ = self._update("critic", step, number, untouched=False)
            results.append(metrics | {"trained_samples": update.num_samples, "computed_tokens": update.num_tokens})
        flops = self._passes.sum_over_replicas(np.array([self._passes.flops]))[0].item()
        of_advantages = {name: statistics.fmean(values) for name, values in shard.metrics.items()}
        return _combined(results, algorithm) | of_advantages | {"flops": flops}

    def measure(self, samples: Sequence[Sample], variant: Variant = "on") -> list[float]:
        """Returns each sample's mean log-prob gap to the policy. In SFT, whose log-probs are 0, that is its loss."""

        def gaps(shard: Shard, batches: list[MicroBatch]) -> np.ndarray:
            with self._adapter(variant):
                logprobs = self._passes.column(self.policy, shard, batches)
            return abs(logprobs - shard.columns[LOGPROBS]) / np.repeat(shard.lengths, shard.lengths)

        return self._sum_by_sample(samples, gaps)

    def log_ratios(self, samples: Sequence[Sample]) -> list[float]:
        """Returns the log of each response's probability over its probability in the reference model."""

        def by_token(shard: Shard, batches: list[MicroBatch]) -> Floats:
            return self._passes.column(self.policy, shard, batches) - self._reference(shard, batches)

        return self._sum_by_sample(samples, by_token)

    def has_diverged(self) -> bool:
        """Whether the log-probs are not finite, or a weight is so large that a norm would turn all into zeros."""
        tokens = np.arange(PROBE_TOKENS, dtype=np.int32) % self._model.vocab_size
        weights = (each.detach() for role in self.trained.values() for each in role.model.parameters())
        sizes = torch.stack([torch.linalg.vector_norm(each, math.inf).float() for each in weights])
        too_large = (~(sizes < LARGEST_WEIGHT)).any().float()
        dist.all_reduce(too_large)
        return not math.isfinite(self.measure([Sample.of_tokens(tokens[:1], tokens[1:])])[0]) or bool(too_large)

    def gather(self, bucket: Bucket, out: Tensor | None = None, *, merged: bool = True) -> Tensor:
        """Returns the bytes of a bucket's weights. The ranks of `Parallelism.one_copy`, or all, must call it."""
        adapter = self.policy.adapter
        return self._gather(bucket, self._dtype, out, adapter.merged if adapter and merged else None)

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Gathers the whole weights, under Hugging Face's names, with any adapter merged in."""
        adapter = self.policy.adapter
        return self._gather.whole(tensor_shapes(self._model), self._dtype, adapter.merged if adapter else None)

    def adapter_tensors(self, variant: Variant = "on") -> dict[str, Tensor]:
        """Gathers the adapter onto the CPU, under PEFT's names."""
        assert self._settings.lora
        with self._adapter(variant):
            gathered = self._gather.whole(adapter_shapes(self._model, self._settings.lora), self._dtype)
            return {name: tensor.to("cpu", copy=True) for name, tensor in gathered}

    def gradients(self, role: str = "policy") -> Iterator[tuple[str, Tensor]]:
        """Gathers the last update's gradients, before clipping. It needs an optimizer that is not distributed."""
        gather = self._gather if role == "policy" else Gather(self.trained[role].model)
        return gather.whole(gather.trained_shapes, "float32", lambda held: held.within(main_grad(held.parameter)))

    def begin_save(self, folder: Path, *, copy: bool) -> checkpoint.Saving:
        return checkpoint.Saving(folder, self.trained, copy=copy)

    def load(self, path: Path, *, with_optimizer: bool = True) -> bool:
        return checkpoint.load(path, self.trained, with_optimizer=with_optimizer)

    def _columns(
        self, shard: TrainingShard, micro_batches: list[list[MicroBatch]], *, policy_moves: bool
    ) -> tuple[Columns, Columns]:
        """Runs the forward passes that come before the first update.

        Returns the columns for the loss, and apart from them the old log-probs, which only later updates need.
        """
        algorithm, columns, batches = self._settings.algorithm, dict(shard.columns), list(chain(*micro_batches))
        if algorithm.has_reference:
            columns["reference_logprobs"] = self._reference(shard, batches)
        later = [each for update, each in zip(shard.updates[1:], micro_batches[1:], strict=True) if update.num_samples]
        old, log_ratios = dict[str, np.ndarray](), np.zeros_like(columns[LOGPROBS])
        if algorithm.kl_in_advantage:
            old["old_logprobs"] = self._passes.column(self.policy, shard, batches)
            log_ratios = old["old_logprobs"] - columns["reference_logprobs"]
        elif later and policy_moves and not algorithm.supervised:
            old["old_logprobs"] = self._passes.column(self.policy, shard, list(chain(*later)))
        if self._critic:
            columns |= self._critic.estimate(shard, batches, log_ratios)
        elif shard.advantages is None:
            own = shard.owners, shard.lengths, log_ratios, self._passes.sum_over_replicas, shard.metrics
            columns["advantages"] = advantages_with_kl(shard.scores, algorithm, *own)
        else:
            columns["advantages"] = np.repeat(shard.advantages, shard.lengths)
        return columns, old

    def _reference(self, shard: Shard, batches: list[MicroBatch]) -> Floats:
        if frozen := self.frozen.get("reference"):
            with frozen.on_device() as model:
                return self._passes.column(model, shard, without_routes(batches))
        assert self.policy.adapter
        with self.policy.adapter.variant("off"):
            return self._passes.column(self.policy, shard, without_routes(batches))

    def _gradient(
        self, shard: TrainingShard, columns: Columns, update: UpdateBatch, batches: list[MicroBatch], learns: bool
    ) -> Metrics:
        """Computes the policy's gradient and metrics for one update."""
        algorithm, router_loss = self._settings.algorithm, self.policy.router_loss.zero_()
        if algorithm.router_loss and learns:
            weight = algorithm.router_loss / update.num_sequences
            batches = [
                replace(each, routing=each.routing | balance_inputs(each.positions, weight)) if groups else each
                for each, groups in zip(batches, update.packing, strict=True)
            ]
        objective, policy = Objective(algorithm, self._compute, shard, columns), self.trained["policy"]
        if shard.continues and self._early.objective:
            objective.include(self._early.objective, self._early.correction)
            policy.ddp.scale_gradients(self._early.correction)
        else:
            policy.zero_gradient()
        self._passes.gradient(policy, batches, objective, learns=learns, entropy=True)
        metrics = objective.metrics()
        if algorithm.router_loss:
            dist.all_reduce(router_loss)
            metrics["loss"] += (term := router_loss.item())
            metrics["router_loss"] = term / algorithm.router_loss
        return metrics

    def _update(self, role: str, step: int, number: int, *, untouched: bool) -> tuple[float, float]:
        """Applies a model's gradient. Returns its norm and the learning rate."""
        optimizer = self.trained[role].optimizer
        lr = learning_rate(optimizer.settings, self._settings.total_steps, step, number)
        if not math.isfinite(norm := optimizer.step(lr)):
            whose = "critic's " * (role == "critic")
            raise BadBatch(f"the {whose}gradient's norm is {norm}, so it was not applied.", untouched=untouched)
        return norm, lr

    def _adapter(self, variant: Variant) -> AbstractContextManager[None]:
        return self.policy.adapter.variant(variant) if self.policy.adapter else nullcontext()

    def _sum_by_sample(
        self, samples: Sequence[Sample], by_token: Callable[[Shard, list[MicroBatch]], np.ndarray]
    ) -> list[float]:
        if not samples:
            return []
        shard, packing = self._sharder.shard_for_scoring(samples, self._replica)
        values, sums = by_token(shard, [pack(shard, groups, self._model) for groups in packing]), np.zeros(len(samples))
        sums[shard.numbers] = [values[start:end].sum() for start, end in pairwise(shard.column_bounds)]
        return self._passes.sum_over_replicas(sums).tolist()


def _combined(updates: list[Metrics], algorithm: Algorithm) -> Metrics:
    """Returns a step's metrics from those of its updates, without those that mean nothing in this algorithm."""
    applies = {
        "logprob_gap": not algorithm.supervised,
        "clipped": len(updates) > 1 and not algorithm.supervised,
        "kl": algorithm.kl,
        "masked": algorithm.token_mask or algorithm.sequence_mask,
        "teacher_kl": algorithm.distill,
    }
    combined: Metrics = {}
    for key in (key for key in dict.fromkeys(chain(*updates)) if applies.get(key, True)):
        values = [each[key] for each in updates if key in each]
        combined[key] = (
            sum(values) if key in SUMMED else values[0] if key in OF_FIRST_UPDATE else statistics.fmean(values)
        )
    return combined
