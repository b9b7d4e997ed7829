BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)
# Engines start several times faster from cached bytecode.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo soak test-pythons setup lint test test-quick setup-sglang test-sglang test-rdma test-rig test-storm
.NOTPARALLEL:

setup: .venv/.ready .venv-lmcache/.ready .venv/.network-ready .venv-vllm35/.ready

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

.venv-vllm35/.ready: .venv/.ready scripts/setup-vllm35.sh
	scripts/setup-vllm35.sh
	touch $@

demo: .venv/.ready
	$(BIN)/python -m scripts.demo

setup-sglang: .venv-sglang/.ready

.venv-sglang/.ready: pyproject.toml scripts/setup-sglang.sh tests/sglang/cpu_platform/requirements.txt
	scripts/setup-sglang.sh
	touch $@

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-quick: setup
	$(BIN)/pytest -m "not (slow or engine or rig or sglang or rdma or gpu)"

test: setup test-rig
	$(BIN)/pytest -m "not (rig or sglang or rdma)"

# vLLM's real scheduler over a simulated model, on 0.32 and 0.35 side by side.
test-rig: .venv/.ready .venv-vllm35/.ready
	$(BIN)/pytest -q tests/rig -m rig & \
	PYTHONPATH=.venv-vllm35 $(BIN)/pytest -q tests/rig -m rig; status=$$?; wait $$! && exit $$status

# `make test-rig` runs a short form of it.
test-storm: .venv/.ready .venv-vllm35/.ready
	$(BIN)/python -m tests.support.rig.workload 10000
	PYTHONPATH=.venv-vllm35 $(BIN)/python -m tests.support.rig.workload 10000

# The pool and the commands with no engine, on each Python that they support.
test-pythons: .venv/.ready
	scripts/test-pythons.sh

# 20 minutes. `make test` runs one minute of it.
soak: setup
	$(BIN)/python -m tests.soak.run

test-sglang: setup setup-sglang
	scripts/test-sglang.sh

test-rdma: setup
	scripts/test-rdma.sh
