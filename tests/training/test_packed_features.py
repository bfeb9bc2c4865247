import errno

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from egokit.datasets.clips import ClipSet
from egokit.datasets.features import Features
from egokit.training.packed_features import PackedFeatures
from egokit.utils.errors import InputError

CLIPS = pd.DataFrame(
    {"clip_id": ["a", "b"], "video_id": ["v", "w"], "start": [0.0, 2.0], "end": [5.0, 7.0]}
)
SPANS = st.lists(st.tuples(st.sampled_from("vw"), st.floats(-3, 40), st.floats(-3, 40)), min_size=1)


@given(SPANS, st.sampled_from([1, 4]), st.booleans(), st.sampled_from("efd"))
def test_pack_matches_feature_files(tmp_path_factory, spans, samples, has_times, dtype):
    rng, path = np.random.default_rng(0), tmp_path_factory.mktemp("pack") / "f.npz"
    np.savez(path, v=rng.normal(size=(60, 3)).astype("e"), w=rng.normal(size=(7, 3)).astype(dtype))
    clips = pd.DataFrame(spans, columns=["video_id", "start", "end"])
    clips = clips.assign(clip_id=clips.index.astype(str)).drop(columns=[] if has_times else "start")
    features = Features(path, clamp=True, rows_per_second=1.5)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("egokit.datasets.clips.BLOCK", 3)
        pack = PackedFeatures(ClipSet(clips, features), samples)
    rows, jitter = rng.integers(len(clips), size=50), rng.random((50, samples))
    expected = features.sample(clips.iloc[rows], samples, jitter)
    assert np.array_equal(pack.sample_frames(rows, jitter), expected)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_pack_names_clip_with_non_finite_features(tmp_path, dtype, value):
    rows = np.full((8, 3), -65504, dtype)
    rows[7] = value
    np.savez(tmp_path / "f.npz", v=rows, w=rows[::-1])
    features = Features(tmp_path / "f.npz", rows_per_second=1)
    PackedFeatures(ClipSet(CLIPS, features), 4)  # No clip reaches the non-finite rows.
    with pytest.raises(InputError, match="NaN or infinity in clip 'b'"):
        PackedFeatures(ClipSet(CLIPS.assign(start=0.0), features), 4)


def test_full_disk_error_suggests_another_cache(tmp_path, monkeypatch):
    np.savez(tmp_path / "f.npz", v=np.ones((8, 3)), w=np.ones((8, 3)))
    clips, save = ClipSet(CLIPS, Features(tmp_path / "f.npz", rows_per_second=1)), np.save

    def save_unless_full(path, array):
        if "small" in path.parts:
            raise OSError(errno.ENOSPC, "No space left on device")
        save(path, array)

    monkeypatch.setattr(np, "save", save_unless_full)
    monkeypatch.setenv("EGOKIT_CACHE", str(tmp_path / "small"))
    with pytest.raises(InputError, match="EGOKIT_CACHE"):
        PackedFeatures(clips, 4)
    monkeypatch.setenv("EGOKIT_CACHE", str(tmp_path / "large"))
    assert PackedFeatures(clips, 4).path.exists()
