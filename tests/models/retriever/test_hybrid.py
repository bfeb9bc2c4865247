import numpy as np
import pandas as pd
import pytest
import yaml

import egokit
from egokit.models.embedding import embed_clips
from egokit.utils.errors import InputError

pytestmark = pytest.mark.slow

VERBS, NOUNS = "cut rinse peel lift".split(), "egg pan jar".split()
SMALL = {"text": None, "width": 8, "text_width": 16, "heads": 2, "layers": 0, "embedding": 8}
SMALL |= {"loss": "InfoNCE", "samples": 1, "epochs": 4, "batch_size": 32, "rate": 0.01}


def get_primary_score(scores):
    return scores.results.value.iloc[0]


def write_study(directory, seed=0, **changes):
    """Three recipes of four steps, with noisy features that identify the step's parity."""
    rng = np.random.default_rng(seed)
    (directory / "features").mkdir(parents=True)
    rows = []
    for video in range(120):
        steps, recipe = np.arange(4).repeat(8), np.full(32, video % 3)
        signal = np.column_stack([1.5 * np.eye(3)[recipe], 8 * np.eye(2)[steps % 2]])
        np.save(directory / f"features/v{video}.npy", rng.normal(signal, 3))
        for step, verb in enumerate(VERBS):
            text, split = f"{verb} {NOUNS[video % 3]}", "train" if video < 90 else "test"
            rows.append((f"c{video}-{step}", f"v{video}", 8 * step, 8 * step + 8, text, split))
    columns = ["clip_id", "video_id", "start", "end", "text", "split"]
    pd.DataFrame(rows, columns=columns).to_csv(directory / "clips.csv", index=False)
    study = {
        "clips": {"ego": {"table": "clips.csv", "features": "features", "rows_per_second": 1}},
        "benchmarks": {
            "steps": {"kind": "ranking", "clips": "ego", "relevance": "same_text"},
            "words": {"kind": "captioning", "clips": "ego"},
        },
        "retriever": SMALL,
    }
    (path := directory / "study.yaml").write_text(yaml.safe_dump(study | changes))
    return path


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    return egokit.Study(write_study(tmp_path_factory.mktemp("recipes")))


def test_hybrid_with_untrained_network_equals_bayes(study):
    """The classifier averages 32 feature vectors, although this network takes one."""
    for context in ("none", "video"):
        hybrid = study.evaluate("steps", "hybrid", epochs=0, context=context).results
        bayes = study.evaluate("steps", "bayes", context=context).results
        assert hybrid.value.tolist() == pytest.approx(bayes.value.tolist())


def test_samples_override_applies_to_classifier(study):
    single, default = (study.evaluate("steps", "hybrid", epochs=0, samples=n) for n in (1, None))
    assert (
        get_primary_score(single)
        == get_primary_score(study.evaluate("steps", "bayes", samples=1))
        < get_primary_score(default)
    )


def test_context_is_labelled_and_reuses_network(study):
    scores = study.evaluate("steps", "hybrid", context=["none", "video"]).results
    rows = scores[(scores.subset == "v2t") & (scores.metric == "R@1")]
    assert rows.model.tolist() == ["hybrid", "hybrid (video context)"]
    assert rows.context.tolist() == ["none", "video"]
    assert rows.value.iloc[0] < 0.6 and rows.value.iloc[1] > 0.85
    assert study.model("retriever", context="video").train() == study.model("hybrid").train()


def test_retriever_context_does_not_affect_captioner(study):
    settings = {"bank": "ego", "shots": 1}
    with_context = egokit.Study(study, settings={"retriever.context": "video"})
    expected, actual = (
        each.evaluate("words", "copy", **settings).results for each in (study, with_context)
    )
    assert expected.value.equals(actual.value) and set(actual.context) == {"none"}


def test_hybrid_ignores_test_texts(study):
    task = study.benchmark("steps")
    model = study.model("hybrid", task, context="video").load()
    clips, features = task.clips, task.features["ego"]
    expected = embed_clips(model, clips, features)
    assert np.array_equal(embed_clips(model, clips.assign(text="cut egg"), features), expected)


def test_saved_hybrid_is_self_contained(study, tmp_path):
    directory = egokit.train("hybrid", study.path, out=tmp_path / "saved")
    for name, settings in [
        ("hybrid", {}),
        ("hybrid", {"context": "video"}),
        ("retriever", {"closed_form": False}),
    ]:
        saved = study.evaluate("steps", str(directory), **settings).results
        assert saved.value.equals(study.evaluate("steps", name, **settings).results.value)

    # It learns nothing from the study that it is scored in.
    other = write_study(tmp_path / "other")
    clips = pd.read_csv(table := other.parent / "clips.csv")
    clips.assign(text=clips.text.mask(clips.split == "train", "wait")).to_csv(table, index=False)
    elsewhere = egokit.evaluate(directory, "steps", study=other)
    assert get_primary_score(elsewhere) == get_primary_score(study.evaluate("steps", "hybrid"))


def test_saved_network_has_no_captions_and_rejects_context(study, tmp_path):
    directory = egokit.train("retriever", study.path, out=tmp_path / "saved")
    assert not (directory / "examples").exists()
    with pytest.raises(InputError, match="Train the model hybrid"):
        egokit.evaluate(directory, "steps", study=study.path, settings={"context": "video"})


@pytest.mark.parametrize(
    ("model", "settings", "message"),
    [
        ("retriever", {"context": "video", "closed_form": False}, "Set `closed_form: true`"),
        ("retriever", {"closed_form": True, "exo_text": "refined"}, "need `exo_text: text`"),
        ("hybrid", {"closed_form": False}, "The network alone is retriever"),
        ("captioner", {"context": "video", "references": "none"}, "`references: retrieved`"),
        ("copy", {"context": "video", "retriever": "ridge", "bank": "ego"}, "context"),
    ],
)
def test_conflicting_settings_raise_error(study, model, settings, message):
    with pytest.raises(InputError, match=message):
        target = "steps" if model in ("retriever", "hybrid") else "words"
        egokit.evaluate(model, target, study=study.path, settings=settings)


def test_cross_view_retrieval_uses_expected_words(own_study):
    across = {"kind": "ranking", "clips": "ego", "against": "exo", "relevance": "same_text"}
    path = own_study(benchmarks={"across": across})
    assert get_primary_score(egokit.evaluate("hybrid", study=path, settings={"epochs": 0})) > 0.9


def test_order_is_used_in_views_that_have_times(study, tmp_path):
    path = write_study(tmp_path)
    exo = pd.DataFrame({"clip_id": list("abcdefghijkl"), "text": "stir", "split": "train"})
    exo.to_csv(tmp_path / "exo.csv", index=False)
    np.save(tmp_path / "exo.npy", np.random.default_rng(0).normal(size=(12, 3)))
    source = {"table": "exo.csv", "features": "exo.npy", "view": "exo"}
    both = egokit.Study(path, settings={"clips.exo": source})
    assert get_primary_score(both.evaluate("steps", "hybrid", context="video")) > 0.85
    assert both.evaluate("words", "copy", context="video", bank="exo", shots=1)


def test_captioner_context_spans_complete_videos(study):
    scores = study.evaluate("words", "copy", context="video", bank="ego", shots=1)
    texts = study.benchmark("words").items.text
    assert np.mean(texts.to_numpy() == scores.items.answer.to_numpy()) > 0.85
    assert scores.results.model.str.endswith("(video context)").all()


def test_hybrid_beats_network_and_states_inputs(study):
    hybrid, network = (study.evaluate("steps", name) for name in ("hybrid", "retriever"))
    assert get_primary_score(hybrid) > get_primary_score(network) + 0.05
    assert set(hybrid.results.model) == {"hybrid"}
    assert hybrid.results.note.str.contains("linear classifier.*duration").all()
    assert not network.results.note.str.contains("linear classifier").any()


def test_retriever_ignores_durations_unless_closed_form_is_set(tmp_path):
    path, rng = write_study(tmp_path), np.random.default_rng(0)
    clips = pd.read_csv(tmp_path / "clips.csv")
    clips["end"] = clips.start + 1.5 ** pd.factorize(clips.text)[0]
    clips.to_csv(tmp_path / "clips.csv", index=False)
    np.save(tmp_path / "noise.npy", rng.normal(size=(len(clips), 5)))
    source = {"table": "clips.csv", "features": "noise.npy"}
    study = egokit.Study(path, settings={"clips.ego": source})
    assert get_primary_score(study.evaluate("steps", "retriever")) < 0.2
    explicit = study.evaluate("steps", "retriever", settings={"closed_form": True})
    assert get_primary_score(explicit) > 0.9
    assert set(explicit.results.model) == {"retriever (hybrid)"}


@pytest.mark.parametrize("model", ["retriever", "hybrid"])
def test_text_truncation_is_noted(study, model):
    notes = study.evaluate("steps", model, text_limit=2, epochs=0).results.note
    assert notes.str.contains("12 texts were cut to 2 tokens").all()
