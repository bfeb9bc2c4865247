"""Paired differences between the models of merged results, and their tables."""

from collections.abc import Sequence
from textwrap import shorten

import numpy as np
import pandas as pd

from egokit.benchmarks.scores import (
    ONE_SEED_NOTE,
    SCORE_COLUMNS,
    Scores,
    compute_paired_difference,
)
from egokit.reporting.differences import (
    SIGNIFICANCE_LEVEL,
    adjust_p_values,
    compare_items,
    get_item_statistic,
)
from egokit.reporting.display import Table
from egokit.reporting.formatting import (
    ESTIMATE_COLUMNS,
    describe_notes,
    describe_units,
    format_interval,
    format_number,
    format_p_value,
    is_rank,
)
from egokit.reporting.sources import select_rows
from egokit.utils.errors import InputError, format_items, log

COMPARISON_COLUMNS = [*SCORE_COLUMNS, *ESTIMATE_COLUMNS, "n", "signature", "origin", "model"]
COMPARISON_COLUMNS += ["baseline", "score", "best", "significant", "p_value", "p_adjusted", "note"]


def _format_variant(row: pd.Series | dict[str, str], variant_columns: Sequence[str]) -> str:
    return ", ".join([row["name"], *(f"{c}={row[c]}" for c in variant_columns if row[c])])


def _compare_score(rows: list[dict], variant_columns: Sequence[str]) -> list[dict]:
    """Subtract from each row of one score the first row of its model, or else the first row."""
    select_best = np.fmin if is_rank(rows[0]["metric"]) else np.fmax
    best_value = select_best.reduce([row["value"] for row in rows])
    first_by_model: dict[str, dict] = {}
    compared = []
    for row in rows:
        baseline = first_by_model.get(row["model"], rows[0])
        first_by_model.setdefault(row["model"], row)
        if baseline is row:
            difference = dict.fromkeys(ESTIMATE_COLUMNS, 0.0) | {"p_value": np.nan}
        else:
            difference = compute_paired_difference(row["estimate"], baseline["estimate"])
        note = row["note"].replace(ONE_SEED_NOTE, "").strip()
        if len(row["result_ids"]) == 1 and row["seed"]:
            note = f"{note} {ONE_SEED_NOTE}".strip()
        compared.append(
            row
            | difference
            | {"model": row["name"], "baseline": _format_variant(baseline, variant_columns)}
            | {"score": row["value"], "best": row["value"] == best_value, "note": note}
        )
    return compared


def compare_variants(
    variants: pd.DataFrame, variant_columns: Sequence[str], metrics: Sequence[str] = ()
) -> pd.DataFrame:
    """Return each row of `group_variants` with its paired difference from its baseline.

    The differences on one benchmark form one family for Holm's correction.
    """
    variants = select_rows(variants, "metric", metrics)
    rows_by_score: dict[tuple[str, ...], list[dict]] = {}
    for row in variants.to_dict("records"):
        rows_by_score.setdefault(tuple(row[name] for name in SCORE_COLUMNS), []).append(row)
    shared = [rows for rows in rows_by_score.values() if len(rows) > 1]
    if not shared:
        benchmarks = variants.groupby("name").benchmark.unique()
        summary = "; ".join(f"{name} has {format_items(b)}" for name, b in benchmarks.items())
        raise InputError(f"No two results share a benchmark and a metric: {summary}.")
    if unpaired := {score[0]: None for score, rows in rows_by_score.items() if len(rows) == 1}:
        log.warning("Skipped scores of %s that only one model has.", format_items(unpaired))
    compared = pd.DataFrame(row for rows in shared for row in _compare_score(rows, variant_columns))
    compared["p_adjusted"] = compared.groupby("benchmark").p_value.transform(adjust_p_values)
    compared["significant"] = compared.p_adjusted < SIGNIFICANCE_LEVEL
    return compared[[*COMPARISON_COLUMNS, *variant_columns]]


def make_comparison_table(rows: pd.DataFrame) -> Table:
    """Format the rows of `compare_variants` for one benchmark."""
    variant_columns = list(rows.columns.drop(COMPARISON_COLUMNS))
    lines = []
    for row in rows.to_dict("records"):
        line = {name: row[name] for name in ["subset", "metric", "model", *variant_columns]}
        line["score"] = format_number(row["score"], row["metric"])
        difference = {
            "difference": format_interval(row, row["metric"], "+") + " *" * row["significant"],
            "adjusted p": format_p_value(row["p_adjusted"]),
            "baseline": row["baseline"],
        }
        if _format_variant(row | {"name": row["model"]}, variant_columns) == row["baseline"]:
            difference = dict.fromkeys(difference, "")
        lines.append(line | difference | {"origin": row["origin"]})
    cells = pd.DataFrame(lines)
    notes = [
        *describe_units(set(rows.metric)),
        "Brackets hold the 95% interval of each paired difference. Bold marks the best score, and "
        f"* a p-value below {SIGNIFICANCE_LEVEL} after Holm's correction. The family is this "
        f"table's {rows.p_value.count()} difference(s).",
        *describe_notes(rows),
    ]
    column = cells.columns.get_loc("score")
    bold = frozenset((int(index), column) for index in np.flatnonzero(rows.best))
    return Table(rows.benchmark.iloc[0], cells, " ".join(notes), bold=bold)


def make_disagreement_tables(
    scores: Scores, variants: pd.DataFrame, variant_columns: Sequence[str], count: int
) -> list[Table]:
    """For each benchmark with two variants and their items, list where they differ most."""
    tables = []
    for benchmark, rows in variants.groupby("benchmark", sort=False):
        rows = rows.drop_duplicates(["name", *variant_columns])
        items = scores.items[scores.items.get("benchmark", pd.Series(dtype=str)) == benchmark]
        item_tables = [items[items.result_id.isin(ids)] for ids in rows.result_ids]
        if len(item_tables) != 2 or any(table.empty for table in item_tables):
            continue
        joined = compare_items(*item_tables).query("difference != 0").head(count)
        cells, statistic = (
            joined.filter(["subset", "id", "truth"]),
            get_item_statistic(item_tables[0]),
        )
        for (_, row), suffix in zip(rows.iterrows(), ("", "_other"), strict=True):
            name = _format_variant(row, variant_columns)
            cells[f"{name}: answer"] = joined[f"answer{suffix}"]
            cells[f"{name}: {statistic}"] = joined[f"value{suffix}"].round(2)
        cells = cells.map(lambda cell: shorten(str(cell), 50, placeholder="..."))
        title = f"{benchmark}: the items with the largest difference in {statistic}"
        tables.append(Table(title, cells, "Values are means over seeds; answers are one seed's."))
    return tables
