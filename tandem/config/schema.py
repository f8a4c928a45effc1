"""Every setting, with its type, default and meaning. docs/settings.md is generated from this package."""

from collections.abc import Callable, Iterator
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue
from pydantic.fields import FieldInfo

from tandem.config import kinds
from tandem.config.algorithm import AlgorithmConfig, CriticConfig, LoraConfig, TeacherConfig
from tandem.config.data_source import ENVIRONMENTS
from tandem.config.kinds import LEARNING, SERVING, Folder, Function, Interpreter, Numbers, Section
from tandem.config.sglang import check_options
from tandem.config.task import (
    NO_AGENT,
    NO_REWARD,
    CodeConfig,
    DataConfig,
    EvalConfig,
    EvalSet,
    JudgeConfig,
    RewardConfig,
    Task,
    TaskSettings,
)
from tandem.config.tracking import MlflowConfig, TensorBoardConfig, WandbConfig


class RunConfig(Section):
    dir: Folder
    """The run's folder. Defaults to `runs/NAME` or `runs/NAME-TAG`, after the experiment or the model."""
    tag: str | None = Field(None, pattern=r"^[\w.=+-]+$")
    """A suffix that tells apart runs of one experiment or model. As a flag, it also applies to a file's `run.dir`."""
    steps: int = Field(100, ge=1)
    """The number of training steps. Each step trains on one rollout batch."""
    epochs: float | None = Field(None, gt=0)
    """The number of passes over the training rows. It sets `run.steps`, rounded down to whole batches."""
    seed: Annotated[int, LEARNING] = Field(0, ge=0)
    """Seeds the order of the prompts and the sampling."""
    deterministic: bool = False
    """Seeds every sample, and on a CPU decodes one group at a time, so that one machine gives the same bits."""
    hours: float | None = Field(None, gt=0)
    """A time limit for each command. The run saves a checkpoint and exits within it; the same command resumes."""
    max_restarts: int = Field(3, ge=0)
    """How many times a job restarts a trainer that died or hung. Every five new steps earn one restart back."""
    hang_seconds: float = Field(60, ge=3)
    """A trainer rank, a server or the session is restarted after this long without a sign of life."""
    on_failure: Literal["keep", "free"] = "keep"
    """After a failure, Ctrl-C or a signal, `keep` leaves the servers up for the next start, and `free` stops them."""
    idle_minutes: float = Field(30, gt=0)
    """How long servers that were kept wait for the next start before they are freed."""
    webhook: str | None = None
    """A URL that is [told](restarts.md#alerts) when the run ends, fails, stalls or recovers from a fault."""
    profile: Numbers = ()
    """Steps to trace into `profiles/`, such as `3,10`. `--profile` is short for it, and alone means step 2."""
    mute: Annotated[tuple[Literal["equal_rewards", "cut_off", "gap"], ...], BeforeValidator(kinds.listed)] = ()
    """[Warnings](training.md#in-the-terminal) to suppress: `equal_rewards`, `cut_off` or `gap`."""
    preview: bool = False
    """Saves no checkpoint and no model. `tandem preview` sets this."""
    workdir: Folder = Field(default_factory=Path.cwd)
    """The folder from which your modules are imported, and where `data.prepare` runs. Defaults to the current one."""


class RolloutConfig(Section):
    prompts: Annotated[int, LEARNING] = Field(8, ge=1)
    """The number of prompts in each step's batch, or of conversations in SFT, or of pairs in DPO."""
    samples: Annotated[int, LEARNING] = Field(8, ge=1)
    """The number of responses to each prompt (the group size). Most algorithms compare them with each other."""
    max_tokens: Annotated[int, LEARNING] = Field(256, ge=1)
    """The most tokens in a response. For an agent, that is all the turns and tool results of one sequence."""
    stop: Annotated[kinds.Strings, LEARNING] = ()
    """A string that ends a turn, or a JSON list of them. The string stays in the response."""
    agent: Annotated[Function | None, LEARNING] = None
    """A function that runs a multi-turn [episode](agents.md), as `file.py:function` or `package.module:function`."""
    agent_seconds: float = Field(600, gt=0)
    """An episode is left out if its agent goes this long without asking the model for a turn."""
    agent_workers: int | None = Field(None, ge=1)
    """The number of processes that run agents. Defaults to one a core, at least 2 and at most 16 on each node."""
    agent_gib: float | None = Field(None, gt=0)
    """The most memory for an agents' process and all that it starts. Defaults to a quarter of its node's."""
    max_episodes: int = Field(4096, ge=1)
    """The most episodes that run at once."""
    max_sequences: Annotated[int, LEARNING] = Field(64, ge=1)
    """The most [sequences](agents.md#sequences) in an episode. Each rewritten history or sub-agent starts one."""
    temperature: Annotated[float, LEARNING] = Field(1.0, ge=0.001)
    """The sampling temperature. The trainer computes its log-probs with it too."""
    top_p: Annotated[float, LEARNING] = Field(1.0, gt=0, le=1)
    """The top-p (nucleus) sampling threshold. The trainer [replays what it cut](algorithms.md#top-p-and-top-k)."""
    top_k: Annotated[int | None, LEARNING] = Field(None, ge=2)
    """Samples only from this many of the likeliest tokens. With `rollout.top_p` it defaults to 2,048."""
    replay_routes: Annotated[bool | None, LEARNING, SERVING] = None
    """Whether an MoE model trains with the experts that the server chose. Defaults to true where servers tell."""
    engine: Annotated[Literal["auto", "embedded", "sglang"], SERVING] = "auto"
    """The inference engine. `auto` is SGLang on GPUs, and the embedded engine on a CPU."""
    servers: int | None = Field(None, ge=1)
    """The number of inference servers. Defaults to as many as fit on the GPUs left by the trainer, or 1 on a CPU."""
    tp: Annotated[Numbers, SERVING] = ()
    """Each SGLang server's tensor-parallel size, or one for each, such as `4,2,2`. Defaults to the least that fits."""
    colocate: Annotated[bool | None, SERVING] = None
    """Whether trainer and servers take turns on the same GPUs. Defaults to true on one GPU, or if nothing else fits."""
    python: Annotated[Interpreter | None, SERVING] = None
    """The Python interpreter that has SGLang installed. Defaults to the job's."""
    sglang: Annotated[dict[str, JsonValue], AfterValidator(check_options), SERVING] = {}
    """Options to pass to SGLang, such as `--rollout.sglang.mem_fraction_static 0.8`."""
    urls: Annotated[kinds.Urls, SERVING] = ()
    """Running servers to use in place of our own, separated by commas. `TANDEM_SERVER_KEY` holds their API key."""
    sync: Literal["auto", "broadcast", "handles", "delta", "disk"] = "auto"
    """How [weights](servers.md#weights) reach the servers. `auto` is `handles` on shared GPUs, or `broadcast`."""
    fp8: Annotated[bool, LEARNING, SERVING] = False
    """Serves [in FP8](servers.md#fp8): the trainer stays in bfloat16, and quantizes the weights as it sends them."""
    sync_adapter: Annotated[bool, SERVING] = True
    """With LoRA, sends only the adapter to servers that can take one. `false` always sends merged weights."""
    bucket_mib: float | None = Field(None, gt=0)
    """The bucket size of a weight sync. Smaller buckets need less memory. Defaults to 512, or to 128 on a CPU."""
    check_weights: bool = True
    """Compares each server's tensors with the trainer's after its first two weight syncs."""
    concurrency: int = Field(64, ge=1)
    """The most groups that one server generates at a time."""
    max_staleness: Annotated[int, LEARNING] = Field(0, ge=0, le=16)
    """How many steps a token's weights may be behind the trainer's. 0 is on-policy; more lets generation run ahead."""
    ignore_eos: Annotated[bool, LEARNING] = False
    """Makes every response run to `rollout.max_tokens`, for measuring speed."""
    keep: int | None = Field(None, ge=1)
    """How many recent batches the journal keeps, besides all those after the oldest checkpoint. Defaults to all."""
    timeout_seconds: float = Field(3600, gt=0)
    """The longest wait for a server to start, load new weights or generate a batch."""

    @property
    def mask_size(self) -> int | None:
        """The top-k of training. SGLang tells which tokens it kept only if their number is bounded."""
        return self.top_k or (2048 if self.top_p < 1 else None)


class OptimizerConfig(Section):
    name: Annotated[Literal["adamw", "muon"], LEARNING] = "adamw"
    """`muon` updates the layers' matrices with [Muon](algorithms.md#muon), and all else with AdamW."""
    lr: Annotated[float, LEARNING] = Field(1e-6, ge=0)
    """The peak learning rate."""
    schedule: Annotated[Literal["constant", "linear", "cosine"], LEARNING] = "constant"
    """How the learning rate decays to `optimizer.min_lr`."""
    warmup_steps: Annotated[int, LEARNING] = Field(0, ge=0)
    """The number of steps over which the learning rate first rises from 0."""
    warmup_share: Annotated[float, LEARNING] = Field(0.0, ge=0, le=1)
    """The length of the warm-up, as a fraction of `optimizer.decay_steps`."""
    decay_steps: Annotated[int | None, LEARNING] = Field(None, ge=1)
    """The step at whose end the decay is complete. Defaults to `run.steps`."""
    min_lr: Annotated[float, LEARNING] = Field(0.0, ge=0)
    """The learning rate at the end of the decay."""
    updates: Annotated[int, LEARNING] = Field(1, ge=1)
    """The number of optimizer updates in a step. Each takes a mini-batch of the batch's groups."""
    beta1: Annotated[float, LEARNING] = Field(0.9, ge=0, lt=1)
    """Adam's decay rate for the first moment."""
    beta2: Annotated[float, LEARNING] = Field(0.999, ge=0, lt=1)
    """Adam's decay rate for the second moment."""
    eps: Annotated[float, LEARNING] = Field(1e-8, gt=0)
    """Adam's epsilon, which is added to the square root of the second moment."""
    momentum: Annotated[float, LEARNING] = Field(0.95, ge=0, lt=1)
    """Muon's momentum."""
    weight_decay: Annotated[float, LEARNING] = Field(0.0, ge=0)
    """The decoupled weight decay. It applies to matrices, not to norms and biases."""
    clip_grad: Annotated[float, LEARNING] = Field(1.0, gt=0)
    """The gradient's norm is clipped to this."""


class TrainerConfig(Section):
    dp: int | None = Field(None, ge=1)
    """Data-parallel size. Defaults to what fills the trainer's GPUs, or to 1 on a CPU."""
    tp: int | None = Field(None, ge=1)
    """Tensor-parallel size. Like `pp`, `cp` and `ep`, it defaults to 1, or to what the model needs to fit."""
    pp: int | None = Field(None, ge=1)
    """Pipeline-parallel size."""
    cp: int | None = Field(None, ge=1)
    """Context-parallel size."""
    ep: int | None = Field(None, ge=1)
    """Expert-parallel size. It splits the experts over a pipeline stage's ranks, and needs no extra GPUs."""
    stage_layers: Numbers = ()
    """The number of layers in each pipeline stage, such as `13,12,11`. Defaults to the most even split."""
    first_stage_layers: int | None = Field(None, ge=1)
    """The number of layers in the first pipeline stage. Stages without a number split the rest evenly."""
    last_stage_layers: int | None = Field(None, ge=1)
    """The number of layers in the last pipeline stage."""
    sequence_parallel: bool = True
    """Uses Megatron's sequence parallelism: tensor-parallel ranks also split the tokens between matrix products."""
    distributed_optimizer: bool = True
    """Shards the optimizer's state over the data-parallel ranks (ZeRO-1)."""
    recompute: bool | None = None
    """Recomputes each layer's activations, for a third more compute. By default it is on only if needed to fit."""
    offload_optimizer: bool | None = None
    """Keeps Adam's moments in host memory. By default it is on only if needed to fit."""
    train_vision: Annotated[bool, LEARNING] = False
    """Trains a vision model's tower and projector too. By default they are frozen."""
    transformer_engine: bool = True
    """Uses TransformerEngine's norms and linear layers if it is installed, on a GPU in bfloat16."""
    dtype: Annotated[Literal["auto", "float32", "bfloat16"], SERVING] = "auto"
    """The dtype of trainer and servers. `auto` is bfloat16 on a GPU and float32 on a CPU. Adam keeps float32."""
    token_budget: int | None = Field(None, ge=1)
    """The most tokens in a rank's micro-batch. Defaults to the most that fit on a GPU, and to 1024 on a CPU."""
    skip_zero_advantage: bool = True
    """Skips samples whose loss is exactly zero. The gradient stays the same."""
    overlap: bool | None = None
    """Trains on finished groups [while the rest generate](training.md#overlap). By default it is on where it helps."""
    skip_steps: Annotated[Numbers, LEARNING] = ()
    """Steps whose batches are not trained on, such as `7,12`. One with a NaN gradient is skipped anyway."""
    skip_spikes: bool = True
    """Undoes and skips a step in which the loss, gradient norm or entropy [blows up](restarts.md#spikes)."""
    max_logprob_gap: float | None = Field(None, gt=0)
    """A larger `logprob_gap` means that a server has the wrong weights. Defaults to 0.01, or to 0.25 in bfloat16."""
    stall_seconds: float = Field(600, gt=0)
    """A rank that spends longer than this on one micro-batch counts as hung: it logs its stack and is restarted."""
    timeout_seconds: float = Field(3600, gt=0)
    """The longest wait for the ranks to start, train a step or save."""
    standby_seconds: float | None = Field(60, ge=0)
    """After a trainer has run this long, each rank gets a standby process to replace it. `null` starts none."""


class CheckpointConfig(Section):
    every: int = Field(20, ge=0)
    """The number of steps between checkpoints. The last step always saves one; with 0, no other step does."""
    keep: int | None = Field(2, ge=1)
    """How many of the newest checkpoints to keep; `null` keeps all."""
    in_memory: bool | None = None
    """Keeps a checkpoint of each step [in host memory](restarts.md#checkpoints). By default it is on if that fits."""
    load: Folder | None = None
    """Starts a new run from another run's folder, its `checkpoints/`, or one `iter_...` in there."""
    load_optimizer: bool = True
    """Whether to load the optimizer's state from `checkpoint.load` too. `false` loads only the weights."""
    load_position: bool | None = None
    """Whether to [go on](restarts.md#branching) from that checkpoint's step and rows. By default, on the same data."""
    reference: Annotated[Folder | None, LEARNING] = None
    """The checkpoint of the reference model for `algorithm.kl` and DPO. Defaults to `model`."""
    export: kinds.StepFolder | None = None
    """Also writes each checkpoint as a Hugging Face model into this folder, such as `models/step-{step}`."""
    hub_repo: str | None = Field(None, pattern=r"^\w[\w.-]*/\w[\w.-]*$")
    """Pushes each checkpoint to this `OWNER/NAME` as a Hugging Face model, tagged `step-N`. It needs `HF_TOKEN`."""
    hub_private: bool = True
    """Whether `checkpoint.hub_repo` is private, if Tandem has to create it."""
    hub_minutes: float = Field(30, ge=0)
    """How long a finished run waits for its uploads to the Hub."""

    def export_of(self, step: int) -> Path | None:
        """Returns a step's export folder. slime's placeholders, `{}` and `{rollout_id}`, count from 0."""
        return Path(self.export.format(step - 1, step=step, rollout_id=step - 1)) if self.export else None


class ClusterConfig(Section):
    address: str | None = None
    """An existing Ray cluster to run on, as `http://HOST:8265` or `HOST:6379`. Defaults to `RAY_ADDRESS`."""
    python: str | None = None
    """The Python interpreter on that cluster. Defaults to this command's if it exists there, or else to `python`."""
    nodes: int = Field(1, ge=1)
    """The number of nodes to use."""
    gpus_per_node: int | None = Field(None, ge=0)
    """The number of GPUs to use on each node. Defaults to all of them; 0 runs on the CPU."""
    hardware: kinds.HardwareName | None = None
    """The GPU model: `H100`, `H200`, `B200`, `GB200` or `GB300`. A dry run assumes it; a real run checks it."""
    autoscale: bool = False
    """Set this if the cluster grows on demand. Tandem then waits for missing resources instead of refusing."""
    wait_minutes: float = Field(10, gt=0)
    """The longest wait for GPUs that are busy or have yet to join the cluster."""
    cuda_core_dump: Annotated[bool, SERVING] = False
    """Writes a small CUDA core dump into the run folder when a kernel faults."""


class Config(Section):
    model: str
    """The model to train: a name from `scripts/models/`, a Hub id or a folder."""
    random_weights: Annotated[bool, LEARNING, SERVING] = False
    """Takes only the model's architecture, and initializes its weights at random from `run.seed`."""
    override: Annotated[dict[str, JsonValue], LEARNING, SERVING] = {}
    """Overrides values in the model's `config.json`, such as `--override.rope_scaling.factor 8`."""
    env: Annotated[dict[str, str], SERVING] = {}
    """Environment variables for the job, its actors and its servers. `--extra-env-vars` overrides them."""
    hook_args: dict[str, JsonValue] = {}
    """The `args` of a [hook written for slime](slime.md#hooks). A key that isn't slime's counts as marked *."""
    public: Annotated[tuple[str, ...], BeforeValidator(kinds.listed)] = ()
    """Names in `env` and `hook_args` whose values may be [stored and shown](clusters.md#secrets)."""
    run: RunConfig
    data: DataConfig = DataConfig()
    rollout: RolloutConfig = RolloutConfig()
    reward: RewardConfig = RewardConfig()
    code: CodeConfig = CodeConfig()
    judge: JudgeConfig = JudgeConfig()
    algorithm: AlgorithmConfig = AlgorithmConfig()
    critic: CriticConfig = CriticConfig()
    teacher: TeacherConfig = TeacherConfig()
    lora: LoraConfig = LoraConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    trainer: TrainerConfig = TrainerConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    eval: EvalConfig = EvalConfig()
    cluster: ClusterConfig = ClusterConfig()
    wandb: WandbConfig = WandbConfig()
    tensorboard: TensorBoardConfig = TensorBoardConfig()
    mlflow: MlflowConfig = MlflowConfig()

    @property
    def generates(self) -> bool:
        """Whether the run needs inference servers. SFT and DPO don't."""
        return self.eval.only or not self.algorithm.supervised

    @property
    def frozen_roles(self) -> tuple[str, ...]:
        """The frozen models that each rank holds. With LoRA, the reference is the policy with its adapter off."""
        is_the_base = self.lora.rank and not self.checkpoint.reference
        return ("reference",) if self.algorithm.has_reference and not is_the_base else ()

    @property
    def served(self) -> dict[str, JudgeConfig | TeacherConfig]:
        """The settings of each frozen model that gets a server of its own, by its role."""
        roles: dict[str, JudgeConfig | TeacherConfig] = {"judge": self.judge, "teacher": self.teacher}
        wanted = {"judge": self.generates, "teacher": not self.eval.only}
        return {role: each for role, each in roles.items() if each.served and wanted[role]}

    @property
    def sources(self) -> dict[str, Task]:
        """The training sets by name, with their defaults filled in. `data.train` has the empty name."""
        named = {name: self._source(name) for name in sorted(self.data.sources) or [""]}
        if self.algorithm.name == "distill":
            named = {name: task._replace(reward=NO_REWARD) for name, task in named.items()}
        return {} if self.eval.only else named

    @property
    def eval_sets(self) -> dict[str, Task]:
        """The evaluation sets by name, with their defaults filled in. `data.eval` has the empty name."""
        named = ({"": EvalSet(data=self.data.eval)} if self.data.eval else {}) | self.eval.sets
        return {name: self._eval_set(name, each) for name, each in named.items()}

    @property
    def tasks(self) -> list[Task]:
        return [*self.sources.values(), *self.eval_sets.values()]

    @property
    def rewards(self) -> list[str]:
        """The names of all rewards that the run uses."""
        return list(dict.fromkeys([*(each.reward for each in self.tasks), *self.reward.add]))

    @property
    def agents(self) -> list[str]:
        return list(dict.fromkeys(each.agent for each in self.tasks if each.agent))

    @property
    def plugins(self) -> list[tuple[str, str]]:
        """The user's functions other than rewards, each after the key that says what kind it is."""
        named = [*(("rollout.agent", name) for name in self.agents), ("algorithm.filter", self.algorithm.filter)]
        return [(key, name) for key, name in [*named, *self.algorithm.plugins.items()] if name]

    def with_changes(self, section: str, **changes: Any) -> "Config":
        return self.model_copy(update={section: getattr(self, section).model_copy(update=changes)})

    def with_functions(self, rename: Callable[[str], str]) -> "Config":
        """Maps the name of each reward, agent and other function, and the judge's and the webhook's URL."""
        settings = self.model_dump()
        places = [(settings["reward"], "name"), (settings["rollout"], "agent"), (settings["judge"], "url")]
        places += [(settings["run"], "webhook")]
        places += [(settings["algorithm"], key) for key in ("filter", "advantage", "loss")]
        for each in (*settings["data"]["sources"].values(), *settings["eval"]["sets"].values()):
            places += [(each, "reward"), (each, "agent")]
        for section, key in places:
            section[key] = section[key] and rename(section[key])
        settings["reward"]["add"] = {rename(name): weight for name, weight in self.reward.add.items()}
        return Config.model_validate(settings)

    def _source(self, name: str, held_out: str | None = None) -> Task:
        data, rollout = self.data, self.rollout
        given = data.train, data.prompt_key, data.label_key, rollout.max_tokens, self.reward.name, rollout.agent
        task, own = Task(*given, rollout.samples, rollout.temperature), data.sources.get(name)
        library = (held_out or (own.data if own else data.train)).partition(":")[0]
        task = task._replace(**ENVIRONMENTS.get(library, {}))
        return _overridden(task, own) if own else task

    def _eval_set(self, name: str, own: EvalSet) -> Task:
        """A set that is named like a training source starts from that source's settings."""
        task, samples = self._source(name, own.data), own.samples or self.eval.samples
        temperature = task.temperature * (samples > 1) if self.eval.temperature is None else self.eval.temperature
        max_tokens = self.eval.max_tokens or task.max_tokens
        return _overridden(task._replace(samples=samples, temperature=temperature, max_tokens=max_tokens), own)

    def flat(self) -> dict[str, Any]:
        """Returns every setting as a JSON value, by its dotted key."""
        nested = self.model_dump(mode="json")
        return {key: reduce(getitem, key.split("."), nested) for key in KEYS}


def _overridden(task: Task, own: TaskSettings) -> Task:
    task = task._replace(**own.model_dump(exclude_none=True))
    return task._replace(agent=None) if task.agent == NO_AGENT else task


def _fields(section: type[Section], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    for name, field in section.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            yield from _fields(field.annotation, f"{name}.")
        else:
            yield prefix + name, field


KEYS = dict(_fields(Config))
