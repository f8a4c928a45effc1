"""Megatron's GPTModel, built from a Hugging Face config and run on packs."""

import re
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from actors.device import Compute
from actors.trainer import specs, workarounds
from actors.trainer.attention import PackParams, kernel_for
from actors.trainer.functions import Logprobs
from actors.trainer.layers import Router
from actors.trainer.packing import Pack
from actors.weights.mapping import Held
from tandem.memory import LOGITS_PER_CHUNK
from tandem.models.architecture import Architecture
from tandem.models.table import Rule, padded_vocabulary, rules
from tandem.parallelism import Parallelism

EXPERT = re.compile(r"mlp\.experts\.(?:local_experts\.(\d+)\.)?(linear_fc\d\.weight)(\d*)")
"""An expert's number comes last in a grouped GEMM."""


def start_megatron(compute: Compute, parallel: Parallelism) -> None:
    """Call it once torch.distributed is initialized."""
    if not compute.on_gpu:
        from actors.trainer import cpu_adapter

        cpu_adapter.install()
        cpu_adapter.share_lone_groups()
    workarounds.norm_at_once()
    workarounds.admit_missing_transformer_engine()
    parallel_state.initialize_model_parallel(
        tensor_model_parallel_size=parallel.tp,
        pipeline_model_parallel_size=parallel.pp,
        context_parallel_size=parallel.cp,
        expert_model_parallel_size=parallel.ep,
        expert_tensor_parallel_size=1,
    )
    tensor_parallel.model_parallel_cuda_manual_seed(0)  # Nothing is random, but its layers ask for a generator.


class Policy(GPTModel):
    """Its weights are zero: load a checkpoint."""

    def __init__(self, model: Architecture, compute: Compute, parallel: Parallelism) -> None:
        config = specs.transformer_config(model, compute, parallel)
        super().__init__(
            config,
            specs.block_spec(config, model, compute),
            vocab_size=padded_vocabulary(model, parallel.tp),
            max_sequence_length=model.context_length,
            pre_process=parallel_state.is_pipeline_first_stage(),
            post_process=parallel_state.is_pipeline_last_stage(),
            share_embeddings_and_output_weights=model.tied_embeddings,
            position_embedding_type="none",  # `forward` gives the layers their angles.
        )
        self.architecture, self.parallel, self._compute = model, parallel, compute
        for mlp in (layer.mlp for layer in self.decoder.layers if hasattr(layer.mlp, "router")):
            assert model.experts
            mlp.router = Router(model.experts, mlp.router.weight)
        self.to(compute.device)
        self._frequencies = _frequencies(model).to(compute.device)
        self._stages = parallel.stages(model.num_layers)
        self.held = {held.rule: held for held in self._hold()}

    def forward(self, pack: Pack, temperature: float, with_entropy: bool = False) -> Tensor:
        """Float32 [1 or 2, trained]: log-probs, and entropies. An earlier stage returns what the next one takes."""
        tokens, positions, compute = self._here(pack.tokens), self._here(pack.positions), self._compute
        # GPTModel.forward would ignore the positions, and compute logits for every token.
        angles = torch.outer(positions.float(), self._frequencies).repeat(1, 2)[:, None, None]
        kernel = kernel_for(pack.spans, self.architecture.attention_scale, compute)
        by_us = not (self.architecture.latent or compute.transformer_engine)
        turns = (angles.cos().to(compute.dtype), angles.sin().to(compute.dtype)) if by_us else None
        hidden = self.decoder(
            hidden_states=self.embedding(input_ids=tokens[None], position_ids=None) if self.pre_process else None,
            attention_mask=None,
            rotary_pos_emb=None if by_us or self.architecture.latent else angles,
            packed_seq_params=PackParams(qkv_format="sbhd", kernel=kernel, angles=angles, turns=turns),
        )
        if not self.post_process:
            return hidden
        # Either way, the backward pass adds up what each rank's share of the vocabulary contributes.
        if self.parallel.sequence_parallel:
            hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden)
        else:
            hidden = tensor_parallel.copy_to_tensor_model_parallel_region(hidden)
        return self._in_chunks(hidden.squeeze(1), pack, partial(self._score, temperature, with_entropy))

    def stage_of(self, rule: Rule) -> int:
        if rule.layer is None:
            return 0 if rule.name.startswith("embedding") else len(self._stages) - 1
        return next(stage for stage, layers in enumerate(self._stages) if rule.layer in layers)

    def is_original(self, held: Held) -> bool:
        """Not the last stage's copy of a tied embedding, nor a copy of what tensor-parallel rank 0 has."""
        own = held.num_shards > 1 or held.rule.expert is not None or not parallel_state.get_tensor_model_parallel_rank()
        return own and self.stage_of(held.rule) == parallel_state.get_pipeline_model_parallel_rank()

    def _in_chunks(self, hidden: Tensor, pack: Pack, score: Callable[[Tensor, Tensor, Tensor], Tensor]) -> Tensor:
        """Only the last chunk keeps its logits. The backward pass needs those first, and computes the others again."""
        used, rows = np.unique(pack.predictors, return_inverse=True)  # Responses that begin alike share logits.
        if self.parallel.tp > 1:  # Megatron's cross-entropy wants a row for each target.
            used, rows = pack.predictors, np.arange(len(rows))
        size, order = max(1, LOGITS_PER_CHUNK * self.parallel.tp // self.vocab_size), rows.argsort(kind="stable")
        bounds = rows[order].searchsorted(np.arange(size, len(used), size)).tolist()
        picks = (self._here(each[order]).tensor_split(bounds) for each in (rows % size, pack.targets))
        *earlier, last = zip(hidden.index_select(0, self._here(used)).split(size), *picks, strict=True)
        scores = torch.cat([*(checkpoint(score, *each, use_reentrant=False) for each in earlier), score(*last)], dim=1)
        return scores.index_select(1, self._here(order.argsort()))

    def _here(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self._compute.device)

    def _score(self, temperature: float, with_entropy: bool, hidden: Tensor, rows: Tensor, targets: Tensor) -> Tensor:
        tied = self.share_embeddings_and_output_weights
        weight = self.shared_embedding_or_output_weight() if tied else self.output_layer.weight
        logits = torch.nn.functional.linear(hidden, weight).float()
        logits = logits if temperature == 1 else logits / temperature
        num_real = self.architecture.vocab_size - len(weight) * parallel_state.get_tensor_model_parallel_rank()
        if num_real < len(weight):
            with torch.no_grad():  # With no probability, the padding gets no gradient either.
                logits[:, max(0, num_real) :] = -torch.inf
        entropy = [_entropy(logits, max(0, num_real))[rows]] if with_entropy else []  # Megatron overwrites the logits.
        if self.parallel.tp > 1:
            return torch.stack([-tensor_parallel.vocab_parallel_cross_entropy(logits, targets), *entropy])
        return torch.stack([Logprobs.apply(logits, rows, targets), *entropy])

    def _hold(self) -> list[Held]:
        """Finds each tensor's rule, and tells Megatron how it is shared, which it only notes as it initializes one."""
        table = {(each.layer, each.expert, name): each for each in rules(self.architecture) for name in each.spellings}
        table.setdefault((None, None, "output_layer.weight"), rules(self.architecture)[0])
        biases = [each for each in self.named_buffers() if each[0].endswith("expert_bias")]
        found = []
        for name, tensor in (*self.named_parameters(), *biases):
            rule = table[self._address(name)]
            sharded = self.parallel.tp > 1 and rule.split is not None
            shard = (parallel_state.get_tensor_model_parallel_rank(), self.parallel.tp) if sharded else (0, 1)
            found.append(Held(rule, tensor, *shard))
            is_unique = sharded or rule.expert is not None
            vars(tensor).update(
                tensor_model_parallel=is_unique,  # Or the gradient's norm would be that of one shard.
                sequence_parallel=self.parallel.sequence_parallel and not is_unique,
                allreduce=rule.expert is None,  # Or without EP, an expert's copies on TP ranks would drift apart.
            )
            tensor.detach().zero_()
        return found

    def _address(self, name: str) -> tuple[int | None, int | None, str]:
        """A rank numbers its layers and experts from 0. These are the model's numbers, and the name within."""
        if not (in_layer := re.fullmatch(r"decoder\.layers\.(\d+)\.(.*)", name)):
            return None, None, name
        layer = self.decoder.layers[int(in_layer[1])]
        if not (expert := EXPERT.fullmatch(in_layer[2])):
            return layer.layer_number - 1, None, in_layer[2]
        number = layer.mlp.local_expert_indices[int(expert[1] or expert[3])]
        return layer.layer_number - 1, number, f"mlp.experts.experts.{expert[2]}"


def _entropy(logits: Tensor, num_real: int) -> Tensor:
    """Over the whole vocabulary, of which each tensor-parallel rank has a share."""
    largest = logits.detach().amax(dim=1, keepdim=True)
    torch.distributed.all_reduce(
        largest, torch.distributed.ReduceOp.MAX, parallel_state.get_tensor_model_parallel_group()
    )
    shifted = logits[:, :num_real] - largest
    odds = shifted.exp()
    sums = torch.stack([odds.sum(dim=1), (odds * shifted).sum(dim=1)])
    total, weighted = tensor_parallel.reduce_from_tensor_model_parallel_region(sums)
    return total.log() - weighted / total


def _frequencies(model: Architecture) -> Tensor:
    """In float32 as the servers compute them: at a late position, the last bit shows in the angle."""
    size = model.latent.rope_size if model.latent else model.head_size
    return 1 / model.rope.base ** (torch.arange(0, size, 2) / size) * torch.tensor(model.rope.slowing(size)).float()
