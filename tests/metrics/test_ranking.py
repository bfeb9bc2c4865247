"""Each metric against a naive implementation, averaged over all orders of tied items."""

from itertools import permutations

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from egokit.metrics.clusters import Clusters
from egokit.metrics.graded import compute_graded_statistics
from egokit.metrics.ranking import compute_choice_statistics, compute_recall, find_first_hits
from egokit.metrics.relevance import Relevance

SCORE = st.sampled_from([-2.5, -0.0, 0.0, 1e-30, 1.0])
CLASSES = st.frozensets(st.integers(0, 2), max_size=2).map(lambda classes: tuple(sorted(classes)))
ACTION = st.tuples(CLASSES, CLASSES)


def list_tie_orders(scores):
    all_orders = permutations(range(len(scores)))
    return [list(o) for o in all_orders if (np.diff(np.array(scores)[list(o)]) <= 0).all()]


def compute_iou(a, b):
    return len(set(a) & set(b)) / max(len(set(a) | set(b)), 1)


def compute_naive_ap(ranked):
    precision = np.cumsum(ranked) / np.arange(1, len(ranked) + 1)
    return precision[ranked == 1].mean() if (ranked == 1).any() else np.nan


def compute_naive_ndcg(ranked):
    depth = (ranked > 0).sum()
    discount = 1 / np.log2(np.arange(2, depth + 2))
    return (
        ranked[:depth] @ discount / (np.sort(ranked)[::-1][:depth] @ discount) if depth else np.nan
    )


def compute_graded_scores(scores, relevance):
    clusters = Clusters(relevance.queries % 2, relevance.candidates % 2, 2)
    return compute_graded_statistics(scores, relevance, clusters).table


def make_table(actions):
    return pd.DataFrame(actions, columns=["verbs", "nouns"])


@given(st.lists(st.tuples(SCORE, st.booleans()), min_size=1, max_size=6))
def test_recall_and_rank_average_over_tie_orders(items):
    scores, relevant = map(np.array, zip(*items, strict=True))
    actual = find_first_hits(scores[None], np.array([True]), relevant)
    if not relevant.any():
        assert np.isnan(actual["rank"][0])
        return
    ranks = np.array([relevant[order].argmax() + 1 for order in list_tie_orders(scores)])
    assert actual["rank"][0] == pytest.approx(ranks.mean())
    for k in range(1, 8):
        assert compute_recall(actual, k)[0] == pytest.approx((ranks <= k).mean())


@given(ACTION, st.lists(st.tuples(SCORE, ACTION), min_size=1, max_size=5), st.booleans())
def test_map_and_ndcg_average_over_tie_orders(query, items, is_float64):
    scores, actions = zip(*[*items, (0.0, query)], strict=True)
    truth = np.array(
        [(compute_iou(query[0], v) + compute_iou(query[1], n)) / 2 for v, n in actions]
    )
    relevance = Relevance.between(make_table([query]), make_table(actions))
    assert relevance.dense()[0] == pytest.approx(truth)
    actual = compute_graded_scores(
        np.array([scores], np.float64 if is_float64 else np.float32), relevance
    )
    for name, compute_naive in (("mAP", compute_naive_ap), ("nDCG", compute_naive_ndcg)):
        expected = np.mean([compute_naive(truth[order]) for order in list_tie_orders(scores)])
        assert actual[name][0] == pytest.approx(expected, nan_ok=True)


def test_graded_metrics_match_naive_metrics_across_blocks(monkeypatch):
    monkeypatch.setattr("egokit.metrics.arrays.BLOCK_CELLS", 1)
    rng = np.random.default_rng(0)
    actions = [
        ((int(v),), tuple(sorted({int(a), int(b)}))) for v, a, b in rng.integers(4, size=(170, 3))
    ]
    relevance = Relevance.between(make_table(actions), make_table(actions[:90]))
    # Float32 could not tell these scores apart.
    scores = 1 + 1e-10 * rng.permutation(170 * 90).reshape(170, 90) / 1000
    for matrix, graded in ((scores, relevance), (scores.T, relevance.transpose())):
        ranked = np.take_along_axis(graded.dense(), np.argsort(-matrix), 1)
        actual = compute_graded_scores(matrix, graded)
        assert actual.mAP.tolist() == pytest.approx(
            list(map(compute_naive_ap, ranked)), nan_ok=True
        )
        assert actual.nDCG.tolist() == pytest.approx(list(map(compute_naive_ndcg, ranked)))


@given(st.lists(SCORE, min_size=5, max_size=5), st.integers(0, 4))
def test_choice_accuracy_averages_over_tie_orders(scores, answer):
    expected = np.mean([order[0] == answer for order in list_tie_orders(scores)])
    statistics = compute_choice_statistics(
        np.array([scores]), np.eye(5, dtype=bool)[[answer]], None
    )
    assert statistics.table.accuracy[0] == pytest.approx(expected)
