"""The commands that list, download and check datasets."""

from typing import Annotated

from typer import Argument, Option, Typer

import egokit
from egokit.cli.options import PLAIN, Data
from egokit.utils.errors import InputError

app = Typer(help="List, download and check datasets.", **PLAIN)

Dataset = Annotated[str, Argument(help="A name from `egokit data list`, or a manifest's path.")]
AnnotationsOnly = Annotated[
    bool, Option("--annotations-only", help="Skip features and checkpoints.")
]


@app.command("list")
def list_datasets(data: Data = None) -> None:
    """Show every dataset, and how much of it is on disk."""
    from egokit.api.data import list_data
    from egokit.reporting.tables import Table

    print(Table("", list_data(data)))


@app.command()
def fetch(name: Dataset, data: Data = None, annotations_only: AnnotationsOnly = False) -> None:
    """Download, verify and unpack a dataset."""
    egokit.fetch_data(name, data, annotations_only=annotations_only)


@app.command()
def check(name: Dataset, data: Data = None, annotations_only: AnnotationsOnly = False) -> None:
    """Check a dataset's files against their hashes, and a benchmark's items and features."""
    from egokit.api.data import check_data
    from egokit.reporting.tables import Table

    report = check_data(name, data, annotations_only=annotations_only)
    print(Table("", report.drop(columns="ok")))
    if not report.ok.all():
        raise InputError(f"{name} is not ready.")
