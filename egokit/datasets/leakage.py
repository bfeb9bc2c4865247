"""Detection of test data among training clips, in a study or in a trained model's record."""

import json
import re
import zlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd

from egokit.datasets.clips import ClipSet, describe_exclusion, hash_table
from egokit.datasets.features import Features
from egokit.io.suffixes import VIDEO_SUFFIXES
from egokit.io.text import check_version
from egokit.utils import cache_keys, storage
from egokit.utils.errors import InputError, MissingDataError, UnsupportedError, format_items

SEEN_FILENAME, VERSION = "seen.parquet", 1  # A trained model's record of its training clips.
FILE_SUFFIXES = re.compile(
    rf"({'|'.join(map(re.escape, VIDEO_SUFFIXES))}|\.(np[yz]|pth?|tar|h5))+$"
)
TICKS_PER_SECOND = 100
MAX_TICK = 1 << 60
MAX_BLOCK_PAIRS = 1 << 20  # The pairs of clips that are compared at once.
HASHED_ROWS = 16  # With its shape, this many evenly spaced rows identify an entry.


def _normalize_ids(ids: pd.Series | pd.Index) -> np.ndarray:
    """Remove what may differ between two names of a video: case, separator and file suffix."""
    codes, unique_ids = pd.factorize(ids)
    names = [FILE_SUFFIXES.sub("", n.casefold().replace("\\", "/")) for n in unique_ids.tolist()]
    return np.array(names, object)[codes]


def get_video_spans(clips: pd.DataFrame, features: Features | None = None) -> pd.DataFrame:
    """Return each clip's normalised `video`, and its `start` and `end` in ticks.

    A clip without times spans its entire video, unless it has its own features. Then its position
    is unknown, and it gets a negative instant that only a clip with the same id shares.
    """
    video_ids = _normalize_ids(clips.video_id)
    if "start" in clips:
        ticks = np.round(TICKS_PER_SECOND * clips[["start", "end"]].to_numpy(float))
        start, end = np.sort(ticks, 1).astype(np.int64).T  # The release has reversed times.
    else:
        clip_ids = _normalize_ids(clips.clip_id)
        is_video = clip_ids == video_ids
        with suppress(MissingDataError):
            is_video |= features is not None and features.is_per_video(clips)
        instants = np.array([-(1 << 32) - zlib.crc32(name.encode()) for name in clip_ids], np.int64)
        start, end = np.where(is_video, -MAX_TICK, instants), np.where(is_video, MAX_TICK, instants)
    return pd.DataFrame({"video": pd.array(video_ids, str), "start": start, "end": end})


def find_overlaps(training: pd.DataFrame, test: pd.DataFrame) -> np.ndarray:
    """Return for each `training` span the index of a `test` span that it overlaps, or -1.

    Spans that only touch do not overlap.
    """
    matches = np.full(len(training), -1)
    candidates = np.flatnonzero(training.video.isin(test.video.unique()))
    if not len(candidates):
        return matches
    test_rows_by_video = test.groupby("video").indices
    starts, ends = training.start.to_numpy(), training.end.to_numpy()
    test_starts, test_ends = test.start.to_numpy(), test.end.to_numpy()
    for video, indices in training.iloc[candidates].groupby("video").indices.items():
        test_rows = test_rows_by_video[video]
        block_count = 1 + len(indices) * len(test_rows) // MAX_BLOCK_PAIRS
        for rows in np.array_split(candidates[indices], block_count):
            start, end = starts[rows, None], ends[rows, None]
            overlaps = (start < test_ends[test_rows]) & (test_starts[test_rows] < end)
            overlaps |= start == test_starts[test_rows]
            matches[rows] = np.where(overlaps.any(1), test_rows[overlaps.argmax(1)], -1)
    return matches


def _get_spans(clip_set: ClipSet) -> pd.DataFrame:
    clips = clip_set.get_columns("clip_id", "video_id", "start", "end")
    return get_video_spans(clips, clip_set.features)


def _find_shared_videos(training: ClipSet, test: ClipSet) -> tuple[np.ndarray, int]:
    """Return the indices of the training clips from test videos, and the count of those videos."""
    codes, video_ids = training.factorize_videos()
    names = pd.Index(_normalize_ids(video_ids))
    indices = np.flatnonzero(names.isin(_normalize_ids(test.clips.video_id))[codes])
    return indices, names[np.unique(codes[indices])].nunique()


def _match_by_time(training: ClipSet, test: ClipSet) -> np.ndarray:
    """As `find_overlaps`, but loads only the training clips from test videos."""
    matches = np.full(training.count, -1)
    indices, video_count = _find_shared_videos(training, test)
    if video_count:
        matches[indices] = find_overlaps(_get_spans(training.take(indices)), _get_spans(test))
    return matches


def _get_content_spans(clip_set: ClipSet) -> pd.DataFrame:
    """As `get_video_spans`, with a hash of each clip's entry as its `video`."""
    features, clips = clip_set.features, clip_set.clips
    codes, keys = pd.factorize(features.get_keys(clips))
    entries = map(features.read_entry, keys.tolist())
    hashes = [hash((e.shape, e[:: 1 + len(e) // HASHED_ROWS].tobytes())) for e in entries]
    spans = pd.DataFrame({"start": -MAX_TICK, "end": MAX_TICK}, clips.index)
    if features.is_per_video(clips):
        spans = _get_spans(clip_set)
    return spans.assign(video=np.array(hashes, np.int64)[codes])


def _describe_identical_features(training: ClipSet, test: ClipSet) -> str:
    """As `_describe_leak`, where identical features identify a video or a clip under any id."""
    matches = find_overlaps(_get_content_spans(training), _get_content_spans(test))
    keys, has_times = (
        training.features.get_keys(training.clips),
        "start" in training.clips and "start" in test.clips,
    )
    for row in np.flatnonzero(matches >= 0):
        # Short, adjacent clips can share a vector, and so can unrelated zero or one-hot entries.
        is_same_video = training.clips.video_id[row] == test.clips.video_id[matches[row]]
        if (has_times and is_same_video) or len(
            np.unique(training.features.read_entry(keys[row]))
        ) <= 2:
            matches[row] = -1
    return _describe_leak(training, test, matches, "has the same features as")


def _describe_clip(clips: pd.DataFrame, row: int) -> str:
    clip = clips.iloc[row]
    times = f", {clip.start:g} to {clip.end:g} s" if "start" in clips else ""
    return f"{clip.clip_id!r} (video {clip.video_id!r}{times})"


def _describe_leak(training: ClipSet, test: ClipSet, matches: np.ndarray, relation: str) -> str:
    """Count the `matches` and name the first, or return "" if there is none."""
    if not len(rows := np.flatnonzero(matches >= 0)):
        return ""
    return (
        f"has test data in {len(rows):,} of its training and validation clips: the "
        f"{training.clips.split.iloc[rows[0]]} clip {_describe_clip(training.clips, rows[0])} "
        f"{relation} the test clip {_describe_clip(test.clips, matches[rows[0]])}. "
        "Remove them, or split the clips by video."
    )


def validate_no_test_overlap(training: ClipSet, test: ClipSet, table_name: str) -> None:
    """Raise `InputError` if a clip of `training`, read from `table_name`, duplicates test data."""
    if leak := _describe_leak(training, test, _match_by_time(training, test), "overlaps"):
        raise InputError(
            f"{table_name} {leak} If these are different videos, give them different ids."
        )
    with suppress(MissingDataError):
        clip_sets = [clip_set.select_rows(clip_set.has_features()) for clip_set in (training, test)]
        if not all(clip_set.count for clip_set in clip_sets):
            return
        # The comparison opens every feature file, so its result is memoised.
        inputs = [
            (hash_table(s.clips), s.features.content_hash(s.clips, by_content=False))
            for s in clip_sets
        ]
        key = cache_keys.make_key(_describe_identical_features, inputs)
        if leak := storage.get_or_compute_text(
            key, lambda: _describe_identical_features(*clip_sets)
        ):
            raise InputError(f"{table_name} {leak}")


def drop_test_overlap(training: ClipSet, tests: Iterable[ClipSet]) -> ClipSet:
    """Exclude and count the clips that overlap a test clip, for data that a user cannot edit."""
    is_clean = np.ones(training.count, bool)
    for test in tests:
        is_clean &= _match_by_time(training, test) < 0
    if is_clean.all():
        return training
    note = describe_exclusion((~is_clean).sum(), training.view, "overlap test clips")
    return training.select_rows(is_clean).add_notes(note)


def describe_shared_videos(training: ClipSet, test: ClipSet) -> list[str]:
    """Return a note if any video has clips in both sets, which is valid if they are disjoint."""
    _, count = _find_shared_videos(training, test)
    if not count:
        return []
    return [f"{count:,} videos have both test clips and {training.view} training clips."]


def save_training_spans(directory: Path, training: Mapping[str, ClipSet]) -> None:
    """Record the scenarios and the video spans of `training` in a model's `directory`."""
    import pyarrow as pa
    from pyarrow import parquet

    scenarios: set[str] = set()
    for clip_set in training.values():
        scenarios.update(clip_set.get_columns("scenario").get("scenario", ()))
    metadata = json.dumps({"version": VERSION, "scenarios": sorted(scenarios - {""})})
    types = {"video": pa.string(), "start": pa.int64(), "length": pa.int64(), "val": pa.bool_()}
    schema = pa.schema(types, {"egokit": metadata})
    encoding = {  # Delta-encoded times take about three bytes per clip.
        "compression": "zstd",
        "use_dictionary": ["video", "length"],
        "column_encoding": {"start": "DELTA_BINARY_PACKED"},
    }
    with (
        storage.write_atomically(directory / SEEN_FILENAME) as temporary_path,
        parquet.ParquetWriter(temporary_path, schema, **encoding) as writer,
    ):
        for clip_set in training.values():
            for block in clip_set.iter_blocks():
                spans = _get_spans(block)
                spans["length"] = spans.pop("end") - spans.start
                spans["val"] = (block.get_columns("split").split == "val").to_numpy()
                writer.write_table(pa.Table.from_pandas(spans, schema, preserve_index=False))


def validate_not_trained_on(
    directory: Path, clips: pd.DataFrame, held_out: Iterable[str] = (), split: str = "test"
) -> None:
    """Raise `UnsupportedError` if a model was trained on `clips` or on a `held_out` scenario.

    For the `val` split, its own validation clips are allowed. A directory without a record passes.
    """
    if not (path := directory / SEEN_FILENAME).is_file():
        return
    from pyarrow import ArrowException, parquet

    test = get_video_spans(clips)
    try:
        metadata = json.loads(parquet.read_schema(path).metadata[b"egokit"])
        check_version(metadata.get("version"), VERSION, path)
        spans = parquet.read_table(path, filters=[("video", "in", list(test.video))]).to_pandas()
    except (ArrowException, OSError, LookupError, TypeError) as error:
        raise InputError(f"Cannot read {path}: {error}. Copy it again.") from None

    trained_scenarios = {name.casefold() for name in metadata["scenarios"]}
    if scenarios := [name for name in held_out if name.casefold() in trained_scenarios]:
        raise UnsupportedError(
            f"{directory} was trained on {format_items(scenarios)}, which this benchmark holds "
            "out. Train a model without them, with `egokit train --benchmark` and this "
            "benchmark's name."
        )
    if split == "val":
        spans = spans[~spans.val]
    matches = find_overlaps(spans.assign(end=spans.start + spans.length), test)
    if (matches >= 0).any():
        raise UnsupportedError(
            f"{directory} was trained on a clip that overlaps the test clip "
            f"{_describe_clip(clips, matches.max())}. Train a model without it, or, if these are "
            "different videos, give them different ids."
        )
