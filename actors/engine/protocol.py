"""The bodies of SGLang's requests, as far as the embedded engine serves them."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt


class SamplingParams(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    max_new_tokens: int = Field(128, ge=0)
    temperature: float = Field(1.0, ge=0)
    top_p: float = Field(1.0, gt=0, le=1)
    top_k: int = Field(-1, ge=-1)
    n: int = Field(1, ge=1, le=4096)
    sampling_seed: int | None = None
    stop_token_ids: list[int] | None = None
    stop: str | list[str] | None = None
    ignore_eos: bool = False


class Generate(BaseModel):
    input_ids: list[int] | list[list[int]] | None = None
    text: str | list[str] | None = None
    sampling_params: SamplingParams | list[SamplingParams] = SamplingParams()
    image_data: str | list[str] | list[list[str]] | None = None
    """Paths or data URLs: those of the one prompt, or a list for each prompt."""
    image_positions: list[list[int]] | None = None
    """Tandem's own field, with the index of each image's placeholder. A model may also sample that token as text."""
    rid: str | None = None
    return_logprob: bool = False
    logprob_start_len: int | list[int] | None = None
    lora_path: str | None = None
    cache_salt: str | None = None
    """With any, the request shares no prefix with an earlier or later one."""
    return_sampling_mask: bool = False
    return_flat_raw_sampling_mask_b64: bool = False
    # The embedded engine lacks these options. They are listed so that asking for one is an error.
    return_routed_experts: Literal[False] = False
    top_logprobs_num: Literal[0] | None = None
    stream: Literal[False] = False


class Abort(BaseModel):
    rid: str = ""
    abort_all: bool = False


class Pause(BaseModel):
    mode: Literal["abort", "retract", "in_place"] = "abort"


class WeightGroup(BaseModel):
    group_name: str = "weight_update_group"


class InitGroup(WeightGroup):
    master_address: str
    master_port: int
    rank_offset: int
    world_size: int
    backend: Literal["nccl", "gloo"] = "nccl"


class FromDistributed(WeightGroup):
    names: list[str]
    dtypes: list[Literal["float32", "bfloat16", "float16"]]
    shapes: list[list[NonNegativeInt]]
    load_format: Literal["flattened_bucket"] | None = None
    """If it is not set, each tensor is broadcast on its own."""
    weight_version: str | None = None


class FromTensor(BaseModel):
    serialized_named_tensors: list[str] = Field(min_length=1, max_length=1)
    load_format: Literal["flattened_bucket", "weight_delta.load_into_sglang"]
    weight_version: str | None = None


class UnloadAdapter(BaseModel):
    lora_name: str = Field(min_length=1)


class LoadAdapter(UnloadAdapter):
    config_dict: dict[str, Any]
    serialized_named_tensors: list[str] = Field(min_length=1, max_length=1)


class MemoryOccupation(BaseModel):
    tags: list[Literal["weights", "kv_cache", "cuda_graph"]] | None = None


class WeightsChecker(BaseModel):
    action: Literal["checksum", "raw_checksum"] = "checksum"
    names: list[str] | None = None


class FromDisk(BaseModel):
    model_path: str
    weight_version: str | None = None


class NewVersion(BaseModel):
    new_version: str
    abort_all_requests: bool = True


class Refusal(Exception):
    """The request is wrong, or comes at the wrong time. The client gets status 400 and the message."""
