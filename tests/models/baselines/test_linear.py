import numpy as np
import pytest

import egokit
from egokit.models.baselines import base, linear
from egokit.utils.errors import UnsupportedError


@pytest.fixture(params=["unblocked", "in blocks"])
def training(request, demo, monkeypatch):
    if request.param == "in blocks":
        monkeypatch.setattr(base, "MAX_BLOCK_VALUES", 5000)
    return {"ego": demo.training()["ego"].split("train")}


def test_ridge_solves_normal_equations(training):
    ridge, clips = linear.Ridge(training), training["ego"].clips
    frames = training["ego"].features.sample(clips)
    x = frames.mean(1) - frames.mean((0, 1))
    weights = np.linalg.lstsq(x, ridge.embed_clips(frames, "ego"))[0]
    gradient = x.T @ (ridge.embed_texts(clips.text.tolist()) - x @ weights)
    penalty = (gradient * weights).sum() / (weights**2).sum()
    assert penalty > 0 and gradient == pytest.approx(penalty * weights, abs=1e-2)
    scores = ridge.embed_clips(frames, "ego") @ ridge.embed_texts(clips.text.tolist()).T
    assert ridge.caption(frames, clips) == clips.text[scores.argmax(1)].tolist()


def test_nearest_returns_own_caption_and_rejects_unseen_view(training, demo):
    nearest, clips = linear.Nearest(training), training["ego"].clips
    assert nearest.caption(training["ego"].features.sample(clips), clips) == clips.text.tolist()
    with pytest.raises(UnsupportedError, match="no exo clips"):
        egokit.evaluate(nearest, demo.benchmark("youcook2_clip"))


def test_large_training_set_is_sampled_with_note(demo):
    all_clips = demo.training()["ego"].split("train").clips
    sample = demo.suite.sample_training_clips("ek100_mir", False, 100)
    expected = all_clips.sample(100, random_state=0)
    assert sample["ego"].clips.clip_id.tolist() == expected.clip_id.tolist()
    assert f"Fitted on 100 of {len(all_clips)} ego clips." in linear.Ridge(sample).notes
