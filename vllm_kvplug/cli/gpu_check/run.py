"""Runs the parts of the GPU check, and gathers their results. It does not import torch."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import msgspec

from vllm_kvplug.client.launch import last_error
from vllm_kvplug.doctor.finding import CheckStatus, Finding, failed
from vllm_kvplug.errors import KVPlugError

PARTS = ("device", "auto", "dma", "kernel", "mapped", "staged", "plain", "pinning")
PART_COMMAND = (sys.executable, "-m", "vllm_kvplug.cli.gpu_check.parts")
POOL_SIZE = "1GiB"
TOTAL_S, PART_S = 285.0, 90.0
SEND_REPORT = "Send us the report."
_MAPPED_PAGES = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
"""Makes torch build its tensors from `cuMemMap` allocations, as vLLM's extensible cache does."""


class GpuFinding(Finding, frozen=True):
    figures: dict[str, Any] = {}  # noqa: RUF012


def run_gpu_checks() -> Iterator[Finding]:
    if find_spec("torch") is None:
        yield failed("device", "torch is not installed", "Run this in the engine's environment.")
        return
    deadline = time.monotonic() + TOTAL_S
    with tempfile.TemporaryDirectory(prefix="kvplug-") as name:
        first, *others = PARTS
        findings = list(_run_part(first, Path(name), deadline))
        yield from findings
        if any(finding.status is CheckStatus.FAILED for finding in findings):
            return
        with _pool(Path(name)):
            for part in others:
                yield from _run_part(part, Path(name), deadline)


def _run_part(part: str, folder: Path, deadline: float) -> Iterator[Finding]:
    """A part appends each result to a file, so those before a crash are kept."""
    results, timeout_s = folder / f"{part}.jsonl", min(PART_S, deadline - time.monotonic())
    results.touch()
    fault = None
    try:
        command = [*PART_COMMAND, part, str(folder / "pool.sock"), str(results)]
        env = os.environ | (_MAPPED_PAGES if part == "mapped" else {})
        ended = subprocess.run(
            command, capture_output=True, errors="replace", timeout=timeout_s, env=env
        )
        if code := ended.returncode:
            cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
            fault = f"its process ended ({cause}): {ended.stderr.strip()[-2000:]}"
    except subprocess.TimeoutExpired:
        fault = f"it did not finish in the {max(timeout_s, 0):.0f} s that it had"
    for line in results.read_bytes().split(b"\n")[:-1]:
        yield msgspec.json.decode(line, type=GpuFinding)
    if fault:
        yield failed(part, fault, SEND_REPORT)


@contextmanager
def _pool(folder: Path) -> Iterator[None]:
    flags = ["--json", "--socket", str(folder / "pool.sock"), "--pool-size", POOL_SIZE]
    command = [sys.executable, "-m", "vllm_kvplug", "serve", *flags]
    with (
        (folder / "pool.log").open("w") as log,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log) as pool,
    ):
        try:
            if not any(b"size_bytes" in line for line in pool.stdout or ()):
                reason = last_error(Path(log.name).read_text())
                raise KVPlugError(f"the check's own pool did not start: {reason}")
            yield
        finally:
            pool.kill()
