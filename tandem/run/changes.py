"""Compares a run's last attempt with the one that is asked for, and decides what each change means for the run."""

from collections.abc import Collection, Mapping
from typing import Any

from pydantic_core import to_jsonable_python

from tandem.config.hidden import Hider
from tandem.config.schema import KEYS, LEARNING, SERVING, Config
from tandem.config.slime_flags import DEFAULTS
from tandem.system.code_digest import CODE, code_digest
from tandem.system.hidden_values import MAY_BE_SECRET

TRAINER_SECTIONS = ("algorithm.", "optimizer.", "trainer.", "critic.")


def setup_of(config: Config) -> dict[str, Any]:
    """Returns the code digests and the settings that don't affect learning, which `run.json` records as `setup`."""
    settings = {key: value for key, value in config.flat().items() if LEARNING not in KEYS[key].metadata}
    of_the_start = ("checkpoint.load", "checkpoint.load_optimizer", "checkpoint.load_position")
    for key in ("run.dir", "run.tag", "run.workdir", *of_the_start, "hook_args"):
        del settings[key]
    return settings | {f"{part} code": code_digest(part) for part in CODE}


def shapes_learning(hook_argument: str) -> bool:
    """Says whether a hook argument affects learning. Credentials don't, and slime's flags count as our settings."""
    return hook_argument not in DEFAULTS and not MAY_BE_SECRET.search(hook_argument)


def learning_of(record: Mapping[str, Any], public: Collection[str]) -> dict[str, Any]:
    """Reads the learning settings from `run.json`, and hides the hook arguments that older runs stored openly."""
    hider, found = Hider(public), dict(record.get("learning", {}))
    if found:  # A setting that is newer than the run had its default.
        defaults = {key: field.default for key, field in KEYS.items() if LEARNING in field.metadata}
        found = to_jsonable_python(defaults) | found
    if "hook_args" in found:
        found["hook_args"] = hider.hook_args({k: v for k, v in found["hook_args"].items() if shapes_learning(k)})
    return found


def differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, str]:
    """Describes each changed value. It skips keys that only one side has, as after an upgrade of Tandem."""
    return {key: f"{key}: {before[key]} -> {value}" for key, value in now.items() if before.get(key, value) != value}


def explain_setup(before: Mapping[str, Any], config: Config) -> list[str]:
    notes = []
    before = {**before, "env": Hider(config.public).variables(before.get("env", config.env))}
    for key, change in differences(before, setup_of(config)).items():
        restarts_servers = key == "server code" or (key in KEYS and SERVING in KEYS[key].metadata)
        effect = "Running servers are restarted, and nothing is lost." if restarts_servers else "It takes effect now."
        notes.append(f"Changed {change if key in KEYS else f'the {key}'}. {effect}")
    return notes


def last_valid_batch(
    record: Mapping[str, Any], learning: Mapping[str, Any], step: int, public: Collection[str] = ()
) -> int | None:
    """Returns the last journalled step that stays valid on resuming from `step`, or None if all of them do."""
    changed = differences(learning_of(record, public), learning)
    if step < record.get("learning_since", 0):  # An older checkpoint than the one at which learning last changed.
        return step
    if not changed:
        return None
    # The next batch came from the checkpoint's own weights, so it stays unless it would be made differently now.
    return step + 1 if all(key.startswith(TRAINER_SECTIONS) for key in changed) else step
