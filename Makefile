PYTHON ?= python3
BIN := .venv/bin
# A test's engine uses one core. On a GPU, two engines would compete for its memory.
JOBS ?= $(if $(shell command -v nvidia-smi),0,2)

# Without cached bytecode, every process compiles vLLM and torch from source again.
unexport PYTHONDONTWRITEBYTECODE
export VLLM_NO_USAGE_STATS := 1
export VLLM_HOST_IP ?= 127.0.0.1
# torch looks for ninja on the path.
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: help setup demo test test-fast lint format docs notebooks matrix sweep test-long bench check-install pins

help: ## List these targets
	@sed -n 's/^\([a-z-]*\):.*## /make \1\t/p' Makefile | expand -t 21

setup: ## Make .venv, or bring it up to date
	@$(PYTHON) scripts/setup_venv.py

demo: setup ## Capture a real MoE into out/ (ARGS="--model NAME")
	$(BIN)/python examples/quickstart.py $(ARGS)

test: setup ## Run the tests (ARGS="tests/store -x")
	$(BIN)/python -m pytest -n $(JOBS) --dist loadgroup --no-loadscope-reorder $(ARGS)

FAST := not (starts_engine or browser or hub)

# With a process on each core, the idle threads of torch and numpy would only spin.
test-fast: setup ## Run the tests that need no engine, browser or hub model
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist loadgroup -m "$(FAST)" $(ARGS)

lint: setup ## Check style, types and the order of imports
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: setup ## Fix what ruff can
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

docs: setup ## Build the site into out/site
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build

notebooks: setup ## Run the notebooks on their real models, and save their outputs (ARGS="05 13")
	$(BIN)/python -m scripts.run_notebooks $(ARGS)

matrix: setup ## Measure the support matrix on real engines, and without ARGS the sweep too
	$(BIN)/python -m tests.matrix $(ARGS)
	$(if $(ARGS),,$(MAKE) sweep)

sweep: setup ## Check a tiny model of each of vLLM's architectures (ARGS=--resume)
	$(BIN)/python -m tests.matrix.sweep $(ARGS)

test-long: setup ## Run the tests that make test has no time for, most of them on further servers
	$(MAKE) test ARGS="--long $(ARGS)"

bench: setup ## Time captures, and the way to disk (ARGS="--models smollm": those captures alone)
	$(BIN)/python -m benchmarks.capture $(ARGS)
	$(if $(ARGS),,$(BIN)/python -m benchmarks.way_to_disk)
	$(if $(ARGS),,$(BIN)/python -m benchmarks.shard_libraries)
	$(if $(ARGS),,$(BIN)/python -m benchmarks.server speed)
	$(if $(ARGS),,$(BIN)/python -m benchmarks.server memory)

check-install: setup ## Install as docs/install.md says, in scratch environments, and capture
	$(BIN)/python -m scripts.check_install $(ARGS)

COMPILE = $(BIN)/uv pip compile pyproject.toml --quiet --no-header --no-annotate \
	--python-version 3.11 --python-platform x86_64-manylinux_2_34 --extra notebooks --extra dev

pins: setup ## Rewrite requirements/ from pyproject.toml (ARGS=--upgrade)
	$(COMPILE) $(ARGS) --extra cpu --override requirements/cpu-overrides.txt -o requirements/cpu.txt
	$(COMPILE) $(ARGS) --extra gpu -o requirements/gpu.txt
