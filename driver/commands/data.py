"""`tandem data`: shows the rows of a dataset as the model will see them."""

import json
import os
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from driver.commands.options import Arguments, AsJson
from driver.preflight.data import DataCheck
from driver.prepare.description import describe
from driver.prepare.hub import ModelSource
from driver.settings.load import experiments, parse, split_source
from tandem.data.prompts import Prompt, Prompts
from tandem.system.errors import InputError
from tandem.system.messages import count, printable

MAX_FAULTS = 20


def show_data(
    arguments: Arguments,
    num_shown: Annotated[int, typer.Option("--rows", min=0, help="How many rows to show. All are counted.")] = 3,
    as_json: AsJson = False,
) -> None:
    """FILE is a data file, a Hub dataset, or settings that name the data. --model gives the tokenizer."""
    source, flags = split_source(arguments)
    is_settings = source.lower().endswith((".yaml", ".yml")) or (source in experiments() and not Path(source).exists())
    request = parse([source if is_settings else f"--data.train={source}", *flags, "--data.eval=null", "--eval.sets={}"])
    config, env = request.config, {**os.environ, **request.config.env, **request.secrets}
    model = describe(config, ModelSource.of(config.model), may_guess=False)
    if not model.folder:
        raise InputError("`tandem data` needs the model's own tokenizer, so leave out --random_weights.")
    check = DataCheck(config, env, may_skip=False, check_labels=False)
    check.read("builtin", "file", "hub", "prepared", "environment")
    for prompts in check.prompts(model.folder, model.architecture).values():
        _show(prompts, num_shown, as_json)


def _show(prompts: Prompts, num_shown: int, as_json: bool) -> None:
    lengths, faults = [], list[str]()
    for number in range(len(prompts)):
        try:
            prompt = prompts[number]
        except InputError as error:
            faults.append(str(error))
            if len(faults) == MAX_FAULTS:
                faults.append(f"The check stopped at {MAX_FAULTS} rows.")
                break
            continue
        lengths.append(max(len(side.tokens) for side in prompt.sides))
        if as_json:
            print(json.dumps(_as_json(prompt, prompts)))
        elif number < num_shown:
            names = [", chosen", ", rejected"] if prompt.rejected else [""]
            print(printable("".join(map(partial(_as_text, prompts), prompt.sides, names))))
    if faults:
        raise InputError("\n".join(faults))
    if not as_json:
        least, median, most = np.percentile(lengths, [0, 50, 100])
        print(f"{count(len(lengths), 'row')}, of {least:.0f} to {most:.0f} tokens, with a median of {median:.0f}.")
        print(f"Dropped {sum(length > prompts.limit for length in lengths)} of them as {prompts.rule}.")


def _as_json(prompt: Prompt, prompts: Prompts) -> dict[str, object]:
    row = prompt.row
    label = row.label if isinstance(row.label, str | None) else json.dumps(row.label, ensure_ascii=False)
    line = {"row": row.index, "tokens": prompt.tokens.tolist(), "label": label, "text": prompt.text}
    line |= {"metadata": row.metadata, "dropped": not prompts.fits(prompt)}
    line |= {"rejected": _as_json(prompt.rejected, prompts)} if prompt.rejected else {}
    return line if prompt.mask is None else line | {"mask": prompt.mask.astype(int).tolist()}


def _as_text(prompts: Prompts, prompt: Prompt, side: str) -> str:
    row, dropped = prompt.row, ", DROPPED" * (not prompts.fits(prompt))
    lines = [f"--- {prompts.rows.where(row)}{side}: {count(len(prompt.tokens), 'token')}{dropped}", prompt.text]
    if prompt.mask is None:
        lines.append(f"--- label: {row.label!r:.500}" + f"\n--- metadata: {row.metadata!r:.500}" * bool(row.metadata))
    else:
        for trained, run in groupby(zip(prompt.mask, prompt.tokens.tolist(), strict=True), lambda each: each[0]):
            tokens = [token for _, token in run]
            text = prompts.text_of(tokens)
            lines += [f"--- trained, {count(len(tokens), 'token')} with the end: {text!r}"] * bool(trained)
    return "\n".join([*lines, ""])
