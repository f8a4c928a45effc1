"""Checks of a server. Each returns what it saw, or raises."""

import dataclasses
import time

from actors.compute.device import Compute
from actors.doctor.fixtures import GROUP_SIZE, make_batch, random_tokens
from actors.doctor.pair import Pair
from actors.doctor.report import expect, free_gib
from actors.servers.client import Sampling, ServerClient
from tandem.models.served import name_mismatch
from tandem.sample import Sample


def sync(pair: Pair, mode: str, backend: str, limit: float) -> str:
    """Trains a step and syncs. The server must then hold the new weights, and give the trainer's log-probs."""
    pair.trainer.train(make_batch(1, 16), 1)
    if mode == "broadcast":
        pair.connect(backend)
    started = time.perf_counter()
    pair.push(mode, version=mode)
    seconds = time.perf_counter() - started

    held = pair.ask(ServerClient.inspect_weights, pair.model)
    problem = name_mismatch(pair.model, held.names) or held.differs_from(pair.sender.checksums([held.sharding]))
    expect(not problem, f"the server {problem}")
    prompt = random_tokens(24, seed=0)
    [reply] = pair.ask(ServerClient.generate, [prompt], [0], Sampling(32, temperature=1, seeded=False))
    [gap] = pair.trainer.measure([dataclasses.replace(Sample.of_tokens(prompt, reply.tokens), logprobs=reply.logprobs)])
    checksums = "checksums equal" if held.checksums else "checksums not compared"
    return expect(gap < limit, f"{seconds:.2f} s, {checksums}, log-prob gap {gap:.1e}")


def speed(pair: Pair, length: int) -> str:
    def generate(seed: int) -> int:
        groups = [[random_tokens(length, seed + group)] * GROUP_SIZE for group in range(8)]
        sampling = Sampling(length, temperature=1, seeded=False)
        requests = [pair.submit(ServerClient.generate, prompts, range(GROUP_SIZE), sampling) for prompts in groups]
        return sum(len(reply.tokens) for request in requests for reply in request.result())

    generate(seed=0)
    started = time.perf_counter()
    return f"{generate(seed=100) / (time.perf_counter() - started):,.0f} tokens a second, 64 at a time"


def memory(pair: Pair, compute: Compute) -> str:
    """Checks that sleeping frees memory. The server stays asleep, so the next sync shows that it wakes."""
    weights, before = sum(each.nbytes for each in pair.trainer.policy.parameters()) / 2**30, free_gib(compute)
    pair.ask(ServerClient.sleep)
    freed = free_gib(compute) - before
    seen = f"freed {freed:.1f} GiB, with weights of {weights:.1f}"
    return expect(freed > 0.9 * weights, seen) if compute.on_gpu else "it sleeps"
