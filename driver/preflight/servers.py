"""Asks the servers of `rollout.urls` whether they serve this model, and whether they will take its weights."""

import hashlib
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import numpy as np
import requests

from driver.prepare.description import ModelDescription
from tandem.config.schema import Config
from tandem.config.sglang import DELTA_LOADER, quantizing
from tandem.models.adapters.lora import module_names
from tandem.models.architecture import Architecture
from tandem.models.config import read_architecture
from tandem.models.served import name_mismatch
from tandem.models.weights import StoredTensor, stored_tensors
from tandem.planner.layout import Layout
from tandem.planner.serving import check_delta_sync, replays_routes, takes_adapter
from tandem.system.environment import SERVER_KEY
from tandem.system.errors import InputError

TIMEOUTS = (3, 120)
"""The seconds to wait for a connection, and for an answer."""


def attach(layout: Layout, config: Config, key: str, description: ModelDescription, weights: Path | None) -> Layout:
    """Returns the layout with the servers' sizes, and with a kind of weight sync that all of them support."""
    rollout, model = config.rollout, description.architecture
    with ThreadPoolExecutor(32) as threads:
        probes = [ServerProbe(url, key) for url in rollout.urls]
        found = list(threads.map(lambda probe: probe.check(layout.dtype, description, weights), probes))
    sync = layout.sync
    for url, info in zip(rollout.urls, found, strict=True):
        if layout.trains and (option := quantizing(info)):
            raise InputError(f"The server at {url} has `{option}` set, so it can't take a trainer's weights.")
        if sync == "delta":
            check_delta_sync(model, colocated=False, on_sglang="version" in info)
            if DELTA_LOADER not in (info.get("custom_weight_loader") or ()):
                raise InputError(f"For rollout.sync delta, start {url} with --custom-weight-loader {DELTA_LOADER}.")
        if any((info.get(name) or 1) > 1 for name in ("dp_size", "pp_size")):
            if rollout.sync in ("broadcast", "delta"):
                raise InputError(f"The server at {url} is data or pipeline parallel, which needs --rollout.sync disk.")
            sync = "disk"
    # NCCL refuses two members on one GPU, and a server on this machine may be on the trainer's.
    apart = all(info["device"] == "cuda" for info in found) and not any(map(_is_here, rollout.urls))
    backend = layout.sync_backend if apart else "gloo"
    layout = replace(layout, server_sizes=tuple(info["tp_size"] for info in found), sync=sync, sync_backend=backend)
    if not layout.trains:
        return layout
    tell = all(info.get("enable_return_routed_experts") for info in found)
    sends_adapter = all(_takes_adapter(config, model, info) for info in found)
    return replace(layout, sends_adapter=sends_adapter, replays_routes=replays_routes(config, model, servers_tell=tell))


def _takes_adapter(config: Config, model: Architecture, info: dict[str, Any]) -> bool:
    """Without strict loading, SGLang would accept a tensor that it has no place for."""
    if not ((lora := config.lora.adapter) and info.get("enable_lora") and info.get("lora_strict_loading")):
        return False
    if "version" not in info:
        return takes_adapter(config, model, "embedded", 1)
    modules, is_alone = (
        info.get("lora_target_modules") or (),
        all((info.get(f"{x}_size") or 1) == 1 for x in ("dp", "pp")),
    )
    has_room = (info.get("max_lora_rank") or 0) >= lora.rank and (
        "all" in modules or {*modules} >= {*module_names(model, lora)}
    )
    return is_alone and has_room and takes_adapter(config, model, "sglang", info["tp_size"])


@dataclass(frozen=True)
class ServerProbe:
    url: str
    key: str
    setting: str = "rollout.urls"
    key_variable: str = SERVER_KEY

    def check(self, dtype: str, description: ModelDescription, weights: Path | None) -> dict[str, Any]:
        """Checks the server without changing it, and returns its `/server_info`."""
        model, served, info = description.architecture, self.request("model_info"), self.request("server_info")
        if served.get("model_type") != model.family:
            raise self.error(f"serves a {served.get('model_type')} model, and this run trains a {model.family}")
        if served.get("preferred_sampling_params"):
            raise self.error("has --preferred-sampling-params, so it would not sample as the trainer computes")
        theirs = model
        with suppress(InputError, OSError):  # Its files may lie on another machine.
            theirs = read_architecture(Path(served["tokenizer_path"]))
        names = (each.name for each in fields(model) if each.name != "generic_because")
        if differing := [name for name in names if getattr(theirs, name) != getattr(model, name)]:
            raise self.error(f"serves {served['tokenizer_path']}, which differs in {', '.join(differing)}")
        ranks = self.request("weights_checker", action="checksum")["ranks"]
        if problem := name_mismatch(model, {name for rank in ranks for name in rank["checksums"]}):
            raise self.error(f"serves another model: it {problem}")

        if (its_dtype := _dtype(info["dtype"], description.config)) != dtype:
            raise self.error(f"computes in {its_dtype}, and this run in {dtype}. Start it with --dtype {dtype}")
        is_fresh, norm = served["weight_version"] == "default", f"{model.prefix}norm.weight"  # It has had no sync.
        if weights and is_fresh and model.has_known_names and (info.get("pp_size") or 1) == 1:
            [rank, *_] = self.request("weights_checker", action="raw_checksum", names=[norm])["ranks"]
            if rank["checksums"][norm] != _checksum(stored_tensors(weights)[norm], dtype):
                raise self.error(f"serves other weights than this model's: {served['model_path']}")
        return info

    def request(self, endpoint: str, **body: Any) -> dict[str, Any]:
        method = "POST" if body else "GET"
        with requests.Session() as http:
            http.trust_env = False
            http.headers["Authorization"] = f"Bearer {self.key}"
            try:
                reply = http.request(method, f"{self.url}/{endpoint}", json=body or None, timeout=TIMEOUTS)
            except requests.RequestException as error:
                raise self.error(f"gives no answer to /{endpoint} ({type(error).__name__})") from None
        if reply.status_code in (401, 403):
            remedy = "Start it with --admin-api-key, with no other key as --api-key, and set {} to that key"
            remedy = remedy if self.key_variable == SERVER_KEY else "Set {} to its API key"
            raise self.error(f"refuses /{endpoint} with {reply.status_code}. {remedy.format(self.key_variable)}")
        with suppress(ValueError):
            if reply.ok and isinstance(content := reply.json(), dict):
                return content
        raise self.error(f"doesn't answer /{endpoint} as SGLang 1.0 does: status {reply.status_code}")

    def error(self, what: str) -> InputError:
        return InputError(f"{self.setting}: the server at {self.url} {what}.")


def _is_here(url: str) -> bool:
    with suppress(OSError), socket.create_server((urlsplit(url).hostname or "", 0)):
        return True
    return False


def _dtype(option: str, config: dict[str, Any]) -> str:
    """Returns the dtype that SGLang uses for this value of its --dtype."""
    if option == "auto":
        return "bfloat16" if (config.get("dtype") or config.get("torch_dtype")) == "bfloat16" else "float16"
    return {"half": "float16", "float": "float32"}.get(option, option)


def _checksum(tensor: StoredTensor, dtype: str) -> str:
    """Returns the SHA-256 of the tensor as float32 or as bfloat16, which is float32's upper half."""
    raw = np.fromfile(tensor.file, np.uint8, tensor.end - tensor.start, offset=tensor.start)
    if tensor.dtype == "BF16":
        bits = raw.view(np.uint16).astype(np.uint32) << 16
    else:
        bits = raw.view(np.float16 if tensor.dtype == "F16" else np.float32).astype(np.float32).view(np.uint32)
    rounded = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).astype(np.uint16)  # Rounds to nearest even.
    return hashlib.sha256((rounded if dtype == "bfloat16" else bits).tobytes()).hexdigest()
