#!/usr/bin/env bash
# Builds .venv-router, with the router that the prefill and decode tests and benchmark run behind.
# It has an environment of its own so that its pins change nothing that vLLM uses.
set -euo pipefail
cd "$(dirname "$0")/.."

echo "Installing vllm-router..."
[ -x .venv-router/bin/python ] || .venv/bin/uv venv --quiet --python .venv/bin/python .venv-router
.venv/bin/uv pip install --quiet --python .venv-router vllm-router==0.1.17
