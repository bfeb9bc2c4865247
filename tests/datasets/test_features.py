import json
import os
import pickle
from functools import partial

import h5py
import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

import egokit
from egokit.datasets.clips import ClipSet
from egokit.datasets.features import CLASS_TOKEN, Features, sample_clip_rows
from egokit.io.arrays import read_arrays
from egokit.io.data_root import LARGE_DIRECTORY_FILE_COUNT, DataRoot, walk
from egokit.utils import storage
from egokit.utils.errors import InputError

open_features = partial(Features, rows_per_second=1)
CLIPS = pd.DataFrame(
    {"clip_id": ["a", "b"], "video_id": ["v.mp4", "w"], "start": [0.0, 2.0], "end": [5.0, 7.0]}
)
VIDEOS = {name: torch.arange(24.0).reshape(8, 3) + 100 * n for n, name in enumerate("vw")}
WRITERS = {
    ".npy": lambda tensors, path: np.save(path, tensors.numpy()),
    ".npz": lambda t, path: np.savez(path, **(t if isinstance(t, dict) else {"features": t})),
    ".safetensors": lambda t, path: save_file(t if isinstance(t, dict) else {"x": t}, path),
    ".pt": torch.save,
    ".pth.tar": torch.save,
}


class CodeExecutionPayload:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


@given(st.floats(-3, 40), st.floats(-3, 40), st.integers(1, 30), st.sampled_from([1, 4, 32]))
def test_sample_clip_rows_follows_the_authors_formula(start, end, length, samples):
    def get_edge(i):
        return int(round((end - start - 1) / samples * i) + start)

    expected = [
        (min(get_edge(i), length - 1) + min(get_edge(i + 1), length)) // 2 for i in range(samples)
    ]
    times = np.array([start]), np.array([end])
    assert sample_clip_rows(*times, length, samples)[0].tolist() == [
        max(row, 0) for row in expected
    ]
    jittered = sample_clip_rows(
        *times, length, samples, np.random.default_rng(0).random((1, samples))
    )
    assert jittered.min() >= 0 and jittered.max() < length


def test_sampled_rows_equal_the_authors_rows(shared):
    benchmark = egokit.load_benchmark("ek100_mir", shared / "release-mini")
    expected = json.loads(
        (shared / "release-mini/expected/ek100_mir_feature_rows.json").read_text()
    )
    actual = {}
    for indices, _, rows, _ in benchmark.features["ego"].select(benchmark.clips, 32):
        actual |= dict(zip(benchmark.clips.clip_id[indices], rows.tolist(), strict=True))
    assert actual == expected


@pytest.mark.parametrize("suffix", WRITERS)
def test_every_layout_gives_the_same_samples(tmp_path, suffix):
    expected = np.stack([VIDEOS["v"][[0, 1, 2, 3]], VIDEOS["w"][[2, 3, 4, 5]]])
    for directory, entries in (
        ("videos", VIDEOS),
        ("clips", dict(zip("ab", torch.tensor(expected), strict=True))),
    ):
        (tmp_path / directory / "inner").mkdir(parents=True)
        for name, rows in entries.items():
            WRITERS[suffix](rows.clone(), tmp_path / directory / "inner" / f"{name}{suffix}")
        assert np.array_equal(open_features(tmp_path / directory).sample(CLIPS), expected)
    WRITERS[suffix](
        torch.tensor(expected) if suffix == ".npy" else VIDEOS, tmp_path / f"all{suffix}"
    )
    assert np.array_equal(
        open_features(tmp_path / f"all{suffix}", order=["a", "b"]).sample(CLIPS), expected
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64, torch.int64])
def test_torch_reader_matches_torch_load(tmp_path, dtype):
    view = (torch.randn(6, 5) * 9).to(dtype)[1:, 2:].T
    torch.save({"view": view, "ids": ["a"]}, tmp_path / "x.pt")
    stored = read_arrays(tmp_path / "x.pt")
    assert np.array_equal(stored["view"].astype(float), view.double()) and stored["ids"] == ["a"]


def test_array_readers_execute_no_code(tmp_path):
    payload = CodeExecutionPayload(tmp_path / "ran")
    torch.save({"weights": torch.ones(2), "settings": payload}, tmp_path / "x.pt")
    assert read_arrays(tmp_path / "x.pt")["weights"].tolist() == [1, 1]
    np.save(tmp_path / "x.npy", np.array([payload]))
    (tmp_path / "y.pt").write_bytes(pickle.dumps(payload))
    for name in ("x.npy", "y.pt"):
        with pytest.raises(InputError, match=name):
            read_arrays(tmp_path / name)
    assert not (tmp_path / "ran").exists()


def test_invalid_features_raise_with_the_entry_name(tmp_path):
    def sample(**videos):
        np.savez(tmp_path / "f.npz", **videos)
        return open_features(tmp_path / "f.npz").sample(CLIPS)

    valid = np.ones((8, 3))
    with pytest.raises(InputError, match="no features for 'w'"):
        sample(v=valid)
    with pytest.raises(InputError, match="'w' has 4 rows, but clip 'b' ends at 7 s"):
        sample(v=valid, w=valid[:4])
    assert open_features(tmp_path / "f.npz", clamp=True).sample(CLIPS).shape == (2, 4, 3)
    with pytest.raises(InputError, match="NaN or infinity in clip 'b'"):
        sample(v=valid, w=valid * np.nan)
    with pytest.raises(InputError, match="'w': expected 3, got 2"):
        sample(v=valid, w=valid[:, :2])
    np.save(tmp_path / "f.npy", valid)
    with pytest.raises(InputError, match=r"shape \(8, 3\).*each of 2 "):
        open_features(tmp_path / "f.npy", order=["a", "b"]).sample(CLIPS)


def test_compressed_array_over_the_limit_raises(tmp_path, monkeypatch):
    monkeypatch.setattr("egokit.io.arrays.MAX_BYTES", 100_000)
    np.savez_compressed(tmp_path / "zeros.npz", np.zeros(100_000))
    with pytest.raises(InputError, match="over the limit"):
        read_arrays(tmp_path / "zeros.npz")


def test_equal_video_names_are_resolved_by_directory(tmp_path):
    names = ["salad/cam", "bread/cam", "soup.mp4", "soup.mkv"]
    for number, name in enumerate(names):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        np.save(tmp_path / f"{name}.npy", np.full(2, number))

    def read_first_values(*ids):
        clips = pd.DataFrame({"clip_id": ids, "video_id": ids})
        return open_features(tmp_path).sample(clips)[:, 0, 0].tolist()

    assert read_first_values(*names, "bread/cam.mp4") == [0, 1, 2, 3, 1]
    for name, message in {"cam": "Two different files", "cake/cam": "no features"}.items():
        with pytest.raises(InputError, match=message):
            read_first_values(name)


def test_hdf5_is_memory_mapped_and_truncation_raises(tmp_path, monkeypatch):
    monkeypatch.setattr("egokit.io.hdf5.MIN_MAPPED_BYTES", 0)
    with h5py.File(tmp_path / "f.h5", "w", userblock_size=512) as file:
        file.update({name: rows.numpy() for name, rows in VIDEOS.items()})
    assert np.array_equal(open_features(tmp_path / "f.h5").sample(CLIPS)[1], VIDEOS["w"][2:6])
    (tmp_path / "cut.h5").write_bytes((tmp_path / "f.h5").read_bytes()[:900])
    with pytest.raises(InputError, match=r"cut\.h5.*Save it again"):
        open_features(tmp_path / "cut.h5").sample(CLIPS)


@pytest.mark.parametrize("limit", ["MAX_HASHED_FILES", "MAX_HASHED_BYTES"])
def test_large_directory_is_hashed_by_file_stats(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(f"egokit.datasets.feature_stores.{limit}", 1)
    monkeypatch.setattr("egokit.utils.storage.hash_file", None)
    for name, rows in VIDEOS.items():
        np.save(tmp_path / name, rows)
    before = open_features(tmp_path).content_hash(CLIPS)
    assert open_features(tmp_path).content_hash(CLIPS) == before
    os.utime(tmp_path / "w.npy", (0, 0))
    assert open_features(tmp_path).content_hash(CLIPS) != before


def test_data_root_finds_files_in_large_leaves_without_listing(tmp_path, monkeypatch):
    for directory in ("flat", "deep", "deep/inner"):
        (tmp_path / directory).mkdir()
        for number in range(LARGE_DIRECTORY_FILE_COUNT + 1):
            (tmp_path / directory / f"{directory[-1]}{number}.npy").touch()
    os_walk, listed = os.walk, []

    def record_walk(*arguments, **options):
        for actual in os_walk(*arguments, **options):
            listed.append(os.path.basename(actual[0]))
            yield actual

    monkeypatch.setattr(os, "walk", record_walk)
    root = DataRoot(tmp_path)
    for name in ("flat", "flat/t7.npy", "deep/p7.npy", "deep/inner", "deep/inner/r7.npy"):
        assert root.find(name.rpartition("/")[2]) == tmp_path / name
    counts_subdirectories = (tmp_path / "flat").stat().st_nlink == 2
    assert not counts_subdirectories or listed == [tmp_path.name, "deep"]


@pytest.mark.parametrize("name", ["all.npz", "all.npy", "directory"])
def test_replaced_features_are_rehashed_and_reread(tmp_path, name):
    def write(value, width):
        rows = np.full((8, width), value)
        with storage.write_atomically(tmp_path / "all.npz") as temporary_path:
            np.savez(temporary_path, v=rows, w=rows)
        with storage.write_atomically(tmp_path / "all.npy") as temporary_path:
            np.save(temporary_path, rows[:2])
        (tmp_path / "directory").mkdir(exist_ok=True)
        for video in "vw":
            np.save(tmp_path / "directory" / video, rows)

    def open_clip_set():
        return ClipSet(CLIPS, open_features(tmp_path / name, order=["a", "b"]))

    write(1.0, 3)
    retained = open_clip_set()
    before, _ = retained.content_hash, retained.features.sample(CLIPS)
    write(2.0, 5)
    assert before != retained.content_hash == open_clip_set().content_hash
    assert np.array_equal(retained.features.sample(CLIPS), np.full((2, 4, 5), 2))


def test_directory_is_relisted_after_a_file_is_added(tmp_path):
    np.save(tmp_path / "v", VIDEOS["v"])
    os.utime(tmp_path, (0, 0))
    features = open_features(tmp_path)
    assert features.find_available(CLIPS).tolist() == [True, False]
    np.save(tmp_path / "w", VIDEOS["w"])
    assert features.find_available(CLIPS).all()


def test_class_token_features_get_a_distinct_encoder_name(tmp_path):
    names = set()
    for identity in ("abc", f"abc{CLASS_TOKEN}"):
        metadata = {"version": 1, "encoder": "vit", "identity": identity}
        (tmp_path / "features.json").write_text(json.dumps(metadata))
        names.add(open_features(tmp_path).encoder)
    assert names == {"vit", "vit (class token)"}


def test_data_root_resolves_relative_paths(tmp_path):
    for name in ("data", "videos"):
        (tmp_path / name).mkdir()
    root = DataRoot(tmp_path / "data")
    assert root.find(".") == tmp_path / "data"
    assert root.find("../videos") == tmp_path / "videos"


def test_walk_lists_titles_that_start_with_a_dot(tmp_path):
    titles = ["...and then [x1].mp4", ".5 kg of flour.mp4", "...and more/a.mp4"]
    for name in [*titles, ".draft-1.mp4", "._my video.mp4", ".git/a.mp4"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    paths = {directory / name for directory, names in walk(tmp_path) for name in names}
    assert paths == {tmp_path / title for title in titles}


def test_data_root_ignores_the_outputs_of_runs(tmp_path):
    for name in ("results.csv", "run/results.csv", "run/.records/a.json", "run/provenance/x.yaml"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    assert DataRoot(tmp_path).find_all("results.csv") == [tmp_path / "results.csv"]
    assert not DataRoot(tmp_path).find_all("x.yaml")
