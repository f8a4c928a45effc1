"""Encodes the weights that changed since the last sync, exactly, and loads them into a server.

SGLang imports this file as `weight_delta`, maybe in another venv, so it imports nothing of Tandem's.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

NamedTensors = Sequence[tuple[str, Tensor]]
MAX_GAP = 255
"""A value's place is a byte, its distance from the one before. So every 255th value is sent, changed or not."""
AS_BITS = {2: torch.int16, 4: torch.int32}


def encode(new: Mapping[str, Tensor], old: Mapping[str, Tensor] | None) -> NamedTensors:
    """Returns the values under a list of their tensors, and their gaps. Without `old`, it encodes every value."""
    listed, values, gaps = [], [], [torch.zeros(0, dtype=torch.uint8)]
    for name, tensor in new.items():
        sent = tensor.flatten()
        if old is not None:
            changed = sent.view(bits := AS_BITS[sent.itemsize]) != old[name].flatten().view(bits)
            changed[::MAX_GAP] = True
            if int(changed.sum()) * (sent.itemsize + 1) < sent.nbytes:
                sent = sent[places := changed.nonzero()[:, 0]]
                gaps.append(places.diff(prepend=places[:1]).to("cpu", torch.uint8))
        listed.append([name, list(tensor.shape), str(tensor.dtype).removeprefix("torch."), len(sent)])
        values.append(sent.view(torch.uint8).cpu())
    return [(json.dumps(listed), torch.cat(values)), ("gaps", torch.cat(gaps))]


def decode(encoded: NamedTensors) -> Iterator[tuple[str, Tensor]]:
    """Yields each tensor, with NaN where it is unchanged."""
    (listed, values), (_, gaps) = encoded
    for name, shape, dtype, count in json.loads(listed):
        whole = values.new_full(shape, torch.nan, dtype=getattr(torch, dtype))
        own, values = values.tensor_split([count * whole.itemsize])
        sent = own.clone().view(whole.dtype)  # The copy is aligned.
        if count < whole.numel():
            own, gaps = gaps.tensor_split([count])
            whole.view(-1)[own.cumsum(0)] = sent
        yield name, whole if count < whole.numel() else sent.view(shape)


def copy_changes(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    source = source.to(target.device)
    return torch._C.TensorBase.copy_(target, target.where(source.isnan(), source))


def load_into_sglang(model: Any, encoded: NamedTensors) -> None:
    """The model's own loader fuses and shards the tensors, and ends in `copy_`. Meanwhile that skips the NaNs."""
    with patch.object(Tensor, "copy_", copy_changes):
        model.load_weights(decode(encoded))
