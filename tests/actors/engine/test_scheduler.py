import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from actors.engine.caches.prefixes import PrefixCache
from actors.engine.decoder import Decoder
from actors.engine.protocol import SamplingParams
from actors.engine.sampling import sample
from actors.engine.scheduler import Generation, Scheduler
from tandem.models.table import tensor_shapes
from tests import tiny


def wanted(prompt, seeds, stop=(), **params):
    return [Generation("", list(prompt), SamplingParams(**params), frozenset(stop), random.Random(n)) for n in seeds]


def drain(scheduler):
    while scheduler.busy:
        scheduler.step()


@pytest.mark.parametrize(
    ("name", "cache_tokens"), [("qwen", 100_000), ("llama", 300), ("qwen", 1), ("qwen3_5", 100_000), ("gpt_oss", 900)]
)
def test_logprobs_are_those_of_transformers_however_sequences_come_and_go(name, cache_tokens, compute, models):
    folder, generator = models(name), random.Random(0)
    scheduler, generations = Scheduler(Decoder(folder, compute, cache_tokens)), []
    for number in range(12):
        prompt = generator.choices(range(tiny.VOCABULARY), k=generator.randint(1, 10 * number + 1))
        params = {"max_new_tokens": generator.randint(1, 30), "temperature": generator.choice([0, 0.7, 1])}
        generations += (new := wanted(prompt, range(generator.randint(1, 6)), stop=range(20), **params))
        scheduler.add(new)
        for _ in range(generator.randint(0, 4)):
            scheduler.step()
        if number == 7:
            scheduler.retract()
    drain(scheduler)

    reference = tiny.load(folder)
    for each in generations:
        expected = tiny.logprobs(reference, each.prompt, each.tokens, each.params.temperature or 1)
        assert each.logprobs == pytest.approx(expected.tolist(), abs=5e-5)
        assert min(each.tokens[:-1], default=20) >= 20
        assert each.finish_reason["type"] == ("stop" if each.tokens[-1] < 20 else "length")
    assert {each.finish_reason["type"] for each in generations} == {"stop", "length"}


@pytest.mark.parametrize("name", [*tiny.NEWER, *tiny.WITHOUT_FAMILY])
def test_each_architecture_samples_and_scores_as_transformers_does_with_the_tensors_of_its_files(name, compute, models):
    scheduler = Scheduler(decoder := Decoder(folder := models(name), compute))
    decoder.release(weights=True)
    decoder.resume()
    stored = tiny.stored(folder)
    for key in tensor_shapes(decoder.architecture):
        decoder.parameters[key].copy_(stored[key])
    generations = wanted(range(5, 17), range(2), max_new_tokens=9) + wanted([7, 8], [0], max_new_tokens=4)
    generations[0].score_from = 3
    scheduler.add(generations)
    drain(scheduler)
    reference = tiny.load(folder)
    for each in generations:
        assert each.logprobs == pytest.approx(tiny.logprobs(reference, each.prompt, each.tokens).tolist(), abs=5e-5)
    expected = tiny.logprobs(reference, range(5, 9), range(9, 17))
    assert generations[0].prompt_logprobs == pytest.approx(expected.tolist(), abs=5e-5)


def test_prompts_and_equal_beginnings_are_computed_once_and_a_finished_sequence_leaves_at_once(qwen, compute):
    decoder, fed = Decoder(qwen, compute), []
    decoder._model.model.embed_tokens.register_forward_hook(lambda _, inputs, __: fed.append(inputs[0].numel()))
    scheduler = Scheduler(decoder)
    scheduler.add(wanted(range(50), [0, 1, 2], max_new_tokens=2) + wanted(range(50), [3], max_new_tokens=4))
    drain(scheduler)
    scheduler.add(wanted([5, 6], [0, 0, 1], max_new_tokens=3))  # The same seed gives the same tokens.
    drain(scheduler)
    assert fed == [50, 4, 1, 1, 2, 2, 2]


def test_a_seed_gives_the_same_tokens_alone_and_in_a_batch(qwen, compute):
    scheduler = Scheduler(Decoder(qwen, compute))
    alone, group = wanted([5, 6], [3], max_new_tokens=12), wanted([5, 6], range(5), max_new_tokens=12)
    for generations in (alone, wanted([9] * 30, [0], max_new_tokens=5) + group):
        scheduler.add(generations)
        drain(scheduler)
    assert alone[0].tokens == group[3].tokens
    assert len({tuple(each.tokens) for each in group}) == 5


@pytest.mark.parametrize(
    ("params", "expected"),
    [
        ({}, [0.1, 0.5, 0.0, 0.4]),
        ({"temperature": 0.5}, [1 / 42, 25 / 42, 0, 16 / 42]),
        ({"temperature": 0}, [0, 1, 0, 0]),
        ({"top_k": 1}, [0, 1, 0, 0]),
        ({"top_p": 0.6}, [0, 5 / 9, 0, 4 / 9]),
    ],
)
def test_tokens_are_drawn_from_the_right_distribution(params, expected, compute):
    logits = torch.tensor([0.1, 0.5, 0.0, 0.4]).log().to(compute.device).expand(1000, -1)
    tokens, *_ = sample(logits, [SamplingParams(**params)] * 1000, [(n + 0.5) / 1000 for n in range(1000)], compute)
    assert [tokens.count(token) / 1000 for token in range(4)] == pytest.approx(expected, abs=1.5e-3)


def test_an_impossible_token_is_never_drawn(compute):
    logits = torch.tensor([0.0, 0.3, 0.7, 0.0]).log().to(compute.device).expand(2, -1)
    assert sample(logits, [SamplingParams()] * 2, [0.0, 1 - 2**-53], compute)[0] == [1, 2]


def test_each_row_of_a_batch_is_cut_by_its_own_settings(compute):
    logits = torch.tensor([0.2, 0.5, 0.3]).log().to(compute.device).expand(4, -1)
    params = [SamplingParams(**each) for each in ({}, {"top_k": 2}, {"top_p": 0.4}, {"temperature": 0})]
    assert sample(logits, params, [0.01, 0.01, 0.99, 0.99], compute)[0] == [0, 1, 1, 1]
    assert sample(logits, params, [0.99] * 4, compute)[0] == [2, 2, 1, 1]


@pytest.mark.parametrize("name", ["qwen", "deepseek"])
def test_a_conversation_computes_each_token_once_and_has_the_logprobs_of_transformers(name, compute, models):
    scheduler, reference = Scheduler(Decoder(models(name), compute)), tiny.load(models(name))
    contexts, cached = [[*range(10, 30), 40 + number] for number in range(3)], []
    for turn in range(3):
        turns = [wanted(context, [turn], max_new_tokens=3 + n)[0] for n, context in enumerate(contexts)]
        turns[0].may_continue = turns[1].may_continue = True
        turns[2].shares_prefixes = False
        scheduler.add(turns)
        drain(scheduler)
        for each in turns:
            assert each.logprobs == pytest.approx(tiny.logprobs(reference, each.prompt, each.tokens).tolist(), abs=5e-5)
        contexts = [[*each.prompt, *each.tokens, 7, 8] for each in turns]
        cached.append([each.cached_tokens for each in turns])
    assert cached == [[0, 0, 0], [23, 24, 0], [28, 30, 0]]


@given(st.lists(st.lists(st.integers(255, 257), min_size=1, max_size=6), min_size=1), st.integers(40, 400))
def test_the_prefix_cache_finds_the_longest_prefix_that_it_holds_and_keeps_to_its_size(tails, max_bytes):
    cache = PrefixCache(max_bytes)
    for tokens in ([1] * 7 + tail for tail in tails):
        held = [each.flatten().tolist() for each in cache._entries.values()]
        starts = (tokens[:size] for size in range(len(tokens) + 1))
        expected = max((own for own in starts for each in held if each[: len(own)] == own), key=len, default=[])
        found = cache.longest(tokens)
        assert ([] if found is None else found.flatten().tolist()) == (expected if len(expected) >= 8 else [])
        cache.add(tokens, torch.tensor(tokens, dtype=torch.int32)[None, None])
        assert sum(each.nbytes for each in cache._entries.values()) <= max_bytes
