#!/usr/bin/env bash
# Builds .venv-sglang: SGLang on a CPU, the platform that lets it run there, pytest and kvplug.
set -euo pipefail
cd "$(dirname "$0")/.."

# SGLang compiles its page hash on first use.
if ! echo '#include <openssl/sha.h>' | g++ -fsyntax-only -x c++ - 2>/dev/null; then
  echo "SGLang needs g++ and OpenSSL's headers: apt-get install g++ libssl-dev" >&2
  exit 1
fi

venv=.venv-sglang
platform=tests/sglang/cpu_platform
[ -x $venv/bin/python ] || "${PYTHON:-python3}" -m venv $venv
uv_install() { $venv/bin/uv pip install --quiet --python $venv "$@"; }

echo "Installing torch and SGLang for the CPU (about 3 GB)..."
$venv/bin/python -m pip --quiet install uv torch==2.13.0
uv_install --no-deps --requirements $platform/requirements.txt --editable $platform

echo "Installing kvplug and pytest..."
uv_install --constraints $platform/requirements.txt numba==0.65.1 pytest pytest-timeout --editable .

echo "Compiling SGLang's page hash..."
PATH=$PWD/$venv/bin:$PATH $venv/bin/python -c \
  'from sglang.srt.mem_cache.cpp_utils.native_hash import ensure_native_hash; ensure_native_hash()'
