"""Turns slime's flags into our settings, once, with slime's meanings and defaults."""

import math
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from tandem.algorithms.presets import PRESETS, Algorithm
from tandem.config import sglang, slime_flags
from tandem.config.documents import read_document
from tandem.config.schema import Config
from tandem.config.slime_flags import DEFAULTS, REASONS, Given
from tandem.models.model_args import IGNORED_FLAGS, MODEL_FLAGS
from tandem.rewards.slime import RM_TYPES
from tandem.run import checkpoints
from tandem.system.errors import InputError
from tandem.system.paths import absolute

DIRECT_FLAGS = {
    "model": "hf_checkpoint",
    "run.dir": "save",
    "run.steps": "num_rollout",
    "run.seed": "rollout_seed",
    "run.deterministic": "deterministic_mode",
    "data.train": "prompt_data",
    "data.prompt_key": "input_key",
    "data.metadata_key": "metadata_key",
    "data.tools_key": "tool_key",
    "data.chat_template": "apply_chat_template",
    "data.template_options": "apply_chat_template_kwargs",
    "data.max_tokens": "rollout_max_prompt_len",
    "data.shuffle": "rollout_shuffle",
    "rollout.prompts": "rollout_batch_size",
    "rollout.samples": "n_samples_per_prompt",
    "rollout.max_tokens": "rollout_max_response_len",
    "rollout.temperature": "rollout_temperature",
    "rollout.top_p": "rollout_top_p",
    "reward.key": "reward_key",
    "algorithm.entropy": "entropy_coef",
    "optimizer.lr": "lr",
    "optimizer.min_lr": "min_lr",
    "optimizer.warmup_share": "lr_warmup_fraction",
    "optimizer.weight_decay": "weight_decay",
    "optimizer.beta1": "adam_beta1",
    "optimizer.beta2": "adam_beta2",
    "optimizer.eps": "adam_eps",
    "optimizer.clip_grad": "clip_grad",
    "trainer.tp": "tensor_model_parallel_size",
    "trainer.pp": "pipeline_model_parallel_size",
    "trainer.cp": "context_parallel_size",
    "trainer.ep": "expert_model_parallel_size",
    "trainer.token_budget": "max_tokens_per_gpu",
    "trainer.offload_optimizer": "optimizer_cpu_offload",
    "trainer.first_stage_layers": "decoder_first_pipeline_num_layers",
    "trainer.last_stage_layers": "decoder_last_pipeline_num_layers",
    "checkpoint.export": "save_hf",
    "wandb.project": "wandb_project",
    "wandb.entity": "wandb_team",
    "wandb.group": "wandb_group",
    "wandb.host": "wandb_host",
}
ESTIMATORS = {name: name for name in ("grpo", "gspo", "cispo")}
ESTIMATORS |= {"reinforce_plus_plus": "reinforce++", "reinforce_plus_plus_baseline": "reinforce++_baseline"}
CONVERT = "tools/convert_hf_to_torch_dist.py --hf-checkpoint FOLDER --save DIR"
KL_ESTIMATORS = {"k1": "k1", "k2": "k2", "k3": "k3", "low_var_kl": "k3"}
SFT_ONLY = {"debug-train-only", "disable-compute-advantages-and-returns"}
NONZERO_STD_FILTER = "slime.rollout.filter_hub.dynamic_sampling_filters.check_reward_nonzero_std"
RESPONSE_TOKENS = 1024

SWITCHES = {"kl-loss-coef": "use-kl-loss", "kl-loss-type": "use-kl-loss", "tis-clip": "use-tis"}


@dataclass
class Translation:
    settings: dict[str, Any] = field(default_factory=dict)
    variables: dict[str, Any] = field(default_factory=dict)
    model_args: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def translate(given: Given) -> Translation:
    """Translates the flags. It raises one InputError that lists all that can't be honoured."""
    return _Translator(given).result()


def _is_hugging_face(path: Path | str | None) -> bool:
    return bool(path and (absolute(path) / "config.json").is_file())


def args_for_hooks(config: Config) -> dict[str, Any]:
    """Returns the settings under slime's names, and `hook_args`. Hidden values are resolved where they are used."""
    flat = config.flat()
    return {name: flat[key] for key, name in DIRECT_FLAGS.items()} | config.hook_args


class _Translator:
    def __init__(self, given: Given) -> None:
        self._given, self._result = given, Translation()
        self._values, self._problems = slime_flags.read(given)
        self._args, self._settings = SimpleNamespace(**DEFAULTS | self._values), self._result.settings
        self._unused = defaultdict[str, list[str]](list)
        self._sft = self._args.loss_type == "sft_loss"

    def result(self) -> Translation:
        self._settings |= {
            key: value for key, name in DIRECT_FLAGS.items() if (value := vars(self._args)[name]) is not None
        }
        for part in (self._unused_and_forwarded, self._cluster, self._checkpoints, self._batches, self._evaluation):
            part()
        for part in (self._reward, self._hooks, self._algorithm, self._optimizer, self._wandb):
            part()
        if self._problems:
            listing = "".join(f"\n  {problem}" for problem in self._problems)
            raise InputError(f"Of slime's flags, these can't be honoured (see docs/slime.md):{listing}")
        self._result.notes += [f"No effect, since {why}: {' '.join(flags)}" for why, flags in self._unused.items()]
        return self._result

    def _unused_and_forwarded(self) -> None:
        for flag, words in self._given.items():
            if flag in REASONS:
                self._unused[REASONS[flag]].append(f"--{flag}")
            elif flag in SWITCHES and SWITCHES[flag] not in self._given:
                self._unused[f"--{SWITCHES[flag]} is off"].append(f"--{flag}")
            elif f"--{flag}" in IGNORED_FLAGS and flag != "moe-aux-loss-coeff":
                self._unused["they don't change what the model computes"].append(f"--{flag}")
            elif f"--{flag}" in MODEL_FLAGS:
                self._result.model_args += [f"--{flag}", *words]
            elif flag.startswith("sglang-router-"):
                self._unused["the session routes the requests itself"].append(f"--{flag}")
            elif flag.startswith("sglang-") and flag not in slime_flags.KINDS:
                value = words if len(words) > 1 else sglang.from_text(next(iter(words), None))
                try:
                    for name in sglang.check_options({flag.removeprefix("sglang-"): value}):
                        self._settings[f"rollout.sglang.{name}"] = value
                except ValueError as error:
                    self._refuse(flag, f"rollout.sglang {error}")
        for flag in ("attention-dropout", "hidden-dropout", "moe-router-bias-update-rate"):
            with suppress(ValueError):
                if any(map(float, self._given.get(flag, []))):
                    why = "or the trainer would not compute what the servers do"
                    self._result.notes.append(f"WARNING: --{flag} is taken as 0, {why}.")
        if weight := next(iter(self._given.get("moe-aux-loss-coeff", [])), None):
            self._settings["algorithm.router_loss"] = weight
        self._result.variables |= self._args.train_env_vars or {}

    def _cluster(self) -> None:
        """Leaves a node's number of GPUs to be detected, so that the same script also runs on a CPU."""
        args, settings = self._args, self._settings
        ranks, size = args.actor_num_nodes * args.actor_num_gpus_per_node, args.rollout_num_gpus_per_engine
        replica_size = args.tensor_model_parallel_size * args.pipeline_model_parallel_size * args.context_parallel_size
        if ranks % replica_size:
            why = f"the parallel sizes multiply to {replica_size}, which doesn't divide {ranks}"
            self._refuse("actor-num-gpus-per-node", why)
        served = 0 if self._sft else args.rollout_num_gpus or (ranks if args.colocate else size)
        if served % size:
            self._refuse("rollout-num-gpus-per-engine", f"it doesn't divide the servers' {served} GPUs")
        num_gpus = max(ranks, served) if args.colocate else ranks + served
        settings["cluster.nodes"] = max(args.actor_num_nodes, math.ceil(num_gpus / args.num_gpus_per_node))
        settings |= {"trainer.dp": max(1, ranks // replica_size), "trainer.recompute": bool(args.recompute_granularity)}
        if served:
            settings |= {"rollout.colocate": args.colocate, "rollout.servers": served // size, "rollout.tp": size}
        if args.sglang_enable_dp_attention:
            settings["rollout.sglang.attn_dp_size"] = args.sglang_dp_size or 1
        elif (args.sglang_dp_size or 1) > 1:
            self._refuse("sglang-dp-size", "it needs --sglang-enable-dp-attention. Otherwise, start more servers")
        if args.sglang_server_concurrency:
            settings["rollout.concurrency"] = math.ceil(args.sglang_server_concurrency / args.n_samples_per_prompt)
        if args.update_weight_buffer_size:
            settings["rollout.bucket_mib"] = args.update_weight_buffer_size / 2**20

    def _checkpoints(self) -> None:
        args, settings = self._args, self._settings
        settings |= {"checkpoint.every": args.save_interval or 0, "checkpoint.keep": None}
        settings["checkpoint.load_position"] = False
        reference = args.ref_load and absolute(args.ref_load)
        has_checkpoint = args.save and checkpoints.latest_step(absolute(args.save) / "checkpoints")
        converted_name = f"{Path(args.hf_checkpoint or '').name}_torch_dist"
        if reference and not reference.exists() and reference.name == converted_name:
            self._result.notes.append(f"{reference} doesn't exist, so --hf-checkpoint is converted in its place.")
            reference = None
        if weights := [path for path in (args.load, args.ref_load) if _is_hugging_face(path)]:
            self._start_from(absolute(weights[0]))
            args.load = None if _is_hugging_face(args.load) else args.load
            reference = None if _is_hugging_face(args.ref_load) else reference
        if reference and (args.kl_coef or (args.use_kl_loss and args.kl_loss_coef)):
            settings["checkpoint.reference"] = reference
        loaded = {"checkpoint.load": args.load, "checkpoint.load_optimizer": not args.no_load_optim}
        if args.load and args.save and absolute(args.load) == absolute(args.save):
            if has_checkpoint:
                return  # The run resumes from its own checkpoint.
            try:
                checkpoints.find(absolute(args.load))
            except InputError:  # A first run names its empty --save.
                loaded = {}
        if args.load and loaded:
            settings |= loaded
            self._result.notes.append("--load is where a new run starts: its steps and prompts count from 0.")
        elif reference and not weights and not has_checkpoint:
            settings |= {"checkpoint.load": reference, "checkpoint.load_optimizer": False}

    def _start_from(self, weights: Path) -> None:
        """Makes a Hugging Face folder the model, which is both the initial policy and the KL reference."""
        args = self._args
        reference = absolute(args.ref_load) if args.ref_load else weights
        if reference != weights and _is_hugging_face(reference) and (args.kl_coef or args.kl_loss_coef):
            self._refuse("ref-load", f"beside another folder as --load, convert it: {CONVERT}")
        self._settings["model"] = str(weights)
        if args.hf_checkpoint and absolute(args.hf_checkpoint) != weights:
            self._result.notes.append(f"{weights} is the model, with its own tokenizer, in place of --hf-checkpoint.")

    def _batches(self) -> None:
        args, settings = self._args, self._settings
        settings["data.label_key"] = args.label_key
        settings["data.chat_template"] |= self._sft
        settings["rollout.top_k"] = args.rollout_top_k if args.rollout_top_k > 0 else None
        if args.num_epoch and not args.num_rollout:
            settings["run.epochs"] = args.num_epoch
        if not (args.rollout_max_response_len or self._sft):
            settings["rollout.max_tokens"] = RESPONSE_TOKENS
            self._result.notes.append(f"Without --rollout-max-response-len, a response has {RESPONSE_TOKENS} tokens.")
        samples = (args.rollout_batch_size or 0) * args.n_samples_per_prompt
        updates = args.num_steps_per_rollout or (samples / args.global_batch_size if args.global_batch_size else 1)
        if samples and (updates % 1 or (args.global_batch_size or samples / updates) * updates != samples):
            self._refuse("global-batch-size", f"times the steps a rollout, it has to make a batch's {samples} samples")
        settings["optimizer.updates"] = max(1, int(updates))

    def _evaluation(self) -> None:
        args, words = self._args, self._args.eval_prompt_data or []
        if not (words and args.eval_interval):
            self._result.notes += ["Without --eval-interval, --eval-prompt-data is not used."] * bool(words)
            return
        if len(words := ["aime", *words] if len(words) == 1 else words) % 2:
            self._refuse("eval-prompt-data", "it takes pairs of a name and a path")
        columns = {"prompt_key": args.eval_input_key, "label_key": args.eval_label_key}
        sets = {name: {"data": path, **columns} for name, path in zip(words[::2], words[1::2], strict=False)}
        top_k = args.eval_top_k or args.rollout_top_k
        self._settings |= {
            "eval.sets": sets,
            "eval.every": args.eval_interval,
            "eval.samples": args.n_samples_per_eval_prompt,
            "eval.max_tokens": args.eval_max_response_len,
            "eval.temperature": args.rollout_temperature if args.eval_temperature is None else args.eval_temperature,
            "eval.top_p": args.eval_top_p or args.rollout_top_p,
            "eval.top_k": top_k if top_k > 0 else None,
        }

    def _reward(self) -> None:
        args = self._args
        if args.custom_rm_path:
            self._settings["reward.name"] = _function(args.custom_rm_path)
        elif args.rm_type:
            self._choose("reward.name", "rm-type", RM_TYPES | ({"remote_rm": args.rm_url} if args.rm_url else {}))
        elif args.custom_generate_function_path:
            self._settings["reward.name"] = "from_agent"

    def _hooks(self) -> None:
        args, settings = self._args, self._settings
        if args.custom_generate_function_path:
            settings["rollout.agent"] = _function(args.custom_generate_function_path)
        if args.dynamic_sampling_filter_path == NONZERO_STD_FILTER:
            settings["algorithm.dynamic_sampling"] = True
        elif args.dynamic_sampling_filter_path:
            settings["algorithm.filter"] = _function(args.dynamic_sampling_filter_path)
        if args.custom_rm_path or settings.keys() & {"rollout.agent", "algorithm.filter"}:
            path = args.custom_config_path
            extra = read_document(absolute(path), "`max_turns: 3`") if path else {}
            hidden = {"wandb_key", "train_env_vars", "custom_config_path", *DIRECT_FLAGS.values()}
            settings["hook_args"] = {name: each for name, each in self._values.items() if name not in hidden} | extra
        elif args.custom_config_path:
            self._unused["no hook reads it"].append("--custom-config-path")
        default_rollout = f"slime.rollout.{'sft' if self._sft else 'sglang'}_rollout.generate_rollout"
        if args.rollout_function_path and args.rollout_function_path != default_rollout:
            self._refuse("rollout-function-path", "the session can't be replaced. Use --custom-generate-function-path")
        for flag in () if self._sft else SFT_ONLY & {*self._given}:
            self._refuse(flag, "it goes with --loss-type sft_loss")

    def _algorithm(self) -> None:
        args = self._args
        self._choose("algorithm.name", "loss-type", {"policy_loss": "grpo", "sft_loss": "sft"})
        parts: dict[str, Any] = {"average": "token" if args.calculate_per_token_loss else "sample"}
        if not self._sft:
            self._choose("algorithm.name", "advantage-estimator", ESTIMATORS)
            parts |= {"clip_low": min(args.eps_clip, 1), "clip_high": args.eps_clip_high or args.eps_clip}
            parts |= {"tis": args.tis_clip} if args.use_tis else {}
        preset = Algorithm(**PRESETS[self._settings.get("algorithm.name", "grpo")])
        if preset.normalize == "group" and args.disable_grpo_std_normalization:
            parts["normalize"] = "batch" if args.normalize_advantages else "none"
        elif preset.normalize == "group" and args.normalize_advantages:
            self._refuse("normalize-advantages", "it can replace the group's normalization, but not follow it")
        if args.use_kl_loss and args.kl_loss_coef:
            parts |= {"kl": args.kl_loss_coef, "kl_in": "loss"}
            self._choose("algorithm.kl_estimator", "kl-loss-type", KL_ESTIMATORS)
        if args.kl_coef and "kl" in parts:
            self._refuse("kl-coef", "only one of it and --kl-loss-coef can be above 0")
        elif args.kl_coef:
            parts |= {"kl": args.kl_coef, "kl_in": "returns" if preset.kl_in == "returns" else "reward"}
        self._settings |= {f"algorithm.{key}": each for key, each in parts.items() if each != getattr(preset, key)}

    def _optimizer(self) -> None:
        self._choose("optimizer.schedule", "lr-decay-style", {name: name for name in ("constant", "linear", "cosine")})
        warmup_steps = self._args.lr_warmup_iters / self._settings["optimizer.updates"]
        self._settings["optimizer.warmup_steps"] = math.ceil(warmup_steps)
        if self._args.optimizer != "adam":
            self._refuse("optimizer", "it can only be adam")

    def _wandb(self) -> None:
        args = self._args
        self._settings["wandb.mode"] = (args.wandb_mode or "online") if args.use_wandb else "disabled"
        if args.use_wandb:
            self._settings |= {"wandb.name": args.wandb_group} if args.disable_wandb_random_suffix else {}
        if args.wandb_key:
            self._result.variables["WANDB_API_KEY"] = args.wandb_key

    def _choose(self, key: str, flag: str, choices: Mapping[str, str]) -> None:
        if (value := vars(self._args)[flag.replace("-", "_")]) in choices:
            self._settings[key] = choices[value]
        else:
            self._refuse(f"{flag} {value}", f"it can be {', '.join(choices)}")

    def _refuse(self, flag: str, why: str) -> None:
        self._problems.append(f"--{flag}: {why}.")


def _function(path: str) -> str:
    return path if ":" in path else ":".join(path.rsplit(".", 1))
