"""Exact search with a GPU's tiling, on the default device, against a float64 sort."""

import numpy as np
import pandas as pd
import pytest

from egokit.retrieval import search
from egokit.retrieval.index import Index
from egokit.utils.devices import get_device

pytestmark = pytest.mark.gpu

RNG = np.random.default_rng(0)
BANK, QUERIES = (RNG.normal(size=(n, 32)).astype(np.float32) for n in (40_013, 50))
BANK[RNG.choice(len(BANK), 40)] = 3 * QUERIES[0] * RNG.uniform(1, 1.002, (40, 32))
SCORES = QUERIES.astype(np.float64) @ BANK.T


def assert_top_k(hits, scores, k):
    expected = -np.sort(-scores)[:, :k].ravel()
    np.testing.assert_allclose(scores[hits["query"], hits.row], expected, rtol=1e-5)
    np.testing.assert_allclose(hits.score, expected, rtol=1e-5)


@pytest.mark.parametrize("is_resident", [False, True])
@pytest.mark.parametrize("screen", [False, True])
@pytest.mark.parametrize("k", [1, 7, 600])
def test_search_with_large_tiles_equals_full_sort(monkeypatch, is_resident, screen, k):
    for name in ("CPU_TILE_SHAPE", "GPU_TILE_SHAPE"):
        monkeypatch.setattr(search, name, (32, 16_384))
    monkeypatch.setattr(search, "FIRST_TILE_ROWS", 16_384)
    bank = search.DeviceBank.load(BANK, get_device(), screen) if is_resident else BANK
    assert_top_k(search.search_top_k(QUERIES, bank, k, screen=screen), SCORES, k)
    groups = np.arange(len(QUERIES)), SCORES.argmax(0)  # Excludes each query's best rows.
    allowed_scores = np.where(groups[0][:, None] == groups[1], -np.inf, SCORES)
    assert_top_k(search.search_top_k(QUERIES, bank, k, groups, screen), allowed_scores, k)


def test_exact_index_stays_on_the_gpu_between_searches():
    index = Index.build(BANK, pd.DataFrame({"video_id": range(len(BANK))}), "model")
    for query_count in (1, 50):
        assert_top_k(index.search(QUERIES[:query_count], "model", 16), SCORES[:query_count], 16)
    assert isinstance(index._bank, search.DeviceBank) == (get_device().type == "cuda")
