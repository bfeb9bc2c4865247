"""Files that released versions wrote open with the same values. Never regenerate `stored/`."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import egokit
from egokit.retrieval.index import Index

pytestmark = pytest.mark.slow

STORED = Path(__file__).with_name("stored")
STUDY = "study/study.yaml"

since_0_3_0 = pytest.mark.parametrize("expected", ["0.3.0"], indirect=True)


@pytest.fixture(autouse=True, params=["0.2.0", "0.3.0"])
def expected(request, tmp_path, monkeypatch):
    """Change to a copy of one version's files, and return the values that it computed."""
    monkeypatch.chdir(shutil.copytree(STORED / request.param, tmp_path / "stored"))
    return json.loads(Path("expected.json").read_text())


def test_stored_predictions_rescore_to_stored_results():
    results = pd.read_csv("run/results.csv")
    for (benchmark, name), rows in results.groupby(["benchmark", "predictions"]):
        rescored = egokit.score(benchmark, Path("run", name), study=STUDY).results
        np.testing.assert_allclose(rescored.value, rows.value, atol=1e-6)
        assert rescored.signature.tolist() == rows.signature.tolist()


def test_read_results_keeps_stored_intervals():
    columns = ["value", "ci_low", "ci_high"]
    results = egokit.read_results("run").results
    np.testing.assert_allclose(results[columns], pd.read_csv("run/results.csv")[columns])


def test_compare_reads_stored_run(expected):
    assert egokit.compare("run").value.tolist() == pytest.approx(expected["compare"])


def test_run_updates_stored_run_directory():
    before = pd.read_csv("run/results.csv")
    egokit.run(STUDY, out="run")
    after = pd.read_csv("run/results.csv")
    columns = ["benchmark", "subset", "metric", "value", "n", "signature", "model", "predictions"]
    pd.testing.assert_frame_equal(after[columns], before[columns], atol=1e-6)


def test_stored_retriever_gives_same_scores(cli, expected):
    rows = cli("evaluate", "ranks", "--model", "./retriever", "--study", STUDY, "--json")
    assert rows.value.tolist() == pytest.approx(expected["retriever"])


def test_stored_captioner_gives_same_captions(expected):
    scores = egokit.evaluate("./captioner", "words", study=STUDY, settings={"references": "none"})
    assert scores.items.answer.tolist() == expected["captioner"]


@pytest.mark.parametrize("name", ["index", "index-faiss"])
def test_stored_index_gives_same_hits(name, expected):
    hits = Index.load(Path(name)).search(np.load("study/exo.npy")[:2], "mine", 3)
    assert hits.clip_id.tolist() == expected[name]


@pytest.mark.network
def test_extract_reuses_stored_features(expected):
    modified_ns = Path("features/soup.npy").stat().st_mtime_ns
    clips = pd.DataFrame({"clip_id": ["soup"], "video_id": ["soup"]})
    frames = egokit.extract("videos", "features").sample(clips, 4)
    assert frames[0, :, 0].tolist() == expected["features"]
    assert Path("features/soup.npy").stat().st_mtime_ns == modified_ns


@pytest.mark.network
def test_stored_library_gives_same_hits_after_reindexing(expected):
    expected_hits = pd.DataFrame(expected["library"])
    for _ in range(2):
        hits = egokit.search("a red tomato", "library")[expected_hits.columns]
        pd.testing.assert_frame_equal(hits, expected_hits, atol=1e-4, check_dtype=False)
        egokit.index("videos", "library")


@since_0_3_0
def test_stored_retriever_scores_without_its_examples(expected):
    scores = egokit.evaluate("./retriever", "ranks", study=STUDY, settings={"closed_form": False})
    assert scores.results.value.tolist() == pytest.approx(expected["network"])


@since_0_3_0
def test_stored_retriever_rejects_its_training_clips(expected):
    clips = pd.read_csv("study/ego.csv")
    clips.assign(split="test").to_csv("study/ego.csv", index=False)
    with pytest.raises(egokit.InputError, match="trained on"):
        egokit.evaluate("./retriever", "ranks", study=STUDY)


@since_0_3_0
def test_compare_reads_stored_json_results(expected, monkeypatch):
    monkeypatch.setenv("EGOKIT_CACHE", str(Path("cache").absolute()))
    differences = egokit.compare("saved/ridge.json", "saved/retriever.json")
    assert differences.value.tolist() == pytest.approx(expected["saved"])


@since_0_3_0
@pytest.mark.network
def test_stored_released_library_gives_same_hits(expected, shared):
    expected_hits = pd.DataFrame(expected["released-library"])
    hits = egokit.search("a red tomato", "released-library", data=shared / "release-mini")
    pd.testing.assert_frame_equal(hits, expected_hits, atol=1e-4, check_dtype=False)
