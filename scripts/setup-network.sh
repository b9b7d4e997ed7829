#!/usr/bin/env bash
# Adds DLSlime, Mooncake and NIXL to .venv, and installs the Debian packages that they and the
# Soft-RoCE guest need. Run it after setup-vllm.sh.
set -euo pipefail
cd "$(dirname "$0")/.."

echo "Installing DLSlime, Mooncake and NIXL..."
# NIXL moves host memory with no GPU, so the CUDA build of torch that it asks for is left out.
# It loads the build for the major version of cuda-bindings, which torch imports.
.venv/bin/uv pip install --quiet --python .venv --no-deps nixl==1.5.2 nixl-cu13==1.5.2
.venv/bin/uv pip install --quiet --python .venv --editable ".[rdma,mooncake]"

if [ ! -x .venv-etcd/bin/etcd ] && command -v micromamba > /dev/null; then
  echo "Installing etcd, for Mooncake's high availability..."
  micromamba create --quiet --yes --prefix "$PWD/.venv-etcd" --channel conda-forge etcd
fi

packages=(libcurl4 libibverbs1 libnuma1 ibverbs-providers iproute2
  busybox-static cpio kmod qemu-system-x86)
if dpkg --status "${packages[@]}" > /dev/null 2>&1; then
  exit
elif [ "$(id -u)" = 0 ] && command -v apt-get > /dev/null; then
  echo "Installing the verbs libraries and QEMU..."
  apt-get -qq update
  DEBIAN_FRONTEND=noninteractive \
    apt-get -qq install -y --no-install-recommends "${packages[@]}" > /dev/null
else
  echo "The Mooncake and RDMA tests also need: sudo apt-get install ${packages[*]}"
fi
