"""Reading subtitle files and embedded subtitle tracks, and writing captions as SRT."""

import html
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import av
import pandas as pd
import pysubs2
import webvtt
from av.subtitles.subtitle import AssSubtitle

from egokit.io.containers import open_container, read_timeline
from egokit.io.suffixes import VIDEO_SUFFIXES
from egokit.io.text import read_text
from egokit.io.video import STREAM_TAG, get_video_stem
from egokit.utils.errors import InputError, format_items, log

SUBTITLE_SUFFIXES = (".srt", ".vtt", ".ass", ".ssa")  # In order of preference.
# A language or a track type, between a video's name and the subtitle suffix.
TAG = re.compile(r"[a-z]{2,3}([-_]\w+)*|english|forced|default|auto")
ENGLISH = re.compile(r"en|eng|english|en[-_].*")
TIME = r"\d+:\d\d:\d\d[,.]"
SRT_TIMES = re.compile(rf"^ *({TIME})(\d+) *-+> *({TIME})(\d+)", re.MULTILINE)
# Search results are printed, so terminal control sequences are removed.
UNPRINTABLE = re.compile(r"\x1b\[[\d;]*m|[\x00-\x08\x0e-\x1b\x7f-\x9f]")
MAX_ROLL_UP_GAP = 0.1  # Seconds between two cues, if the second may repeat lines of the first.


class Cue(NamedTuple):
    start: float
    end: float
    text: str


class SubtitleFiles:
    """Matches subtitle files to videos by file name."""

    def __init__(self, videos: Iterable[Path], files: Iterable[Path]) -> None:
        self._tags = defaultdict[tuple[Path, str], dict[Path, list[str]]](dict)
        titles = {(video.parent, title) for video in videos for title in _list_titles(video)}
        for file in files:
            if file.suffix.lower() not in SUBTITLE_SUFFIXES:
                continue
            # Strip one tag at a time, so that `Dr.Who.srt` matches `Dr.Who.mp4`, not `Dr.mp4`.
            title, tags = file.stem.casefold(), list[str]()
            while (file.parent, title) not in titles and "." in title:
                title, _, tag = title.rpartition(".")
                tags.append(tag)
            if all(TAG.fullmatch(tag) or f".{tag}" in VIDEO_SUFFIXES for tag in tags):
                self._tags[file.parent, title][file] = tags

    def find_for_video(self, video: Path) -> Path | None:
        """Return a file such as `name.srt` or `name.en.vtt`. English is preferred."""
        for title in _list_titles(video):
            if tags_by_file := self._tags.get((video.parent, title)):
                return _select_preferred_file(video, tags_by_file)
        return None


def _list_titles(video: Path) -> list[str]:
    """Return the names that a subtitle file may use for this video, most specific first."""
    return [
        name.casefold()
        for name in (video.name, get_video_stem(video), STREAM_TAG.sub("", get_video_stem(video)))
    ]


def _select_preferred_file(video: Path, tags_by_file: dict[Path, list[str]]) -> Path:
    english = [
        file for file, tags in tags_by_file.items() if not tags or any(map(ENGLISH.fullmatch, tags))
    ]
    if not english and len({file.stem for file in tags_by_file}) > 1:
        raise InputError(
            f"{video} has subtitles {format_items(p.name for p in tags_by_file)}. Keep one."
        )

    def rank_file(file: Path) -> tuple[bool, int, int]:
        # A forced track holds only the lines that are spoken in another language.
        return (
            "forced" in tags_by_file[file],
            len(file.stem),
            SUBTITLE_SUFFIXES.index(file.suffix.lower()),
        )

    return min(english or tags_by_file, key=rank_file)


def read_subtitles(path: Path) -> pd.DataFrame:
    """Return a table of `start, end, transcript` from SRT, WebVTT or SubStation Alpha."""
    text = re.sub(r"\r\n?", "\n", read_text(path)).lstrip()
    if not text:
        return make_cue_table([])
    if text.startswith("WEBVTT"):
        return make_cue_table(_parse_cues(text, "vtt", path))
    if path.suffix.lower() in (".ass", ".ssa"):
        return make_cue_table(_parse_substation(text, path))
    first_cue = SRT_TIMES.search(text)
    if not first_cue or "-->" in text[: first_cue.start()]:
        raise InputError(
            f"{path} does not start with a cue. Write its times as 00:00:01,000 --> 00:00:02,000, "
            "or make WEBVTT its first line if it is WebVTT."
        )
    # SRT has no specification. A title above the first cue and `1,5` for `1,500` both occur.
    text = SRT_TIMES.sub(
        lambda t: f"{t[1]}{t[2]:0<3} --> {t[3]}{t[4]:0<3}", text[first_cue.start() :]
    )
    cues = _parse_cues(f"1\n{text}", "srt", path)
    return make_cue_table(cue._replace(text=html.unescape(cue.text)) for cue in cues)


def _parse_cues(text: str, subtitle_format: str, path: Path) -> list[Cue]:
    try:
        parsed = webvtt.from_string(text, format=subtitle_format)
    except webvtt.WebVTTError as error:
        raise InputError(
            f"{path} is not valid {subtitle_format.upper()}: {error}. Save it again."
        ) from None
    orphan_texts = []
    for block in parsed.parse_issues:
        times = [line for line in block.lines if "-->" in line]
        if not times:
            orphan_texts.append(" ".join(block.lines))
        elif not block.message.startswith("Cue without text"):
            example = (
                "00:00:01.000 --> 00:00:02.000"
                if subtitle_format == "vtt"
                else "00:00:01,000 --> 00:00:02,000"
            )
            raise InputError(
                f"{path} has invalid cue times {format_items(times)}. Write them as {example}."
            )
    if orphan_texts:
        log.warning("%s: ignored text outside any cue: %s.", path, format_items(orphan_texts, 3))
    return [
        Cue(cue.start_in_milliseconds / 1000, cue.end_in_milliseconds / 1000, cue.text)
        for cue in parsed.captions
    ]


def _parse_substation(text: str, path: Path) -> list[Cue]:
    try:
        events = pysubs2.SSAFile.from_string(text)
    except (pysubs2.Pysubs2Error, ValueError) as error:
        raise InputError(f"{path} cannot be read: {error}. Save it as SRT.") from None
    return [Cue(e.start / 1000, e.end / 1000, e.plaintext) for e in events if e.is_text]


def read_embedded_subtitles(video: Path) -> pd.DataFrame:
    """Return the cue table of the English text track, or else of the first text track."""
    cues = []
    with open_container(video) as container:
        tracks = [
            track
            for track in container.streams.subtitles
            if track.codec_context and track.codec_context.codec.text_sub
        ]
        if not tracks:
            return make_cue_table([])
        track = min(tracks, key=_rank_track)
        origin = read_timeline(video).first_second
        for packet in container.demux(track):
            if packet.size and packet.pts is not None:
                start = float(packet.pts * packet.time_base) - origin
                end = start + float((packet.duration or 0) * packet.time_base)
                subtitles = [s for s in packet.decode() if isinstance(s, AssSubtitle)]
                lines = [subtitle.dialogue.decode(errors="replace") for subtitle in subtitles]
                if end > 0:  # An edit list may have trimmed it away.
                    cues.append(Cue(round(max(start, 0), 3), round(end, 3), "\n".join(lines)))
    return make_cue_table(cues)


def _rank_track(track: av.stream.Stream) -> tuple[bool, bool]:
    is_forced = bool(track.disposition & av.stream.Disposition.forced)
    return is_forced, not ENGLISH.fullmatch((track.language or "").lower())


def make_cue_table(cues: Iterable[Cue]) -> pd.DataFrame:
    """Return `start, end, transcript` by start time, without lines repeated by roll-up captions."""
    rows = []
    previous_lines: list[str] = []
    previous_end = 0.0
    for cue in sorted(cues, key=lambda cue: cue.start):
        text = UNPRINTABLE.sub("", cue.text)
        lines = [" ".join(line.split()) for line in text.split("\n") if line.strip()]
        repeated_count = 0
        if round(cue.start - previous_end, 3) < MAX_ROLL_UP_GAP:
            repeated_count = _count_repeated_lines(previous_lines, lines)
        if lines[repeated_count:]:
            rows.append((cue.start, cue.end, " ".join(lines[repeated_count:])))
        previous_lines, previous_end = lines, cue.end
    return pd.DataFrame(rows, columns=["start", "end", "transcript"])


def _count_repeated_lines(previous_lines: list[str], lines: list[str]) -> int:
    """Return the length of the longest suffix of `previous_lines` that is a prefix of `lines`."""
    for count in range(min(len(previous_lines), len(lines)), 0, -1):
        if previous_lines[-count:] == lines[:count]:
            return count
    return 0


def format_srt(captions: pd.DataFrame) -> str:
    cues = pysubs2.SSAFile()
    for start, end, caption in captions[["start", "end", "caption"]].to_numpy():
        # Players would read angle brackets and braces as styling.
        text = " ".join(caption.split()).translate(str.maketrans("<>{}\\", "\u2039\u203a()/"))
        cues.append(pysubs2.SSAEvent(round(1000 * start), round(1000 * end), text=text))
    return cues.to_string("srt")
