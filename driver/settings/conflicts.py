"""Finds settings that are each valid, but can't be combined."""

from collections.abc import Iterator

from tandem.algorithms.presets import Algorithm
from tandem.config.data_source import BUILTIN_TRAIN, Source
from tandem.config.schema import Config
from tandem.config.sglang import quantizing
from tandem.data.prompts import datasets_of


def conflicts(config: Config) -> Iterator[str]:
    rollout, optimizer = config.rollout, config.optimizer
    if len(rollout.tp) > 1 and rollout.servers not in (None, len(rollout.tp)):
        yield f"rollout.tp has {len(rollout.tp)} sizes, but rollout.servers is {rollout.servers}."
    if optimizer.updates > rollout.prompts:
        yield (
            f"optimizer.updates is {optimizer.updates}, but each update needs at least one of a step's "
            f"{rollout.prompts} prompts (rollout.prompts)."
        )
    if optimizer.schedule != "constant" and optimizer.min_lr > optimizer.lr:
        yield f"optimizer.min_lr is {optimizer.min_lr:g}, which is above optimizer.lr."
    if rollout.max_staleness and config.run.deterministic:
        yield "run.deterministic needs rollout.max_staleness 0: otherwise timing decides which weights sample a token."
    if optimizer.warmup_steps and optimizer.warmup_share:
        yield "Give optimizer.warmup_steps or optimizer.warmup_share, not both."
    if config.algorithm.filter and config.algorithm.dynamic_sampling is False:
        yield "algorithm.filter is for dynamic sampling, but algorithm.dynamic_sampling is false."
    if not config.eval.only and (option := quantizing(rollout.sglang)):
        yield f"With rollout.sglang.{option}, SGLang can't take the trainer's weights. To train, use rollout.fp8."
    if config.data.sources and config.data.train != BUILTIN_TRAIN:
        yield "Give data.train or data.sources, not both."
    if rollout.stop and rollout.sglang.get("skip_tokenizer_init"):
        yield "SGLang needs its tokenizer for rollout.stop, so leave out rollout.sglang.skip_tokenizer_init."
    if config.agents and not (config.data.chat_template or config.hook_args):
        yield "rollout.agent adds messages, so it needs data.chat_template."
    if not config.data.chat_template and (config.data.system or config.data.tools):
        yield "data.system and data.tools go into the chat template, but data.chat_template is false."
    if not config.data.prepare and any(each.source.startswith("prepared:") for each in datasets_of(config).values()):
        yield "Data is named as prepared:FILE, but there is no data.prepare that would write it."
    yield from _reward_conflicts(config) if config.generates else ()
    yield from _evaluation_conflicts(config) if config.eval.only else _algorithm_conflicts(config)


def _reward_conflicts(config: Config) -> Iterator[str]:
    judge = config.judge
    if "judge" in config.rewards and not (judge.model or judge.url):
        yield "The reward `judge` needs judge.model, which Tandem serves, or judge.url."
    for name, task in [*config.sources.items(), *config.eval_sets.items()]:
        if task.reward == "from_agent" and not task.agent:
            yield f"The reward `from_agent` is what an agent returns, and {name or task.data} has no agent."
    if judge.prompt and "{response}" not in judge.prompt:
        yield "judge.prompt must contain {response}, or the judge never sees what it is to score."


def _evaluation_conflicts(config: Config) -> Iterator[str]:
    if not config.eval_sets:
        yield "There is nothing to evaluate on. Give --data.eval FILE, or --eval.sets.NAME FILE."
    if config.lora.load:
        yield "An evaluation takes no adapter. Give a LoRA run's `hf/`, which has it merged in, as --model."
    if config.checkpoint.load:
        yield "An evaluation takes its weights from --model, not checkpoint.load. `tandem export` makes such a folder."


def _algorithm_conflicts(config: Config) -> Iterator[str]:
    algorithm, given = Algorithm.of(config.algorithm, 1), config.algorithm.model_dump(exclude_defaults=True)
    yield from _unused_parts(config, algorithm, given)
    if algorithm.supervised:
        name, allowed = algorithm.name.upper(), {"name", "router_loss", "kl", "kl_estimator", "entropy"}
        if unused := sorted(given.keys() - allowed - {"beta" if algorithm.trains_pairs else "average"}):
            yield f"algorithm.{unused[0]} has no meaning in {name}."
        if unused := [key for key in ("agent", "urls", "max_staleness", "stop") if getattr(config.rollout, key)]:
            yield f"rollout.{unused[0]} has no meaning in {name}, which generates nothing."
        for source_name, source in config.data.sources.items():
            if unused := [key for key in ("agent", "reward", "max_tokens") if getattr(source, key)]:
                yield f"data.sources.{source_name}.{unused[0]} has no meaning in {name}, which generates nothing."
        if config.judge.model or config.judge.url:
            yield f"A judge has no meaning in {name}, which has no rewards."
        if any(
            Source.parse(each.data).name == "lookup" and each.data.startswith("builtin:")
            for each in config.sources.values()
        ):
            yield f"{name} needs {'pairs' if algorithm.trains_pairs else 'conversations'}: give --data.train FILE."
    elif config.rollout.samples == 1 and (
        algorithm.compares_samples or (algorithm.dynamic_sampling and not config.algorithm.filter)
    ):
        yield f"{algorithm.name} compares a prompt's samples, so rollout.samples must be at least 2."


def _unused_parts(config: Config, algorithm: Algorithm, given: dict[str, object]) -> Iterator[str]:
    """Refuses the settings of a part that the run doesn't have, which would otherwise be ignored in silence."""
    teacher, lora, name = config.teacher, config.lora, algorithm.name
    if teacher.model and teacher.url:
        yield "Give teacher.model or teacher.url, not both."
    if algorithm.distill and not (teacher.model or teacher.url):
        yield "Distillation needs teacher.model, which Tandem serves, or teacher.url."
    if (teacher.model or teacher.url) and not algorithm.distill:
        yield "A teacher needs --algorithm.name distill, or --algorithm.distill WEIGHT to add it to a reward."
    if name == "distill" and (algorithm.dynamic_sampling or config.reward.add or algorithm.has_critic):
        yield "`distill` has no reward to filter, add to or predict. Add --algorithm.distill to another algorithm."
    if "beta" in given and not algorithm.trains_pairs and not algorithm.supervised:
        yield "algorithm.beta is DPO's. The weight of the KL term is algorithm.kl."
    of_critic = [f"algorithm.{key}" for key in ("gamma", "lam") if key in given]
    of_critic += [f"critic.{key}" for key in config.critic.model_dump(exclude_defaults=True)]
    if of_critic and not algorithm.has_critic:
        yield f"{of_critic[0]} is for a critic, which needs --algorithm.name ppo."
    if algorithm.has_critic and (algorithm.normalize == "group" or algorithm.kl_in == "reward" or "baseline" in given):
        yield (
            "A critic works by token, so it can't go with algorithm.baseline, with algorithm.normalize group or with "
            "algorithm.kl_in reward."
        )
    if (lora.alpha or lora.targets) and not (lora.rank or lora.load):
        yield "lora.alpha and lora.targets need lora.rank."
    if lora.load and config.checkpoint.load:
        yield "Give lora.load or checkpoint.load, not both."
    if config.optimizer.name == "muon" and config.trainer.offload_optimizer:
        yield "Muon keeps its momentum on the device, so it can't go with trainer.offload_optimizer."
