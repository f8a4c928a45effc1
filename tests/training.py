"""A trainer for a tiny model, and batches that transformers has given their log-probs."""

from pathlib import Path

import numpy as np

from actors.compute import device
from actors.doctor.fixtures import load_model
from actors.trainer.trainer import StepSettings, Trainer
from tandem.algorithms.presets import Algorithm
from tandem.config.algorithm import AlgorithmConfig, CriticConfig
from tandem.config.schema import OptimizerConfig
from tandem.models.config import read_architecture
from tandem.planner.parallelism import Parallelism
from tandem.plugins import UserCode
from tests import tiny
from tests.device import DEVICE

REWARDS = [[1, 0, 0, 0.5], [1, 1, 1], [0, None, 2], [0, 1, 2]]


def make_algorithm(max_tokens=24, **settings):
    return Algorithm.of(AlgorithmConfig(**settings), max_tokens, UserCode(Path.cwd()))


def make_trainer(
    folder,
    parallel=None,
    *,
    dtype="float32",
    temperature=1.0,
    budget=512,
    skip=True,
    algorithm=None,
    lora=None,
    critic=None,
    images=None,
    train_vision=False,
    **optimizer,
):
    algorithm = make_algorithm(**algorithm or {})
    frozen = ["reference"] * (algorithm.has_reference and not lora)
    settings = StepSettings(
        algorithm, temperature, budget, skip, 9, frozen, lora, CriticConfig(**critic or {}), 0, images, train_vision
    )
    model, compute = read_architecture(folder), device.choose(DEVICE, dtype)
    trainer = Trainer(model, compute, parallel or Parallelism(), OptimizerConfig(**{"lr": 1e-3} | optimizer), settings)
    load_model(trainer, folder)
    return trainer


def make_batch(reference, seed=0, rewards=REWARDS, temperature=1.0, longest=20, gaps=False):
    """With `gaps`, some tokens are a tool's."""
    generator, samples, vocabulary = np.random.default_rng(seed), [], reference.config.get_text_config().vocab_size
    for group, own in enumerate(rewards):
        prompt = generator.integers(0, vocabulary, generator.integers(1, 40))
        for index, reward in enumerate(own):
            response = generator.integers(0, vocabulary, generator.integers(2, longest) if index else 1)
            if index == 3:  # the same response again, with another reward
                response = samples[-1].response_tokens
            elif index == 2 and group % 2 == 0:  # one that begins as the last
                response = np.concatenate([samples[-1].response_tokens[:2], response])
            served = tiny.logprobs(reference, prompt, response, temperature).detach().numpy()
            mask = np.append(generator.random(len(response) - 1) < 0.7, True) if gaps else None
            samples.append(tiny.sample(group, prompt, response, reward, logprobs=served, mask=mask))
    return samples


def train_in_parts(trainer, batch, *parts):
    """Trains one step. Each of `parts` lists the groups that come together, and the other groups come last."""
    shard = lambda samples, more: trainer._sharder.shard(samples, continues=more)[trainer._replica]  # noqa: E731
    for number, groups in enumerate(parts):
        trainer.accumulate(shard([each for each in batch if each.group in groups], number > 0))
    return trainer.train(shard([each for each in batch if not any(each.group in own for own in parts)], True), 1)


def save(trainer, path):
    trainer.begin_save(path, copy=False).finish()


def weights(trainer):
    return {name: tensor.to("cpu", copy=True) for name, tensor in trainer.tensors()}


def gradients(trainer):
    return {name: tensor.to("cpu", copy=True) for name, tensor in trainer.gradients()}
