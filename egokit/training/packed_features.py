"""The feature vectors that training can sample, copied once into a single file in the cache.

A batch then takes one read for each clip, without opening or decompressing feature files. The file
is not memory-mapped, so resident memory does not grow during training.
"""

import errno
import json
import os
import threading
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np

from egokit.datasets.clips import ClipSet
from egokit.datasets.features import sample_clip_rows, sample_even_rows
from egokit.utils import cache, cache_keys, storage
from egokit.utils.errors import InputError
from egokit.utils.progress import make_progress_bar

ROWS_FILENAME, INDEX_FILENAME, METADATA_FILENAME = "rows.bin", "index.npy", "metadata.json"
# For each clip: the offset in the pack of row 0 of its entry, the entry's length, and its span.
INDEX_DTYPE = np.dtype([("offset", "i8"), ("length", "i4"), ("start", "f8"), ("end", "f8")])
MAX_READ_GAP = 3  # Rows at most this far apart are fetched in one read.
MAX_JITTER = 1 - 1e-9


class _PrecisionLossError(Exception):
    """An entry is not stored as float16."""


def _sample_rows(records: np.ndarray, has_spans: bool, jitter: np.ndarray) -> np.ndarray:
    """Return the row indices within each clip's entry, as `Features.sample` selects them."""
    if has_spans:
        starts, ends = records["start"], records["end"]
        return sample_clip_rows(starts, ends, records["length"], jitter.shape[1], jitter)
    return sample_even_rows(records["length"], jitter)


def _is_finite(rows: np.ndarray) -> bool:
    if rows.dtype == np.float16:  # Tests the exponent bits, which avoids a slow conversion.
        return bool((rows.view(np.uint16) & 0x7FFF).max() < 0x7C00)
    return bool(np.isfinite(rows).all())


def _write_pack(clip_set: ClipSet, samples: int, dtype: str, directory: Path) -> None:
    features, index = clip_set.features, np.zeros(clip_set.count, INDEX_DTYPE)
    video_order = np.argsort(clip_set.factorize_videos()[0], kind="stable")  # Opens each file once.
    clip_count = row_count = 0
    with (
        (directory / ROWS_FILENAME).open("wb") as file,
        make_progress_bar("Packing features", clip_set.count) as progress_bar,
    ):
        for block in clip_set.take(video_order).iter_blocks():
            clips = block.get_columns("clip_id", "video_id", "start", "end")
            spans = features.get_spans(clips)
            for members, entry, _ in features.iter_entries(clips):
                if dtype == "float16" and entry.dtype != np.float16:
                    raise _PrecisionLossError
                records = np.zeros(len(members), INDEX_DTYPE)
                records["length"] = len(entry)
                if spans is not None:
                    records["start"], records["end"] = spans[members].T
                jitter = np.full((len(members), samples), MAX_JITTER)
                first_rows = _sample_rows(records, spans is not None, 0 * jitter).min(1)
                stop_rows = _sample_rows(records, spans is not None, jitter).max(1) + 1
                edges = np.bincount(first_rows, minlength=len(entry) + 1)
                edges -= np.bincount(stop_rows, minlength=len(entry) + 1)
                is_reachable = np.cumsum(edges[:-1]) > 0
                rows = np.ascontiguousarray(entry[is_reachable], dtype)
                if not _is_finite(rows):  # Find the clip, to name it in the error.
                    for member, first, stop in zip(members, first_rows, stop_rows, strict=True):
                        frames = entry[None, first:stop].astype(np.float32)
                        features.check_finite(frames, clips.iloc[[member]])
                file.write(rows.data)
                records["offset"] = row_count + np.cumsum(is_reachable)[first_rows] - 1 - first_rows
                index[video_order[clip_count + members]] = records
                row_count += len(rows)
                progress_bar.update(len(members))
            clip_count += block.count
    np.save(directory / INDEX_FILENAME, index)
    metadata = {"dtype": dtype, "has_spans": spans is not None}
    (directory / METADATA_FILENAME).write_text(json.dumps(metadata))


def _build_pack(clip_set: ClipSet, samples: int, directory: Path) -> None:
    try:
        try:
            _write_pack(clip_set, samples, "float16", directory)
        except _PrecisionLossError:
            _write_pack(clip_set, samples, "float32", directory)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        storage.remove(directory / ROWS_FILENAME)
        raise InputError(
            f"{storage.get_cache_directory()} has no space for a copy of the training features in "
            f"{clip_set.features.path}. Set EGOKIT_CACHE to a directory on a larger disk."
        ) from None


class PackedFeatures:
    """A fast, thread-safe equivalent of `clip_set.features.sample` that keeps the stored dtype."""

    def __init__(self, clip_set: ClipSet, samples: int) -> None:
        key = cache_keys.make_key(__name__, clip_set.content_hash, samples)
        directory = cache.get_or_build("packs", key, partial(_build_pack, clip_set, samples))
        metadata = json.loads((directory / METADATA_FILENAME).read_text())
        self.path, self.has_spans = directory / ROWS_FILENAME, metadata["has_spans"]
        self.index = np.load(directory / INDEX_FILENAME, mmap_mode="r")
        self._buffer = np.empty((0, clip_set.features.feature_dim), metadata["dtype"])
        self._buffer_lock = threading.Lock()

    def sample_frames(self, clip_indices: np.ndarray, jitter: np.ndarray) -> np.ndarray:
        """Return a (clips, samples, feature_dim) array. `jitter` is (clips, samples), in [0, 1)."""
        records = self.index[clip_indices]
        rows = records["offset"][:, None] + _sample_rows(records, self.has_spans, jitter)
        unique_rows = np.unique(rows)
        gaps = np.flatnonzero(np.diff(unique_rows) > MAX_READ_GAP)
        first_rows, last_rows = unique_rows[np.r_[0, gaps + 1]], unique_rows[np.r_[gaps, -1]]
        buffer_offsets = np.r_[0, np.cumsum(last_rows + 1 - first_rows)]
        ranges = np.searchsorted(first_rows, rows, "right") - 1
        with self._buffer_lock:
            self._read_ranges(first_rows, buffer_offsets)
            return self._buffer.take(buffer_offsets[ranges] + rows - first_rows[ranges], 0)

    def _read_ranges(self, first_rows: np.ndarray, buffer_offsets: np.ndarray) -> None:
        """Read the rows from `first_rows[i]` into the buffer, between offsets i and i + 1."""
        feature_dim = self._buffer.shape[1]
        if len(self._buffer) < buffer_offsets[-1]:  # Reused: page faults cost more than the reads.
            self._buffer = np.empty((buffer_offsets[-1] * 9 // 8, feature_dim), self._buffer.dtype)
        buffer = self._buffer.view(np.uint8).reshape(-1).data
        row_bytes = feature_dim * self._buffer.itemsize
        bounds = pairwise((buffer_offsets * row_bytes).tolist())
        reads = list(zip((first_rows * row_bytes).tolist(), bounds, strict=True))
        with self.path.open("rb", buffering=0) as file:
            descriptor = file.fileno()
            if hasattr(os, "posix_fadvise"):  # Lets the disk serve all ranges concurrently.
                for offset, (start, stop) in reads:
                    os.posix_fadvise(descriptor, offset, stop - start, os.POSIX_FADV_WILLNEED)
            for offset, (start, stop) in reads:
                os.preadv(descriptor, [buffer[start:stop]], offset)
