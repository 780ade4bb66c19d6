PYTHON ?= python3
BIN := .venv/bin
FRAMEWORKS := .venv/frameworks
MAIN_JOB := plan llama3-70b --train --devices 512 --batch 512 --seq 8192
SMALL_JOB := plan llama3-8b --layers 8 --train --devices 8 --batch 32 --seq 4096 --memory 24GiB

# Packages are compiled as they are first imported, and the many processes of the tests must find that work done.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test browser lint kernels wheel benchmark experiments frameworks

demo: .venv/.core
	$(BIN)/shardsat $(MAIN_JOB)

test: lint kernels browser
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -rfEs -n 2 --dist loadgroup

# The report is tested in a real browser. Where none can be installed those tests are skipped, and under CI they fail.
browser:
	@(command -v chromium || command -v chromium-browser || command -v google-chrome) > /dev/null || \
	[ "$$(id -u)" != 0 ] || \
	(apt-get update -qq && apt-get install -y -qq chromium > /dev/null) || true

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# What a user gets: only the wheel's files and the core dependencies, far from this checkout.
wheel:
	folder=$$(mktemp -d) && trap 'rm -rf "$$folder"' EXIT && \
	git ls-files -z | xargs -0 tar -cf "$$folder/source.tar" && cd "$$folder" && \
	$(PYTHON) -m venv env && env/bin/pip wheel --quiet --no-deps source.tar && env/bin/pip install --quiet shardsat-*.whl && \
	env/bin/shardsat $(SMALL_JOB) -o plan.json && env/bin/shardsat verify plan.json && env/bin/shardsat report plan.json

# Each export goes to the real library. Their pins clash with ours, so each has a folder of its own on top of .venv.
# MODELS may name a folder of Hugging Face configs to export too.
frameworks: $(addprefix $(FRAMEWORKS)/,megatron torchtitan deepspeed)
	FRAMEWORKS=$(abspath $(FRAMEWORKS)) $(BIN)/pytest -q -rfE tests/frameworks

ADD = $(BIN)/pip install --quiet --target $@.part

$(FRAMEWORKS)/megatron: | .venv/.dev
	$(ADD) --no-deps --ignore-requires-python --python-version 3.12 --only-binary :all: megatron-core==0.21.0
	$(ADD) triton einops && mv $@.part $@

$(FRAMEWORKS)/torchtitan: | .venv/.dev
	$(ADD) --no-deps torchtitan==0.3.0 torchdata torch_checkpointing spmd_types==0.2.3
	$(ADD) 'datasets<4.8' tyro tensorboard triton einops && mv $@.part $@

$(FRAMEWORKS)/deepspeed: | .venv/.dev
	$(ADD) --no-deps --no-build-isolation deepspeed==0.20.3
	$(ADD) hjson py-cpuinfo msgpack einops ninja && mv $@.part $@

# Each benchmark and study in its quick mode, to see that it still runs.
experiments: kernels
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -rfE -n 2 tests/experiments

benchmark: kernels
	$(BIN)/python experiments/whole_job.py
	$(BIN)/python experiments/search_speed.py

# The small plans compile and cache the numba kernels, so that no later time limit pays for them.
kernels: .venv/.dev
	$(BIN)/shardsat plan llama3-8b --layers 2 --train --mesh 8x8 --seq 4096 --memory 5GiB > /dev/null
	$(BIN)/shardsat $(SMALL_JOB) > /dev/null

.venv/.core: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

# Most modules of these packages are never imported, so they are not compiled ahead.
# torch goes in first, at the tested version: left to itself, pip picks the newest CUDA build.
.venv/.dev: .venv/.core
	$(BIN)/pip install --quiet --no-compile torch==2.13.0
	$(BIN)/pip install --quiet --no-compile --editable '.[all,dev]'
	touch $@
