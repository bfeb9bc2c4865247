"""Block-wise access to a score matrix, which is a NumPy array or a tensor on an accelerator.

Ranking code uses only operations that NumPy and torch share. torch is never imported: a caller
that passes a tensor has imported it.
"""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Protocol

import numpy as np
import pandas as pd

from egokit.utils.prefetch import count_cpus, prefetch_map

BLOCK_CELLS = 1 << 20  # Scores that one thread ranks at once.
MAX_THREADS = 16
HOST_DEVICE_TYPES = ("cpu",)  # NumPy is faster than torch for tensors on these.

type Array = Any  # `np.ndarray` or `torch.Tensor`.


class ScoreRows(Protocol):
    """A (queries, candidates) matrix, or an object that computes slices of its rows."""

    def __getitem__(self, rows: slice, /) -> Array: ...


@dataclass(frozen=True)
class LazyRows:
    """Rows of scores that a function computes on demand."""

    compute_rows: Callable[[slice], Array]

    def __getitem__(self, rows: slice) -> Array:
        return self.compute_rows(rows)


def get_accelerator(value: object) -> object | None:
    """Return the device of a tensor outside host memory, and None for any other value."""
    device = getattr(value, "device", None)
    return device if getattr(device, "type", None) not in (None, *HOST_DEVICE_TYPES) else None


def get_array_module(array: Array) -> ModuleType:
    return np if isinstance(array, np.ndarray) else sys.modules["torch"]


def to_device(array: np.ndarray, device: object | None) -> Array:
    return array if device is None else sys.modules["torch"].tensor(array, device=device)


def to_numpy(array: Array) -> np.ndarray:
    return array if isinstance(array, np.ndarray) else np.asarray(array.cpu())


def take_columns(block: Array, columns: np.ndarray) -> Array:
    if isinstance(block, np.ndarray):
        return block.take(columns, 1)  # Several times faster than indexing.
    return block[:, to_device(columns, block.device)]


def multiply_lazily(queries: np.ndarray, candidates: np.ndarray, device: object) -> LazyRows:
    """Return the rows of `queries @ candidates.T`, computed on `device`.

    Each distinct candidate is multiplied once, because rounding would break true ties at random.
    """
    columns, _ = pd.factorize(np.array([row.tobytes() for row in candidates], object))
    distinct = candidates[np.unique(columns, return_index=True)[1]]
    queries, distinct = to_device(queries, device), to_device(distinct, device)
    if getattr(queries, "is_cuda", False):  # Unlike float32, float64 ignores TF32 settings.
        queries, distinct = queries.double(), distinct.double()
    return LazyRows(lambda rows: take_columns(queries[rows] @ distinct.T, columns))


def copy_as_floats(block: Array) -> Array:
    """Return a C-contiguous copy, as float32 if that is exact and as float64 otherwise."""
    module = get_array_module(block)
    dtype = (
        module.float32 if block.itemsize < 4 or block.dtype == module.float32 else module.float64
    )
    if module is not np:
        return block.to(dtype, memory_format=module.contiguous_format, copy=True)
    # Columns of a large matrix transpose much faster after they are gathered.
    return np.array(block if block.flags.c_contiguous else block.copy("K"), dtype, order="C")


def map_blocks(
    compute_block: Callable[[slice], Sequence[Array]], query_count: int, candidate_count: int
) -> list[np.ndarray]:
    """Concatenate each output of `compute_block` over blocks of queries, computed in threads."""
    size = max(32, BLOCK_CELLS // candidate_count)
    blocks = [slice(start, start + size) for start in range(0, query_count, size)]

    def compute_on_host(rows: slice) -> list[np.ndarray]:
        return [to_numpy(output) for output in compute_block(rows)]

    if len(blocks) == 1:
        return compute_on_host(blocks[0])
    outputs = prefetch_map(compute_on_host, blocks, min(MAX_THREADS, count_cpus()), len(blocks))
    return [np.concatenate(arrays) for arrays in zip(*outputs, strict=True)]
