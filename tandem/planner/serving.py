"""What servers can do for the trainer: take an adapter, changes or FP8, and tell which experts they chose."""

from collections.abc import Collection

from tandem.config.schema import Config
from tandem.models.adapters.lora import adapter_rules, module_names
from tandem.models.architecture import Architecture
from tandem.models.layers.attention import GroupedQueryAttention
from tandem.models.table import FP8_BLOCK, FP8_MATRIX, tensor_shapes
from tandem.planner.layout import Layout
from tandem.system.errors import InputError

MAX_ADAPTER_NUMBERS = 1 << 28
"""An adapter travels in one request, with a copy for each of a server's ranks. Past this, merged weights are sent."""
QKV, GATE_UP = {"q_proj", "k_proj", "v_proj"}, {"gate_proj", "up_proj"}


def takes_adapter(config: Config, model: Architecture, engine: str, size: int) -> bool:
    """Whether a server of `size` ranks that keeps its weights between steps can take the run's adapter."""
    if not ((lora := config.lora.adapter) and config.rollout.sync_adapter) or config.rollout.fp8:
        return False
    if size * sum(rule.size for rule in adapter_rules(model, lora)) > MAX_ADAPTER_NUMBERS:
        return False
    if engine != "sglang":
        return True
    # SGLang fuses matrices, and fills in only a missing k_proj. Its adapters for experts and latents are untested.
    names = {*module_names(model, lora)}
    is_whole = (names >= QKV - {"k_proj"} or not names & QKV) and len(names & GATE_UP) != 1
    is_dense = _is_plain(model) and "gate_up_proj" not in names
    return is_whole and is_dense and not (model.experts and names - QKV - {"o_proj"})


def check_delta_sync(model: Architecture, *, colocated: bool, on_sglang: bool) -> None:
    if colocated:
        raise InputError(
            "rollout.sync delta can't go with rollout.colocate, which is the default on one GPU: colocated servers "
            "give up their weights in each step. Leave rollout.sync out."
        )
    if on_sglang and (model.experts or not _is_plain(model)):
        raise InputError(
            "On SGLang, rollout.sync delta needs a dense model with plain attention, because SGLang rearranges the "
            "weights of experts and of other attention. Leave rollout.sync out."
        )


def check_fp8(model: Architecture, layout: Layout, generations: Collection[str]) -> None:
    """`generations` are those of the cluster's GPUs."""
    needs = {
        "SGLang servers that Tandem starts on GPUs": (layout.engine, layout.device) == ("sglang", "cuda"),
        "a trainer in bfloat16": layout.trains and layout.dtype == "bfloat16",
        "rollout.sync broadcast or handles": layout.sync in ("broadcast", "handles"),
        "Hopper GPUs. On Blackwell, SGLang repacks the scales": "Blackwell" not in generations,
        "a model of a known family with plain attention": _is_plain(model),
    }
    if missing := next((what for what, holds in needs.items() if not holds), None):
        raise InputError(f"rollout.fp8 needs {missing}.")
    for name, shape in tensor_shapes(model).items():
        for size in set(layout.server_sizes) if name.endswith(FP8_MATRIX) else ():
            parts = min(size, model.num_kv_heads) if name.endswith(("k_proj.weight", "v_proj.weight")) else size
            split, whole = shape[::-1] if name.endswith(("o_proj.weight", "down_proj.weight")) else shape
            if split % (parts * FP8_BLOCK) or whole % FP8_BLOCK:
                problem = f"{name} has the shape {list(shape)}"
                if not (split % FP8_BLOCK or whole % FP8_BLOCK):
                    problem += f", and rollout.tp is {size}. Choose one that divides {split // FP8_BLOCK}"
                raise InputError(f"rollout.fp8 needs whole blocks of {FP8_BLOCK} on each GPU, but {problem}.")


def replays_routes(config: Config, model: Architecture, *, servers_tell: bool) -> bool:
    wanted = config.rollout.replay_routes
    if wanted and not model.experts:
        raise InputError("rollout.replay_routes is set, but the model has no experts.")
    if wanted and not servers_tell:
        raise InputError("rollout.replay_routes needs SGLang servers with --enable-return-routed-experts.")
    return bool(model.experts) and servers_tell and wanted is not False


def _is_plain(model: Architecture) -> bool:
    return model.has_known_names and all(type(each.attention) is GroupedQueryAttention for each in model.layers)
