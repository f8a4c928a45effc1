"""Each layout against one rank, which test_trainer.py holds against transformers."""

import functools
import pickle

import pytest
import torch

from tandem.models.adapters.lora import Lora
from tandem.models.config import read_architecture
from tandem.planner.memory import Training, rank_memory
from tandem.planner.parallelism import Parallelism
from tests import tiny
from tests.actors.trainer.layout_ranks import (
    SAVED_AFTER,
    SETTINGS,
    WITH_ADAPTER,
    adapted_ppo,
    resume,
    train,
    with_everything,
)
from tests.commands import ROOT, User, succeeded
from tests.training import make_batch, make_trainer

pytestmark = pytest.mark.usefixtures("megatron")

SP, SHARED = {"sequence_parallel": True}, {"distributed_optimizer": True}
CASES = {
    "tp": ("qwen", Parallelism(tp=2)),
    "pp-tied": ("qwen", Parallelism(pp=2)),
    "dp": ("qwen", Parallelism(dp=2, **SHARED)),
    "cp": ("qwen", Parallelism(cp=2, **SHARED)),
    "dp-plain-optimizer": ("qwen", Parallelism(dp=2)),
    "tp-padded": ("qwen3", Parallelism(tp=2)),
    "tp-sp-recompute": ("qwen3", Parallelism(tp=2, recompute=True, **SP)),
    "pp-untied": ("llama", Parallelism(pp=2)),
    "ep": ("qwen3_moe", Parallelism(dp=2, ep=2, **SHARED)),
    "tp-whole-experts": ("qwen3_moe", Parallelism(tp=2, **SP)),
    "tp-latent": ("moonlight", Parallelism(tp=2, ep=2, **SP)),
    "pp-uneven-latent": ("deepseek", Parallelism(pp=2, stage_layers=(1, 2), recompute=True)),
    "bf16-dp-offload": ("qwen", Parallelism(dp=2, offload_optimizer=True, **SHARED)),
    "bf16-ep": ("deepseek", Parallelism(dp=2, ep=2, **SHARED)),
    "tp-sections": ("qwen3_5_moe", Parallelism(tp=2, ep=2, **SP)),
    "ep-stacked": ("gpt_oss", Parallelism(dp=2, ep=2, **SHARED)),
    "dp-generic": ("mixtral", Parallelism(dp=2, **SHARED)),
    "tp-over-kv-heads": ("olmo3", Parallelism(tp=4, **SP)),
    "bf16-tp-dp-delta": ("qwen3_5", Parallelism(tp=2, dp=2, **SP, **SHARED)),
    "tp-cp-ep-sinks": ("gpt_oss", Parallelism(tp=2, cp=2, ep=4, **SP, **SHARED)),
    "tp-pp": ("qwen3", Parallelism(tp=2, pp=2, **SP)),
    "pp-dp-tied-offload": ("qwen", Parallelism(pp=2, dp=2, offload_optimizer=True, **SHARED)),
    "tp-cp-ep": ("deepseek", Parallelism(tp=2, cp=2, ep=4, **SP, **SHARED)),
    "pp-ep": ("deepseek", Parallelism(pp=2, dp=2, ep=2, stage_layers=(1, 2), **SHARED)),
    "dp-ep-idle-ranks": ("qwen3_moe", Parallelism(dp=4, ep=2, **SHARED)),
}


EACH = [pytest.param(case, marks=[pytest.mark.slow] * (CASES[case][1].num_ranks > 2)) for case in CASES]


def dtype_of(case):
    return "bfloat16" if case.startswith("bf16") else "float32"


@pytest.fixture(scope="module")
def one_rank(models, tmp_path_factory):
    """In step 2, an update has two samples, so most ranks have nothing to train on. In step 3, none has."""

    @functools.cache
    def run(name, dtype):
        reference, checkpoint = tiny.load(models(name)), tmp_path_factory.mktemp("one_rank")
        # A group's first response is its shortest. With the lowest reward there, the terms of the loss don't cancel.
        full = [[0, 1, 1, 0.5], [1, 1, 1], [0, None, 2], [0, 1, 2]]
        lone, equal = make_batch(reference, 1, [[0, 1], [1, 2]], longest=3), make_batch(reference, 2, [[1], [0, 0]])
        batches = [make_batch(reference, 0, full, gaps=True), lone, equal, make_batch(reference, 3, full)]
        return batches, checkpoint, train(make_trainer(models(name), dtype=dtype, **SETTINGS), batches, checkpoint)

    return run


@pytest.fixture(scope="module")
def ranks(models, one_rank, tmp_path_factory):
    """Gives a case's checkpoint, and what each rank found. A case resumes the last one of its model."""

    @functools.cache
    def run(num_ranks):
        user, jobs, last = User(tmp_path_factory.mktemp("ranks"), PYTHONPATH=ROOT, OMP_NUM_THREADS=1), {}, {}
        for case, (name, parallel) in CASES.items():
            if parallel.num_ranks == num_ranks:
                batches, checkpoint, _ = one_rank(*(key := (name, dtype_of(case))))
                jobs[case] = models(name), parallel, dtype_of(case), batches, last.get(key, checkpoint)
                last[key] = user.folder / case
        (user.folder / "jobs").write_bytes(pickle.dumps(jobs))
        return user.folder, user.torchrun(
            num_ranks, ROOT / "tests/actors/trainer/layout_ranks.py", user.folder / "jobs"
        )

    def results(case):
        (folder, outcome), numbers = run(size := CASES[case][1].num_ranks), range(size)
        succeeded(outcome)
        return folder / case, [torch.load(folder / f"{case}-{rank}.pt") for rank in numbers]

    return results


def assert_same(found, expected, case, start):
    """bfloat16 rounds otherwise in another layout, and a token may then choose other experts."""
    tolerance = 1e-4 if dtype_of(case) == "float32" else 0.1
    for ours, theirs in zip(found["metrics"], expected["metrics"][-len(found["metrics"]) :], strict=True):
        for key in ("loss", "grad_norm", "trained_samples"):
            assert ours[key] == pytest.approx(theirs[key], rel=tolerance, abs=0 if tolerance < 0.1 else 0.01), key
        assert ours["logprob_gap"] == pytest.approx(theirs["logprob_gap"], abs=tolerance)
    assert found["gaps"] == pytest.approx(expected["gaps"], abs=2 * tolerance)
    if found["weights"]:
        assert [(name, each.shape, each.dtype) for name, each in found["weights"].items()] == [
            (name, each.shape, each.dtype) for name, each in expected["weights"].items()
        ]
        off, moved = (
            torch.stack([(other[name].float() - each).norm() for name, each in expected["weights"].items()])
            for other in (found["weights"], start)
        )
        assert (off <= 0.01 * moved).all() if dtype_of(case) == "float32" else off.norm() < 0.5 * moved.norm()


@pytest.mark.parametrize("case", EACH)
def test_a_layout_trains_as_one_rank_does_and_gathers_the_same_weights(case, ranks, one_rank, models):
    expected = one_rank(name := CASES[case][0], dtype_of(case))[2]
    assert [each["grad_norm"] > 0 for each in expected["metrics"]] == [True, True, False, True]
    for found in ranks(case)[1]:
        assert_same(found["unbroken"], expected, case, tiny.stored(models(name)))
    assert ranks(case)[1][0]["unbroken"]["weights"]


@pytest.mark.parametrize("case", EACH)
def test_a_layout_resumes_another_and_one_rank_resumes_it(case, ranks, one_rank, models):
    batches, _, expected = one_rank(name := CASES[case][0], dtype_of(case))
    checkpoint, [first, *_] = ranks(case)
    for found in (first["resumed"], resume(models(name), batches, checkpoint, dtype=dtype_of(case))):
        assert len(found["metrics"]) == len(batches) - SAVED_AFTER
        assert_same(found, expected, case, tiny.stored(models(name)))


@pytest.mark.parametrize("case", [each for each in EACH if dtype_of(*each.values) == "float32"])
def test_a_layout_has_one_ranks_kl_entropy_and_ratios(case, ranks, one_rank, models):
    expected = with_everything(models(name := CASES[case][0]), one_rank(name, "float32")[0][0])
    assert min(expected[key] for key in ("kl", "entropy")) > 0
    for found in ranks(case)[1]:
        for key in ("loss", "grad_norm", "kl", "entropy", "clipped"):
            assert found["everything"][key] == pytest.approx(expected[key], rel=1e-4, abs=1e-6), key


@pytest.mark.parametrize(
    "case", [each for each in EACH if CASES[each.values[0]][1].ep > 1 and "bf16" not in each.values[0]]
)
def test_with_expert_parallelism_each_tensors_gradient_is_that_of_transformers(case, ranks, one_rank, models):
    reference = tiny.load(models(name := CASES[case][0]))
    tiny.grpo_loss(reference, one_rank(name, "float32")[0][-1]).backward()
    expected = tiny.gradients(reference)
    for found in ranks(case)[1]:
        assert found["gradient"].keys() == expected.keys()
        for key, gradient in expected.items():
            assert (found["gradient"][key] - gradient).norm() <= tiny.tolerance(key) * gradient.norm(), key


@pytest.mark.parametrize("case", EACH)
def test_a_layout_accumulates_a_batchs_parts_to_the_gradient_of_transformers(case, ranks, one_rank, models):
    reference, dtype = tiny.load(models(name := CASES[case][0])), dtype_of(case)
    tiny.grpo_loss(reference, one_rank(name, dtype)[0][-1]).backward()
    norm = torch.nn.utils.clip_grad_norm_(reference.parameters(), 1e9).item()
    for found in ranks(case)[1]:
        norms = [each["grad_norm"] for each in found["in_parts"]]
        assert norms == pytest.approx([norm] * 2, rel=1e-3 if dtype == "float32" else 0.1)


@pytest.mark.parametrize("case", EACH)
def test_the_estimate_is_what_a_rank_holds(case, ranks, models):
    model, parallel = read_architecture(models(CASES[case][0])), CASES[case][1]
    for rank, found in enumerate(ranks(case)[1]):
        estimate = rank_memory(model, parallel, dtype_of(case), 1, rank // parallel.stage_size)
        assert found["bytes"] == pytest.approx(estimate.total - estimate.activations, rel=0.02)
        assert found["in_memory"] == pytest.approx(estimate.checkpoint, rel=0.02)


@pytest.mark.parametrize("case", [each for each in EACH if each.values[0] in WITH_ADAPTER])
def test_an_adapter_and_a_critic_resume_as_one_rank_goes_on_and_fit_their_estimate(case, ranks, one_rank, models):
    (name, parallel), training = CASES[case], Training(Lora(4, 8), has_critic=True)
    expected = adapted_ppo(models(name), one_rank(name, "float32")[0])
    for rank, found in enumerate(ranks(case)[1]):
        for key in ("grad_norm", "critic_grad_norm", "value_loss"):
            assert found["adapted"][key] == pytest.approx(expected[key], rel=1e-3), key
        estimate = rank_memory(
            read_architecture(models(name)), parallel, "float32", 1, rank // parallel.stage_size, training
        )
        assert found["adapted"]["bytes"] == pytest.approx(estimate.total - estimate.activations, rel=0.03)
        assert found["adapted"]["in_memory"] == pytest.approx(estimate.checkpoint, rel=0.05)
