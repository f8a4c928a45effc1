"""Quantizes weights to block-scaled FP8 on their way to the servers."""

import torch
from torch import Tensor

from actors.weights.buckets import Bucket
from actors.weights.transfer import flat
from actors.weights.transfer.sender import Source
from tandem.models.table import FP8_BLOCK, FP8_MATRIX, FP8_SCALE

LARGEST = torch.finfo(torch.float8_e4m3fn).max


def quantize(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the matrix with each block stretched over e4m3's range, and the factors that undo that."""
    blocks = weight.float().unflatten(1, (-1, FP8_BLOCK)).unflatten(0, (-1, FP8_BLOCK))
    peaks = blocks.abs().amax(dim=(1, 3), keepdim=True)
    stretch = (LARGEST / peaks).where(peaks > 0, 1)
    values = (blocks * stretch).clamp_(-LARGEST, LARGEST).to(torch.float8_e4m3fn)
    return values.view(weight.shape), stretch.reciprocal()[:, 0, :, 0]


def gather_as_fp8(gather: Source, bucket: Bucket, out: Tensor | None) -> Tensor:
    """Gathers a bucket in the dtype `fp8`, from a source of bfloat16."""
    stored = {name: shape for name, shape in bucket.items() if not name.endswith(FP8_SCALE)}
    tensors = flat.views(gather(stored, None), flat.entries(stored, "bfloat16"))
    for name in (name for name in stored if name.endswith(FP8_MATRIX)):
        tensors[name], tensors[name + FP8_SCALE] = quantize(tensors[name])
    return torch.cat([tensors[name].flatten().view(torch.uint8) for name in bucket], out=out)
