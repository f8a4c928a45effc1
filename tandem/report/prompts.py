"""Follows each prompt through the whole journal: when it was drawn, and how its samples scored."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from tandem.run import batch_files

PromptId = tuple[str, int]
"""A training source's name, and a row's index in it."""
COLUMNS, FILES_AT_A_TIME = ["step", "group", "row", "source", "reward", "parts"], 256
GROUPS = pa.schema(
    {"source": pa.string(), "row": pa.int64(), "step": pa.int64(), "group": pa.int64()}
    | {"reward_mean": pa.float64(), "solved_sum": pa.int64(), "solved_count": pa.int64()}
)


class Drawing(NamedTuple):
    step: int
    group: int
    reward: float
    solved: int
    scored: int


class PromptHistory:
    """A sample is solved if its `accuracy` is 1. Those whose reward failed don't count."""

    def __init__(self, rollouts: Path) -> None:
        steps = batch_files.steps_in(rollouts)
        parts = [_groups(rollouts, steps[at : at + FILES_AT_A_TIME]) for at in range(0, len(steps), FILES_AT_A_TIME)]
        self._groups = pa.concat_tables([GROUPS.empty_table(), *parts])
        sums = [("solved_sum", "sum"), ("solved_count", "sum")]
        self._prompts = self._groups.group_by(["source", "row"], use_threads=False).aggregate(sums)

    def counts(self) -> dict[str, dict[str, int]]:
        """Returns how many prompts of each source were `drawn`, and how many were solved `never` and `always`."""
        found = defaultdict[str, dict[str, int]](lambda: dict.fromkeys(("drawn", "never", "always"), 0))
        by_kind = {"drawn": self._prompts, "never": self._solved("never"), "always": self._solved("always")}
        for kind, table in by_kind.items():
            for each in table["source"].value_counts().to_pylist():
                found[each["values"]][kind] = each["counts"]
        return dict(sorted(found.items()))

    def most_sampled(self, kind: str, limit: int) -> list[PromptId]:
        """Returns the prompts that are solved `never` or `always`, those with the most samples first."""
        first = self._solved(kind).sort_by([("solved_count_sum", "descending"), ("row", "ascending")]).slice(0, limit)
        return list(zip(first["source"].to_pylist(), first["row"].to_pylist(), strict=True))

    def of(self, prompts: Iterable[PromptId]) -> dict[PromptId, list[Drawing]]:
        found: dict[PromptId, list[Drawing]] = {each: [] for each in prompts}
        rows = pa.array([row for _, row in found], pa.int64())
        for each in self._groups.filter(pc.is_in(self._groups["row"], rows)).sort_by("step").to_pylist():
            source, row, *drawing = each.values()
            found.get((source, row), []).append(Drawing(*drawing))
        return found

    def _solved(self, kind: str) -> pa.Table:
        wanted = pc.field("solved_count_sum") if kind == "always" else 0
        return self._prompts.filter(pc.field("solved_sum_sum") == wanted)


def _groups(rollouts: Path, steps: list[int]) -> pa.Table:
    tables = []
    for step in steps:
        with suppress(OSError, pa.ArrowException):  # It has been set aside or dropped since.
            tables.append(pq.ParquetFile(batch_files.path_of(rollouts, step)).read(COLUMNS, use_threads=False))
    if not tables:
        return GROUPS.empty_table()
    with_source = pa.table({"source": pa.array([], pa.string())})  # The released version's files have no such column.
    samples = pa.concat_tables([with_source, *tables], promote_options="default").filter(pc.field("reward").is_valid())
    accuracy = pc.struct_field(pc.extract_regex(samples["parts"], r'"accuracy": (?P<value>[^,}]+)'), "value")
    solved = pc.greater_equal(pc.coalesce(accuracy.cast(pa.float64()), samples["reward"]), 1).cast(pa.int64())
    samples = samples.set_column(0, "source", samples["source"].fill_null("")).append_column("solved", solved)
    by_group = samples.group_by(GROUPS.names[:4], use_threads=False)
    return by_group.aggregate([("reward", "mean"), ("solved", "sum"), ("solved", "count")]).select(GROUPS.names)
