"""Prompts from rows that a test gives."""

from dataclasses import replace

from tandem.chat.tokenizer import Tokenizer
from tandem.config.schema import DataConfig
from tandem.data.prompts import Dataset, Prompts
from tandem.models.config import read_architecture
from tests.commands import write_lines


def prompts_of(rows, folder, model, *, tokenizer=None, response_tokens=8, context=4096, **settings):
    """`rows` may be a file. Without `response_tokens`, they are for SFT."""
    file = write_lines(folder / "rows.jsonl", rows) if isinstance(rows, list) else rows
    dataset = Dataset(str(file), DataConfig(**{"label_key": None} | settings), response_tokens)
    architecture = replace(read_architecture(model), context_length=context)
    return Prompts(dataset.read({str(file): [file]}), dataset, Tokenizer(tokenizer or model), architecture)
