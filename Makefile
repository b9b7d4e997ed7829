BIN := .venv/bin
OUTER_PATH := $(PATH)
export PATH := $(CURDIR)/$(BIN):$(PATH)
# Engines start several times faster from cached bytecode.
unexport PYTHONDONTWRITEBYTECODE
MAKEFLAGS += --no-print-directory

.PHONY: setup demo lint bench gpu-check soak test test-quick test-core test-engine test-rig test-sglang \
	test-sglang-rig test-rdma test-pythons test-install test-storm

setup: .venv/.ready .venv/.network-ready .venv/.dynamo-ready .venv-lmcache/.ready .venv-vllm35/.ready \
	.venv-router/.ready .venv-torchvision/.ready

demo: .venv/.ready
	$(BIN)/python -m scripts.demo

lint: .venv/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: setup .venv-sglang/.ready .venv-aiperf/.ready
	$(BIN)/python -m benchmarks $(ONLY)

# It needs the machine's own CUDA or ROCm build of torch, and .venv has the CPU build.
gpu-check: PATH := $(OUTER_PATH)
gpu-check: PYTHON ?= python3
gpu-check:
	@site=$$(mktemp -d) && trap 'rm -rf "$$site"' EXIT && \
	for wheel in $(if $(WHEELS),"$(WHEELS)"/*.whl); do \
		$(PYTHON) -m zipfile -e "$$wheel" "$$site" || exit; \
	done && \
	PYTHONPATH="$(CURDIR):$$site$${PYTHONPATH:+:$$PYTHONPATH}" \
		$(PYTHON) -m vllm_kvplug doctor --gpu --report "$(or $(REPORT),kvplug-gpu.json)"

soak: setup
	$(BIN)/python -m tests.soak.run

test: export OMP_WAIT_POLICY = PASSIVE
test: setup
	@echo "Running every test: about 30 minutes. For the inner loop, use make test-quick."
	$(MAKE) --jobs=2 --output-sync=target IN_LANES=1 test-sglang test-pythons

# A lane for each core: one engine at a time, beside the rest. A target prints when it ends.
ifdef IN_LANES
test-sglang: | test-engine
test-core: | .venv-sglang/.ready
test-rig: | test-core
test-sglang-rig: | test-rig
test-rdma: | test-sglang-rig
test-pythons: | test-rdma
endif

# Merely collecting the engines' folders imports vLLM, which takes 10 seconds.
test-quick: setup
	$(BIN)/pytest -m "not (slow or engine or rig or sglang or rdma or gpu)" \
		--ignore tests/engine --ignore tests/rig --ignore tests/sglang

test-core: setup
	$(BIN)/pytest -m "not (engine or rig or sglang or rdma or install)"

test-engine: setup
	$(BIN)/pytest tests/engine

test-rig: .venv/.ready .venv/.dynamo-ready .venv-lmcache/.ready .venv-vllm35/.ready
	$(BIN)/pytest tests/rig -m rig
	PYTHONPATH=.venv-vllm35 $(BIN)/pytest tests/rig -m rig

test-storm: .venv/.ready .venv-vllm35/.ready
	$(BIN)/python -m tests.support.rig.workload 10000
	PYTHONPATH=.venv-vllm35 $(BIN)/python -m tests.support.rig.workload 10000

test-sglang: setup .venv-sglang/.ready
	$(BIN)/pytest tests/sglang

test-sglang-rig: .venv-lmcache/.ready .venv-sglang/.ready
	PATH="$(CURDIR)/.venv-sglang/bin:$$PATH" NUMBA_CACHE_DIR="$(CURDIR)/.venv-sglang/numba-cache" \
		.venv-sglang/bin/pytest tests/sglang/in_process

test-rdma: setup
	scripts/test-rdma.sh

test-pythons: .venv/.ready
	scripts/test-pythons.sh

test-install: .venv/.ready
	$(BIN)/pytest tests/install

.venv/.ready: pyproject.toml scripts/setup-vllm.sh
	scripts/setup-vllm.sh
	$(BIN)/uv pip install --quiet --python .venv --group dev --editable .
	touch $@

.venv/.network-ready: .venv/.ready scripts/setup-network.sh
	scripts/setup-network.sh
	touch $@

.venv/.dynamo-ready: .venv/.ready scripts/setup-dynamo.sh
	scripts/setup-dynamo.sh
	touch $@

.venv-lmcache/.ready: .venv/.ready scripts/setup-lmcache.sh
	scripts/setup-lmcache.sh
	touch $@

.venv-vllm35/.ready: .venv/.ready scripts/setup-vllm35.sh
	scripts/setup-vllm35.sh
	touch $@

.venv-torchvision/.ready: scripts/setup-torchvision.sh | .venv/.ready
	scripts/setup-torchvision.sh
	touch $@

.venv-router/.ready: scripts/setup-router.sh | .venv/.ready
	scripts/setup-router.sh
	touch $@

.venv-aiperf/.ready: scripts/setup-aiperf.sh | .venv/.ready
	scripts/setup-aiperf.sh
	touch $@

.venv-sglang/.ready: pyproject.toml scripts/setup-sglang.sh tests/sglang/cpu_platform/requirements.txt
	scripts/setup-sglang.sh
	touch $@
