"""The flags of slime's `train.py`: their types and defaults, and which of them make no difference here."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any

from pydantic import BeforeValidator, FiniteFloat, PositiveInt, TypeAdapter

from tandem.models.model_args import MODEL_FLAGS
from tandem.system.errors import did_you_mean

Given = dict[str, list[str]]
"""This maps each flag, without its dashes, to the words after it."""


# Each parses a flag's value, and raises ValueError for a bad one.
_number = TypeAdapter(FiniteFloat).validate_python
_positive = TypeAdapter[int](Annotated[PositiveInt, BeforeValidator(int)]).validate_python
_object = TypeAdapter(dict[str, Any]).validate_json

EXPECTED: dict[Any, str] = {_positive: "a whole number from 1", int: "a whole number", _number: "a number"}
EXPECTED |= {_object: "a JSON object", str: "one value", bool: "no value", list: "one or more values"}
BY_KIND: dict[Any, str] = {
    _positive: """actor-num-nodes=1 actor-num-gpus-per-node=8 rollout-num-gpus rollout-num-gpus-per-engine=1
        num-gpus-per-node=8 save-interval num-epoch num-rollout rollout-batch-size n-samples-per-prompt=1
        rollout-max-response-len rollout-max-prompt-len global-batch-size num-steps-per-rollout eval-interval
        n-samples-per-eval-prompt=1 eval-max-response-len tensor-model-parallel-size=1 pipeline-model-parallel-size=1
        decoder-first-pipeline-num-layers decoder-last-pipeline-num-layers context-parallel-size=1
        expert-model-parallel-size=1 max-tokens-per-gpu update-weight-buffer-size sglang-server-concurrency
        sglang-dp-size over-sampling-batch-size""",
    int: "rollout-seed=42 rollout-top-k=-1 eval-top-k lr-warmup-iters=0",
    _number: """rollout-temperature=1 rollout-top-p=1 eval-temperature eval-top-p eps-clip=0.2 eps-clip-high
        entropy-coef=0 kl-loss-coef=0 kl-coef=0 tis-clip=2 lr=1e-6 min-lr=0 lr-warmup-fraction=0 weight-decay=0.01
        adam-beta1=0.9 adam-beta2=0.999 adam-eps=1e-8 clip-grad=1 attention-dropout=0 hidden-dropout=0""",
    str: """hf-checkpoint ref-load load save save-hf prompt-data input-key=input label-key metadata-key=metadata
        tool-key=tools rm-type rm-url reward-key eval-input-key eval-label-key advantage-estimator=grpo kl-loss-type=k1
        loss-type=policy_loss optimizer=adam lr-decay-style=linear recompute-granularity wandb-host wandb-team
        wandb-project wandb-group wandb-key wandb-mode custom-rm-path dynamic-sampling-filter-path
        custom-generate-function-path rollout-function-path custom-config-path""",
    bool: """colocate apply-chat-template rollout-shuffle use-kl-loss use-tis calculate-per-token-loss
        disable-grpo-std-normalization normalize-advantages optimizer-cpu-offload
        deterministic-mode use-wandb disable-wandb-random-suffix group-rm no-load-optim
        sglang-enable-dp-attention debug-train-only disable-compute-advantages-and-returns""",
    _object: "apply-chat-template-kwargs train-env-vars",
    list: "eval-prompt-data",
}
"""Each word is `flag` or `flag=default`. A flag without a default is None, or False if it is a switch."""
_ENTRIES = [(kind, *word.partition("=")[::2]) for kind, words in BY_KIND.items() for word in words.split()]
KINDS = {flag: kind for kind, flag, _ in _ENTRIES}
DEFAULTS = {
    flag.replace("-", "_"): kind(default) if default or kind is bool else None for kind, flag, default in _ENTRIES
}

NO_EFFECT = {
    "Tandem always does this": """balance-data accumulate-allreduce-grads-in-fp32 attention-softmax-in-fp32
        use-distributed-optimizer async-save use-fault-tolerance log-passrate bf16 sequence-parallel
        use-dynamic-batch-size""",
    "Tandem picks its own kernels and memory plan": """attention-backend moe-enable-deepep recompute-method
        recompute-num-layers expert-tensor-parallel-size overlap-cpu-optimizer-d2h-h2d use-precision-aware-optimizer
        micro-batch-size log-probs-chunk-size log-probs-max-tokens-per-gpu overlap-grad-reduce overlap-param-gather
        transformer-impl no-gradient-accumulation-fusion offload offload-train offload-rollout seq-length
        distributed-timeout-minutes seed""",
    "a batch is the first prompts in order, however long they take": "partial-rollout over-sampling-batch-size",
}
REASONS = {flag: reason for reason, flags in NO_EFFECT.items() for flag in flags.split()}


def is_slime_flag(flag: str) -> bool:
    return flag in KINDS or flag in REASONS or f"--{flag}" in MODEL_FLAGS or flag.startswith("sglang-")


def is_slime_command(arguments: Sequence[str]) -> bool:
    markers = {"--hf-checkpoint", "--prompt-data", "--num-rollout", "--rollout-batch-size"}
    return any(word.partition("=")[0] in markers for word in arguments)


def split(arguments: Sequence[str], is_ours: Callable[[str], bool]) -> tuple[Given, list[str]]:
    """Separates slime's flags from the other words. In a slime command, any flag that isn't ours counts as slime's."""
    if not is_slime_command(arguments):
        return {}, list(arguments)
    given: Given = {}
    words = ours = list[str]()
    for word in arguments:
        flag, equals, value = word[2:].partition("=")
        if word.startswith("--") and not is_ours(flag):
            words = given[flag] = [value] * bool(equals)
        else:
            words = ours if word.startswith("--") else words
            words.append(word)
    return given, ours


def read(given: Given) -> tuple[dict[str, Any], list[str]]:
    """Returns the flags' values under argparse's names, and a message for each flag that is unknown or malformed."""
    values: dict[str, Any] = {}
    problems = []
    for flag, words in given.items():
        if not is_slime_flag(flag):
            known = [f"--{each}" for each in (*KINDS, *REASONS)]
            problems.append(f"--{flag}: Tandem has nothing like it.{did_you_mean(f'--{flag}', known, 0.88)}")
        elif kind := KINDS.get(flag):
            try:
                values[flag.replace("-", "_")] = _value(kind, words)
            except ValueError:
                problems.append(f"--{flag}: it takes {EXPECTED[kind]}.")
    return values, problems


def _value(kind: Any, words: list[str]) -> Any:
    if bool(words) == (kind is bool):
        raise ValueError(words)
    if kind in (bool, list):
        return words or True
    [word] = words
    return kind(word)
