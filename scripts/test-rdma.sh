#!/usr/bin/env bash
# Runs the tests marked rdma on real verbs, in the guest of softroce.sh. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."

export PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 SOFTROCE_ENV=PYTEST_DISABLE_PLUGIN_AUTOLOAD
pytest=(.venv/bin/python -m pytest -p pytest_timeout -p no:cacheprovider tests/network/test_rdma.py)

# The guest is emulated and cannot keep bytecode, so compile what it will import here.
unset PYTHONDONTWRITEBYTECODE
.venv/bin/python -m compileall -q vllm_kvplug
.venv/bin/python -c 'import dlslime, mooncake.store, vllm_kvplug.cli.main, vllm_kvplug.daemon.service'
"${pytest[@]}" --collect-only > /dev/null

exec scripts/softroce.sh "${pytest[@]}" "$@"
