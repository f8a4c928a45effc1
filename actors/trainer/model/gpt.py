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
from actors.trainer.model import specs
from actors.trainer.model.attention.kernels import Kernels
from actors.trainer.model.attention.layers import PackParams
from actors.trainer.model.experts import MixtureOfExperts
from actors.trainer.model.logprobs import OutputHead
from actors.trainer.model.lora import Adapter, LowRank
from actors.trainer.model.router import Balance
from actors.weights.mapping import HeldTensor
from tandem.batch.packing import MicroBatch
from tandem.batch.routing import BALANCE_WEIGHT, SEQUENCE
from tandem.columns import ROUTES
from tandem.models.adapters.lora import Lora, adapter_rules
from tandem.models.architecture import Architecture
from tandem.models.rule import Rule
from tandem.models.table import critic_rules, padded_vocabulary, rules
from tandem.planner.parallelism import Parallelism


class PackedGPT(GPTModel):
    """This rank's part of the model. Its weights are zero until a checkpoint is loaded."""

    def __init__(
        self,
        model: Architecture,
        compute: Compute,
        parallel: Parallelism,
        lora: Lora | None = None,
        seed: int = 0,
        *,
        is_critic: bool = False,
    ) -> None:
        """With `lora`, all is frozen but the adapter, which is drawn from `seed`, and a critic's value head."""
        config = specs.transformer_config(model, compute, parallel)
        stages = parallel.stages(model.num_layers)
        super().__init__(
            config,
            specs.block_spec(config, model, compute, stages[parallel_state.get_pipeline_model_parallel_rank()]),
            vocab_size=padded_vocabulary(model, parallel.tp),
            max_sequence_length=model.context_length,
            pre_process=parallel_state.is_pipeline_first_stage(),
            post_process=parallel_state.is_pipeline_last_stage(),
            share_embeddings_and_output_weights=model.tied_embeddings and not is_critic,
            position_embedding_type="none",  # `forward` gives the layers their angles.
        )
        self.architecture, self.parallel, self._compute, self._stages = model, parallel, compute, stages
        self.requires_grad_(not lora)
        self._is_critic = is_critic
        if is_critic and self.post_process:
            del self.output_layer
            self.value_head = torch.nn.Linear(model.hidden_size, 1, dtype=compute.dtype)
        self.to(compute.device)
        self.kernels = Kernels(model, compute, parallel.tp)
        self._frequencies = _frequencies(model).to(compute.device)
        self.rules = (critic_rules if is_critic else rules)(model) + (adapter_rules(model, lora) if lora else [])
        self._by_address = {(each.layer, each.expert, name): each for each in self.rules for name in each.names}
        self._by_address.setdefault((None, None, "output_layer.weight"), self.rules[0])
        adapted = self._adapt(lora) if lora else {}
        self.held = {held.rule: held for held in self._match_tensors()}
        self.adapter = Adapter(lora, adapted, list(self.held.values()), seed) if lora else None
        self.router_loss = torch.zeros((), device=compute.device)
        """This rank's part of the routers' weighted loss, which each backward pass adds to."""
        for layer in self.decoder.layers:
            if isinstance(layer.mlp, MixtureOfExperts):
                layer.self_attention.register_forward_pre_hook(partial(_hand_over_routing, layer), with_kwargs=True)

    @property
    def saved(self) -> dict[Rule, HeldTensor]:
        """The tensors that belong in a checkpoint."""
        return {rule: held for rule, held in self.held.items() if held.parameter.requires_grad or not self.adapter}

    def forward(self, pack: MicroBatch, temperature: float, with_entropy: bool = False) -> Tensor:
        """Returns log-probs and maybe entropies, float32 [1 or 2, trained]. A critic returns values.

        Earlier stages return hidden states.
        """
        model, compute = self.architecture, self._compute
        # GPTModel.forward would ignore the positions, and compute logits for every token.
        angles = torch.outer(compute.upload(pack.positions).float(), self._frequencies).repeat(1, 2)[:, None, None]
        magnitude, _ = model.yarn_factors
        cos, sin = ((each * magnitude).to(compute.dtype) for each in (angles.cos(), angles.sin()))
        hidden = self.embedding(compute.upload(pack.tokens)[None], position_ids=None) if self.pre_process else None
        params = PackParams(qkv_format="sbhd", kernel=self.kernels.for_mask(pack.mask), cos_sin=(cos, sin))
        params.routes, params.balance = self._routing(pack)
        if hidden is not None and self.parallel.recompute and torch.is_grad_enabled():
            hidden.requires_grad_()  # A recomputed layer has no backward pass unless its input has a gradient.
        hidden = self.decoder(hidden_states=hidden, attention_mask=None, packed_seq_params=params)
        if not self.post_process:
            return hidden
        if self._is_critic:
            return self._values(hidden)[compute.upload(pack.predictors)][None]
        # In both cases, the backward pass sums the gradients from each rank's slice of the vocabulary.
        if self.parallel.sequence_parallel:
            hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden)
        else:
            hidden = tensor_parallel.copy_to_tensor_model_parallel_region(hidden)
        weight = self.shared_embedding_or_output_weight() if model.tied_embeddings else self.output_layer.weight
        head = OutputHead(weight, model.vocab_size, model.tied_embeddings and self.pre_process, compute)
        if pack.sampling_mask is not None:
            return head.truncated(hidden.squeeze(1), pack, temperature, with_entropy)
        return head(hidden.squeeze(1), pack.predictors, pack.targets, temperature, with_entropy)

    def stage_of(self, rule: Rule) -> int:
        if rule.layer is None:
            return 0 if rule.name.startswith("embedding") else len(self._stages) - 1
        return next(stage for stage, layers in enumerate(self._stages) if rule.layer in layers)

    def is_original(self, held: HeldTensor) -> bool:
        """False for duplicates: the last stage's tied embedding, and unsplit tensors on TP ranks other than 0."""
        tp_rank = parallel_state.get_tensor_model_parallel_rank()
        unique = held.num_shards > 1 or held.rule.expert is not None or tp_rank == 0
        return unique and self.stage_of(held.rule) == parallel_state.get_pipeline_model_parallel_rank()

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
        adapted = {}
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
            sharded = self.parallel.tp > 1 and rule.split is not None
            shard, number = (parallel_state.get_tensor_model_parallel_rank(), self.parallel.tp) if sharded else (0, 1)
            found += [HeldTensor(each, tensor, shard, number, index) for index, each in matched.items()]
            is_unique = sharded or rule.expert is not None
            vars(tensor).update(
                tensor_model_parallel=is_unique,  # Otherwise the gradient norm would count one shard only.
                sequence_parallel=self.parallel.sequence_parallel and not is_unique,
                allreduce=rule.expert is None,  # Otherwise, without EP, an expert's copies would drift apart.
            )
            tensor.detach().zero_()
        return found

    def _addresses(self, name: str) -> dict[int | None, tuple[int | None, int | None, str]]:
        """Gives a parameter's (layer, expert, name in the table), keyed by its index in a stack of experts, if any."""
        if not (in_layer := re.fullmatch(r"decoder\.layers\.(\d+)\.(.*)", name)):
            return {None: (None, None, name)}
        layer, name = self.decoder.layers[int(in_layer[1])], in_layer[2]
        if not (isinstance(layer.mlp, MixtureOfExperts) and name.startswith("mlp.linear_")):
            return {None: (layer.layer_number - 1, None, name)}
        stored = name.replace("mlp.", "mlp.experts.experts.")
        return {index: (layer.layer_number - 1, number, stored) for index, number in enumerate(layer.mlp.numbers)}


def _hand_over_routing(layer: Any, _: object, __: object, options: dict[str, Any]) -> None:
    """Runs before a layer's attention, which gets the micro-batch's parameters even when it is recomputed."""
    params: PackParams = options["packed_seq_params"]
    routes = None if params.routes is None else params.routes[:, layer.layer_number - 1].long()
    layer.mlp.routing = routes, params.balance


def _frequencies(model: Architecture) -> Tensor:
    """RoPE's frequencies, in float32 like the servers': at a late position, even the last bit changes the angle."""
    rope, size = model.rope, model.rope_size
    return 1 / rope.base ** (torch.arange(0, size, 2) / size) * torch.tensor(rope.frequency_factors(size)).float()
