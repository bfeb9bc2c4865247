"""The options that several commands take, and how commands print rows."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from egokit.utils.errors import InputError

PLAIN: dict[str, Any] = {"no_args_is_help": True, "rich_markup_mode": None, "add_completion": False}

Data = Annotated[
    Path | None, Option(help="Searched recursively. Default: $EGOKIT_DATA, or ./data.")
]
Json = Annotated[bool, Option("--json", help="Print a list of rows, with values as fractions.")]
Partial = Annotated[bool, Option("--partial", help="Skip missing items instead of failing.")]
StudyFile = Annotated[str | None, Option(help="The study file that declares the benchmark.")]
By = Annotated[str | None, Option(help="Also score each value of this column of the clips.")]
References = Annotated[
    list[Path] | None, Option(help="A file of ground-truth captions, for `captions`. Repeatable.")
]
VideoIds = Annotated[
    Path | None, Option(help="A file with the video of each clip of --references.")
]
Protocol = Annotated[str | None, Option(help="coco or paper.")]
Settings = Annotated[
    list[str] | None, Option("--set", help="KEY=VALUE, of the study or a notebook.")
]
Columns = Annotated[
    list[str] | None,
    Option("--column", help="ROLE=NAME: which column or key holds what. Repeatable."),
]


def parse_assignments(assignments: list[str] | None, option: str) -> dict[str, str]:
    """Parse the values of a repeated option such as `--set KEY=VALUE`."""
    values = {}
    for assignment in assignments or ():
        key, equals, value = assignment.partition("=")
        if not equals:
            raise InputError(f"{option} needs a name, = and a value, not {assignment!r}.")
        values[key] = value
    return values


def parse_settings(assignments: list[str] | None) -> dict[str, Any]:
    """Parse the YAML values of `--set KEY=VALUE` options."""
    from egokit.io.text import parse_yaml

    values = parse_assignments(assignments, "--set")
    return {key: parse_yaml(text, f"--set {key}") for key, text in values.items()}
