"""Between Hugging Face's tensors, Megatron's whole tensors, and what one rank holds of those. Pure functions."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tandem.models.rule import Rule, Shape


@dataclass(frozen=True)
class Box:
    """A part of a whole tensor, and where in there it begins."""

    corner: Shape
    tensor: Tensor

    @classmethod
    def whole(cls, tensor: Tensor) -> "Box":
        return cls((0,) * tensor.dim(), tensor)


@dataclass(frozen=True)
class HeldTensor:
    """A rank's tensor for a rule: number `shard` of `num_shards` that the tensor-parallel ranks have."""

    rule: Rule
    parameter: Tensor
    shard: int = 0
    num_shards: int = 1
    index: int | None = None
    """Its place in a parameter that stacks a rank's experts."""

    @property
    def tensor(self) -> Tensor:
        return self._within(self.parameter.detach())

    def boxes(self, flat: Tensor | None = None, start: int = 0) -> Iterator[Box]:
        """Views of the tensor, without its padding. Or of `flat`, which stands for the parameter from `start` on."""
        flat, tensor = (self.parameter if flat is None else flat).detach().view(-1), self.tensor
        width, start = tensor[0].numel(), start - (self.index or 0) * tensor.numel()
        for first, num_rows, (row, column) in self._runs():
            begin, end = max(start, first * width), min(start + len(flat), (first + num_rows) * width)
            while begin < end:  # The rest of a row, whole rows, and the beginning of a row.
                at, within = divmod(begin, width)
                whole_rows = 0 if within else (end - begin) // width
                shape = (whole_rows, width) if whole_rows else (1, min(end - begin, width - within))
                part = flat[begin - start :][: shape[0] * shape[1]]
                yield Box((row + at - first, column + within)[: tensor.dim()], part.view(shape[: tensor.dim()]))
                begin += len(part)

    def parts(self, values: Tensor) -> Iterator[tuple[str, Box]]:
        """What `values`, which has the parameter's shape, holds of each Hugging Face tensor. Padding juts out."""
        tensor, rule = self._within(values), self.rule
        if len(rule.parts) == 1:
            pieces: Sequence[Tensor] = [tensor]
        else:
            blocks = tensor.unflatten(0, (max(1, rule.num_blocks // self.num_shards), -1))
            sizes = [shape[0] // self.num_shards // len(blocks) for shape in rule.parts.values()]
            pieces = [piece.flatten(0, 1) for piece in blocks.split(sizes, dim=1)]
        for name, piece in zip(rule.parts, pieces, strict=True):
            corner = (0, self.shard * piece.shape[1]) if rule.split == "columns" else (self.shard * len(piece), 0)
            yield name, Box(corner[: piece.dim()], piece)

    def _within(self, values: Tensor) -> Tensor:
        return values if self.index is None else values[self.index]

    def _runs(self) -> list[tuple[int, int, tuple[int, int]]]:
        """Rows that stay together in the whole tensor: the first, their number, and their corner there."""
        rows, whole_rows = len(self.tensor), self.rule.shape[0]
        if self.rule.split == "columns":
            return [(0, rows, (0, self.shard * self.tensor.shape[1]))]
        if self.rule.split == "gated":
            half = rows // 2
            return [(part * half, half, (part * whole_rows // 2 + self.shard * half, 0)) for part in range(2)]
        return [(0, min(rows, whole_rows - self.shard * rows), (self.shard * rows, 0))]


def join(rule: Rule, parts: Sequence[Tensor]) -> Tensor:
    if len(parts) == 1:
        return parts[0]
    return torch.cat([part.unflatten(0, (rule.num_blocks, -1)) for part in parts], dim=1).flatten(0, 1)


def split(rule: Rule, whole: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Views, where the layout allows."""
    sizes = [shape[0] // rule.num_blocks for shape in rule.parts.values()]
    parts = whole.unflatten(0, (rule.num_blocks, -1)).split(sizes, dim=1)
    return zip(rule.parts, (part.flatten(0, 1) for part in parts), strict=True)


def copy_overlap(source: Box, target: Box) -> int:
    """Returns how many elements the two have in common."""
    low = tuple(map(max, source.corner, target.corner))
    high = tuple(map(min, *(map(sum, zip(box.corner, box.tensor.shape, strict=True)) for box in (source, target))))

    def common(box: Box) -> Tensor:
        sides = zip(low, high, box.corner, strict=True)
        return box.tensor[tuple(slice(first - at, max(first, last) - at) for first, last, at in sides)]

    return common(target).copy_(common(source)).numel()
