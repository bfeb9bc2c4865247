"""YouCook2's step captions, and the automatic transcripts of some of its videos."""

import pandas as pd

from egokit.datasets.release import parse_items
from egokit.io.data_root import DataRoot
from egokit.io.tables import parse_seconds, read_table
from egokit.io.text import read_json

LEAD_SECONDS = 3  # Speakers describe a step shortly before they perform it.
SPEECH_COLUMNS = {
    "video_id": ["videourl"],
    "start": ["timestamp"],
    "transcript": ["text", "sentence"],
}


def read_steps(root: DataRoot) -> pd.DataFrame:
    """Return a clip table of every step, with its annotated caption."""
    path = root.find("youcookii_annotations_trainval.json")
    videos = parse_items(
        read_json(path).get("database"), path, lambda v: (v["recipe_type"], v["annotations"])
    )
    rows = [
        (f"{video}_{step['id']}", video, "exo", *step["segment"], step["sentence"], recipe)
        for video, (recipe, steps) in videos.items()
        for step in steps
    ]
    columns = ["clip_id", "video_id", "view", "start", "end", "text", "scenario"]
    return pd.DataFrame(rows, columns=columns)


def read_speech(root: DataRoot) -> pd.DataFrame:
    """Return timed transcript lines, from Xu et al.'s table or its extract `speech.csv`."""
    path = root.find("speech.csv" if root.find_all("speech.csv") else "reviewed_0812.csv")
    lines = read_table(path, SPEECH_COLUMNS, {"describes_step": ["isusefulsentence"]})
    return pd.DataFrame(
        {
            "video_id": lines.video_id.str.replace(".*v=", "", regex=True),
            "start": parse_seconds(lines.start, path),
            "transcript": lines.transcript,
            "describes_step": lines.describes_step == "1",
        }
    ).reset_index(drop=True)


def lines_in_steps(speech: pd.DataFrame, steps: pd.DataFrame) -> pd.DataFrame:
    """Return the `clip_id` and `line` of each line that starts during a step or just before."""
    lines = speech[["video_id"]].assign(time=speech.start, line=speech.index)
    pairs = steps.merge(lines, on="video_id")
    is_within = pairs.time.between(pairs.start - LEAD_SECONDS, pairs.end, "left")
    return pairs.loc[is_within, ["clip_id", "line"]]
