"""Frozen features: a sequence of vectors for each video, or one entry for each clip."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd

from egokit.datasets.feature_stores import FeatureStore, MatrixStore, open_feature_store
from egokit.io.arrays import as_numeric_array, find_non_finite
from egokit.io.data_root import DataRoot
from egokit.io.text import check_version, read_json
from egokit.utils import storage
from egokit.utils.errors import InputError, format_items

END_TOLERANCE_SECONDS = 2  # How far a clip may extend past the end of its video's features.
METADATA_FILENAME, VERSION = "features.json", 1  # Written by `egokit extract`.
CLASS_TOKEN = " (class token)"  # Such features differ from those of the same encoder's pooler.
AXES_HINT = "If the axes are (channels, time), set `channels_first: true` on the source."


def read_feature_metadata(directory: Path) -> dict[str, str]:
    """Return the metadata of a directory that egokit extracted, or {} for any other path."""
    if not (path := directory / METADATA_FILENAME).is_file():
        return {}
    metadata = read_json(path)
    check_version(metadata.get("version"), VERSION, path)
    return dict(metadata)


def sample_clip_rows(
    start: np.ndarray,
    end: np.ndarray,
    length: int | np.ndarray,
    samples: int,
    jitter: np.ndarray | None = None,
) -> np.ndarray:
    """Return the middle row of each of `samples` equal segments, rounded as the authors do.

    In training, `jitter` has a number in [0, 1) for each sample, which selects its segment's row.
    """
    length = np.reshape(length, (-1, 1))
    step = (end - start - 1)[:, None] / samples
    edges = np.trunc(np.round(step * np.arange(samples + 1)) + start[:, None]).astype(np.int64)
    low, high = np.minimum(edges[:, :-1], length - 1), np.minimum(edges[:, 1:], length)
    if jitter is None:
        return np.maximum((low + high) // 2, 0)
    rows = np.minimum(low, high) + jitter * (np.abs(high - low) + 1)
    return rows.astype(np.int64).clip(0, length - 1)


def sample_even_rows(length: int | np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Return rows of a single clip's entry, at `offsets` in [0, 1) within equal segments."""
    samples = offsets.shape[1]
    return ((np.arange(samples) + offsets) * np.reshape(length, (-1, 1)) / samples).astype(int)


@dataclass
class Features:
    """Feature vectors on disk, read on demand.

    Attributes:
        source: A directory with a file per video or clip, an archive keyed by id, or one array.
        root: The data directory in which `source` is searched. Without it, `source` is a path.
        order: The clip id of each row, if `source` is one array.
        per: Whether an entry covers a `"video"` or a `"clip"`. By default the keys decide.
        encoder: The name of the model that produced the features.
        clamp: Whether a clip may extend past the end of its video's features.
        pattern: The name of an entry, with `{video_id}` or `{clip_id}` for its id.
        rows_per_second: Required for per-video features, unless egokit extracted them.
        channels_first: Whether an entry's axes are (channels, time). By default they are
            (time, channels), and shapes that suggest otherwise are an error.
        table: All clips that these features belong to.
    """

    source: str | Path
    root: DataRoot | None = None
    order: Sequence[str] = ()
    per: Literal["video", "clip"] | None = None
    encoder: str | None = None
    clamp: bool = False
    pattern: str | None = None
    rows_per_second: float | None = None
    channels_first: bool | None = None
    table: pd.DataFrame | None = None

    def __post_init__(self) -> None:
        self._arguments = {"per": self.per, "encoder": self.encoder}
        if self.per is None and "{clip_id}" in (self.pattern or ""):
            self._arguments["per"] = "clip"
        self._load_metadata()

    def _load_metadata(self) -> None:
        paths = self.root.find_all(str(self.source)) if self.root else [Path(self.source)]
        metadata = read_feature_metadata(paths[0]) if paths else {}
        self.extracted = bool(metadata)
        for name, argument in self._arguments.items():
            setattr(self, name, metadata.get(name, argument))
        if metadata.get("identity", "").endswith(CLASS_TOKEN):
            self.encoder = f"{self.encoder}{CLASS_TOKEN}"

    @cached_property
    def path(self) -> Path:
        return self.root.find(str(self.source)) if self.root else Path(self.source)

    @cached_property
    def _store(self) -> FeatureStore:
        return open_feature_store(self.path, self.order, self.pattern, self.extracted)

    def _reopen_if_changed(self) -> None:
        """A notebook may keep this object while its files are replaced."""
        if "_store" in vars(self) and self._store.has_changed():
            del self._store
            vars(self).pop("feature_dim", None)
            self._load_metadata()

    def has_entries(self, ids: pd.Series | pd.Index) -> np.ndarray:
        """Return a mask of the video or clip `ids` that have an entry."""
        self._reopen_if_changed()
        codes, unique_ids = pd.factorize(ids)
        return np.array([key in self._store for key in unique_ids.tolist()], bool)[codes]

    def is_per_video(self, clips: pd.DataFrame) -> bool:
        """Return whether entries cover videos. Unless `per` is set, their keys decide."""
        if self.per is None:
            table = clips if self.table is None else self.table
            is_clip = self.has_entries(table.clip_id).sum() > self.has_entries(table.video_id).sum()
            self.per = "clip" if is_clip or isinstance(self._store, MatrixStore) else "video"
        return self.per == "video"

    def get_keys(self, clips: pd.DataFrame) -> pd.Series:
        """Return the key of each clip's entry."""
        return clips.video_id if self.is_per_video(clips) else clips.clip_id

    def read_entry(self, key: str) -> np.ndarray:
        """Return one entry as a (time, feature_dim) array."""
        entry = as_numeric_array(*self._store.read(key))
        if entry.ndim not in (1, 2) or entry.size == 0:
            raise InputError(
                f"{self.path}: {key!r} has shape {entry.shape}, not (time, dim) or (dim,)."
            )
        return np.atleast_2d(entry.T if self.channels_first else entry)

    @cached_property
    def feature_dim(self) -> int:
        """The dimension of the first entry that a clip uses. The store may have other arrays."""
        keys = self._store.keys()
        if self.table is not None:
            clips = self.table[self.find_available(self.table)]
            keys = self.require(self.table if clips.empty else clips)
            self._validate_axes(clips)
        for key in keys:
            return int(self.read_entry(key).shape[1])
        raise InputError(f"{self.path} contains no features.")

    def _validate_axes(self, clips: pd.DataFrame) -> None:
        """Raise if every entry fits its clips better as (channels, time), and that is unstated."""
        if (
            self.channels_first is not None
            or self.extracted
            or (spans := self.get_spans(clips)) is None
        ):
            return
        row_counts = set()
        for key, last_row in pd.Series(spans[:, 1], clips.video_id).groupby(level=0).max().items():
            row_count, column_count = self.read_entry(key).shape
            row_counts.add(row_count)
            if (
                len(row_counts) > 1
                or not last_row - self._tolerance_rows <= column_count < row_count
            ):
                return
        raise InputError(
            f"{self.path}: the order of the axes is ambiguous. Every entry has {row_count} rows, "
            f"and {key!r} has shape {row_count, column_count} for clips that end at row "
            f"{last_row:g}. {AXES_HINT} If they are (time, channels), set `channels_first: false`."
        )

    def find_available(self, clips: pd.DataFrame) -> np.ndarray:
        return self.has_entries(self.get_keys(clips))

    def require(self, clips: pd.DataFrame) -> list[str]:
        """Return the distinct keys of the clips' entries. Raises `InputError` if any is missing."""
        if self.path.is_file():  # The files of a directory are reopened for each read.
            self._reopen_if_changed()
        keys: list[str] = self.get_keys(clips).unique().tolist()
        if missing := [key for key in keys if key not in self._store]:
            hint = self._store.get_hint(missing[0], str(self.per))
            if len(missing) == len(keys):
                hint += f"Each {self.per} needs its own entry."
            else:
                hint += "Add them, or score the rest with --partial (`partial: true` in a study)."
            raise InputError(f"{self.path} has no features for {format_items(missing)}. {hint}")
        return keys

    def content_hash(self, clips: pd.DataFrame, by_content: bool = True) -> str:
        """Hash the clips' features as they are on disk now, with the settings that read them.

        Without `by_content`, no file is read, and the hash changes whenever one is touched.
        """
        self._reopen_if_changed()
        vars(self).pop("feature_dim", None)  # A file may have been overwritten in place.
        entries_hash = self._store.hash_entries(self.require(clips), by_content)
        settings = self.per, self.pattern, self.rows_per_second, self.channels_first
        return storage.hash_values(entries_hash, settings)

    @property
    def rate(self) -> float:
        """The number of rows per second of video. It is never inferred from the data."""
        if rate := self.extracted or self.rows_per_second:
            return float(rate)
        raise InputError(
            f"{self.path} has an entry for each video, and its rate is not stated. Set the "
            "extractor's feature vectors per second in the study file, as in `rows_per_second: 1`, "
            "or set `per: clip` on the source if each entry covers one clip."
        )

    @property
    def _tolerance_rows(self) -> float:
        return END_TOLERANCE_SECONDS * max(self.rate, 1)

    def get_spans(self, clips: pd.DataFrame) -> np.ndarray | None:
        """Return the clips' starts and ends in rows, or None if each covers its entire entry."""
        if not (self.is_per_video(clips) and "start" in clips):
            return None
        return np.asarray(self.rate * clips[["start", "end"]].to_numpy(float))

    def iter_entries(self, clips: pd.DataFrame) -> Iterator[tuple[np.ndarray, np.ndarray, int]]:
        """Read each entry once, and yield its clips' indices, its array and its overrun count."""
        keys, spans = self.require(clips), self.get_spans(clips)
        codes, _ = pd.factorize(self.get_keys(clips))
        groups = np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes)))
        for key, indices in zip(keys, groups, strict=False):  # The last group is empty.
            entry = self.read_entry(key)
            if entry.shape[1] != self.feature_dim:
                raise InputError(
                    f"Feature dimension mismatch in {self.path}, entry {key!r}: expected "
                    f"{self.feature_dim}, got {entry.shape[1]}. {AXES_HINT}"
                )
            overruns = indices[:0]
            if spans is not None:
                overruns = indices[spans[indices, 1] > len(entry) + self._tolerance_rows]
            if len(overruns) and not self.clamp:
                clip = clips.iloc[overruns[0]]
                raise InputError(
                    f"{self.path}: {key!r} has {len(entry)} rows, but clip {clip.clip_id!r} ends "
                    f"at {clip.end:g} s, and `rows_per_second` is {self.rate:g}. Correct one of "
                    f"them, or set `per: clip` if each entry covers one clip. {AXES_HINT}"
                )
            yield indices, entry, len(overruns)

    def select(
        self, clips: pd.DataFrame, samples: int, jitter: np.ndarray | None = None
    ) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray, int]]:
        """Yield as `iter_entries` does, with each clip's sampled rows after the array."""
        spans = self.get_spans(clips)
        for indices, entry, overrun_count in self.iter_entries(clips):
            offsets = None if jitter is None else jitter[indices]
            if spans is not None:
                start, end = spans[indices].T
                rows = sample_clip_rows(start, end, len(entry), samples, offsets)
            elif offsets is None:
                rows = sample_even_rows(len(entry), np.full((len(indices), samples), 0.5))
            else:
                rows = sample_even_rows(len(entry), offsets)
            yield indices, entry, rows, overrun_count

    def sample(
        self, clips: pd.DataFrame, samples: int = 4, jitter: np.ndarray | None = None
    ) -> np.ndarray:
        """Read evenly spaced feature vectors of each clip.

        Args:
            clips: Rows of a clip table.
            samples: The number of vectors per clip.
            jitter: For training, a (clips, samples) array in [0, 1) that moves each sample within
                its segment. By default the middle of each segment is used.

        Returns:
            A float32 array of shape (clips, samples, feature_dim).

        Raises:
            InputError: If a clip's features are missing, too short or not finite, or if per-video
                features have no `rows_per_second`.
        """
        self.require(clips)
        frames = np.empty((len(clips), samples, self.feature_dim), np.float32)
        if isinstance(self._store, MatrixStore) and self._store.array.ndim == 2:  # One vector each.
            frames[:] = self._store.take(self.get_keys(clips).tolist())[:, None]
        else:
            for indices, entry, rows, _ in self.select(clips, samples, jitter):
                frames[indices] = entry[rows]
        self.check_finite(frames, clips)
        return frames

    def compute_means(self, clips: pd.DataFrame, samples: int = 4) -> np.ndarray:
        """Return `sample(clips, samples).mean(1)`, without all the samples in memory at once."""
        means = np.empty((len(clips), self.feature_dim), np.float32)
        for indices, entry, rows, _ in self.select(clips, samples):
            means[indices] = entry[rows].astype(np.float32).mean(1)
        self.check_finite(means, clips)
        return means

    def check_finite(self, frames: np.ndarray, clips: pd.DataFrame) -> None:
        if index := find_non_finite(frames):
            clip_id = clips.clip_id.iloc[index[0]]
            raise InputError(
                f"{self.path} has NaN or infinity in clip {clip_id!r}. Extract it again."
            )
