#!/usr/bin/env bash
# Adds NVIDIA Dynamo to .venv, for the tests of its KV indexer and of its prefill worker's choice of
# connector. Run it after setup-vllm.sh.
set -euo pipefail
cd "$(dirname "$0")/.."

echo "Installing Dynamo..."
# Those parts need nothing that vLLM lacks, and Dynamo's pins would downgrade vLLM's pydantic.
.venv/bin/uv pip install --quiet --python .venv --no-deps ai-dynamo==1.6.1 ai-dynamo-runtime==1.6.1
