"""Replaces the engine's weights from a broadcast, IPC handles, changes or a folder, and reports their checksums."""

import pickle
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path

import torch

from actors.cluster.rendezvous import join_store
from actors.engine import protocol
from actors.engine.decoder import Decoder
from actors.engine.protocol import Refusal
from actors.weights.adapter import deserialize
from actors.weights.files import read_tensor
from actors.weights.transfer import flat, weight_delta
from actors.weights.transfer.broadcast import BroadcastGroup
from actors.weights.transfer.checksums import served_checksums
from actors.weights.transfer.handles import open_handle
from actors.weights.transfer.protocol import JOIN_SECONDS, Sharding
from tandem.config.sglang import DELTA_LOADER
from tandem.models.served import served_tensors
from tandem.models.weights import check_weights
from tandem.system.errors import InputError

TIMEOUT = timedelta(minutes=10)


class Updates:
    """Carries out weight updates. It is not thread-safe, so call it from the thread that steps the scheduler."""

    def __init__(self, decoder: Decoder, before_change: Callable[[], None]) -> None:
        self._decoder, self._before_change = decoder, before_change
        self._groups: dict[str, BroadcastGroup] = {}
        self._open = False

    def begin(self) -> None:
        if self._open:
            raise Refusal("a weight-update session is already open; call end_weight_update() first")
        self._need_memory()
        self._before_change()
        self._open = True

    def end(self) -> None:
        if not self._open:
            raise Refusal("no weight-update session is open; call begin_weight_update() first")
        self._open = False

    def join_group(self, request: protocol.InitGroup) -> None:
        if request.group_name in self._groups:
            raise Refusal(f"The group {request.group_name} exists already. Destroy it first.")
        try:
            timeout = timedelta(seconds=JOIN_SECONDS)
            store = join_store(request.master_address, request.master_port, request.world_size, timeout)
            self._groups[request.group_name] = BroadcastGroup(
                store, request.group_name, request.backend, request.rank_offset, request.world_size, TIMEOUT
            )
        except (RuntimeError, AssertionError) as error:  # torch asserts where it has no CUDA
            raise Refusal(f"Failed to join the group {request.group_name}: {error}") from None

    def leave_group(self, request: protocol.WeightGroup) -> None:
        self._group(request.group_name).close()
        del self._groups[request.group_name]

    def from_broadcast(self, request: protocol.FromDistributed) -> None:
        if not self._open:
            raise Refusal("update_weights_from_distributed must run between begin_weight_update() and its end")
        if not len(request.names) == len(request.dtypes) == len(request.shapes):
            raise Refusal("names, dtypes and shapes differ in length.")
        group, mismatches = self._group(request.group_name), []
        dtypes = [getattr(torch, each) for each in request.dtypes]
        entries = list(map(flat.FlatTensor, request.names, request.shapes, dtypes))
        for together in [entries] if request.load_format else [[each] for each in entries]:
            try:
                received = flat.views(group.receive(flat.num_bytes(together)), together)
            except RuntimeError as error:
                raise Refusal(f"The broadcast broke, so the weights are now mixed: {error}") from None
            for name, tensor in received.items():
                if (target := self._decoder.parameters.get(name)) is None or target.shape != tensor.shape:
                    mismatches.append(f"{name} {list(tensor.shape)}")  # Keep receiving, or the trainer would hang.
                else:
                    target.copy_(tensor)
        if self._decoder.compute.on_gpu:
            torch.cuda.synchronize()  # NCCL only queues its work.
        if mismatches:
            raise Refusal(f"The model has no tensor {', '.join(mismatches)}. The weights may now be mixed.")

    def from_tensor(self, request: protocol.FromTensor) -> None:
        if not self._open:
            raise Refusal("update_weights_from_tensor must run between begin_weight_update() and its end")
        try:
            [text], is_delta = request.serialized_named_tensors, request.load_format == DELTA_LOADER
            for name, tensor in weight_delta.decode(deserialize(text)) if is_delta else open_handle(text):
                (weight_delta.copy_changes if is_delta else torch.Tensor.copy_)(self._decoder.parameters[name], tensor)
        except (RuntimeError, ValueError, KeyError, TypeError, EOFError, pickle.UnpicklingError) as error:
            raise Refusal(f"The tensors can't be used, so the weights may now be mixed: {error!r}") from None
        if self._decoder.compute.on_gpu:
            torch.cuda.synchronize()  # The trainer fills its buffer anew once we answer.

    def checksums(self, request: protocol.WeightsChecker) -> dict[str, str]:
        """Returns checksums under SGLang's tensor names. As in SGLang, a client can recompute only `raw_checksum`."""
        self._need_memory()
        model, parameters, found = self._decoder.architecture, self._decoder.parameters, {}
        fused, raw = served_tensors(model), request.action == "raw_checksum"
        for name in (raw and request.names) or fused:
            if name not in fused:
                raise Refusal(f"The model has no tensor {name}.")
            parts = {part: parameters[part] for part in fused[name]}
            total = sum(int(part.flatten().view(torch.int16).sum(dtype=torch.int16)) for part in parts.values())
            found[name] = served_checksums(model, parts, Sharding())[0] if raw else f"{total % 2**64:016x}"
        return found

    def from_disk(self, request: protocol.FromDisk) -> None:
        self._need_memory()
        try:
            stored = check_weights(Path(request.model_path), self._decoder.architecture)
        except InputError as error:
            raise Refusal(str(error)) from None
        self._before_change()
        for name, parameter in self._decoder.parameters.items():
            parameter.copy_(read_tensor(stored[name]))

    def _need_memory(self) -> None:
        if not self._decoder.has_weights:
            raise Refusal("The weights' memory is released. Resume it first.")

    def _group(self, name: str) -> BroadcastGroup:
        if name not in self._groups:
            raise Refusal(f"The group {name} does not exist.")
        return self._groups[name]
