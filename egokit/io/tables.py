"""The table reader: CSV as people save it, JSON, JSON Lines and Parquet."""

import csv
import io
import json
import re
from collections.abc import Callable, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd

from egokit.io.text import parse_json, read_text, split_lines, wrap_memory_errors
from egokit.utils.errors import InputError, format_items, make_unknown_name_error

Synonyms = Mapping[str, Sequence[str]]  # For each role, other column names in order of preference.
ColumnRoles = Mapping[str, str] | None  # A user's `--column ROLE=NAME`. An empty name means "none".

MAX_HEADER_LINE = 20  # A title may precede the header.
COLUMN_HINT = " Name a column with --column ROLE=NAME, or under `columns:` in a study file."
SEPARATORS = ",;\t|"
JSON_LINES = (".jsonl", ".ndjson")
STRUCTURED = (".json", *JSON_LINES, ".parquet")


def to_snake_case(name: object) -> str:
    return re.sub(r"[\s-]+", "_", str(name).strip().lower())


def resolve_column_roles(columns: ColumnRoles, synonyms: Synonyms) -> dict[str, str]:
    """Return `columns` keyed by canonical role. A user may give a synonym, such as `id`."""
    roles = {synonym: role for role in reversed(list(synonyms)) for synonym in synonyms[role]}
    roles |= {role: role for role in synonyms}
    overrides = {}
    for role, name in (columns or {}).items():
        if to_snake_case(role) not in roles:
            raise make_unknown_name_error("column role", role, synonyms)
        overrides[roles[to_snake_case(role)]] = to_snake_case(name or "")
    return overrides


def _match_columns(
    header: Sequence[str], synonyms: Synonyms, overrides: Mapping[str, str]
) -> dict[str, str]:
    """Map each role that `header` provides to its column: the override, or else a synonym."""
    matches = {role: name for role, name in overrides.items() if name and name in header}
    for role, aliases in synonyms.items():
        reserved = {*matches.values(), *(set(synonyms) - set(overrides) - {role})}
        names = [name for name in (role, *aliases) if name in header and name not in reserved]
        if names and role not in overrides:
            matches[role] = names[0]
    return matches


def _format_roles(synonyms: Synonyms, overrides: Mapping[str, str]) -> str:
    return " and ".join(
        overrides.get(role) or (f"{role} (or {', '.join(aliases)})" if aliases else role)
        for role, aliases in synonyms.items()
    )


def parse_csv(text: str, path: Path, is_header: Callable[[list[str]], bool]) -> pd.DataFrame | None:
    """Return the rows below the first line that `is_header` accepts, or None without one."""
    for line_number, line in enumerate(islice(io.StringIO(text, newline=""), MAX_HEADER_LINE), 1):
        for separator in SEPARATORS:
            (header,) = csv.reader([line[:100_000]], delimiter=separator, skipinitialspace=True)
            if is_header([to_snake_case(cell) for cell in header]):
                while not header[-1].strip():
                    header.pop()
                return parse_rows(text, path, separator, header, line_number)
    return None


def parse_rows(
    text: str, path: Path, separator: str, header: Sequence[str], skipped_lines: int = 0
) -> pd.DataFrame:
    """Parse the rows after `skipped_lines` into a table of strings, indexed by line number."""
    with wrap_memory_errors(path):
        body = islice(io.StringIO(text, newline=""), skipped_lines, None)
        reader = csv.reader(body, delimiter=separator, skipinitialspace=True, strict=True)
        rows = {}
        try:
            for row in reader:
                if not "".join(row).strip():
                    continue
                if len(row) < len(header) or "".join(row[len(header) :]).strip():
                    raise csv.Error(f"{len(row)} fields under a header of {len(header)}")
                rows[skipped_lines + reader.line_num] = row[: len(header)]
        except csv.Error as error:
            raise InputError(
                f"{path}, line {skipped_lines + reader.line_num}: {error}. "
                f"Give every field, and put double quotes around text that contains {separator!r}."
            ) from None
        return pd.DataFrame(list(rows.values()), list(rows), header, dtype=str)


def as_text(value: object) -> str:
    if isinstance(value, list | dict):
        return json.dumps(value, default=str)
    return "" if value is None or value != value else str(value)


class Records(dict[int, Any]):
    """The values of a JSON Lines or Parquet file, by line number."""


def parse_values(text: str, path: Path) -> Any:
    """Return the value of a JSON document, or the `Records` of JSON Lines under any suffix."""
    is_json_lines = path.suffix.lower() in JSON_LINES and not re.match(r"\s*\[\s*{", text)
    if not (is_json_lines or re.match(r"\s*{.*}\s*\n\s*{", text)):
        return parse_json(text, path)
    with wrap_memory_errors(path):
        lines = enumerate(split_lines(text), 1)
        return Records(
            {n: parse_json(line, f"{path}, line {n}") for n, line in lines if line.strip()}
        )


def read_values(path: Path) -> Any:
    """Return the contents of a JSON, JSON Lines or Parquet file."""
    if path.suffix.lower() != ".parquet":
        return parse_values(read_text(path), path)
    from pyarrow import ArrowException, parquet

    try:
        with wrap_memory_errors(path):
            return Records(enumerate(parquet.read_table(path).to_pylist(), 1))
    except (ArrowException, OSError) as error:
        raise InputError(f"{path} is not a readable Parquet file: {error}") from None


def from_records(records: Mapping[int, object], path: Path) -> pd.DataFrame:
    for row_number, record in records.items():
        if not isinstance(record, dict):
            raise InputError(f"{path}, row {row_number}: expected an object of named fields.")
    return pd.DataFrame(list(records.values()), list(records), dtype=object)


def normalize_column_names(table: pd.DataFrame, path: Path) -> pd.DataFrame:
    """Return `table` with snake-case column names. An empty table or a duplicate is an error."""
    if not len(table):
        raise InputError(f"{path} has no rows.")
    table = table.rename(columns=to_snake_case).drop(columns="", errors="ignore")
    if len(duplicates := table.columns[table.columns.duplicated()]):
        raise InputError(f"{path} repeats {format_items(duplicates)}.")
    return table


def _read_raw_table(
    path: Path, is_header: Callable[[list[str]], bool], expected_columns: str, hint: str
) -> pd.DataFrame:
    if path.suffix.lower() in STRUCTURED:
        records = read_values(path)
        if isinstance(records, dict):
            records = records.get("annotations", records)  # As in COCO.
        if isinstance(records, list):
            records = Records(enumerate(records, 1))
        if not isinstance(records, Records):
            raise InputError(f"{path} should contain a list of objects with {expected_columns}.")
        return from_records(records, path)
    text = read_text(path)
    if re.match(r"[^\r\n]*\r?\n", text):  # pandas does not quote a cell for a bare `\r`.
        text = re.sub(r"\r(?!\n)", " ", text)
    if (table := parse_csv(text, path, is_header)) is None:
        first_line = text.lstrip()[:200].partition("\n")[0].strip()
        raise InputError(
            f"{path} needs a header with {expected_columns}. It starts {first_line!r}.{hint}"
        )
    return table


def read_table(
    path: Path, required: Synonyms, optional: Synonyms | None = None, columns: ColumnRoles = None
) -> pd.DataFrame:
    """Read a table of strings, indexed by line number. `007` and `NA` stay as typed.

    Args:
        path: A CSV, JSON, JSON Lines or Parquet file.
        required: The roles that the table must have. Their columns are renamed to the roles.
        optional: Other roles. Columns without a role keep their names, in snake case.
        columns: The user's column for a role, which overrides the synonyms. None if the user has
            no way to give one.
    """
    synonyms = {**required, **(optional or {})}
    overrides = resolve_column_roles(columns, synonyms)
    hint = "" if columns is None else COLUMN_HINT

    def is_header(names: list[str]) -> bool:
        matches = _match_columns(names, required or synonyms, overrides)
        return bool(matches) and matches.keys() >= required.keys()

    expected_columns = _format_roles(required, overrides) or f"any of {', '.join(synonyms)}"
    with wrap_memory_errors(path):
        table = _read_raw_table(path, is_header, expected_columns, hint)
        table = normalize_column_names(table, path).apply(
            lambda cells: (cells.map(as_text) if cells.dtype == object else cells).str.strip()
        )
    matches = _match_columns(list(table), synonyms, overrides)
    expected_roles = [*required, *filter(overrides.get, overrides)]
    if missing := {role: synonyms[role] for role in expected_roles if role not in matches}:
        raise InputError(
            f"{path} has no column {_format_roles(missing, overrides)}. "
            f"It has {format_items(table, 30)}.{hint}"
        )
    renamed: dict[str, pd.Series] = {}
    for name in table:
        roles = [role for role, column in matches.items() if column == name]
        if not roles and name not in synonyms:
            roles = [name]
        renamed |= dict.fromkeys(roles, table[name])
    return pd.DataFrame(renamed)


def validate_column(is_invalid: pd.Series, column: pd.Series, path: object, problem: str) -> None:
    """Raise an `InputError` that names the first line of `column` where `is_invalid` is true."""
    if count := is_invalid.sum():
        line, suffix = is_invalid.idxmax(), f" ({count:,} such rows)" if count > 1 else ""
        raise InputError(f"{path}, line {line}: {column.name} {column[line]!r} {problem}{suffix}.")


def normalize_whitespace(column: pd.Series) -> list[str]:
    """Replace each line break, tab or no-break space by a space."""
    return [re.sub(r"\s", " ", text) for text in column]


def parse_integers(column: pd.Series, path: Path) -> pd.Series:
    """Parse non-negative integers, also when written as `3.0` or `3E+00`."""
    values = pd.to_numeric(column.str.replace(r",0{1,2}$", "", regex=True), errors="coerce")
    is_invalid = ~values.between(0, 1e15) | (values % 1 != 0)
    validate_column(is_invalid, column, path, "is not a whole number")
    return values.astype(int)


def parse_seconds(column: pd.Series, path: Path) -> pd.Series:
    """Parse times in seconds or as `hh:mm:ss`, with a decimal point or a decimal comma."""
    is_ambiguous = column.str.fullmatch(r"-?[1-9]\d{0,2},\d{3}")
    has_comma = column.str.contains(",", regex=False)
    if not (has_comma & ~is_ambiguous).any():
        problem = "could have a decimal or a thousands comma. Use a point"
        validate_column(is_ambiguous, column, path, problem)
    if has_comma.any():
        problem = "has a point in a column with commas. Use one decimal mark and no grouping"
        validate_column(column.str.contains(".", regex=False), column, path, problem)
    remainder = column.str.replace(",", ".").str.removeprefix("-")
    seconds = pd.Series(0.0, column.index)
    for scale in (1, 60, 3600):
        field = remainder.str.replace("^.*:", "", regex=True)
        values = pd.to_numeric(field, errors="coerce").astype(float)
        seconds += scale * values.where(values >= 0)
        remainder = remainder.str.replace(":[^:]*$", "", regex=True).where(field != remainder, "0")
    is_invalid = ~(seconds < 1e9) | (remainder != "0")
    validate_column(is_invalid, column, path, "is not a time in seconds or hh:mm:ss")
    return seconds.mask(column.str.startswith("-"), 0 - seconds)
