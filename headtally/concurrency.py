"""Thread pools that keep results in order and bound the work in flight."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice, repeat
from typing import TypeVar

A = TypeVar("A")
B = TypeVar("B")

_PENDING_PER_WORKER = 3


def get_cpu_count() -> int:
    """Return the number of cores that this process may use. `HEADTALLY_THREADS` lowers it."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limit = os.environ.get("HEADTALLY_THREADS", "")
    return max(1, min(allowed or 1, int(limit)) if limit.isdecimal() else allowed or 1)


def map_ordered(
    function: Callable[[A], B], items: Iterable[A], workers: int
) -> Generator[B, None, None]:
    """Like `map` on `workers` threads, reading at most a few items per worker ahead.

    If `items` raises, the results of the items already submitted are yielded first.
    """
    pending: deque[Future[B]] = deque()
    pool, remaining = ThreadPoolExecutor(workers, "headtally"), iter(items)
    try:
        while True:
            try:
                pending.append(pool.submit(function, next(remaining)))
            except Exception as error:
                while pending:
                    yield pending.popleft().result()
                if isinstance(error, StopIteration):
                    return
                raise
            while pending and (len(pending) > _PENDING_PER_WORKER * workers or pending[0].done()):
                yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def flag_sole_item(items: Iterable[A]) -> Iterator[tuple[A, bool]]:
    """Yield each item, and whether it is the only one. If `items` raises, no item is dropped."""
    remaining, head = iter(items), []
    try:
        for item in islice(remaining, 2):
            head.append(item)
    except Exception:
        yield from zip(head, repeat(True))
        raise
    is_sole = len(head) == 1
    while head:
        yield head.pop(0), is_sole
    yield from zip(remaining, repeat(False))


class TaskPool:
    """Runs tasks on up to `thread_count` threads. All callers share the worker threads.

    The calling thread runs tasks too, so it never blocks behind another caller's tasks.
    """

    def __init__(self, thread_count: int) -> None:
        self._thread_count = thread_count
        self._executor = ThreadPoolExecutor(max(1, thread_count - 1), "headtally-task")

    def run(self, tasks: Sequence[Callable[[bool], None]], single_threaded: bool) -> None:
        """Call each task once, with the `single_threaded` value to pass to the backend."""
        # One task per core is faster, unless there are too few tasks to keep every core busy.
        single_threaded = single_threaded or len(tasks) > self._thread_count > 1
        remaining = iter(tasks)

        def run_remaining() -> None:
            try:
                for task in remaining:
                    task(single_threaded)
            finally:
                deque(remaining, 0)  # after a failure, exhaust the iterator to stop other threads

        worker_count = min(self._thread_count, len(tasks)) - 1 if single_threaded else 0
        futures = [self._executor.submit(run_remaining) for _ in range(worker_count)]
        try:
            run_remaining()
        finally:
            for started in [future for future in futures if not future.cancel()]:
                started.result()
