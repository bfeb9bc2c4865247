"""The command line: argument parsing only. Commands import late, so that `--help` is instant."""

import atexit
import gc
import sys
from typing import Annotated

from typer import Exit, Option, Typer

import egokit
from egokit.cli import data, models, results, scoring, studies, videos
from egokit.cli.options import PLAIN
from egokit.utils.errors import InputError, JavaError

app = Typer(help=egokit.__doc__, pretty_exceptions_enable=False, **PLAIN)
for group in (studies, models, scoring, results, videos):
    app.add_typer(group.app)
app.add_typer(data.app, name="data")


def print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"egokit {egokit.__version__}")
        raise Exit


@app.callback()
def parse_global_options(
    version: Annotated[
        bool, Option("--version", callback=print_version, help="Print the version and exit.")
    ] = False,
) -> None:
    pass


def skip_final_collection() -> None:
    """Avoid scanning every imported object at exit, unless triton would report a leak."""
    if "triton" not in sys.modules:
        gc.freeze()


def main() -> None:
    atexit.register(skip_final_collection)
    gc.set_threshold(200_000)  # Imports create millions of objects, none of them garbage.
    try:
        app()
    except (InputError, JavaError, OSError) as error:
        sys.exit(f"egokit: {error}")
