"""A transformers model with a KV cache. Each running sequence is a row, numbered from 0."""

from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from actors.compute.batched import BatchedModel
from actors.compute.cpu_matmul import linear
from actors.compute.device import Compute
from actors.engine.caches.cohorts import CohortCache
from actors.engine.caches.interface import Attend, SlotCache
from actors.engine.caches.packed import PackedCache
from actors.engine.caches.padded import PaddedCache
from actors.engine.dense import Dense
from actors.weights.mapping import split
from tandem.images.processor import Images
from tandem.images.store import ImageStore
from tandem.models.architecture import Architecture
from tandem.models.config import read_architecture
from tandem.models.table import rules, rules_by_part
from tandem.planner.server_memory import DEDICATED_FRACTION, state_tokens, token_bytes
from tandem.system.text import read_json

CPU_CACHE_BYTES = 1 << 30


def _attention(module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **options: Any) -> tuple[Tensor, None]:
    """transformers' attention hook. Latent attention's keys and values differ in size, so it pads to the larger."""
    size = max(key.shape[-1], value.shape[-1])
    inputs = (pad(each[0].transpose(0, 1), (0, size - each.shape[-1])) for each in (query, key, value))
    return options["attend"](module.layer_idx, *inputs, options["scaling"])[None, ..., : value.shape[-1]], None


transformers.logging.disable_progress_bar()
transformers.AttentionInterface.register("tandem", _attention)


def causal_attention(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """Attends within one sequence, whose last tokens the queries are. Tensors are [tokens, heads, size]."""
    q, k, v = (each.transpose(0, 1)[None] for each in (query, key, value))
    known = len(key) - len(query)
    mask = query.new_ones(len(query), len(key), dtype=torch.bool).tril(known) if known else None
    output = scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, scale=scale, enable_gqa=True)
    return output[0].transpose(0, 1)


def by_stored_name(weights: dict[str, Tensor], model: Architecture) -> dict[str, Tensor]:
    """Renames transformers' tensors to the names in files. Stacked experts become views, if they are stored apart."""
    if model.is_generic:
        return dict(part for rule in rules(model) if rule.name in weights for part in split(rule, weights[rule.name]))
    found, table = dict[str, Tensor](), rules_by_part(model)
    for name, tensor in weights.items():
        name = model.head_name if name == "lm_head.weight" else name.replace("model.language_model.", model.prefix)
        owner, _, fused = name.rpartition(".")
        if name in table:
            found[name] = tensor
        elif owner.endswith(".experts"):
            parts = fused.removesuffix("_proj").split("_")
            for number, expert in enumerate(tensor):
                names = [f"{owner}.{number}.{part}_proj.weight" for part in parts]
                found |= zip(names, expert.chunk(len(parts)), strict=True)
    return found


def _takes_our_cache(model: Architecture) -> bool:
    is_plain = all(not (kind.window or kind.sinks) for kind in model.softmax_kinds)
    return is_plain and not (model.is_recurrent or model.class_name.endswith("Generation") or model.is_generic)


class Decoder:
    def __init__(
        self,
        folder: Path,
        compute: Compute,
        cache_tokens: int | None = None,
        memory_fraction: float = DEDICATED_FRACTION,
    ) -> None:
        """Unless `cache_tokens` is given, weights and cache take `memory_fraction` of what is free on a GPU."""
        self.folder, self.compute = folder, compute
        free = torch.cuda.mem_get_info(compute.device)[0] if compute.on_gpu else 0
        self.architecture = shape = read_architecture(folder)
        self.images = Images(folder, shape, ImageStore())
        self._model = self._load().to(compute.device).eval().requires_grad_(False)
        self._weights: dict[str, Tensor] = dict(self._model.named_parameters())
        self._weights |= {k: v for k, v in self._model.named_buffers() if by_stored_name({k: v}, shape)}
        self._shapes = {name: each.shape for name, each in self._weights.items()}
        self._link_weights()
        weights, item = sum(each.nbytes for each in self._weights.values()), compute.dtype.itemsize
        room = int(memory_fraction * free) - weights if compute.on_gpu else CPU_CACHE_BYTES
        cache_tokens = cache_tokens or max(1, room // token_bytes(shape, "embedded", 1, item))
        self.cache: SlotCache | CohortCache
        if _takes_our_cache(shape):
            self.cache = (PackedCache if compute.flash_attention else PaddedCache)(shape, compute, cache_tokens)
        else:
            batched = BatchedModel(self._model, compute, self.images)
            self.cache = CohortCache(batched, compute, cache_tokens, state_tokens(shape, "embedded", 1, item))

    def release(self, *, weights: bool) -> None:
        """Frees the KV cache, and the weights too if asked."""
        self.cache.release()
        if weights:
            self.parameters: dict[str, Tensor] = {}
            self._dense: Dense | None = None
            self.has_weights = False
            for tensor in self._weights.values():
                tensor.data = tensor.new_empty(0)
        if self.compute.on_gpu:
            torch.cuda.empty_cache()

    def resume(self) -> None:
        """Allocates the weights again. They are zero until they are sent."""
        if not self.has_weights:
            for name, tensor in self._weights.items():
                tensor.data = tensor.new_zeros(self._shapes[name])
            self._link_weights()

    def prefill(
        self, prompts: Sequence[Sequence[int]], rows: Sequence[slice], known: Sequence[Tensor | None]
    ) -> Tensor:
        """Computes each prompt once, and caches it in all of its rows. Returns logits, [prompts, vocabulary].

        `known` may have the keys and values of a prompt's first tokens, which are then not computed.
        """
        if isinstance(self.cache, CohortCache):
            return self.cache.prefill(prompts, rows)
        lengths, upload = [len(prompt) for prompt in prompts], self.compute.upload
        fed = [np.arange(0 if own is None else own.shape[2], end) for own, end in zip(known, lengths, strict=True)]
        store, sizes = self.cache.storing(rows, lengths), list(map(len, fed))

        def whole(layer: int, which: int, new: Tensor) -> Tensor:
            old = (new[:0] if each is None else each[layer, which].to(new.device) for each in known)
            return torch.cat(list(chain(*zip(old, new.split(sizes), strict=True))))

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            if sizes != lengths:
                key, value = whole(layer, 0, key), whole(layer, 1, value)
            store(layer, key, value)
            parts = zip(query.split(sizes), key.split(lengths), value.split(lengths), strict=True)
            return torch.cat([causal_attention(q, k, v, scale) for q, k, v in parts])

        tokens, positions = (upload(np.concatenate(each)) for each in (list(map(np.take, prompts, fed)), fed))
        return self.logits(self.forward(tokens, positions, attend)[upload(np.cumsum(sizes) - 1)])

    def decode(self, tokens: Sequence[int], contexts: Sequence[int], positions: Sequence[int]) -> Tensor:
        """Feeds row i `tokens[contexts[i]]`, and returns logits for each row. Rows of one context are identical."""
        if isinstance(self.cache, CohortCache):
            return self.cache.decode([tokens[each] for each in contexts])
        hidden, to_rows = self.cache.decode(self.forward, tokens, contexts, positions)
        return self.logits(hidden)[to_rows]

    def forward(self, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        if self._dense:
            return self._dense(tokens, positions, attend)
        options = {"position_ids": positions[None], "use_cache": False, "attend": attend}
        return self._model.model(tokens[None], **options).last_hidden_state[0]

    def logits(self, hidden: Tensor) -> Tensor:
        return linear(hidden, self._model.lm_head.weight).contiguous()

    def _load(self) -> Any:
        shape, kind = self.architecture, getattr(transformers, self.architecture.class_name)
        options: dict[str, Any] = {"attn_implementation": "tandem"} if _takes_our_cache(shape) else {}
        options |= {"experts_implementation": "grouped_mm"} if shape.experts and self.compute.grouped_kernel else {}
        config = kind.config_class.from_dict(read_json(self.folder / "config.json"))
        return kind.from_pretrained(self.folder, config=config, dtype=self.compute.dtype, **options)

    def _link_weights(self) -> None:
        self._dense = (
            Dense(self._model.model, self.architecture)
            if Dense.computes(self.architecture) and _takes_our_cache(self.architecture)
            else None
        )
        self.parameters, self.has_weights = by_stored_name(self._weights, self.architecture), True
