#!/usr/bin/env bash
# Adds DLSlime and Mooncake to .venv, and installs the Debian packages that they and the Soft-RoCE
# guest need. Run it after setup-vllm.sh.
set -euo pipefail
cd "$(dirname "$0")/.."

echo "Installing DLSlime and Mooncake..."
.venv/bin/uv pip install --quiet --python .venv --editable ".[rdma,mooncake]"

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
