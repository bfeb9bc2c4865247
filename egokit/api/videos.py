"""Extract features from a user's videos, index them, and search the resulting library."""

import os
from collections.abc import Mapping
from pathlib import Path

import pandas as pd

from egokit.datasets.clips import read_clips
from egokit.datasets.feature_directory import FeatureDirectory
from egokit.datasets.features import Features
from egokit.evaluation import registry
from egokit.io.suffixes import has_video_suffix
from egokit.io.video import EGO4D_ID, is_video, open_video
from egokit.library.extraction import find_videos, select_encoder, warn_skipped_paths
from egokit.library.indexing import update_library
from egokit.library.library import Library
from egokit.library.spaces import ReleasedSpace, create_space
from egokit.models.extraction import extract_clips, extract_videos, raise_failures
from egokit.retrieval.index import read_index_record
from egokit.utils import distributed
from egokit.utils.errors import InputError
from egokit.utils.precision import Precision


def extract(
    videos: str | Path,
    out: str | Path,
    model: str | Path | None = None,
    clips: str | Path | None = None,
    columns: Mapping[str, str] | None = None,
    data: str | Path | None = None,
    *,
    frames_per_second: float | None = None,
    precision: Precision | None = None,
) -> Features:
    """Write a feature vector for each second of each video or clip.

    Files that are up to date are not recomputed. Processes with the same `out`, such as the ranks
    of `torchrun`, share the videos.

    Args:
        videos: A video, or a directory that is searched recursively.
        out: The output directory.
        model: A pretrained encoder, or one of the authors' two. Default: the one that `out` was
            made with, else SigLIP base.
        clips: A clip table. With it, one file is written per clip instead of per video.
        columns: The table's column for each role, such as `{"start": "begin"}`.
        data: The directory of the authors' checkpoints. Default: `EGOKIT_DATA`, or `./data`.
        frames_per_second: The frame rate of directories of numbered frames. EK100's `rgb_frames`
            need none.
        precision: "auto", "float32" or "bfloat16". Default: `EGOKIT_PRECISION`.

    Returns:
        The features in `out`.

    Raises:
        InputError: There are no videos, `out` holds other features, or some videos cannot be
            decoded. In the last case, the others have been written.
    """
    output_directory = Path(out)
    table = _read_optional_clips(clips, columns)
    sources = find_videos(Path(videos), output_directory, frames_per_second)
    context = registry.create_context(data)
    encoder = select_encoder(context, FeatureDirectory(output_directory), model, precision)
    if table is not None:
        raise_failures(extract_clips(encoder, sources, table, output_directory))
        return Features(output_directory)
    if distributed.is_first_process():
        warn_skipped_paths(sources, sources.other_files)
    raise_failures(extract_videos(encoder, sources, output_directory))
    return Features(output_directory)


def index(
    folder: str | Path,
    out: str | Path,
    model: str | Path | None = None,
    clips: str | Path | None = None,
    refiner: str | None = None,
    transcriber: str | None = None,
    columns: Mapping[str, str] | None = None,
    retriever: str | Path | None = None,
    data: str | Path | None = None,
    *,
    frames_per_second: float | None = None,
    precision: Precision | None = None,
) -> Library:
    """Create a searchable library, or update one with the current videos of a directory.

    Videos from other directories stay. So does text from an earlier `clips`, `transcriber` or
    `refiner`, if that argument is omitted.

    Args:
        folder: A video, or a directory that is searched recursively.
        out: The library's directory.
        model: A dual encoder, or the authors' exo encoder. Default: the one that `out` was made
            with, else SigLIP base.
        clips: A clip table to use instead of subtitles.
        refiner: An instruction model that rewrites each subtitle as an action.
        transcriber: A Whisper model, for videos without subtitles.
        columns: The table's column for each role, such as `{"start": "begin"}`.
        retriever: A checkpoint of the authors' retriever, for use with their encoder.
        data: The directory of the authors' checkpoints. Default: `EGOKIT_DATA`, or `./data`.
        frames_per_second: The frame rate of directories of numbered frames.
        precision: "auto", "float32" or "bfloat16". Default: `EGOKIT_PRECISION`.

    Returns:
        The updated library.

    Raises:
        InputError: There are no videos, `out` was made with another model, or some videos failed.
            In the last case, they keep their previous clips and the others have been indexed.
    """
    directory = Path(out)
    if clips and transcriber:
        raise InputError("A clip table provides its own text. Omit --clips or --transcribe.")
    read_index_record(directory)  # Rejects a foreign index.json before anything is written.
    videos = find_videos(Path(folder), directory, frames_per_second)
    table = _read_optional_clips(clips, columns)
    context = registry.create_context(data)
    encoder = select_encoder(context, FeatureDirectory(directory / "features"), model, precision)
    space = create_space(context, directory, encoder.feature_metadata, retriever)
    if isinstance(space, ReleasedSpace):  # Fail before any video is encoded.
        space.validate_encoder(encoder)
    raise_failures(update_library(directory, videos, encoder, space, table, transcriber, refiner))
    return Library(directory, context)


def search(
    query: str | Path,
    library: str | Path,
    k: int = 5,
    start: float = 0,
    end: float | None = None,
    encoder: str | Path | None = None,
    data: str | Path | None = None,
) -> pd.DataFrame:
    """Find the clips of a library that best match a text or a video.

    Args:
        query: A text, or the path of a video. That video's own clips are never returned.
        library: A directory from `index`.
        k: The number of clips.
        start: The start of the query video's time range, in seconds.
        end: The end of that range. Default: the end of the video.
        encoder: The query video's encoder, in a library made with the authors' models. Default:
            their ego encoder.
        data: The directory of the authors' checkpoints. Default: `EGOKIT_DATA`, or `./data`.

    Returns:
        One row per clip, best first, with `video_id`, `start`, `end`, `text` and `score`.

    Raises:
        InputError: The query is empty or unreadable, or `library` is not a valid library.
    """
    opened = Library(Path(library), registry.create_context(data), encoder)
    if isinstance(query, Path) or _is_video_path(query):
        video = open_video(Path(query))
        span = pd.DataFrame({"start": [start], "end": [video.duration if end is None else end]})
        hits = opened.search_by_video(video, opened.extract_query_features(video, span), k)
    else:
        hits = opened.search_by_text(query, k)
    return hits.filter(["video_id", "start", "end", "text", "score", "written_by"])


def _is_video_path(query: str) -> bool:
    """A mistyped video name or an image counts, so that it is an error and not a text query."""
    if os.path.isfile(query):  # Unlike Path.is_file, it accepts a text too long for a file name.
        return bool(Path(query).suffix) or is_video(Path(query))
    if os.path.isdir(query) and EGO4D_ID.fullmatch(Path(query).name):
        return True
    return has_video_suffix(query.rstrip("/"))


def _read_optional_clips(
    path: str | Path | None, columns: Mapping[str, str] | None
) -> pd.DataFrame | None:
    if columns and not path:
        raise InputError("--column names the columns of a clip table. Give one with --clips.")
    return read_clips(path, "exo", columns) if path else None
