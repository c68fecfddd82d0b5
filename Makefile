BIN := .venv/bin
# uv finds the Python that .python-version names, among pyenv's too, or else downloads it.
PYENV_ROOT ?= $(HOME)/.pyenv
UV := .uv/bin/uv
export UV_SYSTEM_CERTS := 1
UV_VENV := PATH="$$PATH$$(printf ':%s' "$(PYENV_ROOT)"/versions/3.*/bin)" $(UV) venv --quiet --clear
PYTHON ?= python3
MARKERS ?= not slow

.PHONY: install quickstart test test-all test-lerobot test-gpu pytest lint format constraints

install: .venv/installed

# Started from another directory, where .python-version cannot select an interpreter that is not installed yet.
.uv/bin/uv:
	cd / && $(PYTHON) -m venv "$(CURDIR)/.uv"
	.uv/bin/python -m pip install --quiet --quiet uv

.venv/installed: .python-version pyproject.toml constraints.txt | .uv/bin/uv
	$(UV_VENV) --seed .venv
	$(UV) pip install --quiet --python .venv --constraint constraints.txt --editable '.[all,dev]'
	$(UV) pip install --quiet --python .venv --constraint constraints.txt --no-deps gym-pusht pymunk ogbench dm-control so101-nexus
	touch $@

# LeRobot needs an older torch, so it has its own environment.
.venv-lerobot/installed: packages/runtime/pyproject.toml packages/lerobot/pyproject.toml | .uv/bin/uv
	$(UV_VENV) --no-project --python 3.12 .venv-lerobot
	$(UV) pip install --quiet --python .venv-lerobot 'lerobot[dataset,diffusion]>=0.7.1,<0.8' \
		--editable packages/runtime --editable packages/lerobot
	touch $@

quickstart: install
	$(BIN)/deftly quickstart

test: install
	$(MAKE) --jobs 2 --no-print-directory lint pytest

test-all:
	$(MAKE) --no-print-directory test MARKERS=

test-lerobot: install .venv-lerobot/installed
	DEFTLY_LEROBOT="$(CURDIR)/.venv-lerobot" $(BIN)/pytest -m lerobot --numprocesses auto --maxprocesses 4

test-gpu: install .venv-lerobot/installed
	$(BIN)/pytest -m gpu
	$(BIN)/python -m benchmarks.performance.gpu --lerobot .venv-lerobot

pytest: install
	$(BIN)/pytest -m '$(MARKERS)' --numprocesses auto --maxprocesses 4

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: install
	$(BIN)/python scripts/write_option_types.py
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/python docs/write_api.py
	$(BIN)/python docs/write_tables.py

# Pins what is installed. Local labels such as +cpu are dropped, so that any build of a version fits.
constraints:
	$(UV) pip freeze --python .venv --exclude-editable | sed 's/+.*//' > constraints.txt
