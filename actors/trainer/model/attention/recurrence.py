"""Gated DeltaNet's convolution and recurrence over a micro-batch. A response goes on from its prompt's state."""

import inspect
from collections.abc import Callable
from functools import cache, partial
from importlib.util import find_spec

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import conv1d, pad
from torch.utils.checkpoint import checkpoint

from actors.compute.device import Compute
from tandem.batch import tree
from tandem.batch.shard import Indices
from tandem.models.layers.gated_delta import CHUNK

LONGEST_IN_TORCH = 8 * CHUNK
"""The backward pass of transformers' function takes time with the square of the length, so it gets pieces."""


@cache
def uses_fla(compute: Compute) -> bool:
    """flash-linear-attention's kernels are for half precision on a GPU."""
    return compute.on_gpu and compute.dtype != torch.float32 and find_spec("fla") is not None


class Recurrence:
    def __init__(self, positions: Indices, conv_size: int, compute: Compute) -> None:
        self._compute, size = compute, len(positions)

        def upload(tokens: Indices) -> Tensor:  # Row `size` of each input is zeros.
            return compute.upload(np.where(tokens < 0, size, tokens))

        self._with_history, self._history_starts = map(upload, tree.with_history(positions, conv_size - 1))
        self._segments = tree.segments(positions, size + 1 if uses_fla(compute) else LONGEST_IN_TORCH)
        laid_out = np.concatenate([each.tokens.flatten() for each in self._segments])
        self._laid_out, self._places = upload(laid_out), upload(laid_out.argsort()[-size:])

    def convolve(self, inputs: Tensor, weight: Tensor) -> Tensor:
        """A causal convolution of each channel. `inputs` are [tokens, channels]."""
        rows = pad(inputs, (0, 0, 0, 1)).index_select(0, self._with_history)
        return conv1d(rows.T[None], weight, groups=len(weight))[0].T.index_select(0, self._history_starts)

    def __call__(self, *inputs: Tensor) -> Tensor:
        """Takes query, key and value, [tokens, heads, size], and log-decay and beta, [tokens, heads].

        Padding has zeros for all of them, and so leaves the state as it is.
        """
        sizes, states, outputs = [each.tokens.size for each in self._segments], dict[int, Tensor](), []
        padded = (torch.cat([each, torch.zeros_like(each[:1])]) for each in inputs)
        pieces = (each.index_select(0, self._laid_out).split(sizes) for each in padded)
        for segments, *own in zip(self._segments, *pieces, strict=True):
            output, last = self._delta_rule(segments.tokens.shape[1])(
                *(each.unflatten(0, segments.tokens.shape) for each in own),
                initial_state=torch.stack([states[each] for each in segments.parents]) if segments.parents else None,
                output_final_state=segments.have_children,
                use_qk_l2norm_in_kernel=True,
            )
            outputs.append(output.flatten(0, 1))
            states |= zip(segments.starts, last.unbind(), strict=True) if segments.have_children else ()
        return torch.cat(outputs).index_select(0, self._places)

    def _delta_rule(self, length: int) -> Callable[..., tuple[Tensor, Tensor]]:
        if uses_fla(self._compute):
            from fla.ops.gated_delta_rule import chunk_gated_delta_rule

            return chunk_gated_delta_rule
        from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

        in_torch = partial(inspect.unwrap(torch_chunk_gated_delta_rule), chunk_size=min(CHUNK, length))
        if not (self._compute.on_gpu and torch.is_grad_enabled()):
            return in_torch
        # It would keep many float32 tensors, for which the plan has no room.
        return partial(checkpoint, in_torch, use_reentrant=False, preserve_rng_state=False)
