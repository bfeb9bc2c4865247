"""Validation of notebook parameters. papermill itself only warns about a misspelt one."""

import ast
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

from egokit.io.text import parse_yaml
from egokit.study.spec import use_copied_studies
from egokit.utils.errors import InputError, make_unknown_name_error

INJECTED_CELL_PREFIX = "# Parameters\n"  # papermill starts the cell that it adds with this.


def parse_assignments(source: str) -> dict[str, Any]:
    """Return the names that a cell assigns, with their values where those are literals."""
    values = {}
    for statement in ast.parse(source).body:
        if isinstance(statement, ast.Assign) and isinstance(statement.targets[0], ast.Name):
            try:
                values[statement.targets[0].id] = ast.literal_eval(statement.value)
            except ValueError:
                values[statement.targets[0].id] = None
    return values


def parse_parameters(
    parameters: Mapping[str, object], defaults: Mapping[str, object]
) -> dict[str, object]:
    """Reject unknown names, and parse the lists and mappings that `papermill -p` passes as text."""
    values = {}
    for name, value in parameters.items():
        if name not in defaults:
            raise make_unknown_name_error("parameter", name, defaults)
        default = defaults[name]
        if isinstance(default, list | dict):
            if isinstance(value, str):
                value = parse_yaml(value, f"The parameter {name}")
            if isinstance(default, list) and not isinstance(value, list | dict):
                value = [value]
            if not isinstance(value, type(default)):
                raise InputError(f"Expected {name} in the form {default!r}, got {value!r}.")
        values[name] = value
    return values


def setup() -> None:
    """Start a notebook: validate the parameters that papermill injected, and set the plot theme.

    Among notebooks that `egokit notebooks` copied out, a study's name then means its edited copy.

    Raises:
        InputError: A parameter does not exist, or is not a list or mapping where its default is.
    """
    from IPython import get_ipython

    from egokit.reporting import plots

    plots.use_theme()
    use_copied_studies()
    if (shell := get_ipython()) is None:
        return
    namespace = shell.user_ns
    for previous_cell, cell in pairwise(namespace["In"]):
        if cell.startswith(INJECTED_CELL_PREFIX):
            injected = {name: namespace[name] for name in parse_assignments(cell)}
            namespace |= parse_parameters(injected, parse_assignments(previous_cell))
            break
