"""The origin of a set of predictions, and the rules for their ids that all formats share."""

import shlex
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd

from egokit.io.tables import ColumnRoles
from egokit.utils.errors import InputError, format_items

REPEAT_TOLERANCE = 1e-3  # Relative. The same item in another batch may be rounded differently.


def format_option(role: str, name: str = "NAME") -> str:
    return f"--column {shlex.quote(f'{role}={name}')}"


def list_files(path: Path) -> list[Path]:
    """Return `path`, or the files of a directory in which each process wrote one."""
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise InputError(f"{path} is not a file or a directory.")
    files = sorted(file for file in path.iterdir() if file.is_file() and file.name[0] != ".")
    if len({file.suffix.lower() for file in files}) != 1:
        raise InputError(
            f"{path} holds {format_items(file.name for file in files) or 'no files'}. A directory "
            "must hold only prediction files of one format. Move the others, or name one file."
        )
    return files


def flatten_lists(value: object) -> list[object]:
    if not isinstance(value, list):
        return [value]
    return [leaf for element in value for leaf in flatten_lists(element)]


def is_null(value: object) -> bool:
    """Whether `value` is what a failed request leaves: None, NaN, or a list of only those."""
    if isinstance(value, list):
        return all(map(is_null, value))
    return value is None or value is pd.NA or (isinstance(value, float) and np.isnan(value))


def get_labelled_values(predictions: object) -> tuple[list[str], list[object]] | None:
    """Return the ids and values of a mapping or a Series with a text index, or else None."""
    if isinstance(predictions, pd.Series) and predictions.index.inferred_type == "string":
        return predictions.index.tolist(), predictions.tolist()
    if isinstance(predictions, Mapping):
        return [str(name) for name in predictions], list(predictions.values())
    return None


def is_same_prediction(first: object, second: object) -> bool:
    if isinstance(first, str):
        return first == second
    arrays = np.asarray(first), np.asarray(second)
    if any(array.dtype.kind in "OSU" for array in arrays) or arrays[0].shape != arrays[1].shape:
        return np.array_equal(*arrays)
    values, repeat = (array.astype(float) for array in arrays)
    return np.allclose(values, repeat, 0, REPEAT_TOLERANCE * np.ptp(values))


@dataclass
class PredictionSource:
    """The user's files and options. Readers append their assumptions to `notes`."""

    name: str
    files: list[Path]  # Empty for predictions in memory.
    partial: bool = False
    columns: ColumnRoles = None
    requires_ids: bool = False
    notes: list[str] = field(default_factory=list)

    def index_ids(
        self,
        ids: Sequence[str],
        values: Sequence[object] | np.ndarray,
        expected_ids: Iterable[str],
        optional_ids: Collection[str] = (),
    ) -> dict[str, int]:
        """Return the row of `values` for each id, skipping nulls and identical repeats.

        Raises:
            InputError: An id is unknown, has conflicting values, or is missing without `partial`.
        """
        rows: dict[str, int] = {}
        null_ids, conflicts, repeat_count = set(), [], 0
        for row, name in enumerate(ids):
            if not isinstance(values, np.ndarray) and is_null(values[row]):
                null_ids.add(name)
            elif rows.setdefault(name, row) != row:
                repeat_count += 1
                if not is_same_prediction(values[rows[name]], values[row]):
                    conflicts.append(name)
        expected = dict.fromkeys(expected_ids)
        unknown = [name for name in rows if name not in expected and name not in optional_ids]
        failed = [name for name in expected if name in null_ids and name not in rows]
        missing = [name for name in expected if name not in null_ids and name not in rows]
        problems = {"repeats, with different predictions,": conflicts, "has unknown ids": unknown}
        if not self.partial:
            problems |= {"lacks": missing, "has a null or failed prediction for": failed}
        if any(problems.values()):
            hint = "Add their predictions, or score the others with --partial."
            if conflicts:
                hint = "Keep one prediction for each id."
            if unknown:
                hint = f"Use the benchmark's ids, such as {next(iter(expected))!r}."
            causes = [
                f"{cause} {format_items(names)}" for cause, names in problems.items() if names
            ]
            raise InputError(f"{self.name} {'; '.join(causes)}. {hint}")
        if repeat_count:
            self.notes.append(f"{repeat_count:,} identical repeats of an id were counted once.")
        if failed:
            self.notes.append(f"{len(failed):,} null or failed predictions were left out.")
        return rows

    def assume_order(self, roles: Sequence[str], is_confirmed: bool) -> None:
        """Record that the input has no ids for `roles`, or raise an error if it needs them."""
        if self.requires_ids or len(self.files) > 1:
            cause = "of several files" if len(self.files) > 1 else "of the paper's annotations"
            raise InputError(
                f"{self.name} needs ids, because the row order {cause} is unknown. Save them "
                f"with the predictions, as {format_items(roles)}."
            )
        if not is_confirmed:
            self.notes.append(
                "The predictions have no ids, so the order of the annotations was assumed. Save "
                f"ids, or confirm it with {' '.join(format_option(role, '') for role in roles)}."
            )
