"""Results of different things stay apart when they are added, and a rerun replaces."""

import json

import numpy as np
import pytest

import egokit

CAPTIONS = {"words": {"kind": "captioning", "clips": "ego"}}


class SignModel:
    def __init__(self, sign):
        self.sign = sign

    def embed_clips(self, frames, view):
        return self.sign * frames.mean(1)

    def embed_texts(self, texts):
        return np.eye(8)[: len(texts)]


class FirstSelector:
    def __init__(self, offset=0):
        self.offset = offset

    def select_references(self, query_embedding, candidate_embeddings, candidates, k):
        return list(range(self.offset, self.offset + k))


def count_results(scores):
    return len(scores.results.query("subset == 'v2t' and metric == 'R@1'"))


def test_objects_of_one_class_stay_apart_and_rerun_replaces(own_study):
    benchmark = egokit.load_benchmark("mine", study=own_study())
    first, second, rerun = (egokit.evaluate(SignModel(sign), benchmark) for sign in (1, -1, 1))
    assert count_results(first + second + rerun) == 2


def test_fixed_settings_keep_results_apart(own_study):
    study = egokit.Study(own_study())
    variants = [
        study.evaluate("mine", "bayes", settings={"length": v}) for v in (True, False, True)
    ]
    assert count_results(sum(variants, egokit.Scores())) == 2


def test_other_features_keep_results_apart(own_study, tmp_path):
    study = own_study()
    first = egokit.evaluate("ridge", study=study)
    np.save(tmp_path / "ego.npy", np.load(tmp_path / "ego.npy")[::-1])
    assert count_results(first + egokit.evaluate("ridge", study=study)) == 2


def test_matrix_named_like_model_is_not_merged_with_it(own_study):
    study = egokit.Study(own_study())
    scores = study.evaluate("mine", "ridge") + study.score("mine", np.zeros((24, 5)), "ridge")
    assert count_results(scores) == 2


@pytest.mark.slow
def test_shots_keep_results_apart(own_study):
    study = own_study(benchmarks=CAPTIONS)
    settings = [{"retriever": "ridge", "shots": shots} for shots in (1, 2)]
    first, second = (egokit.evaluate("consensus", study=study, settings=s) for s in settings)
    assert set((first + second).results.shots) == {1, 2}


@pytest.mark.slow
def test_settings_column_has_resolved_settings_of_captioner_and_retriever(own_study):
    study = egokit.Study(own_study(benchmarks=CAPTIONS), settings={"retriever.epochs": 1})
    settings = json.loads(study.evaluate("words", "copy", shots=2).results.settings[0])
    assert settings["retriever.epochs"] == 1 and settings["retriever.width"] == 8
    assert settings["captioner.shots"] == 2 and settings["captioner.references"] == "retrieved"


@pytest.mark.slow
def test_plugin_objects_get_readable_labels(own_study):
    study = egokit.Study(own_study(benchmarks=CAPTIONS))
    selectors = [FirstSelector(), FirstSelector(offset=1)]
    scores = study.evaluate("words", "copy", retriever="ridge", shots=1, references=selectors)
    expected = {"FirstSelector(offset=0)", "FirstSelector(offset=1)"}
    assert set(scores.results.references) == set(scores.items.references) == expected
