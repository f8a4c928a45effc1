"""The settings that say how the model learns: the algorithm, its critic and teacher, and the adapter."""

from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from tandem.config.kinds import LEARNING, SERVING, Folder, Function, Section, Url, listed
from tandem.models.adapters.lora import Lora


def _around_one(bounds: tuple[float, float]) -> tuple[float, float]:
    if not 0 <= bounds[0] < 1 < bounds[1]:
        raise ValueError("should be a ratio below 1 and one above it, such as 0.5,2")
    return bounds


RatioBounds = Annotated[tuple[float, float], BeforeValidator(listed), AfterValidator(_around_one)]


def _function_or(*built_in: str) -> AfterValidator:
    def check(name: str) -> str:
        if ":" not in name and name not in built_in:
            raise ValueError(f"should be {', '.join(built_in)}, file.py:function or package.module:function")
        return name

    return AfterValidator(check)


class AlgorithmConfig(Section):
    name: Annotated[
        Literal[
            "grpo",
            "dr_grpo",
            "dapo",
            "gspo",
            "cispo",
            "rloo",
            "reinforce++",
            "reinforce++_baseline",
            "ppo",
            "distill",
            "sft",
            "dpo",
        ],
        LEARNING,
    ] = "grpo"
    """A preset for the keys below, which [Algorithms](algorithms.md) lists. `sft` and `dpo` generate nothing."""
    advantage: Annotated[Annotated[Function, _function_or("group_relative", "gae")] | None, LEARNING] = None
    """`group_relative`, which the next two keys set up, `gae` (a critic), or [your own](extending.md#an-algorithm)."""
    baseline: Annotated[Literal["mean", "others", "none"] | None, LEARNING] = None
    """What is subtracted from a reward: its group's mean, the mean of the others in its group, or nothing."""
    normalize: Annotated[Literal["group", "batch", "none"] | None, LEARNING] = None
    """Divide advantages by their group's standard deviation, or standardize them over the batch's tokens."""
    loss: Annotated[Annotated[Function, _function_or("ppo", "cispo")] | None, LEARNING] = None
    """`ppo` (a clipped token has no gradient), `cispo` (it keeps one), or [your own](extending.md#an-algorithm)."""
    ratio: Annotated[Literal["token", "mean", "product"] | None, LEARNING] = None
    """The importance ratio: each token's own, or the geometric mean or the product over its sample."""
    clip_low: Annotated[float | None, LEARNING] = Field(None, gt=0, le=1)
    """How far below 1 the ratio may go."""
    clip_high: Annotated[float | None, LEARNING] = Field(None, gt=0)
    """How far above 1 the ratio may go."""
    average: Annotated[Literal["sample", "group", "token", "fixed"] | None, LEARNING] = None
    """Average the loss in each sample or group first, over all tokens, or as if each had `rollout.max_tokens`."""
    dynamic_sampling: Annotated[bool | None, LEARNING] = None
    """Skip each group whose rewards are all equal, and draw another prompt in its place (DAPO)."""
    filter: Annotated[Function | None, LEARNING] = None
    """A function that takes a scored group and says whether to keep it. It turns dynamic sampling on."""
    max_draws: Annotated[int, LEARNING] = Field(10, ge=1)
    """Dynamic sampling gives up at this many times `rollout.prompts`, and the step trains on what it has."""
    overlong: Annotated[float | None, LEARNING] = Field(None, ge=0, le=1)
    """Over this last fraction of `rollout.max_tokens`, a penalty on the reward grows from 0 to 1."""
    kl: Annotated[float, LEARNING] = Field(0.0, ge=0)
    """The weight of the KL divergence from the reference model. At 0, no reference model is loaded."""
    kl_in: Annotated[Literal["loss", "reward", "returns"] | None, LEARNING] = None
    """Add the KL term to the loss, or subtract it from each sample's reward or from each token's return."""
    kl_estimator: Annotated[Literal["k1", "k2", "k3"] | None, LEARNING] = None
    """The estimator for a KL term in the loss. In the reward and the returns it is always `k1`."""
    entropy: Annotated[float, LEARNING] = Field(0.0, ge=0)
    """The weight of an entropy bonus."""
    tis: Annotated[float | None, LEARNING] = Field(None, ge=1)
    """Cap for truncated importance sampling (trainer's probability over server's). With staleness it defaults to 2."""
    token_mask: Annotated[RatioBounds | None, LEARNING] = None
    """Leaves out each token whose probability in the trainer over that in the server is outside this, as `0.5,2`."""
    sequence_mask: Annotated[RatioBounds | None, LEARNING] = None
    """Leaves out each sequence for which the geometric mean of that ratio is outside these bounds."""
    distill: Annotated[float | None, LEARNING] = Field(None, ge=0)
    """The weight of a teacher: each token's advantage gains this times the teacher's log-prob minus the policy's."""
    gamma: Annotated[float | None, LEARNING] = Field(None, gt=0, le=1)
    """GAE's discount for each trained token. Defaults to 1."""
    lam: Annotated[float | None, LEARNING] = Field(None, ge=0, le=1)
    """GAE's lambda. Defaults to 0.95."""
    beta: Annotated[float | None, LEARNING] = Field(None, gt=0)
    """DPO's beta. Defaults to 0.1."""
    router_loss: Annotated[float, LEARNING] = Field(0.0, ge=0)
    """The weight of an MoE router's load-balancing loss."""

    @property
    def supervised(self) -> bool:
        """Whether the responses come from the data, and not from servers."""
        return self.name in ("sft", "dpo")

    @property
    def has_reference(self) -> bool:
        return bool(self.kl) or self.name == "dpo"

    @property
    def has_critic(self) -> bool:
        return self.advantage == "gae" if self.advantage else self.name == "ppo"

    @property
    def has_teacher(self) -> bool:
        return self.name == "distill" if self.distill is None else self.distill > 0

    @property
    def plugins(self) -> dict[str, str]:
        """The user's advantage and loss functions, by their keys."""
        named = {"algorithm.advantage": self.advantage, "algorithm.loss": self.loss}
        return {key: name for key, name in named.items() if name and ":" in name}


class CriticConfig(Section):
    lr: Annotated[float, LEARNING] = Field(1e-5, ge=0)
    """The critic's peak learning rate. Its schedule and its other settings are the optimizer's."""
    warmup_steps: Annotated[int, LEARNING] = Field(4, ge=0)
    """In a run's first so many steps, only the critic learns."""
    clip: Annotated[float, LEARNING] = Field(0.2, gt=0)
    """How far a value may move within a step. It has an effect only with `optimizer.updates` above 1."""


class TeacherConfig(Section):
    model: Annotated[str | None, LEARNING, SERVING] = None
    """The model to distil, which Tandem serves. It needs the student's vocabulary."""
    url: Url | None = None
    """A running SGLang server or embedded engine to distil instead. `TANDEM_TEACHER_KEY` holds its API key."""
    tp: Annotated[int, SERVING] = Field(1, ge=1)
    """The number of GPUs for the teacher's server. They are not available to the trainer or the other servers."""

    @property
    def served(self) -> str | None:
        """The model that Tandem has to serve."""
        return self.model


class LoraConfig(Section):
    rank: Annotated[int | None, LEARNING, SERVING] = Field(None, ge=1, le=1024)
    """The rank of a [LoRA adapter](lora.md), which is then all that is trained. Without a rank, there is none."""
    alpha: Annotated[float | None, LEARNING] = Field(None, gt=0)
    """The adapter's output is scaled by alpha / rank. Defaults to 32."""
    targets: Annotated[tuple[str, ...], BeforeValidator(listed), LEARNING, SERVING] = ()
    """The modules to adapt, by PEFT's names, such as `q_proj,v_proj`. Defaults to every linear layer of the blocks."""
    load: Annotated[Folder | None, LEARNING] = None
    """Starts from the adapter in this PEFT folder, and takes its rank, alpha and targets."""

    @property
    def adapter(self) -> Lora | None:
        targets = tuple(sorted(set(self.targets) - {"all-linear"}))
        return Lora(self.rank, self.alpha or 32.0, targets) if self.rank else None
