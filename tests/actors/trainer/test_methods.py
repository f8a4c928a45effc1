"""Each method and each family, at one rank and in each layout, against methods.py."""

import functools
import pickle
from itertools import product

import pytest
import torch

from tandem.models.config import read_architecture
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
METHODS = {name: methods.ON_ANY_MODEL + methods.ON_EXPERTS * (model != "qwen") for name, (model, _) in LAYOUTS.items()}
KINDS = {"one-rank": Parallelism(), "tp": Parallelism(tp=2, **SP), "pp": Parallelism(pp=2), "cp": Parallelism(cp=2)}
KINDS |= {"dp": Parallelism(dp=2), "ep": Parallelism(dp=2, ep=2), "tp-without-sp": Parallelism(tp=2)}
REFUSED = {(model, "ep") for model in tiny.NEWER if not ("moe" in model or model == "gpt_oss")}
REFUSED |= {(model, "cp") for model in ("qwen3_5", "qwen3_5_moe")}
REFUSED |= {(model, "tp-without-sp") for model in tiny.NEWER if not model.startswith(("mistral", "gemma"))}
REFUSED -= {("glm4", "tp-without-sp")}
REFUSED |= {(model, kind) for model in tiny.WITHOUT_FAMILY for kind in KINDS.keys() - {"one-rank", "dp"}}
for model, (kind, parallel) in product([*tiny.NEWER, *tiny.WITHOUT_FAMILY], KINDS.items()):
    if (model, kind) not in REFUSED:
        LAYOUTS[name := f"{model}-{kind}"] = model, parallel
        METHODS[name] = (methods.grpo, methods.grpo_unshared) * (kind != "one-rank")  # test_trainer.py has those.
        METHODS[name] += (methods.lora,) * (kind in ("one-rank", "tp") and model not in ("gpt2", "qwen3_next"))
        METHODS[name] += (methods.with_images,) * (model in ("qwen3_5", "qwen2_5_vl"))
        METHODS[name] += (methods.with_frozen_tower,) * (model in ("qwen3_5", "qwen2_5_vl") and kind == "one-rank")
METHODS["gpt_neox-one-rank"] += (methods.top_p, methods.dpo)
METHODS["gemma2-one-rank"] += (methods.ppo,)
for model in ("mixtral", "gpt_oss", "qwen3_5"):
    METHODS[f"{model}-one-rank"] += (methods.muon,)
METHODS["qwen3_5_moe-tp"] += (methods.replay, methods.router_loss)
CASES = [
    pytest.param(
        layout, method, marks=[pytest.mark.services] * (parallel.num_ranks > 1), id=f"{layout}-{method.__name__}"
    )
    for layout, (_, parallel) in LAYOUTS.items()
    for method in METHODS[layout]
]


@pytest.fixture(scope="module")
def expected(models, tmp_path_factory):
    of_model = functools.cache(lambda name, method: method(models(name), tmp_path_factory.mktemp(method.__name__)))
    return lambda layout, method: of_model(LAYOUTS[layout][0], method)


@pytest.fixture(scope="module")
def on_two_ranks(request, expected, tmp_path_factory):
    user, jobs = User(tmp_path_factory.mktemp("ranks"), PYTHONPATH=ROOT, OMP_NUM_THREADS=1), {}
    for item in (each for each in request.session.items if each.originalname.startswith("test_the_loss_and_each")):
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
        assert (found[name] - each).norm() <= tiny.tolerance(name, 2e-4) * max(each.norm(), 0.01 * typical), name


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


@pytest.mark.parametrize(("model", "kind"), sorted(REFUSED))
def test_a_layout_that_a_model_lacks_is_refused_by_name(model, kind, models):
    assert f"trainer.{kind[:2]}" in KINDS[kind].problem(read_architecture(models(model)))
