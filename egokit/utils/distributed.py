"""Sharing work between the processes of `torchrun` or `accelerate launch`.

With one process, every function here is trivial and none imports torch. With several, all of them
must make the same calls in the same order.
"""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from datetime import timedelta
from itertools import count as count_from
from pathlib import Path
from typing import cast

import numpy as np

from egokit.utils import cache
from egokit.utils.errors import log

JOIN_TIMEOUT = timedelta(seconds=30)

_is_local = ContextVar("is_local", default=False)
_join_numbers = count_from()


def _get_rank_and_size() -> tuple[int, int]:
    if _is_local.get():
        return 0, 1
    backend = sys.modules.get("torch.distributed")
    if backend and backend.is_available() and backend.is_initialized():
        return backend.get_rank(), backend.get_world_size()
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def get_rank() -> int:
    return _get_rank_and_size()[0]


def get_process_count() -> int:
    return _get_rank_and_size()[1]


def is_first_process() -> bool:
    return get_rank() == 0


@contextmanager
def use_single_process(is_enabled: bool = True) -> Iterator[None]:
    """Make the block behave as if this process were the only one."""
    token = _is_local.set(is_enabled or _is_local.get())
    try:
        yield
    finally:
        _is_local.reset(token)


def ensure_process_group() -> None:
    """Join the launcher's process group and select this rank's GPU, unless the caller has."""
    if get_process_count() == 1:
        return
    import torch

    if not torch.distributed.is_initialized():
        from accelerate import PartialState

        PartialState(cpu=not torch.cuda.is_available())


def get_local_indices(count: int) -> np.ndarray:
    """Return this process's share of `range(count)`. Shares are disjoint, and may be empty."""
    return np.arange(get_rank(), count, get_process_count())


def run_and_gather[T](compute: Callable[[], T]) -> list[T]:
    """Call `compute` in every process, and return all results in rank order.

    `compute` runs under `use_single_process`. An exception in any process is raised in all of them,
    so that none waits forever.
    """
    if (process_count := get_process_count()) == 1:
        return [compute()]
    import torch

    ensure_process_group()
    result: T | Exception
    try:
        with use_single_process():
            result = compute()
    except Exception as error:
        result = error
    results: list[object] = [None] * process_count
    torch.distributed.all_gather_object(results, result)
    for candidate in [result, *results]:  # The local exception has its traceback.
        if isinstance(candidate, Exception):
            raise candidate
    return cast("list[T]", results)


def run_on_first_process[T](compute: Callable[[], T]) -> T:
    """Call `compute` on rank 0 only, and return its result in every process."""
    is_first = is_first_process()
    return cast("T", run_and_gather(lambda: compute() if is_first else None)[0])


def interleave_shards[T](shards: Sequence[Iterable[T]]) -> list[T]:
    """Restore the order of results that were computed for `get_local_indices`."""
    lists = [list(shard) for shard in shards]
    count = sum(map(len, lists))
    return [lists[index % len(lists)][index // len(lists)] for index in range(count)]


def map_shards[T](compute: Callable[[np.ndarray], Iterable[T]], count: int) -> list[T]:
    """Return one result per index in `range(count)`, each computed by one process.

    `compute` takes this process's indices. It is not called if there are none.
    """
    indices = get_local_indices(count)
    return interleave_shards(run_and_gather(lambda: compute(indices) if len(indices) else []))


def is_collective_call(describe_call: Callable[[], object]) -> bool:
    """Whether all processes make this call within `JOIN_TIMEOUT`, with equal descriptions.

    A program may call egokit on one rank only, or with other arguments on each, where a collective
    operation would hang or mix results. So the processes meet in the key-value store first.
    """
    if (process_count := get_process_count()) == 1:
        return False
    import torch

    ensure_process_group()
    store = torch.distributed.group.WORLD.get_group_store()  # type: ignore[union-attr]
    key = f"egokit/{next(_join_numbers)}"
    if store.add(f"{key}/arrivals", 1) == process_count:
        store.compare_set(key, "", "joined")
    with suppress(RuntimeError):
        store.wait([key], JOIN_TIMEOUT)
    if store.compare_set(key, "", "expired") != b"joined":
        log.warning(
            "Not all processes called `evaluate` within %d s, so this one evaluates alone. To skip "
            "the wait, pass distributed=False.",
            JOIN_TIMEOUT.total_seconds(),
        )
        return False
    first, *others = run_and_gather(describe_call)
    return all(other == first for other in others)


def get_or_train(namespace: str, key: str, train: Callable[[Path], object]) -> Path:
    """Return a resumable cache entry that all processes build together. Rank 0 holds its lock."""

    def run_training(directory: Path) -> None:
        run_on_first_process(lambda: "train")
        train(directory)

    if is_first_process():
        cache.get_or_build(namespace, key, run_training, resumes=True)
        run_on_first_process(lambda: "done")
    else:
        while run_on_first_process(str) == "train":
            train(cache.get_entry_path(namespace, key))
    return cache.get_entry_path(namespace, key)
