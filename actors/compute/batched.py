"""Calls a model of transformers on a batch of sequences, with their images and its own cache."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from actors.compute.device import Compute
from tandem.images.processor import Images
from tandem.images.tokens import images_in

Tokens = NDArray[np.integer]


class BatchedModel:
    """Tokens may have images among them, as `tandem.images.tokens` describes."""

    def __init__(self, model: Any, compute: Compute, images: Images | None) -> None:
        self.model, self._compute, self._images = model, compute, images
        self._takes = inspect.signature(model.forward).parameters
        self._cache_name = next((x for x in ("cache", "cache_params") if x in self._takes), "past_key_values")

    def positions(self, tokens: Tokens) -> NDArray[np.int64]:
        """Returns [tokens], or with the three axes that Qwen's vision models have, [3, tokens]."""
        if not (hasattr(self.model.base_model, "get_rope_index") and self._images):
            return np.arange(len(tokens))
        if not (found := images_in(tokens)):
            return np.tile(np.arange(len(tokens)), (3, 1))
        merge = self.model.config.vision_config.spatial_merge_size
        grids = [[1, *(merge * side for side in self._images.expansion(number).grid or ())] for _, number in found]
        real, is_image = (torch.from_numpy(each)[None] for each in (self._images.real_tokens(tokens), tokens < 0))
        arguments = {"mm_token_type_ids": is_image.int(), "image_grid_thw": torch.tensor(grids)}
        return self.model.base_model.get_rope_index(real, **arguments)[0][:, 0].numpy()

    def __call__(
        self,
        tokens: Tokens,
        positions: Tokens,
        pick: Callable[[Tensor], Tensor],
        *,
        mask: Tokens | None = None,
        cache: Any = None,
        keep: bool = False,
    ) -> tuple[Tensor, Any]:
        """Feeds [rows, length] tokens, and returns the logits of the hidden states that `pick` gives, and the cache.

        `mask` covers the cached tokens too. With `keep`, it starts a cache if it is given none.
        """
        upload, real = self._compute.upload, tokens.astype(np.int64)
        inputs: dict[str, Any] = {"use_cache": keep or cache is not None, self._cache_name: cache}
        inputs |= {"position_ids": upload(np.ascontiguousarray(positions))} if "position_ids" in self._takes else {}
        inputs |= {} if mask is None else {"attention_mask": upload(mask.astype(np.int64))}
        fed = real
        if self._images and (numbers := [number for _, number in images_in(tokens.flatten())]):
            real = np.stack(list(map(self._images.real_tokens, tokens)))
            is_image = real == self.model.config.image_token_id
            # The model counts that token to place the images, but it may have sampled one as text.
            fed, is_image = np.where(is_image & (tokens >= 0), 0, real), is_image & (tokens < 0)
            inputs |= {name: self._moved(each) for name, each in self._images.pixels(numbers).items()}
            inputs |= {
                name: upload(is_image.astype(np.int64)) for name in self._takes if name.endswith("token_type_ids")
            }
        with self._hooks(pick, None if fed is real else upload(real)):
            output = self.model(input_ids=upload(fed), **inputs)
        return output.logits[0], getattr(output, self._cache_name, None)

    def _moved(self, tensor: Tensor) -> Tensor:
        moved = self._compute.upload(tensor.numpy())
        return moved.to(self._compute.dtype) if moved.is_floating_point() else moved

    @contextmanager
    def _hooks(self, pick: Callable[[Tensor], Tensor], embedded: Tensor | None) -> Iterator[None]:
        """The output layer gets only the picked rows. What the model then does to its logits still applies."""
        hooks = [self.model.get_output_embeddings().register_forward_pre_hook(lambda _, x: pick(x[0])[None])]
        if embedded is not None:
            hooks.append(self.model.get_input_embeddings().register_forward_pre_hook(lambda *_: embedded))
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()


def stacked(rows: Sequence[Tokens], *, left: bool = False) -> NDArray[np.int64]:
    """Pads arrays with zeros along their last axis, and stacks them along a new axis before that."""
    longest = max(row.shape[-1] for row in rows)
    gaps = ((longest - row.shape[-1], 0)[:: 1 if left else -1] for row in rows)
    padded = [np.pad(row, [*[(0, 0)] * (row.ndim - 1), gap]) for row, gap in zip(rows, gaps, strict=True)]
    return np.stack(padded, axis=-2).astype(np.int64)
