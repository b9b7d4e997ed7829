"""A worker's thread for one kind of job, with its own connection to the pool."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Generator
from concurrent.futures import Future
from dataclasses import dataclass, field

import torch

from vllm_kvplug.client.pool import PoolClient
from vllm_kvplug.connector.jobs import JobResult
from vllm_kvplug.errors import GeometryError, PoolError

logger = logging.getLogger(__name__)

_QUIET_S = 60.0
"""After a failure is logged, others of its type are only counted for this long."""

Slices = Generator[int, None, int]
"""A running job. It yields the bytes that it has left, and returns the bytes that it copied."""


@dataclass(eq=False)
class _QueuedJob:
    slices: Slices
    left_bytes: int
    future: Future[JobResult] = field(default_factory=Future)
    submitted_at: float = field(default_factory=time.monotonic)


class JobQueue:
    """Runs jobs in order, or with `smallest_first` lets a small job pass between two slices."""

    def __init__(self, name: str, client: PoolClient, smallest_first: bool = False) -> None:
        self._client, self._smallest_first = client, smallest_first
        self._failures = _FailureLog(name)
        self._jobs: list[_QueuedJob] = []
        self._changed = threading.Condition()
        self._is_closing = False
        self._thread = threading.Thread(target=self._run, name=f"kvplug-{name}", daemon=True)
        self._thread.start()

    def submit(self, start: Callable[[PoolClient], Slices], size_bytes: int) -> Future[JobResult]:
        job = _QueuedJob(start(self._client), size_bytes)
        job.future.set_running_or_notify_cancel()
        with self._changed:
            self._jobs.append(job)
            self._changed.notify()
        return job.future

    def shed(self, max_bytes: int, behind_s: float) -> None:
        """If the running job is `behind_s` old, fail the newest until the rest fit `max_bytes`.

        Only for a queue that runs in order, where no job but the first has started.
        """
        shed = []
        with self._changed:
            if self._jobs and time.monotonic() - self._jobs[0].submitted_at >= behind_s:
                queued_bytes = sum(job.left_bytes for job in self._jobs)
                while queued_bytes > max_bytes and len(self._jobs) > 1:
                    shed.append(self._jobs.pop())
                    queued_bytes -= shed[-1].left_bytes
        for job in shed:
            self._fail(job, PoolError("copies are falling behind, and it held too many blocks"))

    def close(self) -> None:
        """Finish every job, then disconnect."""
        with self._changed:
            self._is_closing = True
            self._changed.notify()
        self._thread.join()
        self._client.close()

    def _run(self) -> None:
        while self._run_slice():
            pass

    def _run_slice(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._jobs or self._is_closing)
            if not self._jobs:
                return False
            job = self._jobs[0]
            if self._smallest_first:
                job = min(self._jobs, key=lambda each: each.left_bytes)
        try:
            with torch.inference_mode():
                job.left_bytes = next(job.slices)
        except Exception as end:
            with self._changed:
                self._jobs.remove(job)
            if isinstance(end, StopIteration):
                job.future.set_result(
                    JobResult(True, end.value, time.monotonic() - job.submitted_at)
                )
            else:
                self._fail(job, end)
        return True

    def _fail(self, job: _QueuedJob, error: Exception) -> None:
        self._failures.note(error)
        job.future.set_result(JobResult(False, 0, time.monotonic() - job.submitted_at))


class _FailureLog:
    """Logs failed jobs at a limited rate: with the pool down, every request has some."""

    def __init__(self, job_name: str) -> None:
        self._job_name = job_name
        self._logged_at: dict[type[Exception], float] = {}
        self._unlogged: Counter[type[Exception]] = Counter()

    def note(self, error: Exception) -> None:
        kind, now = type(error), time.monotonic()
        message = f"A {self._job_name} failed: {error}"
        if kind in self._logged_at and now - self._logged_at[kind] < _QUIET_S:
            self._unlogged[kind] += 1
            logger.debug(message)
            return
        self._logged_at[kind] = now
        if unlogged := self._unlogged.pop(kind, 0):
            message += f" ({unlogged:,} more failed since the last such message)"
        if isinstance(error, PoolError | GeometryError):
            logger.warning(message)
        else:
            logger.error(message, exc_info=error)
