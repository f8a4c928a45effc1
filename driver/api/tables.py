"""Reads a run's metrics and samples as pandas tables."""

import json
from collections.abc import Iterable

import pyarrow as pa
import pyarrow.parquet as pq

from tandem.run import batch_files, metrics
from tandem.run.folder import RunFolder
from tandem.run.journal import AS_JSON, SCHEMA
from tandem.system.errors import InputError, MissingPackage, install_command

try:
    import pandas
except ModuleNotFoundError:
    raise MissingPackage(f"Tables need the package pandas: {install_command('notebook')}") from None

PLAIN = [field.name for field in SCHEMA if not pa.types.is_large_list(field.type)]


def metrics_of(folder: RunFolder) -> pandas.DataFrame:
    rows: dict[int, dict] = {}
    for line in metrics.latest(metrics.read(folder.metrics)):
        rows[line["step"]] = line | rows.get(line["step"], {})
    return pandas.DataFrame(list(rows.values()), columns=None if rows else ["step"]).set_index("step")


def samples_of(
    folder: RunFolder, steps: Iterable[int] | None, evaluation: str | None, tokens: bool
) -> pandas.DataFrame:
    known = {} if evaluation is None else batch_files.evaluation_sets(folder.rollouts)
    if not (place := folder.rollouts if evaluation is None else known.get(evaluation)):
        has = f"It has those of {', '.join(map(repr, known))}." if known else "It has not been evaluated."
        raise InputError(f"The run has no samples of the evaluation set {evaluation!r}. {has}")
    paths = [batch_files.path_of(place, step) for step in batch_files.require_steps(place, steps)]
    parts = [pq.ParquetFile(path).read(None if tokens else PLAIN) for path in paths]
    table = pa.concat_tables(parts or [SCHEMA.empty_table().select(PLAIN)], promote_options="default").to_pandas()
    return table.assign(**{name: pandas.Series(map(json.loads, table[name]), dtype=object) for name in AS_JSON})
