#!/usr/bin/env bash
# Builds .venv-aiperf, with the load generator that drives the chat benchmark. It has an
# environment of its own so that its pins change nothing that vLLM uses.
set -euo pipefail
cd "$(dirname "$0")/.."

echo "Installing AIPerf for the benchmarks..."
[ -x .venv-aiperf/bin/python ] || .venv/bin/uv venv --quiet --python .venv/bin/python .venv-aiperf
.venv/bin/uv pip install --quiet --python .venv-aiperf aiperf==0.13.0
