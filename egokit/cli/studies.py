"""The commands that run studies."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

import egokit
from egokit.cli.options import (
    Data,
    Settings,
    parse_settings,
)

app = Typer()


@app.command()
def run(
    study: Annotated[str, Argument(help="demo, paper, cooking, a YAML file or a run.")] = "demo",
    data: Data = None,
    out: Annotated[Path | None, Option(help="Default: runs/STUDY.")] = None,
    only: Annotated[list[str] | None, Option(help="A notebook to run. Repeatable.")] = None,
    settings: Settings = None,
    jobs: Annotated[int | None, Option(min=1, help="Notebooks to run at once.")] = None,
) -> None:
    """Run a study's notebooks, to its tables, figures and report."""
    print(egokit.run(study, data, out, only or (), parse_settings(settings), jobs))


@app.command()
def verify(run: Annotated[Path, Argument(help="A run's directory.")], data: Data = None) -> None:
    """Rescore a run's predictions, and fail if a score or an input differs."""
    print(f"{run}: all {egokit.verify(run, data):,} scores are verified.")


@app.command()
def cache(
    older_than: Annotated[
        float | None,
        Option(min=0, metavar="DAYS", help="First delete what has not been used for this long."),
    ] = None,
) -> None:
    """Show the cache's size, and prune it by age."""
    from egokit.reporting.cache import make_cache_table

    print(make_cache_table(older_than))


@app.command()
def notebooks(
    directory: Annotated[Path, Argument(help="A new directory.")] = Path("notebooks"),
) -> None:
    """Copy the notebooks and the study files out, for editing."""
    print(egokit.copy_notebooks(directory))
