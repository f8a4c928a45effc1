"""Has a user's advantage and loss functions tried on a made-up batch, in another process, since a loss needs torch."""

import json
import pickle
import subprocess
import sys
from collections.abc import Mapping

from tandem.config.schema import Config
from tandem.plugins import UserCode
from tandem.system.environment import python_path
from tandem.system.errors import InputError

SECONDS = 300


def try_algorithm(config: Config, code: UserCode, env: Mapping[str, str]) -> list[str]:
    """Raises InputError if a function can't work, and returns any warnings."""
    if not (names := " and ".join(config.algorithm.plugins.values())):
        return []
    request = pickle.dumps((config.algorithm, config.rollout.max_tokens, config.rollout.samples, code))
    command, env = [sys.executable, "-P", "-m", "tandem.algorithms.trial"], {**env, **python_path(env)}
    try:
        done = subprocess.run(command, input=request, capture_output=True, env=env, timeout=SECONDS, check=False)
    except subprocess.TimeoutExpired:
        raise InputError(f"On a made-up batch, {names} gave no answer in {SECONDS} seconds.") from None
    if not done.stdout:
        raise InputError(
            f"On a made-up batch, {names} ended its process.\n{done.stderr[-4000:].decode(errors='replace')}"
        )
    if "error" in (found := json.loads(done.stdout)):
        raise InputError(f"On a made-up batch, {found['error']}")
    return found["warnings"]
