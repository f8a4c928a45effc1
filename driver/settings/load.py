"""Parses a run's settings. Later wins: the defaults, a YAML file, then `--dotted.key value`."""

import json
import os
import re
import typing
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pydantic

from driver.settings import slime
from driver.settings.conflicts import conflicts
from driver.settings.launchers import LAUNCHERS
from tandem.config import hidden, sglang, slime_flags
from tandem.config.data_source import BUILTIN_TRAIN
from tandem.config.documents import read_document
from tandem.config.schema import KEYS, Config
from tandem.config.task import EvalSet, TaskSettings, TrainSource
from tandem.models.scripts import find_script
from tandem.run.secrets import load as load_secrets
from tandem.run.secrets import of_all_runs
from tandem.system import environment
from tandem.system.errors import InputError, did_you_mean, naming_bad_paths
from tandem.system.paths import absolute, shipped

Settings = dict[str, Any]
"""Values by dotted key, not yet validated."""

SECTIONS = {key.split(".")[0] for key in KEYS if "." in key}
SGLANG, OVERRIDE = "rollout.sglang", "override"
TASK_KEYS: dict[str, type[TaskSettings]] = {"data.sources.": TrainSource, "eval.sets.": EvalSet}
OPEN_KEYS = (f"{SGLANG}.", f"{OVERRIDE}.", "data.template_options.", "reward.add.", "hook_args.", *TASK_KEYS)
"""These prefixes can be followed by any name."""
URL_KEYS = ("reward.", "data.sources", "eval.sets", "judge.url", "run.webhook")
"""These may hold a URL whose end is a secret."""
COMMAND_FLAGS = ("resume", "extra-env-vars", "dry-run", "detach", "json", "on", "site")
OWN_FLAGS = {*COMMAND_FLAGS, "profile", "wandb", "tensorboard", "mlflow"}
WANDB_VARIABLES = {"mode": "MODE", "project": "PROJECT", "entity": "ENTITY", "group": "RUN_GROUP", "name": "NAME"}
WANDB_VARIABLES |= {"host": "BASE_URL"}


@dataclass(frozen=True)
class RunRequest:
    """What a command line asks for."""

    config: Config
    resume: bool = False
    secrets: dict[str, str] = field(default_factory=dict, repr=False)
    """The user's variables that look like credentials, and all that `config` has only as `<hidden ...>`."""
    model_args: tuple[str, ...] = ()
    """Megatron's flags for the model's shape, which are checked against its config."""
    notes: tuple[str, ...] = ()
    restore_paths: Callable[[Config], Config] | None = None
    """If `config` names copies that were uploaded with the job, this puts the user's paths back."""

    @property
    def users_config(self) -> Config:
        return self.restore_paths(self.config) if self.restore_paths else self.config

    def arguments(self) -> list[str]:
        """Returns a command line that gives the same config from any folder."""
        # Every key is spelt out: on the cluster, a default may be another folder or another version's.
        flags = [as_flag(key, value) for key, value in self.config.flat().items()]
        return [*flags, *(["--resume"] if self.resume else [])]


@naming_bad_paths()
def parse(arguments: Sequence[str]) -> RunRequest:
    """Reads `[EXPERIMENT or FILE.yaml] [--dotted.key VALUE]... [--extra-env-vars TEXT] [--resume]`, or slime's."""
    repeated = _repeated(arguments)
    slime_given, arguments = slime_flags.split(arguments, _is_ours)
    source, flags = _split(arguments)
    settings = read_yaml(_find_experiment(source)) if source else {}
    in_file = {key: settings.get(key) for key in ("run.dir", "run.tag")}
    has_own_rows = any(flag == "data.train" and not str(value).startswith("builtin:") for flag, value in flags)
    if has_own_rows and str(settings.get("data.eval")).startswith("builtin:") and source in experiments():
        del settings["data.eval"]  # A toy task's held-out rows say nothing about these.
    translated = slime.translate(slime_given) if slime_given else slime.Translation()
    settings |= translated.settings
    variables = dict(settings.pop("env", {})) | translated.variables
    extra: dict[str, str] = {}
    resume = False
    for flag, value in flags:
        if flag == "resume" and value is None:
            resume = True
        elif flag.endswith(":"):
            settings[_known(flag[:-1], f"--{flag}")] = _json_or_text(_required(flag, value))
        elif flag == "extra-env-vars":
            extra |= environment.parse_variables(_required(flag, value))
        elif flag == "profile":
            settings["run.profile"] = value or "2"
        elif flag == "wandb":
            settings["wandb.mode"] = value or "online"
        elif flag == "tensorboard":
            settings["tensorboard.enabled"] = value or True
        elif flag == "mlflow":
            settings["mlflow.uri"] = value or os.environ.get("MLFLOW_TRACKING_URI") or "sqlite:///mlflow.db"
        elif flag == "env":
            variables |= environment.parse_variables(_required(flag, value))
        elif flag.startswith("env."):
            variables[flag.removeprefix("env.")] = _required(flag, value)
        elif flag.startswith(f"{SGLANG}."):
            settings[flag] = sglang.from_text(value)
        elif flag.startswith(OPEN_KEYS):
            key = flag if flag.startswith(("reward.", *TASK_KEYS)) else flag.replace("-", "_")
            settings[key] = _json_or_text(_required(flag, value))
        else:
            key = _known(flag.replace("-", "_"), f"--{flag}")
            settings[key] = _from_text(key, value)
            if key == "run.steps":
                settings.pop("run.epochs", None)  # It would override run.steps.

    if (tag := dict(flags).get("run.tag")) and "run.dir" not in dict(flags) and in_file.get("run.dir"):
        settings["run.dir"] = _retagged(in_file, None if tag == "null" else tag)
    variables = environment.check_variables(variables | extra)
    if "CUDA_VISIBLE_DEVICES" in variables:
        raise InputError(
            "Ray sets CUDA_VISIBLE_DEVICES for each rank and server. To choose GPUs, set it in the shell that starts "
            "the head, or give --cluster.gpus_per_node."
        )
    secrets = {name: value for name, value in variables.items() if environment.is_secret(name, value)}
    settings["env"] = {name: value for name, value in variables.items() if name not in secrets}
    config = _validate(_with_defaults(_with_wandb_variables(settings), source))
    config, secrets = _with_values_hidden(config, secrets)
    return RunRequest(config, resume, secrets, tuple(translated.model_args), (*translated.notes, *repeated))


def split_source(arguments: Sequence[str]) -> tuple[str, list[str]]:
    """Returns the file and the flags, for a command that needs a file."""
    source, flags = _split(arguments)
    if source is None:
        raise InputError("Which file? Give its path after the command.")
    return source, [f"--{flag}" if value is None else f"--{flag}={value}" for flag, value in flags]


def model_name(model: str) -> str:
    """Makes a folder's path absolute. A folder that has the name of a model script must be written with `./`."""
    is_folder = model.startswith(("/", ".", "~")) or (Path(model).is_dir() and not find_script(model))
    return str(absolute(model)) if is_folder else model


def read_yaml(path: Path) -> Settings:
    settings: Settings = {}
    for name, value in read_document(path).items():
        if name in SECTIONS and not isinstance(value, dict | None):
            raise InputError(f"{path}: `{name}` is a section. Put its keys under it, indented.")
        entries = {f"{name}.{key}": item for key, item in (value or {}).items()} if name in SECTIONS else {name: value}
        for key, item in entries.items():
            if key in settings:
                raise InputError(f"{path}: `{key}` is given twice, with a dot and in its section.")
            settings[_known(str(key), f"{key} in {path}")] = item
    settings["env"] = settings.get("env") or {}
    if not isinstance(settings["env"], dict):
        raise InputError(f"{path}: `env` should hold `NAME: value` lines.")
    return settings


def _retagged(in_file: Settings, tag: str | None) -> str:
    """A saved file names its run's folder. Another tag must lead to another folder, as it does without a file."""
    folder, old = str(in_file["run.dir"]).rstrip("/"), in_file["run.tag"]
    return folder if tag == str(old) else folder.removesuffix(f"-{old}") + f"-{tag}" * bool(tag)


def _is_ours(flag: str) -> bool:
    return "." in flag or flag in OWN_FLAGS or flag.replace("-", "_") in KEYS


def _split(arguments: Sequence[str]) -> tuple[str | None, list[tuple[str, str | None]]]:
    source = None
    flags: list[tuple[str, str | None]] = []
    for word in arguments:
        if word.startswith("--"):
            flag, equals, value = word[2:].partition("=")
            flags.append((flag, value if equals else None))
        elif flags and flags[-1][1] is None and _takes(flags[-1][0], word):
            flags[-1] = (flags[-1][0], word)
        elif re.match(r"[\w.]+=", word):  # Its value is not shown: it may be a secret.
            raise InputError(
                f"Unexpected argument {word.partition('=')[0]}=... A setting is written as --dotted.key value, and "
                "all of --extra-env-vars goes in one pair of quotes."
            )
        elif source is None and not word.startswith("-"):
            source = word
        else:
            raise InputError(f"Unexpected argument {word!r}. Settings are written as --dotted.key value.")
    return source, flags


def _takes(flag: str, word: str) -> bool:
    """Whether the word after a flag is its value, and not a recipe or a file."""
    if flag in ("tensorboard", "mlflow", "wandb", "profile"):
        return not (word in experiments() or word.lower().endswith((".yaml", ".yml")))
    return flag != "resume"


def experiments() -> dict[str, Path]:
    return {path.stem: path for path in sorted(shipped("experiments").glob("*.yaml"))}


def _find_experiment(source: str) -> Path:
    if source.lower().endswith((".yaml", ".yml")) or Path(source).is_file():
        return absolute(source)
    named = experiments()
    if source not in named and (saved := Path(source) / "config.yaml").is_file():
        raise InputError(f"{source} is a run's folder. Its settings are {saved}.")
    if source not in named:
        raise InputError(
            f"{source!r} is neither a YAML file nor an experiment ({', '.join(named)}). "
            f"A model is given as --model {source}."
        )
    return named[source]


def _known(key: str, as_written: str) -> str:
    if key in KEYS or key.startswith(OPEN_KEYS):
        return key
    if key.partition(".")[0] in LAUNCHERS:
        raise InputError(f"{as_written} is a site's setting. It goes with --on, as a flag or in site.yaml.")
    if key.replace("_", "-") in COMMAND_FLAGS:
        raise InputError(f"{as_written} is not a setting. It is an option of `tandem run`.")
    same_name = [known for known in KEYS if known.rpartition(".")[2] == key]
    hint = f" Did you mean {' or '.join(same_name)}?" if same_name else did_you_mean(key, [*KEYS, *COMMAND_FLAGS])
    raise InputError(f"Unknown setting {as_written}.{hint or ' See `tandem settings`.'}")


def _required(flag: str, value: str | None) -> str:
    if value is None:
        raise InputError(f"--{flag} needs a value.")
    return value


def _from_text(key: str, value: str | None) -> Any:
    """Leaves text as text: the schema's type decides what it means, so `[1,1]` or `007` can be a name."""
    annotation = KEYS[key].annotation
    if value is None and annotation in (bool, bool | None):
        return True
    if f"{key}." in OPEN_KEYS:
        try:
            return json.loads(_required(key, value))
        except ValueError:
            raise InputError(f"--{key} takes a JSON object. One entry is written as --{key}.NAME VALUE.") from None
    if value == "null" and type(None) in typing.get_args(annotation):
        return None
    return _required(key, value or None)


def _json_or_text(text: str) -> Any:
    with suppress(ValueError):
        return json.loads(text)
    return text


def as_flag(key: str, value: Any) -> str:
    """Writes a setting as a flag. `:=` takes JSON, for text that a plain flag would misread."""
    if value in ("", "null"):
        return f"--{key}:={json.dumps(value)}"
    return f"--{key}={value if isinstance(value, str) else json.dumps(value)}"


def _repeated(arguments: Sequence[str]) -> list[str]:
    """Returns a note for each flag that has several values. The last wins, so that scripts can append flags."""
    given: dict[str, list[list[str]]] = {}
    words: list[str] = []
    for word in arguments:
        if word.startswith("--"):
            flag, equals, value = word.partition("=")
            given.setdefault(flag.replace("_", "-"), []).append(words := [value] * bool(equals))
        else:
            words.append(word)
    for flag in ("--env", "--extra-env-vars"):  # These flags are meant to be repeated.
        given.pop(flag, None)
    twice = [flag for flag, values in given.items() if any(each != values[-1] for each in values)]
    names = {word.partition("=")[0].replace("_", "-"): word.partition("=")[0] for word in arguments}
    return [f"{names[flag]} is given more than once. Its last value holds." for flag in twice]


def _with_values_hidden(config: Config, secrets: dict[str, str]) -> tuple[Config, dict[str, str]]:
    """Replaces secret values by placeholders. A placeholder that was given is looked up in the stored secrets."""
    hider = hidden.Hider(config.public)
    changes = {"env": hider.variables(config.env), "hook_args": hider.hook_args(config.hook_args)}
    config = config.model_copy(update=changes).with_functions(hider.url)
    secrets = secrets | hider.secrets
    others = {f"hook_args.{name}": value for name, value in config.hook_args.items()}
    urls = {key: value for key, value in config.flat().items() if key.startswith(URL_KEYS)}
    needed = hidden.required_secrets(config.env, others | urls)
    if missing := needed.keys() - secrets.keys():
        earlier = {
            name: value
            for stored in of_all_runs()
            for name, value in stored.items()
            if name in missing and (name not in config.env or hidden.placeholder_for(value) == config.env[name])
        }
        known = {**os.environ, **earlier, **load_secrets(os.environ)}
        if unknown := sorted(needed[name] for name in missing if name not in known):
            raise InputError(f"The value of {', '.join(unknown)} was hidden and is not at hand. Give it again.")
        secrets |= {name: known[name] for name in missing}
    return config, secrets


def _with_wandb_variables(settings: Settings) -> Settings:
    """Takes defaults from W&B's own variables. WANDB_MODE=offline or disabled also overrides `--wandb`."""
    env = {**os.environ, **settings["env"]}
    found = {f"wandb.{key}": value for key, name in WANDB_VARIABLES.items() if (value := env.get(f"WANDB_{name}"))}
    if found.get("wandb.mode") in ("offline", "disabled") and settings.get("wandb.mode") in ("auto", "online"):
        del settings["wandb.mode"]
    return found | settings


def _with_defaults(settings: Settings, source: str | None) -> Settings:
    if not settings.get("model"):
        raise InputError("Which model? Give --model smollm2, --model qwen, a Hub id or a folder.")
    only_evaluates = _is_true(settings, "eval.only")
    has_sets = any(key.startswith(("data.eval", "eval.sets")) for key in settings)
    has_sources = any(key.startswith("data.sources") and value for key, value in settings.items())
    if settings.get("data.train", BUILTIN_TRAIN) == BUILTIN_TRAIN and not (
        has_sources or (only_evaluates and has_sets)
    ):
        settings = read_yaml(shipped("experiments/lookup.yaml")) | settings
    is_stale, is_quantized = str(settings.get("rollout.max_staleness", 0)) != "0", _is_true(settings, "rollout.fp8")
    if (is_stale or is_quantized) and settings.get("algorithm.name") not in ("sft", "dpo"):
        settings["algorithm.tis"] = settings.get("algorithm.tis") or 2.0
    model = str(settings["model"])
    settings["model"] = model_name(model)
    for role in ("judge", "teacher"):
        if settings.get(f"{role}.model") and not settings.get(f"{role}.url"):
            settings[f"{role}.model"] = model_name(str(settings[f"{role}.model"]))
    if settings.get("run.dir") is None:
        name = Path(source).stem if source else Path(os.path.abspath(model)).name  # noqa: PTH100 (a link keeps its name)
        tag = settings.get("run.tag")
        settings["run.dir"] = f"runs/{name}{'' if tag is None else f'-{tag}'}{'-eval' * only_evaluates}"
    return settings


def _validate(settings: Settings) -> Config:
    if environment.URL_WITH_LOGIN.search(str(settings.get("rollout.urls"))):
        raise InputError(f"rollout.urls can't hold a login. Set {environment.SERVER_KEY} to the servers' key.")
    for key, variable in (("judge.url", environment.JUDGE_KEY), ("teacher.url", environment.TEACHER_KEY)):
        if environment.URL_WITH_LOGIN.search(str(settings.get(key))):
            raise InputError(f"{key} can't hold a login. Set {variable}, its API key.")
    if environment.URL_WITH_LOGIN.search(str(settings.get("mlflow.uri"))):
        raise InputError("mlflow.uri can't hold a login. Set MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD.")
    if (webhook := settings.get("run.webhook")) and not hidden.is_url(str(webhook)):  # Pydantic would show the value.
        raise InputError("run.webhook should look like https://HOST/PATH, with no spaces and no login.")
    with_rewards = [each for each in settings.items() if each[0].startswith(URL_KEYS)]
    if environment.URL_WITH_LOGIN.search(str(with_rewards)):
        raise InputError(f"A reward's URL can't hold a login. Set {environment.REWARD_KEY}, its bearer token.")
    for prefix in OPEN_KEYS:
        entries = {key.removeprefix(prefix): settings.pop(key) for key in [*settings] if key.startswith(prefix)}
        if isinstance(given := settings.get(prefix[:-1]) or {}, dict):
            settings[prefix[:-1]] = (
                _with_task_entries(prefix, given, entries) if prefix in TASK_KEYS else given | entries
            )
    nested: dict[str, Any] = {}
    for key, value in settings.items():
        section, _, name = key.rpartition(".")
        (nested.setdefault(section, {}) if section else nested)[name] = value
    try:
        config = Config.model_validate(nested)
    except pydantic.ValidationError as error:
        raise InputError("\n".join(map(describe_problem, error.errors()))) from None
    if problem := next(conflicts(config), None):
        raise InputError(problem)
    return config


def _with_task_entries(prefix: str, given: Settings, entries: Settings) -> Settings:
    """Applies `NAME` and `NAME.KEY` entries to the sources or the evaluation sets. A name may contain dots too."""
    tasks, known = dict(given), TASK_KEYS[prefix].model_fields
    names = {*given, *entries, *(entry.removesuffix(".data") for entry in entries)}
    for entry, value in entries.items():
        name, _, key = entry.rpartition(".")
        if name and (key := key.replace("-", "_")) in known:
            own = tasks.get(name, {})
            tasks[name] = (own if isinstance(own, dict) else {"data": own}) | {key: value}
        elif name in names and (hint := did_you_mean(key, known)):
            raise InputError(f"Unknown setting {prefix}{entry}.{hint}")
        elif name.rpartition(".")[0] in names and name.rpartition(".")[2] in known:
            raise InputError(f"Unknown setting {prefix}{entry}. Did you mean {prefix}{name}?")
        elif isinstance(value, str) and isinstance(tasks.get(entry), dict):
            tasks[entry] = tasks[entry] | {"data": value}
        else:
            tasks[entry] = value
    return tasks


def describe_problem(problem: Any) -> str:
    key = ".".join(map(str, problem["loc"]))
    what = problem["msg"].removeprefix("Value error, ").removeprefix("Input ").removeprefix("String ")
    if problem["type"] == "missing":
        return f"{key} is missing."
    # SGLang's options are not shown, since they may hold an API key.
    return f"{key} {what}." if key == SGLANG else f"{key} is {problem['input']!r}, but it {what}."


def _is_true(settings: dict[str, Any], key: str) -> bool:
    return str(settings.get(key)).lower() == "true"
