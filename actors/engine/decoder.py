"""A transformers model with our own KV cache, in which each running sequence has one row."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from actors.device import Compute
from tandem.models.config import read_architecture
from tandem.models.families import FAMILIES
from tandem.models.table import rules_by_part
from tandem.text import read_json

Attend = Callable[[Tensor, Tensor, Tensor, Tensor, float], Tensor]
"""A layer's cache, query, key, value and scale: [batch, heads, tokens, size] gives [batch, tokens, heads, size]."""


def _attention(module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **options: Any) -> tuple[Tensor, None]:
    """Latent attention's keys and values differ in size, and are cached as any others, at the larger one."""
    cache = options["kv_rows"][module.layer_idx]
    inputs = (
        pad(each, (0, missing)) if (missing := cache.shape[-1] - each.shape[-1]) else each
        for each in (query, key, value)
    )
    return options["attend"](cache, *inputs, options["scaling"])[..., : value.shape[-1]], None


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
        self.parameters = by_stored_name(self._weights)
        self._head_size = max(shape.head_size, shape.value_size)
        self.has_weights = True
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
            self.parameters, self.has_weights = {}, False
            for tensor in self._weights.values():
                tensor.data = tensor.new_empty(0)
        if self.compute.on_gpu:
            torch.cuda.empty_cache()

    def resume(self) -> None:
        """Makes room for weights. They are zero until they are sent."""
        if not self.has_weights:
            for name, tensor in self._weights.items():
                tensor.data = tensor.new_zeros(self._shapes[name])
            self.parameters, self.has_weights = by_stored_name(self._weights), True

    def move(self, source: int, target: int, length: int) -> None:
        self._cache[:, :, target, :, :length] = self._cache[:, :, source, :, :length]

    def prefill(self, prompts: Sequence[Sequence[int]], rows: Sequence[slice]) -> Tensor:
        """Computes each prompt once, and caches it in all of its rows. Returns logits, [prompts, vocabulary]."""
        lengths = [len(prompt) for prompt in prompts]

        def attend(cache: Tensor, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            outputs = []
            for q, k, v, own in zip(*(x.split(lengths, dim=2) for x in (query, key, value)), rows, strict=True):
                cache[0, own, :, : k.shape[2]], cache[1, own, :, : k.shape[2]] = k, v
                outputs.append(scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=True))
            return torch.cat(outputs, dim=2).transpose(1, 2)

        tokens = self._tensor([token for prompt in prompts for token in prompt])
        positions = self._tensor([position for length in lengths for position in range(length)])
        hidden = self._forward(tokens[None], positions[None], attend)
        return self._model.lm_head(hidden[0, self._tensor(lengths).cumsum(0) - 1])

    def decode(self, tokens: Sequence[int], twins: Sequence[int], positions: Sequence[int]) -> Tensor:
        """Row i is fed `tokens[twins[i]]`, and twins must hold the same so far. Returns logits, [rows, vocabulary]."""
        num_rows, length, at = len(twins), max(positions) + 1, self._tensor(positions)
        rows = torch.arange(num_rows, device=at.device)
        visible = (torch.arange(length, device=at.device) <= at[:, None])[:, None, None]
        to_rows: Tensor | slice = slice(None)
        from_rows = to_rows
        if len(tokens) < num_rows:
            to_rows, from_rows = self._tensor(twins), self._tensor([twins.index(n) for n in range(len(tokens))])

        def attend(cache: Tensor, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            keys, values = cache[:, :num_rows, :, :length]
            keys[rows, :, at], values[rows, :, at] = key[to_rows, :, 0], value[to_rows, :, 0]
            # The heads that share a key pose as several queries of one head, so the cache is read once.
            grouped = query[to_rows].reshape(num_rows, key.shape[1], -1, query.shape[3])
            output = scaled_dot_product_attention(grouped, keys, values, visible, scale=scale)
            return output[from_rows].flatten(1, 2)[:, None]

        hidden = self._forward(self._tensor(tokens)[:, None], at[from_rows, None], attend)
        return self._model.lm_head(hidden[:, 0])[to_rows]

    def _forward(self, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        output = self._model.model(tokens, position_ids=positions, use_cache=False, attend=attend, kv_rows=self._cache)
        return output.last_hidden_state

    def _new_cache(self, num_rows: int, length: int) -> Tensor:
        shape = self.architecture
        size = (shape.num_layers, 2, num_rows, shape.num_kv_heads, length, self._head_size)
        # Zeros, because a masked NaN would still spread.
        return torch.zeros(size, dtype=self.compute.dtype, device=self.compute.device)

    def _tensor(self, values: Sequence[int]) -> Tensor:
        return torch.tensor(values, device=self.compute.device)
