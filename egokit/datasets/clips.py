"""Clip tables: one row per clip, with `clip_id, video_id, view, start, end, text`."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from egokit.datasets.clip_columns import BOOLEAN, TRUE, has_format, validate_unassigned_columns
from egokit.datasets.features import Features
from egokit.io.tables import (
    COLUMN_HINT,
    ColumnRoles,
    normalize_whitespace,
    parse_seconds,
    read_table,
    resolve_column_roles,
    validate_column,
)
from egokit.utils import storage
from egokit.utils.errors import InputError, format_items

CLIP_COLUMNS = {
    "clip_id": ["id", "narration_id", "uid", "clip", "image_id"],
    "text": ["caption", "narration", "sentence", "description"],
    "video_id": ["video", "vid", "video_uid"],
    "start": ["start_second", "start_sec", "start_time", "start_timestamp"],
    "end": ["end_second", "end_sec", "end_time", "stop_timestamp", "stop"],
    "transcript": ["speech", "asr"],
    "refined": ["refined_text"],
    "split": [],
    "view": [],
    "scenario": [],
    "pair": [],
}
VIEW_FLAG_NAME = re.compile(
    r"(is_?)?((?P<ego>ego(centric)?|first_?person)|exo(centric)?|third_?person)"
)
MAX_FIT_CLIPS = 50_000  # The training clips of each view that a baseline is fitted on.
BLOCK = 1 << 18  # The clips of a large set that are in memory at once.
TEXT_COLUMNS = ["text", "transcript", "refined"]
SPLITS = {"training": "train", "valid": "val", "validation": "val", "dev": "val", "testing": "test"}


def read_clips(
    path: str | Path, view: str | None = None, columns: ColumnRoles = None
) -> pd.DataFrame:
    """Read a clip table with one row per clip.

    Args:
        path: A CSV, JSON, JSON Lines or Parquet file.
        view: The view of all clips, if the table does not give it.
        columns: The file's column for a role, such as `start`. An empty name means "none".
    """
    clips = _read_rows(Path(path), view, columns, checked_roles={"video_id", "start"})
    problem = "is repeated. Give each clip one row"
    validate_column(clips.clip_id.duplicated(), clips.clip_id, path, problem)
    return clips.reset_index(drop=True)


def read_captioned_clips(path: Path, view: str, columns: ColumnRoles = None) -> pd.DataFrame:
    """Read a study's clip table, in which a clip has a row for each of its captions."""
    clips = _read_rows(path, view, columns, checked_roles=CLIP_COLUMNS)
    is_repeat = clips.clip_id.duplicated()
    if is_repeat.any():
        fields = clips.filter(["clip_id", "video_id", "view", "start", "end", "split", "scenario"])
        problem = "is repeated with another video, time or split. Give each clip its own id"
        validate_column(is_repeat & ~fields.duplicated(), clips.clip_id, path, problem)
        if clips.duplicated(["clip_id", "text"]).equals(is_repeat):
            validate_column(
                is_repeat, clips.clip_id, path, "is repeated. Give each caption one row"
            )
    return clips.reset_index(drop=True)


def _convert_view_flag(clips: pd.DataFrame, roles: Mapping[str, str], path: Path) -> pd.DataFrame:
    """Replace a boolean column such as `egocentric` by `view`, unless the table has that."""
    table = clips.rename(columns={"view": roles.get("view", "view")})
    if "view" in table or roles.get("view") == "":
        return clips
    for name, flags in table.filter([roles["view"]] if "view" in roles else list(table)).items():
        if (match := VIEW_FLAG_NAME.fullmatch(name)) and has_format(flags, BOOLEAN):
            is_valid = flags.str.fullmatch(BOOLEAN, case=False)
            validate_column(~is_valid, flags, path, "is not yes or no")
            is_ego = flags.str.fullmatch(TRUE, case=False) == bool(match["ego"])
            return table.drop(columns=name).assign(view=np.where(is_ego, "ego", "exo"))
    return clips


def _read_rows(
    path: Path, view: str | None, columns: ColumnRoles, checked_roles: Collection[str]
) -> pd.DataFrame:
    """Return the validated rows, indexed by line number.

    A missing role in `checked_roles` takes its default only if no other column could play it.
    """
    roles = resolve_column_roles(columns, CLIP_COLUMNS)
    clips = _convert_view_flag(read_table(path, {}, CLIP_COLUMNS, columns), roles, path)
    if "clip_id" not in clips and "video_id" not in clips:
        raise InputError(
            f"{path} needs a column `clip_id` or `video_id`. "
            f"It has {format_items(clips, 30)}.{COLUMN_HINT}"
        )
    if ("start" in clips) != ("end" in clips):
        missing = "end" if "start" in clips else "start"
        raise InputError(
            f"{path} needs both `start` and `end`, or neither for entire videos. It has "
            f"{', '.join(clips)}. Add the column, or name it with `columns: {{{missing}: NAME}}` "
            f"on a study's source, or `--column {missing}=NAME` beside --clips."
        )
    for name in clips.filter(["clip_id", "video_id"]):
        validate_column(clips[name] == "", clips[name], path, "is empty")
    if "start" in clips:
        start, end = parse_seconds(clips.start, path), parse_seconds(clips.end, path)
        validate_column(start < 0, clips.start, path, "is negative")
        validate_column(end < start, clips.end, path, "is before the start")
        clips = clips.assign(start=start, end=end)
    video_ids = clips.get("video_id", clips.get("clip_id")).str.replace("\\", "/")
    if "clip_id" not in clips:
        clips["clip_id"] = video_ids
        if "start" in clips:
            clips["clip_id"] = list(map("{}@{:.10g}-{:.10g}".format, video_ids, start, end))

    # A column that only repeats the source's view is not ambiguous.
    unassigned = clips.drop(columns=list(CLIP_COLUMNS), errors="ignore")
    redundant = [n for n in unassigned if clips[n].str.fullmatch(f"(?i){view}(centric)?").all()]
    unstated_roles = set(checked_roles) - set(roles)
    validate_unassigned_columns(clips, [*CLIP_COLUMNS, *redundant], unstated_roles, path)

    clips = clips.assign(video_id=video_ids, view=clips.get("view", view or "ego"))
    clips["text"] = normalize_whitespace(clips.text) if "text" in clips else ""
    clips["view"] = clips["view"].str.lower()
    validate_column(~clips["view"].isin(["ego", "exo"]), clips["view"], path, "is not ego or exo")
    if "split" in clips:
        clips["split"] = clips.split.str.lower().replace(SPLITS)
        is_valid = clips.split.isin(SPLITS.values())
        validate_column(~is_valid, clips.split, path, "is not train, val or test")
    return clips


def hash_table(table: pd.DataFrame, columns: Iterable[str] | None = None) -> str:
    """Hash the values of `columns`, independently of the file format that they came from."""
    names = sorted(name for name in columns or table if name in table)
    return storage.hash_values({name: table[name].tolist() for name in names})


def select_validation_videos(video_ids: Iterable[str], fraction: float) -> list[str]:
    """Return a deterministic `fraction` of the distinct `video_ids`."""
    shuffled = sorted(video_ids, key=storage.hash_values)
    return shuffled[: round(fraction * len(shuffled))]


def assign_validation_split(clips: pd.DataFrame, fraction: float) -> pd.DataFrame:
    """Move a `fraction` of the training videos to `val`, unless that split has clips already."""
    if (clips.split == "val").any():
        return clips
    is_train = clips.split == "train"
    selected = select_validation_videos(clips.video_id[is_train].unique(), fraction)
    return clips.assign(split=clips.split.mask(clips.video_id.isin(selected) & is_train, "val"))


def describe_exclusion(count: int, view: str, reason: str) -> str:
    return f"{count:,} {view} training clips {reason}, and were excluded."


class ClipSet:
    """Clips of one view, with their features and notes on how they were selected.

    A training set may be far larger than memory. Code that must handle one calls `get_columns`,
    `iter_blocks` or `some`, and never reads `clips`.

    Attributes:
        clips: The clip table.
        features: The clips' `Features`.
        notes: Sentences that count any excluded clips.
    """

    def __init__(self, clips: pd.DataFrame, features: Features, notes: Sequence[str] = ()) -> None:
        self._clips, self.features, self.notes = clips, features, tuple(notes)

    @property
    def clips(self) -> pd.DataFrame:
        return self._clips

    @property
    def count(self) -> int:
        return len(self.clips)

    @property
    def view(self) -> str:
        return str(self.take(np.arange(1)).get_columns("view").iloc[0, 0])

    def get_columns(self, *names: str) -> pd.DataFrame:
        """Return those of the columns `names` that exist."""
        return self.clips.filter(names)

    def factorize_videos(self) -> tuple[np.ndarray, pd.Index]:
        """Return each clip's video as an integer code, and the video id of each code."""
        return pd.factorize(self.clips.video_id)

    def has_text(self, *columns: str) -> np.ndarray:
        """Return a mask of the clips that have text in at least one of `columns`."""
        return np.asarray((self.get_columns(*columns) != "").any(axis=1), bool)

    def has_features(self) -> np.ndarray:
        return self.features.find_available(self.clips)

    def take(self, rows: np.ndarray) -> ClipSet:
        return ClipSet(self.clips.iloc[rows].reset_index(drop=True), self.features, self.notes)

    def iter_blocks(self) -> Iterator[ClipSet]:
        """Yield the clips in order, `BLOCK` at a time."""
        for offset in range(0, max(self.count, 1), BLOCK):
            yield self.take(np.arange(offset, min(offset + BLOCK, self.count)))

    def add_notes(self, *notes: str) -> ClipSet:
        return ClipSet(self.clips, self.features, [*self.notes, *notes])

    def select_rows(self, mask: pd.Series | np.ndarray) -> ClipSet:
        return self.take(np.flatnonzero(mask))

    def split(self, name: str) -> ClipSet:
        """Select the clips of one split.

        Args:
            name: `"train"`, `"val"` or `"test"`.

        Returns:
            A `ClipSet` with the same features.
        """
        return self.select_rows(self.clips.split == name)

    def some(self, count: int) -> ClipSet:
        """Select a random sample of the clips, the same on every call.

        Args:
            count: The maximum number of clips.

        Returns:
            A `ClipSet` with the same features.
        """
        return self.take(np.random.RandomState(0).permutation(self.count)[:count])

    def sample_for_fitting(self, max_count: int = MAX_FIT_CLIPS) -> ClipSet:
        """Load the clips that have text into memory, sampling them if over `max_count`."""
        usable = self.select_rows(self.has_text("text"))
        if usable.count > max_count:
            note = f"Fitted on {max_count:,} of {usable.count:,} {self.view} clips."
            usable = usable.some(max_count).add_notes(note)
        clips = usable.get_columns("clip_id", "video_id", "view", "start", "end", "text", "split")
        return ClipSet(clips, self.features, usable.notes)

    @cached_property
    def _table_hash(self) -> str:
        return hash_table(self.clips)

    @property
    def content_hash(self) -> str:
        features_hash = self.features.content_hash(self.clips)
        return storage.hash_values(self._table_hash, features_hash, self.features.encoder)
