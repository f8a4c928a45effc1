PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
SGLANG_VENV ?= $(CURDIR)/.venv-sglang
NEWEST_VENV ?= $(CURDIR)/.venv-newest
ENVIRONMENTS_VENV ?= $(CURDIR)/.venv-environments
export SGLANG_VENV

# The GPU targets install nothing, and without a .venv they take whichever Python has the dependencies.
GPU_PYTHON = $(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON))
GPU_TESTS := tests/gpu tests/actors/engine/test_scheduler.py tests/actors/servers/test_contract.py

.PHONY: setup setup-gpu run test test-gpu test-pretend-gpu test-drills test-services test-environments test-newest test-full lint soak
.PHONY: benchmark benchmark-gpu benchmark-learning benchmark-scale benchmark-memory benchmark-restart benchmark-crash benchmark-long-run benchmark-sync benchmark-delta benchmark-models benchmark-data benchmark-agents benchmark-lora benchmark-dpo benchmark-state benchmark-entropy benchmark-report

setup: $(VENV)/.installed

# SGLang pins its own CUDA torch and transformers, so in a venv that has it, constraints.txt gives way.
FOR_GPUS := --editable '.[dev,sglang]'
HAS_SGLANG = $(wildcard $(VENV)/lib/*/site-packages/sglang-*.dist-info)

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install $(if $(HAS_SGLANG),$(FOR_GPUS),--constraint constraints.txt --editable '.[dev]')
	touch $@

# TransformerEngine compiles against the machine's CUDA toolkit, and Tandem runs without it.
setup-gpu:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install $(FOR_GPUS)
	touch $(VENV)/.installed
	$(BIN)/pip install --no-build-isolation 'transformer-engine[pytorch]' || echo 'Going on without TransformerEngine.'
	$(BIN)/tandem doctor

$(SGLANG_VENV)/.installed: tests/services/install_sglang.sh tests/services/sglang_on_cpu.py
	PYTHON=$(PYTHON) bash $< $(SGLANG_VENV)
	touch $@

$(NEWEST_VENV)/.installed: tests/services/install_newest_megatron.sh pyproject.toml
	bash $< $(NEWEST_VENV)
	touch $@

$(ENVIRONMENTS_VENV)/.installed: tests/services/install_environments.sh $(VENV)/.installed
	bash $< $(VENV) $(ENVIRONMENTS_VENV)
	touch $@

run: setup
	$(BIN)/python -m driver.execute steady --run.dir runs/smollm2 $(ARGS)

test: setup
	$(BIN)/pytest -m 'not slow and not services' $(ARGS)

test-gpu:
	TESTS_DEVICE=cuda $(GPU_PYTHON) -m pytest -m 'not slow and not services' $(GPU_TESTS) $(ARGS)

# The same on the CPU, and with its counts, the layouts and the GPU benchmark's rehearsal.
# `test-full` adds four ranks, and the methods on every family.
PRETEND_CASES = not (test_layouts and slow) and not (test_methods and -one-rank-)
test-full: PRETEND_CASES =
test-pretend-gpu: setup
	TESTS_DEVICE=cuda $(BIN)/python -m tests.pretend_gpu $(BIN)/pytest -m 'not services' -k '$(PRETEND_CASES)' $(GPU_TESTS) \
	  $(addprefix tests/actors/trainer/test_,trainer.py checkpoint.py memory_checkpoint.py layouts.py methods.py) $(ARGS)

# A drill for each failure in docs/restarts.md, and resuming a run of the released version. It needs root, to fill a disk.
test-drills: setup
	$(BIN)/pytest -m drill tests/end_to_end $(ARGS)

# Real SGLang, Slurm, trackers, Jupyter and Chromium, and a sweep. It needs root, and the Debian packages in .ci/run.
test-services: setup $(SGLANG_VENV)/.installed test-environments
	$(BIN)/pytest -m 'services and not slow' --ignore tests/tandem/environments $(ARGS)

# Real verifiers, OpenEnv and reasoning-gym, whose pins conflict with the main venv's.
test-environments: $(ENVIRONMENTS_VENV)/.installed
	$(ENVIRONMENTS_VENV)/bin/python -m pytest tests/tandem/environments

# The trainer on Python 3.12 with megatron-core 0.21. It needs micromamba.
test-newest: $(NEWEST_VENV)/.installed
	$(NEWEST_VENV)/bin/python -m pytest tests/actors/weights/test_convert.py tests/actors/trainer/patches \
	  $(addprefix tests/actors/trainer/test_,trainer.py checkpoint.py layouts.py)

test-full: setup $(SGLANG_VENV)/.installed test-environments test-newest test-pretend-gpu
	$(BIN)/pytest --ignore tests/tandem/environments $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: setup
	$(BIN)/python -m benchmarks.step_time $(ARGS)

benchmark-gpu:
	$(GPU_PYTHON) -m benchmarks.gpu $(ARGS)

benchmark-learning: setup
	$(BIN)/python -m benchmarks.learning $(ARGS)

benchmark-scale: setup
	$(BIN)/python -m benchmarks.scale $(ARGS)

benchmark-memory: setup
	$(BIN)/python -m benchmarks.batch_memory

benchmark-restart: setup
	$(BIN)/python -m benchmarks.restart_time $(ARGS)

benchmark-crash: setup
	$(BIN)/python -m benchmarks.crash_cost $(ARGS)

benchmark-long-run: setup
	$(BIN)/python -m benchmarks.long_run $(ARGS)

benchmark-sync: setup
	$(BIN)/python -m benchmarks.sync_cost $(ARGS)

benchmark-delta: setup
	$(BIN)/python -m benchmarks.delta_sync $(ARGS)

benchmark-models: setup
	$(BIN)/python -m benchmarks.conversion
	$(BIN)/python -m benchmarks.trainer_memory

benchmark-data: setup
	$(BIN)/python -m benchmarks.large_file

benchmark-agents: setup
	$(BIN)/python -m benchmarks.agents $(ARGS)

benchmark-lora: setup
	$(BIN)/python -m benchmarks.lora_size
	$(BIN)/python -m benchmarks.step_time --lora 16 --shapes short --steps 7 $(ARGS)

benchmark-dpo: setup
	$(BIN)/python -m benchmarks.dpo_time $(ARGS)

benchmark-state: setup
	$(BIN)/python -m benchmarks.shared_state $(ARGS)

benchmark-entropy: setup
	$(BIN)/python -m benchmarks.entropy_cost $(ARGS)

benchmark-report: setup
	$(BIN)/python -m benchmarks.report_time $(ARGS)

soak: setup
	$(BIN)/python -m benchmarks.soak $(ARGS)
