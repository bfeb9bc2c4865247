"""Ordered, bounded background computation in threads."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor


def count_cpus() -> int:
    """Return this process's share of the usable CPU cores, which local ranks divide evenly."""
    has_affinity = hasattr(os, "sched_getaffinity")
    core_count = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    return max(1, core_count // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def prefetch_map[T, R](
    function: Callable[[T], R],
    inputs: Iterable[T],
    thread_count: int = 1,
    buffer_size: int | None = None,
) -> Generator[R]:
    """Yield `function(item)` for each input, in order, computing later results in threads.

    An exception is raised at the position of its input. Closing the iterator cancels the calls
    that have not started.

    Args:
        function: Called in a worker thread. With one thread, calls run in input order.
        inputs: Consumed lazily, in the caller's thread.
        thread_count: Number of worker threads.
        buffer_size: Maximum number of results computed in advance. Default: `thread_count`.
    """
    pool = ThreadPoolExecutor(thread_count)
    pending: deque[Future[R]] = deque()
    try:
        for item in inputs:
            pending.append(pool.submit(function, item))
            if len(pending) > (buffer_size or thread_count):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
