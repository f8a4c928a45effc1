"""Prompts from rows that a test gives."""

from dataclasses import replace

from actors.rollout.review.reviewer import Reviewer
from driver.settings.load import parse
from tandem.agents.episode import ChatModel, Episode, EpisodeLimits
from tandem.chat.tokenizer import Tokenizer
from tandem.config.schema import DataConfig
from tandem.data.order import Mixture
from tandem.data.prompts import Dataset, Prompts
from tandem.images.processor import Images
from tandem.images.store import ImageStore
from tandem.models.config import read_architecture
from tests.commands import write_lines


def prompts_of(rows, folder, model, *, tokenizer=None, response_tokens=8, context=4096, **settings):
    """`rows` may be a file. Without `response_tokens`, they are for SFT."""
    file = write_lines(folder / "rows.jsonl", rows) if isinstance(rows, list) else rows
    dataset = Dataset(str(file), DataConfig(**{"label_key": None} | settings), response_tokens)
    architecture = replace(read_architecture(model), context_length=context)
    images = Images(model, architecture, ImageStore(folder / "images"))
    return Prompts(
        dataset.read({str(file): [file]}), dataset, Tokenizer(tokenizer or model, None, images), architecture
    )


def mixture_of(prompts, size=2, seed=0, shuffle=False):
    return Mixture({"": prompts}, {"": 1}, size, seed, shuffle)


def episode_of(prompts, ask, max_tokens=2000, max_sequences=64):
    """An episode of the first row."""
    limits = EpisodeLimits(max_tokens, prompts.model.context_length, max_sequences)
    return Episode(prompts[0], ChatModel(prompts.template, prompts.text_of, prompts.model), limits, ask)


def reviewer_of(algorithm, prompts, notify, *flags):
    return Reviewer(
        algorithm,
        parse(["--model=qwen", "--data.train=rows.jsonl", f"--rollout.prompts={prompts}", *flags]).config,
        notify,
    )
