"""Finding a user's videos, and choosing the encoder for an output directory."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from egokit.datasets.feature_directory import FeatureDirectory
from egokit.io.subtitles import SUBTITLE_SUFFIXES
from egokit.io.suffixes import has_image_suffix
from egokit.io.video import Videos
from egokit.models.base import ModelContext
from egokit.models.egoinstructor import discovery
from egokit.models.extraction import VideoEncoder, create_video_encoder
from egokit.utils.errors import InputError, format_items, log

DEFAULT_ENCODER = "google/siglip-base-patch16-224"
UNUSED_FRAMES = "directories of numbered images (each needs --frames-per-second and a unique name)"


def select_encoder(
    context: ModelContext,
    directory: FeatureDirectory,
    name: str | Path | None = None,
    precision: str | None = None,
) -> VideoEncoder:
    """Return the named encoder, else the one that `directory` was made with, else the default."""
    metadata = directory.read_metadata()
    if not name and "checkpoint" in metadata:
        name = discovery.relocate_checkpoint(metadata["checkpoint"], context.root)
    elif name and discovery.is_checkpoint_name(name):
        name = discovery.find_checkpoint(name, context.root)
    name = name or metadata.get("encoder", DEFAULT_ENCODER)
    return create_video_encoder(context, name, precision)


def find_videos(path: Path, output_directory: Path, frames_per_second: float | None) -> Videos:
    """Return everything that FFmpeg can decode at or below `path`. At least one must exist."""
    if frames_per_second is not None and not frames_per_second > 0:
        raise InputError(f"frames_per_second must be positive, got {frames_per_second}.")
    videos = Videos(path, inspect=True, frames_per_second=frames_per_second or "ek100")
    output_directory = output_directory.resolve()
    if not path.resolve().is_relative_to(output_directory):
        videos.other_files = [
            file
            for file in videos.other_files
            if not file.parent.resolve().is_relative_to(output_directory)
        ]
    if not list(videos):
        skipped = _group_skipped_paths(videos, videos.other_files)
        details = [f" Skipped {reason}: {format_items(skipped[reason])}." for reason in skipped]
        raise InputError(f"There are no videos at {path}.{''.join(details)}")
    return videos


def _group_skipped_paths(videos: Videos, unused_files: Iterable[Path]) -> dict[str, list[str]]:
    names_by_reason = defaultdict[str, list[str]](list)
    for file in sorted(unused_files):
        if has_image_suffix(file.name):
            reason = "still images"
        elif file.suffix.lower() in SUBTITLE_SUFFIXES:
            reason = "unused subtitle files"
        else:
            reason = "files without a video stream"
        names_by_reason[reason].append(file.name)
    for proxy in sorted(videos.proxies):
        names_by_reason["camera proxy files, whose originals are read"].append(proxy.name)
    for directory in videos.unused_frame_directories:
        names_by_reason[UNUSED_FRAMES].append(directory.name)
    return names_by_reason


def warn_skipped_paths(videos: Videos, unused_files: Iterable[Path]) -> None:
    for reason, names in _group_skipped_paths(videos, unused_files).items():
        log.warning("Skipped %s (%s): %s.", reason, f"{len(names):,}", format_items(names, 5))
