# Every target sets up .venv first. TORCH picks a build, as in `make test TORCH=torch==2.13.0`.
PYTHON ?= python3
TORCH ?= torch
BIN := .venv/bin
INSTALLED := .venv/installed
SURVEYED := .venv/surveyed

.PHONY: report test lab figures survey lint

report: $(INSTALLED)
	$(BIN)/kernellib report

test: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses=2 --dist=worksteal

lab: $(INSTALLED)
	$(BIN)/kernellib lab

# On the CPU, so that the figures show the stored measurements, which the docs quote.
figures: $(INSTALLED)
	CUDA_VISIBLE_DEVICES= $(BIN)/kernellib report -p figures_dir figures
	$(BIN)/python figures/photograph_stepper.py

# The field survey finds faults, for which the command exits with 1. OPTIONS replaces the default, as in
# `make survey OPTIONS="--only 'vllm-*'"`.
OPTIONS ?= --store notebooks/data/survey.json
survey: $(SURVEYED)/installed
	PYTHONPATH=$(abspath $(SURVEYED)) $(BIN)/kernellib survey field $(OPTIONS) || [ $$? -eq 1 ]

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# The pip that comes with Python shows no progress while it unpacks, which for torch takes minutes.
$(INSTALLED): pyproject.toml
	@echo "Setting up .venv. The first time, this fetches several GB and takes a few minutes."
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet 'pip>=25.1'
	$(BIN)/pip install '$(TORCH)' --editable '.[dev]'
	touch $@

$(SURVEYED)/installed: $(INSTALLED) .ci/install-survey .ci/engine-imports.txt
	rm -rf $(SURVEYED)
	PYTHON=$(BIN)/python .ci/install-survey $(SURVEYED)
	touch $@
