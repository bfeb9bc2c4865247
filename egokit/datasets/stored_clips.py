"""Training clips in a memory-mapped Arrow file, read by row and column on demand."""

import copy
import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa

from egokit.datasets.clips import TEXT_COLUMNS, ClipSet, select_validation_videos
from egokit.datasets.features import Features
from egokit.utils import cache_keys, storage

BATCH_ROWS = 1 << 15  # Every batch but the last is full, so a row's index gives its batch.
TABLE_FILENAME, METADATA_FILENAME, CODES_FILENAME = "clips.arrow", "metadata.json", "videos.npy"
TYPES = {
    **dict.fromkeys(["clip_id", "video_id", *TEXT_COLUMNS, "instruction"], pa.large_string()),
    **dict.fromkeys(["start", "end"], pa.float64()),
    **dict.fromkeys(["verbs", "nouns"], pa.large_string()),  # Class ids, separated by spaces.
}


def write_clips(
    directory: Path, clips: Iterable[Mapping[str, object]], partners: pa.DataType | None = None
) -> None:
    """Write a stream of clips in batches. Those without a `text` are only counted.

    `partners` is the type of the ids in that column, if there is one.
    """
    schema = pa.schema(TYPES | {"partners": pa.list_(partners or pa.null())})
    videos: dict[object, int] = {}
    codes, non_null_columns, textless_count = [], set(), 0

    def filter_clips() -> Iterator[Mapping[str, object]]:
        nonlocal textless_count
        for clip in clips:
            videos.setdefault(clip["video_id"], len(videos))
            if clip["text"]:
                yield clip
            else:
                textless_count += 1

    directory.mkdir(exist_ok=True)
    remaining = filter_clips()
    with pa.ipc.new_file(str(directory / TABLE_FILENAME), schema) as writer:
        while rows := list(islice(remaining, BATCH_ROWS)):
            batch = pa.RecordBatch.from_pylist(rows, schema)
            writer.write_batch(batch)
            non_null_columns |= {
                name for name in schema.names if batch[name].null_count < len(rows)
            }
            codes.append(np.array([videos[row["video_id"]] for row in rows], np.int32))
    np.save(directory / CODES_FILENAME, np.concatenate(codes or [np.empty(0, np.int32)]))
    columns = [name for name in schema.names if name in non_null_columns]
    metadata = {
        "batch_rows": BATCH_ROWS,
        "columns": columns,
        "videos": list(videos),
        "textless_count": textless_count,
    }
    (directory / METADATA_FILENAME).write_text(json.dumps(metadata))


def _parse_class_ids(column: pa.ChunkedArray) -> np.ndarray:
    """Return a tuple of class ids for each clip. Equal tuples are shared, to save memory."""
    encoded = column.fill_null("").combine_chunks().dictionary_encode()
    sets = [tuple(map(int, classes.split())) for classes in encoded.dictionary.to_pylist()]
    return np.asarray(pd.Series(sets, dtype=object).to_numpy()[encoded.indices.to_numpy()])


def _as_series(name: str, column: pa.ChunkedArray) -> pd.Series:
    if name in ("verbs", "nouns"):
        return pd.Series(_parse_class_ids(column))
    if name != "partners":
        return column.combine_chunks().to_pandas()
    if pa.types.is_integer(column.type.value_type):  # Millions of lists stay in Arrow's form.
        return pd.Series(pd.arrays.ArrowExtensionArray(column))
    return pd.Series(list(map(tuple, column.to_pylist())), dtype=object)


class StoredClips(ClipSet):
    """The clips that `write_clips` stored, with a fraction of their videos as the `val` split."""

    def __init__(
        self, directory: Path, view: str, features: Features, validation_fraction: float
    ) -> None:
        metadata = json.loads((directory / METADATA_FILENAME).read_text())
        self.directory, self.features, self.notes = directory, features, ()
        self.textless_count: int = metadata["textless_count"]
        self._view, self._columns, self._batch_rows = (
            view,
            metadata["columns"],
            metadata["batch_rows"],
        )
        self._video_ids = pd.Index(metadata["videos"], str)
        self._video_codes = np.load(directory / CODES_FILENAME, mmap_mode="r")
        self._is_val = self._video_ids.isin(
            select_validation_videos(metadata["videos"], validation_fraction)
        )
        self._rows = np.arange(len(self._video_codes), dtype=np.int32)

    @cached_property
    def clips(self) -> pd.DataFrame:
        return self.get_columns(*self._columns, "view", "split")

    @property
    def count(self) -> int:
        return len(self._rows)

    def _read_column(self, name: str) -> pa.ChunkedArray:
        order = np.argsort(self._rows, kind="stable")
        rows, size = self._rows[order], self._batch_rows
        boundaries = np.searchsorted(rows, np.arange(0, len(self._video_codes) + 1, size))
        chunks = []
        for batch_index, batch_rows in enumerate(np.split(rows, boundaries[1:])):
            if len(batch_rows) or batch_index == 0:
                # Remapped for each batch, or every page that was read would stay in memory.
                with pa.memory_map(str(self.directory / TABLE_FILENAME)) as mapped:
                    batch = pa.ipc.open_file(mapped).get_batch(batch_index)
                    chunks.append(batch[name].take(batch_rows % size))
        column = pa.chunked_array(chunks)
        return column if np.array_equal(rows, self._rows) else column.take(np.argsort(order))

    def get_columns(self, *names: str) -> pd.DataFrame:
        columns = {}
        for name in names:
            if name in self._columns:
                columns[name] = _as_series(name, self._read_column(name))
                pa.default_memory_pool().release_unused()
            elif name == "view":
                columns[name] = pd.Series(self._view, range(self.count), str)
            elif name == "split":
                is_val = self._is_val[self.factorize_videos()[0]].astype(np.int8)
                columns[name] = pd.Series(pd.array(["train", "val"], str).take(is_val))
        return pd.DataFrame(columns, pd.RangeIndex(self.count), copy=False)

    def factorize_videos(self) -> tuple[np.ndarray, pd.Index]:
        return self._video_codes[self._rows], self._video_ids

    def has_text(self, *columns: str) -> np.ndarray:
        if "text" in columns:
            return np.ones(self.count, bool)
        return np.concatenate([ClipSet.has_text(block, *columns) for block in self.iter_blocks()])

    def has_features(self) -> np.ndarray:
        codes, videos = self.factorize_videos()
        return np.asarray(self.features.has_entries(videos)[codes])

    def _copy_with(self, rows: np.ndarray, notes: Iterable[str]) -> Self:
        selection = copy.copy(self)
        selection._rows, selection.notes = rows, tuple(notes)
        vars(selection).pop("clips", None)
        return selection

    def take(self, rows: np.ndarray) -> Self:
        return self._copy_with(self._rows[rows], self.notes)

    def add_notes(self, *notes: str) -> Self:
        return self._copy_with(self._rows, [*self.notes, *notes])

    def split(self, name: str) -> ClipSet:
        is_selected = np.where(self._is_val, name == "val", name == "train")
        return self.select_rows(is_selected[self.factorize_videos()[0]])

    @property
    def content_hash(self) -> str:
        codes, videos = self.factorize_videos()
        video_table = pd.DataFrame({"video_id": videos[pd.unique(codes)]})
        return cache_keys.make_key(
            type(self),
            storage.hash_contents([self.directory / TABLE_FILENAME]),
            [hashlib.sha256(array.data).hexdigest() for array in (self._rows, self._is_val)],
            self.features.content_hash(video_table),
            self.features.encoder,
        )
