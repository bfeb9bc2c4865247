"""Cutting a video into clips: one per subtitle cue, or else fixed windows without text."""

from collections import defaultdict
from pathlib import Path

import numpy as np
import pandas as pd

from egokit.io.containers import detect_media_type
from egokit.io.subtitles import SubtitleFiles, read_embedded_subtitles, read_subtitles
from egokit.io.video import STREAM_TAG, Video, Videos, count_seconds, get_video_stem
from egokit.library.speech import Transcriber
from egokit.utils.errors import format_items, log

WINDOW_SECONDS = 8


def make_windows(start: float, end: float, seconds: float = WINDOW_SECONDS) -> pd.DataFrame:
    """Split a time range into equal windows of about `seconds`."""
    edges = np.linspace(start, end, 1 + max(1, round((end - start) / seconds))).round(3)
    return pd.DataFrame({"start": edges[:-1], "end": edges[1:]})


def _get_download_stem(path: Path) -> Path:
    """Return the path that the separately downloaded streams of one video have in common."""
    return path.parent / STREAM_TAG.sub("", get_video_stem(path))


class ClipSegmenter:
    """Takes the cues from a subtitle file, else a subtitle track, else a Whisper model."""

    def __init__(self, videos: Videos, transcriber: str | None = None) -> None:
        self.transcriber = Transcriber(transcriber) if transcriber else None
        self.unused_files = set(videos.other_files)
        paths, sidecars = [video.path for video in videos.by_id.values()], videos.other_files
        if videos.path in paths:  # A single video, whose sidecar files were not listed.
            sidecars = sorted(videos.path.parent.iterdir())
        self._subtitles = SubtitleFiles(paths, sidecars)
        self._sidecars_by_stem = defaultdict[Path, list[Path]](list)
        for file in sidecars:
            self._sidecars_by_stem[_get_download_stem(file)].append(file)

    def segment(self, video: Video, video_id: str, duration: float) -> pd.DataFrame:
        """Return the clip table of one video."""
        cues = self._read_cues(video)
        is_past_end = cues.start >= duration
        if is_past_end.any():
            log.warning(
                "%s ends at %.1f s, so %s of its %s subtitles are skipped: %s.",
                video.path,
                duration,
                is_past_end.sum(),
                len(cues),
                format_items(cues.transcript[is_past_end], 3),
            )
        clips = cues[~is_past_end]
        if clips.empty:
            clips = make_windows(0, duration).assign(transcript="")
        return clips.assign(
            clip_id=[f"{video_id}#{index}" for index in range(len(clips))],
            end=clips.end.clip(upper=count_seconds(duration)).clip(lower=clips.start),
            text=clips.transcript,
            from_table=False,
        )

    def _read_cues(self, video: Video) -> pd.DataFrame:
        if file := self._subtitles.find_for_video(video.path):
            self.unused_files.discard(file)
            if not (cues := read_subtitles(file)).empty:
                return cues
        if video.is_frame_directory:
            return pd.DataFrame(columns=["start", "end", "transcript"])
        cues_by_chunk = []
        for path, start in zip(video.files, video.starts, strict=True):
            cues = read_embedded_subtitles(path)
            if cues.empty and self.transcriber:
                cues = self._transcribe(path, self.transcriber)
            cues_by_chunk.append(cues.assign(start=cues.start + start, end=cues.end + start))
        return pd.concat(cues_by_chunk, ignore_index=True).astype({"start": float, "end": float})

    def _transcribe(self, path: Path, transcriber: Transcriber) -> pd.DataFrame:
        cues = transcriber.transcribe(path)
        for file in self._sidecars_by_stem[_get_download_stem(path)]:
            if cues.empty and detect_media_type(file) == "audio":
                self.unused_files.discard(file)
                cues = transcriber.transcribe(file, is_video=False)
        return cues.assign(written_by=transcriber.name)
