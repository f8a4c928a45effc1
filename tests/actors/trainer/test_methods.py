"""LoRA, DPO, PPO, distillation, replay and Muon, at one rank and in each layout, against methods.py."""

import functools
import pickle

import pytest
import torch

from tandem.planner.parallelism import Parallelism
from tests import tiny
from tests.actors.trainer import methods
from tests.actors.trainer.method_ranks import train
from tests.commands import ROOT, User, succeeded

SP = {"sequence_parallel": True}
LAYOUTS = {
    "one-rank": ("qwen", Parallelism()),
    "one-rank-experts": ("deepseek", Parallelism()),
    "tp": ("qwen", Parallelism(tp=2)),
    "tp-sp-recompute": ("deepseek", Parallelism(tp=2, recompute=True, **SP)),
    "tp-ep": ("qwen3_moe", Parallelism(tp=2, ep=2, **SP)),
    "pp-tied-recompute": ("qwen", Parallelism(pp=2, recompute=True)),
    "pp-experts": ("qwen3_moe", Parallelism(pp=2)),
    "cp": ("qwen3_moe", Parallelism(cp=2)),
    "dp": ("qwen", Parallelism(dp=2)),
    "dp-ep": ("qwen3_moe", Parallelism(dp=2, ep=2)),
}
CASES = [
    pytest.param(
        layout, method, marks=[pytest.mark.services] * (parallel.num_ranks > 1), id=f"{layout}-{method.__name__}"
    )
    for layout, (model, parallel) in LAYOUTS.items()
    for method in methods.ON_ANY_MODEL + methods.ON_EXPERTS * (model != "qwen")
]


@pytest.fixture(scope="module")
def expected(models, tmp_path_factory):
    of_model = functools.cache(lambda name, method: method(models(name), tmp_path_factory.mktemp(method.__name__)))
    return lambda layout, method: of_model(LAYOUTS[layout][0], method)


@pytest.fixture(scope="module")
def on_two_ranks(request, expected, tmp_path_factory):
    user, jobs = User(tmp_path_factory.mktemp("ranks"), PYTHONPATH=ROOT, OMP_NUM_THREADS=1), {}
    for item in (each for each in request.session.items if each.module is request.module):
        layout, method = (item.callspec.params[name] for name in ("layout", "method"))
        if (parallel := LAYOUTS[layout][1]).num_ranks > 1:
            jobs.setdefault(layout, (parallel, {}))[1][method.__name__] = expected(layout, method).job
    (user.folder / "jobs").write_bytes(pickle.dumps(jobs))
    succeeded(user.torchrun(2, ROOT / "tests/actors/trainer/method_ranks.py", user.folder / "jobs"))
    return [torch.load(user.folder / f"{rank}.pt") for rank in range(2)]


def assert_close(found, wanted):
    assert found.keys() == wanted.keys()
    typical = torch.stack([each.norm() for each in wanted.values()]).median()
    for name, each in wanted.items():
        assert (found[name] - each).norm() <= 2e-4 * max(each.norm(), 0.01 * typical), name


@pytest.mark.usefixtures("megatron")
@pytest.mark.parametrize(("layout", "method"), CASES)
def test_the_loss_and_each_gradient_are_the_independent_ones(layout, method, expected, request):
    wanted, parallel = expected(layout, method), LAYOUTS[layout][1]
    if parallel.num_ranks == 1:
        by_rank = [train(parallel, **wanted.job)]
    else:
        by_rank = [each[layout, method.__name__] for each in request.getfixturevalue("on_two_ranks")]
    for found in by_rank:
        assert {name: found["metrics"][name] for name in wanted.metrics} == pytest.approx(wanted.metrics, 1e-4, 2e-5)
        if wanted.gradients:
            assert_close(found["gradients"], wanted.gradients)
        if wanted.critic_gradients:
            assert_close(found["critic"], wanted.critic_gradients)
        if wanted.weights:
            start = tiny.stored(wanted.job["folder"])
            off, moved = (
                torch.stack([(other[name] - each).norm() for name, each in wanted.weights.items()])
                for other in (found["weights"], start)
            )
            if method is methods.muon:  # Its bfloat16 rounding shows most in an expert that got few tokens.
                assert (off.norm() < 0.05 * moved.norm(), (off <= 0.4 * moved).all()) == (True, True)
            else:
                assert (off <= 1e-5 * moved).all()
