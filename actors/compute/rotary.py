"""RoPE's rotation, for the trainer and the embedded engine."""

from torch import Tensor


def rotated(heads: Tensor, cos: Tensor, sin: Tensor, direction: int = 1) -> Tensor:
    """Rotates number i of a head's first half with number i of the second. `cos` and `sin` have two equal halves."""
    (first, second), result = heads.chunk(2, dim=-1), heads * cos
    half = first.shape[-1]
    result[..., :half].addcmul_(second, sin[..., :half], value=-direction)
    result[..., half:].addcmul_(first, sin[..., :half], value=direction)
    return result
