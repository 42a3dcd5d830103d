PYTHON ?= python3
VENV ?= .venv
CONSTRAINTS ?= constraints.txt
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install -q --constraint $(CONSTRAINTS)
export PATH := $(abspath $(BIN)):$(PATH)
# huggingface_hub passes this to select(), which overflows on a very large inherited value.
export HF_HUB_ETAG_TIMEOUT := 600

.PHONY: demo test test-gpu bench-gpu lint export upgrade bench site site-tools

demo: $(VENV)/.has-hf
	$(BIN)/compactlm demo

test: lint
	$(BIN)/python .ci/fetch_models.py
	$(BIN)/python -m compileall -q fastai_compactlm
	$(BIN)/python .ci/run_notebooks.py
	$(BIN)/pytest -q -n 2 --dist loadfile

# These two install nothing and need no network. They use the project's environment if there is one, and else PYTHON's.
GPU_PYTHON := PYTHONPATH=.:$$PYTHONPATH $(firstword $(wildcard $(BIN)/python) $(PYTHON))

test-gpu:
	$(GPU_PYTHON) -m pytest -q -rs tests/gpu

bench-gpu:
	$(GPU_PYTHON) -m benchmarks $(or $(DATA),.) gpu

lint: $(VENV)/.has-dev
	$(BIN)/python .ci/check_export.py
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

export: $(VENV)/.has-dev
	$(BIN)/nbdev-export

# Test against the newest release of everything. If that passes, pin those versions.
upgrade:
	$(PYTHON) -m venv --clear .venv-latest
	touch .venv-latest/no-constraints.txt
	$(MAKE) test VENV=.venv-latest CONSTRAINTS=.venv-latest/no-constraints.txt
	.venv-latest/bin/python -m pip list --format freeze --exclude-editable --exclude pip > constraints.txt

bench: $(VENV)/.has-bench
	$(if $(DATA),,$(error Name the data directory: make bench DATA=directory. docs/benchmarks.md lists its files))
	$(BIN)/python -m benchmarks $(DATA) $(ONLY)

# nbdev-docs and nbdev-update run only on an earlier fastcore, so they get an environment of their own.
site-tools:
	$(MAKE) .venv-site/.has-dev VENV=.venv-site
	.venv-site/bin/python -m pip install -q --no-deps fastcore==2.2.49 execnb==0.3.4

site: site-tools
	.venv-site/bin/nbdev-docs

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# megatron-core is only there to check our files against; its own requirements are for GPUs.
$(VENV)/.has-%: settings.ini $(CONSTRAINTS) | $(BIN)/python
	$(INSTALL) --build-constraint $(CONSTRAINTS) -e ".[$*]"
	$(if $(filter-out hf,$*),$(INSTALL) --no-deps megatron-core)
	touch $@
