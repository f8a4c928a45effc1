"""Serves one LoRA adapter at a time, merged into the weights, so that decoding costs no more than without it."""

import binascii
import pickle

import torch
from torch import Tensor

from actors.engine import protocol
from actors.engine.decoder import Decoder
from actors.engine.protocol import Refusal
from actors.weights.adapter import deserialize, factors
from tandem.models.adapters.peft_folder import check_tensors, scale_of
from tandem.system.errors import InputError


class Adapters:
    """It is not thread-safe, so call it from the thread that steps the scheduler."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder, self._name = decoder, ""
        self._base: dict[str, Tensor] = {}
        """The matrices as they were, in host memory. Subtracting an adapter again would leave rounding errors."""
        self._merged: set[str] = set()

    def load(self, request: protocol.LoadAdapter) -> None:
        if self._name:
            raise Refusal(f"The adapter {self._name} is loaded, and this engine holds only one. Unload it first.")
        if not self._decoder.has_weights:
            raise Refusal("The weights' memory is released. Resume it first.")
        try:
            lora, tensors = scale_of(request.config_dict), deserialize(request.serialized_named_tensors[0])
            check_tensors(self._decoder.architecture, lora, {name: tuple(each.shape) for name, each in tensors.items()})
        except (InputError, pickle.UnpicklingError, binascii.Error, EOFError, AttributeError) as error:
            raise Refusal(f"The adapter can't be used: {error}") from None
        pairs, device = factors(tensors, self._decoder.architecture), self._decoder.compute.device
        self._restore(self._merged - pairs.keys())
        for name, (b, a) in pairs.items():
            weight = self._decoder.parameters[name]
            if name not in self._base:
                self._base[name] = weight.to("cpu", copy=True)
            terms = self._base[name].to(device).float(), b.to(device), a.to(device)
            if weight.dtype == torch.float32:
                torch.addmm(*terms, alpha=lora.scale, out=weight)
            else:
                weight.copy_(torch.addmm(*terms, alpha=lora.scale))
        self._name, self._merged = request.lora_name, set(pairs)

    def unload(self, request: protocol.UnloadAdapter) -> None:
        """The weights are restored only if a request needs them, since usually the next adapter comes first."""
        if request.lora_name != self._name:
            raise Refusal(f"The adapter {request.lora_name} is not loaded.")
        self._name = ""

    def select(self, name: str | None) -> None:
        """Prepares for a request that names this adapter, or none."""
        if (name or "") != self._name:
            raise Refusal(
                f"The adapter {name} is not loaded." if name else f"Give lora_path {self._name}, or unload it."
            )
        if not name:
            self._restore(self._merged)

    def drop(self) -> None:
        """Goes back to the base model, before its weights are replaced or released."""
        self._restore(self._merged)
        self._name, self._base = "", {}

    def _restore(self, names: set[str]) -> None:
        for name in names:
            self._decoder.parameters[name].copy_(self._base[name])
        self._merged = self._merged - names
