"""What `forked_vllm` imports once, so that each server it forks need not."""

import os
import sys

from tests.support.vllm_server import ENVIRONMENT

# Read on import. One thread, since OpenMP's do not survive a fork.
os.environ.update(ENVIRONMENT, OMP_NUM_THREADS="1")

import torch
import vllm.entrypoints.cli.serve
import vllm.envs
import vllm.v1.engine.async_llm
import vllm.v1.engine.core
import vllm.v1.worker.cpu_worker
from vllm.entrypoints.cli.main import main

# With AMX, vLLM packs attention pages into tiles, and kvplug stores only whole blocks.
torch.cpu._is_amx_tile_supported = lambda: False


def serve(command, env, log_path):
    os.setsid()
    with open(log_path, "a") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
    os.environ.update(env)
    sys.argv = command
    run()


def run():
    # vLLM's own default, which its CPU platform overrides through the environment.
    vllm.envs.VLLM_WORKER_MULTIPROC_METHOD = "fork"
    main()


if __name__ == "__main__":
    run()
