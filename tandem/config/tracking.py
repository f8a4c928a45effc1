"""The settings of the experiment trackers that a run's metrics are copied to."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from tandem.config.kinds import Section
from tandem.system.paths import absolute

SQLITE = "sqlite:///"


class WandbConfig(Section):
    mode: Literal["auto", "online", "offline", "disabled"] = "auto"
    """`auto` logs metrics but no samples to W&B, if `WANDB_API_KEY` is set. `--wandb` is short for `online`."""
    project: str = Field("tandem", pattern=r"^[^/\\#?%:]{1,128}$")
    """The W&B project."""
    entity: str | None = None
    """The W&B team. Defaults to that of the API key."""
    group: str | None = None
    """The W&B group. Defaults to the run's name without `run.tag`."""
    name: str | None = None
    """The run's name in W&B. Defaults to the name of `run.dir`, with `run.tag`."""
    host: str | None = Field(None, pattern=r"^https?://[^@\s]+$")
    """The URL of a self-hosted W&B server."""
    samples_every: int = Field(20, ge=0)
    """The number of steps between tables of samples. The first and last step log one too; 0 logs none."""


class TensorBoardConfig(Section):
    enabled: bool = False
    """Writes the metrics into the run's `tensorboard/`. `--tensorboard` is short for it."""


def _tracking_uri(uri: str) -> str:
    if "://" not in uri and not uri.startswith(("databricks", "arn:")):
        raise ValueError("should look like http://HOST:5000 or sqlite:///mlflow.db")
    return f"{SQLITE}{absolute(uri.removeprefix(SQLITE))}" if uri.startswith(SQLITE) else uri


class MlflowConfig(Section):
    uri: Annotated[str, AfterValidator(_tracking_uri)] | None = None
    """MLflow's tracking URI. `--mlflow` alone takes `MLFLOW_TRACKING_URI`, or else `sqlite:///mlflow.db`."""
    experiment: str = "tandem"
    """The MLflow experiment, which is created if need be."""
