"""Checks that the model of `judge.model` can be served."""

from collections.abc import Iterator, Sequence

from driver.prepare.hub import HubError, ModelSource
from tandem.chat.tokenizer import template_of
from tandem.config.schema import Config
from tandem.models.config import read_architecture
from tandem.planner.layout import Layout
from tandem.planner.memory import ITEM_BYTES, gib
from tandem.planner.parallelism import server_problem
from tandem.planner.server_memory import DEDICATED_FRACTION, weight_bytes
from tandem.system.errors import InputError
from tandem.system.hardware import Node


def check_judge(config: Config, layout: Layout, nodes: Sequence[Node], *, may_skip: bool) -> Iterator[str]:
    """Raises InputError if it can't be. With `may_skip`, a model that the Hub doesn't give only yields a note."""
    name, size = config.judge.served or "", layout.judge_size
    try:
        folder = ModelSource.of(name).fetch(weights=False)
        model = read_architecture(folder)
    except InputError as error:
        if not (may_skip and isinstance(error, HubError)):
            raise InputError(f"judge.model: {str(error).replace('--model ', '')}") from None
        yield f"judge.model was not checked. {str(error).splitlines()[0]}"
        return
    if not template_of(folder):
        raise InputError(f"judge.model: {name} has no chat template. Take an instruct model.")
    if size > 1 and (
        problem := "it needs SGLang" if layout.judge_engine == "embedded" else server_problem(model, size)
    ):
        raise InputError(f"judge.tp can't be {size}: {problem.replace('rollout.tp', 'judge.tp')}.")
    need = weight_bytes(model, size, ITEM_BYTES[layout.dtype])
    room = min(filter(None, (node.memory_per_gpu for node in nodes if node.gpus)), default=None)
    if layout.device == "cuda" and room and need > DEDICATED_FRACTION * room:
        raise InputError(f"judge.model has {gib(need)} GiB of weights for each GPU of {gib(room)}. Raise judge.tp.")
