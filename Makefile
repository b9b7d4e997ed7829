BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)
# Engines start several times faster from cached bytecode.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo soak test-pythons setup lint test test-quick
.NOTPARALLEL:

setup: .venv/.ready .venv-lmcache/.ready .venv/.network-ready

.venv/.ready: pyproject.toml scripts/setup-vllm.sh
	scripts/setup-vllm.sh
	$(BIN)/uv pip install --quiet --python .venv --group dev --editable .
	touch $@

.venv-lmcache/.ready: .venv/.ready scripts/setup-lmcache.sh
	scripts/setup-lmcache.sh
	touch $@

.venv/.network-ready: .venv/.ready scripts/setup-network.sh
	scripts/setup-network.sh
	touch $@

demo: .venv/.ready
	$(BIN)/python -m scripts.demo

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-quick: setup
	$(BIN)/pytest -m "not (slow or engine or rig or sglang or rdma or gpu)"

test: setup
	$(BIN)/pytest -m "not (sglang or rdma)"

# The pool and the commands with no engine, on each Python that they support.
test-pythons: .venv/.ready
	scripts/test-pythons.sh

# 20 minutes. `make test` runs one minute of it.
soak: setup
	$(BIN)/python -m tests.soak.run
