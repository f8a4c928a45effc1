"""The options that several verbs have."""

from typing import Annotated

import typer

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Arguments = Annotated[list[str], typer.Argument(metavar="FILE | --dotted.key VALUE", default_factory=list, hidden=True)]
