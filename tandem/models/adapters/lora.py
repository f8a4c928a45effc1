"""LoRA's tensor table: which matrices get an adapter, and a Rule for each A and B, under PEFT's names."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import Literal

from tandem.models.architecture import Architecture
from tandem.models.rule import Rule, Shape
from tandem.models.table import rules
from tandem.system.errors import InputError, did_you_mean

PREFIX = "base_model.model."
Variant = Literal["on", "off", "test"]
"""A state of an adapter. `test` adds fixed noise to B: while B is near 0, nothing else shows that a server uses it."""


@dataclass(frozen=True)
class Lora:
    rank: int
    alpha: float
    targets: tuple[str, ...] = ()
    """Module names, as in PEFT's `target_modules`. Without any, it is every linear layer of the blocks."""

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    def parts_of(self, base: Rule) -> dict[str, Shape]:
        """The Hugging Face matrices of a rule that get an adapter."""
        return {
            name: shape
            for name, shape in base.parts.items()
            if is_linear(base) and (not self.targets or any(_is_named(name, each) for each in self.targets))
        }

    def rules_of(self, base: Rule) -> Iterator[Rule]:
        """Yields A, which stacks those of the parts, and B, whose rows are laid out and split like the matrix's."""
        if not (parts := self.parts_of(base)):
            return
        by_columns, module = base.split == "columns", base.name.removesuffix("weight")
        a: dict[str, Shape] = {_peft_name(name, "A"): (self.rank, shape[1]) for name, shape in parts.items()}
        b: dict[str, Shape] = {_peft_name(name, "B"): (shape[0], self.rank) for name, shape in parts.items()}
        yield replace(base, name=f"{module}lora_A", parts=a, split="columns" if by_columns else None, num_blocks=1)
        split = None if by_columns else "rows" if base.split and len(parts) == 1 else base.split
        yield replace(base, name=f"{module}lora_B", parts=b, split=split)


def is_linear(rule: Rule) -> bool:
    """Whether this is a matrix of a layer's attention or MLP. The router is not one."""
    return len(rule.shape) == 2 and ".linear_" in rule.name


@cache
def adapter_rules(model: Architecture, lora: Lora) -> list[Rule]:
    return [each for base in rules(model) for each in lora.rules_of(base)]


def adapter_shapes(model: Architecture, lora: Lora) -> dict[str, Shape]:
    return {name: shape for rule in adapter_rules(model, lora) for name, shape in rule.parts.items()}


def adapted_matrix(peft_name: str) -> str:
    """Returns the name of the model's tensor that one of an adapter's belongs to."""
    return re.sub(r"lora_[AB]\.weight$", "weight", peft_name.removeprefix(PREFIX))


def module_names(model: Architecture, lora: Lora) -> list[str]:
    """The last parts of the names of the adapted modules, such as `q_proj`."""
    return sorted({name.split(".")[-3] for name in adapter_shapes(model, lora)})


def check_targets(model: Architecture, lora: Lora) -> None:
    known = module_names(model, replace(lora, targets=()))
    if unknown := [each for each in lora.targets if each not in known]:
        hint = did_you_mean(unknown[0], known)
        raise InputError(f"lora.targets: the blocks have no {unknown[0]}.{hint} They have {', '.join(known)}.")
    if model.experts and len({"gate_proj", "up_proj"} & {*lora.targets}) == 1:
        raise InputError("lora.targets: with experts, peft takes gate_proj and up_proj only together.")


def _is_named(tensor: str, target: str) -> bool:
    return tensor.endswith(f".{target}.weight")


def _peft_name(matrix: str, which: str) -> str:
    return f"{PREFIX}{matrix.removesuffix('weight')}lora_{which}.weight"
