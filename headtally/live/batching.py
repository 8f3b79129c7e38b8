"""One queue and one set of worker threads for every camera and client."""

from __future__ import annotations

import heapq
import itertools
import threading
from concurrent.futures import Future
from contextlib import AbstractContextManager
from typing import NamedTuple

from headtally.media.images import Source
from headtally.results import Result
from headtally.runtime.counter import Counter, CountOptions


class _Request(NamedTuple):
    """Ordered by priority, then by the unique `sequence_number`."""

    is_background: bool
    sequence_number: int
    source: Source
    keep_image: bool
    options: CountOptions | None
    counter: Counter
    future: Future[Result]


class Batcher:
    """Batches the images that are already queued, if the backend benefits from batches.

    No image waits for a batch to fill, so a single image is counted immediately.
    """

    def __init__(self, counter: Counter) -> None:
        self.counter = counter
        """It counts the requests that name no other."""
        self.worker_count = counter.backend.workers
        self._queue: list[_Request] = []  # a heap
        self._sequence = itertools.count()
        self._condition = threading.Condition()
        for _ in range(self.worker_count):
            threading.Thread(target=self._run_worker, daemon=True).start()

    def submit(
        self,
        source: Source,
        *,
        urgent: bool = False,
        keep_image: bool = False,
        options: CountOptions | None = None,
        counter: Counter | None = None,
        future: Future[Result] | None = None,
    ) -> Future[Result]:
        """Return `future`, by default a new one, which receives the result.

        Cameras are `urgent`, so that no number of uploads can delay an alert.
        """
        future = future or Future()
        with self._condition:
            order = not urgent, next(self._sequence)
            request = _Request(*order, source, keep_image, options, counter or self.counter, future)
            heapq.heappush(self._queue, request)
            self._condition.notify()
        return future

    def pause(self) -> AbstractContextManager[object]:
        """Return a context in which no batch starts, so that its submissions can share one."""
        return self._condition

    def _run_worker(self) -> None:
        while True:
            batch = self._dequeue_batch()
            self._count_batch([r for r in batch if r.future.set_running_or_notify_cancel()])

    def _dequeue_batch(self) -> list[_Request]:
        with self._condition:
            self._condition.wait_for(lambda: self._queue)
            batch = [heapq.heappop(self._queue)]
            counter = batch[0].counter
            while (
                self._queue
                and self._queue[0].counter is counter
                and len(batch) < counter.estimator.images_per_batch
            ):
                batch.append(heapq.heappop(self._queue))
        return batch

    def _count_batch(self, batch: list[_Request]) -> None:
        if not batch:
            return
        try:
            results = batch[0].counter.count_batch(
                [request.source for request in batch],
                keep_images=any(request.keep_image for request in batch),
                options=[request.options for request in batch],
            )
        except Exception as error:  # such as GPU out of memory; the next batch may succeed
            for request in batch:
                request.future.set_exception(error)
        else:
            for request, result in zip(batch, results, strict=True):
                request.future.set_result(result)
