"""The paths in a run's settings: which of them name code and which data, and the same settings with others."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from tandem.config.data_source import Source
from tandem.config.schema import Config

Move = Callable[[Path], Path]


def has_user_code(config: Config) -> bool:
    names = [*(name for name, _ in config.reward.terms), *config.session_plugins.values()]
    theirs = [name for name in names if ":" in name and not name.startswith(("http://", "https://", "tandem."))]
    return bool(theirs or config.data.prepare)


def relocated(config: Config, code: Move, data: Move) -> Config:
    """`code` gets the working folder and the plug-ins' files. `data` gets the model's folder and data files."""

    def function(name: str) -> str:
        file, colon, attribute = name.rpartition(":")
        return f"{code(Path(file))}:{attribute}" if colon and file.startswith("/") and file.endswith(".py") else name

    def source(text: str) -> str:
        found = Source.parse(text)
        return str(replace(found, name=str(data(Path(found.name))))) if found.kind == "file" else text

    settings = config.model_dump()
    settings["run"]["workdir"] = code(config.run.workdir)
    settings["model"] = str(data(Path(config.model))) if config.model.startswith("/") else config.model
    if (template := config.data.template) and template.startswith("/"):
        settings["data"]["template"] = str(data(Path(template)))
    settings["reward"]["name"] = function(config.reward.name)
    settings["reward"]["add"] = {function(name): weight for name, weight in config.reward.add.items()}
    settings["rollout"]["agent"] = config.rollout.agent and function(config.rollout.agent)
    settings["algorithm"]["filter"] = config.algorithm.filter and function(config.algorithm.filter)
    settings["data"] |= {"train": source(config.data.train), "eval": config.data.eval and source(config.data.eval)}
    for each in settings["eval"]["sets"].values():
        each["data"] = source(each["data"])
    return Config.model_validate(settings)


def paths_in(config: Config) -> tuple[list[Path], list[Path]]:
    """Of code, and of data."""
    code, data = list[Path](), list[Path]()

    def note_in(found: list[Path]) -> Move:
        return lambda path: found.append(path) or path  # type: ignore[func-returns-value]

    relocated(config, note_in(code), note_in(data))
    return code, data
