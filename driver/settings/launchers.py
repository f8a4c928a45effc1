"""The names that `--on` takes. To add a launcher, write `driver/launchers/NAME.py` and add a line here."""

LAUNCHERS = (
    "slurm",
    "modal",
    "lepton",
)
