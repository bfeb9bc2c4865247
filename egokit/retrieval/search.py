"""Exact top-k search by inner product, in memory that does not grow with the bank.

The bank is scored one tile at a time. Where the device multiplies in bfloat16, a bfloat16 product
with a bounded error first rules out the rows that cannot be among the k best, and the remaining
rows are rescored in float32. The result is that of float32 alone.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch

from egokit.io.arrays import find_non_finite
from egokit.utils.devices import get_device, has_bfloat16, map_batches
from egokit.utils.errors import InputError

CPU_TILE_SHAPE = (2048, 4096)  # Queries and bank rows that are scored at once.
GPU_TILE_SHAPE = (8192, 262_144)
BLOCK_SIZE = 32  # Columns that share one maximum. Only blocks with a high maximum are inspected.
FIRST_TILE_ROWS = 16 * BLOCK_SIZE
# Rounding both vectors and their product to 8 bits changes it by at most this times their norms.
BFLOAT16_ERROR = 3.2 / 2**8
MAX_RESCORED_FRACTION = 1 / 16  # Above this fraction of a tile, one float32 product is cheaper.

type TensorPair = tuple[torch.Tensor, torch.Tensor]


def validate_vectors(
    vectors: np.ndarray, name: str, dim: int | None = None, first_index: int = 0
) -> None:
    """Raise `InputError` unless `vectors` is a finite (n, dim) array."""
    if vectors.ndim != 2 or vectors.shape[1] != (dim or vectors.shape[1]):
        raise InputError(f"The {name} vectors have shape {vectors.shape}, not (n, {dim or 'dim'}).")
    if position := find_non_finite(vectors):
        raise InputError(f"The {name} vector {first_index + position[0]} has NaN or infinity.")


def _copy_to_device(array: np.ndarray | torch.Tensor, device: torch.device) -> torch.Tensor:
    with warnings.catch_warnings(action="ignore"):  # A memory map is read-only.
        return torch.as_tensor(array).to(device, torch.float32)


@dataclass(frozen=True)
class DeviceBank:
    """Bank rows on a device: in float32, in the type used for screening, and their largest norm."""

    vectors: torch.Tensor
    screening_vectors: torch.Tensor
    max_norm: float

    @classmethod
    def load(
        cls, bank: np.ndarray | torch.Tensor, device: torch.device, screen: bool, start: int = 0
    ) -> DeviceBank:
        """Copy `bank` to `device`. `start` is the index of its first row, for error messages."""
        vectors = _copy_to_device(bank, device)
        max_norm = float(vectors.norm(dim=1).max())
        if not math.isfinite(max_norm):
            validate_vectors(vectors.cpu().numpy(), "bank", first_index=start)
            raise InputError("The norms of the bank's vectors overflow float32. Scale them down.")
        return cls(vectors, vectors.bfloat16() if screen else vectors, max_norm)

    @property
    def shape(self) -> torch.Size:
        return self.vectors.shape

    def __getitem__(self, rows: slice) -> DeviceBank:
        return DeviceBank(self.vectors[rows], self.screening_vectors[rows], self.max_norm)


def cache_on_gpu(bank: np.ndarray) -> np.ndarray | DeviceBank:
    """Return `bank` on the GPU if it takes at most half of the free memory, or else unchanged."""
    device = get_device()
    bytes_per_value = torch.float32.itemsize + torch.bfloat16.itemsize
    if device.type == "cuda" and 0 < bank.size * bytes_per_value < torch.cuda.mem_get_info()[0] / 2:
        return DeviceBank.load(bank, device, has_bfloat16(device))
    return bank


def _split_bank(row_count: int, k: int, first_size: int, max_size: int) -> Iterator[slice]:
    """Yield tiles that double in size, so that the large ones are screened with a threshold."""
    start = 0
    while start < row_count:
        size = max(min(max(start, first_size), max_size), math.ceil(k / BLOCK_SIZE) * BLOCK_SIZE)
        size = min(size, row_count - start)
        if size > CPU_TILE_SHAPE[1] and size - size % BLOCK_SIZE >= k:
            size -= size % BLOCK_SIZE  # Only complete blocks can be screened.
        yield slice(start, start + size)
        start += size


def _multiply(queries: torch.Tensor, tile: torch.Tensor, buffer: torch.Tensor) -> torch.Tensor:
    """Return `queries @ tile.T`, stored in `buffer` if that is large enough."""
    size = len(queries) * len(tile)
    if buffer.nbytes < size * queries.itemsize:
        return queries @ tile.T
    scores = buffer.view(queries.dtype)[:size].view(len(queries), -1)
    # NumPy's BLAS is faster on AMD CPUs, but its idle threads would slow bfloat16 products.
    if scores.is_cpu and buffer.dtype == torch.float32:
        np.matmul(queries.numpy(), tile.numpy().T, out=scores.numpy())
        return scores
    return torch.mm(queries, tile.T, out=scores)


def _find_candidates(scores: torch.Tensor, thresholds: torch.Tensor) -> TensorPair | None:
    """Return the rows and columns of the scores that reach their row's threshold, if few do."""
    if scores.shape[1] % BLOCK_SIZE:
        return None
    blocks = scores.view(len(scores), BLOCK_SIZE, -1)
    maxima = blocks.amax(1)
    rows, block_indices = (maxima >= thresholds).nonzero(as_tuple=True)
    if len(rows) > 0.95 * maxima.numel():
        return None
    matches, offsets = (blocks[rows, :, block_indices] >= thresholds[rows]).nonzero(as_tuple=True)
    if len(matches) > MAX_RESCORED_FRACTION * scores.numel():
        return None
    return rows[matches], offsets * blocks.shape[2] + block_indices[matches]


def _rescore_candidates(
    queries: torch.Tensor, tile: torch.Tensor, scores: torch.Tensor, candidates: TensorPair
) -> TensorPair:
    """Return each query's float32 candidate scores, padded with -inf, and their columns."""
    rows, columns = candidates
    row_starts = torch.searchsorted(rows, torch.arange(len(queries) + 1, device=rows.device))
    if scores.dtype == torch.float32:
        values = scores[rows, columns]
    else:
        with warnings.catch_warnings(action="ignore"):  # Sparse tensors are a beta feature.
            zeros = queries.new_zeros(len(rows))
            pattern = torch.sparse_csr_tensor(row_starts, columns, zeros, scores.shape)
        values = torch.sparse.sampled_addmm(pattern, queries, tile.T, beta=0).values()
    padded_scores = queries.new_full((len(queries), int(row_starts.diff().max())), -torch.inf)
    indices = rows, torch.arange(len(rows), device=rows.device) - row_starts[rows]
    padded_columns = torch.zeros_like(padded_scores, dtype=torch.long).index_put_(indices, columns)
    return padded_scores.index_put_(indices, values), padded_columns


def _scan_bank(
    queries: torch.Tensor,
    bank: np.ndarray | torch.Tensor | DeviceBank,
    tiles: list[slice],
    k: int,
    groups: TensorPair | None,
    screen: bool,
) -> TensorPair:
    """Return each query's k best scores and their bank rows."""
    device = queries.device
    screening_queries = queries.bfloat16() if screen else queries
    relative_errors = (BFLOAT16_ERROR if screen else 0) * queries.norm(dim=1, keepdim=True)
    best_scores = queries.new_full((len(queries), k), -torch.inf)
    best_rows = torch.zeros_like(best_scores, dtype=torch.long)
    max_tile_rows = max(rows.stop - rows.start for rows in tiles)
    buffer = screening_queries.new_empty(len(queries) * (max_tile_rows + max_tile_rows % 2))
    for rows in tiles:
        if not isinstance(tile := bank[rows], DeviceBank):
            tile = DeviceBank.load(tile, device, screen, rows.start)
        scores = _multiply(screening_queries, tile.screening_vectors, buffer)
        errors, kth_scores = relative_errors * tile.max_norm, best_scores[:, -1:]
        if rows.start == 0 and rows.stop >= 64 * k * BLOCK_SIZE and rows.stop % BLOCK_SIZE == 0:
            if groups:
                scores.masked_fill_(groups[0][:, None] == groups[1][rows], -torch.inf)
            # Without an earlier tile, the k-th largest block maximum bounds the k-th score.
            maxima = scores.view(len(scores), BLOCK_SIZE, -1).amax(1)
            kth_scores = maxima.topk(k).values[:, -1:].float() - errors
        if candidates := _find_candidates(scores, kth_scores - errors):
            scores, columns = _rescore_candidates(queries, tile.vectors, scores, candidates)
        else:
            scores = _multiply(queries, tile.vectors, buffer) if screen else scores
            columns = torch.arange(scores.shape[1], device=device).expand_as(scores)
        if groups:
            scores.masked_fill_(groups[0][:, None] == groups[1][rows][columns], -torch.inf)
        scores, indices = scores.topk(min(k, scores.shape[1]), sorted=False)
        bank_rows = columns.gather(1, indices) + rows.start
        best_scores, indices = torch.cat([best_scores, scores], 1).topk(k)
        best_rows = torch.cat([best_rows, bank_rows], 1).gather(1, indices)
    return best_scores, best_rows


def make_hit_table(scores: np.ndarray, rows: np.ndarray) -> pd.DataFrame:
    """Return the `query`, `row` and `score` of each hit, without the padding."""
    is_hit = (rows >= 0) & np.isfinite(scores)
    return pd.DataFrame(
        {"query": np.nonzero(is_hit)[0], "row": rows[is_hit], "score": scores[is_hit]}
    )


def search_top_k(
    queries: np.ndarray,
    bank: np.ndarray | torch.Tensor | DeviceBank,
    k: int,
    exclude: tuple[np.ndarray, np.ndarray] | None = None,
    screen: bool | None = None,
) -> pd.DataFrame:
    """Return the `query`, bank `row` and `score` of each query's k best rows, best first.

    Args:
        queries: A (queries, dim) array.
        bank: A (rows, dim) array, which is streamed to the device and may be a memory map, or the
            result of `cache_on_gpu`.
        k: Hits per query. A smaller bank gives all of its rows.
        exclude: A group number for each query and for each bank row. A query never gets a row of
            its own group.
        screen: Whether to screen in bfloat16, which changes only the speed. The default is to do
            so where the device supports it.
    """
    row_count, dim = bank.shape
    if k < 1 or row_count == 0 or len(queries) == 0:
        raise InputError(f"Cannot find {k} of {row_count:,} clips for {len(queries):,} queries.")
    validate_vectors(queries, "query", dim)
    device, k = get_device(), min(k, row_count)
    screen = has_bfloat16(device) if screen is None else screen
    batch_size, max_rows = CPU_TILE_SHAPE if device.type == "cpu" else GPU_TILE_SHAPE
    if isinstance(bank, DeviceBank):  # Each tile synchronises, so few queries take larger tiles.
        max_rows *= max(1, batch_size // len(queries))
        screen = bank.screening_vectors.dtype == torch.bfloat16
    first_rows = FIRST_TILE_ROWS if device.type == "cpu" else max_rows
    tiles = list(_split_bank(row_count, k, first_rows, max_rows))
    groups = [torch.tensor(numbers, device=device) for numbers in exclude or ()]

    def search_batch(batch: slice) -> list[torch.Tensor]:
        batch_groups = (groups[0][batch], groups[1]) if groups else None
        batch_queries = _copy_to_device(queries[batch], device)
        hits = _scan_bank(batch_queries, bank, tiles, k, batch_groups, screen)
        return [tensor.cpu() for tensor in hits]

    batches = map_batches(search_batch, len(queries), batch_size, "Searching")
    scores, rows = (torch.cat(tensors).numpy() for tensors in zip(*batches, strict=True))
    return make_hit_table(scores, rows)


def compute_search_recall(hits: pd.DataFrame, exact_hits: pd.DataFrame) -> float:
    """Return the fraction of `exact_hits` that an approximate search's `hits` contain."""
    return len(hits.merge(exact_hits, on=["query", "row"])) / len(exact_hits)
