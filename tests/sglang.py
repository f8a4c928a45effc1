"""Real SGLang, on the CPU."""

import os
from pathlib import Path

import pytest

from tests.commands import ROOT

OPTIONS = {
    "attention_backend": "torch_native",
    "sampling_backend": "pytorch",
    "grammar_backend": "none",
    "disable_overlap_schedule": True,
    "max_total_tokens": 8192,
    "max_running_requests": 32,
}
TWO_RANKS = {"SGLANG_CPU_OMP_THREADS_BIND": "0|1"}


def python():
    path = Path(os.environ.get("SGLANG_VENV", ROOT / ".venv-sglang")) / "bin/python"
    if not path.exists():
        pytest.skip("SGLang is not installed: run `make test-services`")
    return str(path)


def settings():
    options = {f"rollout.sglang.{name}": str(value).lower() for name, value in OPTIONS.items()}
    return {"rollout.engine": "sglang", "rollout.python": python(), **options}
