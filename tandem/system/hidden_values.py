"""Tells which values may be credentials, and so must not be stored or shown."""

import re

HIDDEN = re.compile(r"<hidden ([0-9a-f]{8})>")
KNOWN_VARIABLE = re.compile(
    r"(NCCL|TORCH|TORCHINDUCTOR|PYTORCH|GLOO|NVTE|CUDA|CUDNN|CUBLAS|NVSHMEM|UCX|FI|TRITON|SGLANG|SGL|FLASHINFER|RAY|OMP"
    r"|MKL|OPENBLAS|GLIBC|MALLOC|HF|TOKENIZERS|TRANSFORMERS|WANDB|LD|LC|XDG)_\w+"
    r"|PYTHON\w+|PATH|HOME|TMPDIR|LANG|TZ|MASTER_(ADDR|PORT)|no_proxy|NO_PROXY"
)
MAY_BE_SECRET = re.compile(
    r"(^|_)(TOKEN|(?!PKEY)[A-Z]*KEY|PAT|PASS\w*|PW|AUTH\w*|CRED\w*|COOKIE|BEARER|PIN|DSN)(_|\d|$)|SECRET|PASSW",
    re.IGNORECASE,
)
"""Matches a name that suggests a credential. PKEY, as in NCCL_IB_PKEY, is only InfiniBand's partition key."""
SWITCH = re.compile(r"|-?\d{1,3}(\.\d{1,3})?|true|false|yes|no|on|off", re.IGNORECASE)
URL_WITH_SECRET = re.compile(r"://\S*[@?]")


def is_harmless(name: str, value: str) -> bool:
    """Says whether an environment variable is known not to be a credential."""
    if MAY_BE_SECRET.search(name):
        return value.lower() in ("", "0", "1", "true", "false")
    return bool(SWITCH.fullmatch(value) or (KNOWN_VARIABLE.fullmatch(name) and not URL_WITH_SECRET.search(value)))
