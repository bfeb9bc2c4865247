import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml

PROGRAM = Path(__file__).with_name("distributed_program.py")
LAUNCHER = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]


def write_study(own_study, write_video, directory):
    sources = yaml.safe_load(own_study().read_text())["clips"]
    clips = pd.read_csv(directory / "ego.csv").tail(24)
    questions = pd.DataFrame({"question_id": clips.index, "text": clips.text})
    questions["answer"], questions["options"] = clips.clip_id, "|".join(clips.clip_id)
    questions.to_csv(directory / "questions.csv", index=False)
    write_video(directory / "raw/a.mp4", range(0, 6000, 100))
    starts = np.r_[0:5, 0]
    spans = {"clip_id": range(6), "video_id": "a", "start": starts, "end": starts + 1}
    pd.DataFrame(spans).assign(text=list("abcdef")).to_csv(directory / "spans.csv", index=False)
    path = own_study(
        clips=sources | {"filmed": {"table": "spans.csv", "videos": "raw"}},
        benchmarks={
            "ranking": {"kind": "ranking", "clips": "ego", "relevance": "same_text"},
            "choice": {"kind": "choice", "clips": "ego", "questions": "questions.csv"},
            "captioning": {"kind": "captioning", "clips": "ego"},
            "pixels": {"kind": "ranking", "clips": "filmed"},
        },
    )
    features = np.load(directory / "ego.npy")
    features[-1] = features[-2]  # So that there is an odd number of distinct clips.
    np.save(directory / "ego.npy", features)
    return path


@pytest.mark.slow
def test_two_processes_share_work_and_reproduce_scores_of_one(own_study, write_video, tmp_path):
    study = write_study(own_study, write_video, tmp_path)
    printed_values = []
    for launcher in ([], [*LAUNCHER, "--nproc-per-node=2"]):
        result = subprocess.run(
            [sys.executable, *launcher, PROGRAM, study, tmp_path],
            env=os.environ | {"EGOKIT_CACHE": str(tmp_path / f".cache{len(launcher)}")},
            capture_output=True,
            text=True,
            timeout=600,
        )
        assert result.returncode == 0, result.stderr
        printed_values.append([row["value"] for row in json.loads(result.stdout)])
    assert printed_values[0] == printed_values[1]
    assert result.stderr.count("pass distributed=False") == 1

    single, *ranks = (
        json.loads((tmp_path / f"{n}.json").read_text()) for n in ("1-0", "2-0", "2-1")
    )
    assert (single["ranking"]["clips"], single["pixels"]["clips"]) == (23, 5)
    for name in ("ranking", "choice", "captioning", "pixels"):
        for report in ranks:
            assert report[name]["values"] == single[name]["values"]
            assert report[name]["model"] == single[name]["model"]
        for item_type in ("clips", "texts"):
            counts = [report[name][item_type] for report in ranks]
            assert sum(counts) == single[name][item_type] and abs(counts[0] - counts[1]) <= 1
    assert all(report["ridge"] == single["ridge"] for report in ranks)
    assert all("embed_texts returned shape (3,)" in report["error"] for report in ranks)
    assert ranks[0]["alone"] == [single["ranking"]] * 2
