"""Replaces the engine's weights, from the trainer's broadcast or from a folder."""

from datetime import timedelta
from pathlib import Path

import torch

from actors.engine import protocol
from actors.engine.decoder import Decoder
from actors.engine.protocol import Refusal
from actors.rendezvous import join_store
from actors.weights.broadcast import BroadcastGroup
from actors.weights.files import read_tensor
from actors.weights.link import JOIN_SECONDS
from tandem.errors import InputError
from tandem.models.weights import check_weights

TIMEOUT = timedelta(minutes=10)


class Updates:
    """Not thread-safe: call it from the thread that steps the scheduler."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self._groups: dict[str, BroadcastGroup] = {}
        self._open = False

    def begin(self) -> None:
        if self._open:
            raise Refusal("a weight-update session is already open; call end_weight_update() first")
        self._open = True

    def end(self) -> None:
        if not self._open:
            raise Refusal("no weight-update session is open; call begin_weight_update() first")
        self._open = False

    def join_group(self, request: protocol.InitGroup) -> None:
        if request.group_name in self._groups:
            raise Refusal(f"The group {request.group_name} exists already. Destroy it first.")
        try:
            patience = timedelta(seconds=JOIN_SECONDS)
            store = join_store(request.master_address, request.master_port, request.world_size, patience)
            self._groups[request.group_name] = BroadcastGroup(
                store, request.group_name, request.backend, request.rank_offset, request.world_size, TIMEOUT
            )
        except (RuntimeError, AssertionError) as error:  # torch asserts where it has no CUDA
            raise Refusal(f"Failed to join the group {request.group_name}: {error}") from None

    def leave_group(self, request: protocol.Group) -> None:
        self._group(request.group_name).close()
        del self._groups[request.group_name]

    def from_broadcast(self, request: protocol.FromDistributed) -> None:
        if not self._open:
            raise Refusal("update_weights_from_distributed must run between begin_weight_update() and its end")
        if not len(request.names) == len(request.dtypes) == len(request.shapes):
            raise Refusal("names, dtypes and shapes differ in length.")
        group, misfits = self._group(request.group_name), []
        for name, dtype, shape in zip(request.names, request.dtypes, request.shapes, strict=True):
            target = self._decoder.parameters.get(name)
            if target is None or list(target.shape) != shape:
                misfits.append(f"{name} {shape}")
                target = torch.empty(shape)  # Receive it all the same, or the trainer would wait.
            try:
                group.receive(target, getattr(torch, dtype))
            except RuntimeError as error:
                raise Refusal(f"The broadcast broke at {name}, so the weights are now mixed: {error}") from None
        if misfits:
            raise Refusal(f"The model has no tensor {', '.join(misfits)}. The weights may now be mixed.")

    def from_disk(self, request: protocol.FromDisk) -> None:
        try:
            stored = check_weights(Path(request.model_path), self._decoder.architecture)
        except InputError as error:
            raise Refusal(str(error)) from None
        for name, parameter in self._decoder.parameters.items():
            parameter.copy_(read_tensor(name, stored[name]))

    def _group(self, name: str) -> BroadcastGroup:
        if name not in self._groups:
            raise Refusal(f"The group {name} does not exist.")
        return self._groups[name]
