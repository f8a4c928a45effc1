"""Finds the paths of code and data in a run's settings, and rewrites them to where the files were staged."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from tandem.config.data_source import Source
from tandem.config.schema import Config
from tandem.system import paths

PathMap = Callable[[Path], Path]


def has_user_code(config: Config) -> bool:
    names = [*config.rewards, *(name for _, name in config.plugins)]
    theirs = [name for name in names if ":" in name and not name.startswith(("http://", "https://", "tandem."))]
    return bool(theirs or config.data.prepare)


def python_path_entries(env: Mapping[str, str]) -> list[Path]:
    """Returns the user's entries of PYTHONPATH, which are staged like code."""
    entries = env.get("PYTHONPATH", "").split(os.pathsep)
    return [path for each in entries if each and (path := paths.absolute(each)) != paths.CODE_ROOT]


def without_python_path(config: Config) -> Config:
    return config.model_copy(update={"env": {name: each for name, each in config.env.items() if name != "PYTHONPATH"}})


def relocated(config: Config, code: PathMap, data: PathMap) -> Config:
    """Maps the working folder and the plug-ins' files with `code`, and the model and data files with `data`."""

    def function(name: str) -> str:
        file, colon, attribute = name.rpartition(":")
        return f"{code(Path(file))}:{attribute}" if colon and file.startswith("/") and file.endswith(".py") else name

    def source(text: str) -> str:
        found = Source.parse(text)
        return str(replace(found, name=str(data(Path(found.name))))) if found.kind == "file" else text

    settings = config.with_functions(function).model_dump()
    settings["run"]["workdir"] = code(config.run.workdir)
    settings["model"] = str(data(Path(config.model))) if config.model.startswith("/") else config.model
    if (template := config.data.template) and template.startswith("/"):
        settings["data"]["template"] = str(data(Path(template)))
    for role, each in config.served.items():
        if (name := each.served or "").startswith("/"):
            settings[role]["model"] = str(data(Path(name)))
    settings["lora"]["load"] = config.lora.load and data(config.lora.load)
    settings["data"] |= {"train": source(config.data.train), "eval": config.data.eval and source(config.data.eval)}
    for each in (*settings["data"]["sources"].values(), *settings["eval"]["sets"].values()):
        each["data"] = source(each["data"])
    return Config.model_validate(settings)


def paths_in(config: Config) -> tuple[list[Path], list[Path]]:
    """Returns the paths of code, and the paths of data, that the settings name."""
    code, data = list[Path](), list[Path]()

    def note_in(found: list[Path]) -> PathMap:
        return lambda path: found.append(path) or path  # type: ignore[func-returns-value]

    relocated(config, note_in(code), note_in(data))
    return code, data
