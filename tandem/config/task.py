"""The settings that say what is to be learned: data, rewards and evaluation."""

from contextlib import suppress
from typing import Annotated, Any, NamedTuple

from pydantic import BeforeValidator, Field, JsonValue, model_validator

from tandem.config.data_source import BUILTIN_TRAIN
from tandem.config.kinds import LEARNING, SERVING, Command, DataSource, Function, Section, Template, from_json, listed

Name = Annotated[str, Field(pattern=r"^\w[\w.+-]*$")]
NO_AGENT = NO_REWARD = "none"


class TaskSettings(Section):
    """What a training source or an evaluation set may have of its own. The rest comes from the run's settings."""

    data: DataSource
    prompt_key: str | None = None
    label_key: str | None = None
    max_tokens: int | None = Field(None, ge=1)
    reward: Function | None = None
    agent: Function | None = None

    @model_validator(mode="before")
    @classmethod
    def _may_be_only_its_data(cls, value: Any) -> Any:
        with suppress(ValueError):
            value = from_json(value)
        return {"data": value} if isinstance(value, str) else value


class TrainSource(TaskSettings):
    weight: float = Field(1.0, gt=0)


class EvalSet(TaskSettings):
    samples: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0)


class Task(NamedTuple):
    """A training source or an evaluation set, with its defaults filled in."""

    data: str
    prompt_key: str
    label_key: str | None
    max_tokens: int
    reward: str
    agent: str | None
    samples: int
    temperature: float
    weight: float = 1.0


class DataConfig(Section):
    train: Annotated[DataSource, LEARNING] = BUILTIN_TRAIN
    """The training data: a file, a pattern or a Hub dataset. Without it, `experiments/lookup.yaml` sets defaults."""
    sources: Annotated[dict[Name, TrainSource], LEARNING] = {}
    """Several training sets in place of `data.train`, each with its weight. See [Data](data.md#a-mix-of-tasks)."""
    eval: DataSource | None = None
    """Held-out data for evaluation, named like `data.train`. Use `eval.sets` for several sets."""
    prepare: Command = ()
    """A command that runs once and writes data files into the folder `{output}`. Name one as `prepared:FILE`."""
    prompt_key: Annotated[str, LEARNING] = "prompt"
    """The column with the prompt, as text or a list of messages. `a.b` names a nested column."""
    label_key: Annotated[str | None, LEARNING] = "label"
    """The column that the reward sees as `sample.label`, or that holds the reply in SFT; `null` if there is none."""
    chosen_key: Annotated[str, LEARNING] = "chosen"
    """In DPO, the column with the preferred reply."""
    rejected_key: Annotated[str, LEARNING] = "rejected"
    """In DPO, the column with the other reply."""
    images_key: Annotated[str | None, LEARNING] = "images"
    """The column with a row's images, as paths or bytes. See [Images](images.md)."""
    tools_key: Annotated[str | None, LEARNING] = "tools"
    """The column with a row's tool schemas, if it has any."""
    metadata_key: Annotated[str, LEARNING] = "metadata"
    """A column of objects, whose entries are merged with the other columns into `sample.metadata`."""
    system: Annotated[str | None, LEARNING] = None
    """A system message for the rows that have none."""
    prefill: Annotated[str | None, LEARNING] = None
    """Text that the model's reply starts with, for the rows that don't end in an assistant message."""
    tools: Annotated[tuple[dict[str, JsonValue], ...], BeforeValidator(from_json), LEARNING] = ()
    """Tool schemas for the rows that have none."""
    ignore: Annotated[tuple[str, ...], BeforeValidator(listed), LEARNING] = ()
    """Columns such as `system` or `images` to treat as plain metadata, though other trainers give them a meaning."""
    template: Annotated[Template | None, LEARNING] = None
    """Another chat template, as a Jinja file or a model that has it. The exported model gets it too."""
    chat_template: Annotated[bool, LEARNING] = True
    """Whether to apply the chat template. `false` sends a text prompt as it is."""
    template_options: Annotated[dict[str, JsonValue], LEARNING] = {}
    """Variables of the chat template, such as `--data.template_options.enable_thinking false`."""
    max_tokens: Annotated[int | None, LEARNING] = Field(None, ge=1)
    """Longer prompts (in SFT and DPO, with their replies) are dropped. Defaults to what the model's context allows."""
    shuffle: Annotated[bool, LEARNING] = True
    """Whether to shuffle the rows in each epoch. `false` keeps the file's order."""


def _unless_skip(value: Any) -> Any:
    return None if value == "skip" else value


class RewardConfig(Section):
    name: Annotated[Function, LEARNING] = "first_number"
    """The reward function: a built-in's name, a URL, `file.py:function` or `package.module:function`."""
    key: Annotated[str | None, LEARNING] = None
    """The entry to train on, if the reward function returns a dict. Defaults to `reward`, or else `score`."""
    weight: Annotated[float, LEARNING] = 1.0
    """The weight of `reward.name` in the total reward."""
    add: Annotated[dict[Function, float], LEARNING] = {}
    """More rewards to add, each with its weight, such as `--reward.add.grade.py:style 0.1`."""
    workers: int | None = Field(None, ge=1)
    """The number of processes that run rewards. Defaults to one a core, at least 2 and at most 16."""
    timeout_seconds: float | None = Field(None, gt=0)
    """A reward that takes longer has failed. Defaults to 60, to 600 for `code` and `judge`, and to 10 for the rest."""
    outage_seconds: float = Field(1800, ge=0)
    """The longest wait for a reward's or judge's server that is away or busy. After that, the run stops."""
    max_left_out: float = Field(0.75, gt=0, le=1)
    """The run stops if more than this fraction of the samples fail and are left out, in three batches in a row."""
    on_failure: Annotated[Annotated[float | None, BeforeValidator(_unless_skip)], LEARNING] = None
    """The number that a sample gets if its reward fails. With `skip`, the default, the sample is left out."""


class CodeConfig(Section):
    seconds: Annotated[float, LEARNING] = Field(5, gt=0)
    """The `code` reward's time limit for one run of a program."""
    memory_mib: Annotated[int, LEARNING] = Field(1024, ge=64)
    """The most memory for each of the program's processes, and for its files."""
    processes: Annotated[int, LEARNING] = Field(16, ge=1)
    """The most processes and threads that the program may have at once."""
    output_kib: Annotated[int, LEARNING] = Field(1024, ge=1)
    """The most that the program may print."""
    runner: Command = ()
    """A command that starts an isolated Python, in place of bubblewrap: `docker run --rm -i IMAGE python`."""


class JudgeConfig(Section):
    model: Annotated[str | None, LEARNING, SERVING] = None
    """The model that the `judge` reward asks. Tandem serves it, unless `judge.url` is given too."""
    url: str | None = Field(None, pattern=r"^https?://")
    """An OpenAI-compatible base URL to ask instead, such as `http://HOST/v1`. `TANDEM_JUDGE_KEY` holds its API key."""
    prompt: Annotated[str | None, LEARNING] = None
    """What the judge is asked, with `{prompt}`, `{response}` and `{label}`. It must ask for `Score: N` out of 10."""
    max_tokens: Annotated[int, LEARNING] = Field(512, ge=1)
    """The most tokens in the judge's reply."""
    tp: Annotated[int, SERVING] = Field(1, ge=1)
    """The number of GPUs for the judge's server. They are not available to the trainer or the other servers."""

    @property
    def served(self) -> str | None:
        """The model that Tandem has to serve."""
        return None if self.url else self.model


class EvalConfig(Section):
    every: int = Field(0, ge=0)
    """The number of steps between evaluations. There is always one before and one after training."""
    sets: dict[Name, EvalSet] = {}
    """Evaluation sets by name, such as `--eval.sets.aime FILE`. See [Training](training.md#evaluation)."""
    samples: int = Field(1, ge=1)
    """The number of responses to each prompt. With more than one, pass@k is logged too."""
    temperature: float | None = Field(None, ge=0)
    """The sampling temperature. Defaults to 0 for one sample, and to `rollout.temperature` for more."""
    top_p: float = Field(1.0, gt=0, le=1)
    """The top-p (nucleus) sampling threshold in evaluation."""
    top_k: int | None = Field(None, ge=1)
    """In evaluation, samples only from this many of the likeliest tokens."""
    max_tokens: int | None = Field(None, ge=1)
    """The most tokens in a response in evaluation. Defaults to `rollout.max_tokens`."""
    only: bool = False
    """Evaluates the model without training it. `tandem eval` sets this."""
