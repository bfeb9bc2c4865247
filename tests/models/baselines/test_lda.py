import numpy as np
import pandas as pd
import pytest
import yaml

import egokit
from egokit.utils.errors import InputError

VERBS, NOUNS = "cut rinse peel lift shake wipe".split(), "egg pan jar cup pot lid".split()
CLIP_COUNT = 840  # 90 training videos and 120 test videos.


def get_primary_score(scores):
    return scores.results.value.iloc[0]


def write_study(directory, clips, features, **changes):
    clips.to_csv(directory / "clips.csv", index=False)
    np.save(directory / "clips.npy", features)
    study = {
        "clips": {"ego": {"table": "clips.csv", "features": "clips.npy"}},
        "benchmarks": {"steps": {"kind": "ranking", "clips": "ego", "relevance": "same_text"}},
    }
    (path := directory / "study.yaml").write_text(yaml.safe_dump(study | changes))
    return path


@pytest.fixture
def recipes():
    """Three recipes of four steps. Features identify the recipe weakly, and the step's parity."""
    rng = np.random.default_rng(0)
    video, step = np.divmod(np.arange(CLIP_COUNT), 4)
    clips = pd.DataFrame({"clip_id": rng.permutation(CLIP_COUNT), "video_id": video, "start": step})
    clips["end"] = step + 1
    clips["text"] = [f"{VERBS[s]} {NOUNS[v % 3]}" for v, s in zip(video, step, strict=True)]
    clips["split"] = np.where(video < 90, "train", "test")
    signal = np.column_stack([1.5 * np.eye(3)[video % 3], 8 * np.eye(2)[step % 2]])
    return clips, rng.normal(signal)


def test_context_identifies_recipe_and_order_identifies_step(recipes, tmp_path):
    study = egokit.Study(write_study(tmp_path, *recipes))
    without_context = study.evaluate("steps", "bayes")
    unordered = study.evaluate("steps", "bayes", context="video", order=False)
    ordered = study.evaluate("steps", "bayes", context="video")
    mean_rank = ("steps", "v2t", "mean rank")
    gain = (without_context + unordered).compute_difference(
        mean_rank, {"context": "none"}, {"context": "video"}
    )
    assert gain["ci_low"] > 0
    assert (
        get_primary_score(unordered) < 0.6 and get_primary_score(ordered) > 0.85
    )  # Two steps have equal features.


def test_context_ignores_texts_and_row_order(recipes, tmp_path):
    clips, features = recipes
    predictions = []
    for rows in (np.arange(CLIP_COUNT), np.r_[:360, CLIP_COUNT - 1 : 359 : -1]):
        path = write_study(tmp_path, clips.iloc[rows], features[rows])
        task = (study := egokit.Study(path)).benchmark("steps")
        model = study.model("bayes", "steps", context="video").load()
        captions = model.caption_together(task.clips.assign(text="wipe lid"), task.features["ego"])
        predictions.append(dict(zip(task.clips.clip_id, captions, strict=True)))
    assert predictions[0] == predictions[1] and len(set(predictions[0].values())) == 12


def test_context_is_in_model_name_and_notes(recipes, tmp_path):
    models = {"lda": None, "mine": {"model": "lda", "settings": {"context": "video"}}}
    path = write_study(tmp_path, *recipes, models=models)
    rows = egokit.Study(path).evaluate("steps").results.drop_duplicates("model")
    assert rows.model.tolist() == ["lda", "mine (video context)"]
    assert rows.context.tolist() == ["none", "video"]
    assert rows.note.str.contains("other clips").tolist() == [False, True]
    rows = egokit.evaluate("lda", study=path, settings={"context": "video"}).results
    assert set(rows.model + rows.context) == {"lda (video context)video"}


def test_context_requires_video_ids_and_order_requires_times(recipes, tmp_path):
    clips, features = recipes
    path = write_study(tmp_path, clips.drop(columns=["start", "end"]), features)
    with pytest.raises(InputError, match="order: false"):
        egokit.evaluate("bayes", "steps", study=path, settings={"context": "video"})
    assert egokit.evaluate("bayes", study=path, settings={"context": "video", "order": False})
    path = write_study(tmp_path, clips.assign(video_id=clips.clip_id), features)
    with pytest.raises(InputError, match="none has a context"):
        egokit.evaluate("lda", "steps", study=path, settings={"context": "video"})


@pytest.mark.parametrize("model", ["lda", "bayes"])
@pytest.mark.parametrize("distinct", [False, True])
def test_unseen_texts_are_embedded_by_words(model, distinct, tmp_path):
    rng = np.random.default_rng(0)
    verb, noun = rng.integers(6, size=(2, 400))
    clips = pd.DataFrame({"clip_id": range(400), "split": np.where(verb == noun, "test", "train")})
    clips["text"] = [f"{VERBS[v]} {NOUNS[t]}" for v, t in zip(verb, noun, strict=True)]
    if distinct:
        clips.loc[verb != noun, "text"] += " take" + clips.clip_id.astype(str)
    prototypes = rng.normal(size=(2, 6, 24))
    path = write_study(tmp_path, clips, rng.normal(prototypes[0, verb] + prototypes[1, noun]))
    assert get_primary_score(egokit.evaluate(model, study=path)) > 0.9


@pytest.mark.parametrize("model", ["lda", "bayes"])
def test_cross_view_retrieval_uses_expected_words(own_study, model):
    across = {"kind": "ranking", "clips": "ego", "against": "exo", "relevance": "same_text"}
    assert (
        get_primary_score(egokit.evaluate(model, study=own_study(benchmarks={"across": across})))
        > 0.9
    )


@pytest.mark.parametrize("model", ["lda", "bayes"])
@pytest.mark.parametrize("texts", [["cut"], ["cut", "cut"], ["cut", "?", "peel"]])
def test_constant_features_score_chance(model, texts, tmp_path):
    clips = pd.DataFrame({"text": [*texts, "cut", "peel"]}).rename_axis("clip_id").reset_index()
    clips["split"] = ["train"] * len(texts) + ["test"] * 2
    path = write_study(tmp_path, clips, np.ones((len(clips), 3)), validation=0.01)
    assert get_primary_score(egokit.evaluate(model, study=path)) == 0.5


@pytest.mark.slow
@pytest.mark.parametrize(("context", "expected"), [("none", 0.381), ("video", 0.632)])
def test_lda_matches_documented_cooking_scores(shared, context, expected):
    scores = egokit.evaluate(
        "lda", "cooking_ego", shared / "cooking", settings={"context": context}
    )
    assert get_primary_score(scores) == pytest.approx(expected, abs=0.001)


@pytest.mark.slow
def test_bayes_beats_lda_on_real_validation_clips(shared):
    study = egokit.Study("cooking", shared / "cooking", {"split": "val"})
    scores = study.evaluate("cooking_ego", "bayes") + study.evaluate("cooking_ego", "lda")
    gain = scores.compute_difference(
        ("cooking_ego", "v2t", "R@1"), {"model": "bayes"}, {"model": "lda"}
    )
    assert gain["ci_low"] > 0


def test_bayes_decoder_maximizes_expected_similarity(recipes, tmp_path):
    study = egokit.Study(write_study(tmp_path, *recipes))
    bayes = study.model("bayes", "steps", length=False).load()
    captions = ["wipe the lid dry", "cut the red onion finely", "cut the red onion", "stir", "wait"]
    probabilities = np.array([0.36, 0.33, 0.29, 0.01, 0.01])
    assert bayes.create_decoder(captions)(probabilities) == "cut the red onion finely"
