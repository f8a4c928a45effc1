"""From hidden states to log-probs. Logits exist a chunk of rows at a time, and each rank has some of the columns."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from actors.compute.device import Compute
from actors.compute.fusion import add_product, already_added, fused, main_grad
from tandem.batch.packing import Indices
from tandem.planner.memory import LOGITS_PER_CHUNK

IMPOSSIBLE = -1e30
"""The logit of the vocabulary's padding. It is finite, so that its product with a probability of 0 is 0."""


@dataclass(frozen=True)
class OutputHead:
    weight: Tensor
    vocab_size: int
    is_embedding: bool
    """This rank looks its input up in the same weight, and so has another gradient for it."""
    compute: Compute

    def __call__(
        self, hidden: Tensor, predictors: Indices, targets: Indices, temperature: float, with_entropy: bool
    ) -> Tensor:
        """Float32 [1 or 2, targets]: log-probs, and entropies."""
        upload, width = self.compute.upload, len(self.weight)
        # Responses that begin alike share rows of logits, and picks from them.
        picks, pick_of_target = np.unique(predictors * self.vocab_size + targets, return_inverse=True)
        used, rows = np.unique(picks // self.vocab_size, return_inverse=True)
        first = width * parallel_state.get_tensor_model_parallel_rank()
        columns = picks % self.vocab_size - first
        own = np.flatnonzero((columns >= 0) & (columns < width))
        size = max(1, LOGITS_PER_CHUNK // width)
        bounds = rows[own].searchsorted(np.arange(size, len(used), size)).tolist()
        places = upload(np.stack([own, rows[own] % size, columns[own]])).tensor_split(bounds, dim=1)
        chunks = [_Chunk(slice(number * size, (number + 1) * size), *each) for number, each in enumerate(places)]
        task = _Request(chunks, upload(rows), max(0, self.vocab_size - first), 1 / temperature, with_entropy, self)
        scores = _Logprobs.apply(hidden.index_select(0, upload(used)), self.weight, task)
        return scores.index_select(1, upload(pick_of_target))


@dataclass(frozen=True)
class _Chunk:
    span: slice
    picks: Tensor
    """Those in this rank's columns, with their row in the chunk and their column."""
    rows: Tensor
    columns: Tensor


@dataclass(frozen=True)
class _Request:
    chunks: list[_Chunk]
    rows: Tensor
    """Of each pick."""
    num_real: int
    """This rank's columns that are no padding."""
    scale: float
    with_entropy: bool
    head: OutputHead

    def logits(self, hidden: Tensor, chunk: _Chunk) -> Tensor:
        logits = hidden[chunk.span] @ self.head.weight.T
        if self.num_real < logits.shape[1]:
            logits[:, self.num_real :].fill_(IMPOSSIBLE)
        return logits


class _Logprobs(torch.autograd.Function):
    """Only the last chunk keeps its logits. The backward pass needs those first, and computes the others again."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, _: Tensor, task: _Request) -> Tensor:
        picked, parts = hidden.new_zeros(len(task.rows), dtype=torch.float32), []
        for chunk in task.chunks:
            ctx.logits = None
            ctx.logits = task.logits(hidden, chunk)
            picked[chunk.picks] = ctx.logits[chunk.rows, chunk.columns].float()
            parts.append(_normalizers(ctx.logits, task.scale, task.with_entropy))
        totals = torch.cat(parts)  # [rows, 1 or 2]
        if (group := parallel_state.get_tensor_model_parallel_group()).size() > 1 and len(picked):
            dist.all_reduce(picked, group=group)
            totals = _over_ranks(totals, group)
        scores = totals[task.rows].T.contiguous()
        scores[0] = picked * task.scale - scores[0]
        ctx.task = task
        ctx.save_for_backward(hidden, totals, scores)
        return scores

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None]:
        (hidden, totals, scores), task = ctx.saved_tensors, ctx.task
        weight, of_hidden = task.head.weight, torch.empty_like(hidden)
        by_row = torch.zeros_like(totals).index_add_(0, task.rows, gradient.T)
        # A likely token's two terms nearly cancel, so they are added before they are rounded.
        at_picks = _through_softmax(scores[0, :, None], totals[task.rows], by_row[task.rows])[:, 0] + gradient[0]
        at_picks = (at_picks * task.scale).to(hidden.dtype)
        logits, ctx.logits = ctx.logits, None
        for chunk in reversed(task.chunks):
            logits = task.logits(hidden, chunk) if logits is None else logits
            logits = _logits_gradient(logits, totals[chunk.span], by_row[chunk.span], task.scale)
            logits[chunk.rows, chunk.columns] = at_picks[chunk.picks]
            of_hidden[chunk.span] = logits @ weight
            add_product(main_grad(weight), logits.T, hidden[chunk.span])
            logits = None
        return of_hidden, None if task.head.is_embedding else already_added(weight), None


@fused
def _normalizers(logits: Tensor, scale: float, with_entropy: bool) -> Tensor:
    """[rows, 1 or 2]: the log of the softmax's denominator, and the entropy."""
    logits = _scaled(logits, scale)
    total = logits.logsumexp(dim=1, keepdim=True)
    if not with_entropy:
        return total
    logprobs = logits - total
    return torch.cat([total, -(logprobs.exp() * logprobs).sum(dim=1, keepdim=True)], dim=1)


@fused
def _logits_gradient(logits: Tensor, totals: Tensor, by_row: Tensor, scale: float) -> Tensor:
    return _through_softmax(_scaled(logits, scale) - totals[:, :1], totals, by_row * scale).to(logits.dtype)


def _through_softmax(logprobs: Tensor, totals: Tensor, by_row: Tensor) -> Tensor:
    """The gradient of each logit, but for the term of being picked."""
    pull = by_row[:, :1] if totals.shape[1] == 1 else by_row[:, :1] + by_row[:, 1:] * (logprobs + totals[:, 1:])
    return logprobs.exp().mul_(-pull)


def _scaled(logits: Tensor, scale: float) -> Tensor:
    return logits.float() if scale == 1 else logits.float() * scale


def _over_ranks(own: Tensor, group: dist.ProcessGroup) -> Tensor:
    """`_normalizers` of the whole vocabulary, from those of each rank's share."""
    every = own.new_empty(group.size(), *own.shape)
    dist.all_gather_into_tensor(every.flatten(0, 1), own, group)
    total = every[..., :1].logsumexp(dim=0)
    log_shares = every[..., :1] - total
    return torch.cat([total, (log_shares.exp() * (every[..., 1:] - log_shares)).sum(dim=0)], dim=1)
