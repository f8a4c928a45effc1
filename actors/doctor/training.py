"""Checks of the trainer. Each returns what it saw, or raises."""

import math
import re
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from actors.compute.device import Compute
from actors.doctor.fixtures import GROUP_SIZE, make_batch, make_trainer, random_tokens
from actors.doctor.report import expect, free_gib
from actors.engine.decoder import by_stored_name
from actors.trainer.model.attention.kernels import LONG, Kernels
from actors.trainer.trainer import Trainer
from tandem.batch.packing import pack_all, padded
from tandem.models.architecture import Architecture
from tandem.models.config import read_architecture
from tandem.sample import Sample

ROUNDED, REROUTED = 1e-3, 0.2
"""Relative errors that always pass. The second is for MoE, where rounding sends a few tokens to other experts."""


def attention(model: Architecture, compute: Compute) -> str:
    """Compares the kernel with plain float32 attention, on a shared prefix and on one long sequence."""
    kernels = Kernels(model, compute)
    shapes = [(70, [1, 130, 33]), (LONG if compute.on_gpu else 200, [9])]
    output, *gradients = np.max([_attention_errors(kernels, model, compute, *each) for each in shapes], axis=0)
    seen = f"output off by {output:.1e}, gradients by {np.max(gradients):.1e}, with {kernels.description}"
    return expect(all(error < 0.02 for error in (output, *gradients)), seen)


def gradient(folder: Path, compute: Compute, trainer: Trainer | None = None) -> str:
    """Compares each tensor's gradient with transformers'. Its own rounding error in this dtype sets the tolerance."""
    batch, trainer = make_batch(num_groups=2, length=40), trainer or make_trainer(folder, compute, lr=0)
    trainer.train(batch, 1)
    exact = gradient_by_transformers(folder, batch, compute.device, torch.float32)
    ours = _distances(dict(trainer.gradients()), exact)
    theirs = _distances(gradient_by_transformers(folder, batch, compute.device, compute.dtype), exact)
    least = REROUTED if trainer.policy.architecture.experts and compute.dtype != torch.float32 else ROUNDED
    excess = {name: np.nan_to_num(ours[name] / max(3 * theirs[name], least), nan=np.inf) for name in ours}
    worst = max(excess, key=excess.__getitem__)
    seen = f"{worst} is off transformers' float32 gradient by {ours[worst]:.1e}, and its own by {theirs[worst]:.1e}"
    return expect(excess[worst] < 1, f"at worst, {seen}")


def speed(trainer: Trainer, length: int) -> str:
    batch = make_batch(num_groups=8, length=length)
    trainer.train(batch, 1)
    started = time.perf_counter()
    tokens = trainer.train(batch, 1)["computed_tokens"]
    return f"{tokens / (time.perf_counter() - started):,.0f} tokens a second"


def memory(trainer: Trainer, compute: Compute) -> str:
    """Checks that the optimizer is offloaded from the GPU, and comes back unchanged."""
    state = trainer.optimizer.state()
    sums, size = [each.double().sum().item() for each in state], sum(each.nbytes for each in state) / 2**30
    before = free_gib(compute)
    trainer.offload.sleep()
    freed = free_gib(compute) - before
    trainer.offload.wake()
    sums_after = [each.double().sum().item() for each in trainer.optimizer.state()]
    expect(sums == sums_after, "its optimizer came back changed")
    expect(math.isfinite(trainer.train(make_batch(1, 16), 1)["grad_norm"]), "it can't train afterwards")
    seen = f"freed {freed:.1f} GiB, for an optimizer of {size:.1f}"
    return expect(freed >= size, seen) if compute.on_gpu else "it came back whole"


def _attention_errors(
    kernels: Kernels, model: Architecture, compute: Compute, prompt: int, responses: list[int]
) -> list[float]:
    """Returns the relative errors of the output, and of the gradients of query, key and value."""
    tokens = [np.full(size + 1, number, np.int32) for number, size in enumerate(responses)]
    packed = pack_all([Sample.of_tokens(random_tokens(prompt, 0), each) for each in tokens])
    size, packed = len(packed.tokens), padded(packed, kernels.multiple(packed.mask, cp=1))
    torch.manual_seed(0)
    heads = model.num_heads, model.num_kv_heads, model.num_kv_heads
    inputs = [torch.randn(len(packed.tokens), each, model.head_size, device=compute.device) for each in heads]
    ours = [each.to(compute.dtype, copy=True).requires_grad_() for each in inputs]
    exact = [each.requires_grad_() for each in inputs]
    kernel = kernels.for_mask(packed.mask, kind := model.softmax_kinds[0])
    output = kernel(ours[0], ours[1], ours[2], None)[:size].float()
    shared, *own = torch.arange(size, device=compute.device).split([prompt, *responses])

    def plain(tokens: Tensor) -> Tensor:
        query, key, value = (each[tokens].transpose(0, 1) for each in exact)
        options: dict[str, Any] = {"is_causal": True, "scale": kind.scale_in(model), "enable_gqa": True}
        return scaled_dot_product_attention(query, key, value, **options).transpose(0, 1)

    expected = torch.cat([plain(shared), *(plain(torch.cat([shared, each]))[prompt:] for each in own)])
    direction = torch.randn_like(expected)
    found = [output, *torch.autograd.grad(output, ours, direction)]
    wanted = [expected, *torch.autograd.grad(expected, exact, direction)]
    return [_distances({"": one}, {"": other})[""] for one, other in zip(found, wanted, strict=True)]


def gradient_by_transformers(
    folder: Path, batch: list[Sample], device: torch.device, dtype: torch.dtype
) -> dict[str, Tensor]:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, experts_implementation="eager")
    model.to(device)
    deviation = torch.arange(GROUP_SIZE).remainder(2).float().std().item()
    for sample in batch:
        tokens = torch.tensor([*sample.prompt_tokens, *sample.response_tokens], dtype=torch.long, device=device)
        start, advantage = len(sample.prompt_tokens), ((sample.reward or 0) - 0.5) / deviation
        loss = torch.nn.functional.cross_entropy(model(tokens[None]).logits[0, start - 1 : -1].float(), tokens[start:])
        (advantage * loss / len(batch)).backward()
    return by_stored_name({name: each.grad for name, each in model.named_parameters()}, read_architecture(folder))


@torch.no_grad()
def _distances(found: dict[str, Tensor], wanted: dict[str, Tensor]) -> dict[str, float]:
    """Returns relative errors. A layer's experts count as one tensor, since one alone may have had few tokens."""
    errors, sizes = defaultdict[str, float](float), defaultdict[str, float](float)
    for name, each in wanted.items():
        stacked = re.sub(r"experts\.\d+", "experts", name)
        errors[stacked] += float((found[name].float() - each).square().sum())
        sizes[stacked] += float(each.square().sum())
    return {name: math.sqrt(errors[name] / sizes[name]) for name in errors}
