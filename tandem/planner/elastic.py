"""Finds the layout for a trainer that has lost some of its GPUs."""

from dataclasses import replace

from tandem.config.schema import Config
from tandem.models.architecture import Architecture
from tandem.planner.fitting import MemoryFit
from tandem.planner.layout import Layout


def with_fewer_replicas(config: Config, model: Architecture, layout: Layout, num_gpus: int) -> Layout | None:
    """Returns the layout with the most data-parallel replicas that fits these GPUs, or None if none does.

    Fewer replicas each hold more of a distributed optimizer, so they may recompute, or get a smaller token budget.
    """
    fitting, whole = MemoryFit(config, model, layout.dtype, layout.engine, layout.gpu_bytes), layout.parallel
    fewer = (replace(whole, dp=dp) for dp in range(whole.dp, 0, -1))
    if not (parallel := next((each for each in fewer if each.num_ranks <= num_gpus and not each.problem(model)), None)):
        return None
    parallel = replace(parallel, distributed_optimizer=whole.distributed_optimizer and parallel.has_replicas(model))
    budget = fitting.least_budget(parallel, on_gpus=True) if layout.gpu_bytes else layout.token_budget
    for recompute in (whole.recompute, config.trainer.recompute is not False):
        smaller = replace(layout, parallel=replace(parallel, recompute=recompute), token_budget=budget)
        if fitting.trainer_fits(smaller) and not smaller.parallel.problem(model):
            return fitting.with_largest_budget(smaller)
    return None
