"""The benchmarks read from their dataset owners' annotations, without the authors' release."""

from dataclasses import replace
from pathlib import Path

import pandas as pd

from egokit.benchmarks.base import Benchmark
from egokit.benchmarks.declared import add_length_columns, build_captioning, build_paired_ranking
from egokit.benchmarks.ranking import Ranking
from egokit.io.data_root import DataRoot
from egokit.io.tables import normalize_whitespace, parse_seconds, read_table, validate_column
from egokit.utils.errors import InputError


def _read_youcook2_steps(path: Path) -> pd.DataFrame:
    """Step `n` of a video, counted from 0 in time order, has the id `VIDEO_n`, as in YouCook2."""
    table = read_table(path, dict.fromkeys(["video_id", "start", "end", "text", "task"], ()))
    steps = table[["video_id"]].assign(
        text=normalize_whitespace(table.text),
        view="exo",
        start=parse_seconds(table.start, path),
        end=parse_seconds(table.end, path),
        scenario=table.task,
    )
    step_indices = steps.groupby("video_id").start.rank(method="first").astype(int) - 1
    steps.insert(0, "clip_id", steps.video_id + "_" + step_indices.astype(str))
    return steps.reset_index(drop=True)


def read_youcook2_clips(root: DataRoot, filename: str, name: str) -> Benchmark:
    return replace(
        build_paired_ranking(_read_youcook2_steps(root.find(filename)), name), requires_ids=True
    )


def read_youcook2_videos(root: DataRoot, filename: str, name: str) -> Benchmark:
    """A video spans its steps, and its paragraph joins their captions in time order."""
    steps = _read_youcook2_steps(root.find(filename)).sort_values(["video_id", "start"])
    fields = {"view": "first", "start": "min", "end": "max", "text": ". ".join, "scenario": "first"}
    videos = steps.groupby("video_id", as_index=False).agg(fields)
    benchmark = build_paired_ranking(videos.assign(clip_id=videos.video_id), name)
    note = "Step captions are joined by full stops. The authors' separator is unknown."
    return replace(benchmark, requires_ids=True, notes=(note,))


def read_charades_ego(root: DataRoot, filename: str, name: str) -> Benchmark:
    """An ego id is its exo id plus `EGO`. `script` is not read, since it reveals the pair."""
    path = root.find(filename)
    table = read_table(path, {"id": (), "length": ()})
    validate_column(table.id.duplicated(), table.id, path, "is repeated")
    videos = table[[]].assign(
        clip_id=table.id,
        video_id=table.id,
        view=table.id.str.endswith("EGO").map({True: "ego", False: "exo"}),
        start=0.0,
        end=parse_seconds(table.length, path),
        label=table.id.str.removesuffix("EGO"),
    )
    is_paired = videos.label.duplicated(keep=False)
    if not is_paired.any():
        raise InputError(f"{path} has no pair of ids such as 'W1XD0EGO' and 'W1XD0'.")
    paired = add_length_columns(videos[is_paired].sort_values("label"))
    ego, exo = (clips.reset_index(drop=True) for _, clips in paired.groupby("view"))
    note = f"{(~is_paired).sum():,} videos without a partner were excluded."
    notes = () if is_paired.all() else (note,)
    return Ranking(name=name, queries=ego, candidates=exo, requires_ids=True, notes=notes)


def read_egoexolearn_narrations(root: DataRoot, filename: str, name: str) -> Benchmark:
    """Use the ego clips of the validation subset."""
    columns = ["video_uid", "subset", "view", "scene", "start_sec", "end_sec", "narration_en"]
    path = root.find(filename)
    table = read_table(path, {"annotation_id": ["annotation_uid"]} | dict.fromkeys(columns, ()))
    table = table[(table.subset == "val") & (table["view"] == "ego")]
    if table.empty:
        raise InputError(f"{path} has no row with the `subset` val and the `view` ego.")
    validate_column(table.annotation_id.duplicated(), table.annotation_id, path, "is repeated")
    clips = table[["view"]].assign(
        clip_id=table.annotation_id,
        video_id=table.video_uid,
        start=parse_seconds(table.start_sec, path),
        end=parse_seconds(table.end_sec, path),
        text=normalize_whitespace(table.narration_en),
        scenario=table.scene,
    )
    return replace(build_captioning(clips, name), requires_ids=True)
