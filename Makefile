# Every target builds .venv first if it is missing or out of date.
PYTHON ?= python3
# On Linux, PyPI's torch brings several GB of CUDA libraries. For the CPU build:
#   make setup TORCH_INDEX=https://download.pytorch.org/whl/cpu
TORCH_INDEX ?=

BIN := $(CURDIR)/.venv/bin
PIP := "$(BIN)/python" -m pip install --quiet --constraint requirements.lock
export PATH := $(BIN):$(PATH)

ifneq ($(wildcard ../shared/data),)
export RECIPES_DATA ?= $(abspath ../shared/data)
endif
export ORT_DISABLE_TELEMETRY := 1
export HF_HUB_DISABLE_TELEMETRY := 1

.PHONY: setup demo lab lint check test notebooks benchmarks lock

setup: .venv/installed

# torch goes in first and alone, so that no other package chooses its build.
.venv/installed: pyproject.toml requirements.lock
	@$(PYTHON) -c 'import sys; (3, 11) <= sys.version_info < (3, 14) or sys.exit("Python 3.11 to 3.13 is needed: run make with PYTHON=python3.12, say.")'
	test -x .venv/bin/python || $(PYTHON) -m venv .venv
	$(PIP) $(if $(TORCH_INDEX),--index-url $(TORCH_INDEX)) "$$(grep '^torch==' requirements.lock)"
	$(PIP) --editable '.[dev]'
	touch $@

.venv/installed-bench: .venv/installed
	$(PIP) --editable '.[bench]'
	touch $@

demo: setup
	"$(BIN)/python" scripts/demo.py

lab: setup
	"$(BIN)/jupyter" lab notebooks

lint: setup
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	"$(BIN)/lint-imports"

check: lint
	"$(BIN)/pytest" -m "not slow"

test: lint
	"$(BIN)/pytest"

notebooks: setup
	"$(BIN)/python" scripts/refresh_notebooks.py notebooks/[0-9]*.ipynb

benchmarks: .venv/installed-bench
	"$(BIN)/python" scripts/refresh_notebooks.py notebooks/benchmarks/*.ipynb

# Needs uv. Versions already in the lock are kept; add UPGRADE=--upgrade to move them.
lock:
	uv pip compile pyproject.toml --all-extras --universal --python-version 3.11 --no-header --no-annotate \
		--quiet $(UPGRADE) --output-file requirements.lock
