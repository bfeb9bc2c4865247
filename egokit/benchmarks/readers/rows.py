"""Conversion of a predictions or ground-truth file of any layout to a table with one row per item.

No column gets a role here. A JSON object's keys become the column `key`, and a bare value the
column `value`. Fields without a header are numbered from 1. A nested field is named by its path,
such as `doc.id`.
"""

import csv
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeGuard

import pandas as pd

from egokit.benchmarks.readers.source import format_option
from egokit.io import tables
from egokit.io.tables import Records, to_snake_case
from egokit.io.text import check_version, read_text, split_lines
from egokit.utils.errors import InputError

FORMAT_VERSION = 1  # Of the captions that egokit saves.
KEY, VALUE = "key", "value"
ID_SEPARATORS = ("\t", ",", ";", "|", ": ", " ")
QUOTED_FIELD = re.compile(r'(^|\t)"([^"]|"")*"(\t|$)')
ID_PATTERN = re.compile(r"(?=\S*\d)\S+")

type JsonObject = dict[str, Any]


@dataclass(frozen=True)
class LayoutHints:
    """The recognized names of the two columns, and the benchmark's ids if there is one."""

    id_names: Collection[str]
    value_names: Collection[str]
    ids: Collection[str]
    id_role: str
    selected_id: str | None

    def may_be_id(self, text: str) -> bool:
        return text in self.ids or bool(ID_PATTERN.fullmatch(text))

    def count_roles(self, names: Iterable[str]) -> int:
        """Return how many of the two roles have a column among `names`."""
        columns = set(map(to_snake_case, names))
        return sum(not columns.isdisjoint(role) for role in (self.id_names, self.value_names))


def read_rows(path: Path, hints: LayoutHints) -> pd.DataFrame:
    if path.suffix.lower() in tables.STRUCTURED:
        table = _convert_values(tables.read_values(path), path, hints)
    elif re.match(r'\s*(\[\s*)?\{\s*"', text := read_text(path)):
        table = _convert_values(tables.parse_values(text, path), path, hints)
    elif not text:
        raise InputError(f"{path} is empty.")
    else:
        table = _parse_text(text, path, hints)
    # pandas writes its index, which may hold the ids, without a name.
    table.columns = [
        str(name).strip() or f"unnamed_{number}" for number, name in enumerate(table.columns, 1)
    ]
    return tables.normalize_column_names(table, path)


def _parse_text(text: str, path: Path, hints: LayoutHints) -> pd.DataFrame:
    lines = split_lines(text)
    first_line = next((line for line in lines if line.strip()), "")
    cells = [cell.strip(' "') for cell in re.split(f"[{tables.SEPARATORS}]", first_line)]
    starts_with_item = any(cell in hints.ids for cell in cells) or hints.may_be_id(cells[0])
    may_lack_header = starts_with_item or path.suffix.lower() == ".txt"
    header_tests = [lambda names: hints.count_roles(names) == 2]
    if not may_lack_header or ("\t" in first_line and hints.count_roles(cells)):
        header_tests += [
            lambda names: hints.count_roles(names) > 0,
            lambda names: sum(map(bool, names)) > 1,
        ]
    for is_header in header_tests:
        if (table := tables.parse_csv(text, path, is_header)) is not None:
            return table
    if not may_lack_header:
        raise InputError(
            f"{path} has no header that names its columns. It starts {first_line[:200]!r}. Add "
            "one, or name the file .txt if it has a line for each item."
        )
    return _parse_lines(lines, path, hints)


def _parse_lines(lines: Sequence[str], path: Path, hints: LayoutHints) -> pd.DataFrame:
    """Parse one line per item, each of which may start with its id."""
    numbered = {number: line for number, line in enumerate(lines, 1) if line.strip()}
    for separator in ID_SEPARATORS[: 1 if hints.selected_id == "" else None]:
        splits = [line.strip().partition(separator) for line in numbered.values()]
        prefixes = [prefix.strip(' "') for prefix, is_split, _ in splits if is_split]
        if 2 * sum(separator == "\t" or hints.may_be_id(x) for x in prefixes) > len(numbered):
            break
    else:
        return pd.DataFrame({VALUE: lines}, range(1, len(lines) + 1), dtype=object)
    first_line = next(iter(numbered.values()))
    is_delimiter = separator == "\t" or (separator in ",;" and path.suffix.lower() == ".csv")
    has_known_ids = all(x in hints.ids for x in prefixes) and 2 * len(set(prefixes)) > len(numbered)
    if not (is_delimiter or has_known_ids or hints.selected_id):
        raise InputError(
            f"{path} has lines that may start with an id, such as {first_line[:100]!r}. If they "
            f"do, add {format_option(hints.id_role, '1')}. If they do not, add "
            f"{format_option(hints.id_role, '')}."
        )
    # Lines that a script joined with tabs may hold unbalanced quotes, unlike those of a table.
    if separator in ",;|" or (separator == "\t" and any(map(QUOTED_FIELD.search, lines))):
        field_count = len(next(csv.reader([first_line[:100_000]], delimiter=separator)))
        header = [str(number + 1) for number in range(field_count)]
        return tables.parse_rows("\n".join(lines), path, separator, header)
    rows = [line.split(separator, -1 if separator == "\t" else 1) for line in numbered.values()]
    return _number_columns(rows).fillna("")


def _number_columns(rows: Sequence[Sequence[object]]) -> pd.DataFrame:
    return pd.DataFrame([dict(enumerate(row, 1)) for row in rows], dtype=object)


def _is_records(value: object) -> TypeGuard[list[JsonObject]]:
    return isinstance(value, list) and bool(value) and all(isinstance(v, dict) for v in value)


def _flatten_record(record: Mapping[str, object], prefix: str = "") -> JsonObject:
    fields: JsonObject = {}
    for name, value in record.items():
        if _is_records(value):
            columns = defaultdict(list)
            for child in value:
                for child_name, child_value in child.items():
                    columns[child_name].append(child_value)
            value = columns
        if isinstance(value, dict):
            fields |= _flatten_record(value, f"{prefix}{name}.")
        else:
            fields[f"{prefix}{name}"] = value
    return fields


def _convert_values(content: object, path: Path, hints: LayoutHints) -> pd.DataFrame:
    if isinstance(content, list) and any(isinstance(item, dict) for item in content):
        content = Records(enumerate(content, 1))
    if isinstance(content, Records):
        return _convert_records(content, path, hints)
    if isinstance(content, dict):
        return _convert_object(content, path, hints)
    if not isinstance(content, list):
        raise InputError(f"{path} holds {content!r:.100}, not a list or an object.")
    if all(isinstance(item, str) and "\n" not in item for item in content):
        return _parse_lines(content, path, hints)
    has_tuples = all(isinstance(item, list) and len(item) > 1 for item in content)
    if has_tuples and all(any(hints.may_be_id(str(v)) for v in item) for item in content):
        return _number_columns(content)
    return pd.DataFrame({VALUE: pd.Series(content, dtype=object)})


def _convert_records(records: Records, path: Path, hints: LayoutHints) -> pd.DataFrame:
    rows = list(records.values())
    if not any(isinstance(row, dict) for row in rows):
        return _convert_values(rows, path, hints)
    if _is_records(rows) and all(len(row) == 1 for row in rows):
        pairs = [pair for row in rows for pair in row.items()]
        if len(rows) == 1:
            return _convert_object(rows[0], path, hints)
        if len(dict(pairs)) > 1:  # Each line is `{id: value}`.
            return _convert_pairs(pairs)
    flat = {n: _flatten_record(row) if isinstance(row, dict) else row for n, row in records.items()}
    return tables.from_records(flat, path)


def _convert_pairs(pairs: Iterable[tuple[str, object]]) -> pd.DataFrame:
    rows = [
        (_flatten_record(item) if isinstance(item, dict) else {VALUE: item}) | {KEY: key}
        for key, value in pairs
        for item in (value if _is_records(value) else [value])
    ]
    return pd.DataFrame(rows, dtype=object)


def _convert_object(content: JsonObject, path: Path, hints: LayoutHints) -> pd.DataFrame:
    if "format_version" in content:
        check_version(content["format_version"], FORMAT_VERSION, path)
        content = content.get("captions", {})
    elif not any(key in hints.ids for key in content):
        table = _unwrap_object(content, path, hints)
        if table is not None:
            return table
    return _convert_pairs(content.items())


def _unwrap_object(content: JsonObject, path: Path, hints: LayoutHints) -> pd.DataFrame | None:
    """Convert an object whose keys are section or column names, such as COCO's `annotations`."""
    if "annotations" in content:
        table, images = _convert_values(content["annotations"], path, hints), content.get("images")
        if _is_records(images) and "image_id" in table and "video_id" not in table:
            videos = {str(image.get("id")): image.get("video_id") for image in images}
            table["video_id"] = [videos.get(str(name)) for name in table.image_id]
        return table
    sections = {name: value for name, value in content.items() if _is_records(value)}
    with_values = [
        name
        for name, records in sections.items()
        if any(to_snake_case(field) in hints.value_names for field in _flatten_record(records[0]))
    ]
    for names in (with_values, list(sections)):
        if len(names) == 1 and (len(sections) == 1 or len(sections) < len(content)):
            return _convert_values(content[names[0]], path, hints)

    columns = {
        name: value
        for name, value in content.items()
        if isinstance(value, dict) and any(key in hints.ids for key in value)
    }
    if len(columns) == 1:
        ((name, column),) = columns.items()
        return _convert_pairs(column.items()).rename(columns={VALUE: name})
    if columns:
        keys = dict.fromkeys(key for column in columns.values() for key in column)
        return _convert_pairs(
            (key, {name: columns[name].get(key) for name in columns}) for key in keys
        )

    lists = {name: value for name, value in content.items() if isinstance(value, list)}
    if hints.count_roles(lists) and len({len(column) for column in lists.values()}) == 1:
        return pd.DataFrame({name: pd.Series(lists[name], dtype=object) for name in lists})
    return None
