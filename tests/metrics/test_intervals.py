"""Intervals against textbook formulas, and their level in a seeded simulation."""

import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from egokit.benchmarks import declared
from egokit.metrics.intervals import (
    LEVELS,
    Estimate,
    average_seeds,
    compute_t_quantiles,
    estimate_mean,
)
from egokit.utils.errors import InputError

SIMULATION = runpy.run_path(str(Path(__file__).parents[2] / "speed/intervals.py"))


def get_limits(estimate):
    summary = estimate.summarize()
    return [summary["ci_low"], summary["ci_high"]]


@pytest.mark.parametrize("df", [1, 1.7, 4, 30, 1000])
def test_t_quantiles_equal_scipy(df):
    levels = slice(1, 130)  # Down to 5e-6.
    expected = stats.t.isf(LEVELS[levels] / 2, df)
    np.testing.assert_allclose(compute_t_quantiles(df)[levels], expected, rtol=1e-3)


def test_difference_equals_paired_t_test_over_videos():
    first, second = np.random.default_rng(0).normal(size=(2, 5))
    videos = np.repeat(list("abcde"), 40)
    difference = estimate_mean(np.repeat(first, 40), videos) - estimate_mean(
        np.repeat(second, 40), videos
    )
    expected = stats.ttest_rel(first, second)
    assert get_limits(difference) == pytest.approx(list(expected.confidence_interval()), rel=1e-4)
    assert difference.compute_p_value() == pytest.approx(expected.pvalue, rel=1e-2)


def test_seed_variance_equals_welch_interval():
    seeds = [0.30, 0.36, 0.33], [0.28, 0.35, 0.30, 0.31]
    first, second = (
        average_seeds([estimate_mean([x, x], [0, 1]) for x in values]) for values in seeds
    )
    expected = stats.ttest_ind(*seeds, equal_var=False).confidence_interval()
    assert get_limits(first - second) == pytest.approx(list(expected), rel=1e-4)


def test_interval_needs_two_videos_and_has_width_at_bound():
    assert np.isnan(get_limits(estimate_mean([0, 1], [7, 7]))).all()
    low, high = get_limits(estimate_mean(np.zeros(100), np.arange(100), (0, 1)))
    assert low == 0 and high == pytest.approx(0.038, abs=0.001)


def test_resamples_approximate_interval():
    estimate = estimate_mean(np.random.default_rng(0).normal(size=300), np.arange(300) // 10)
    percentiles = np.percentile(estimate.draw_resamples()[1:], [2.5, 97.5])
    assert np.ptp(percentiles) == pytest.approx(np.ptp(get_limits(estimate)), rel=0.1)


def test_bootstrap_keeps_percentiles_and_never_mixes():
    draws = np.append(1, np.random.default_rng(0).lognormal(size=1000))
    stored = Estimate.decode(Estimate.from_bootstrap(draws).encode())
    assert get_limits(stored) == pytest.approx(np.percentile(draws[1:], [2.5, 97.5]), rel=1e-5)
    with pytest.raises(InputError, match="Score the older predictions again"):
        stored - estimate_mean([0, 1], [0, 1])


def test_decode_rejects_truncated_text():
    with pytest.raises(ValueError, match="buffer"):
        Estimate.decode(estimate_mean(np.arange(9), np.arange(9)).encode()[:-8])


@pytest.mark.slow
@pytest.mark.parametrize("kind", SIMULATION["KINDS"])
def test_simulated_intervals_hold_level(kind):
    """Each rate has 100 trials, so the limits apply to means over metrics and scenarios."""
    for video_count in (3, 20):
        rates = pd.concat(
            SIMULATION["simulate"](kind, x, video_count, 100) for x in ("quality", "offset")
        )
        assert rates.coverage.mean() >= 0.93 and rates["false positives"].mean() <= 0.07
    assert rates.width.mean() <= 1.4 and rates["difference width"].mean() <= 1.4


@pytest.mark.slow
def test_graded_differences_allow_for_candidate_videos():
    rng, videos = np.random.default_rng(0), np.arange(400) // 40
    verbs, nouns = rng.integers(8, size=(2, 400)).tolist()
    clips = pd.DataFrame({"verbs": list(zip(verbs)), "nouns": list(zip(nouns)), "view": "ego"})
    clips = clips.assign(clip_id=clips.index.astype(str), video_id=videos.astype(str))
    clips["text"] = clips.verbs.astype(str) + clips.nouns.astype(str)
    benchmark = declared.build_graded_ranking(clips, name="toy")
    relevance = benchmark.relevance.dense()
    runs = [
        benchmark.score(
            rng.lognormal(0, 0.3, 10)[videos, None] * relevance
            + rng.normal(0, 0.3, relevance.shape)
        )
        for _ in range(60)
    ]
    p_values = [
        [(a - b).compute_p_value() for a, b in zip(run.estimates, other.estimates, strict=True)]
        for index, run in enumerate(runs)
        for other in runs[:index][-10:]
    ]
    assert (np.mean(np.less(p_values, 0.05), 0) <= 0.07).all()
