"""The commands that score predictions and write a challenge submission."""

from pathlib import Path
from typing import Annotated, Any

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
from egokit.cli.results import print_rows, print_scores
from egokit.utils.errors import InputError, log

app = Typer()


@app.command()
def score(
    benchmark: Annotated[str, Argument(help="A benchmark's id, or `captions` for your own.")],
    predictions: Annotated[Path, Argument(help="A file, or a directory with one per process.")],
    data: Data = None,
    references: References = None,
    video_ids: VideoIds = None,
    protocol: Protocol = None,
    study: StudyFile = None,
    partial: Partial = False,
    column: Columns = None,
    by: By = None,
    explain: Annotated[bool, Option("--explain", help="Rescore under other conventions.")] = False,
    as_json: Json = False,
) -> None:
    """Score a file of predictions."""
    from egokit.reporting.formatting import collect_notes
    from egokit.reporting.tables import explanation

    options: dict[str, Any] = {
        "references": references or (),
        "video_ids": video_ids,
        "protocol": protocol,
        "study": study,
        "partial": partial,
        "columns": parse_assignments(column, "--column"),
    }
    if not explain:
        return print_scores(egokit.score(benchmark, predictions, data, by=by, **options), as_json)
    if by:
        raise InputError("--explain rescores the whole benchmark. Give it without --by.")
    rows = egokit.explain(benchmark, predictions, data, **options)
    print_rows(rows, explanation, as_json)
    for note in collect_notes(rows):
        log.warning("%s: %s", benchmark, note)


@app.command()
def submission(
    predictions: Annotated[Path, Argument(help="Scores, embeddings or lists for ek100_mir.")],
    sls: Annotated[
        tuple[int, int, int],
        Option(help="Your levels of supervision, 0 to 5: pre-training, labels and training data."),
    ],
    out: Annotated[Path, Option(help="The zip file to write.")] = Path("submission.zip"),
    data: Data = None,
    column: Columns = None,
) -> None:
    """Write the file that the EPIC-KITCHENS-100 retrieval challenge takes."""
    columns = parse_assignments(column, "--column")
    print(egokit.write_submission(predictions, out, data, sls=sls, columns=columns))
