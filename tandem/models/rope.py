"""Rotary position embeddings, with Llama 3's and YaRN's scaling."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tandem.models.fields import Fields, NoFamily

KINDS = ("default", "linear", "llama3", "yarn")
FIELDS = (
    *("rope_type", "rope_theta", "factor", "original_max_position_embeddings", "low_freq_factor", "high_freq_factor"),
    *("beta_fast", "beta_slow", "mscale", "mscale_all_dim", "attention_factor", "truncate"),
)
FULL, SLIDING = "full_attention", "sliding_attention"


@dataclass(frozen=True)
class Rope:
    base: float
    kind: str = "default"
    factor: float = 1.0
    original_length: int = 0
    turns: tuple[float, float] = (0, 0)
    """Two thresholds on a frequency's rotations within the original length. Below the first, it is divided by `factor`.
    Above the second, it is left alone."""
    magnitude: float = 1.0
    """The factor by which YaRN multiplies the rotated numbers."""
    mscales: tuple[float, float] = (0, 0)
    """YaRN's `mscale` and `mscale_all_dim`."""
    truncates: bool = True
    """Whether YaRN rounds the ends of its ramp to whole frequencies."""

    @property
    def all_dim_magnitude(self) -> float:
        """The factor by which DeepSeek's YaRN multiplies whole queries and keys."""
        return _mscale(self.factor, self.mscales[1])

    @property
    def sglang_correction(self) -> dict[str, float]:
        """An override for SGLang, which ignores YaRN's `attention_factor` and reads `attn_factor` instead."""
        factor = self.magnitude / _default_magnitude(self.factor, *self.mscales)
        return {"attn_factor": factor} if self.kind == "yarn" and not math.isclose(factor, 1) else {}

    def frequency_factors(self, size: int) -> list[float]:
        """The factor for each frequency of a head that has `size` rotated numbers."""
        kept = (min(1, max(0, self._unscaled_fraction(pair, size))) for pair in range(size // 2))
        return [part + (1 - part) / self.factor for part in kept]

    def _unscaled_fraction(self, pair: int, size: int) -> float:
        low, high = self.turns
        circles = self.original_length / (2 * math.pi)
        if self.kind == "llama3":
            return (circles * self.base ** (-2 * pair / size) - low) / (high - low)
        if self.kind == "yarn":
            first, last = (size / 2 * math.log(circles / turns, self.base) for turns in (high, low))
            first, last = (math.floor(first), math.ceil(last)) if self.truncates else (first, last)
            first, last = max(first, 0), min(last, size - 1)
            return 1 - (pair - first) / (last - first or 0.001)
        return 0


def rope_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """Collects RoPE's settings, wherever the version of transformers that saved the config put them."""
    by_type = by_layer_type(config)
    nested = config.get("rope_scaling") or by_type.get(FULL) or config.get("rope_parameters") or {}
    settings = {name: config.get(name) for name in ("rope_theta", "partial_rotary_factor")}
    if settings["rope_theta"] is None and isinstance(newer := by_type.get(FULL) or config.get("rope_parameters"), dict):
        settings["rope_theta"] = newer.get("rope_theta")
    settings |= nested if isinstance(nested, dict) else {"rope_type": nested}
    older_name = settings.pop("type", None)
    settings["rope_type"] = settings.get("rope_type") or older_name or "default"
    return {name: value for name, value in settings.items() if value is not None}


def by_layer_type(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `rope_parameters` if that has an entry for each type of layer, as with Gemma 3 and OLMo 3."""
    given = config.get("rope_parameters")
    return given if isinstance(given, dict) and given.keys() & {FULL, SLIDING} else {}


def sliding_rope(config: Fields, base: float) -> Rope:
    """The RoPE of the layers with a window, which is plain unless the config has an entry for them."""
    settings = rope_settings({"rope_theta": base, "rope_scaling": by_layer_type(config.values).get(SLIDING)})
    return read_rope(Fields(settings, config.source), config.size("max_position_embeddings"))


def read_rope(rope: Fields, context_length: int) -> Rope:
    kind, base = rope.get("rope_type"), rope.number("rope_theta", 10000)
    if kind not in KINDS:
        raise NoFamily(f"its RoPE scaling is {kind!r}")
    if kind in ("default", "linear"):
        return Rope(base) if kind == "default" else Rope(base, kind, rope.number("factor"))
    factor, length = rope.number("factor"), rope.size("original_max_position_embeddings", context_length)
    if kind == "llama3":
        if (low := rope.number("low_freq_factor")) >= (high := rope.number("high_freq_factor")):
            raise rope.error("low_freq_factor should be below high_freq_factor")
        return Rope(base, kind, factor, length, (low, high))
    rotated, whole = (rope.number(name) if rope.get(name) else 0 for name in ("mscale", "mscale_all_dim"))
    magnitude = _default_magnitude(factor, rotated, whole)
    turns = rope.number("beta_slow", 1), rope.number("beta_fast", 32)
    magnitude = rope.number("attention_factor", magnitude)
    return Rope(base, kind, factor, length, turns, magnitude, (rotated, whole), rope.switch("truncate", True))


def _default_magnitude(factor: float, rotated: float, whole: float) -> float:
    return _mscale(factor, rotated) / _mscale(factor, whole) if rotated and whole else _mscale(factor, 1)


def _mscale(factor: float, rate: float) -> float:
    return 1 + 0.1 * rate * math.log(max(1, factor))
