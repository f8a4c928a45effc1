"""Checks of the trainer. Each returns what it saw, or raises."""

import math
import time
from pathlib import Path

import numpy as np
import torch
import transformers
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from actors.device import Compute
from actors.doctor.report import expect, free_gib
from actors.doctor.specimen import GROUP_SIZE, make_batch, make_sample, make_trainer, random_tokens
from actors.engine.decoder import by_stored_name
from actors.trainer.attention import kernel_for
from actors.trainer.gather import whole_tensors
from actors.trainer.packing import Family, pack
from actors.trainer.trainer import Trainer
from tandem.sample import Sample


def attention(compute: Compute) -> str:
    """On a pack, against float32 attention on each whole sequence."""
    torch.manual_seed(0)
    prompt, responses = 70, [1, 130, 33]
    inputs = [torch.randn(prompt + sum(responses), heads, 64, device=compute.device) for heads in (14, 2, 2)]
    ours, exact = (
        [each.to(dtype).requires_grad_() for each in map(torch.clone, inputs)]
        for dtype in (compute.dtype, torch.float32)
    )
    samples = [
        make_sample(random_tokens(prompt, 0), np.full(size + 1, n, np.int32)) for n, size in enumerate(responses)
    ]
    kernel = kernel_for(pack([Family(samples, [0] * len(samples))]).spans, 64**-0.5, compute)
    output, (shared, *own) = kernel(*ours).float(), torch.arange(len(inputs[0])).split([prompt, *responses])

    def plain(tokens: Tensor) -> Tensor:
        query, key, value = (each[tokens].transpose(0, 1) for each in exact)
        return scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True).transpose(0, 1)

    expected = torch.cat([plain(shared), *(plain(torch.cat([shared, each]))[prompt:] for each in own)])
    direction = torch.randn_like(expected)
    output.backward(direction)
    expected.backward(direction)
    pairs = [(output, expected), *((one.grad, other.grad) for one, other in zip(ours, exact, strict=True))]
    errors = [
        _distance({"": found}, {"": wanted}) for found, wanted in pairs if found is not None and wanted is not None
    ]
    seen = f"{type(kernel).__name__}: output off by {errors[0]:.1e}, gradients by {max(errors[1:]):.1e}"
    return expect(all(error < 0.02 for error in errors), seen)


def gradient(folder: Path, compute: Compute) -> str:
    """Rounding depends on the model, so transformers in the same dtype sets the scale."""
    batch, trainer = make_batch(num_groups=2, length=40), make_trainer(folder, compute, lr=0)
    trainer.train(batch, 1)
    exact = _gradient_by_transformers(folder, batch, compute.device, torch.float32)
    ours = _distance(dict(whole_tensors(trainer.policy, exact, lambda each: vars(each)["main_grad"])), exact)
    theirs = _distance(_gradient_by_transformers(folder, batch, compute.device, compute.dtype), exact)
    return expect(
        ours < 3 * theirs, f"off transformers' float32 gradient by {ours:.1e}, and its own bfloat16 by {theirs:.1e}"
    )


def speed(trainer: Trainer, length: int) -> str:
    batch = make_batch(num_groups=8, length=length)
    trainer.train(batch, 1)
    started = time.perf_counter()
    tokens = trainer.train(batch, 1)["computed_tokens"]
    return f"{tokens / (time.perf_counter() - started):,.0f} tokens a second"


def memory(trainer: Trainer, compute: Compute) -> str:
    """Its optimizer leaves the GPU, and comes back unchanged."""
    state = trainer.optimizer.state()
    sums, size = [each.double().sum().item() for each in state], sum(each.nbytes for each in state) / 2**30
    before = free_gib(compute)
    trainer.offload.sleep()
    freed = free_gib(compute) - before
    trainer.offload.wake()
    expect(
        sums == [each.double().sum().item() for each in trainer.optimizer.state()], "its optimizer came back changed"
    )
    expect(math.isfinite(trainer.train(make_batch(1, 16), 1)["grad_norm"]), "it can't train afterwards")
    return (
        expect(freed >= size, f"freed {freed:.1f} GiB, for an optimizer of {size:.1f}")
        if compute.on_gpu
        else "it came back whole"
    )


def _gradient_by_transformers(
    folder: Path, batch: list[Sample], device: torch.device, dtype: torch.dtype
) -> dict[str, Tensor]:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(device)
    deviation = torch.arange(GROUP_SIZE).remainder(2).float().std().item()
    for sample in batch:
        tokens = torch.tensor([*sample.prompt_tokens, *sample.response_tokens], dtype=torch.long, device=device)
        start, advantage = len(sample.prompt_tokens), ((sample.reward or 0) - 0.5) / deviation
        loss = torch.nn.functional.cross_entropy(model(tokens[None]).logits[0, start - 1 : -1].float(), tokens[start:])
        (advantage * loss / len(batch)).backward()
    return by_stored_name({name: parameter.grad for name, parameter in model.named_parameters()})


@torch.no_grad()
def _distance(found: dict[str, Tensor], wanted: dict[str, Tensor]) -> float:
    """Relative, over all tensors together."""
    error = sum(float((found[name].float() - each).square().sum()) for name, each in wanted.items())
    return math.sqrt(error / sum(float(each.square().sum()) for each in wanted.values()))
