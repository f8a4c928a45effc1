"""What both a real GPU and the pretend one can tell."""

import gc
from contextlib import contextmanager

import torch

from actors.doctor.fixtures import random_tokens
from tandem.sample import Sample
from tests.device import PRETENDING


@contextmanager
def without_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def num_compilations():
    if PRETENDING:
        from tests.pretend_gpu.placement import State

        return State.compilations
    return torch._dynamo.utils.counters["frames"]["total"]


def allocated():
    gc.collect()
    return torch.cuda.memory_allocated()


def group(prompt, num_answers, length):
    tokens = random_tokens(prompt, 0)
    return [Sample.of_tokens(tokens, random_tokens(length, n + 1), reward=n % 2) for n in range(num_answers)]
