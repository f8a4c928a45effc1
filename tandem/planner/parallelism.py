"""How the trainer's ranks divide a model, and which divisions a model allows."""

import math
from dataclasses import dataclass
from itertools import accumulate

from tandem.models.architecture import Architecture
from tandem.system.messages import count


@dataclass(frozen=True)
class Parallelism:
    """The parallel sizes. Ranks are ordered by `tp`, then `cp`, `dp` and `pp`. `ep` regroups the ranks of a stage."""

    tp: int = 1
    pp: int = 1
    cp: int = 1
    ep: int = 1
    dp: int = 1
    sequence_parallel: bool = False
    stage_layers: tuple[int, ...] = ()
    """The number of layers in each pipeline stage. If it is empty, the stages are as even as possible."""
    distributed_optimizer: bool = False
    recompute: bool = False
    offload_optimizer: bool = False

    @property
    def stage_size(self) -> int:
        return self.tp * self.cp * self.dp

    @property
    def num_ranks(self) -> int:
        return self.stage_size * self.pp

    @property
    def copies(self) -> list[list[int]]:
        """Divides the ranks into the smallest groups of neighbours that each hold a whole copy of the model."""
        size, stages = math.lcm(self.tp, self.ep), range(0, self.num_ranks, self.stage_size)
        return [
            [stage + rank for stage in stages for rank in range(first, first + size)]
            for first in range(0, self.stage_size, size)
        ]

    @property
    def one_copy(self) -> list[int]:
        return self.copies[0]

    def has_replicas(self, model: Architecture) -> bool:
        """Whether several ranks hold the same weights, and so must reduce their gradients."""
        return self.dp * self.cp > 1 or (model.experts is not None and self.tp > self.ep)

    def shares_prefix(self, model: Architecture) -> bool:
        """transformers' module shares a prefix through its cache, which it drops when it recomputes."""
        return model.shares_prefix and not (model.is_generic and self.recompute)

    def replica_of(self, rank: int) -> int:
        """The data-parallel rank of a global rank."""
        return rank // (self.tp * self.cp) % self.dp

    def stages(self, num_layers: int) -> list[range]:
        """The layers of each stage. If they don't divide evenly, the last stage gets fewer, and then the first."""
        even, rest = divmod(num_layers, self.pp)
        longer = [*range(1, self.pp - 1), 0][:rest]
        sizes = self.stage_layers or [even + (stage in longer) for stage in range(self.pp)]
        return [range(end - size, end) for size, end in zip(sizes, accumulate(sizes), strict=True)]

    def problem(self, model: Architecture) -> str | None:
        """Says why these sizes can't train the model, or returns None if they can."""
        experts, tp, pp, ep = model.experts, self.tp, self.pp, self.ep
        if model.is_generic and (given := [name for name in ("tp", "pp", "cp", "ep") if getattr(self, name) > 1]):
            return (
                f"trainer.{given[0]} needs a model of one of Tandem's families. This one trains through transformers' "
                f"module, with data parallelism only, since {model.generic_because}"
            )
        if self.cp > 1 and model.is_recurrent:
            return "trainer.cp can't split Gated DeltaNet's layers, whose state passes through the tokens in order"
        if undivided := [what for what, size in _split_by_tp(model, tp).items() if size % tp]:
            return f"trainer.tp is {tp}, which doesn't divide the model's {undivided[0]}"
        needs = [kind.needs_sequence_parallel for kind in model.kinds if kind.needs_sequence_parallel]
        if tp > 1 and needs and not self.sequence_parallel:
            return f"with {needs[0]}, trainer.tp needs trainer.sequence_parallel"
        if pp > model.num_layers:
            return f"trainer.pp is {pp}, but the model has {count(model.num_layers, 'layer')}"
        if self.stage_layers and (len(self.stage_layers), sum(self.stage_layers)) != (pp, model.num_layers):
            numbers = count(pp, "number")
            return f"trainer.stage_layers should be {numbers} (trainer.pp), with a sum of {model.num_layers}"
        if ep > 1 and not experts:
            return f"trainer.ep is {ep}, but the model has no experts"
        if experts and (model.hidden_size % 8 or experts.ffn_size % 8):
            sizes = f"{model.hidden_size} and {experts.ffn_size}"
            return f"torch's grouped product needs a hidden size and an expert size that 8 divides, not {sizes}"
        if experts and experts.number % ep:
            return f"trainer.ep is {ep}, which doesn't divide the model's {experts.number} experts"
        if self.stage_size % ep:
            return f"trainer.ep is {ep}, which doesn't divide a stage's {count(self.stage_size, 'rank')} (tp x cp x dp)"
        return None

    def flags(self) -> str:
        sizes = [f"--trainer.{name} {size}" for name in ("tp", "pp", "cp", "ep") if (size := getattr(self, name)) > 1]
        switches = [f"--trainer.{name}" for name in ("recompute", "offload_optimizer") if getattr(self, name)]
        return " ".join([*sizes, f"--trainer.dp {self.dp}", *switches])


def server_problem(model: Architecture, size: int) -> str | None:
    """Says why SGLang can't serve the model on `size` GPUs. It pads the vocabulary to 64."""
    sizes = _split_by_tp(model, size) | {"padded vocabulary": 64}
    if model.experts:
        sizes[f"experts of size {model.experts.ffn_size}"] = model.experts.ffn_size
    undivided = [what for what, each in sizes.items() if each % size]
    return f"rollout.tp is {size}, which doesn't divide the model's {undivided[0]}" if undivided else None


def _split_by_tp(model: Architecture, tp: int) -> dict[str, int]:
    """The sizes that `tp` must divide. If it is a multiple of the key-value heads, several ranks use each head."""
    sizes = {count(model.num_heads, "head"): model.num_heads}
    keys = model.num_kv_heads if tp % model.num_kv_heads else 2 * model.num_kv_heads * model.head_size
    sizes[count(model.num_kv_heads, "key-value head")] = keys
    return sizes | {what: size for kind in model.kinds for what, size in kind.tp_sizes(model).items()}
