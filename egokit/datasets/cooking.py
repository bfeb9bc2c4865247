"""Rebuild the `cooking` study's tables and features from their public sources."""

import io
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from egokit.datasets import youcook2
from egokit.io.arrays import read_arrays
from egokit.io.data_root import DataRoot
from egokit.io.tables import read_table
from egokit.io.text import read_json
from egokit.utils import storage

ENCODER = "google/siglip-base-patch16-224"
FRAME_PIXELS = 256  # On the shorter side.
Encode = Callable[[Iterable[np.ndarray]], np.ndarray]  # RGB images to `ENCODER`'s vectors.


def _parse_caption(description: str) -> str:
    """`Pour-Pour 1 egg` repeats its verb as a prefix, and `Add-1 egg` has it nowhere else."""
    verb, _, rest = (text.strip() for text in description.lower().partition("-"))
    return rest if verb in rest else f"{verb} {rest}"


def read_ego_view(root: DataRoot) -> tuple[pd.DataFrame, np.ndarray]:
    """Read CaptainCook4D's steps, with EgoVLP features and the official split by recording."""
    recordings = read_arrays(root.find("step_embeddings_gt.pkl"))["data"]
    splits = read_json(root.find("recordings_data_split_combined.json"))
    split = {video: name for name, videos in splits.items() for video in videos}
    names = read_table(
        root.find("activity_idx_step_idx.csv"), {"activity_idx": [], "activity_name": []}
    )
    recipes = dict(zip(names.activity_idx, names.activity_name, strict=True))
    rows = [
        {
            "clip_id": f"{video}_{index}",
            "video_id": video,
            "start": step["start_time"],
            "end": step["end_time"],
            "text": _parse_caption(step["description"]),
            "scenario": recipes[str(recording["recipe_id"])],
            "split": split[video],
            "has_errors": step["has_errors"],
        }
        for video, recording in recordings.items()
        for index, step in enumerate(recording["step_info"])
    ]
    features = np.concatenate([recording["step_embeddings"] for recording in recordings.values()])
    return pd.DataFrame(rows).round(2), features


def read_exo_clips(root: DataRoot) -> pd.DataFrame:
    """Read three steps from each of 600 YouCook2 videos, with any transcript."""
    steps, speech = youcook2.read_steps(root), youcook2.read_speech(root)
    lines = youcook2.lines_in_steps(speech, steps)
    transcripts = speech.transcript[lines.line].groupby(lines.clip_id.to_numpy()).agg(" ".join)
    titles = read_table(root.find("reviewed_0812.csv"), {"title": [], "videourl": []})
    titles = titles.title.set_axis(titles.videourl.str.replace(".*v=", "", regex=True))
    recipes = titles.groupby(titles.index.map(steps.groupby("video_id").scenario.first())).first()
    rows = []
    for video in read_json(root.find("youcook.json"))["data"]:
        split = video["video_id"].split("/")[0]
        for frame in video["image_path"]:
            step = int(Path(frame).stem[6:])
            rows.append((f"{Path(frame).parent}_{step}", frame, split))
    frames = pd.DataFrame(rows, columns=["clip_id", "frame", "split"])
    clips = frames.merge(steps.drop(columns="view"))
    return clips.assign(
        transcript=clips.clip_id.map(transcripts).fillna(""),
        scenario=clips.scenario.map(recipes).fillna(clips.scenario),
        split=clips.split.map({"training": "train", "validation": "test"}),
    )


def encode_exo_frames(root: DataRoot, frames: pd.Series, encode: Encode) -> np.ndarray:
    root.find("youcook2_frames")  # Raises with a download hint.

    def load_frame(name: str) -> np.ndarray:
        image = Image.open(root.find(name)).convert("RGB")
        size = [round(length * FRAME_PIXELS / min(image.size)) for length in image.size]
        # The features behind docs/results.md came from frames with this size and compression.
        buffer = io.BytesIO()
        image.resize((size[0], size[1]), Image.Resampling.LANCZOS).save(buffer, "JPEG", quality=85)
        return np.asarray(Image.open(buffer))

    return encode(map(load_frame, frames))


def prepare(root: DataRoot, encode: Encode) -> Path:
    """Write `ego.csv`, `ego.npy`, `exo.csv` and `exo.npy` to `cooking` under `root`."""
    directory, exo = root.path / "cooking", read_exo_clips(root)
    exo_vectors = encode_exo_frames(root, exo.frame, encode)
    views = {"ego": read_ego_view(root), "exo": (exo.drop(columns="frame"), exo_vectors)}
    for view, (clips, features) in views.items():
        with storage.write_atomically(directory / f"{view}.npy") as temporary_path:
            np.save(temporary_path, features.astype(np.float16))
        storage.write_text(directory / f"{view}.csv", clips.to_csv(index=False))
    return directory
