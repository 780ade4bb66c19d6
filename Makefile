PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint benchmark

demo: .venv/.core
	$(BIN)/shardsat plan llama3-8b --train --mesh dp=8,tp=8 --batch 32 --seq 4096 --memory 40GiB

test: lint
	$(BIN)/pytest -q -n 2 --dist loadgroup

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/.dev
	$(BIN)/python experiments/search_speed.py

# The small plan compiles and caches the numba kernels, so that no later time limit pays for them.
.venv/.core: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	$(BIN)/shardsat plan llama3-8b --layers 2 --train --mesh 8x8 --seq 4096 --memory 5GiB > /dev/null
	touch $@

# torch goes in first, at the tested version: left to itself, pip picks the newest CUDA build.
.venv/.dev: .venv/.core
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --editable '.[all,dev]'
	touch $@
