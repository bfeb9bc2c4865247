"""A score with its sampling error: intervals, paired differences and p-values.

The error is a leave-one-cluster-out (jackknife) estimate. A cluster is a video, because the clips
of one video are not independent.
"""

from __future__ import annotations

import base64
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from egokit.utils.errors import InputError

RESAMPLE_COUNT = 1000
MAX_CLUSTERS = 251  # More videos share clusters. Prime, so that periodic names spread evenly.
ENCODING_VERSION = 1
LARGE_DF = 1000  # Degrees of freedom at which Student's t is practically normal.
UNBOUNDED = (-np.inf, np.inf)
# Two-sided significance levels, descending from 1 to 1e-9. Index 32 is exactly 0.05.
LEVELS = 0.05 * 20 ** (1 - np.arange(224) / 32)
LEVEL_95 = 32
ARRAY_FIELDS = ("influence", "overlap", "query_influence")
SCALAR_FIELDS = ("value", "df", "count", "extra_variance", "extra_instability", "is_bootstrap")


@lru_cache(maxsize=256)
def compute_t_quantiles(df: float) -> np.ndarray:
    """Return Student's two-sided critical value for each of `LEVELS`.

    With t = sqrt(df) / tan(angle), the density is proportional to sin(angle) ** (df - 1).
    Integrating that is much faster than importing `scipy.special`.
    """
    angles = np.pi / 2 * np.linspace(0, 1, 8193) ** 2
    density = np.sin(angles) ** (df - 1)
    tail = np.append(0, np.cumsum((density[1:] + density[:-1]) * np.diff(angles)))
    return np.asarray(np.sqrt(df) / np.tan(np.interp(LEVELS, tail / tail[-1], angles)))


@dataclass(frozen=True, eq=False)
class Estimate:
    """A score and its error terms. These are linear, so `a - b` is a paired difference.

    Attributes:
        value: The score.
        influence: Each cluster's contribution to the error. If `is_bootstrap`, the deviations of
            the resamples that egokit 0.3.0 or earlier stored.
        overlap: Contributions of pairs of clusters, which `influence` counts twice.
        query_influence: The contributions through the queries alone.
        df: Degrees of freedom of the sampling variance. 0 if there is no interval.
        count: Number of scored items.
        bounds: The range of the metric.
        extra_variance: Variance that pairing does not cancel, such as that between seeds.
        extra_instability: Sum of variance ** 2 / df over its components, for Welch's formula.
    """

    value: float
    influence: np.ndarray = field(default_factory=partial(np.empty, 0, np.float32))
    overlap: np.ndarray = field(default_factory=partial(np.empty, 0, np.float32))
    query_influence: np.ndarray = field(default_factory=partial(np.empty, 0, np.float32))
    df: float = 0
    count: float = 0
    bounds: tuple[float, float] = UNBOUNDED
    extra_variance: float = 0
    extra_instability: float = 0
    is_bootstrap: bool = False

    @classmethod
    def from_bootstrap(cls, draws: np.ndarray) -> Estimate:
        """Wrap a stored score and its bootstrap resamples, keeping their percentile interval."""
        deviations = np.asarray(draws[1:] - draws[0], np.float32)
        df = 0 if np.isnan(deviations).any() else LARGE_DF
        return cls(float(draws[0]), deviations, df=df, is_bootstrap=True)

    @property
    def method(self) -> str:
        return "bootstrap" if self.is_bootstrap else "jackknife"

    @property
    def variance(self) -> float:
        """The sampling variance. The subtraction is noisy, so it has a lower limit."""
        total, overlap, queries_only = (
            np.square(getattr(self, x), dtype=float).sum() for x in ARRAY_FIELDS
        )
        return float(max(total - overlap, min(total / 2, queries_only)))

    def __add__(self, other: Estimate) -> Estimate:
        return combine_estimates([self, other], [1, 1])

    def __sub__(self, other: Estimate) -> Estimate:
        return combine_estimates([self, other], [1, -1])

    def __mul__(self, factor: float) -> Estimate:
        return combine_estimates([self], [factor])

    def compute_margins(self, direction: float) -> np.ndarray:
        """Return the distance to the upper (`direction` > 0) or lower limit at each of `LEVELS`."""
        quantiles = compute_t_quantiles(self.df)
        error = np.sqrt(self.variance)
        if self.is_bootstrap:
            limit = np.percentile(self.influence, 97.5 if direction > 0 else 2.5)
            error = abs(limit) / quantiles[LEVEL_95]
        extra_df = self.extra_variance**2 / self.extra_instability if self.extra_instability else 1
        extra_margins = compute_t_quantiles(extra_df) * np.sqrt(self.extra_variance)
        return np.asarray(np.hypot(quantiles * error, extra_margins))

    def summarize(self) -> dict[str, float]:
        """Return `value` and its 95% interval, `ci_low` and `ci_high`, which may be NaN."""
        low = high = np.nan
        if self.df:
            below, above = (self.compute_margins(direction)[LEVEL_95] for direction in (-1, 1))
            limits = [self.value - below, self.value + above, *self._compute_wilson_limits(above)]
            low, high = np.clip([np.min(limits), np.max(limits)], *self.bounds)
        return {"value": float(self.value), "ci_low": float(low), "ci_high": float(high)}

    def _compute_wilson_limits(self, margin: float) -> list[float]:
        """A score near a bound is skewed, and one at a bound has no variance to estimate."""
        if self.bounds == UNBOUNDED:
            return []
        minimum, span = self.bounds[0], self.bounds[1] - self.bounds[0]
        fraction = np.clip((self.value - minimum) / span, 0, 1) if span else 0
        spread = fraction * (1 - fraction)
        if spread > 1e-9:
            ratio = (margin / span) ** 2 / spread
        else:
            ratio = compute_t_quantiles(self.df)[LEVEL_95] ** 2 / self.count
        radius = np.sqrt(ratio * spread + ratio**2 / 4)
        return [
            minimum + span * (fraction + ratio / 2 + r) / (1 + ratio) for r in (-radius, radius)
        ]

    def compute_p_value(self) -> float:
        """Return the two-sided p-value of a difference, which is at least 1e-9."""
        if not self.df or np.isnan(self.value):
            return np.nan
        if abs(self.value) < 1e-12:  # Rounding error.
            return 1.0
        return float(np.interp(abs(self.value), self.compute_margins(-self.value), LEVELS))

    def draw_resamples(self) -> np.ndarray:
        """Return the value and 1,000 multiplier-bootstrap resamples with a t distribution."""
        deviations = self.influence if self.df else np.full(RESAMPLE_COUNT, np.nan)
        if self.df and not self.is_bootstrap:
            chi_square = np.random.default_rng(1).chisquare(self.df, RESAMPLE_COUNT)
            shape = (RESAMPLE_COUNT, len(deviations))
            deviations = np.random.default_rng(0).normal(size=shape) @ deviations
            deviations *= np.sqrt(self.variance * self.df / chi_square) / (deviations.std() or 1)
        return np.append(self.value, np.clip(self.value + deviations, *self.bounds))

    def encode(self) -> str:
        """Serialize as base64 text of at most a few kilobytes."""
        scalars = [getattr(self, name) for name in SCALAR_FIELDS]
        arrays = [getattr(self, name) for name in ARRAY_FIELDS]
        header = np.array([ENCODING_VERSION, *map(len, arrays), *self.bounds, *scalars], "<f8")
        terms = np.concatenate(arrays, dtype="<f4")
        return base64.b64encode(header.tobytes() + terms.tobytes()).decode()

    @classmethod
    def decode(cls, text: str) -> Estimate:
        """Invert `encode`. Raises `ValueError` if `text` is damaged or has another version."""
        content = base64.b64decode(text, validate=True)
        header = np.frombuffer(content, "<f8", 6 + len(SCALAR_FIELDS))
        version, sizes, bounds, scalars = header[0], header[1:4], header[4:6], header[6:]
        if version != ENCODING_VERSION:
            raise ValueError(f"estimate version {version:g} is not {ENCODING_VERSION}")
        terms = np.frombuffer(content, "<f4", int(sizes.sum()), header.nbytes)
        values = [*np.split(terms, sizes.cumsum()[:2].astype(int)), *scalars.tolist()]
        fields = dict(zip(ARRAY_FIELDS + SCALAR_FIELDS, values, strict=True))
        return cls(bounds=tuple(bounds.tolist()), **fields)


def combine_estimates(estimates: Sequence[Estimate], weights: Sequence[float]) -> Estimate:
    """Return a weighted sum. It has an interval only if all terms have the same clusters."""
    if len({estimate.method for estimate in estimates}) > 1:
        raise InputError(
            "Bootstrap resamples from egokit 0.3.0 or earlier cannot be paired with newer results. "
            "Score the older predictions again."
        )

    def add_weighted(name: str, power: int = 1) -> np.ndarray:
        terms = zip(estimates, weights, strict=True)
        return np.sum([weight**power * np.asarray(getattr(e, name)) for e, weight in terms], 0)

    value, df = float(add_weighted("value")), min(estimate.df for estimate in estimates)
    if not df or len({(e.influence.shape, e.overlap.shape) for e in estimates}) > 1:
        return Estimate(value, is_bootstrap=estimates[0].is_bootstrap)
    return replace(
        estimates[0],
        value=value,
        df=df,
        influence=add_weighted("influence"),
        overlap=add_weighted("overlap"),
        query_influence=add_weighted("query_influence"),
        bounds=tuple(add_weighted("bounds").tolist()) if min(weights) > 0 else UNBOUNDED,
        extra_variance=float(add_weighted("extra_variance", 2)),
        extra_instability=float(add_weighted("extra_instability", 4)),
    )


def add_variance(estimate: Estimate, variance: float, df: float) -> Estimate:
    """Add an independent variance component with `df` degrees of freedom."""
    return replace(
        estimate,
        extra_variance=estimate.extra_variance + variance,
        extra_instability=estimate.extra_instability + variance**2 / df,
    )


def average_estimates(estimates: Sequence[Estimate]) -> Estimate:
    return combine_estimates(estimates, [1 / len(estimates)] * len(estimates))


def average_seeds(estimates: Sequence[Estimate]) -> Estimate:
    """Return the mean over one model's seeds, including the variance between them."""
    if (seed_count := len(estimates)) == 1:
        return estimates[0]
    variance = float(np.var([estimate.value for estimate in estimates], ddof=1))
    return add_variance(average_estimates(estimates), variance / seed_count, seed_count - 1)


def assign_clusters(groups: ArrayLike) -> np.ndarray:
    """Return a cluster index for each group name, independent of the row order."""
    return np.asarray(pd.factorize(pd.Series(groups), sort=True)[0] % MAX_CLUSTERS)


def compute_df(sizes: np.ndarray) -> float:
    """Return the degrees of freedom of clusters of these sizes: fewer if the sizes are unequal."""
    if np.count_nonzero(sizes) < 2:
        return 0
    return float(max(sizes.sum() ** 2 / np.square(sizes).sum() - 1, 1))


def estimate_from_sums(
    statistics: ArrayLike,
    groups: ArrayLike,
    reduce: Callable[[np.ndarray], np.ndarray],
    bounds: tuple[float, float] = UNBOUNDED,
) -> Estimate:
    """Estimate a function of column sums.

    Args:
        statistics: Additive statistics, of shape (items, k).
        groups: Each item's video.
        reduce: Maps sums of shape (m, k) to m scores.
        bounds: The range of the score.
    """
    clusters = assign_clusters(groups)
    totals = np.column_stack([np.bincount(clusters, x) for x in np.asarray(statistics, float).T])
    total, sizes = totals.sum(0, keepdims=True), np.bincount(clusters)
    with np.errstate(divide="ignore", invalid="ignore"):
        value = float(reduce(total)[0])
        influence = (value - reduce(total - totals)) * np.sqrt(1 - 1 / len(sizes))
    df = compute_df(sizes) if np.isfinite(influence).all() else 0
    return Estimate(value, influence.astype(np.float32), df=df, count=len(clusters), bounds=bounds)


def estimate_mean(
    values: ArrayLike, groups: ArrayLike, bounds: tuple[float, float] = UNBOUNDED
) -> Estimate:
    """Estimate the mean of per-item `values`, given each item's video."""
    statistics = np.column_stack([values, np.ones(np.shape(values))])
    return estimate_from_sums(statistics, groups, lambda sums: sums[:, 0] / sums[:, 1], bounds)
