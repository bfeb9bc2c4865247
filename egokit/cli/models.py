"""The commands that evaluate and train models."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

import egokit
from egokit.cli.options import (
    By,
    Data,
    Json,
    Partial,
    Settings,
    StudyFile,
    parse_settings,
)
from egokit.cli.results import print_scores

app = Typer()


@app.command()
def evaluate(
    model: Annotated[
        str, Option(help="A baseline, checkpoint, directory, Hugging Face name or file.py:Class.")
    ],
    benchmarks: Annotated[list[str] | None, Argument(help="Default: all that can run.")] = None,
    data: Data = None,
    study: StudyFile = None,
    settings: Annotated[
        list[str] | None, Option("--set", help="KEY=VALUE, of the model. Repeatable.")
    ] = None,
    samples: Annotated[int | None, Option(help="Feature vectors sampled per clip.")] = None,
    index: Annotated[Path | None, Option(help="References for a vision-language model.")] = None,
    split: Annotated[str | None, Option(help="test, or val while you choose settings.")] = None,
    partial: Partial = False,
    by: By = None,
    as_json: Json = False,
) -> None:
    """Run a model on benchmarks, and score it."""
    model_settings = parse_settings(settings)
    if index:
        model_settings["library"] = str(index)
    scores = egokit.evaluate(
        model,
        benchmarks or (),
        data,
        study=study,
        settings=model_settings,
        samples=samples,
        split=split,
        partial=partial,
        by=by,
    )
    from egokit.utils.distributed import is_first_process  # Imports NumPy.

    if is_first_process():
        print_scores(scores, as_json)


@app.command()
def train(
    kind: Annotated[str, Argument(help="retriever, hybrid, mlp or captioner.")],
    study: Annotated[str, Argument(help="demo, paper, cooking, or a YAML path.")],
    data: Data = None,
    out: Annotated[Path | None, Option(help="A new directory. Default: in the cache.")] = None,
    benchmark: Annotated[
        str | None, Option(help="Train for this benchmark, without its unseen scenarios.")
    ] = None,
    settings: Settings = None,
) -> None:
    """Train a study's model, and print its directory. An interrupted run resumes."""
    print(egokit.train(kind, study, data, out, benchmark, parse_settings(settings)))
