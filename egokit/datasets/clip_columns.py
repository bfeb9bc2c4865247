"""Checks that a clip table has no unassigned column that could play a missing role.

A missing role gets a default. A column's name or values may raise an error that asks the user
for its role, but they never assign one.
"""

import re
from collections.abc import Collection
from itertools import starmap
from pathlib import Path

import pandas as pd

from egokit.io.suffixes import VIDEO_SUFFIX
from egokit.utils.errors import InputError, format_items

TIME = r"-?\d+(?::\d\d?){0,2}(?:[.,]\d+)?(?:[eE][+-]?\d+)?\s*(?:s|sec|ms)?"
# `[1, 5]`, `1-5` or `1 to 5`. A bare `1,5` is one number.
TIME_SPAN = rf"[\[(]\W*{TIME}\W+{TIME}\W*[\])]|{TIME}(?:,? +| *(?:-+>?|;|to) *){TIME}"
FRACTION = r"1|1[.,]0+|0(?:[.,]\d+)?"  # A flag or a probability.
TIME_NAME = re.compile(r"start|begin|stop|onset|time|(^|_)(end|from|to|offset|t\d?)(_|$)")
MEASURE_NAME = re.compile(
    r"dur|len|width|height|fps|size|count|class|label|num|frames|score|conf|index|idx|step|unnamed"
)
VIDEO_NAME = re.compile(r"vid|record|youtube|movie|film|file|path|url|(^|_)(take|session)")
LETTERS_AND_DIGITS = r"\S*(?:[^\W\d]\S*\d|\d\S*[^\W\d])\S*"
PERSON_NAME = re.compile(r"(participant|subject|person|speaker|annotator)(_?id)?")
SPLIT_NAME = re.compile(
    r"split|subset|partition|phase|fold$|train|held|hold|(^|_)(set|test|val)(_|$)"
)
SPLIT_VALUE = r"(?:.*[\W_])?(?:train|test|val|dev|eval|hold|held)(?:ing|id|idation|\W?out|\d)?"
VIEW_NAME = re.compile(r"(^|_)(e[gx]o|view|perspective|pov|[ft]pv)|(first|third|1st|3rd)_?person")
VIEW_VALUE = r"(?:ego|exo)(?:centric)?|(?:first|third|1st|3rd)(?:.person)?|fpv|tpv"
TRUE, FALSE = r"true|yes|y|1(?:[.,]0)?", r"false|no|n|0(?:[.,]0)?"
BOOLEAN = f"{TRUE}|{FALSE}"


def has_format(values: pd.Series, pattern: str) -> bool:
    """Return whether most of the non-empty `values` match `pattern`, ignoring case."""
    non_empty = values[values != ""]
    return len(non_empty) > 0 and non_empty.str.fullmatch(pattern, case=False).mean() > 0.5


def _varies_within_videos(values: pd.Series, clips: pd.DataFrame) -> bool:
    return bool(values.groupby(clips.get("video_id", clips.clip_id)).nunique().max() > 1)


def _is_unidentified_number(name: str, values: pd.Series) -> bool:
    is_fraction = values.nunique() > 1 and values.str.fullmatch(FRACTION).all()
    is_measure = MEASURE_NAME.search(name) or name.endswith("id") or is_fraction
    return not is_measure and has_format(values, TIME)


def _could_be_times(name: str, values: pd.Series, clips: pd.DataFrame) -> bool:
    if has_format(values, TIME_SPAN) or (TIME_NAME.search(name) and has_format(values, TIME)):
        return True
    return _is_unidentified_number(name, values) and (
        _varies_within_videos(values, clips)
        or sum(starmap(_is_unidentified_number, clips.items())) > 1
    )


def _could_be_videos(name: str, values: pd.Series, clips: pd.DataFrame) -> bool:
    if (values == "").all() or values.equals(clips.clip_id) or has_format(values, r"\d+\.\d+"):
        return False
    if VIDEO_NAME.search(name) or has_format(values, f".*{VIDEO_SUFFIX.pattern}"):
        return True
    if MEASURE_NAME.search(name) or has_format(values, BOOLEAN):
        return False
    if "start" in clips:  # Times are relative to some video.
        return values.nunique() > 1
    is_id = name.endswith("id") or has_format(values, LETTERS_AND_DIGITS)
    if PERSON_NAME.fullmatch(name) or not (
        is_id or all(map(str.__contains__, clips.clip_id, values))
    ):
        return False
    return 1 < values.nunique() < clips.clip_id.nunique()


def _could_be_splits(name: str, values: pd.Series, clips: pd.DataFrame) -> bool:
    if has_format(values, SPLIT_VALUE) or (SPLIT_NAME.search(name) and 1 < values.nunique() <= 10):
        return True
    is_flag = values.nunique() == 2 and has_format(values, BOOLEAN)
    has_shared_videos = _varies_within_videos(clips.clip_id, clips)
    return is_flag and has_shared_videos and not _varies_within_videos(values, clips)


def _could_be_views(name: str, values: pd.Series, clips: pd.DataFrame) -> bool:
    return has_format(values, VIEW_VALUE) or bool(
        VIEW_NAME.search(name) and has_format(values, BOOLEAN)
    )


def _could_be_captions(name: str, values: pd.Series, clips: pd.DataFrame) -> bool:
    return "transcript" not in clips and has_format(values, r"(?s:.*[^\W\d] +[^\W\d].*)")


# For each role: the test for a candidate column, its required format, and the default's meaning.
ROLE_CHECKS = {
    "split": (_could_be_splits, "train, val or test", "every clip is a test clip"),
    "start": (_could_be_times, "seconds or hh:mm:ss", "every clip is an entire video"),
    "video_id": (_could_be_videos, "video ids", "every clip is a separate video"),
    "view": (_could_be_views, "ego or exo", "all clips have one view"),
    "text": (_could_be_captions, "captions", "the clips have no captions"),
}


def validate_unassigned_columns(
    clips: pd.DataFrame, assigned_columns: Collection[str], roles: Collection[str], path: Path
) -> None:
    """Raise `InputError` if one of `roles` is missing and an unassigned column could play it."""
    unassigned = [name for name in clips if name not in assigned_columns]
    for role, (is_candidate, value_format, default) in ROLE_CHECKS.items():
        if role in clips or role not in roles:
            continue
        if not (names := [name for name in unassigned if is_candidate(name, clips[name], clips)]):
            continue
        examples = "; ".join(f"{n} contains {format_items(clips[n].unique()[:3])}" for n in names)
        setting = f"{role}: {names[0]}"
        if role == "start":
            setting += f", end: {names[1] if len(names) > 1 else 'NAME'}"
        raise InputError(
            f"{path} has no column `{role}`, but {examples}. Name the column of {value_format}, as "
            f"in `columns: {{{setting}}}` on a study's source, or `--column {role}={names[0]}` "
            f"beside --clips. If {default}, set `columns: {{{role}: null}}` or `--column {role}=`."
        )
