"""Selection of a table's id column and its column of predictions, choices or ground truths.

Only a documented name or layout selects a column. The values can make that selection ambiguous:
the reader then raises an error with the competing columns and the `--column` option to add.
"""

import fnmatch
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import pandas as pd

from egokit.benchmarks.readers.rows import KEY, VALUE, LayoutHints, read_rows
from egokit.benchmarks.readers.source import PredictionSource, format_option
from egokit.io.tables import as_text
from egokit.utils.errors import InputError, format_items

MAX_PREVIEW_COLUMNS = 15


@dataclass(frozen=True)
class Role:
    """The purpose of a column, and its recognized names in order of preference."""

    name: str  # As in `--column NAME=...`.
    specific_names: Sequence[str]
    generic_names: Sequence[str]  # These have other meanings too: a `caption` may be the truth.
    selected: str | None = None  # By the user. Empty if the file has no such column.
    opposite_prefixes: tuple[str, ...] = ()  # Words that start so name the opposite role.

    @property
    def names(self) -> list[str]:
        return [self.selected] if self.selected else [*self.specific_names, *self.generic_names]

    def suggest_column(self, columns: Iterable[str]) -> list[str]:
        """Return the first column that an error may suggest without swapping two roles."""
        return [
            name
            for name in columns
            if not any(word.startswith(self.opposite_prefixes) for word in re.split(r"[\W_]", name))
        ][:1]


@dataclass(frozen=True)
class ColumnRequest:
    """The two roles to read, and what is already known about the items."""

    id_role: Role
    value_role: Role
    is_plausible: Callable[[list[object]], bool]  # Whether these cells could play `value_role`.
    formats: str  # The supported layouts, for error messages.
    items: pd.DataFrame = field(default_factory=pd.DataFrame)  # The benchmark's, indexed by id.
    is_ground_truth: Callable[[str, object], bool] = lambda item_id, cell: False
    ignored_columns: Collection[str] = ()


@dataclass(frozen=True)
class SelectedColumns:
    """`ids` is None if the file has none. `table` holds all its columns."""

    ids: list[str] | None
    cells: list[object]
    table: pd.DataFrame


def read_source_columns(
    source: PredictionSource, request: ColumnRequest
) -> tuple[list[str] | None, list[object]]:
    """Return the ids and the predictions of all files of `source`."""
    selections = [read_columns(path, request) for path in source.files]
    cells = [cell for selection in selections for cell in selection.cells]
    if any(selection.ids is None for selection in selections):
        source.assume_order(["id"], is_confirmed=request.id_role.selected == "")
        return None, cells
    return [name for selection in selections for name in selection.ids or ()], cells


def read_columns(path: Path, request: ColumnRequest) -> SelectedColumns:
    id_role, value_role, known_ids = request.id_role, request.value_role, set(request.items.index)
    hints = LayoutHints(id_role.names, value_role.names, known_ids, id_role.name, id_role.selected)
    table = read_rows(path, hints)
    if set(table) in ({VALUE}, {KEY, VALUE}):
        ids = None
        if id_role.selected != "" and KEY in table:
            ids = to_texts(table[KEY])
        elif id_role.selected != "":
            _validate_no_embedded_ids(table[VALUE], known_ids, id_role, path)
        return SelectedColumns(ids, table[VALUE].tolist(), table)
    # The documented layout without a header is an id and then a value.
    if list(table) == ["1", "2"] and all(
        x in known_ids or " " not in x for x in to_texts(table["1"])
    ):
        id_role, value_role = (
            replace(id_role, generic_names=["1"]),
            replace(value_role, generic_names=["2"]),
        )
        request = replace(request, id_role=id_role, value_role=value_role)
    id_columns, id_problem = _find_id_column(table, request, path)
    ids = _to_ids(table[id_columns[0]], known_ids) if id_columns else None
    columns, problem = _find_value_columns(table.drop(columns=id_columns), ids, request, path)
    if id_problem or problem:
        options = [format_option(id_role.name, *id_columns)] * bool(id_problem)
        options += [format_option(value_role.name, *columns)] * bool(problem)
        raise InputError(
            f"{path} has the columns {_format_preview(table)}. {f'{id_problem} {problem}'.strip()} "
            f"Select the columns, such as {' '.join(options)}"
        )
    if len(columns) == 1:
        return SelectedColumns(ids, table[columns[0]].tolist(), table)
    rows = table[columns].to_numpy(object)
    return SelectedColumns(ids, [[x for x in row if as_text(x).strip()] for row in rows], table)


def to_texts(cells: Iterable[object]) -> list[str]:
    return [as_text(cell).strip() for cell in cells]


def _to_ids(cells: Iterable[object], known_ids: Collection[str]) -> list[str]:
    """pandas writes integers as `7.0` once their column has had a missing value."""
    return [
        name[:-2]
        if name.endswith(".0") and name not in known_ids and name[:-2] in known_ids
        else name
        for name in to_texts(cells)
    ]


def _validate_no_embedded_ids(cells: pd.Series, ids: set[str], role: Role, path: Path) -> None:
    """Lines are matched by their order only if they do not contain their ids."""
    distinctive_ids = {name for name in ids if not name.isdigit() and not name.isalpha()}
    text = "\n".join(to_texts(cells)) if distinctive_ids else ""
    matches = distinctive_ids.intersection(re.split(r"""[\s,;|:()\[\]"']+""", text))
    if 2 * len(matches) > len(cells):
        raise InputError(
            f"{path} has ids inside its lines, such as {min(matches)!r}. Start each line with its "
            f"id and a tab, or add {format_option(role.name, '')} to match lines by order."
        )


def _format_preview(table: pd.DataFrame) -> str:
    first_row = table.iloc[0, :MAX_PREVIEW_COLUMNS]
    previews = [f"{name!r} ({as_text(cell)[:40]})" for name, cell in first_row.items()]
    if omitted_count := table.shape[1] - len(first_row):
        previews.append(f"{omitted_count:,} more")
    return " ".join(", ".join(previews).split())


def _get_selected_columns(table: pd.DataFrame, role: Role, path: Path) -> list[str]:
    pattern = str(role.selected)
    if names := [pattern] if pattern in table else fnmatch.filter(table, pattern):
        return names
    raise InputError(
        f"{path} has no column {pattern!r} for {role.name}. It has {format_items(table, 30)}."
    )


def _find_id_column(
    table: pd.DataFrame, request: ColumnRequest, path: Path
) -> tuple[list[str], str]:
    """Return at most one column, and a problem if that column is only a suggestion."""
    role = request.id_role
    if role.selected is not None:
        return (_get_selected_columns(table, role, path)[:1] if role.selected else []), ""
    named = [name for name in role.names if name in table]
    if len(set(named) & set(role.specific_names)) == 1:
        return named[:1], ""
    values = {name: to_texts(table[name]) for name in table}
    known_ids = set(request.items.index) or set(values[named[0]] if named else ())
    candidates = [
        name
        for name, ids in values.items()
        if name not in request.value_role.names
        if known_ids.issuperset(ids) and 2 * len(set(ids)) > len(table)
    ]
    if not named:
        hint = f"If the rows are in order, add {format_option(role.name, '')}."
        return candidates[:1], f"No column is known to hold ids. {hint}"
    if others := [name for name in candidates if values[name] != values[named[0]]]:
        return others[:1], f"The ids could be in {format_items([named[0], *others])}."
    return named[:1], ""


def _find_value_columns(
    table: pd.DataFrame, ids: list[str] | None, request: ColumnRequest, path: Path
) -> tuple[list[str], str]:
    """Return the columns, and a problem if they are only a suggestion."""
    role = request.value_role
    if role.selected:
        return _get_selected_columns(table, role, path), ""
    ids = ids or list(request.items.index)
    cells = {name: table[name].tolist() for name in table}

    def compute_truth_fraction(name: str) -> float:
        return sum(map(request.is_ground_truth, ids, cells[name])) / len(table)

    def is_benchmark_column(name: str) -> bool:
        column = request.items.get(name)
        return column is not None and to_texts(column.reindex(ids)) == to_texts(cells[name])

    def is_constant(name: str) -> bool:
        """As a prompt or a model's name is."""
        return len(table) > 1 and len(set(to_texts(cells[name]))) == 1

    named = next((name for name in role.names if name in table), None)
    others = [
        name
        for name in table
        if name not in (named, *request.id_role.names, *request.ignored_columns)
        if not (named and cells[name] == cells[named]) and not is_benchmark_column(name)
    ]
    if named and not others:
        return [named], ""
    others = [x for x in others if request.is_plausible(cells[x]) and compute_truth_fraction(x) < 1]
    others.sort(key=is_constant)
    if not named:
        complete = [name for name in others if table[name].notna().mean() > 0.5]
        problem = f"No column is known to hold the {role.name}s. {request.formats}"
        return role.suggest_column(complete), problem
    if (truth_fraction := compute_truth_fraction(named)) == 1:
        return (others or [named])[:1], f"Its {named!r} holds the ground truth."
    if named in role.specific_names:
        others = [name for name in others if name in role.specific_names or name.startswith(named)]
    elif truth_fraction <= 0.5:
        others = [name for name in others if not is_constant(name)]
    if others:
        problem = f"The {role.name}s could be in {format_items([named, *others])}."
        return role.suggest_column([*others, named]), problem
    return [named], ""
