"""A transformers model with our own KV cache, in which each running sequence has one row."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from actors.cpu_matmul import linear
from actors.device import Compute
from actors.engine.dense import Attend, Dense
from tandem.models.config import read_architecture
from tandem.models.families import FAMILIES
from tandem.models.table import rules_by_part
from tandem.text import read_json


def _attention(module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **options: Any) -> tuple[Tensor, None]:
    """Latent attention's keys and values differ in size, and are cached as any others, at the larger one."""
    cache = options["kv_rows"][module.layer_idx]
    inputs = (pad(each[0].transpose(0, 1), (0, cache.shape[-1] - each.shape[-1])) for each in (query, key, value))
    return options["attend"](cache, *inputs, options["scaling"])[None, ..., : value.shape[-1]], None


transformers.logging.disable_progress_bar()
transformers.AttentionInterface.register("tandem", _attention)


def by_stored_name(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """transformers stacks a layer's experts, which files and the trainer have one by one. These are views."""
    found: dict[str, Tensor] = {}
    for name, tensor in weights.items():
        owner, _, fused = name.rpartition(".")
        if owner.endswith(".experts"):
            parts = fused.removesuffix("_proj").split("_")
            for number, expert in enumerate(tensor):
                found |= zip(
                    (f"{owner}.{number}.{part}_proj.weight" for part in parts), expert.chunk(len(parts)), strict=True
                )
        else:
            found[name] = tensor
    return found


class Decoder:
    def __init__(self, folder: Path, compute: Compute, cache_tokens: int | None = None) -> None:
        self.folder, self.compute = folder, compute
        self.architecture = shape = read_architecture(folder)
        kind = getattr(transformers, FAMILIES[shape.family].class_name)
        config = kind.config_class.from_dict(read_json(folder / "config.json"))
        model = kind.from_pretrained(folder, config=config, dtype=compute.dtype, attn_implementation="tandem")
        self._model = model.to(compute.device).eval().requires_grad_(False)
        self._weights: dict[str, Tensor] = dict(self._model.named_parameters())
        self._weights |= {name: each for name, each in self._model.named_buffers() if name in rules_by_part(shape)}
        self._shapes = {name: each.shape for name, each in self._weights.items()}
        self._arrange()
        self._head_size = max(shape.head_size, shape.value_size)
        self._cache = self._new_cache(0, 0)
        token_bytes = shape.num_layers * 2 * shape.num_kv_heads * self._head_size * compute.dtype.itemsize
        self.cache_tokens = cache_tokens or compute.spare_bytes() // token_bytes
        """The most that rows times length may be."""

    def reserve(self, num_rows: int, length: int, rows_in_use: int) -> None:
        """Makes room, and keeps what the first `rows_in_use` rows hold. The cache is reused while it suffices."""
        old = self._cache
        if num_rows <= old.shape[2] and length <= old.shape[4]:
            return
        length = -(-length // 32) * 32
        roomy = 1 << (num_rows - 1).bit_length()  # Groups arrive one after another: don't copy for each.
        self._cache = self._new_cache(max(num_rows, min(roomy, self.cache_tokens // length)), length)
        kept = min(length, old.shape[4])
        self._cache[:, :, :rows_in_use, :, :kept] = old[:, :, :rows_in_use, :, :kept]

    def release(self, *, weights: bool) -> None:
        """Frees the cache, which grows again as it is needed, and forgets the weights."""
        self._cache = self._new_cache(0, 0)
        if weights:
            self.parameters: dict[str, Tensor] = {}
            self._dense: Dense | None = None
            self.has_weights = False
            for tensor in self._weights.values():
                tensor.data = tensor.new_empty(0)
        if self.compute.on_gpu:
            torch.cuda.empty_cache()

    def resume(self) -> None:
        """Makes room for weights. They are zero until they are sent."""
        if not self.has_weights:
            for name, tensor in self._weights.items():
                tensor.data = tensor.new_zeros(self._shapes[name])
            self._arrange()

    def move(self, source: int, target: int, length: int) -> None:
        self._cache[:, :, target, :, :length] = self._cache[:, :, source, :, :length]

    def prefill(self, prompts: Sequence[Sequence[int]], rows: Sequence[slice]) -> Tensor:
        """Computes each prompt once, and caches it in all of its rows. Returns logits, [prompts, vocabulary]."""
        lengths = [len(prompt) for prompt in prompts]

        def attend(cache: Tensor, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            outputs = []
            parts = (each.transpose(0, 1)[None].split(lengths, dim=2) for each in (query, key, value))
            for q, k, v, own in zip(*parts, rows, strict=True):
                cache[0, own, :, : k.shape[2]], cache[1, own, :, : k.shape[2]] = k, v
                output = scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=True)
                outputs.append(output[0].transpose(0, 1))
            return torch.cat(outputs)

        tokens = self._tensor([token for prompt in prompts for token in prompt])
        positions = self._tensor([position for length in lengths for position in range(length)])
        return self._logits(self._forward(tokens, positions, attend)[self._tensor(lengths).cumsum(0) - 1])

    def decode(self, tokens: Sequence[int], twins: Sequence[int], positions: Sequence[int]) -> Tensor:
        """Row i is fed `tokens[twins[i]]`, and twins must hold the same so far. Returns logits, [rows, vocabulary]."""
        num_rows, length, at = len(twins), max(positions) + 1, self._tensor(positions)
        num_heads, capacity, size = self._cache.shape[3:]
        # Each of a row's key heads counts as a sequence, and the heads that share it as its queries.
        ends = at.repeat_interleave(num_heads)
        slots = torch.arange(len(ends), device=at.device) * capacity + ends
        hidden_keys = torch.arange(length, device=at.device) > ends[:, None, None]
        bias = self._cache.new_zeros(hidden_keys.shape).masked_fill_(hidden_keys, -torch.inf)
        to_rows: Tensor | slice = slice(None)
        from_rows = to_rows
        if len(tokens) < num_rows:
            to_rows, from_rows = self._tensor(twins), self._tensor([twins.index(n) for n in range(len(tokens))])

        def attend(cache: Tensor, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            cache.view(2, -1, size).index_copy_(1, slots, torch.stack([key[to_rows], value[to_rows]]).flatten(1, 2))
            keys, values = cache.flatten(1, 2)[:, : len(ends), :length]
            grouped = query[to_rows].reshape(len(ends), -1, size)
            if grouped.dtype == torch.float32:  # For so few queries, a CPU's fused kernel takes twice as long.
                output = torch.baddbmm(bias, grouped, keys.mT, alpha=scale).softmax(-1).bmm(values)
            else:
                output = scaled_dot_product_attention(grouped[None], keys[None], values[None], bias[None], scale=scale)
            return output.reshape(num_rows, -1, size)[from_rows]

        return self._logits(self._forward(self._tensor(tokens), at[from_rows], attend))[to_rows]

    def _arrange(self) -> None:
        shape = self.architecture
        self._dense = None if shape.experts or shape.latent else Dense(self._model.model, shape)
        self.parameters, self.has_weights = by_stored_name(self._weights), True

    def _forward(self, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        if self._dense:
            return self._dense(tokens, positions, attend, self._cache)
        options = {"position_ids": positions[None], "use_cache": False, "attend": attend, "kv_rows": self._cache}
        return self._model.model(tokens[None], **options).last_hidden_state[0]

    def _logits(self, hidden: Tensor) -> Tensor:
        return linear(hidden, self._model.lm_head.weight).contiguous()

    def _new_cache(self, num_rows: int, length: int) -> Tensor:
        shape = self.architecture
        size = (shape.num_layers, 2, num_rows, shape.num_kv_heads, length, self._head_size)
        # Zeros, because a masked NaN would still spread.
        return torch.zeros(size, dtype=self.compute.dtype, device=self.compute.device)

    def _tensor(self, values: Sequence[int]) -> Tensor:
        return torch.tensor(values, device=self.compute.device)
