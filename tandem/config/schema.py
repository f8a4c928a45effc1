"""Every setting, with its type, default and meaning. docs/settings.md is generated from this file and task.py."""

from collections.abc import Iterator
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue
from pydantic.fields import FieldInfo

from tandem.config.kinds import (
    LEARNING,
    SERVING,
    Folder,
    Function,
    HardwareName,
    Interpreter,
    Numbers,
    Section,
    StepFolder,
    Urls,
    listed,
)
from tandem.config.sglang import check_options
from tandem.config.task import AlgorithmConfig, DataConfig, EvalConfig, EvalSet, ResolvedEvalSet, RewardConfig


class RunConfig(Section):
    dir: Folder
    """The run's folder. Defaults to `runs/NAME` or `runs/NAME-TAG`, after the experiment or the model."""
    tag: str | None = Field(None, pattern=r"^[\w.=+-]+$")
    """Tells apart runs of one experiment or model."""
    steps: int = Field(100, ge=1)
    """How many rollout batches to train on."""
    epochs: float | None = Field(None, gt=0)
    """Sets `run.steps` to the whole batches in so many passes over `data.train`."""
    seed: Annotated[int, LEARNING] = Field(0, ge=0)
    """Seeds the order of the prompts and every sample."""
    deterministic: bool = False
    """Seed every sample, and on a CPU decode one group at a time, so that one machine gives the same bits."""
    hours: float | None = Field(None, gt=0)
    """A budget for each command. The run checkpoints and leaves within it, and the same command goes on."""
    max_restarts: int = Field(3, ge=0)
    """How often a job replaces a trainer that died or hung."""
    hang_seconds: float = Field(60, ge=3)
    """A rank, a server or the session that gives no sign of life for this long is replaced."""
    on_failure: Literal["keep", "free"] = "keep"
    """Whether the servers wait for the next trainer after a failure, Ctrl-C or a signal."""
    idle_minutes: float = Field(30, gt=0)
    """How long they wait."""
    profile: Numbers = ()
    """Steps to trace into `profiles/`, such as `3,10`. `--profile` is short for it, and alone means step 2."""
    mute: Annotated[tuple[Literal["equal_rewards", "cut_off", "gap"], ...], BeforeValidator(listed)] = ()
    """[Warnings](training.md#in-the-terminal) to leave out: `equal_rewards`, `cut_off` or `gap`."""
    workdir: Folder = Field(default_factory=Path.cwd)
    """Where your modules are looked for, and `data.prepare` runs. Defaults to the current folder."""


class RolloutConfig(Section):
    prompts: Annotated[int, LEARNING] = Field(8, ge=1)
    """Prompts a step, or in SFT conversations."""
    samples: Annotated[int, LEARNING] = Field(8, ge=1)
    """Samples a prompt. Most algorithms compare them with each other."""
    max_tokens: Annotated[int, LEARNING] = Field(256, ge=1)
    """The longest response, with all its turns and the tools' results."""
    agent: Annotated[Function | None, LEARNING] = None
    """An async function that takes a sample through its turns, as `file.py:function` or `package.module:function`."""
    agent_seconds: float = Field(600, gt=0)
    """A sample is left out if its agent goes this long without asking for a turn."""
    temperature: Annotated[float, LEARNING] = Field(1.0, ge=0.001)
    """Used for sampling and for the trainer's log-probs alike."""
    top_p: Annotated[float, LEARNING] = Field(1.0, gt=0, le=1)
    """Sample only from the likeliest tokens that add up to this. It biases the gradient: see docs/servers.md."""
    top_k: Annotated[int | None, LEARNING] = Field(None, ge=2)
    """Sample only from this many of the likeliest tokens, with the same bias."""
    engine: Annotated[Literal["auto", "embedded", "sglang"], SERVING] = "auto"
    """The server to start. `auto` is SGLang on GPUs, and the embedded engine on a CPU."""
    servers: Annotated[int | None, SERVING] = Field(None, ge=1)
    """How many to start. Defaults to as many as fit on the GPUs that the trainer leaves, or to 1 on a CPU."""
    tp: Annotated[Numbers, SERVING] = ()
    """The GPUs of an SGLang server, or of each one, such as `4,2,2`. Defaults to the fewest that have room."""
    colocate: Annotated[bool | None, SERVING] = None
    """Trainer and servers take turns on the same GPUs. Defaults to whether there is only one, or nothing else fits."""
    python: Annotated[Interpreter | None, SERVING] = None
    """The interpreter that has SGLang. Defaults to the job's."""
    sglang: Annotated[dict[str, JsonValue], AfterValidator(check_options), SERVING] = {}
    """Any options of SGLang's, such as `--rollout.sglang.mem_fraction_static 0.8`."""
    urls: Annotated[Urls, SERVING] = ()
    """Servers that someone else owns, with commas between. Their key is read from `TANDEM_SERVER_KEY`."""
    sync: Literal["auto", "broadcast", "handles", "disk"] = "auto"
    """How weights reach the servers. `auto` is `handles` on shared GPUs, and otherwise `broadcast` where it works."""
    bucket_mib: float | None = Field(None, gt=0)
    """Weights travel in buckets of this size. Smaller ones need less memory. Defaults to 512, or to 128 on a CPU."""
    check_weights: bool = True
    """Compare a server's tensors with the trainer's after its first two syncs."""
    concurrency: int = Field(64, ge=1)
    """The most groups that one server works on at a time."""
    max_staleness: Annotated[int, LEARNING] = Field(0, ge=0, le=16)
    """How many steps a token's weights may be behind the trainer's. 0 is on-policy; more lets generation run ahead."""
    ignore_eos: Annotated[bool, LEARNING] = False
    """Every response runs to `rollout.max_tokens`. It is for measuring speed."""
    keep: int | None = Field(None, ge=1)
    """How many of the newest batches the journal keeps, beside those after the oldest checkpoint. Defaults to all."""
    timeout_seconds: float = Field(3600, gt=0)
    """The longest wait for a server to start, take weights or generate a batch."""


class OptimizerConfig(Section):
    lr: Annotated[float, LEARNING] = Field(1e-6, ge=0)
    """AdamW's learning rate, at its highest."""
    schedule: Annotated[Literal["constant", "linear", "cosine"], LEARNING] = "constant"
    """How it falls to `optimizer.min_lr`."""
    warmup_steps: Annotated[int, LEARNING] = Field(0, ge=0)
    """Steps in which it first rises from 0."""
    warmup_share: Annotated[float, LEARNING] = Field(0.0, ge=0, le=1)
    """The same, as a share of `optimizer.decay_steps`."""
    decay_steps: Annotated[int | None, LEARNING] = Field(None, ge=1)
    """The step at whose end the fall is complete. Defaults to `run.steps`."""
    min_lr: Annotated[float, LEARNING] = Field(0.0, ge=0)
    """Where it ends."""
    updates: Annotated[int, LEARNING] = Field(1, ge=1)
    """Optimizer updates a step, each on its share of the batch's groups."""
    beta1: Annotated[float, LEARNING] = Field(0.9, ge=0, lt=1)
    """Decay of the first moment."""
    beta2: Annotated[float, LEARNING] = Field(0.999, ge=0, lt=1)
    """Decay of the second moment."""
    eps: Annotated[float, LEARNING] = Field(1e-8, gt=0)
    """Added to the root of the second moment."""
    weight_decay: Annotated[float, LEARNING] = Field(0.0, ge=0)
    """Applies to matrices, not to norms and biases."""
    clip_grad: Annotated[float, LEARNING] = Field(1.0, gt=0)
    """The largest gradient norm."""


class TrainerConfig(Section):
    dp: int | None = Field(None, ge=1)
    """Data-parallel size. Defaults to what fills the trainer's GPUs, or to 1 on a CPU."""
    tp: int | None = Field(None, ge=1)
    """Tensor-parallel size. Like the next three, it defaults to 1, or to what it takes to fit the GPUs."""
    pp: int | None = Field(None, ge=1)
    """Pipeline-parallel size."""
    cp: int | None = Field(None, ge=1)
    """Context-parallel size."""
    ep: int | None = Field(None, ge=1)
    """Expert-parallel size. It divides the ranks of a stage, and needs none of its own."""
    stage_layers: Numbers = ()
    """The layers of each pipeline stage, such as `13,12,11`. Defaults to stages that are as even as can be."""
    first_stage_layers: int | None = Field(None, ge=1)
    """Only the first stage's. The stages without a number share the rest evenly."""
    last_stage_layers: int | None = Field(None, ge=1)
    """Only the last stage's."""
    sequence_parallel: bool = True
    """Tensor-parallel ranks share the tokens between their products too."""
    distributed_optimizer: bool = True
    """Replicas share the optimizer's state."""
    recompute: bool | None = None
    """Keep only each layer's input, for a third more compute. Defaults to whether that is needed to fit."""
    offload_optimizer: bool | None = None
    """Keep Adam's moments in the host's memory. Defaults to whether that is needed to fit."""
    transformer_engine: bool = True
    """Use TransformerEngine's norms and dense products where it is installed, on a GPU in bfloat16."""
    dtype: Annotated[Literal["auto", "float32", "bfloat16"], SERVING] = "auto"
    """For trainer and servers. `auto` is bfloat16 on a GPU and float32 on a CPU. The optimizer keeps float32."""
    token_budget: int | None = Field(None, ge=1)
    """Tokens in a rank's micro-batch. Defaults to the most that fit on a GPU, and to 1024 on a CPU."""
    skip_zero_advantage: bool = True
    """Don't compute samples whose loss is exactly zero. The gradient is the same."""
    skip_steps: Annotated[Numbers, LEARNING] = ()
    """Steps whose batches are not trained on, such as `7,12`: the way past a gradient that is not a number."""
    max_logprob_gap: float | None = Field(None, gt=0)
    """A larger `logprob_gap` means that a server has other weights. Defaults to 0.01, or to 0.25 in bfloat16."""
    stall_seconds: float = Field(600, gt=0)
    """A rank that spends longer on one micro-batch is taken to hang: it logs its stack and is replaced."""
    timeout_seconds: float = Field(3600, gt=0)
    """The longest wait for the ranks to start, train a step or save."""


class CheckpointConfig(Section):
    every: int = Field(20, ge=0)
    """Steps between checkpoints. The last step always has one; 0 saves no others."""
    keep: int | None = Field(2, ge=1)
    """How many of the newest to keep; `null` keeps all."""
    load: Folder | None = None
    """Start a new run from another run's folder, its `checkpoints/`, or one `iter_...` in there."""
    load_optimizer: bool = True
    """`false` takes only the weights from `checkpoint.load`."""
    reference: Annotated[Folder | None, LEARNING] = None
    """The checkpoint that `algorithm.kl` measures from. Defaults to `model`."""
    export: StepFolder | None = None
    """Also write each checkpoint as a Hugging Face model into this folder, such as `models/step-{step}`."""
    hub_repo: str | None = Field(None, pattern=r"^\w[\w.-]*/\w[\w.-]*$")
    """Push every checkpoint to this `OWNER/NAME` as a Hugging Face model, tagged `step-N`. It needs `HF_TOKEN`."""
    hub_private: bool = True
    """Whether that repo is private, if it has to be made."""
    hub_minutes: float = Field(30, ge=0)
    """How long a finished run waits for its uploads."""

    def export_of(self, step: int) -> Path | None:
        """slime's name for the step counts from 0."""
        return Path(self.export.format(step - 1, step=step, rollout_id=step - 1)) if self.export else None


class WandbConfig(Section):
    mode: Literal["auto", "online", "offline", "disabled"] = "auto"
    """`auto` sends the metrics, and no samples, if `WANDB_API_KEY` is set. `--wandb` is short for `online`."""
    project: str = Field("tandem", pattern=r"^[^/\\#?%:]{1,128}$")
    """The project."""
    entity: str | None = None
    """The team. Defaults to the key's."""
    group: str | None = None
    """Defaults to the run's name without `run.tag`."""
    name: str | None = None
    """Defaults to the name of `run.dir`, with `run.tag`."""
    host: str | None = Field(None, pattern=r"^https?://[^@\s]+$")
    """The URL of a W&B server of your own."""
    samples_every: int = Field(20, ge=0)
    """Steps between tables of samples. The first and the last step have one too; 0 logs none."""


class ClusterConfig(Section):
    address: str | None = None
    """A Ray cluster that someone else owns, as `http://HOST:8265` or `HOST:6379`. Defaults to `RAY_ADDRESS`."""
    python: str | None = None
    """The interpreter on that cluster. Defaults to the driver's if the cluster has that, or else to `python`."""
    nodes: int = Field(1, ge=1)
    """How many nodes to use."""
    gpus_per_node: int | None = Field(None, ge=0)
    """Defaults to all there are. 0 runs on the CPU."""
    hardware: HardwareName | None = None
    """`H100`, `H200`, `B200`, `GB200` or `GB300`. A dry run takes it on trust; a real run checks it."""
    autoscale: bool = False
    """The cluster grows on demand, so wait for what is missing instead of refusing."""
    wait_minutes: float = Field(10, gt=0)
    """The longest wait for GPUs that are busy or still to come."""
    cuda_core_dump: Annotated[bool, SERVING] = False
    """Write a small CUDA core dump into the run folder when a kernel faults."""


class Config(Section):
    model: str
    """A name from `scripts/models/`, a Hub id or a folder."""
    random_weights: Annotated[bool, LEARNING, SERVING] = False
    """Take only the model's shape, and draw its weights from `run.seed`."""
    override: Annotated[dict[str, JsonValue], LEARNING, SERVING] = {}
    """Other values for the model's `config.json`, such as `--override.rope_scaling.factor 8`."""
    env: Annotated[dict[str, str], SERVING] = {}
    """Variables for the job, its actors and its servers. `--extra-env-vars` goes on top."""
    hook_args: dict[str, JsonValue] = {}
    """What a [hook in slime's form](slime.md#hooks) finds in its `args`. Keys of your own count as learning."""
    public: Annotated[tuple[str, ...], BeforeValidator(listed)] = ()
    """Names in `env` and `hook_args` whose values may be [stored and shown](clusters.md#secrets)."""
    run: RunConfig
    data: DataConfig = DataConfig()
    rollout: RolloutConfig = RolloutConfig()
    reward: RewardConfig = RewardConfig()
    algorithm: AlgorithmConfig = AlgorithmConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    trainer: TrainerConfig = TrainerConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    eval: EvalConfig = EvalConfig()
    cluster: ClusterConfig = ClusterConfig()
    wandb: WandbConfig = WandbConfig()

    @property
    def generates(self) -> bool:
        """SFT has no servers."""
        return self.eval.only or not self.algorithm.supervised

    @property
    def eval_sets(self) -> dict[str, ResolvedEvalSet]:
        """`data.eval` is the one without a name."""
        named = ({"": EvalSet(data=self.data.eval)} if self.data.eval else {}) | self.eval.sets
        return {name: self._filled(each) for name, each in named.items()}

    @property
    def session_plugins(self) -> dict[str, str]:
        """The user's functions that run beside the requests, by their keys."""
        named = {"rollout.agent": self.rollout.agent, "algorithm.filter": self.algorithm.filter}
        return {key: name for key, name in named.items() if name}

    def with_changes(self, section: str, **changes: Any) -> "Config":
        return self.model_copy(update={section: getattr(self, section).model_copy(update=changes)})

    def _filled(self, given: EvalSet) -> ResolvedEvalSet:
        samples = given.samples or self.eval.samples
        temperatures = given.temperature, self.eval.temperature, self.rollout.temperature * (samples > 1)
        return ResolvedEvalSet(
            given.data,
            given.prompt_key or self.data.prompt_key,
            given.label_key or self.data.label_key,
            samples,
            next(each for each in temperatures if each is not None),
            given.max_tokens or self.eval.max_tokens or self.rollout.max_tokens,
        )

    def flat(self) -> dict[str, Any]:
        """Plain values by dotted key."""
        nested = self.model_dump(mode="json")
        return {key: reduce(getitem, key.split("."), nested) for key in KEYS}


def _fields(section: type[Section], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    for name, field in section.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            yield from _fields(field.annotation, f"{name}.")
        else:
            yield prefix + name, field


KEYS = dict(_fields(Config))
