# `make demo` and `make test` do all set-up, in a virtual environment of their own.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The release that the tests run on. Set TORCH=torch to take the newest.
TORCH ?= torch==2.13.0

LOWEST_VENV ?= .venv-lowest
run_tests = OMP_NUM_THREADS=1 $(1)/bin/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

.PHONY: demo test test-quick test-lowest lint

demo: $(VENV)/.installed
	mkdir -p runs
	cd runs && "$(abspath $(BIN))/python" ../examples/write_countries_csv.py
	$(BIN)/cabkgc complete runs/facts.csv --output runs/missing.xlsx --overwrite
	@echo "The best answer to each of these is a fact that was left out of the file:"
	$(BIN)/cabkgc predict runs/facts.csv --queries examples/countries_queries.tsv --top-k 1 --explain

test: $(VENV)/.installed-dev
	$(call run_tests,$(VENV))

test-quick: $(VENV)/.installed-dev
	$(call run_tests,$(VENV)) -m "not slow and not network"

# The tests, with each lower bound in setup.cfg as an exact version.
test-lowest: $(LOWEST_VENV)/.installed-lowest
	$(call run_tests,$(LOWEST_VENV))

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/.installed: setup.cfg
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet "$(TORCH)"
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

$(LOWEST_VENV)/.installed-lowest: setup.cfg
	$(PYTHON) -m venv $(@D)
	sed -nE 's/^ +([A-Za-z0-9_.-]+)>=([0-9.]+).*/\1==\2/p' setup.cfg > $(@D)/constraints.txt
	$(@D)/bin/pip install --quiet --constraint $(@D)/constraints.txt --editable ".[dev]"
	touch $@
