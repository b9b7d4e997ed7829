#!/usr/bin/env bash
# Unpacks torchvision into .venv-torchvision, for the test servers of models with a vision tower.
# It stays out of .venv, where Transformers would import it for every server.
set -euo pipefail
cd "$(dirname "$0")/.."

echo "Installing torchvision..."
.venv/bin/uv pip install --quiet --python .venv --no-deps --target .venv-torchvision \
  torchvision==0.28.0
cp tests/sglang/cpu_platform/sitecustomize.py .venv-torchvision
