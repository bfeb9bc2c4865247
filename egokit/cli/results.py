"""The commands that compare and tabulate results, and the output of scores."""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, Typer

import egokit
from egokit.cli.options import (
    By,
    Columns,
    Data,
    Json,
    Partial,
    Protocol,
    References,
    StudyFile,
    VideoIds,
    parse_assignments,
)
from egokit.utils.errors import log

if TYPE_CHECKING:
    import pandas as pd

    from egokit.benchmarks.scores import Scores

app = Typer()

Latex = Annotated[Path | None, Option(help="Also write LaTeX to this .tex file.")]
Results = Annotated[
    list[Path], Argument(help="Run directories, executed notebooks or `--json` output.")
]


def print_rows(
    rows: pd.DataFrame, format_table: Callable[[pd.DataFrame], object], as_json: bool
) -> None:
    from egokit.reporting.results import to_records

    print(json.dumps(to_records(rows), indent=1) if as_json else format_table(rows))


def print_scores(scores: Scores, as_json: bool) -> None:
    """Print scores to stdout, and their notes to stderr."""
    from egokit.reporting.formatting import collect_notes
    from egokit.reporting.results import encode_scores
    from egokit.reporting.tables import make_score_listing

    print_rows(encode_scores(scores) if as_json else scores.results, make_score_listing, as_json)
    for benchmark, rows in scores.results.groupby("benchmark", sort=False):
        for note in collect_notes(rows):
            log.warning("%s: %s", benchmark, note)


@app.command()
def compare(
    results: Results,
    benchmark: Annotated[
        str | None, Option(help="Compare prediction files, or runs, on this.")
    ] = None,
    model: Annotated[list[str] | None, Option(help="Only these, the baseline first.")] = None,
    metric: Annotated[list[str] | None, Option(help="Only these.")] = None,
    by: By = None,
    items: Annotated[
        int, Option(min=0, help="For two models, list this many items on which they differ most.")
    ] = 5,
    latex: Latex = None,
    data: Data = None,
    references: References = None,
    video_ids: VideoIds = None,
    protocol: Protocol = None,
    study: StudyFile = None,
    columns: Columns = None,
    partial: Partial = False,
    as_json: Json = False,
) -> None:
    """Show paired differences from the first result, with intervals and corrected p-values."""
    from egokit.api.results import load_compared_scores
    from egokit.reporting import compare as comparison
    from egokit.reporting.latex import validate_latex_path, write_latex
    from egokit.reporting.sources import group_variants

    if latex:
        validate_latex_path(latex)
    roles = parse_assignments(columns, "--column")
    options = {"data": data, "references": references or (), "protocol": protocol, "study": study}
    scores = load_compared_scores(
        results, benchmark, model or (), by, partial, roles, video_ids=video_ids, **options
    )
    variants = group_variants(scores, model or ())
    rows = comparison.compare_variants(*variants, metric or ())
    tables = [comparison.make_comparison_table(g) for _, g in rows.groupby("benchmark", sort=False)]
    if latex:
        write_latex(latex, "\n".join(table.latex() for table in tables))
    if items and not as_json:
        tables += comparison.make_disagreement_tables(scores, *variants, items)
    print_rows(rows, lambda _: "\n\n".join(map(repr, tables)), as_json)


@app.command()
def table(
    results: Results,
    model: Annotated[list[str] | None, Option(help="Only these, in this order.")] = None,
    benchmark: Annotated[list[str] | None, Option(help="Only these, in this order.")] = None,
    metric: Annotated[list[str] | None, Option(help="Default: those that papers report.")] = None,
    published: Annotated[bool, Option("--published", help="Add published scores.")] = False,
    latex: Latex = None,
) -> None:
    """Make one table for a paper, of several models, settings and benchmarks."""
    from egokit.reporting.latex import write_latex

    paper_table = egokit.table(
        *results,
        models=model or (),
        benchmarks=benchmark or (),
        metrics=metric or (),
        published=published,
    )
    if latex:
        write_latex(latex, paper_table.latex())
    print(paper_table)
