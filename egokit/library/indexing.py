"""Creating and updating a library. A failure or an omitted option never discards indexed text."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from egokit.datasets.feature_directory import FeatureDirectory
from egokit.io.video import END_TOLERANCE_SECONDS, FrameDirectory, Video, Videos, count_seconds
from egokit.library.catalog import Catalog
from egokit.library.extraction import warn_skipped_paths
from egokit.library.matching import compute_clip_embeddings
from egokit.library.segmentation import ClipSegmenter
from egokit.library.spaces import EmbeddingSpace
from egokit.models.extraction import Failures, VideoEncoder, create_video_job, write_features
from egokit.retrieval.index import EXACT, DamagedIndexError, Index, read_index_record
from egokit.utils import storage
from egokit.utils.errors import InputError, format_items, log


def update_library(
    directory: Path,
    videos: Videos,
    encoder: VideoEncoder,
    space: EmbeddingSpace,
    table: pd.DataFrame | None,
    transcriber: str | None,
    refiner: str | None,
) -> Failures:
    """Synchronise the library with `videos`. A video that fails keeps its previous clips."""
    features = FeatureDirectory(directory / "features")
    builder = ClipTableBuilder(videos, table, transcriber, refiner)
    with storage.lock_path(directory / "library"):
        previous_clips, previous_vectors = _load_previous(directory, features, encoder, space)
        space.save(directory)
        catalog = Catalog(directory, previous_clips, videos)
        videos_by_id, tables = builder.build(catalog, previous_clips)
        jobs = {key: partial(create_video_job, encoder, videos_by_id[key]) for key in tables}
        failures = builder.failures | write_features(encoder, features, jobs)
        tables = {key: clips for key, clips in tables.items() if key not in failures}
        removed_ids = sorted(catalog.list_removed_ids())

        is_kept = ~previous_clips.video_id.isin([*removed_ids, *tables]).to_numpy()
        subsets = [] if previous_vectors is None else [previous_clips[is_kept]]
        vectors = [] if previous_vectors is None else [previous_vectors[is_kept]]
        if tables:
            subsets.append(builder.refine(tables))
            vectors.append(compute_clip_embeddings(subsets[-1], features, space.embedder))
        if subsets:
            # An empty table would still contribute its columns.
            clips = pd.concat([s for s in subsets if len(s)] or subsets, ignore_index=True)
            clips = catalog.add_paths(clips.fillna({"video_seconds": 0}))
            Index.build(np.concatenate(vectors), clips, space.identity, EXACT).save(directory)
        for video_id in removed_ids:
            features.delete(video_id)
    description = f"Removed from the library, because they are no longer in {videos.path}"
    _warn_with_ids(description, removed_ids)
    return failures


def _load_previous(
    directory: Path, features: FeatureDirectory, encoder: VideoEncoder, space: EmbeddingSpace
) -> tuple[pd.DataFrame, np.ndarray | None]:
    """Claim the library for these models, and return its current clips and vectors."""
    has_index = bool(read_index_record(directory))
    if has_index and not features.read_metadata():
        raise InputError(
            f"{directory} holds an index that is not a library. Use another directory."
        )
    features.claim(encoder.feature_metadata, "video")
    try:
        index = Index.load(directory) if has_index else None
    except DamagedIndexError:
        log.warning("%s is damaged and is rebuilt. Index its other directories again.", directory)
        index = None
    if index is None:
        return pd.DataFrame({"video_id": []}), None
    if index.model != space.identity:
        raise InputError(f"{directory} was not made with {space.name}. Use another directory.")
    clips = index.clips
    if "from_table" not in clips:  # Before version 0.4.0, only a clip's id shows its origin.
        clips = clips.assign(from_table=~clips.clip_id.str.contains(r"#\d+$"))
    return clips, index.vectors()


def _warn_with_ids(description: str, video_ids: list[str]) -> None:
    if video_ids:
        log.warning("%s (%s): %s.", description, f"{len(video_ids):,}", format_items(video_ids, 5))


class ClipTableBuilder:
    """Gets each video's clips from the clip table, from the library, or by segmentation."""

    def __init__(
        self,
        videos: Videos,
        table: pd.DataFrame | None,
        transcriber: str | None,
        refiner: str | None,
    ) -> None:
        self.failures: Failures = {}
        self._videos, self._refiner = videos, refiner
        self._segmenter = ClipSegmenter(videos, transcriber)
        self._tables = None if table is None else _split_by_video(table, videos)
        self._refiner_by_id: dict[str, str | None] = {}
        self._reused_ids: list[str] = []

    def build(
        self, catalog: Catalog, library_clips: pd.DataFrame
    ) -> tuple[dict[str, Video], dict[str, pd.DataFrame]]:
        """Return the videos and their clip tables, by library id. Errors go to `failures`."""
        videos = {}
        for name in self._videos if self._tables is None else self._tables:
            try:
                video = self._videos[name]
                video.hash_contents()
                videos[name] = video
            except InputError as error:
                self.failures[str(self._videos.by_id[name].path)] = str(error)
        ids, tables = catalog.assign_ids(videos), {}
        previous_tables = dict(list(library_clips.groupby("video_id")))
        for name, video in videos.items():
            video_id = ids[name]
            try:
                duration = catalog.get_duration(video)
                clips = self._get_clips(name, video_id, duration, previous_tables.get(video_id))
            except InputError as error:
                self.failures[video_id] = str(error)
                continue
            tables[video_id] = clips.assign(
                video_id=video_id, view="exo", source=video.hash_contents(), video_seconds=duration
            )
            if isinstance(video, FrameDirectory):
                tables[video_id]["frames_per_second"] = video.frames_per_second
        self._warn(tables)
        return {ids[name]: video for name, video in videos.items()}, tables

    def _get_clips(
        self, name: str, video_id: str, duration: float, previous: pd.DataFrame | None
    ) -> pd.DataFrame:
        video = self._videos[name]
        self._refiner_by_id[video_id] = self._refiner
        if self._tables is not None:
            return _validate_times(self._tables[name].assign(from_table=True), video, duration)
        if previous is not None and previous.from_table.all():
            self._reused_ids.append(video_id)
            return _validate_times(previous, video, duration)
        clips = self._segmenter.segment(video, video_id, duration)
        if previous is None or "written_by" not in previous or previous.written_by.isna().all():
            return clips
        is_unchanged = previous.source.iloc[0] == video.hash_contents()
        if is_unchanged and not self._segmenter.transcriber and (clips.text == "").all():
            self._reused_ids.append(video_id)
            return previous
        if not self._refiner and "refined" in previous and previous.refined.notna().any():
            self._refiner_by_id[video_id] = previous.written_by[previous.refined.notna()].iloc[0]
        return clips

    def refine(self, tables: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
        """Concatenate the tables, applying the requested or previously used refiner to each."""
        clips = pd.concat(tables.values(), ignore_index=True)
        groups = clips.groupby(clips.video_id.map(self._refiner_by_id).fillna(""))
        refined = [_refine_clips(group, refiner) if refiner else group for refiner, group in groups]
        return pd.concat(refined).sort_index()

    def _warn(self, tables: Mapping[str, pd.DataFrame]) -> None:
        warn_skipped_paths(self._videos, self._segmenter.unused_files)
        if self._tables is not None:
            unlisted = [name for name in self._videos if name not in self._tables]
            _warn_with_ids("Skipped videos that are not in the clip table", unlisted)
            return
        _warn_with_ids("Kept the clips from an earlier table or transcript", self._reused_ids)
        hint = "" if self._segmenter.transcriber else " (--transcribe writes them from speech)"
        _warn_with_ids(
            f"Indexed by their frames alone{hint}, having no subtitles",
            [video_id for video_id, clips in tables.items() if (clips.text == "").all()],
        )


def _split_by_video(table: pd.DataFrame, videos: Videos) -> dict[str, pd.DataFrame]:
    """Group a clip table by the ids in `videos`. A missing video raises `InputError`."""
    id_by_path = {video.path: video_id for video_id, video in videos.by_id.items()}
    ids = {name: id_by_path[videos[name].path] for name in table.video_id.unique()}
    return dict(list(table.groupby(table.video_id.map(ids))))


def _validate_times(clips: pd.DataFrame, video: Video, duration: float) -> pd.DataFrame:
    """Return clips that lie within the video. Without times, a clip spans the whole video."""
    if "start" not in clips:
        return clips.assign(start=0.0, end=float(count_seconds(duration)))
    if (is_past_end := clips.end > count_seconds(duration) + END_TOLERANCE_SECONDS).any():
        raise InputError(
            f"{video.path} lasts {duration:.1f} s, and these clips end later: "
            f"{format_items(clips.clip_id[is_past_end])}. Correct their times in the --clips table."
        )
    return clips


def _refine_clips(clips: pd.DataFrame, refiner: str) -> pd.DataFrame:
    from egokit.retrieval.refine import refine

    clips = clips.assign(transcript=clips.get("transcript", clips.text).fillna(clips.text))
    is_silent = clips.transcript == ""
    refined = refine(clips, refiner)
    log.warning("%s of %s lines describe an action.", len(refined), (~is_silent).sum())
    if refined.empty and not is_silent.any():
        raise InputError(f"{refiner} found no action in any line. Try a larger model, or none.")
    return pd.concat([refined.assign(text=refined.refined), clips[is_silent]])
