"""Computes log-probs from hidden states, with vocabulary-parallel logits that exist one chunk of rows at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from actors.compute.device import Compute
from actors.compute.fusion import add_product, already_added, fused, main_grad
from tandem.batch.packing import Indices, MicroBatch
from tandem.columns import SAMPLING_MASK, flattened
from tandem.planner.memory import LOGITS_PER_CHUNK

CACHED_LOGITS = 1 << 18
"""A CPU makes a pass for each operation, so it takes as many logits at a time as stay in its cache."""
PADDING_LOGIT = -1e30
"""The logit of the vocabulary's padding. It is finite, so that its product with a probability of 0 is 0."""


@dataclass(frozen=True)
class OutputHead:
    weight: Tensor
    vocab_size: int
    is_embedding: bool
    """Whether the weight is also this rank's input embedding, and so gets a second gradient."""
    compute: Compute
    trains_entropy: bool = True

    def __call__(
        self, hidden: Tensor, temperature: float, with_entropy: bool, predictors: Indices, targets: Indices
    ) -> Tensor:
        """Returns log-probs and maybe entropies, float32 [1 or 2, targets]. `predictors` index the rows of `hidden`."""
        upload, width = self.compute.upload, len(self.weight)
        # A pick is a distinct (row, token) pair. Responses with a common prefix share rows, and often picks.
        picks, pick_of_target = np.unique(predictors * self.vocab_size + targets, return_inverse=True)
        used, rows = np.unique(picks // self.vocab_size, return_inverse=True)
        first = width * parallel_state.get_tensor_model_parallel_rank()
        columns = picks % self.vocab_size - first
        local = np.flatnonzero((columns >= 0) & (columns < width))
        size = max(1, LOGITS_PER_CHUNK // width)
        bounds = rows[local].searchsorted(np.arange(size, len(used), size)).tolist()
        indices = upload(np.stack([local, rows[local] % size, columns[local]])).tensor_split(bounds, dim=1)
        chunks = [_Chunk(slice(number * size, (number + 1) * size), *each) for number, each in enumerate(indices)]
        plan = _LogitsPlan(chunks, upload(rows), max(0, self.vocab_size - first), 1 / temperature, with_entropy, self)
        scores = _Logprobs.apply(hidden.index_select(0, upload(used)), self.weight, plan)
        return scores.index_select(1, upload(pick_of_target))


def scores_of(score: Callable[[Indices, Indices], Tensor], batch: MicroBatch, compute: Compute) -> Tensor:
    """Calls `score` for the batch's predictors and targets.

    With a sampling mask, each log-prob is normalized over the tokens that the sampler kept. The entropy is not.
    """
    if batch.sampling_mask is None:
        return score(batch.predictors, batch.targets)
    (kept, lengths), size = flattened({SAMPLING_MASK: batch.sampling_mask}, SAMPLING_MASK), len(batch.targets)
    owners, upload = np.repeat(np.arange(size), lengths), compute.upload
    scores = score(np.append(batch.predictors, batch.predictors[owners]), np.append(batch.targets, kept))
    mass = upload((lengths == 0).astype(np.float32)).index_add(0, upload(owners), scores[0, size:].exp())
    return torch.cat([scores[:1, :size] - mass.log(), scores[1:, :size]])


@dataclass(frozen=True)
class _Chunk:
    span: slice
    picks: Tensor
    """The picks that fall in this rank's columns. The next two give each one's row in the chunk and its column."""
    rows: Tensor
    columns: Tensor


@dataclass(frozen=True)
class _LogitsPlan:
    chunks: list[_Chunk]
    rows: Tensor
    """The row of each pick."""
    num_real: int
    """How many of this rank's columns are not padding."""
    scale: float
    with_entropy: bool
    head: OutputHead

    def logits(self, hidden: Tensor, chunk: _Chunk) -> Tensor:
        logits = hidden[chunk.span] @ self.head.weight.T
        if self.num_real < logits.shape[1]:
            logits[:, self.num_real :].fill_(PADDING_LOGIT)
        return logits


class _Logprobs(torch.autograd.Function):
    """Only the last chunk keeps its logits. The backward pass needs those first, and computes the others again."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, _: Tensor, plan: _LogitsPlan) -> Tensor:
        picked, parts = hidden.new_zeros(len(plan.rows), dtype=torch.float32), []
        for chunk in plan.chunks:
            ctx.logits = None
            ctx.logits = plan.logits(hidden, chunk)
            picked[chunk.picks] = ctx.logits[chunk.rows, chunk.columns].float()
            rows = max(1, CACHED_LOGITS // ctx.logits.shape[1])
            blocks = [ctx.logits] if plan.head.compute.on_gpu else ctx.logits.split(rows)
            parts += [_normalizers(block, plan.scale, plan.with_entropy) for block in blocks]
            del blocks
        totals = torch.cat(parts)  # [rows, 1 or 2]
        if (group := parallel_state.get_tensor_model_parallel_group()).size() > 1 and len(picked):
            dist.all_reduce(picked, group=group)
            totals = _over_ranks(totals, group)
        scores = totals[plan.rows].T.contiguous()
        scores[0] = picked * plan.scale - scores[0]
        ctx.plan = plan
        ctx.save_for_backward(hidden, totals, scores)
        return scores

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None]:
        (hidden, totals, scores), plan = ctx.saved_tensors, ctx.plan
        weight, of_hidden = plan.head.weight, torch.empty_like(hidden)
        if not plan.head.trains_entropy:
            totals, gradient = totals[:, :1].contiguous(), gradient[:1]
        by_row = torch.zeros_like(totals).index_add_(0, plan.rows, gradient.T)
        # A likely token's two terms nearly cancel, so they are added before they are rounded.
        at_picks = _through_softmax(scores[0, :, None], totals[plan.rows], by_row[plan.rows])[:, 0] + gradient[0]
        at_picks = (at_picks * plan.scale).to(hidden.dtype)
        logits, ctx.logits = ctx.logits, None
        for chunk in reversed(plan.chunks):
            logits = plan.logits(hidden, chunk) if logits is None else logits
            logits = _logits_gradient(logits, totals[chunk.span], by_row[chunk.span], plan.scale)
            logits[chunk.rows, chunk.columns] = at_picks[chunk.picks]
            of_hidden[chunk.span] = logits @ weight
            if weight.requires_grad:
                add_product(main_grad(weight), logits.T, hidden[chunk.span])
            logits = None
        return of_hidden, already_added(weight) if weight.requires_grad and not plan.head.is_embedding else None, None


@fused
def _normalizers(logits: Tensor, scale: float, with_entropy: bool) -> Tensor:
    """Returns each row's logsumexp and maybe its entropy, [rows, 1 or 2]."""
    logits = _scaled(logits, scale)
    if not with_entropy:
        return logits.logsumexp(dim=1, keepdim=True)
    largest = logits.amax(dim=1, keepdim=True)
    shifted = logits - largest
    odds = shifted.exp()  # Both results share this, which is most of their cost.
    total = odds.sum(dim=1, keepdim=True)
    return torch.cat([largest + total.log(), total.log() - shifted.mul_(odds).sum(dim=1, keepdim=True) / total], dim=1)


@fused
def _logits_gradient(logits: Tensor, totals: Tensor, by_row: Tensor, scale: float) -> Tensor:
    return _through_softmax(_scaled(logits, scale) - totals[:, :1], totals, by_row * scale).to(logits.dtype)


def _through_softmax(logprobs: Tensor, totals: Tensor, by_row: Tensor) -> Tensor:
    """The gradient of each logit, without the one-hot term of the picked token."""
    upstream = by_row[:, :1] if totals.shape[1] == 1 else by_row[:, :1] + by_row[:, 1:] * (logprobs + totals[:, 1:])
    return logprobs.exp().mul_(-upstream)


def _scaled(logits: Tensor, scale: float) -> Tensor:
    return logits.float() if scale == 1 else logits.float() * scale


def _over_ranks(local: Tensor, group: dist.ProcessGroup) -> Tensor:
    """Combines each rank's `_normalizers` into those of the whole vocabulary."""
    every = local.new_empty(group.size(), *local.shape)
    dist.all_gather_into_tensor(every.flatten(0, 1), local, group)
    total = every[..., :1].logsumexp(dim=0)
    log_mass = every[..., :1] - total
    return torch.cat([total, (log_mass.exp() * (every[..., 1:] - log_mass)).sum(dim=0)], dim=1)
