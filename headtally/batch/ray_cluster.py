"""Runs `count_jobs` on the workers of a Ray cluster, and yields the rows in the same order."""

from __future__ import annotations

import json
import logging
import os
import pickle
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import numpy as np

from headtally.batch.items import Job
from headtally.batch.jobs import JobOptions, count_jobs
from headtally.concurrency import get_cpu_count
from headtally.errors import HeadtallyError, require_extra
from headtally.media.discovery import is_video
from headtally.output.rows import Row
from headtally.runtime.counter import Counter

_IMAGES_PER_TASK = 16
_MAX_TASK_RETRIES = 5


def count_on_ray(
    loader: Callable[[], Counter],
    jobs: Iterable[Job],
    options: JobOptions,
    address: str | None = None,
    gpu: bool = False,
) -> Iterator[Row]:
    """Each worker uses one core, or one GPU, and calls `loader` once. A video is one task.

    Ray restarts a worker that dies, and runs its task again.
    """
    tasks = [
        {"index": index, "jobs": pickle.dumps(task)}
        for index, task in enumerate(_group_into_tasks(jobs))
    ]
    if not tasks:
        return
    with _connect_to_ray(address) as ray:
        context = ray.data.DataContext.get_current()
        context.execution_options.preserve_order = True
        context.enable_progress_bars = False
        resource = "GPU" if gpu else "CPU"
        if not (worker_count := int(ray.cluster_resources().get(resource, 0))):
            raise HeadtallyError(f"the Ray cluster has no {resource}; start a node that has one")
        limiter = ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=-1)(_RetryLimiter)
        dataset = ray.data.from_items(tasks, override_num_blocks=len(tasks)).map_batches(
            _Worker,
            fn_constructor_args=(loader, options, gpu, limiter.remote()),
            batch_size=1,
            compute=ray.data.ActorPoolStrategy(min_size=1, max_size=min(worker_count, len(tasks))),
            num_cpus=0 if gpu else 1,
            num_gpus=int(gpu),
        )
        try:
            for batch in dataset.iter_batches(batch_size=None, prefetch_batches=0):
                for rows in batch["rows"]:
                    yield from json.loads(rows)
        except ray.exceptions.RayError as error:
            # The message is the worker's traceback, followed by Ray's own advice.
            causes = re.findall(r"^[\w.]*Error: (.+)", str(error), re.MULTILINE)
            cause = (causes or str(error).strip().splitlines())[-1]
            raise HeadtallyError(
                f"a Ray worker failed: {cause}\nEvery node needs this headtally, and the model "
                "and the files at the same paths. --resume keeps the rows so far"
            ) from error


class _RetryLimiter:
    """An actor that outlives the workers.

    Ray Data retries without limit, so a file that crashes every worker would hang the run, and
    `map_batches` accepts no `max_task_retries` from Ray 2.64 on.
    """

    def __init__(self) -> None:
        self._attempt_counts: dict[int, int] = defaultdict(int)

    def record_attempt(self, task_index: int) -> bool:
        """Return whether the task may run."""
        self._attempt_counts[task_index] += 1
        return self._attempt_counts[task_index] <= 1 + _MAX_TASK_RETRIES


class _Worker:
    def __init__(
        self, loader: Callable[[], Counter], options: JobOptions, gpu: bool, retry_limiter: Any
    ) -> None:
        if not gpu:
            os.environ["HEADTALLY_THREADS"] = "1"
        self._counter, self._options, self._retry_limiter = loader(), options, retry_limiter

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        import ray

        # The pickles are trusted: the driver created them, like all data that Ray sends here.
        jobs = [job for task in batch["jobs"] for job in pickle.loads(task)]
        if not ray.get(self._retry_limiter.record_attempt.remote(int(batch["index"][0]))):
            raise HeadtallyError(
                f"{1 + _MAX_TASK_RETRIES} workers died on the {len(jobs)} file(s) starting with "
                f"{jobs[0].source!r}"
            )
        rows = json.dumps(list(count_jobs(self._counter, jobs, self._options)))
        return {"rows": np.array([rows], object)}


def _group_into_tasks(jobs: Iterable[Job]) -> Iterator[list[Job]]:
    task: list[Job] = []
    for job in jobs:
        if task and (
            len(task) == _IMAGES_PER_TASK or is_video(job.source) or is_video(task[0].source)
        ):
            yield task
            task = []
        task.append(job)
    if task:
        yield task


@contextmanager
def _connect_to_ray(address: str | None) -> Iterator[Any]:
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ.setdefault("RAY_BACKEND_LOG_LEVEL", "fatal")  # it logs harmless events as errors
    if address is None:
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # binds to loopback, on Linux too
    else:
        os.environ.setdefault("RAY_NUM_REDIS_GET_RETRIES", "2")  # each attempt takes 30 s
    with require_extra("ray"):
        import ray
        import ray.data
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    log_options: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
    try:
        if address is None:
            # Even with the dashboard and usage statistics off, the API server queries three cloud
            # providers' metadata endpoints. No setting disables that, and the server is not needed.
            with mock.patch("ray._private.node.Node.start_api_server"):
                ray.init("local", num_cpus=get_cpu_count(), include_dashboard=False, **log_options)
        else:
            ray.init(address, **log_options)
    except Exception as error:  # Ray raises a plain Exception for a startup timeout
        message = f"cannot reach Ray at {address}" if address else "Ray did not start"
        # The address may contain credentials.
        raise HeadtallyError(re.sub(r"[^\s/]+@", "***@", f"{message}: {error}")) from error
    try:
        yield ray
    finally:
        ray.shutdown()
