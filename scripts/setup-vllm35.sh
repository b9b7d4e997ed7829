#!/usr/bin/env bash
# Unpacks the official vLLM 0.35 wheel into .venv-vllm35. With that folder on PYTHONPATH, its
# Python runs on .venv's dependencies and orjson; its CUDA kernels do not.
# tests/support/vllm35_main.py serves with it on the CPU kernels of 0.32.
set -euo pipefail
cd "$(dirname "$0")/.."

echo "Installing vLLM 0.35..."
.venv/bin/uv pip install --quiet --python .venv --no-deps --target .venv-vllm35 vllm==0.35.0 orjson
