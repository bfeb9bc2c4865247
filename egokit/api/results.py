"""Read, compare and tabulate results."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

import pandas as pd

from egokit.api.scoring import resolve_benchmark
from egokit.benchmarks.scores import NON_LABEL_COLUMNS, Scores, select_default_protocol
from egokit.io.tables import ColumnRoles, to_snake_case
from egokit.reporting.compare import compare_variants
from egokit.reporting.display import Table
from egokit.reporting.paper import make_paper_table, select_scores
from egokit.reporting.results import attach_items, read_scores
from egokit.reporting.sources import (
    concatenate_sources,
    expand_settings,
    group_variants,
    pool_sources,
    select_benchmark_notebooks,
    select_rows,
)
from egokit.utils.errors import InputError

type Source = str | Path | Scores


def _get_source_names(sources: Sequence[Source]) -> list[str]:
    """Return the shortest names that tell the sources apart."""
    full_names, stems = [], []
    for source in sources:
        if isinstance(source, Scores):
            models = source.results.get("model", pd.Series()).unique()
            full_names.append(models[0] if len(models) == 1 else "scores")
            stems.append(full_names[-1])
        else:
            full_names.append(str(source))
            stems.append(Path(source).stem)
    for names in (stems, full_names):
        if len(set(names) - {""}) == len(sources):
            return names
    return [f"{name} ({number})" for number, name in enumerate(full_names, 1)]


def _read_sources(
    paths: Iterable[Source | Iterable[Source]], read_path: Callable[[Path], Scores]
) -> dict[str, Scores]:
    sources = [s for p in paths for s in ([p] if isinstance(p, str | Path | Scores) else p)]
    if not sources:
        raise InputError("Expected at least one run directory, notebook or file of results.")
    loaded = (s if isinstance(s, Scores) else read_path(Path(s)) for s in sources)
    return dict(zip(_get_source_names(sources), loaded, strict=True))


def _merge_for_tables(sources: dict[str, Scores]) -> Scores:
    selected = {}
    for name, scores in sources.items():
        if not scores:
            raise InputError(f"{name} contains no results.")
        scores = select_benchmark_notebooks(scores)
        is_default = scores.results.index.isin(select_default_protocol(scores.results).index)
        selected[name] = scores.select(is_default)
    return concatenate_sources(selected)


def read_results(*paths: Source | Iterable[Source]) -> Scores:
    """Read and merge the results of executed notebooks, runs and `--json` files. No cache is used.

    Args:
        *paths: Notebooks that papermill executed, run directories, or files of `--json` output.
            An argument may also be an iterable of those, such as the result of `Path.glob`.

    Returns:
        Scores whose `results` have a column for each setting that differs, such as
        `retriever.loss`. A result that several sources repeat appears once. If results differ
        although their model, settings and seed are equal, the column `source` tells them apart.
        Only run directories provide `items`.

    Raises:
        InputError: A path has no scores, was edited, or is a notebook that failed.
    """
    sources = _read_sources(paths, lambda path: attach_items(read_scores(path), path))
    scores = pool_sources(concatenate_sources(sources))
    settings = expand_settings(scores.results, across_models=True)
    results = scores.results.assign(**settings)
    results["source"] = results.pop("qualifier")
    labels = results[["result_id", "model", "source", *settings]].drop_duplicates("result_id")
    items = scores.items.drop(columns=labels.columns[1:], errors="ignore").merge(labels)
    return replace(scores, results=results, items=items)


def _rescore_run(scores: Scores, directory: Path, by: str, **options: object) -> Scores:
    """Score a run's stored predictions again, for each value of the column `by`."""
    options["study"] = options.get("study") or next(
        directory.glob("provenance/studies/*.yaml"), None
    )
    load_task = cache(lambda name: resolve_benchmark(name, **options))  # type: ignore[arg-type]
    rescored = Scores()
    for row in scores.results.drop_duplicates("predictions").to_dict("records"):
        task, path = load_task(row["benchmark"]), directory / row["predictions"]
        sliced = task.score_file(path, "|partial:" in row["signature"], by=by)
        if row["signature"] not in set(sliced.results.signature):
            raise InputError(f"The data of {task.name} differs from that of the run {directory}.")
        labels = {name: value for name, value in row.items() if name not in NON_LABEL_COLUMNS}
        rescored += sliced.labelled(**{"file": "", **labels}).add_notes([row["note"]])
    return rescored


def load_compared_scores(
    paths: Sequence[Source | Iterable[Source]],
    benchmark: str | None = None,
    models: Sequence[str] = (),
    by: str | None = None,
    partial: bool = False,
    columns: ColumnRoles = None,
    **options: object,
) -> Scores:
    """Read or score the arguments of `compare`, and merge them."""
    benchmark = benchmark or ("captions" if options.get("references") else None)
    if options.get("protocol") and not benchmark:
        raise InputError(
            "Saved scores are compared under their own protocol. For another one, compare the "
            "prediction files, with --benchmark."
        )
    load_task = cache(lambda: resolve_benchmark(benchmark, columns=columns, **options))  # type: ignore[arg-type]
    suffixes = set()

    def read_path(path: Path) -> Scores:
        suffixes.add(path.suffix.lower())
        is_run = (path / "results.csv").is_file()
        if benchmark and not is_run and path.suffix.lower() != ".ipynb":
            return load_task().score_file(path, partial, columns, by)
        scores = select_benchmark_notebooks(read_scores(path))
        rows = select_rows(scores.results, "benchmark", [benchmark] if benchmark else [])
        scores = scores.select(scores.results.index.isin(rows.index))
        if by and is_run:
            return _rescore_run(scores, path, by, **options)
        return attach_items(scores, path) if len(set(models or rows.model)) <= 2 else scores

    sources = _read_sources(paths, read_path)
    for name, scores in sources.items():
        if (
            by
            and not scores.results.subset.str.contains(f"{to_snake_case(by)}=", regex=False).any()
        ):
            raise InputError(
                f"{name} has no scores by {by}. Save it with `--by {by}`, or compare run "
                "directories or prediction files."
            )
    scores = _merge_for_tables(sources)
    is_sweep = ".ipynb" in suffixes or not expand_settings(scores.results).empty
    return pool_sources(scores) if is_sweep or len(sources) == 1 else scores


def compare(
    *paths: Source | Iterable[Source],
    benchmark: str | None = None,
    models: Sequence[str] = (),
    metrics: Sequence[str] = (),
    by: str | None = None,
    partial: bool = False,
    **options: object,
) -> pd.DataFrame:
    """Compute the paired difference of each model from a baseline.

    Args:
        *paths: `Scores`, or anything that `read_results` reads. With `benchmark`, prediction files.
        benchmark: The benchmark on which to score prediction files, or to compare runs.
        models: The models to compare, the baseline first. By default, all.
        metrics: The metrics to compare. By default, all.
        by: A column of the clips. Adds a comparison for each of its values. A run's predictions
            are scored again for this, which needs its `data`.
        partial: Whether prediction files may omit items.
        **options: `data`, `study`, `references`, `video_ids`, `protocol` and `columns`, as for
            `score`.

    Returns:
        A row for each model and score, with a column for each setting that differs. `score` is the
        model's mean over seeds, and `value`, `ci_low` and `ci_high` its difference from `baseline`.
        `p_adjusted` is `p_value` after Holm's correction over all differences on that benchmark,
        and `significant` is whether it is below 0.05. `best` marks the best score.

    Raises:
        InputError: A path cannot be read, a name is unknown, no two results share a score, or
            results differ in their signature, origin or interval method.
    """
    scores = load_compared_scores(paths, benchmark, models, by, partial, **options)  # type: ignore[arg-type]
    return compare_variants(*group_variants(scores, models), metrics)


def table(
    *paths: Source | Iterable[Source],
    models: Sequence[str] = (),
    benchmarks: Sequence[str] = (),
    metrics: Sequence[str] = (),
    published: bool = False,
) -> Table:
    """Make one table for a paper, with a row for each model and combination of settings.

    Args:
        *paths: `Scores`, or anything that `read_results` reads.
        models: The rows, in this order. By default, all models.
        benchmarks: The groups of columns, in this order. By default, all benchmarks.
        metrics: The metrics. By default, those that papers report.
        published: Whether to add published scores for benchmarks scored on the official split.

    Returns:
        The means over seeds, as a table with the methods `latex()` and `markdown()`.

    Raises:
        InputError: A path cannot be read, a name is unknown, or the results in one column differ
            in their signature or origin.
    """
    scores = pool_sources(_merge_for_tables(_read_sources(paths, read_scores)))
    variants, variant_columns = group_variants(scores, models, benchmarks)
    return make_paper_table(select_scores(variants, metrics), variant_columns, published)
