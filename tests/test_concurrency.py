import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import headtally
from headtally.concurrency import flag_sole_item
from headtally.media.synthetic import draw_crowd
from headtally.modelcard import list_shipped_models
from headtally.runtime.estimator import create_task_pool


def create_pool(workers, name="openvino"):
    return create_task_pool(SimpleNamespace(name=name, workers=workers))


@pytest.mark.parametrize(("task_count", "is_single_threaded"), [(6, False), (6, True), (3, True)])
def test_tasks_of_a_large_image_run_on_every_core(task_count, is_single_threaded):
    barrier, flags = threading.Barrier(3, timeout=10), []

    def task(single_threaded):
        barrier.wait()
        flags.append(single_threaded)

    create_pool(3).run([task] * task_count, is_single_threaded)
    assert flags == [True] * task_count


@pytest.mark.parametrize(("name", "task_count"), [("openvino", 3), ("tensorrt", 9)])
def test_few_tasks_and_gpu_tasks_run_sequentially_with_all_threads(name, task_count):
    calls = []
    create_pool(3, name).run(
        [lambda p: calls.append((p, threading.get_ident()))] * task_count, False
    )
    assert calls == [(False, threading.get_ident())] * task_count


def test_worker_exception_reaches_the_caller():
    barrier = threading.Barrier(2, timeout=10)

    def task(_):
        barrier.wait()
        if threading.current_thread() is not threading.main_thread():
            raise MemoryError

    with pytest.raises(MemoryError):
        create_pool(2).run([task] * 2, True)


def test_caller_does_not_wait_for_workers_that_are_busy():
    pool, busy, calls = create_pool(2), threading.Barrier(3, timeout=10), []

    def blocking_task(_):
        busy.wait()
        busy.wait()

    with ThreadPoolExecutor(1) as other:
        slow = other.submit(pool.run, [blocking_task] * 2, True)
        busy.wait()
        pool.run([calls.append] * 4, True)
        busy.wait()
        slow.result()
    assert len(calls) == 4


@pytest.mark.parametrize("name", list_shipped_models())
def test_density_matches_a_single_threaded_run(name, monkeypatch):
    image = draw_crowd(2600, 300)
    parallel = headtally.load(name).count(image)
    monkeypatch.setenv("HEADTALLY_THREADS", "1")
    sequential = headtally.load(name).count(image)
    assert np.abs(parallel.density - sequential.density).sum() < 0.001 * sequential.count


@pytest.mark.parametrize("items", ["", "a", "ab", "abc"])
def test_only_a_sole_item_is_flagged(items):
    assert list(flag_sole_item(items)) == [(item, len(items) == 1) for item in items]


def test_item_before_an_exception_is_not_dropped():
    flagged = flag_sole_item(map(int, ["1", "x"]))
    assert next(flagged) == (1, True)
    with pytest.raises(ValueError, match="'x'"):
        next(flagged)
