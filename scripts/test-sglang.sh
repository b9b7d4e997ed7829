#!/usr/bin/env bash
# Runs the tests in SGLang's environment beside those of real servers, whose starts leave a core idle.
set -uo pipefail
cd "$(dirname "$0")/.."

log=$(mktemp)
trap 'rm -f "$log"' EXIT
PATH=$PWD/.venv-sglang/bin:$PATH .venv-sglang/bin/pytest tests/sglang/in_process > "$log" 2>&1 &

status=0
.venv/bin/pytest tests/sglang || status=$?
wait $! || status=$?
cat "$log"
exit $status
