from contextlib import nullcontext

import numpy as np
import pandas as pd
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import egokit
from egokit.datasets import leakage
from egokit.utils.errors import InputError

UNSEEN = {"kind": "ranking", "clips": "ego", "unseen": {"test": ["Soup"]}}
SPANS = st.lists(st.tuples(st.sampled_from("ab"), st.integers(0, 9), st.integers(1, 4)), min_size=1)


def add_times(directory, view="ego"):
    """Give the clips of `own_study` times, and return their table."""
    clips = pd.read_csv(directory / f"{view}.csv")
    clips = clips.assign(start=5.0 * (clips.index % 8), end=5.0 * (clips.index % 8) + 5)
    clips.to_csv(directory / f"{view}.csv", index=False)
    return clips


def change_first_clip(directory, view, **changes):
    clips = add_times(directory, view)
    for name, value in changes.items():
        clips.loc[0, name] = value
    clips.to_csv(directory / f"{view}.csv", index=False)


@given(SPANS, SPANS)
def test_find_overlaps_matches_a_naive_comparison(training, test):
    def to_table(spans):
        clips = pd.DataFrame(spans, columns=["video_id", "start", "length"])
        return leakage.get_video_spans(clips.assign(end=clips.start + clips.length))

    def to_instants(spans):
        return [{(video, t) for t in range(start, start + n)} for video, start, n in spans]

    matches, test_instants = (
        leakage.find_overlaps(to_table(training), to_table(test)),
        to_instants(test),
    )
    for row, instants in zip(matches, to_instants(training), strict=True):
        assert (
            instants & test_instants[row]
            if row >= 0
            else not any(instants & t for t in test_instants)
        )


@pytest.mark.parametrize("view", ["ego", "exo"])
@pytest.mark.parametrize(
    "changes",
    [
        {"video_id": "ego-video9"},
        {"video_id": "EGO-Video9.MP4", "start": 38.5, "end": 60},
        {"video_id": "ego-video9.mts", "split": "val"},
        {"video_id": "ego-video9.mxf"},
    ],
)
def test_overlapping_training_clip_raises_in_either_view(own_study, tmp_path, view, changes):
    path = own_study()
    add_times(tmp_path)
    change_first_clip(tmp_path, view, **changes)
    for benchmark in ("mine", None):
        with pytest.raises(InputError, match=f"{view}.csv has test data.*'{view}000'"):
            egokit.Study(path).training(benchmark)
    with pytest.raises(InputError, match="test data"):
        egokit.evaluate("nearest", "mine", study=path)
    change_first_clip(tmp_path, view, video_id="another video")
    assert egokit.Study(path).training("mine")


@pytest.mark.parametrize("view", ["ego", "exo"])
def test_disjoint_clips_of_one_video_are_noted(own_study, tmp_path, view):
    path = own_study()
    add_times(tmp_path)
    change_first_clip(tmp_path, view, video_id="ego-video9", start=40, end=45)
    note = egokit.evaluate("ridge", "mine", study=path).results.note[0]
    assert note.count(f"1 videos have both test clips and {view} training clips") == 1


def test_untimed_duplicate_is_detected_by_its_features(own_study, tmp_path):
    path, clips = own_study(), pd.read_csv(tmp_path / "ego.csv")
    clips.loc[0, "video_id"] = "ego-video9"
    clips.to_csv(tmp_path / "ego.csv", index=False)
    assert egokit.Study(path).training("mine")
    features = np.load(tmp_path / "ego.npy")
    features[0] = features[75]
    np.save(tmp_path / "ego.npy", features)
    with pytest.raises(InputError, match=r"'ego000'.*'ego075'"):
        egokit.Study(path).training("mine")


def test_validation_clips_are_checked_when_evaluated(own_study, tmp_path):
    path = own_study()
    change_first_clip(tmp_path, "ego", video_id="ego-video1", split="val")
    assert egokit.Study(path).training("mine")
    with pytest.raises(InputError, match="test data"):
        egokit.Study(path, settings={"split": "val"}).training("mine")


def test_unassigned_scenario_column_raises_until_named(own_study, tmp_path):
    path, clips = own_study(benchmarks={"new": UNSEEN}), pd.read_csv(tmp_path / "exo.csv")
    clips.rename(columns={"scenario": "dish"}).to_csv(tmp_path / "exo.csv", index=False)
    with pytest.raises(InputError, match=r"columns: \{scenario: dish\}"):
        egokit.Study(path).training("new")
    for name, expected_count in (("dish", 48), (None, 72)):
        keys = yaml.safe_load(path.read_text())
        keys["clips"]["exo"]["columns"] = {"scenario": name}
        path.write_text(yaml.safe_dump(keys))
        assert egokit.Study(path).training("new")["exo"].count == expected_count


@pytest.mark.parametrize("has_times", [True, False])
def test_model_directory_records_its_training_spans(own_study, tmp_path, has_times):
    path, directory = own_study(benchmarks={"new": UNSEEN}), tmp_path / "model"
    if has_times:
        add_times(tmp_path)
    study = egokit.Study(path)
    clips = study.suite.source("ego").clips
    train, val, test = (clips[clips.split == name] for name in ("train", "val", "test"))
    leakage.validate_not_trained_on(directory, train, ["Soup"])  # It has no record yet.
    leakage.save_training_spans(directory, study.training())
    leakage.validate_not_trained_on(directory, test, ["Pie"])
    leakage.validate_not_trained_on(directory, val, split="val")
    with pytest.raises(InputError, match="trained on 'soup'"):
        leakage.validate_not_trained_on(directory, test, ["soup"])
    for training in (train, val, train.assign(video_id=train.video_id.str.upper() + ".mp4")):
        with pytest.raises(InputError, match="overlaps the test clip"):
            leakage.validate_not_trained_on(directory, training)
    leakage.save_training_spans(directory, study.training("new"))
    leakage.validate_not_trained_on(directory, study.benchmark("new").clips, ["Soup"])
    (directory / leakage.SEEN_FILENAME).write_bytes(b"PAR1")
    with pytest.raises(InputError, match="Copy it again"):
        leakage.validate_not_trained_on(directory, test)


def test_identical_clip_features_under_other_ids_raise(own_study, tmp_path):
    path, features = own_study(), np.load(tmp_path / "ego.npy")
    add_times(tmp_path)
    features[0] = features[75]
    np.save(tmp_path / "ego.npy", features)
    with pytest.raises(InputError, match=r"'ego000'.*same features as.*'ego075'"):
        egokit.Study(path).training("mine")
    features[[0, 75]] = 0  # A placeholder for a failed extraction identifies no clip.
    np.save(tmp_path / "ego.npy", features)
    assert egokit.Study(path).training("mine")


def test_identical_video_features_under_other_ids_raise_if_clips_overlap(own_study, tmp_path):
    source = {"table": "ego.csv", "features": "videos.npz", "rows_per_second": 1}
    path, clips = own_study(clips={"ego": source}), add_times(tmp_path)
    rng = np.random.default_rng(0)
    features = {video_id: rng.normal(size=(80, 8)) for video_id in clips.video_id.unique()}
    np.savez(tmp_path / "videos.npz", **features | {"ego-video0": features["ego-video9"]})
    for offset, is_leak in ((2.5, True), (40, False)):
        shift = offset * (clips.video_id == "ego-video0")
        shifted = clips.assign(start=clips.start + shift, end=clips.end + shift)
        shifted.to_csv(tmp_path / "ego.csv", index=False)
        with pytest.raises(InputError, match="same features") if is_leak else nullcontext():
            egokit.Study(path).training("mine")
