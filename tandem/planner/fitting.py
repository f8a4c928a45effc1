"""Checks whether a layout fits in GPU memory, and how large a micro-batch or a KV cache can then be."""

from dataclasses import replace

from tandem.config import sglang
from tandem.config.schema import Config
from tandem.models.architecture import Architecture
from tandem.planner import server_memory
from tandem.planner.layout import Layout
from tandem.planner.memory import ITEM_BYTES, RankMemory, Training, fullest_rank, prefix_group_limit
from tandem.planner.parallelism import Parallelism

TRAINER_FRACTION = 0.88
"""The fraction of a GPU that the trainer's estimate may reach. CUDA, NCCL and a sleeping server need the rest."""
MARGIN = 1.2
"""An automatic token budget leaves room for this multiple of its activations, for fragmentation and uneven experts."""
CPU_BUDGET, MIN_BUDGET, MAX_BUDGET, BUDGET_STEP = 1024, 4096, 65536, 1024
DEFAULT_PROMPT = 1024
"""The prompt length that is assumed when `data.max_tokens` is not set."""


class MemoryFit:
    def __init__(self, config: Config, model: Architecture, dtype: str, engine: str, gpu_bytes: int | None) -> None:
        """If `gpu_bytes` is unknown, everything fits."""
        self._config, self._model, self._dtype, self._engine, self.gpu_bytes = config, model, dtype, engine, gpu_bytes
        prompt = config.data.max_tokens or DEFAULT_PROMPT
        response = max((each.max_tokens for each in config.sources.values()), default=0) * config.generates
        self._longest_group = prefix_group_limit(prompt, response, response * config.rollout.samples)
        self._longest_group *= 2 if config.algorithm.name == "dpo" else 1  # A pair is never split.
        self._training = Training(
            config.lora.adapter,
            config.algorithm.has_critic,
            config.optimizer.name == "muon",
            config.trainer.train_vision,
        )
        longest = max([response, *(each.max_tokens for each in config.eval_sets.values())])
        self.full_length = min(model.context_length, prompt + longest)
        """The most tokens that a prompt and its response can have."""

    def memory(self, parallel: Parallelism, budget: int) -> RankMemory:
        """Estimates the memory of the trainer rank that needs the most."""
        tokens = max(budget, self._longest_group // parallel.cp)
        memory = fullest_rank(self._model, parallel, self._dtype, tokens, self._training)
        if self._config.frozen_roles:  # A frozen model is on the GPU only while there are few activations.
            return replace(memory, activations=max(memory.activations, memory.weights))
        return memory

    def trainer_fits(self, layout: Layout) -> bool:
        if not (self.gpu_bytes and layout.trains):
            return True
        return self.memory(layout.parallel, layout.token_budget).total <= TRAINER_FRACTION * self.gpu_bytes

    def least_budget(self, parallel: Parallelism, *, on_gpus: bool) -> int:
        given = self._config.trainer.token_budget
        return given or (max(MIN_BUDGET, self._longest_group // parallel.cp) if on_gpus else CPU_BUDGET)

    def with_largest_budget(self, layout: Layout) -> Layout:
        if self._config.trainer.token_budget or not (self.gpu_bytes and layout.trains):
            return layout
        for budget in range(MAX_BUDGET, layout.token_budget, -BUDGET_STEP):
            memory = self.memory(layout.parallel, budget)
            if memory.total + (MARGIN - 1) * memory.activations <= TRAINER_FRACTION * self.gpu_bytes:
                return replace(layout, token_budget=budget)
        return layout

    def sequences(self, size: int, beside: Parallelism | None) -> int | None:
        """How many full-length sequences a server of `size` GPUs holds, if known. `beside` is a colocated trainer."""
        if not self.gpu_bytes or self._engine not in ("embedded", "sglang"):
            return None
        options = self._config.rollout.sglang if self._engine == "sglang" else {}
        default = server_memory.COLOCATED_FRACTION if beside else server_memory.DEDICATED_FRACTION
        fraction = sglang.number(options, "mem_fraction_static", default)
        weights = self.memory(beside, 0).weights if beside else 0
        item = ITEM_BYTES[self._dtype]
        tokens = server_memory.cache_tokens(self._model, self._engine, size, item, self.gpu_bytes, fraction, weights)
        each = self.full_length + server_memory.state_tokens(self._model, self._engine, size, item)
        return min(tokens // each, int(sglang.number(options, "max_total_tokens", tokens)) // self.full_length)

    def sequences_by_size(self, layout: Layout) -> dict[int, int | None]:
        beside = layout.parallel if layout.colocated else None
        return {size: self.sequences(size, beside) for size in dict.fromkeys(layout.server_sizes)}

    def servers_fit(self, layout: Layout) -> bool:
        return 0 not in self.sequences_by_size(layout).values()

    def fits(self, layout: Layout) -> bool:
        return self.trainer_fits(layout) and self.servers_fit(layout)
