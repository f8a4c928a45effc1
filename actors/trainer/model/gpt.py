"""Megatron's GPTModel, built from an Architecture, with a forward pass over packed micro-batches."""

import re

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from torch import Tensor

from actors.compute.device import Compute
from actors.trainer.model import specs
from actors.trainer.model.attention.kernels import Kernels
from actors.trainer.model.attention.layers import PackParams
from actors.trainer.model.experts import MixtureOfExperts
from actors.trainer.model.logprobs import OutputHead
from actors.weights.mapping import HeldTensor
from tandem.batch.packing import MicroBatch
from tandem.models.architecture import Architecture
from tandem.models.rule import Rule
from tandem.models.table import padded_vocabulary, rules
from tandem.planner.parallelism import Parallelism


class PackedGPT(GPTModel):
    """This rank's part of the model. Its weights are zero until a checkpoint is loaded."""

    def __init__(self, model: Architecture, compute: Compute, parallel: Parallelism) -> None:
        config = specs.transformer_config(model, compute, parallel)
        stages = parallel.stages(model.num_layers)
        super().__init__(
            config,
            specs.block_spec(config, model, compute, stages[parallel_state.get_pipeline_model_parallel_rank()]),
            vocab_size=padded_vocabulary(model, parallel.tp),
            max_sequence_length=model.context_length,
            pre_process=parallel_state.is_pipeline_first_stage(),
            post_process=parallel_state.is_pipeline_last_stage(),
            share_embeddings_and_output_weights=model.tied_embeddings,
            position_embedding_type="none",  # `forward` gives the layers their angles.
        )
        self.architecture, self.parallel, self._compute, self._stages = model, parallel, compute, stages
        self.to(compute.device)
        self.kernels = Kernels(model, compute, parallel.tp)
        self._frequencies = _frequencies(model).to(compute.device)
        self.held = {held.rule: held for held in self._match_tensors()}

    def forward(self, pack: MicroBatch, temperature: float, with_entropy: bool = False) -> Tensor:
        """Returns log-probs and maybe entropies, float32 [1 or 2, trained]. Earlier stages return hidden states."""
        model, compute = self.architecture, self._compute
        # GPTModel.forward would ignore the positions, and compute logits for every token.
        angles = torch.outer(compute.upload(pack.positions).float(), self._frequencies).repeat(1, 2)[:, None, None]
        magnitude, _ = model.yarn_factors
        cos, sin = ((each * magnitude).to(compute.dtype) for each in (angles.cos(), angles.sin()))
        hidden = self.embedding(compute.upload(pack.tokens)[None], position_ids=None) if self.pre_process else None
        params = PackParams(qkv_format="sbhd", kernel=self.kernels.for_mask(pack.mask), cos_sin=(cos, sin))
        hidden = self.decoder(hidden_states=hidden, attention_mask=None, packed_seq_params=params)
        if not self.post_process:
            return hidden
        # In both cases, the backward pass sums the gradients from each rank's slice of the vocabulary.
        if self.parallel.sequence_parallel:
            hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden)
        else:
            hidden = tensor_parallel.copy_to_tensor_model_parallel_region(hidden)
        weight = self.shared_embedding_or_output_weight() if model.tied_embeddings else self.output_layer.weight
        head = OutputHead(weight, model.vocab_size, model.tied_embeddings and self.pre_process, compute)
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

    def _match_tensors(self) -> list[HeldTensor]:
        """Matches each tensor with its rule, and sets the parallelism attributes that initialization would have set."""
        table = {(each.layer, each.expert, name): each for each in rules(self.architecture) for name in each.names}
        table.setdefault((None, None, "output_layer.weight"), rules(self.architecture)[0])
        biases = [each for each in self.named_buffers() if each[0].endswith("expert_bias")]
        found = []
        for name, tensor in (*self.named_parameters(), *biases):
            matched = {index: table[address] for index, address in self._addresses(name).items()}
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


def _frequencies(model: Architecture) -> Tensor:
    """RoPE's frequencies, in float32 like the servers': at a late position, even the last bit changes the angle."""
    rope, size = model.rope, model.rope_size
    return 1 / rope.base ** (torch.arange(0, size, 2) / size) * torch.tensor(rope.frequency_factors(size)).float()
