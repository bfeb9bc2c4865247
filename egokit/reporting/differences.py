"""Paired differences between variants, with Holm's correction for multiple comparisons."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from egokit.benchmarks.scores import ONE_SEED_NOTE, SCORE_COLUMNS, Scores, filter_by_labels
from egokit.metrics.ranking import compute_recall
from egokit.reporting.formatting import ESTIMATE_COLUMNS, Column, is_rank, resolve_column

type Variant = str | Mapping[str, object]  # A model's name, or the values of some labels.

SIGNIFICANCE_LEVEL = 0.05


def get_labels(variant: Variant) -> Mapping[str, object]:
    return {"model": variant} if isinstance(variant, str) else variant


def adjust_p_values(p_values: pd.Series) -> pd.Series:
    """Apply Holm's step-down correction. An undefined p-value is not part of the family."""
    ascending = p_values.dropna().sort_values()
    adjusted = (ascending * np.arange(len(ascending), 0, -1)).cummax().clip(upper=1)
    return adjusted.reindex(p_values.index)


def compute_differences(
    scores: Scores, columns: Sequence[Column], one: Variant, other: Variant
) -> pd.DataFrame:
    """Return `one` minus `other` in each column that both have. The columns form one family."""
    rows, variants = [], [get_labels(one), get_labels(other)]
    for column in columns if scores else ():
        score = resolve_column(scores.results, column)
        if difference := scores.compute_difference(score, *variants):
            key = dict(zip(SCORE_COLUMNS, score, strict=True))
            first, second = (filter_by_labels(scores.results, {**key, **v}) for v in variants)
            has_one_seed = any("seed" in r and r.seed.nunique() == 1 for r in (first, second))
            note = ONE_SEED_NOTE if has_one_seed else ""
            rows.append(key | difference | {"origin": first.origin.iloc[0], "note": note})
    names = [*SCORE_COLUMNS, *ESTIMATE_COLUMNS, "p_value", "origin", "note"]
    differences = pd.DataFrame(rows, columns=names)
    return differences.assign(p_adjusted=adjust_p_values(differences.p_value.astype(float)))


def rank_models(scores: Scores, column: Column) -> pd.DataFrame:
    """Return each model's summary row for a column, the best first."""
    score = resolve_column(scores.results, column)
    rows = filter_by_labels(scores.summary(), dict(zip(SCORE_COLUMNS, score, strict=True)))
    return rows.sort_values("value", ascending=is_rank(score[-1]), kind="stable")


def get_item_values(items: pd.DataFrame, metric: str) -> pd.Series:
    """Return the per-item values whose mean is `metric`, or none if it is not such a mean."""
    if metric.startswith("R@"):
        ranked = items.dropna(subset="rank")
        return pd.Series(compute_recall(ranked, int(metric[2:])), ranked.index)
    return items.get("rank" if metric == "mean rank" else metric, pd.Series()).dropna()


def get_item_statistic(items: pd.DataFrame) -> str:
    """Return the column by which one benchmark's items are sorted in an error analysis."""
    names = ["nDCG", "rank", "accuracy", "CIDEr", "ROUGE-L"]
    return next(name for name in names if name in items and items[name].notna().any())


def compare_items(one: pd.DataFrame, other: pd.DataFrame) -> pd.DataFrame:
    """Join two models' items on one benchmark, sorted by decreasing absolute `difference`.

    The statistic is averaged over seeds. The other columns are those of the first seed, and have
    the suffix `_other` for the second model.
    """
    statistic, keys = get_item_statistic(one), ["subset", "id"]
    first, second = (
        items.assign(value=items.groupby(keys)[statistic].transform("mean")).drop_duplicates(keys)
        for items in (one, other)
    )
    joined = first.merge(second, on=keys, suffixes=("", "_other"))
    joined["difference"] = joined.value - joined.value_other
    return joined.sort_values("difference", key=abs, ascending=False, kind="stable")
