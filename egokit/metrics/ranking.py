"""Recall, rank and multiple-choice accuracy, each expected over all orders of tied candidates."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from egokit.metrics.arrays import (
    Array,
    ScoreRows,
    copy_as_floats,
    get_accelerator,
    get_array_module,
    map_blocks,
    take_columns,
    to_device,
)
from egokit.metrics.clusters import Clusters
from egokit.metrics.intervals import (
    LARGE_DF,
    LEVEL_95,
    Estimate,
    add_variance,
    average_estimates,
    compute_t_quantiles,
)

RECALL_CUTOFFS = {"R@1": 1, "R@5": 5, "R@10": 10}
RANK_METRICS = [*RECALL_CUTOFFS, "mean recall", "median rank", "mean rank"]
TOP_COUNT = 5


def find_top_candidates(block: Array) -> tuple[Array, Array]:
    """Return each row's best columns, and how many tie for first. Overwrites those scores."""
    module = get_array_module(block)
    tie_counts = (block == module.amax(block, 1)[:, None]).sum(1, dtype=module.int32)
    rows, columns = to_device(np.arange(len(block)), get_accelerator(block)), []
    for _ in range(min(TOP_COUNT, block.shape[1])):
        columns.append(block.argmax(1))
        block[rows, columns[-1]] = -np.inf
    return module.stack(columns, 1), tie_counts


def compute_recall(table: pd.DataFrame, k: int) -> np.ndarray:
    """Return each query's probability of a hit in the top `k`, from `above`, `tied` and `hits`."""
    above, tied, hits = (table[name].to_numpy(int) for name in ("above", "tied", "hits"))
    slot_counts = np.clip(k - above, 0, tied)
    miss_probability = np.ones(len(table))
    for slot in range(slot_counts.max(initial=0)):
        slot_miss = np.maximum(tied - hits - slot, 0) / np.maximum(tied - slot, 1)
        miss_probability *= np.where(slot < slot_counts, slot_miss, 1)
    return 1 - miss_probability


@dataclass(frozen=True)
class RankStatistics:
    """The position of each query's best relevant candidate.

    Attributes:
        table: `above` candidates score higher and `tied` score the same, `hits` of them relevant.
            `rank` is the expected rank of the first hit, or NaN if nothing is relevant.
        top: The indices of each query's best candidates.
        ablated_ranks: Each query's rank without each cluster of candidates, or NaN if that
            cluster has all its relevant candidates.
        is_censored: Whether only a lower limit of each rank is known, as in a truncated list.
    """

    table: pd.DataFrame
    top: np.ndarray
    ablated_ranks: np.ndarray
    clusters: Clusters
    is_censored: np.ndarray | None = None

    def estimate_metrics(self, rows: np.ndarray) -> dict[str, Estimate]:
        rows = rows[self.table.hits.to_numpy()[rows] > 0]
        if not len(rows):
            return dict.fromkeys(RANK_METRICS, Estimate(np.nan))
        table, ablated_ranks = self.table.iloc[rows], self.ablated_ranks[rows]
        ranks, columns = table["rank"].to_numpy(), np.unique(self.clusters.candidates)
        undefined = np.nonzero(np.isnan(ablated_ranks))
        rank_bounds = (1, len(self.clusters.candidates))

        def estimate_mean(
            values: np.ndarray,
            score_ranks: Callable[[np.ndarray], np.ndarray],
            bounds: tuple[float, float] = (0, 1),
        ) -> Estimate:
            effects = np.subtract(
                score_ranks(ranks)[:, None], score_ranks(ablated_ranks), dtype=float
            )
            effects[undefined] = (values - values.mean())[undefined[0]]
            return self.clusters.estimate_mean(values, rows, effects, columns, bounds)

        recalls = [
            estimate_mean(compute_recall(table, k), np.float32(k).__ge__)
            for k in RECALL_CUTOFFS.values()
        ]
        median = np.median(ranks)
        fraction = estimate_mean(1.0 * (ranks <= median), median.__ge__)
        median_rank = replace(estimate_median(ranks, fraction), bounds=rank_bounds)
        mean_rank = estimate_mean(ranks, np.asarray, rank_bounds)
        if self.is_censored is not None and self.is_censored[rows].any():
            mean_rank = Estimate(np.nan, count=len(rows))
            if self.is_censored[rows].mean() >= 0.5:
                median_rank = mean_rank
        estimates = [*recalls, average_estimates(recalls), median_rank, mean_rank]
        return dict(zip(RANK_METRICS, estimates, strict=True))


def estimate_median(ranks: np.ndarray, fraction: Estimate) -> Estimate:
    """Apply Woodruff's method: scale the error of the `fraction` of ranks up to the median."""
    slope = 0.0
    if fraction.df and fraction.variance:
        margin = compute_t_quantiles(fraction.df)[LEVEL_95] * np.sqrt(fraction.variance)
        slope = np.ptp(np.quantile(ranks, np.clip([0.5 - margin, 0.5 + margin], 0, 1))) / 2 / margin
    median = replace(fraction * float(-slope), value=np.median(ranks), count=len(ranks))
    # Ranks are discrete, so the median can jump by 1 however small the error of the fraction is.
    return add_variance(median, 0.25 if slope else 0, LARGE_DF)


def compute_rank_statistics(
    scores: ScoreRows, query_labels: np.ndarray, candidate_labels: np.ndarray, clusters: Clusters
) -> RankStatistics:
    """Rank the candidates of each query. Equal labels mean relevant."""
    _, columns, sizes = np.unique(clusters.candidates, return_inverse=True, return_counts=True)
    order, cluster_ends = np.argsort(columns, kind="stable"), sizes.cumsum() - 1
    has_spanning_label = pd.Series(columns).groupby(candidate_labels).nunique().max() > 1

    def rank_block(rows: slice) -> list[Array]:
        block = copy_as_floats(scores[rows])
        module, device = get_array_module(block), get_accelerator(block)
        labels, block_columns = (to_device(x, device) for x in (candidate_labels, columns))
        is_relevant = to_device(query_labels[rows, None], device) == labels
        relevant_scores = module.where(is_relevant, block, -np.inf)
        best = module.amax(relevant_scores, 1)[:, None]
        hit_columns, is_tied = block_columns[relevant_scores.argmax(1)], block == best
        cumulative = take_columns(block > best, order).cumsum(1, dtype=module.int32)
        # The number of candidates above the best relevant one outside the first hit's cluster.
        fallback_above = module.full_like(hit_columns, -1)
        if has_spanning_label:
            is_outside = block_columns != hit_columns[:, None]
            fallback = module.amax(module.where(is_outside, relevant_scores, -np.inf), 1)
            counts = ((block > fallback[:, None]) & is_outside).sum(1)
            fallback_above = module.where(fallback > -np.inf, counts, -1)
        tie_counts = [
            is_tied.sum(1, dtype=module.int32),
            (is_tied & is_relevant).sum(1, dtype=module.int32),
        ]
        by_cluster = take_columns(cumulative, cluster_ends)
        return [by_cluster, hit_columns, fallback_above, *tie_counts, *find_top_candidates(block)]

    cumulative, hit_columns, fallback_above, tied, hits, top, tie_counts = map_blocks(
        rank_block, len(query_labels), len(candidate_labels)
    )
    above = cumulative[:, -1]
    ranks = np.where(hits > 0, above + (tied + 1) / (hits + 1), np.nan)
    ablated_ranks = ranks[:, None] - np.diff(cumulative, prepend=0)
    fallback_ranks = np.where(fallback_above < 0, np.nan, ranks - above + fallback_above)
    ablated_ranks[np.arange(len(ranks)), hit_columns] = fallback_ranks
    table = {"tie_count": tie_counts, "above": above, "tied": tied, "hits": hits, "rank": ranks}
    return RankStatistics(pd.DataFrame(table), top, ablated_ranks, clusters)


def find_first_hits(
    scores: ScoreRows, query_labels: np.ndarray, candidate_labels: np.ndarray
) -> pd.DataFrame:
    """Return `RankStatistics.table`, for callers that need no interval."""
    clusters = Clusters(np.zeros_like(query_labels, int), np.zeros_like(candidate_labels, int), 1)
    return compute_rank_statistics(scores, query_labels, candidate_labels, clusters).table


@dataclass(frozen=True)
class ChoiceStatistics:
    """Each question's `accuracy`, and its `margin`: the answer's score less the best other score.

    `clusters.candidates` has the shape of `scores`, (questions, options).
    """

    table: pd.DataFrame
    top: np.ndarray
    scores: np.ndarray
    positive_mask: np.ndarray
    clusters: Clusters

    def estimate_metrics(self, rows: np.ndarray) -> dict[str, Estimate]:
        scores, is_answer = self.scores[rows], self.positive_mask[rows]
        option_clusters = self.clusters.candidates[rows]
        accuracy, answer_scores = self.table.accuracy.to_numpy()[rows], scores[is_answer][:, None]
        is_above = scores > answer_scores
        # Removing a cluster corrects a question if it has every option above the answer.
        is_removed = (
            option_clusters == option_clusters[np.arange(len(rows)), self.top[rows, 0], None]
        )
        is_corrected = (is_removed | ~is_above).all(1) & ~is_removed[is_answer]
        # A bare choice leaves the other options tied, so its second choice is unknown.
        gain = np.where((scores == answer_scores).sum(1) > 1, accuracy.mean(), 1) * is_corrected
        effects = is_above * (-gain / np.maximum(is_above.sum(1), 1))[:, None]
        effects[is_answer] = accuracy - accuracy.mean()
        clusters = replace(self.clusters, candidates=option_clusters[~is_answer])
        return {
            "accuracy": clusters.estimate_mean(accuracy, rows, effects, option_clusters, (0, 1))
        }


def compute_choice_statistics(
    scores: np.ndarray, positive_mask: np.ndarray, clusters: Clusters
) -> ChoiceStatistics:
    scores = np.asarray(scores, float)
    top, tie_counts = find_top_candidates(scores.copy())
    margins = scores[positive_mask] - np.where(positive_mask, -np.inf, scores).max(1)
    table = {"tie_count": tie_counts, "accuracy": (margins >= 0) / tie_counts, "margin": margins}
    return ChoiceStatistics(pd.DataFrame(table), top, scores, positive_mask, clusters)
