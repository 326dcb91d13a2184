PYTHON ?= python3
# The release that polycone is tested on. `make TORCH=torch` takes the newest instead.
TORCH ?= torch==2.13.0
MODEL ?= ibm-granite/granite-4.0-350m
OUT ?= audit
BIN = .venv/bin

.PHONY: audit diff geometry install lint test

audit: install
	$(BIN)/polycone audit "$(MODEL)" --out "$(OUT)"

diff: install
	$(BIN)/polycone diff "$(or $(BASE),$(error set BASE))" "$(or $(CANDIDATE),$(error set CANDIDATE))" --out diff

geometry: install
	$(BIN)/polycone geometry "$(MODEL)"

test: .venv/.dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

install: .venv/.installed

.venv/.installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "polycone needs Python 3.11 or later, and %s is %d.%d. Try: make PYTHON=python3.11" % (sys.executable, sys.version_info[0], sys.version_info[1]))'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q "$(TORCH)" -e .
	touch $@

.venv/.dev: .venv/.installed
	$(BIN)/pip install -q --no-compile -e ".[dev]"
	touch $@
