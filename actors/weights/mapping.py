"""Pure functions that map between Hugging Face's tensors, Megatron's whole tensors, and one rank's shards of them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from tandem.models.rule import Rule, Shape


@dataclass(frozen=True)
class Box:
    """A rectangular part of a whole tensor. `corner` is the index of its first element there."""

    corner: Shape
    tensor: Tensor

    @classmethod
    def whole(cls, tensor: Tensor) -> "Box":
        return cls((0,) * tensor.dim(), tensor)


@dataclass(frozen=True)
class HeldTensor:
    """The tensor that a rank holds for a rule: number `shard` of the `num_shards` that its `split` makes."""

    rule: Rule
    parameter: Tensor
    shard: int = 0
    num_shards: int = 1
    index: int | None = None
    """The expert's index in a parameter that stacks this rank's experts."""

    @property
    def tensor(self) -> Tensor:
        return self.within(self.parameter.detach())

    def boxes(self, flat: Tensor | None = None, start: int = 0) -> Iterator[Box]:
        """Yields views of the tensor without its padding, or of `flat`, a slice of the parameter from `start` on."""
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

    def fill(self, whole: Tensor) -> None:
        """Copies this rank's part of Megatron's whole tensor in."""
        for box in self.boxes():
            copy_overlap(Box.whole(whole), box)

    def parts(self, tensor: Tensor) -> Iterator[tuple[str, Box]]:
        """Splits values that are shaped like `self.tensor` into boxes of the Hugging Face tensors, with any padding.

        A box has at most two dimensions, as `as_matrix` gives them.
        """
        rule, shard, num_shards = self.rule, self.shard, self.num_shards
        if rule.split == "gated" and num_shards > 1:
            pieces = tensor.split([length // num_shards for _, _, length in rule.sections])
            for (name, first, _), piece in zip(rule.sections, pieces, strict=True):
                yield name, Box((first + shard * len(piece), 0)[: piece.dim()], piece)
        elif len(rule.parts) == 1:
            corner = (0, shard * tensor.shape[1]) if rule.split == "columns" else (shard * len(tensor), 0)
            yield next(iter(rule.parts)), Box(corner[: tensor.dim()], tensor)
        elif num_shards <= rule.num_blocks:
            blocks = tensor.unflatten(0, (rule.num_blocks // num_shards, -1))
            sizes = [shape[0] // rule.num_blocks for shape in rule.parts.values()]
            for name, piece in zip(rule.parts, blocks.split(sizes, dim=1), strict=True):
                yield name, Box((shard * len(blocks) * piece.shape[1], 0)[: tensor.dim()], piece.flatten(0, 1))
        else:  # Several ranks divide one block, wherever its parts begin.
            block, within = divmod(shard, num_shards // rule.num_blocks)
            first = -within * len(tensor)  # Where the part begins, counted from this rank's first row.
            for name, shape in rule.parts.items():
                size = shape[0] // rule.num_blocks
                piece = tensor[max(0, first) : max(0, first + size)]
                yield name, Box((block * size + max(0, -first), 0)[: tensor.dim()], piece)
                first += size

    def within(self, values: Tensor) -> Tensor:
        """Picks this tensor's entries from values that are shaped like the parameter."""
        own = values if self.index is None else values[self.index]
        return own if own.dim() in (1, 2) else own.view(-1, *self.rule.shape[1:])

    def _runs(self) -> list[tuple[int, int, tuple[int, int]]]:
        """The runs of rows that are consecutive in the whole tensor too: first row, length, and corner there."""
        rows, whole_rows = len(self.tensor), self.rule.shape[0]
        if self.rule.split == "columns":
            return [(0, rows, (0, self.shard * self.tensor.shape[1]))]
        if self.rule.split == "gated":
            lengths = [length // self.num_shards for _, _, length in self.rule.sections]
            firsts = zip(accumulate(lengths, initial=0), lengths, strict=False)
            return [(first, size, (first * self.num_shards + self.shard * size, 0)) for first, size in firsts]
        return [(0, min(rows, whole_rows - self.shard * rows), (self.shard * rows, 0))]


def as_matrix(tensor: Tensor) -> Tensor:
    """Gives a Hugging Face tensor one or two dimensions, as a rule's shape has."""
    return tensor.flatten(1) if tensor.dim() > 2 else torch.atleast_1d(tensor)


def join(rule: Rule, parts: Sequence[Tensor]) -> Tensor:
    """Stacks Hugging Face tensors into Megatron's whole tensor."""
    if len(parts) == 1:
        return as_matrix(parts[0])
    return torch.cat([as_matrix(part).unflatten(0, (rule.num_blocks, -1)) for part in parts], dim=1).flatten(0, 1)


def split(rule: Rule, whole: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Splits Megatron's whole tensor into its Hugging Face tensors, which are views where the layout allows."""
    held = HeldTensor(rule, whole)
    return ((name, box.tensor.view(rule.parts[name])) for name, box in held.parts(held.within(whole)))


def copy_overlap(source: Box, target: Box) -> int:
    """Copies the elements that the two boxes have in common, and returns their number."""
    low = tuple(map(max, source.corner, target.corner))
    high = tuple(map(min, *(map(sum, zip(box.corner, box.tensor.shape, strict=True)) for box in (source, target))))

    def common(box: Box) -> Tensor:
        sides = zip(low, high, box.corner, strict=True)
        return box.tensor[tuple(slice(first - at, max(first, last) - at) for first, last, at in sides)]

    return common(target).copy_(common(source)).numel()
