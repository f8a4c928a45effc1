"""Checks that the models of `judge.model` and `teacher.model` can be served."""

from collections.abc import Iterator, Sequence

from driver.preflight.teacher import check_vocabulary
from driver.prepare.description import ModelDescription
from driver.prepare.hub import HubError, ModelSource
from tandem.chat.tokenizer import template_of
from tandem.config.schema import Config
from tandem.models.architecture import Architecture
from tandem.models.config import architecture_of, read_architecture
from tandem.planner.layout import Layout
from tandem.planner.memory import ITEM_BYTES, gib
from tandem.planner.parallelism import server_problem
from tandem.planner.server_memory import DEDICATED_FRACTION, weight_bytes
from tandem.system.errors import InputError
from tandem.system.hardware import Node


def check_served(
    config: Config, student: ModelDescription, layout: Layout, nodes: Sequence[Node], *, may_skip: bool
) -> Iterator[str]:
    """Raises InputError if one can't be. With `may_skip`, a model that the Hub doesn't give only yields a note."""
    for role, size in layout.frozen_sizes.items():
        name = config.served[role].served or ""
        try:
            folder = (source := ModelSource.of(name)).fetch(weights=False)
            model = read_architecture(folder)
        except InputError as error:
            if not (may_skip and isinstance(error, HubError)):
                hint = " `tandem run lookup` makes it." * name.endswith("/runs/lookup/hf")
                raise InputError(f"{role}.model: {str(error).replace('--model ', '')}{hint}") from None
            if source.script:
                _check_size(role, architecture_of(source.script.config(), name), size, layout, nodes)
            yield f"The files of {role}.model were not checked. {str(error).splitlines()[0]}"
            continue
        if role == "judge" and not template_of(folder):
            raise InputError(f"judge.model: {name} has no chat template. Take an instruct model.")
        if role == "teacher" and student.folder:
            check_vocabulary(student.folder, folder, student.architecture.vocab_size, f"teacher.model: {name}")
        _check_size(role, model, size, layout, nodes)


def _check_size(role: str, model: Architecture, size: int, layout: Layout, nodes: Sequence[Node]) -> None:
    problem = "it needs SGLang" if layout.frozen_engine == "embedded" else server_problem(model, size)
    if size > 1 and problem:
        raise InputError(f"{role}.tp can't be {size}: {problem.replace('rollout.tp', f'{role}.tp')}.")
    need = weight_bytes(model, size, ITEM_BYTES[layout.dtype])
    room = min(filter(None, (node.memory_per_gpu for node in nodes if node.gpus)), default=None)
    if layout.device == "cuda" and room and need > DEDICATED_FRACTION * room:
        raise InputError(f"{role}.model has {gib(need)} GiB of weights for each GPU of {gib(room)}. Raise {role}.tp.")
