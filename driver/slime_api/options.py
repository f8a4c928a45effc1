"""Turns a dataclass into a command's options."""

import dataclasses
import inspect
import typing
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

import typer


def dataclass_cli(function: Callable[[Any], Any] | None = None, env_var_prefix: str = "SLIME_SCRIPT_") -> Any:
    """Decorates a function of one dataclass. Each field becomes a typer option, which a variable can set too."""
    if function is None:
        return partial(dataclass_cli, env_var_prefix=env_var_prefix)
    [name] = inspect.signature(function).parameters
    settings = typing.get_type_hints(function)[name]
    types = typing.get_type_hints(settings)

    def parameter(field: dataclasses.Field[Any]) -> inspect.Parameter:
        option = typer.Option(envvar=f"{env_var_prefix}{field.name.upper()}", help=field.metadata.get("help"))
        default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        return inspect.Parameter(
            field.name,
            inspect.Parameter.KEYWORD_ONLY,
            default=inspect.Parameter.empty if default is dataclasses.MISSING else default,
            annotation=Annotated[types[field.name], option],
        )

    def command(**values: Any) -> Any:
        return function(settings(**values))

    parameters = [parameter(field) for field in dataclasses.fields(settings) if field.init]
    command.__name__, command.__doc__ = function.__name__, function.__doc__
    command.__annotations__ = {each.name: each.annotation for each in parameters}
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return command
