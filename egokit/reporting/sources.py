"""Merge results from several sources. Settings that differ among them become columns."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import pandas as pd

from egokit.benchmarks.scores import (
    NON_LABEL_COLUMNS,
    PROTOCOL_COLUMNS,
    SCORE_COLUMNS,
    Scores,
)
from egokit.metrics.intervals import average_seeds
from egokit.reporting.formatting import format_label
from egokit.utils.errors import InputError, make_unknown_name_error

# Labels that do not tell the variants of a model apart.
PROVENANCE_COLUMNS = "model name seed source qualifier notebook settings fingerprint device".split()
SIGNATURE_FIELDS = {
    "data": "annotations (their hashes)",
    "partial": "items that were scored",
    "protocol": "tokenizer protocol",
    "resample": "items that were drawn",
    "ties": "tie rule",
    "v": "version of the metrics",
}


def get_text_column(table: pd.DataFrame, name: str) -> pd.Series:
    """Return a column as text, which is empty where the column or its value is missing."""
    return table.get(name, pd.Series("", table.index)).map(format_label).astype(str)


def _qualify_models(results: pd.DataFrame, qualifiers: pd.Series) -> pd.Series:
    is_qualified = (qualifiers != "") & (qualifiers != results.model)
    return results.model.mask(is_qualified, qualifiers + ": " + results.model)


def concatenate_sources(sources: Mapping[str, Scores]) -> Scores:
    """Concatenate scores, and add the columns `source` and `qualifier`, a prefix for model names.

    A result without a model is named after its source.
    """
    results: list[pd.DataFrame] = []
    items: list[pd.DataFrame] = []
    for source, scores in sources.items():
        rows = scores.results.assign(
            model=get_text_column(scores.results, "model").replace("", source)
        )
        rows["model"] = _qualify_models(rows, get_text_column(rows, "source"))
        for tables, table in ((results, rows.assign(qualifier=source)), (items, scores.items)):
            result_ids = source + "/" + get_text_column(table, "result_id")
            tables.append(table.assign(source=source, result_id=result_ids))
    estimates = tuple(estimate for scores in sources.values() for estimate in scores.estimates)
    return Scores(
        pd.concat(results, ignore_index=True), pd.concat(items, ignore_index=True), estimates
    )


def _find_varying_columns(table: pd.DataFrame, groups: list[pd.Series]) -> list[str]:
    return [name for name in table if table[name].groupby(groups).nunique().max() > 1]


def expand_settings(results: pd.DataFrame, across_models: bool = False) -> pd.DataFrame:
    """Return a column for each setting that differs among one model's results on a benchmark.

    With `across_models`, or several sources, a setting that differs between models counts too.
    """
    texts = get_text_column(results, "settings")
    rows = results.assign(settings=texts)[texts != ""]
    rows = rows.drop_duplicates(["benchmark", "model", "settings"], ignore_index=True)
    settings = pd.DataFrame(map(json.loads, rows.settings), dtype=object)
    settings = settings.map(lambda value: json.dumps(value) if isinstance(value, list) else value)
    names = _find_varying_columns(settings.map(format_label), [rows.benchmark, rows.model])
    if across_models or results.source.nunique() > 1:
        names += _find_varying_columns(settings, [rows.benchmark])
    settings = settings[list(dict.fromkeys(names))].set_axis(rows.settings)
    settings = settings[~settings.index.duplicated()]
    return settings.reindex(texts).set_axis(results.index).infer_objects()


def _find_variant_columns(results: pd.DataFrame) -> pd.DataFrame:
    """Return as text the settings that differ, and the labels that differ where settings do not."""
    settings = expand_settings(results)
    excluded = [*NON_LABEL_COLUMNS, *PROVENANCE_COLUMNS, *settings]
    labels = results.drop(columns=excluded, errors="ignore").map(format_label)
    groups = [results.benchmark, results.model, get_text_column(results, "settings")]
    # A label that only one of two sources records is not a difference.
    varying = _find_varying_columns(labels.mask(labels == ""), groups)
    return settings.map(format_label).join(labels[varying])


def pool_sources(scores: Scores) -> Scores:
    """Drop repeated results, and clear `qualifier` wherever other columns identify a result.

    The seeds of one configuration then count as one model, whichever sources they came from.
    """
    results, seeds = scores.results, get_text_column(scores.results, "seed")
    keys = results[["model", *SCORE_COLUMNS, *PROTOCOL_COLUMNS]].join(
        _find_variant_columns(results)
    )
    identity = keys.join(results[["value", "ci_low", "signature"]].round(9)).assign(seed=seeds)
    is_repeat = identity.duplicated() & (results.source.nunique() > 1)
    # Without recorded settings, different seeds could belong to different configurations.
    keys = keys.assign(seed=seeds.where(get_text_column(results, "settings") != "", ""))[~is_repeat]
    source_counts = results.source[~is_repeat].groupby([keys[c] for c in keys]).transform("nunique")
    is_ambiguous = results.model.isin(keys.model[source_counts > 1])
    results = results.assign(qualifier=results.source.where(is_ambiguous, ""))
    return replace(scores, results=results).select(~is_repeat)


def select_rows(rows: pd.DataFrame, column: str, values: Sequence[str]) -> pd.DataFrame:
    """Return the rows that have these values, in their order. Without values, return all rows."""
    available = rows[column].unique().tolist()
    if unknown := [value for value in values if value not in available]:
        raise make_unknown_name_error(column, unknown[0], available)
    return pd.concat([rows[rows[column] == value] for value in dict.fromkeys(values)] or [rows])


def select_benchmark_notebooks(scores: Scores) -> Scores:
    """Drop a run's ablation results, which have their own tables, unless it has no others."""
    if "notebook" not in scores.results:
        return scores
    results = scores.results
    is_selected = results.notebook.fillna(results.benchmark) == results.benchmark
    return scores.select(is_selected) if is_selected.any() else scores


def group_variants(
    scores: Scores, models: Sequence[str] = (), benchmarks: Sequence[str] = ()
) -> tuple[pd.DataFrame, list[str]]:
    """Average the selected results of merged sources over seeds.

    Returns:
        A row for each variant and score, with its display `name` and its `estimate`, and the
        columns that identify a variant together with `name`.
    """
    results = scores.results
    results = results.assign(name=_qualify_models(results, results.qualifier))
    results = select_rows(results, "benchmark", benchmarks)
    results = select_rows(results, "model" if set(models) <= set(results.model) else "name", models)
    variants = _find_variant_columns(results)
    text_columns = {name: get_text_column(results, name) for name in ("seed", "fingerprint")}
    results = results.assign(**text_columns, **variants)
    keys = ["name", *variants, *SCORE_COLUMNS]
    # Results with equal labels are numbered, and not averaged, unless they are seeds of one model.
    results["repeat"] = results.groupby([*keys, "fingerprint", "seed"]).cumcount()
    results["number"] = results.groupby([*keys, "fingerprint", "repeat"], sort=False).ngroup()
    numbers = results.groupby(keys).number.rank(method="dense")
    results["name"] += numbers.map(lambda number: f" ({number:g})" if number > 1 else "")
    seeds_by_variant = defaultdict(list)
    rows_by_score = defaultdict(list)
    for index, row in zip(results.index, results.to_dict("records"), strict=True):
        seeds_by_variant[tuple(row[key] for key in keys)].append(index)
        rows_by_score[tuple(row[key] for key in SCORE_COLUMNS)].append(row)
    for rows in rows_by_score.values():
        _validate_comparable(rows)
    seed_indices = list(seeds_by_variant.values())
    estimates = [average_seeds([scores.estimates[i] for i in indices]) for indices in seed_indices]
    result_ids = scores.results.result_id.tolist()
    grouped = results.drop_duplicates(keys, ignore_index=True).assign(
        estimate=estimates,
        value=[estimate.value for estimate in estimates],
        result_ids=[[result_ids[index] for index in indices] for indices in seed_indices],
    )
    return grouped, list(variants)


def _validate_comparable(rows: Sequence[Mapping[str, str]]) -> None:
    """Raise unless all rows of one score have the same signature and origin."""

    def parse_rules(row: Mapping[str, str]) -> dict[str, str]:
        rules = dict(field.split(":", 1) for field in row["signature"].split("|"))
        return rules | {"origin": row["origin"]}

    first, *others = rows
    expected = parse_rules(first)
    for other in others:
        actual = parse_rules(other)
        differences = [
            f"{SIGNATURE_FIELDS.get(key, key)}: {expected.get(key, 'none')} against "
            f"{actual.get(key, 'none')}"
            for key in expected | actual
            if expected.get(key) != actual.get(key)
        ]
        if differences:
            raise InputError(
                f"{first['name']} and {other['name']} cannot be compared on {first['benchmark']}. "
                f"They differ in the {'; '.join(differences)}. Score both on the same data, with "
                "the same options and version of egokit."
            )
