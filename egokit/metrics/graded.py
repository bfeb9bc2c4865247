"""EPIC-KITCHENS-100's mAP and nDCG, expected over all orders of tied candidates.

Neither is the textbook metric. AP averages, over the ranks whose relevance is exactly 1, the
cumulative *graded* relevance divided by the rank. nDCG has linear gain, and stops at the query's
number of candidates with any relevance.

Rows are sorted on the device that holds them. One linear scan on the CPU reduces each order.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from egokit.metrics.arrays import (
    Array,
    ScoreRows,
    copy_as_floats,
    get_array_module,
    map_blocks,
    to_numpy,
)
from egokit.metrics.clusters import Clusters
from egokit.metrics.intervals import Estimate
from egokit.metrics.ranking import TOP_COUNT
from egokit.metrics.relevance import Relevance
from egokit.utils.jit import compile_kernel

METRICS = ["mAP", "nDCG"]
COLUMN_BITS = 30


def to_ordered_float32(block: Array) -> np.ndarray:
    """Return float32 values with the same order and ties in each row."""
    block = to_numpy(copy_as_floats(block))
    return block if block.dtype == np.float32 else rank_densely(block)


def rank_densely(block: np.ndarray) -> np.ndarray:
    """Replace each value by the number of smaller distinct values in its row."""
    order = block.argsort(1)
    ordered = np.take_along_axis(block, order, 1)
    ranks = np.zeros(block.shape, np.float32)
    np.put_along_axis(ranks, order[:, 1:], (ordered[:, 1:] != ordered[:, :-1]).cumsum(1), 1)
    return ranks


@compile_kernel
def pack_keys(bits: np.ndarray, keys: np.ndarray) -> None:
    """Fill `keys` so that they sort by descending float32 score. The low bits hold the column."""
    for row in range(bits.shape[0]):
        for column in range(bits.shape[1]):
            sign = np.int64(bits[row, column]) >> 31
            score = ((np.int64(bits[row, column]) & 0x7FFFFFFF) ^ sign) - sign
            keys[row, column] = (-score << COLUMN_BITS) | column


def sort_rows(block: Array) -> tuple[np.ndarray, int]:
    """Return sorted keys and a `shift`. A key's low `shift` bits are a column, best first.

    Adjacent keys have equal high bits exactly if their scores tie.
    """
    if isinstance(block, np.ndarray):
        keys = np.empty(block.shape, np.int64)
        pack_keys(to_ordered_float32(block).view(np.int32), keys)
        keys.sort()
        return keys, COLUMN_BITS
    module = get_array_module(block)
    values, columns = copy_as_floats(block).sort(dim=1, descending=True, stable=True)
    # The parity of the tie group suffices, so two bytes per score usually leave the device.
    shift, dtype = (14, module.int16) if block.shape[1] <= 1 << 14 else (COLUMN_BITS, module.int32)
    columns[:, 1:] |= ((values[:, 1:] != values[:, :-1]).cumsum(1) & 1) << shift
    return to_numpy(columns.to(dtype)), shift


@compile_kernel
def scan_rankings(
    keys: np.ndarray,
    shift: int,
    codes: np.ndarray,
    depths: np.ndarray,
    ideal_gains: np.ndarray,
    candidates: tuple[np.ndarray, np.ndarray],
    levels: np.ndarray,
    rank_tables: tuple[np.ndarray, np.ndarray, np.ndarray],
    totals: np.ndarray,
    effects: np.ndarray,
) -> None:
    """Fill each row's `totals` (AP numerator, DCG, ties for first) and unnormalized `effects`.

    The code is scalar throughout, because numba compiles array expressions slowly.
    """
    (labels, clusters), (discounts, discount_sums, harmonic_sums) = candidates, rank_tables
    size, mask = keys.shape[1], (1 << shift) - 1
    for query in range(len(keys)):
        row, code, depth = keys[query], codes[query], depths[query]
        ap, ap_weight = effects[query, 0, 0], effects[query, 0, 1]
        dcg, dcg_weight = effects[query, 1, 0], effects[query, 1, 1]
        # By cluster: the relevance, the relevant candidates, and the candidates within `depth`.
        sums = np.zeros((3, len(ap)))
        # A candidate that enters `depth` displaces one with the mean relevance of this window.
        window_start, window_stop = depth - depth // 4 - 1, min(depth + depth // 4 + 1, size)
        # The losses are what one more candidate above all ranks so far would cost them.
        gain_before = window_gain = inverse_rank_sum = precision_loss = dcg_loss = 0.0
        start = 0
        while start < size:
            # Most candidates are irrelevant and untied, far down. Unsigned indices are faster.
            while window_stop <= start < size - 1:
                key, next_key = row[np.uint32(start)], row[np.uint32(start + 1)]
                column = np.uint32(key & mask)
                if levels[code[labels[column]]] or key >> shift == next_key >> shift:
                    break
                ap[clusters[column]] += precision_loss
                start += 1
            stop, gain, exact_count = start, 0.0, 0
            while stop < size and row[np.uint32(stop)] >> shift == row[np.uint32(start)] >> shift:
                relevance = levels[code[labels[np.uint32(row[np.uint32(stop)] & mask)]]]
                stop, gain, exact_count = stop + 1, gain + relevance, exact_count + (relevance == 1)
            tied, last = stop - start, min(stop, depth)
            precision = discount = inside = 0.0
            share = 1.0 if tied == 1 else 1 / tied
            if start == 0:
                totals[query, 2] = tied
            window_count = max(min(stop, window_stop) - max(start, window_start), 0)
            window_gain += gain * window_count * share
            if start < depth:
                inside = (last - start) * share
                discount = (discount_sums[last] - discount_sums[start]) * share
                totals[query, 1] += gain * discount
                dcg_loss += gain * share * (discounts[last] - discounts[start])
            if exact_count:
                # An exact match is equally likely at each position of its tie, and each earlier
                # position holds, on average, the mean relevance of the other tied candidates.
                other_gain = (gain - 1) / max(tied - 1, 1)
                head = gain_before + 1 - other_gain * (start + 1)
                precision = head * (harmonic_sums[stop] - harmonic_sums[start]) / tied + other_gain
                totals[query, 0] += exact_count * precision
                inverse_rank = exact_count / max((start + stop - 1) / 2, 1)
                inverse_rank_sum += inverse_rank
                precision_loss += precision * inverse_rank
            for position in range(start, stop):
                column = np.uint32(row[position] & mask)
                level, cluster = code[labels[column]], clusters[column]
                relevance = levels[level]
                ap[cluster] += precision_loss - relevance * inverse_rank_sum
                dcg_weight[cluster] += ideal_gains[query, level]
                sums[0, cluster] += relevance
                sums[1, cluster] += relevance > 0
                if relevance == 1:
                    ap[cluster] += precision
                    ap_weight[cluster] += 1
                if inside:
                    dcg[cluster] += relevance * discount - dcg_loss * inside
                    sums[2, cluster] += inside
            gain_before, start = gain_before + gain, stop
        # A candidate affects the ranks below it, whose sum is the total less the sum so far.
        displaced = (depth < size) * discounts[depth] * window_gain / (window_stop - window_start)
        for cluster in range(len(ap)):
            ap[cluster] += inverse_rank_sum * sums[0, cluster]
            dcg[cluster] += displaced * sums[1, cluster] + (dcg_loss - displaced) * sums[2, cluster]


@dataclass(frozen=True)
class GradedStatistics:
    """Each query's `mAP` and `nDCG`, which are NaN if it has nothing to retrieve.

    `effects[query, metric, :, cluster]` holds the first-order contributions of a cluster of
    candidates to the metric's numerator and denominator, both relative to the denominator.
    """

    table: pd.DataFrame
    top: np.ndarray
    effects: np.ndarray
    clusters: Clusters

    def estimate_metrics(self, rows: np.ndarray) -> dict[str, Estimate]:
        estimates, columns = {}, np.unique(self.clusters.candidates)
        for index, metric in enumerate(METRICS):
            values = self.table[metric].to_numpy()
            scored = rows[~np.isnan(values[rows])]
            estimates[metric] = Estimate(np.nan)
            if len(scored):
                weights = np.array([1, -values[scored].mean()], np.float32)
                effects = np.einsum("qkc,k->qc", self.effects[:, index], weights)[scored]
                estimates[metric] = self.clusters.estimate_mean(
                    values[scored], scored, effects, columns, (0, 1)
                )
        return estimates


def compute_graded_statistics(
    scores: ScoreRows, relevance: Relevance, clusters: Clusters, is_truncated: bool = True
) -> GradedStatistics:
    """Rank the candidates of each query. Unless `is_truncated`, nDCG covers the whole ranking."""
    cluster_indices, columns = np.unique(clusters.candidates, return_inverse=True)
    candidates = relevance.candidates.astype(np.uint32), columns.astype(np.uint16)
    ranks = np.arange(len(columns) + 1).clip(1)
    discounts = 1 / np.log2(ranks + 1)
    # Only differences of the cumulative sums are used, so their first term does not matter.
    discount_sums, harmonic_sums = discounts.cumsum(), (1 / ranks).cumsum()
    levels, counts = relevance.levels, relevance.level_counts[relevance.queries]
    cutoffs = counts.cumsum(1)
    ideal_dcg = (discount_sums[cutoffs] - discount_sums[cutoffs - counts]) @ levels
    normalizers = np.column_stack([counts @ (levels == 1), ideal_dcg])
    normalizers[normalizers == 0] = np.nan
    depths = counts @ (levels > 0) if is_truncated else cutoffs[:, -1].copy()
    # The increase of the ideal DCG from one more candidate at each level.
    steps = -np.diff(levels, append=0) * discounts[cutoffs]
    ideal_gains = steps.sum(1, keepdims=True) - steps.cumsum(1) + steps
    totals = np.zeros((len(counts), 3))
    effects = np.zeros((len(counts), 2, 2, len(cluster_indices)), np.float32)

    def rank_block(rows: slice) -> list[np.ndarray]:
        keys, shift = sort_rows(scores[rows])
        by_query = relevance.codes[relevance.queries[rows]], depths[rows], ideal_gains[rows]
        rank_tables = discounts, discount_sums, harmonic_sums
        scan_rankings(
            keys, shift, *by_query, candidates, levels, rank_tables, totals[rows], effects[rows]
        )
        effects[rows] /= normalizers[rows, :, None, None].astype(np.float32)
        return [keys[:, :TOP_COUNT] & ((1 << shift) - 1)]

    (top,) = map_blocks(rank_block, len(counts), len(columns))
    table = pd.DataFrame(totals[:, :2] / normalizers, columns=METRICS)
    return GradedStatistics(
        table.assign(tie_count=totals[:, 2].astype(int)), top, effects, clusters
    )
