"""Files of named arrays: the keys of the scores or embeddings, and those of their ids.

A key is recognized by its name. If another key could hold ids, the reader raises an error with
the `--column` options that resolve the ambiguity.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from egokit.benchmarks.readers.source import PredictionSource, format_option
from egokit.io.arrays import as_numeric_array, read_arrays, read_metadata
from egokit.io.pickles import UnpickledPlaceholder
from egokit.io.tables import resolve_column_roles, to_snake_case
from egokit.io.text import check_version
from egokit.utils.errors import InputError

FORMAT_VERSION = 1  # Of the arrays that egokit saves.
MAX_KEYS = 50  # A larger mapping has one entry per item, not one per array.
ITEM_TYPE_WORDS = {
    "clip": {"clip", "clips", "video", "videos", "vid", "vids", "vis", "visual", "image", "img"},
    "text": {"text", "texts", "txt", "sentence", "sentences", "sent", "caption", "captions"},
    "question": {"question", "questions", "qid", "qids"},
    "ego": {"ego"},
    "exo": {"exo"},
}
DIRECTIONS = {"clip": "v2t|i2t", "text": "t2v|t2i", "ego": "ego2exo", "exo": "exo2ego"}
ID_KEY = re.compile(r"(^|[._])[uqv]?ids?($|[._])")
GROUND_TRUTH_KEY = re.compile(r"(^|[._])(labels?|targets?|gt|truth|answers?|types?|relevanc[ey])$")


def get_item_types(key: str) -> set[str]:
    """Return the item types that the words of `key` name."""
    words = set(re.findall("[a-z]+", key))
    return {item_type for item_type, names in ITEM_TYPE_WORDS.items() if words & names}


def is_embedding_key(key: str, item_type: str) -> bool:
    """True for `video_emb` and `video`, but not for `logits_per_video`."""
    is_bare = key.rpartition(".")[2] in ITEM_TYPE_WORDS[item_type]
    return get_item_types(key) == {item_type} and bool(is_bare or re.search("emb|feat|vec", key))


def get_row_type(key: str) -> str | None:
    """Return the item type of a matrix's rows, if a key such as `logits_per_text` states it."""
    for item_type, direction in DIRECTIONS.items():
        if re.search(direction, key) or get_item_types(key.partition("per_")[2]) == {item_type}:
            return item_type
    return None


@dataclass(frozen=True)
class Axis:
    """The items along one axis of an array, in the benchmark's order."""

    item_type: str  # A key of `ITEM_TYPE_WORDS`.
    items: pd.DataFrame
    ids: list[str]
    optional_ids: frozenset[str] = frozenset()  # A file may hold these too. They are not scored.

    @property
    def role(self) -> str:
        return f"{self.item_type}_ids"

    @cached_property
    def allowed_ids(self) -> set[str]:
        return {*self.ids, *self.optional_ids}

    @cached_property
    def columns(self) -> list[list[str]]:
        return [[str(cell) for cell in column.tolist()] for _, column in self.items.items()]


def _flatten(value: object, prefix: str = "") -> Iterator[tuple[str, object]]:
    """Yield each leaf of nested mappings and tuples, with its dotted path."""
    if isinstance(value, np.ndarray) and value.dtype.names:
        value = {name: value[name] for name in value.dtype.names}
    elif isinstance(value, np.ndarray) and value.ndim == 0:
        value = value[()]
    elif isinstance(value, list | tuple) and any(getattr(v, "ndim", 0) > 1 for v in value):
        value = dict(enumerate(value, 1))
    if (
        isinstance(value, Mapping)
        and len(value) <= MAX_KEYS
        and prefix.count(".") < 3
        and not (prefix and all(map(np.isscalar, value.values())))
    ):
        for key, child in value.items():
            yield from _flatten(child, f"{prefix}{to_snake_case(key)}.")
    elif value is not None:
        yield prefix.removesuffix("."), _to_array(value)


def _to_array(value: object) -> object:
    """Convert a list of scalars or of rows to an array, and drop a batch axis of length 1."""
    if isinstance(value, list | tuple) and all(map(np.isscalar, value)):
        value = np.array(value)
    elif isinstance(value, list) and all(getattr(row, "ndim", 2) < 2 for row in value):
        value = np.stack(value) if len({row.shape for row in value}) == 1 else value
    if isinstance(value, np.ndarray) and value.ndim == 3 and 1 in value.shape:
        return value.squeeze(1 if value.shape[1] == 1 else value.shape.index(1))
    return value


def _to_labels(values: object) -> list[str]:
    """Return a column of text or integers as text. Any other value gives an empty list."""
    if not isinstance(values, np.ndarray) or values.shape[1:] not in ((), (1,)):
        return []
    if values.dtype.kind == "f" and np.isfinite(values).all() and (values % 1 == 0).all():
        values = values.astype(np.int64)
    cells = values.ravel().tolist() if values.dtype.kind in "iuOSU" else []
    return [x.decode(errors="replace") if isinstance(x, bytes) else str(x) for x in cells]


def _may_hold_ids(value: object, length: int) -> bool:
    """Whether `value` is an unread object, or has `length` entries, perhaps in batches."""
    if isinstance(value, UnpickledPlaceholder) and not value:
        return value.module in ("pandas", "polars", "pyarrow") or "tensor" in value.name
    if isinstance(value, np.ndarray):
        if value.dtype.kind in "OSU":
            return length in (len(value), value.size)
        return value.dtype.kind in "iu" and value.size == length
    if not isinstance(value, Mapping | set | list | tuple):
        return False
    batches = [batch for batch in value if isinstance(batch, list | tuple | np.ndarray)]
    return length in (len(value), sum(getattr(batch, "size", len(batch)) for batch in batches))


def _read_concatenated(files: Sequence[Path]) -> dict[str, object]:
    """Read the files of several processes, and concatenate each array along its first axis."""
    first, *others = (dict([*_flatten(read_metadata(f)), *_flatten(read_arrays(f))]) for f in files)
    for key, value in first.items():
        if others and isinstance(value, np.ndarray):
            try:
                first[key] = np.concatenate([value, *(np.asarray(other[key]) for other in others)])
            except (KeyError, ValueError, TypeError):
                raise InputError(
                    f"The files in {files[0].parent} differ in the presence or shape of {key!r}. "
                    "Each must hold some rows of the same arrays."
                ) from None
    return first


class Archive:
    """The arrays of a source, and the keys that the user selected for the axes' roles."""

    def __init__(
        self, source: PredictionSource, score_axes: Sequence[Axis], embedding_axes: Sequence[Axis]
    ) -> None:
        self.source, self.score_axes, self.embedding_axes = source, score_axes, embedding_axes
        self.values = _read_concatenated(source.files)
        version = self.values.get("format_version", FORMAT_VERSION)
        check_version(version, FORMAT_VERSION, source.files[0])
        self.is_own_format = "format_version" in self.values
        self.labels = {key: x for key, value in self.values.items() if (x := _to_labels(value))}
        self.matrix_keys = [
            key
            for key, value in self.values.items()
            if isinstance(value, np.ndarray) and value.ndim > 1 and value.dtype.kind not in "OSU"
            if key not in self.labels
        ]
        roles = {"scores": ["prediction", "choice"], "rows": []}
        roles |= {f"{axis.item_type}_embeddings": [] for axis in embedding_axes}
        roles |= {axis.role: [] for axis in (*score_axes, *embedding_axes)}
        selected = resolve_column_roles(source.columns, roles | {score_axes[0].role: ["id"]})
        self.row_type = selected.pop("rows", None)
        is_single_array = list(self.values) == [""]
        self.selected = {
            role: key for role, key in selected.items() if not key or not is_single_array
        }
        for role, key in self.selected.items():
            if key and key not in self.values:
                raise self.make_error(f"has no key {key!r} for {role}.")

    def make_error(self, problem: str, hint: str = "") -> InputError:
        contents = [
            f"{key!r} {getattr(value, 'shape', type(value).__name__)}".removeprefix("'' ")
            for key, value in list(self.values.items())[:20]
        ]
        message = f"{self.source.name} {problem} It holds {', '.join(contents)}. {hint}"
        return InputError(message.strip())

    def get_array(self, key: str) -> np.ndarray:
        where = f"{self.source.name}, {key}," if key else self.source.name
        return np.atleast_1d(as_numeric_array(self.values[key], where))

    def _make_ambiguity_error(self) -> InputError:
        roles = [f"{axis.item_type}_embeddings" for axis in self.embedding_axes]
        return self.make_error(
            "does not show what to score.",
            f"Name the scores with {format_option('scores')}, or the embeddings with "
            f"{' '.join(map(format_option, roles))}.",
        )

    def find_embedding_keys(self) -> list[str]:
        """Return the key for each of `embedding_axes`, or none if the archive holds scores."""
        if self.selected.get("scores"):
            return []
        keys = []
        for axis in self.embedding_axes:
            role = f"{axis.item_type}_embeddings"
            matches = [key for key in self.matrix_keys if is_embedding_key(key, axis.item_type)]
            matches = [key for key in matches if key == "video_embeddings"] or matches
            if key := self.selected.get(role) or (role in self.values and role):
                keys.append(key)
            elif len(matches) == 1:
                keys += matches
        if not keys:
            return []
        lengths = sorted(len(self.get_array(key)) for key in keys)
        shapes = [sorted(self.get_array(key).shape) for key in self.matrix_keys if key not in keys]
        has_scores = "scores" in self.values or lengths in shapes
        is_selected = any(role.endswith("_embeddings") for role in self.selected)
        if len(keys) < len(self.embedding_axes) or (has_scores and not is_selected):
            raise self._make_ambiguity_error()
        return keys

    def find_score_keys(self) -> list[str]:
        """Return the key of the scores or choices, or one key for each direction of a ranking."""
        if key := self.selected.get("scores") or ("scores" in self.values and "scores"):
            return [key]
        if len(self.values) == 1:
            return list(self.values)
        keys = list(self.matrix_keys)
        if len(self.score_axes) == 1:  # A list of choices, unless it is a benchmark's own column.
            columns = self.score_axes[0].columns
            keys += [k for k, x in self.labels.items() if not ID_KEY.search(k) and x not in columns]
        keys = [key for key in keys if not GROUND_TRUTH_KEY.search(key)]
        row_types = sorted(get_row_type(key) or "" for key in keys)
        if len(keys) != 1 and row_types != sorted(axis.item_type for axis in self.score_axes):
            raise self._make_ambiguity_error()
        return keys

    def index_ids(
        self, axes: Sequence[Axis], arrays: Sequence[np.ndarray], data_keys: Sequence[str]
    ) -> list[dict[str, int]]:
        """Return, for each axis, the row of its array for each id.

        Args:
            axes: The items along the first axis of each array.
            arrays: The scores or embeddings.
            data_keys: The keys of those arrays.
        """
        lengths = {axis.item_type: len(array) for axis, array in zip(axes, arrays, strict=True)}
        id_keys = [self._find_id_key(axis, axes, lengths, data_keys) for axis in axes]
        roles = [axis.role for axis, key in zip(axes, id_keys, strict=True) if not key]
        options = " ".join(format_option(role, "") for role in roles)
        indices = []
        for axis, array, key in zip(axes, arrays, id_keys, strict=True):
            if key is None:
                hint = f"If the order is the benchmark's, add {options}"
                self._validate_no_ids(axis, len(array), id_keys, data_keys, hint)
            if not key:
                if len(array) != len(axis.ids) and len(self.source.files) == 1:
                    raise self.make_error(
                        f"has {len(array):,} entries without ids for {len(axis.ids):,} "
                        f"{axis.item_type}s.",
                        f"Give one for each, or save their ids as `{axis.role}`.",
                    )
                indices.append({name: row for row, name in enumerate(axis.ids)})
                continue
            ids = self.labels.get(key, [])
            if ids == ids[: len(array)] * len(self.source.files):  # Every file lists all columns.
                ids = ids[: len(array)]
            if len(ids) != len(array):
                raise self.make_error(
                    f"needs {len(array):,} {axis.item_type} ids in {key!r}.",
                    "Give a list of strings with one id for each row or column.",
                )
            indices.append(self.source.index_ids(ids, array, axis.ids, axis.optional_ids))
        if roles:
            self.source.assume_order(roles, self.is_own_format or None not in id_keys)
        return indices

    def _find_id_key(
        self, axis: Axis, axes: Sequence[Axis], lengths: Mapping[str, int], data_keys: Sequence[str]
    ) -> str | None:
        """Return the key of the ids. It is empty if the user stated that there are none."""
        if axis.role in self.selected or axis.role in self.values:
            return self.selected.get(axis.role, axis.role)

        def is_match(key: str, other: Axis) -> bool:
            ids, item_types = self.labels[key], get_item_types(key) & set(lengths)
            is_named = item_types == {other.item_type} or (not item_types and ID_KEY.search(key))
            is_complete = len(ids) == lengths[other.item_type] < 2 * len(set(ids))
            return bool(is_named and is_complete) and other.allowed_ids.issuperset(ids)

        keys = [
            key
            for key in self.labels
            if key not in (*data_keys, *self.selected.values()) and self._may_be_ids(key)
            if [other.item_type for other in axes if is_match(key, other)] == [axis.item_type]
        ]
        if len({tuple(self.labels[key]) for key in keys}) > 1:
            hint = f"Select one, such as {format_option(axis.role, keys[0])}."
            raise self.make_error(f"has several lists of {axis.item_type} ids.", hint)
        return keys[0] if keys else None

    def _validate_no_ids(
        self,
        axis: Axis,
        length: int,
        id_keys: Sequence[str | None],
        data_keys: Sequence[str],
        hint: str,
    ) -> None:
        """Raise an error if any key could imply an order other than the benchmark's."""
        for key, value in self.values.items():
            labels = self.labels.get(key, [])
            if key in data_keys or (labels and labels in axis.columns):
                continue
            problem = f"may have its {axis.item_type} ids in {key!r}"
            if not labels and _may_hold_ids(value, length):
                raise self.make_error(
                    f"{problem}, in a form that is not read.",
                    f"If so, save them as a plain list under {axis.role!r}. {hint}",
                )
            if len(labels) == length:
                if self._may_imply_order(labels, axis, key in id_keys):
                    raise self.make_error(
                        f"{problem}, which starts {labels[0]!r}.",
                        f"If so, add {format_option(axis.role, key)}. {hint}",
                    )
            elif key not in id_keys and axis.allowed_ids & set(labels) and self._may_be_ids(key):
                raise self.make_error(
                    f"has {len(labels):,} ids in {key!r} for {length:,} {axis.item_type}s.",
                    f"Save one id for each. {hint}",
                )

    def _may_be_ids(self, key: str) -> bool:
        """Integers could also be ranks or positions, unless their key calls them ids."""
        return bool(ID_KEY.search(key)) or not all(map(str.isdigit, self.labels[key]))

    @staticmethod
    def _may_imply_order(labels: list[str], axis: Axis, is_other_axis_ids: bool) -> bool:
        if is_other_axis_ids:  # A clip and its text are often saved in one loop, so in one order.
            return axis.allowed_ids.issuperset(labels)
        if labels == [str(row) for row in range(len(labels))]:
            return False
        if not all(label.lstrip("-").isdigit() for label in labels):
            return len(set(labels)) > 1
        return 2 * len(set(labels)) > len(labels) or sorted(labels) in map(sorted, axis.columns)
