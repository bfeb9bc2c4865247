"""Readers of text, JSON and YAML, with size limits."""

import json
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from egokit.utils.errors import InputError, format_items

MAX_TEXT_BYTES = 1 << 30  # Parsed, a text file takes several times its size in memory.
MAX_YAML_VALUES = 1_000_000
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".numbers")


@contextmanager
def wrap_memory_errors(source: object) -> Iterator[None]:
    """Convert a `MemoryError` into an `InputError` that names `source`."""
    try:
        yield
    except MemoryError:
        raise InputError(
            f"{source} does not fit in the available memory. Split it, or allow more memory."
        ) from None


def read_text(path: Path) -> str:
    if not path.is_file():
        raise InputError(f"{path} is not a file.")
    if path.suffix.lower() in WORKBOOK_SUFFIXES:
        raise InputError(f"{path} is a spreadsheet workbook. Save its sheet as CSV (UTF-8).")
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise InputError(
            f"{path} is over the limit of {MAX_TEXT_BYTES >> 30} GiB for a text file. "
            "Save a table as Parquet, and scores or embeddings as .npz."
        )
    try:
        with wrap_memory_errors(path):
            return path.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 (byte {error.start:,}). Save it as UTF-8.") from None


def split_lines(text: str) -> list[str]:
    """Split at the file's own line ending. `str.splitlines` would also split at U+2028."""
    newline = "\n" if "\n" in text else "\r"
    return [line.removesuffix("\r") for line in text.removesuffix(newline).split(newline)]


def _validate_unique_keys(keys: Sequence[Hashable], source: object) -> None:
    """Both parsers would silently keep the last of two entries with the same key."""
    if duplicates := [key for key, count in Counter(keys).items() if count > 1]:
        raise InputError(f"{source} repeats {format_items(duplicates)}. Give each key once.")


def parse_json(text: str, source: object) -> Any:
    """Parse `text`, rejecting duplicate keys. `source` names it in error messages."""

    def build_object(pairs: list[tuple[str, object]]) -> dict[str, object]:
        if len(mapping := dict(pairs)) < len(pairs):
            _validate_unique_keys([key for key, _ in pairs], source)
        return mapping

    try:
        with wrap_memory_errors(source):
            return json.loads(text, object_pairs_hook=build_object)
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"{source} is not valid JSON: {error}") from None


def read_json(path: Path) -> Any:
    return parse_json(read_text(path), path)


def parse_yaml(text: str, source: object) -> Any:
    """Parse `text` with the safe loader, rejecting duplicate keys and alias bombs."""
    import yaml

    try:
        nodes = [yaml.compose(text, yaml.SafeLoader)]
        for node in nodes:
            if len(nodes) > MAX_YAML_VALUES:
                raise InputError(f"{source} has over {MAX_YAML_VALUES:,} values.")
            if isinstance(node, yaml.MappingNode):
                _validate_unique_keys([str(key.value) for key, _ in node.value], source)
                nodes += [value for _, value in node.value]
            elif isinstance(node, yaml.SequenceNode):
                nodes += node.value
        return yaml.safe_load(text)
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{source} is not valid YAML: {error}") from None


def check_version(actual: object, expected: int, path: Path) -> None:
    if str(actual) != str(expected):
        raise InputError(
            f"{path} has format version {actual}, and this egokit reads version {expected}. "
            "Upgrade egokit."
        )
