"""The stored format of results: `--json` output, a run's `results.csv`, and executed notebooks.

All three hold the same rows. Each row has an encoded `estimate`, so no cache is needed to read it.
"""

import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pandas as pd

from egokit.benchmarks.scores import COLUMNS, PROTOCOL_COLUMNS, SCORE_COLUMNS, Scores
from egokit.io.arrays import is_array_file, read_arrays
from egokit.io.tables import read_table
from egokit.io.text import check_version, read_json
from egokit.metrics.intervals import Estimate
from egokit.utils import storage
from egokit.utils.errors import InputError

FORMAT_VERSION = 2  # Version 1 had bootstrap samples in the files that `resamples` names.
NOTEBOOK_KEY = "egokit"  # In the metadata of a cell's output.
TEXT_COLUMNS = [*SCORE_COLUMNS, *PROTOCOL_COLUMNS, "signature", "model", "origin", "note"]
NAME_COLUMNS = ["resamples", "result_id", "fingerprint", "notebook"]  # Text, where present.
# Text that a spreadsheet runs as a formula. Leading quotes match too, so escaping is reversible.
FORMULA = r"(?='*\s*[=+\-@])"
BOOTSTRAP_NOTE = (
    "Stored by egokit 0.3.0 or earlier, whose bootstrap intervals can be too narrow: score again."
)


def to_records(table: pd.DataFrame) -> list[dict[str, object]]:
    """Return JSON-compatible rows, with None for missing values."""
    return list(table.astype(object).where(table.notna(), None).to_dict("records"))


def to_csv(table: pd.DataFrame) -> str:
    """Return CSV text, with a quote before any text that a spreadsheet would run as a formula."""

    def escape_formula(cell: object) -> object:
        return f"'{cell}" if isinstance(cell, str) and re.match(FORMULA, cell) else cell

    escaped = table.map(escape_formula).rename(columns=escape_formula)
    return str(escaped.to_csv(index=False, lineterminator="\n"))


def encode_scores(scores: Scores) -> pd.DataFrame:
    """Return the self-contained, versioned rows that `read_scores` reads."""
    return scores.encode_results().assign(format_version=FORMAT_VERSION)


def embed_in_notebook(scores: Scores) -> None:
    """Store scores in the current cell's output, if a notebook is being executed in batch mode."""
    from IPython import get_ipython
    from IPython.display import publish_display_data

    # Only an interactive frontend, such as JupyterLab, allows standard input.
    request = getattr(get_ipython(), "parent_header", {})
    if not request.get("content", {}).get("allow_stdin", True):
        # Frontends and nbval ignore an output that has only metadata.
        publish_display_data({}, {NOTEBOOK_KEY: to_records(encode_scores(scores))})


def _read_notebook(path: Path) -> pd.DataFrame:
    notebook, rows = read_json(path), []
    try:
        execution = notebook["metadata"].get("papermill", {})
        for cell in notebook["cells"]:
            for output in cell.get("outputs", ()):
                rows += output.get("metadata", {}).get(NOTEBOOK_KEY, ())
    except (KeyError, TypeError, AttributeError):
        raise InputError(f"{path} is not a Jupyter notebook.") from None
    if execution.get("exception") or execution.get("end_time", "") is None:
        raise InputError(f"{path} failed or is still running, so its scores are incomplete.")
    if not rows:
        raise InputError(
            f"{path} contains no scores. Execute it with papermill, which stores the results of "
            "`study.evaluate` and `study.score` in the output notebook."
        )
    return pd.DataFrame(rows)


def _read_rows(path: Path) -> pd.DataFrame:
    if is_array_file(path):
        raise InputError(f"{path} contains arrays. To compare predictions, add --benchmark.")
    try:
        rows = read_table(path, dict.fromkeys(COLUMNS, ()))
    except InputError as error:
        raise InputError(f"{error} To compare predictions, add --benchmark.") from None
    if path.suffix.lower() != ".json":
        rows = rows.replace(f"^'{FORMULA}", "", regex=True)
    rows = rows[rows.signature != ""]  # Published scores have no estimates.
    if rows.empty:
        raise InputError(f"{path} contains no measured or synthetic scores.")
    for column in rows.columns.difference([*TEXT_COLUMNS, *NAME_COLUMNS]):
        with suppress(ValueError):
            rows[column] = pd.to_numeric(rows[column])
    return rows


def _read_bootstrap_estimates(rows: pd.DataFrame, path: Path) -> list[Estimate]:
    samples_by_file = {}
    for name in rows.resamples.unique():
        directories = (path.parent, storage.get_cache_directory())
        candidates = [directory / "resamples" / Path(name).name for directory in directories]
        if not (file := next(filter(Path.is_file, candidates), None)):
            raise InputError(
                f"{path} was written by egokit 0.3.0 or earlier, and its file resamples/{name} is "
                "neither beside it nor in the cache. Rerun the command that wrote it."
            )
        arrays = read_arrays(file)
        samples_by_file[name] = dict(zip(arrays["keys"], arrays["draws"], strict=True))
    return [
        Estimate.from_bootstrap(samples_by_file[name][storage.hash_values(*key)])
        for name, *key in rows[["resamples", *SCORE_COLUMNS, "signature"]].to_numpy()
    ]


def _decode_rows(rows: pd.DataFrame, path: Path) -> Scores:
    rows = rows.reindex(columns=rows.columns.union(TEXT_COLUMNS, sort=False), fill_value="")
    rows = rows.reset_index(drop=True)
    version = int(rows.pop("format_version").max()) if "format_version" in rows else 1
    if version == 1 and "resamples" in rows:
        results = rows.drop(columns="resamples").assign(interval="bootstrap")
        estimates = tuple(_read_bootstrap_estimates(rows, path))
        return Scores(results, pd.DataFrame(), estimates).add_notes([BOOTSTRAP_NOTE])
    if "estimate" not in rows:
        raise InputError(
            f"{path} has no `estimate` column. Pass a run directory, an executed notebook, or the "
            "--json output of `egokit score` or `egokit evaluate`."
        )
    check_version(version, FORMAT_VERSION, path)
    return Scores.decode(rows)


def read_scores(path: Path) -> Scores:
    """Read a run directory, its `results.csv`, `--json` output or an executed notebook."""
    path = path / "results.csv" if path.is_dir() else path
    if not path.is_file():
        raise InputError(f"{path} is not a file.")
    rows = _read_notebook(path) if path.suffix.lower() == ".ipynb" else _read_rows(path)
    try:
        scores = _decode_rows(rows, path)
        values = pd.Series([estimate.value for estimate in scores.estimates])
        is_edited = (scores.results.value.astype(float) - values).abs() > 1e-3
    except InputError:
        raise
    except (KeyError, ValueError) as error:
        raise InputError(f"{path} was edited, and a row is now invalid: {error}") from None
    if is_edited.any():
        score = " ".join(scores.results.loc[is_edited.idxmax(), ["model", *SCORE_COLUMNS]])
        raise InputError(f"{path} was edited: {score.strip()} does not match its estimate.")
    return scores


def attach_items(scores: Scores, path: Path) -> Scores:
    """Add the per-item statistics that a run directory stores beside its predictions."""
    if "predictions" not in scores.results:
        return scores
    directory = path if path.is_dir() else path.parent
    results, tables = scores.results.assign(result_id=scores.results.predictions), []
    for row in results.drop_duplicates("result_id").itertuples():
        if (file := (directory / row.predictions).with_suffix(".items.parquet")).is_file():
            keys = {"result_id": row.result_id, "benchmark": row.benchmark}
            tables.append(pd.read_parquet(file).assign(**keys))
    items = pd.concat(tables or [scores.items], ignore_index=True)
    return replace(scores, results=results, items=items)
