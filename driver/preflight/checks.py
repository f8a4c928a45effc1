"""Finds every mistake that can be found before anything starts. The quickest checks come first."""

import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from driver.preflight import branch, features, software
from driver.preflight.data import DataCheck
from driver.preflight.frozen_models import check_served
from driver.preflight.lora import check_lora, with_loaded_adapter
from driver.preflight.servers import attach
from driver.preflight.teacher import check_remote_teacher
from driver.preflight.trial import try_algorithm
from driver.prepare.description import ModelDescription, describe
from driver.prepare.hub import ModelSource
from driver.settings.load import RunRequest
from driver.settings.slime import args_for_hooks
from tandem.algorithms.presets import Algorithm
from tandem.chat.export import Chat
from tandem.config.schema import KEYS, LEARNING, Config
from tandem.data.order import apportion
from tandem.data.prompts import datasets_of, training_only
from tandem.data.rows import Files
from tandem.models.adapters.peft_folder import WEIGHTS
from tandem.models.model_args import check_model_args
from tandem.models.weights import check_weights, fingerprint, whole_digest
from tandem.planner.layout import Layout
from tandem.planner.memory import RankMemory
from tandem.planner.planning import plan_layout
from tandem.plugins import UserCode
from tandem.rewards.pool import check_plugins
from tandem.rewards.worker import RewardSetup
from tandem.run import changes, checkpoints
from tandem.run.folder import ANOTHER_RUN, RunFolder
from tandem.system.environment import SERVER_KEY, TEACHER_KEY
from tandem.system.errors import InputError, naming_bad_paths
from tandem.system.hardware import Node
from tandem.system.messages import count
from tandem.system.publish import check_vacant


@dataclass(frozen=True)
class CheckedRun:
    request: RunRequest
    model: ModelSource
    description: ModelDescription
    nodes: Sequence[Node]
    layout: Layout
    memory: RankMemory
    learning: dict[str, Any]
    """The settings that decide what is learned. It includes the model only once the weights are downloaded."""
    data_files: Files
    user_code: UserCode
    advice: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    """Messages about what happens to the run that the folder already holds."""
    finished: bool = False
    """The run folder already holds what is asked for."""
    chat: Chat = field(default_factory=Chat)
    blockers: tuple[str, ...] = ()
    """The problems that a dry run has found, and that would stop a real run."""
    start: checkpoints.Position = field(default_factory=checkpoints.Position)


@naming_bad_paths()
def check(
    request: RunRequest, find_nodes: Callable[[], Sequence[Node]], *, dry_run: bool = False, runs_here: bool = True
) -> CheckedRun:
    """Without `runs_here`, this machine only submits, so its packages and its access to run.dir aren't checked."""
    config = request.config
    folder = RunFolder(config.run.dir)
    if runs_here:
        folder.check_usable()
    model, origin = ModelSource.of(config.model), branch.origin(config.checkpoint, folder)
    env = {**os.environ, **config.env, **request.secrets}
    data = DataCheck(config, env, may_skip=dry_run or not runs_here)
    data.read("builtin", "file", "environment")
    plugins, code = dict[str, str](), UserCode(config.run.workdir, args=args_for_hooks(config))
    if config.generates:
        plugins, code = check_plugins(RewardSetup.of(config), config.plugins, code, env)
    nodes = find_nodes()
    description = describe(config, model, may_guess=dry_run)
    check_model_args(request.model_args, description.architecture, "MODEL_ARGS")
    _check_context(config, description.architecture.context_length)
    request = replace(request, config=(config := with_loaded_adapter(config, description.architecture)))
    of_training = [] if config.eval.only else [*check_lora(config, description.architecture)]
    features.check_settings(config, description.architecture)
    planned = plan_layout(config, nodes, description.architecture)
    layout, advice = planned.layout, [*request.notes, *planned.advice]
    advice += [*of_training, *check_served(config, description, layout, nodes, may_skip=dry_run or not runs_here)]
    if layout.engine == "sglang" and description.folder:
        software.check_remote_code(description.folder, config.rollout.sglang)
    blockers: list[str] = []
    if runs_here and not config.cluster.autoscale:
        blockers, notes = software.review(layout, config.rollout)
        blockers += software.missing_trackers(config)
        if blockers and not dry_run:  # A dry run may be made on another machine, so it shows the plan first.
            raise InputError("\n".join(blockers))
        advice += notes
    if config.generates and not config.eval.only:
        advice.append(Algorithm.of(config.algorithm, config.rollout.max_tokens).describe())
        advice += try_algorithm(config, code, env)
        if config.algorithm.has_critic and (alone := config.critic.warmup_steps):
            advice.append(f"{'WARNING: ' * (alone >= config.run.steps)}Only the critic learns in steps 1 to {alone}.")
    data.read("hub", "prepared")
    if config.run.epochs and (num_rows := sum(map(len, training_only(data.rows).values()))):
        config = config.with_changes("run", steps=max(1, int(config.run.epochs * num_rows / config.rollout.prompts)))
        request = replace(request, config=config)
    _check_other_checkpoints(config, model)
    if description.folder:
        data.render(description.folder, description.architecture)
    features.check_images(description.architecture, layout, data.first_with_images())
    features.check_sglang(config, description.architecture, layout)
    advice += _data_advice(config, data, layout)
    learning = _learning(config, data, plugins) | {"checkpoint.load": origin}
    start = branch.start_of(config, learning)
    learning |= {branch.KEY: start.continues}
    advice += [*data.notes, *start.notes]
    blockers += [*data.blockers, *filter(None, [description.unchecked])]
    if config.cluster.hardware or not runs_here:  # The run is meant for other machines, which may have what it takes.
        advice, blockers = [*advice, *(f"On this machine: {each}" for each in blockers)], []
    found = request, model, description, nodes, layout, planned.memory, learning, data.files, code
    checked = CheckedRun(*found, advice=tuple(advice), chat=data.chat, blockers=tuple(blockers), start=start.position)
    if description.unchecked:
        return checked

    weights = None if config.random_weights else model.cached(weights=True)
    checked = check_against_run(checked, weights)
    if config.rollout.urls and runs_here and not checked.finished:
        key = request.secrets.get(SERVER_KEY) or os.environ.get(SERVER_KEY, "")
        checked = replace(checked, layout=attach(layout, config, key, description, weights))
    if (url := config.teacher.url) and description.folder and runs_here and not (checked.finished or config.eval.only):
        key = env.get(TEACHER_KEY, "")
        check_remote_teacher(url, key, description.folder, description.architecture.vocab_size)
    return checked


def check_against_run(checked: CheckedRun, weights: Path | None, *, every_byte: bool = False) -> CheckedRun:
    """Checks the weights, if they are there yet, and that the settings can resume the run that the folder holds."""
    config, learning = checked.request.config, checked.learning
    if config.random_weights:
        learning = learning | {"model": checked.description.key(config.run.seed)}
    elif weights:
        check_weights(weights, checked.description.architecture)
        learning = learning | {"model": fingerprint(weights)}
        learning |= {"weights": whole_digest(weights)} if every_byte else {}
    folder = RunFolder(config.run.dir)
    record, step = folder.record(), checkpoints.latest_step(folder.checkpoints)
    has_work = step > 0 or any(folder.rollouts.glob("*.parquet"))
    if config.eval.only:
        if has_work:
            raise InputError(f"{folder.path} holds a training run. An evaluation needs a run.dir of its own.")
        return replace(checked, learning=learning)
    changed = changes.differences(changes.learning_of(record, config.public) if has_work else {}, learning)

    if changed.keys() & {"model", "weights"}:
        raise InputError(f"The run in {folder.path} trains another model than {config.model}. {ANOTHER_RUN}")
    if changed and not checked.request.resume:
        listing = "".join(f"\n  {change}" for change in changed.values())
        raise InputError(
            f"These settings change what the run in {folder.path} learns:{listing}\n"
            f"{ANOTHER_RUN} To go on from step {step} with them, add --resume."
        )
    if step > config.run.steps:
        raise InputError(f"{folder.path} is at step {step}, past run.steps {config.run.steps}. {ANOTHER_RUN}")
    first = max(step, checked.start.step) + 1
    notes = tuple(f"Changed {change}. It holds from step {first} on." for change in changed.values())
    notes += tuple(changes.explain_setup(record.get("setup", {}), checked.request.users_config))
    finished = record.get("state") == "finished" and step == config.run.steps and folder.hf.is_dir()
    finished &= not (config.checkpoint.hub_repo and any(folder.uploads.glob("step-*")))  # A job has to upload those.
    if finished:
        notes = (f"The run has finished its {step} steps, and its model is in {folder.hf}. Raise run.steps to go on.",)
    return replace(checked, learning=learning, notes=notes, finished=finished)


def _check_other_checkpoints(config: Config, model: ModelSource) -> None:
    settings = config.checkpoint
    if settings.reference and config.algorithm.has_reference:
        checkpoints.find(settings.reference, "checkpoint.reference")
    if target := settings.export_of(min(settings.every or config.run.steps, config.run.steps)):
        check_vacant(target, replace=True, inputs=[config.run.dir, *filter(None, [model.cached(weights=False)])])


def _check_context(config: Config, length: int) -> None:
    """Checks that a response fits the context. This needs no tokenizer, so it works for a dry run without one."""
    if longer := [each.response_tokens for each in datasets_of(config).values() if each.response_tokens >= length]:
        raise InputError(
            f"No prompt fits the model's context of {length} tokens with a response of {longer[0]}. Lower "
            "rollout.max_tokens or eval.max_tokens, or lengthen the context by --override."
        )


def _data_advice(config: Config, data: DataCheck, layout: Layout) -> Iterator[str]:
    weights = {name: each.weight for name, each in config.sources.items()}
    for name, rows in training_only(data.rows).items():
        epochs = apportion(weights, config.run.steps * config.rollout.prompts)[name] / len(rows)
        which = f"rows of {name}" if name else "training rows"
        yield f"The run covers at least {count(float(f'{epochs:.3g}'), 'epoch')} of the {len(rows):,} {which}."
    if layout.device == "cuda" and not config.data.max_tokens and data.longest > layout.token_budget / 2:
        yield (
            f"WARNING: A row has {data.longest:,} tokens, and the trainer's memory is planned for short ones. Set "
            "data.max_tokens to the most that you want, and the layout is planned for that."
        )


def _learning(config: Config, data: DataCheck, plugins: dict[str, str]) -> dict[str, Any]:
    """Returns what decides what is learned. Data and plug-ins count by their contents, not by their paths."""
    settings = {key: value for key, value in config.flat().items() if LEARNING in KEYS[key].metadata}
    if config.optimizer.schedule != "constant" or config.optimizer.warmup_share:
        settings["optimizer.decay_steps"] = config.optimizer.decay_steps or config.run.steps
    settings["hook_args"] = {name: each for name, each in config.hook_args.items() if changes.shapes_learning(name)}
    if data.chat.template:
        settings["data.template"] = f"digest {hashlib.sha256(data.chat.template.encode()).hexdigest()[:16]}"
    del settings["data.train"]
    for name, rows in training_only(data.rows).items():
        task = config.sources[name]
        own = {"data": rows.spool.identity, "reward": plugins.get(task.reward), "agent": plugins.get(task.agent or "")}
        if name:
            settings["data.sources"][name] |= own
        else:
            settings["data.train"] = own["data"]
    if plugins:
        for key in ("reward.name", "rollout.agent", "algorithm.filter", *config.algorithm.plugins):
            settings[key] = plugins.get(settings[key])
        settings["reward.add"] = [[plugins[name], weight] for name, weight in config.reward.add.items()]
    for role, each in config.served.items():
        if (name := each.served or "").startswith("/"):
            settings[f"{role}.model"] = fingerprint(Path(name))
    if config.lora.load:
        settings["lora.load"] = f"digest {hashlib.sha256((config.lora.load / WEIGHTS).read_bytes()).hexdigest()[:16]}"
    algorithm = Algorithm.of(config.algorithm, config.rollout.max_tokens)
    # A generated batch stays valid when the trainer's settings change, unless they change how batches are made.
    made = "groups that differ" if algorithm.dynamic_sampling else "all groups"
    if algorithm.supervised or config.algorithm.filter:
        made = "conversations" if algorithm.supervised else f"groups that {settings['algorithm.filter']} keeps"
    return settings | {"batches": made + ", with a teacher's log-probs" * bool(algorithm.distill)}
