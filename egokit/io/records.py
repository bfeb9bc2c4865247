"""The JSON record that identifies a directory as written by egokit."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from egokit.io.text import check_version, read_json
from egokit.utils.errors import InputError


def read_record(path: Path, fields: Sequence[str], version: int) -> dict[str, Any]:
    """Return the record, or {} without one. A file without `version` and `fields` is an error."""
    if path.parent.is_file():
        raise InputError(f"{path.parent} is a file, not a directory. Name a directory.")
    if not path.exists():
        return {}
    record = None
    with suppress(InputError):
        record = read_json(path)
    if isinstance(record, dict) and type(record.get("version")) is int:
        check_version(record["version"], version, path)  # A later version may have other fields.
    if not isinstance(record, dict) or not {"version", *fields} <= record.keys():
        raise InputError(
            f"{path} was not written by egokit, or is damaged. "
            "Move it away, or use another directory."
        )
    return record
