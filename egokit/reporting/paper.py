"""A table for a paper: a row for each model, and a group of columns for each benchmark."""

from collections.abc import Sequence

import pandas as pd

from egokit.benchmarks.scores import ONE_SEED_NOTE, SCORE_COLUMNS, is_unofficial
from egokit.reporting.display import Table
from egokit.reporting.formatting import (
    BENCHMARK_TITLES,
    describe_notes,
    describe_units,
    format_number,
    is_rank,
)
from egokit.reporting.published import get_published_results
from egokit.reporting.sources import select_rows
from egokit.utils.errors import InputError, log

SUBSET_HEADINGS = {"v2t": "V2T", "t2v": "T2V", "mean": "", "all": ""}
METRIC_HEADINGS = {"accuracy": "Acc.", "mean recall": "Mean R"}


def _select_default_scores(rows: pd.DataFrame) -> pd.DataFrame:
    """Return the scores that papers report on one benchmark."""
    rows = rows[~rows.subset.str.contains("=")]
    is_mean, has_text = rows.subset == "mean", rows.subset.isin(["v2t", "t2v"]).any()
    if is_mean.any():  # Only graded relevance has a mean of its two directions.
        return rows[is_mean] if has_text else rows[~is_mean]
    if has_text:
        direction = "v2t" if (rows.subset == "v2t").any() else "t2v"
        return rows[(rows.subset == direction) & ~rows.metric.str.startswith(("mean", "median"))]
    return rows[~rows.metric.str.contains("R@|rank")]


def select_scores(rows: pd.DataFrame, metrics: Sequence[str]) -> pd.DataFrame:
    """Return the rows of `metrics`, or else of the default scores, grouped by benchmark."""
    selected = select_rows(rows, "metric", metrics)
    groups = [selected[selected.benchmark == name] for name in rows.benchmark.unique()]
    selected = pd.concat(groups if metrics else map(_select_default_scores, groups))
    if selected.empty:
        raise InputError("These results have none of the default metrics. Name some with --metric.")
    return selected


def _format_heading(benchmark: str, subset: str, metric: str) -> tuple[str, str]:
    title = BENCHMARK_TITLES.get(benchmark, benchmark.replace("_", " ").capitalize())
    subset = SUBSET_HEADINGS.get(subset, subset.capitalize().replace("2e", "2E"))
    if subset and metric == "accuracy":
        return title, subset
    return title, f"{subset} {METRIC_HEADINGS.get(metric, metric)}".strip()


def _find_published_rows(rows: pd.DataFrame) -> pd.DataFrame:
    comparable = rows[~is_unofficial(rows) & (rows.origin == "measured")]
    if skipped := sorted(set(rows.benchmark) - set(comparable.benchmark)):
        log.warning("No published rows for %s: not the whole official split.", ", ".join(skipped))
    published = get_published_results(comparable.benchmark.unique())
    published = published.merge(comparable[SCORE_COLUMNS].drop_duplicates())
    return published.assign(name=published.model)[["name", *SCORE_COLUMNS, "value", "origin"]]


def make_paper_table(
    rows: pd.DataFrame, variant_columns: Sequence[str] = (), published: bool = False
) -> Table:
    """Pivot rows of `group_variants` into one table, with the notes that they carry."""
    notes = [*describe_units(set(rows.metric)), "The best score in each column is in bold."]
    if "synthetic" in set(rows.origin):
        notes.append("The data is synthetic.")
    # The table has no intervals, so the note on them does not apply.
    notes += describe_notes(
        rows.assign(model=rows.name, note=rows.note.str.replace(ONE_SEED_NOTE, ""))
    )

    keys = ["name", *variant_columns]
    measured_count = len(rows[keys].drop_duplicates())
    if published:
        rows = pd.concat([rows, _find_published_rows(rows)]).fillna(dict.fromkeys(keys, ""))
    rows = rows.assign(row=rows.groupby(keys, sort=False).ngroup().to_numpy()).set_index("row")
    labels = rows[keys].drop_duplicates().rename(columns={"name": "Model"})
    cells, bold = {("", name): column for name, column in labels.items()}, set()
    for (benchmark, subset, metric), values in rows.groupby(SCORE_COLUMNS, sort=False).value:
        texts = values.apply(format_number, args=(metric,))
        best_text = format_number(values.min() if is_rank(metric) else values.max(), metric)
        bold |= {(row, len(cells)) for row in texts.index[texts == best_text]}
        cells[_format_heading(benchmark, subset, metric)] = texts
    rule_row = measured_count if len(labels) > measured_count else None
    if rule_row:
        notes.append("Rows with a source in brackets are published, and the others measured.")
    numbers = rows[[*keys, *SCORE_COLUMNS, "value", "origin"]].rename(columns={"name": "model"})
    grid = pd.DataFrame(cells).fillna("-")
    return Table("", grid, " ".join(notes), numbers, frozenset(bold), len(keys), rule_row)
