"""Megatron's GPTModel, built from an Architecture, with a forward pass over packed micro-batches."""

import re
from functools import partial
from typing import Any

import numpy as np
import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from torch import Tensor
from torch.nn.functional import linear

from actors.compute.device import Compute
from actors.trainer.model import specs, vision
from actors.trainer.model.attention.kernels import Kernels
from actors.trainer.model.attention.layers import PackParams
from actors.trainer.model.attention.recurrence import Recurrence
from actors.trainer.model.base import ModelOptions, RankModel
from actors.trainer.model.experts import GroupedLinear, MixtureOfExperts
from actors.trainer.model.logprobs import OutputHead, scores_of
from actors.trainer.model.lora import Adapter, LowRank
from actors.trainer.model.router import Balance
from actors.weights.mapping import HeldTensor
from tandem.batch.packing import Mask, MicroBatch
from tandem.batch.routing import BALANCE_WEIGHT, SEQUENCE
from tandem.columns import ROUTES
from tandem.models.adapters.lora import Lora
from tandem.models.architecture import Architecture
from tandem.models.layers.attention import Attention
from tandem.models.layers.gated_delta import GatedDeltaNet
from tandem.models.table import padded_vocabulary
from tandem.planner.parallelism import Parallelism


class PackedGPT(RankModel, GPTModel):
    # Megatron's attributes.
    embedding: Any
    decoder: Any
    output_layer: Any
    shared_embedding_or_output_weight: Any
    pre_process: bool

    def __init__(self, model: Architecture, compute: Compute, parallel: Parallelism, options: ModelOptions) -> None:
        config, lora = specs.transformer_config(model, compute, parallel), options.lora
        own_layers = parallel.stages(model.num_layers)[parallel_state.get_pipeline_model_parallel_rank()]
        GPTModel.__init__(
            self,
            config,
            specs.block_spec(config, model, compute, own_layers),
            vocab_size=padded_vocabulary(model, parallel.tp),
            max_sequence_length=model.context_length,
            pre_process=parallel_state.is_pipeline_first_stage(),
            post_process=parallel_state.is_pipeline_last_stage(),
            share_embeddings_and_output_weights=model.tied_embeddings and not options.is_critic,
            position_embedding_type="none",  # `forward` gives the layers their angles.
        )
        self.architecture, self.parallel, self.options, self._compute = model, parallel, options, compute
        for layer in self.decoder.layers:
            specs.add_post_norms(layer, model)
        self.requires_grad_(not lora)
        if model.modules and self.pre_process:
            self.visual = vision.tower(model.modules, compute).requires_grad_(options.train_vision)
        if options.is_critic and self.post_process:
            del self.output_layer
            self.value_head = torch.nn.Linear(model.hidden_size, 1, dtype=compute.dtype)
        self.to(compute.device)
        self.kernels = Kernels(model, compute, parallel.tp)
        self.description = f"Layers: {compute.layers}. Attention: {self.kernels.description}."
        self._frequencies = {kind: _frequencies(model, kind).to(compute.device) for kind in model.softmax_kinds}
        self.rules = options.rules(model)
        self._by_address = {(each.layer, each.expert, name): each for each in self.rules for name in each.names}
        self._by_address.setdefault((None, None, "output_layer.weight"), self.rules[0])
        adapted = self._adapt(lora) if lora else {}
        self.held = {held.rule: held for held in self._match_tensors()}
        self.adapter = Adapter(lora, adapted, list(self.held.values()), options.seed) if lora else None
        self.router_loss = torch.zeros((), device=compute.device)
        for layer in self.decoder.layers:
            if isinstance(layer.mlp, MixtureOfExperts):
                layer.self_attention.register_forward_pre_hook(partial(_hand_over_routing, layer), with_kwargs=True)

    def multiple(self, mask: Mask) -> int:
        return self.kernels.multiple(mask, self.parallel.cp)

    def forward(self, pack: MicroBatch, temperature: float, with_entropy: bool = False) -> Tensor:
        # GPTModel.forward would ignore the positions, and compute logits for every token.
        model, compute, params = self.architecture, self._compute, self._params(pack)
        hidden = self._embed(pack) if self.pre_process else None
        if hidden is not None and self.parallel.recompute and torch.is_grad_enabled():
            hidden.requires_grad_()  # A recomputed layer has no backward pass unless its input has a gradient.
        hidden = self.decoder(hidden_states=hidden, attention_mask=None, packed_seq_params=params)
        if not self.post_process:
            return hidden
        if self.options.is_critic:
            return self._values(hidden)[compute.upload(pack.predictors)][None]
        # In both cases, the backward pass sums the gradients from each rank's slice of the vocabulary.
        if self.parallel.sequence_parallel:
            hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden)
        else:
            hidden = tensor_parallel.copy_to_tensor_model_parallel_region(hidden)
        weight = self.shared_embedding_or_output_weight() if model.tied_embeddings else self.output_layer.weight
        is_embedding = model.tied_embeddings and self.pre_process
        head = OutputHead(weight, model.vocab_size, is_embedding, compute, self.options.trains_entropy)
        return scores_of(partial(head, hidden.squeeze(1), temperature, with_entropy), pack, compute)

    def _params(self, pack: MicroBatch) -> PackParams:
        model, compute, cos_sin = self.architecture, self._compute, {}
        if pack.images and self.options.images:
            positions = compute.upload(vision.rope_positions(pack, model, self.options.images))
        else:
            positions = compute.upload(pack.positions)[:, None]
        for kind, frequencies in self._frequencies.items():
            angles, (magnitude, _) = (positions.float() * frequencies).repeat(1, 2), kind.yarn_factors(model)
            cos, sin = ((each[:, None, None] * magnitude).to(compute.dtype) for each in (angles.cos(), angles.sin()))
            cos_sin[kind] = cos, sin
        kernels = {kind: self.kernels.for_mask(pack.mask, kind) for kind in cos_sin}
        params = PackParams(qkv_format="sbhd", kernels=kernels, cos_sin=cos_sin)
        for kind in (each for each in model.kinds if isinstance(each, GatedDeltaNet)):
            params.recurrence = Recurrence(pack.mask.positions, kind.conv_size, compute)
        params.routes, params.balance = self._routing(pack)
        return params

    def _embed(self, pack: MicroBatch) -> Tensor:
        hidden = self.embedding(self._compute.upload(pack.tokens.clip(min=0))[None], position_ids=None)
        if pack.images and self.options.images:
            ranks = self.parallel.tp if self.parallel.sequence_parallel else 1
            rank = parallel_state.get_tensor_model_parallel_rank() % ranks
            own = np.split(np.concatenate(pack.mask.queries), ranks)[rank]
            hidden = vision.with_images(hidden, own, pack, self.visual, self.options.images, self._compute)
        if (scale := self.architecture.embedding_scale) != 1:
            hidden = hidden * torch.tensor(scale, dtype=hidden.dtype).item()  # The servers round the factor too.
        return hidden

    def _values(self, hidden: Tensor) -> Tensor:
        values = linear(hidden.float(), self.value_head.weight.float(), self.value_head.bias.float())
        if self.parallel.sequence_parallel:  # Each rank then computes the same loss, so gradients are not added up.
            values = tensor_parallel.gather_from_sequence_parallel_region(values, tensor_parallel_output_grad=False)
        return values.flatten()

    def _routing(self, pack: MicroBatch) -> tuple[Tensor | None, Balance | None]:
        """Uploads the routers' inputs for this rank's tokens."""
        size, rank = self.parallel.tp, parallel_state.get_tensor_model_parallel_rank()
        own = {name: self._compute.upload(np.split(each, size)[rank]) for name, each in pack.routing.items()}
        if SEQUENCE not in own:
            return own.get(ROUTES), None
        num_sequences = len(np.unique(pack.mask.ends))
        return own.get(ROUTES), Balance(own[SEQUENCE], own[BALANCE_WEIGHT], num_sequences, self.router_loss)

    def _adapt(self, lora: Lora) -> dict[Tensor, LowRank]:
        adapted: dict[Tensor, LowRank] = {}
        for name, weight in list(self.named_parameters()):
            if lora.parts_of(rule := self._by_address[next(iter(self._addresses(name).values()))]):
                adapted[weight] = LowRank(self.get_submodule(name.removesuffix(".weight")), rule, lora, self.parallel)
        return adapted

    def _match_tensors(self) -> list[HeldTensor]:
        """Matches each tensor with its rule, and sets the parallelism attributes that initialization would have set."""
        biases = [each for each in self.named_buffers() if each[0].endswith("expert_bias")]
        found = []
        for name, tensor in (*self.named_parameters(), *biases):
            matched = {index: self._by_address[address] for index, address in self._addresses(name).items()}
            rule = next(iter(matched.values()))
            shard, number = (
                (parallel_state.get_tensor_model_parallel_rank(), self.parallel.tp) if rule.split else (0, 1)
            )
            if rule.split == "experts":
                shard, number = parallel_state.get_expert_model_parallel_rank(), self.parallel.ep
            found += [HeldTensor(each, tensor, shard, number, index) for index, each in matched.items()]
            is_unique = number > 1 or rule.is_of_experts
            vars(tensor).update(
                tensor_model_parallel=is_unique,  # Otherwise the gradient norm would count one shard only.
                sequence_parallel=self.parallel.sequence_parallel and not is_unique,
                allreduce=not rule.is_of_experts,  # Otherwise, without EP, an expert's copies would drift apart.
            )
            tensor.detach().zero_()
        return found

    def _addresses(self, name: str) -> dict[int | None, tuple[int | None, int | None, str]]:
        """Gives a parameter's (layer, expert, name in the table), keyed by its index in a stack of experts, if any."""
        if not (in_layer := re.fullmatch(r"decoder\.layers\.(\d+)\.(.*)", name)):
            return {None: (None, None, name)}
        layer, name = self.decoder.layers[int(in_layer[1])], in_layer[2]
        is_stack = isinstance(layer.mlp, MixtureOfExperts) and isinstance(layer.mlp.linear_fc1, GroupedLinear)
        if not (is_stack and name.startswith("mlp.linear_")):
            return {None: (layer.layer_number - 1, None, name)}
        stored = name.replace("mlp.", "mlp.experts.experts.")
        return {index: (layer.layer_number - 1, number, stored) for index, number in enumerate(layer.mlp.numbers)}


def _hand_over_routing(layer: Any, _: object, __: object, options: dict[str, Any]) -> None:
    """Runs before a layer's attention, which gets the micro-batch's parameters even when it is recomputed."""
    params: PackParams = options["packed_seq_params"]
    routes = None if params.routes is None else params.routes[:, layer.layer_number - 1].long()
    layer.mlp.routing = routes, params.balance


def _frequencies(model: Architecture, kind: Attention) -> Tensor:
    """RoPE's frequencies, in float32 like the servers': at a late position, even the last bit changes the angle."""
    rope, size = kind.rope_in(model), model.rope_size
    return 1 / rope.base ** (torch.arange(0, size, 2) / size) * torch.tensor(rope.frequency_factors(size)).float()
