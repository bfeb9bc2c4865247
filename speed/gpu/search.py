"""Exact top 16 of 4 million x 768, against chunked float32 `matmul` and `topk` on the device."""

import time
from collections.abc import Callable

import numpy as np
import pandas as pd
import torch

from egokit.retrieval.index import Index
from egokit.utils.devices import get_device

K, DIM, CLUSTER_COUNT = 16, 768, 2000
PEER_TILE_SIZE = 2**30  # Scores.


def time_function[T](function: Callable[[], T], repeats: int) -> tuple[float, T]:
    """Return the median seconds after a warm-up, and the result."""
    seconds = []
    for _ in range(1 + repeats):
        start = time.perf_counter()
        result = function()
        getattr(torch, get_device().type).synchronize()
        seconds.append(time.perf_counter() - start)
    return float(np.median(seconds[1:])), result


def make_clustered_vectors(count: int) -> torch.Tensor:
    torch.manual_seed(0)
    centres = torch.randn(CLUSTER_COUNT, DIM, device=get_device())
    vectors = torch.randn(count, DIM, device=centres.device)
    for batch in vectors.split(100_000):
        batch += centres[torch.randint(CLUSTER_COUNT, [len(batch)], device=centres.device)]
        batch /= batch.norm(dim=1, keepdim=True)
    return vectors


def search_plainly(queries: np.ndarray, bank: torch.Tensor) -> tuple[np.ndarray, np.ndarray]:
    device_queries, tile_rows = (
        torch.from_numpy(queries).to(bank.device),
        PEER_TILE_SIZE // len(queries),
    )
    tiles = [(device_queries @ tile.T).topk(K) for tile in bank.split(tile_rows)]
    scores, indices = torch.cat([tile.values for tile in tiles], 1).topk(K)
    rows = torch.cat([tile.indices + n * tile_rows for n, tile in enumerate(tiles)], 1)
    return scores.cpu().numpy(), rows.gather(1, indices).cpu().numpy()


def measure(is_small: bool) -> list[dict]:
    bank_size, query_count, matrix_size = (8192, 64, 256) if is_small else (4_000_000, 8192, 8192)
    queries, bank = make_clustered_vectors(query_count + bank_size).split([query_count, bank_size])
    queries = queries.cpu().numpy()
    clips = pd.DataFrame({"video_id": np.arange(bank_size) // 100})
    index = Index.build(bank.cpu().numpy(), clips, "model", "exact")
    matrix = torch.randn(matrix_size, matrix_size, device=bank.device).bfloat16()
    peak_rate = 2 * matrix_size**3 / time_function(lambda: matrix @ matrix, 10)[0]

    def compare_with_peer(batch: np.ndarray, repeats: int) -> dict:
        peer_seconds, (scores, rows) = time_function(lambda: search_plainly(batch, bank), repeats)
        seconds, hits = time_function(lambda: index.search(batch, "model", K), repeats)
        np.testing.assert_allclose(hits.score, scores.ravel(), atol=1e-5)
        rate = 2 * len(batch) * bank_size * DIM / seconds
        return {
            "job": f"Exact top {K} of {bank_size:,} x {DIM}, queries: {len(batch):,}",
            "peer": "chunked float32 matmul and topk",
            "peer_seconds": peer_seconds,
            "seconds": seconds,
            "agreement": f"scores within 1e-5, {np.mean(hits.row == rows.ravel()):.2%} of rows",
            "note": f"{rate / peak_rate:.0%} of the bfloat16 rate, {peak_rate / 1e12:.0f} TFLOP/s",
        }

    return [compare_with_peer(queries, 3), compare_with_peer(queries[:1], 20)]
