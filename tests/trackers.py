"""Reads a run back with TensorBoard's and MLflow's own readers."""

import os

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"


def in_tensorboard(run_dir, key):
    reader = EventAccumulator(str(run_dir / "tensorboard"), purge_orphaned_data=False).Reload()
    return [(each.step, each.value) for each in reader.Scalars(key)]


def in_mlflow(uri, key):
    """Returns the only run, and the values of a metric."""
    from mlflow import MlflowClient

    client = MlflowClient(uri)
    [run] = client.search_runs([client.get_experiment_by_name("tandem").experiment_id])
    return run, sorted((each.step, each.value) for each in client.get_metric_history(run.info.run_id, key))
