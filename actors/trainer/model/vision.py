"""Images in Qwen3.5: its vision tower, which is transformers' module, and RoPE's three positions for each token."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from actors.compute.device import Compute
from tandem.batch import tree
from tandem.batch.packing import Indices, MicroBatch
from tandem.images.processor import Images
from tandem.models.architecture import Architecture, Modules


def tower(modules: Modules, compute: Compute) -> torch.nn.Module:
    import transformers
    from transformers.initialization import no_init_weights

    config = transformers.AutoConfig.for_model(**modules.config).vision_config
    with no_init_weights():
        return transformers.AutoModel.from_config(config, dtype=compute.dtype)


def rope_positions(pack: MicroBatch, model: Architecture, images: Images) -> Indices:
    """Returns the position for each of RoPE's frequencies, [this rank's tokens, frequencies].

    An image's tokens add their row or their column to its first position, and the text goes on after its longer side.
    """
    size = len(pack.mask.positions)
    steps, offsets, starts = np.ones(size, np.int64), np.zeros((size, 3), np.int64), np.zeros(size, np.int64)
    for start, number in pack.images:
        rows, columns = images.expansion(number).grid or (0, 0)
        own = slice(start, start + rows * columns)
        offsets[own, 1:] = np.indices((rows, columns)).reshape(2, -1).T
        steps[own], steps[own.stop - 1] = 0, max(rows, columns)
    for path in tree.paths(pack.mask.positions):
        starts[path] = steps[path].cumsum() - steps[path]
    axes = np.zeros(model.rope_size // 2, np.int64)
    for axis in (1, 2):
        axes[axis : 3 * model.mrope_sections[axis] : 3] = axis
    return np.ascontiguousarray((starts[:, None] + offsets)[np.concatenate(pack.mask.queries)][:, axes])


def with_images(
    hidden: Tensor, own: Indices, pack: MicroBatch, visual: Any, images: Images, compute: Compute
) -> Tensor:
    """Puts the images' features among the embeddings of this rank's tokens. Each image is encoded once."""
    rows, firsts, end = np.full(len(pack.mask.positions), -1), dict[int, int](), 0
    for start, number in pack.images:
        length = len(images.expansion(number).tokens)
        if ((start <= own) & (own < start + length)).any():
            if number not in firsts:
                firsts[number], end = end, end + length
            rows[start : start + length] = firsts[number] + np.arange(length)
    if not firsts:
        return hidden
    pixels, rows = images.pixels(list(firsts)), rows[own]
    values, grids = (compute.upload(pixels[name].numpy()) for name in ("pixel_values", "image_grid_thw"))
    features = visual(values.to(hidden.dtype), grid_thw=grids).pooler_output
    places, sources = compute.upload(np.flatnonzero(rows >= 0)), compute.upload(rows[rows >= 0])
    return hidden.index_copy(0, places, features[sources, None])
