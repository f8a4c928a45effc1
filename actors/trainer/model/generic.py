"""A model that has no family: transformers' own module, under Megatron's data parallelism and optimizer."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers
from megatron.core.enums import ModelType
from megatron.core.transformer import TransformerConfig
from torch import Tensor
from torch.nn.functional import linear
from transformers.initialization import no_init_weights

from actors.compute.batched import BatchedModel, stacked
from actors.compute.device import Compute
from actors.trainer.model.base import ModelOptions, RankModel
from actors.trainer.model.logprobs import scores_of
from actors.trainer.model.lora import Adapter, LowRank
from actors.weights.mapping import HeldTensor
from tandem.batch import tree
from tandem.batch.packing import Indices, MicroBatch
from tandem.models.architecture import Architecture
from tandem.planner.parallelism import Parallelism

Piece = tuple[Indices, Tensor]
"""Some of a micro-batch's tokens, and the logits or values at them."""


class GenericModel(RankModel):
    model_type = ModelType.encoder_or_decoder
    pre_process = post_process = True
    share_embeddings_and_output_weights = False  # Megatron asks, to keep a pipeline's two copies equal.

    def __init__(self, model: Architecture, compute: Compute, parallel: Parallelism, options: ModelOptions) -> None:
        super().__init__()
        self.architecture, self.parallel, self.options, self._compute = model, parallel, options, compute
        dtypes = {"params_dtype": compute.dtype, "bf16": compute.dtype == torch.bfloat16}
        self.config = TransformerConfig(
            num_layers=1, hidden_size=1, num_attention_heads=1, calculate_per_token_loss=True, **dtypes
        )
        self.inner = self._build()
        self._batched = BatchedModel(self.inner, compute, options.images)
        attention = self.inner.config._attn_implementation
        self.description = f"Layers: transformers' {model.class_name}. Attention: {attention}."
        self.rules, self.router_loss = options.rules(model), torch.zeros((), device=compute.device)
        if options.is_critic:
            self.value_head = torch.nn.Linear(model.hidden_size, 1, dtype=compute.dtype, device=compute.device)
            self.inner.set_output_embeddings(torch.nn.Identity())
        adapted = {}
        for rule in self.rules:
            if options.lora and ".lora_" not in rule.name and options.lora.parts_of(rule):
                module = self.inner.get_submodule(rule.name.removesuffix(".weight"))
                adapted[module.weight] = LowRank(module, rule, options.lora, parallel)
        tensors = self.inner.state_dict(keep_vars=True) | self.state_dict(keep_vars=True)
        self.held = {rule: HeldTensor(rule, tensors[rule.name]) for rule in self.rules}
        for rule, held in self.held.items():
            held.parameter.requires_grad_(options.trains(rule)).detach().zero_()
        self.adapter = Adapter(options.lora, adapted, list(self.held.values()), options.seed) if options.lora else None

    def set_input_tensor(self, _: object) -> None:
        """Megatron's schedule calls this, and there is no earlier stage."""

    def forward(self, pack: MicroBatch, temperature: float, with_entropy: bool = False) -> Tensor:
        upload, wanted = self._compute.upload, np.zeros(len(pack.tokens), bool)
        wanted[pack.predictors] = True
        places, outputs = zip(*self._pieces(pack, wanted), strict=True)
        rows, output = np.zeros(len(wanted), np.int64), torch.cat(outputs).float()
        rows[np.concatenate(places)] = np.arange(len(output))
        if self.options.is_critic:
            return output[upload(rows[pack.predictors])].T
        logprobs = (output / temperature).log_softmax(dim=1)
        of_entropy = logprobs if self.options.trains_entropy else logprobs.detach()
        entropies = [-torch.linalg.vecdot(of_entropy.exp(), of_entropy)] if with_entropy else []

        def score(predictors: Indices, targets: Indices) -> Tensor:
            at = upload(rows[predictors])
            return torch.stack([logprobs[at, upload(targets)], *(each[at] for each in entropies)])

        return scores_of(score, pack, self._compute)

    def _pieces(self, pack: MicroBatch, wanted: np.ndarray) -> Iterator[Piece]:
        """Feeds what a group's sequences all begin with once, and the rest of each as a row of one batch."""
        groups, alone = defaultdict[int, list[Indices]](list), defaultdict[int, list[Indices]](list)
        for path in tree.paths(pack.positions):
            groups[path[0]].append(path)
        for paths in groups.values():
            if len(paths) == 1:  # Rows of like lengths go together, to waste little on padding.
                alone[len(paths[0]).bit_length()] += paths
                continue
            shared = min(int(np.isin(path, paths[0]).sum()) for path in paths[1:])
            prefix, cache = self._feed(pack, wanted, [paths[0][:shared]], keep=True)
            cache.reorder_cache(self._compute.upload(np.zeros(len(paths), np.int64)))
            yield from (prefix, self._feed(pack, wanted, paths, shared, cache=cache)[0])
        yield from (self._feed(pack, wanted, paths)[0] for paths in alone.values())

    def _feed(
        self, pack: MicroBatch, wanted: np.ndarray, paths: list[Indices], start: int = 0, **how: Any
    ) -> tuple[Piece, Any]:
        """Feeds the sequences from `start` on. They are padded at the end, which needs no mask."""
        tokens = stacked([pack.tokens[path[start:]] for path in paths])
        positions = stacked([self._batched.positions(pack.tokens[path])[..., start:] for path in paths])
        places = stacked([path[start:] + 1 for path in paths]).flatten() - 1
        picked = np.flatnonzero((places >= 0) & wanted[places])
        values: list[Tensor] = []
        pick = partial(self._pick, self._compute.upload(picked), values)
        logits, cache = self._batched(tokens, positions, pick, **how)
        return (places[picked], values[0] if values else logits), cache

    def _pick(self, rows: Tensor, values: list[Tensor], hidden: Tensor) -> Tensor:
        """A critic takes its values here, since the model may go on to scale or cap what its last layer gives."""
        picked = hidden.flatten(0, 1).index_select(0, rows)
        if self.options.is_critic:
            values.append(linear(picked.float(), self.value_head.weight.float(), self.value_head.bias.float()))
        return picked

    def _build(self) -> Any:
        modules = self.architecture.modules
        assert modules
        config, compute = transformers.AutoConfig.for_model(**modules.config), self._compute
        options = {} if compute.grouped_kernel else {"experts_implementation": "eager"}
        with no_init_weights():
            inner = getattr(transformers, self.architecture.class_name)._from_config(
                config, dtype=compute.dtype, **options
            )
        inner.to(compute.device).tie_weights()
        inner.eval().requires_grad_(False)  # That turns dropout off.
        for layer in inner.modules() if self.parallel.recompute else ():
            if isinstance(layer, transformers.GradientCheckpointingLayer):
                layer.forward = partial(_recomputed, layer.forward)
        return inner


def _recomputed(forward: Any, *arguments: Any, **options: Any) -> Any:
    """transformers' own switch for this works only in training mode, which has dropout."""
    call = partial(forward, **options)
    return torch.utils.checkpoint.checkpoint(call, *arguments, use_reentrant=False, preserve_rng_state=False)
