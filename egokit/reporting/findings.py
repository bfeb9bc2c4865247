"""Conclusions computed from a run's results. Each states when the evidence is inconclusive."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from egokit.benchmarks.scores import Scores
from egokit.metrics.intervals import estimate_from_sums
from egokit.reporting.differences import (
    SIGNIFICANCE_LEVEL,
    Variant,
    compute_differences,
    rank_models,
)
from egokit.reporting.display import Table
from egokit.reporting.formatting import (
    Column,
    collect_notes,
    format_interval,
    format_number,
    format_p_value,
    format_score_name,
    resolve_column,
)

__all__ = ["best", "claims", "effect", "gap", "leader", "versus"]

AGREES, DISAGREES, MIXED, CANNOT_TELL = "agrees", "disagrees", "mixed", "cannot tell"
EFFECT_VERBS = {AGREES: "raises", DISAGREES: "lowers", CANNOT_TELL: "has no clear effect on"}
VERDICT_RULE = (
    f"A difference is significant if its p-value is below {SIGNIFICANCE_LEVEL} after Holm's "
    "correction, with the scores of one claim as the family. A run agrees with a claim if its "
    "significant differences are all positive, disagrees if they are all negative, is mixed if "
    "it has both, and cannot tell if it has none. Brackets hold uncorrected 95% intervals, in "
    "percentage points except for CIDEr (0 to 10)."
)


@dataclass(frozen=True, repr=False)
class Claims(Table):
    """A table whose `verdicts` open the report. Each has a `claim`, `verdict` and `evidence`."""

    verdicts: list[dict[str, object]] = field(default_factory=list)


def _collect_evidence(
    scores: Scores, columns: Sequence[Column], one: Variant, other: Variant
) -> pd.DataFrame:
    """Return the differences of one family, with a verdict and display text for each."""
    rows = compute_differences(scores, columns, one, other)
    direction = np.where(rows.value > 0, AGREES, DISAGREES)
    return rows.assign(
        verdict=np.where(rows.p_adjusted < SIGNIFICANCE_LEVEL, direction, CANNOT_TELL),
        score=[format_score_name(score, True) for score in rows.iloc[:, :3].itertuples(False)],
        difference=[format_interval(row, row.metric, "+") for _, row in rows.iterrows()],
        p=rows.p_adjusted.map(format_p_value),
    )


def _append_notes(sentence: str, evidence: pd.DataFrame) -> str:
    return " ".join([sentence, *collect_notes(evidence)])


def claims(
    scores: Scores, stated: Mapping[str, tuple[Variant, Variant, Sequence[Column]]]
) -> Claims:
    """Test claims that one variant scores higher than another, with Holm's correction in each.

    Args:
        scores: The results of all variants.
        stated: For each claim's text, `(one, other, columns)`. `one` and `other` are model names
            or dictionaries of labels, and each column is ([benchmark,] subset, metric).

    Returns:
        A table to pass to `Study.show`. A claim's verdict is "agrees", "disagrees", "mixed" or
        "cannot tell". Each of its scores has a row with its own verdict.

    Raises:
        InputError: A variant matches results that are not the seeds of one model.
    """
    verdicts, notes = [], [VERDICT_RULE]
    rows: list[tuple[object, ...]] = []
    for claim, (one, other, columns) in stated.items():
        evidence = _collect_evidence(scores, columns, one, other)
        significant = set(evidence.verdict) - {CANNOT_TELL}
        verdict = MIXED if len(significant) > 1 else next(iter(significant), CANNOT_TELL)
        entries = evidence[["verdict", "score", "difference", "p"]]
        verdicts.append(
            {"claim": claim, "verdict": verdict, "evidence": entries.to_dict("records")}
            | {"note": " ".join(collect_notes(evidence))}
        )
        if len(entries) != 1:
            scope = f"overall, from {len(entries)} scores" if len(entries) else "not scored"
            rows.append((claim, verdict, scope, "", ""))
        rows += [(claim, *entry) for entry in entries.to_numpy()]
        notes += collect_notes(evidence)
    names = ["claim", "this run", "score", "paired difference", "adjusted p"]
    cells = pd.DataFrame(rows, columns=names)
    if scores:
        cells["origin"] = scores.results.origin.iloc[0]
    return Claims("Claims", cells, " ".join(dict.fromkeys(notes)), verdicts=verdicts)


def best(scores: Scores, column: Column) -> str:
    """Return the name of the model with the best score.

    Args:
        scores: The results of all models.
        column: The score, as ([benchmark,] subset, metric).

    Returns:
        The model's name. Among ties, the first.
    """
    return str(rank_models(scores, column).model.iloc[0])


def versus(scores: Scores, column: Column, one: str, other: str) -> str:
    """Describe the paired difference between two models.

    Args:
        scores: The results of both models.
        column: The score, as ([benchmark,] subset, metric).
        one: A model's name.
        other: The name of the model to subtract.

    Returns:
        A sentence with the difference and its 95% interval.

    Raises:
        InputError: A name matches results that are not the seeds of one model.
    """
    evidence = _collect_evidence(scores, [column], one, other)
    if evidence.empty:
        return f"This run did not score both “{one}” and “{other}”."
    row = evidence.iloc[0]
    relation = {
        AGREES: f"“{one}” scores above “{other}”",
        DISAGREES: f"“{one}” scores below “{other}”",
        CANNOT_TELL: f"This run cannot tell “{one}” from “{other}”",
    }[row.verdict]
    sentence = f"{relation}: the paired difference in {row.metric} is {row.difference}."
    return _append_notes(sentence, evidence)


def effect(
    scores: Scores, columns: Sequence[Column], change: str, after: Variant, before: Variant
) -> str:
    """Describe the effect of a change on some scores, with Holm's correction over them.

    Args:
        scores: The results of both variants.
        columns: The scores, each as ([benchmark,] subset, metric).
        change: The subject of the sentence, such as "Reranking".
        after: The variant with the change: a model's name or a dictionary of labels.
        before: The variant without it.

    Returns:
        A sentence on which scores the change raises or lowers significantly.

    Raises:
        InputError: A variant matches results that are not the seeds of one model.
    """
    evidence = _collect_evidence(scores, columns, after, before)
    if evidence.empty:
        return f"{change} was not scored in this run."
    if len(columns) == 1:
        row, name = evidence.iloc[0], format_score_name(resolve_column(scores.results, columns[0]))
        sentence = f"{change} {EFFECT_VERBS[row.verdict]} {name}: {row.difference}."
        return _append_notes(sentence, evidence)
    clauses: list[str] = []
    for verdict, verb in EFFECT_VERBS.items():
        if names := evidence.score[evidence.verdict == verdict].tolist():
            count = len(names) if clauses else f"{len(names)} of {len(evidence)} scores"
            details = "" if verdict == CANNOT_TELL else f" ({'; '.join(names)})"
            clauses.append(f"{verb} {count}{details}")
    if len(clauses) > 1:
        clauses[-1] = f"and {clauses[-1]}"
    return _append_notes(f"{change} {', '.join(clauses)}.", evidence)


def leader(scores: Scores, column: Column) -> str:
    """Describe the best model, and its paired difference from the second best.

    Args:
        scores: The results of all models.
        column: The score, as ([benchmark,] subset, metric).

    Returns:
        One or two sentences.
    """
    first, *others = rank_models(scores, column).itertuples()
    name = format_score_name(resolve_column(scores.results, column))
    value = format_number(first.value, first.metric)
    if not others:
        return f"Only “{first.model}” was scored, with {value} in {name}."
    comparison = versus(scores, column, first.model, others[0].model)
    return f"“{first.model}” leads in {name}, with {value}. {comparison}"


def gap(items: pd.DataFrame, statistic: str, by: str, one: str, other: str) -> str:
    """Describe the difference in a statistic's mean between two groups of one model's items.

    Args:
        items: Rows of `scores.items`.
        statistic: The column to average: a fraction, or CIDEr.
        by: The column that defines the groups.
        one: The first group's value in that column.
        other: The value of the group to subtract.

    Returns:
        Two sentences with both means, and their difference with a 95% interval over videos.
    """
    items = items[items[by].isin([one, other])].dropna(subset=statistic)
    masks = [items[by] == name for name in (one, other)]
    for name, mask in zip((one, other), masks, strict=True):
        if not mask.any():
            return f"There are no {name} to compare."
    totals_and_counts = np.column_stack([*(items[statistic] * mask for mask in masks), *masks])
    with np.errstate(invalid="ignore"):  # A group within one video gives no interval.
        difference = estimate_from_sums(
            totals_and_counts, items.group, lambda s: s[:, 0] / s[:, 2] - s[:, 1] / s[:, 3]
        )
    first, second = (format_number(items[statistic][mask].mean(), statistic) for mask in masks)
    means = f"Its {statistic} is {first} on {one} and {second} on {other}."
    amount = format_interval(difference.summarize(), statistic, "+")
    if difference.compute_p_value() < SIGNIFICANCE_LEVEL:
        return f"{means} The difference, {amount}, is significant."
    return f"{means} This run cannot tell them apart: the difference is {amount}."
