# Every target sets up .venv first. TORCH picks a build, as in `make test TORCH=torch==2.13.0`.
PYTHON ?= python3
TORCH ?= torch
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: report test lab figures lint

report: $(INSTALLED)
	$(BIN)/kernellib report

test: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses=2 --dist=worksteal

lab: $(INSTALLED)
	$(BIN)/kernellib lab

# On the CPU, so that the figures show the stored measurements, which the docs quote.
figures: $(INSTALLED)
	CUDA_VISIBLE_DEVICES= $(BIN)/kernellib report -p figures_dir figures

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet '$(TORCH)' --editable '.[dev]'
	touch $@
