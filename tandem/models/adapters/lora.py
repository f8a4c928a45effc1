"""LoRA's tensor table: which matrices get an adapter, and a Rule for each A and B, under PEFT's names."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import Literal

from tandem.models.architecture import Architecture
from tandem.models.rule import Rule, Shape, Split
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
            if base.role == "linear"
            and (not self.targets or any(_is_named(_loaded(base, name), each) for each in self.targets))
        }

    def rules_of(self, base: Rule) -> Iterator[Rule]:
        """Yields A, which stacks those of the parts, and B, whose rows are laid out and split like the matrix's."""
        if not (parts := self.parts_of(base)):
            return
        by_columns, module = base.split == "columns", base.name.removesuffix("weight")
        a: dict[str, Shape] = {_peft_name(base, name, "A"): (self.rank, shape[1]) for name, shape in parts.items()}
        b: dict[str, Shape] = {_peft_name(base, name, "B"): (shape[0], self.rank) for name, shape in parts.items()}
        base = base if next(iter(base.parts)) in parts else replace(base, first_sections=())
        split: Split | None = "columns" if by_columns else None
        yield replace(base, name=f"{module}lora_A", parts=a, split=split, num_blocks=1, first_sections=())
        yield replace(base, name=f"{module}lora_B", parts=b, split=None if by_columns else base.split)


@cache
def adapter_rules(model: Architecture, lora: Lora) -> list[Rule]:
    return [each for base in rules(model) for each in lora.rules_of(base)]


def adapter_shapes(model: Architecture, lora: Lora) -> dict[str, Shape]:
    return {name: shape for rule in adapter_rules(model, lora) for name, shape in rule.parts.items()}


@cache
def adapted_matrices(model: Architecture) -> dict[str, str]:
    """Maps the name of each A that an adapter can have to the model's tensor that it belongs to."""
    return {_peft_name(rule, name, "A"): name for rule in rules(model) if rule.role == "linear" for name in rule.parts}


def module_names(model: Architecture, lora: Lora) -> list[str]:
    """The last parts of the names of the adapted modules, such as `q_proj`."""
    return sorted({name.split(".")[-3] for name in adapter_shapes(model, lora)})


def check_targets(model: Architecture, lora: Lora) -> None:
    known = module_names(model, replace(lora, targets=()))
    if not known:
        raise InputError(f"LoRA can't train {model.class_name}, whose blocks have no linear layer of torch's.")
    if unknown := [each for each in lora.targets if each not in known]:
        hint = did_you_mean(unknown[0], known)
        raise InputError(f"lora.targets: the blocks have no {unknown[0]}.{hint} They have {', '.join(known)}.")
    if model.experts and "up_proj" in known and len({"gate_proj", "up_proj"} & {*lora.targets}) == 1:
        raise InputError("lora.targets: with experts, peft takes gate_proj and up_proj only together.")


def _is_named(tensor: str, target: str) -> bool:
    return tensor.endswith(f".{target}.weight")


def _loaded(base: Rule, matrix: str) -> str:
    return dict(zip(base.parts, base.loaded_as, strict=False)).get(matrix, matrix)


def _peft_name(base: Rule, matrix: str, which: str) -> str:
    return f"{PREFIX}{_loaded(base, matrix).removesuffix('weight')}lora_{which}.weight"
