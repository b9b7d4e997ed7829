#!/usr/bin/env bash
# Builds .venv-lmcache, a pool's own environment with LMCache and no engine, and installs the
# Redis and S3 servers that the storage tests start. Run it after setup-vllm.sh.
set -euo pipefail
cd "$(dirname "$0")/.."

lmcache=lmcache==0.5.7.post1
uv_install() { .venv/bin/uv pip install --quiet --python "$@"; }

echo "Installing LMCache for the CPU..."
[ -x .venv-lmcache/bin/python ] || "${PYTHON:-python3}" -m venv .venv-lmcache
.venv-lmcache/bin/python -m pip --quiet install torch==2.13.0
# LMCache asks for CUDA packages that it does not use on a CPU, so its other needs go in by name.
uv_install .venv-lmcache --no-deps "$lmcache"
.venv-lmcache/bin/python scripts/requirements_of.py lmcache | grep -Ev '^(cuda|cufile|cupy)' \
  | uv_install .venv-lmcache --requirements - --editable . boto3 valkey-glide-sync

# The same LMCache beside vLLM, for the tests' own process and the benchmarks. Its pins on numpy,
# protobuf and opentelemetry are left out, so nothing that vLLM uses changes.
uv_install .venv --no-deps "$lmcache" aiofile aiofiles awscrt caio nvtx redis sortedcontainers
uv_install .venv boto3 valkey-glide-sync

if ! command -v redis-server > /dev/null && [ "$(id -u)" = 0 ] && command -v apt-get > /dev/null
then
  echo "Installing redis-server..."
  apt-get -qq update && apt-get -qq install -y redis-server > /dev/null
fi
if [ ! -x .venv-s3/bin/minio ] && command -v micromamba > /dev/null; then
  echo "Installing MinIO, as an S3 server..."
  micromamba create --quiet --yes --prefix "$PWD/.venv-s3" --channel conda-forge minio-server
fi
