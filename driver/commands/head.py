"""`tandem env` and `tandem down`, for this home's Ray head."""

import shlex

from driver.cluster import head
from tandem.system.errors import InputError


def env() -> None:
    if not (ours := head.running()):
        raise InputError("No Ray head of this TANDEM_HOME is running. `tandem run` starts one.")
    for name, value in ours.client_env().items():
        print(f"export {name}={shlex.quote(value)}")


def down() -> None:
    print("Ended the Ray head and all that was on it." if head.down() else "No Ray head of this home was running.")
