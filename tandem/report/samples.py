"""Chooses the samples that a report shows: some batches' first groups, and the prompts that stand out."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any, TypeVar

from tandem.report import excerpts
from tandem.report.prompts import Drawing, PromptHistory, PromptId
from tandem.run import batch_files
from tandem.run.folder import RunFolder
from tandem.system.errors import InputError

T = TypeVar("T")
MAX_BATCHES, MAX_LISTED, MAX_FOLLOWED = 24, 16, 4
GROUPS_FOLLOWED, GROUPS_OF_ONE_PROMPT, MAX_DRAWINGS = 6, 200, 500


@dataclass(frozen=True)
class Wanted:
    """Samples to show in full, in place of a selection."""

    steps: tuple[int, ...] = ()
    prompt: PromptId | None = None

    @property
    def file_name(self) -> str:
        """A running job keeps rewriting report.html, so such a page gets another name."""
        return "prompt.html" if self.prompt else "steps.html" if self.steps else "report.html"


SELECTION = Wanted()


def samples_of(folder: RunFolder, wanted: Wanted, num_runs: int) -> dict[str, Any]:
    """`more_groups` are of prompts that are listed or followed, and lie outside the batches that are shown."""
    history, share = PromptHistory(folder.rollouts), min(1, 2 / num_runs)
    batches = [] if wanted.prompt and not wanted.steps else list(_batches(folder, wanted.steps, share))
    trained = [group for batch in batches if batch["trained"] for group in batch["groups"]]
    num_listed = math.ceil(MAX_LISTED * share) if wanted == SELECTION else 0
    listed = {kind: history.most_sampled(kind, num_listed) for kind in ("never", "always")}
    sizes = dict.fromkeys([*listed["never"], *listed["always"]], 1)  # How many of each one's groups are shown.
    if wanted.prompt:
        sizes[wanted.prompt] = GROUPS_OF_ONE_PROMPT
    elif trained and not wanted.steps:
        last = [group for group in trained if group["step"] == trained[-1]["step"]][: math.ceil(MAX_FOLLOWED * share)]
        sizes |= {(group["source"], group["row"]): GROUPS_FOLLOWED for group in last}
    drawings = history.of([*sizes, *((group["source"], group["row"]) for group in trained)])
    if wanted.prompt and not drawings[wanted.prompt]:
        (source, row), names = wanted.prompt, history.counts()
        known = (
            f" Write it as {' or '.join(f'{each}:{row}' for each in names)}."
            if source not in names and any(names)
            else ""
        )
        raise InputError(f"{folder.rollouts} has no sample of row {row}{f' of {source}' * bool(source)}.{known}")
    by_step, shown = defaultdict(set), {(group["step"], group["number"]) for group in trained}
    for each in (each for prompt, size in sizes.items() for each in _spread(drawings[prompt], size)):
        if (each.step, each.group) not in shown:
            by_step[each.step].add(each.group)
    limits = excerpts.AMPLE if wanted.prompt else excerpts.BRIEF
    more = (excerpts.of_step(folder.rollouts, step, limits, frozenset(own)) for step, own in sorted(by_step.items()))
    return {
        "batches": batches,
        "more_groups": [asdict(group) for groups in more for group in groups],
        "prompt_counts": history.counts(),
        "listed": listed,
        "histories": {f"{source}:{row}": _history(each) for (source, row), each in drawings.items()},
    }


def _history(drawings: list[Drawing]) -> dict[str, Any]:
    points = [[each.step, float(f"{each.reward:.4g}")] for each in _spread(drawings, MAX_DRAWINGS)]
    solved, scored = sum(each.solved for each in drawings), sum(each.scored for each in drawings)
    return {"rewards": points, "drawn": len(drawings), "solved": solved, "scored": scored}


def _spread(items: Sequence[T], size: int) -> list[T]:
    """Returns at most `size` of the items, evenly from the first to the last. One alone is the last."""
    if len(items) <= size or size == 1:
        return list(items[-size:])
    return [items[round(at * (len(items) - 1) / (size - 1))] for at in range(size)]


def _batches(folder: RunFolder, wanted: Sequence[int], share: float) -> Iterator[dict[str, Any]]:
    steps = batch_files.require_steps(folder.rollouts, wanted or None)
    if not wanted:  # The same steps stay as the run grows.
        stride = 2 ** math.ceil(math.log2(max(1, len(steps) / (MAX_BATCHES * share))))
        steps = [step for step in steps if step % stride == 0 or step in (steps[0], steps[-1])]
    places = [(f"step {step}", folder.rollouts, step) for step in steps]
    for name, held_out in {}.items() if wanted else batch_files.evaluation_sets(folder.rollouts).items():
        ends = _spread(batch_files.steps_in(held_out), 2)
        places += [(f"{name or 'held out'}, step {step}", held_out, step) for step in ends]
    for title, place, step in places:
        if groups := excerpts.of_step(place, step, excerpts.AMPLE if wanted else excerpts.BRIEF):
            yield {"title": title, "trained": place == folder.rollouts, "groups": list(map(asdict, groups))}
