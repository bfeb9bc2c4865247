"""The sampling error of a score that depends on the candidates as well as on the queries.

In a ranking, a video acts both through its queries and through its candidates. The error is then
a sum over (query cluster, candidate cluster) cells, and its variance is the two-way cluster-robust
variance: that of the row and column totals, less that of the cells, which both totals contain.
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from egokit.metrics.intervals import MAX_CLUSTERS, Estimate, compute_df

# The effects are first-order, and underestimate a video whose clips outrank those of all others.
# This factor restores the level in simulation.
TWO_WAY_FACTOR = 1.05


@lru_cache(maxsize=4)
def _make_pair_sketch(cluster_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return a bucket and a random sign for each cell, equal for (a, b) and (b, a)."""
    lower, higher = np.sort(np.indices((cluster_count, cluster_count)).reshape(2, -1), 0)
    pairs = higher * (higher - 1) // 2 + lower
    signs = np.random.default_rng(0).choice([-1, 1], cluster_count**2)[pairs] * (lower < higher)
    return pairs % MAX_CLUSTERS, signs


@dataclass(frozen=True)
class Clusters:
    """The cluster index of each query and each candidate, below `count`."""

    queries: np.ndarray
    candidates: np.ndarray
    count: int

    def estimate_mean(
        self,
        values: np.ndarray,
        rows: np.ndarray,
        effects: np.ndarray,
        effect_clusters: np.ndarray,
        bounds: tuple[float, float],
    ) -> Estimate:
        """Estimate the mean of a per-query score that depends on the candidates.

        Args:
            values: The score of each query in `rows`.
            rows: Indices of the scored queries.
            effects: For each of those queries, the decrease of its score if a cluster of
                candidates is removed. A query that is then undefined falls to the mean.
            effect_clusters: The cluster of each effect, broadcastable to `effects`.
            bounds: The range of the score.
        """
        queries, mean = self.queries[rows], values.mean()
        sizes, pool_sizes = (np.bincount(x, None, self.count) for x in (queries, self.candidates))
        if not (df := min(compute_df(sizes), compute_df(pool_sizes))):
            return Estimate(mean, count=len(rows))
        cell_indices = queries[:, None] * self.count + effect_clusters
        totals = np.bincount(cell_indices.ravel(), effects.ravel(), self.count**2)
        cells = totals.reshape(self.count, -1)
        # Any removal makes a ranking easier. With a constant pool size, each row of cells must
        # add up to its queries' deviation from the mean.
        deviations = np.bincount(queries, values - mean, self.count)
        pool_fractions = pool_sizes / pool_sizes.sum()
        cells += np.outer(deviations - cells.sum(1), pool_fractions)
        # The jackknife's factor: without a large cluster, the rest of the sample is small.
        scale = 1 / (1 - np.maximum(sizes / len(rows), pool_fractions)) / len(rows)
        influence = (cells.sum(0) + deviations - cells.diagonal()) * scale * TWO_WAY_FACTOR
        buckets, signs = _make_pair_sketch(self.count)
        overlap = np.bincount(buckets, signs * cells.ravel()) / len(rows) * TWO_WAY_FACTOR
        query_influence = (
            deviations * np.sqrt(1 - 1 / np.count_nonzero(sizes)) / (len(rows) - sizes)
        )
        terms = [x.astype(np.float32) for x in (influence, overlap, query_influence)]
        return Estimate(mean, terms[0], terms[1], terms[2], df, len(rows), bounds)
