"""Reads MXFP4, in which gpt-oss's experts are published: numbers of 4 bits, in blocks that share a power of two."""

import torch
from torch import Tensor

MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
EXPONENT_BIAS = 127


def from_mxfp4(blocks: Tensor, scales: Tensor) -> Tensor:
    """Turns bytes [experts, outputs, blocks, 16] into bfloat16 [experts, inputs, outputs], which holds them exactly."""
    values = torch.tensor([*MAGNITUDES, *(-float(each) for each in MAGNITUDES)])
    of_byte = torch.stack([values.repeat(16), values.repeat_interleave(16)], dim=1)  # The low half comes first.
    whole = torch.empty(len(blocks), 2 * blocks[0, 0].numel(), blocks.shape[1], dtype=torch.bfloat16)
    for expert, packed, exponents in zip(whole, blocks, scales, strict=True):
        powers = (exponents.float() - EXPONENT_BIAS).exp2()[..., None, None]
        expert.copy_((of_byte[packed.int()] * powers).flatten(1).T)
    return whole
