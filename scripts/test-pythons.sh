#!/usr/bin/env bash
# Installs kvplug with no engine on each Python that it supports, and runs the pool and the
# commands there. An interpreter comes from conda-forge, or else from uv.
set -euo pipefail
cd "$(dirname "$0")/.."

for version in ${PYTHONS:-3.11 3.12 3.13}; do
  venv=$PWD/.venv-python$version
  if [ ! -x "$venv/bin/python" ]; then
    if command -v micromamba > /dev/null; then
      micromamba create --quiet --yes --prefix "$venv" --channel conda-forge "python=$version"
    else
      .venv/bin/uv venv --quiet --python "$version" "$venv"
    fi
  fi
  .venv/bin/uv pip install --quiet --python "$venv/bin/python" --editable . pytest pytest-timeout
  "$venv/bin/python" --version
  "$venv/bin/python" -m pytest --quiet -p no:cacheprovider tests/cli/test_session.py
done
