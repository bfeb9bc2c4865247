"""Tables of scores, differences and errors, for notebooks and the command line."""

import re
from collections.abc import Mapping, Sequence
from textwrap import shorten

import numpy as np
import pandas as pd

from egokit.benchmarks.base import Benchmark
from egokit.benchmarks.scores import PROTOCOL_COLUMNS, SCORE_COLUMNS, Scores, filter_by_labels
from egokit.reporting.differences import Variant, compute_differences, get_item_values, rank_models
from egokit.reporting.display import Table
from egokit.reporting.formatting import (
    ESTIMATE_COLUMNS,
    Column,
    Score,
    describe_notes,
    describe_units,
    format_interval,
    format_label,
    format_number,
    format_score_name,
    resolve_column,
)
from egokit.utils.errors import InputError

__all__ = [
    "difference_table",
    "explanation",
    "headline",
    "score_table",
    "with_recalls",
    "worst_errors",
]

PAPER_MODELS = re.compile(r"^(retriever|captioner)\b|\.pt$")


def _format_cell(row: pd.Series, intervals: bool = True) -> str:
    text = format_interval(row, row.metric) if intervals else format_number(row.value, row.metric)
    if pd.notna(row.get("seed_sd")):
        text += f" ±{format_number(row.seed_sd, row.metric)}"
    return text


def headline(benchmarks: Mapping[str, Benchmark] | Benchmark, most: int = 4) -> list[Score]:
    """Return the columns that tables usually show, with each benchmark's primary score first.

    Args:
        benchmarks: One benchmark, or several by name.
        most: The maximum number of columns for each benchmark.

    Returns:
        (benchmark, subset, metric) tuples.
    """
    if isinstance(benchmarks, Benchmark):
        benchmarks = {benchmarks.name: benchmarks}
    return [(name, *score) for name, task in benchmarks.items() for score in task.headline[:most]]


def score_table(
    title: str,
    results: pd.DataFrame,
    columns: Sequence[Column],
    rows: Sequence[str] = ("model",),
    intervals: bool = True,
) -> Table:
    """Make a table of scores, with their notes below it.

    Args:
        title: The heading.
        results: Rows of `Scores.summary`, and optionally of `Study.published`.
        columns: The scores to show, each as ([benchmark,] subset, metric).
        rows: The labels that identify a row. Results with equal labels get numbered rows.
        intervals: Whether to show 95% intervals.

    Returns:
        A table to pass to `Study.show`.

    Raises:
        InputError: `results` mixes synthetic and published scores.
    """
    if {"synthetic", "published"} <= set(results.origin):
        raise InputError("Synthetic and published scores are not comparable, and share no table.")
    scores = [resolve_column(results, column) for column in columns]
    include_benchmark = len({benchmark for benchmark, _, _ in scores}) > 1
    headings = {score: format_score_name(score, include_benchmark) for score in scores}
    selected = results.loc[[tuple(key) in headings for key in results[SCORE_COLUMNS].to_numpy()]]
    repeat_counts = selected.groupby([*rows, "origin", *SCORE_COLUMNS], dropna=False).cumcount()
    lines: dict[tuple[str, ...], dict[str, str]] = {}
    for (_, row), repeat_count in zip(selected.iterrows(), repeat_counts, strict=True):
        labels = {name: format_label(row[name]) for name in rows}
        if repeat_count:
            labels[rows[0]] += f" ({repeat_count + 1})"
        empty_line = labels | dict.fromkeys(headings.values(), "") | {"origin": row.origin}
        line = lines.setdefault((*labels.values(), row.origin), empty_line)
        line[headings[tuple(row[SCORE_COLUMNS])]] = _format_cell(row, intervals)
    numbers = selected.filter([*rows, *SCORE_COLUMNS, *ESTIMATE_COLUMNS, "seed_sd", "origin"])
    notes = describe_units({metric for _, _, metric in scores})
    if intervals:
        notes.append("Brackets hold 95% intervals, clustered by video.")
    if "seed_sd" in selected and selected.seed_sd.notna().any():
        notes.append("± is the standard deviation over seeds.")
    notes += describe_notes(selected)
    cells = pd.DataFrame(lines.values())
    return Table(title, cells, " ".join(notes), numbers, label_count=len(rows))


def difference_table(
    title: str,
    scores: Scores,
    columns: Sequence[Column],
    contrasts: Mapping[str, Sequence[Variant]],
) -> Table:
    """Make a table of paired differences, with intervals that are not corrected for multiplicity.

    Args:
        title: The heading.
        scores: The results of all variants.
        columns: The scores to show, each as ([benchmark,] subset, metric).
        contrasts: For each row's name, `(one, other)`: model names or dictionaries of labels.
            A pair that was not scored has no row.

    Returns:
        A table of `one` minus `other`, to pass to `Study.show`.

    Raises:
        InputError: A variant matches results that are not the seeds of one model.
    """
    differences = [
        compute_differences(scores, columns, one, other).assign(difference=name)
        for name, (one, other) in contrasts.items()
    ]
    if not differences:
        return Table(title, pd.DataFrame(), "There are no contrasts.")
    return score_table(title, pd.concat(differences, ignore_index=True), columns, ["difference"])


def with_recalls(scores: Scores, ks: Sequence[int]) -> pd.DataFrame:
    """Return the summary of a ranking benchmark, with further values of R@K.

    Args:
        scores: Results with their items.
        ks: The values of K.

    Returns:
        The rows of `scores.summary()`, and a row for each K that it lacks. Those have no interval,
        which would need the candidates' scores.

    Raises:
        InputError: `ks` is empty, or has a value that is not a positive integer.
    """
    if not ks or not all(isinstance(k, int | np.integer) and k > 0 for k in ks):
        raise InputError(f"ks must be positive integers, such as [1, 5, 10], got {ks}.")
    results, rows = scores.summary(), []
    ranked = scores.items.dropna(subset="rank")
    for (model, subset), items in ranked.groupby(["model", "subset"], sort=False):
        summary = filter_by_labels(results, {"model": model, "subset": subset})
        template = dict(summary.iloc[0].drop(["ci_low", "ci_high"]))
        for k in sorted(k for k in set(ks) if f"R@{k}" not in set(summary.metric)):
            recalls = get_item_values(items, f"R@{k}").groupby(items.seed, dropna=False).mean()
            rows.append(
                template | {"metric": f"R@{k}", "value": recalls.mean(), "seed_sd": recalls.std()}
            )
    return pd.concat([results, pd.DataFrame(rows)], ignore_index=True)


def worst_errors(scores: Scores, column: Column, statistic: str, count: int = 2) -> Table:
    """Make a table of the worst items of the best model, the retriever and the captioner.

    Args:
        scores: Results on one benchmark, with their items.
        column: The score that determines the best model, as ([benchmark,] subset, metric).
        statistic: The column of `scores.items` to sort by, such as "rank", "margin" or "CIDEr".
        count: The number of items for each model and subset.

    Returns:
        A table to pass to `Study.show`. Its note states which items were considered.
    """
    best, *others = rank_models(scores, column).model
    models = [best, *filter(PAPER_MODELS.search, others)]
    items = scores.items[scores.items.model.isin(models)].dropna(subset=statistic)
    errors = items[items.answer != items.truth].round({statistic: 2})
    errors = errors.sort_values(statistic, ascending=statistic != "rank", kind="stable")
    errors = errors.drop_duplicates(["model", "subset", "id"])
    # Sorting by the original index restores the order of the models and subsets.
    errors = errors.groupby(["model", "subset"]).head(count).sort_index()
    cells = errors.filter(["model", "subset", "seed", "id", "query", "truth", "answer", statistic])
    cells = cells.dropna(axis="columns", how="all") if len(cells) else cells
    if "query" in cells and ((cells["query"] == cells.truth) | (cells["query"] == cells.id)).all():
        cells = cells.drop(columns="query")
    cells = cells.map(lambda cell: shorten(format_label(cell), 70, placeholder="..."))
    note = (
        f"The {count} worst items by {statistic} in each subset, over all seeds, for "
        f"{', '.join(f'“{model}”' for model in models)}. “{best}” has the best "
        f"{format_score_name(resolve_column(scores.results, column))}. An answer whose text "
        "equals the ground truth is not listed."
    )
    return Table("Worst errors", cells.assign(origin=scores.results.origin.iloc[0]), note)


def explanation(rows: pd.DataFrame) -> Table:
    """Make a table of the scores under each convention, with their change from egokit's.

    Args:
        rows: The result of `egokit.explain`.

    Returns:
        A table to pass to `Study.show`.
    """
    headings = list((rows.subset + " " + rows.metric).str.removeprefix("all "))
    lines: dict[tuple[str, str], dict[str, str]] = {}
    for heading, row in zip(headings, rows.itertuples(), strict=True):
        empty_line = {"convention": row.convention, "rule": row.rule} | dict.fromkeys(headings, "")
        line = lines.setdefault((row.convention, row.rule), empty_line)
        line[heading] = format_number(row.value, row.metric)
        if row.rule:
            line[heading] += f" ({format_number(row.change, row.metric, '+')})"
    cells = pd.DataFrame(lines.values()).assign(origin=rows.origin.iloc[0])
    note = "In percent, except CIDEr (0 to 10). Each row changes one thing from the first."
    return Table(rows.benchmark.iloc[0], cells, note, label_count=2)


def make_score_listing(results: pd.DataFrame) -> Table:
    """Make the table that `score` and `evaluate` print: a row for each score."""
    labels = [name for name in [*SCORE_COLUMNS, *PROTOCOL_COLUMNS] if results[name].ne("").any()]
    if "seed" in results and results.seed.notna().any():
        labels.append("seed")
    cells = results[labels].map(format_label)
    cells["score [95% interval]"] = [_format_cell(row) for _, row in results.iterrows()]
    cells["n"], cells["origin"] = results.n, results.origin
    lines = ["In percent, except ranks and CIDEr (0 to 10)."]
    for _, row in results.drop_duplicates("benchmark").iterrows():
        signature = re.sub(r"\|(subset|protocol|tags|slice):[^|]*", "", row.signature)
        samples = f", from {row.samples} samples a clip" if row.get("samples") else ""
        lines.append(f"{row.benchmark}: {signature}{samples}")
    return Table("", cells, "\n".join(lines))
