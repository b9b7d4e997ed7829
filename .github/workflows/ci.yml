name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      - name: Lint and test
        # As root, since the set-up installs Debian packages and tests make network namespaces.
        run: sudo --preserve-env env "PATH=$PATH" .ci/run
        env:
          # PyPI's torch is the CUDA build, of which three copies would not fit on the runner.
          PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
