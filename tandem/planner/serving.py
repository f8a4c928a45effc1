"""What the policy's servers can do for the trainer: take an adapter or changes, and tell which experts they chose."""

from tandem.config.schema import Config
from tandem.models.adapters.lora import adapter_rules, module_names
from tandem.models.architecture import Architecture
from tandem.models.layers.attention import GroupedQueryAttention
from tandem.system.errors import InputError

MAX_ADAPTER_NUMBERS = 1 << 28
"""An adapter travels in one request, with a copy for each of a server's ranks. Past this, merged weights are sent."""
QKV, GATE_UP = {"q_proj", "k_proj", "v_proj"}, {"gate_proj", "up_proj"}


def takes_adapter(config: Config, model: Architecture, engine: str, size: int) -> bool:
    """Whether a server of `size` ranks that keeps its weights between steps can take the run's adapter."""
    if not ((lora := config.lora.adapter) and config.rollout.sync_adapter):
        return False
    if size * sum(rule.size for rule in adapter_rules(model, lora)) > MAX_ADAPTER_NUMBERS:
        return False
    if engine != "sglang":
        return True
    # SGLang fuses matrices, and fills in only a missing k_proj. Its adapters for experts and latents are untested.
    names = {*module_names(model, lora)}
    is_whole = (names >= QKV - {"k_proj"} or not names & QKV) and len(names & GATE_UP) != 1
    is_dense = model.has_known_names and all(type(each.attention) is GroupedQueryAttention for each in model.layers)
    is_dense &= "gate_up_proj" not in names
    return is_whole and is_dense and not (model.experts and names - QKV - {"o_proj"})


def check_delta_sync(model: Architecture, *, colocated: bool, on_sglang: bool) -> None:
    if colocated:
        raise InputError("rollout.sync delta can't go with rollout.colocate, where servers give up their weights.")
    is_plain = model.has_known_names and all(type(each.attention) is GroupedQueryAttention for each in model.layers)
    if on_sglang and (model.experts or not is_plain):
        raise InputError(
            "On SGLang, rollout.sync delta needs a dense model with plain attention. It rearranges others."
        )


def replays_routes(config: Config, model: Architecture, *, servers_tell: bool) -> bool:
    wanted = config.rollout.replay_routes
    if wanted and not model.experts:
        raise InputError("rollout.replay_routes is set, but the model has no experts.")
    if wanted and not servers_tell:
        raise InputError("rollout.replay_routes needs SGLang servers with --enable-return-routed-experts.")
    return bool(model.experts) and servers_tell and wanted is not False
