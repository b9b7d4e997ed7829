"""Background work on the pool's event loop."""

import asyncio
import concurrent.futures
import threading
from collections.abc import Callable, Coroutine, Iterable
from typing import Any, TypeVar

T = TypeVar("T")

_tasks: set[asyncio.Task[Any]] = set()


def spawn(work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """A task that goes on even if nobody waits for it."""
    task = asyncio.create_task(work)
    _tasks.add(task)
    task.add_done_callback(_tasks.discard)
    return task


async def run_within(timeout_s: float, work: Iterable[Coroutine[Any, Any, Any]]) -> None:
    """Run all of `work` at once, and cancel what is not done in time."""
    if tasks := [spawn(one) for one in work]:
        try:
            await asyncio.wait(tasks, timeout=timeout_s)
        finally:
            for task in tasks:
                task.cancel()


def in_thread(work: Callable[[], T]) -> asyncio.Future[T]:
    """Run in a daemon thread. An executor's thread that hung would keep a stopped pool alive."""
    future: concurrent.futures.Future[T] = concurrent.futures.Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    future.set_running_or_notify_cancel()
    try:
        threading.Thread(target=run, name="tier", daemon=True).start()
    except RuntimeError as error:  # At the limit of threads.
        future.set_exception(error)
    return asyncio.wrap_future(future)
