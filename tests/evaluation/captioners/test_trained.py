from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import egokit
from egokit.training import trainer
from egokit.training.captioner_references import TrainingSearch, mine_references, split_folds
from egokit.utils import cache
from egokit.utils.errors import InputError, UnsupportedError

pytestmark = pytest.mark.slow

CAPTIONS = {"mine": {"kind": "captioning", "clips": "ego"}}
TINY = {
    **{"language_model": None, "width": 16, "resampler_layers": 1, "queries": 2, "heads": 2},
    **{"epochs": 12, "batch_size": 16, "rate": 0.02, "train_shots": [0, 2], "shots": 2},
}
SELECTOR_SOURCE = """
class Selector:
    def select_references(self, query_embedding, candidate_embeddings, candidates, k):
        return range(k)
"""


def select_references(study, benchmark, **settings):
    return study.model("copy", benchmark, **settings).load().finder.references(benchmark.clips)


def compute_accuracy(scores):
    return (scores.items.answer == scores.items.truth).mean()


def test_only_oracle_reads_ground_truth_captions(own_study):
    study = egokit.Study(own_study(benchmarks=CAPTIONS))
    benchmark = study.benchmark("mine")
    items = benchmark.items
    relabelled = replace(benchmark, items=items.assign(text=items.text[::-1].to_numpy()))
    for source in ("random", "retrieved", "diverse"):
        expected = select_references(study, benchmark, references=source).texts()
        assert select_references(study, relabelled, references=source).texts() == expected
    for variant in (benchmark, relabelled):
        texts = select_references(study, variant, references="oracle").texts()
        assert [best for best, *_ in texts] == variant.items.text.tolist()
    for source in ("paired", "released"):
        with pytest.raises(UnsupportedError):
            select_references(study, benchmark, references=source)


def test_paired_and_released_references_follow_benchmark(demo):
    benchmark = demo.benchmark("egolearner_captions")
    paired = select_references(demo, benchmark, references="paired", shots=2)
    assert paired.bank.clips.pair[paired.rows[:, 0]].tolist() == benchmark.items.pair.tolist()
    benchmark = demo.benchmark("ego4d_cooking")
    settings = {"references": "released", "shots": 2, "reference_text": "transcript"}
    released = select_references(demo, benchmark, **settings)
    assert tuple(released.get_clips(5).clip_id) == benchmark.items.partners[5][:2]
    assert released.bank.clips.text.equals(released.bank.clips.transcript)


def test_bank_containing_query_video_is_rejected(own_study, tmp_path):
    path = own_study(benchmarks=CAPTIONS)
    clips = pd.read_csv(tmp_path / "exo.csv")
    clips["split"] = clips.split.mask(clips.video_id == "exo-video1", "val")
    clips["video_id"] = clips.video_id.mask(clips.index < 2, "ego-video9")
    clips.to_csv(tmp_path / "exo.csv")
    with pytest.raises(InputError, match="video_id 'ego-video9'"):
        egokit.evaluate("copy", ["mine"], study=str(path))


def test_training_references_exclude_own_fold_and_video(own_study):
    study = egokit.Study(own_study(benchmarks=CAPTIONS))
    ego = study.training()["ego"].split("train")
    video_ids = ego.clips.video_id.to_numpy()
    first_fold, second_fold = split_folds(ego.clips, "video_id", 2)
    assert sorted(first_fold + second_fold) == sorted(set(video_ids))
    ridge = study.model("ridge", "mine").load()
    folds = [(first_fold, ridge), (second_fold, ridge)]
    rows = TrainingSearch("retrieved", 3, 3).cross_fit(ego, ego, folds).rows
    assert rows.min() >= 0
    assert (np.isin(video_ids[rows], first_fold) != np.isin(video_ids, first_fold)[:, None]).all()
    rows = mine_references(ego, ego, 3, study.taxonomy, False).rows
    assert (rows >= 0).any() and (video_ids[rows] != video_ids[:, None])[rows >= 0].all()


def test_captioner_scores_equally_by_name_object_and_directory(own_study, tmp_path):
    path = own_study(benchmarks=CAPTIONS, captioner=TINY)
    study = egokit.Study(path)
    assert compute_accuracy(study.evaluate("mine", "captioner", shots=0)) > 0.8
    assert compute_accuracy(study.evaluate("mine", "captioner", shots=0, blank=True)) < 0.4
    assert compute_accuracy(study.evaluate("mine", "captioner", rerank=True)) > 0.8

    scores = egokit.evaluate("captioner", "mine", study=path)
    captioner, benchmark = study.model("captioner", "mine").load(), study.benchmark("mine")
    expected_texts = captioner.finder.references(benchmark.clips).texts()
    assert scores.items.reference_texts.map(list).tolist() == expected_texts
    expected = scores.results.value.tolist()
    assert egokit.evaluate(captioner, benchmark).results.value.tolist() == expected
    directory = egokit.train("captioner", path, out=tmp_path / "saved")
    assert egokit.evaluate(directory, "mine", study=path).results.value.tolist() == expected


def test_captioner_is_trained_for_each_seed_up_to_seed_count(own_study):
    study = egokit.Study(own_study(benchmarks=CAPTIONS, captioner=TINY, seeds=[0, 1]))
    assert set(study.evaluate("mine", "captioner").results.seed) == {0, 1}
    weights = [study.model("captioner", "mine", seed).load().network.markers for seed in (0, 1)]
    assert not weights[0].equal(weights[1])
    limited = egokit.Study(study, settings={"captioner.seed_count": 1})
    assert set(limited.evaluate("mine", "captioner").results.seed) == {0}


def test_no_training_runs_inside_another_cache_callback(own_study, monkeypatch):
    get_or_build, fit, open_entries, depths = cache.get_or_build, trainer.fit, [], []

    def record_entry(namespace, *arguments, **options):
        open_entries.append(namespace)
        directory = get_or_build(namespace, *arguments, **options)
        open_entries.pop()
        return directory

    def record_depth(*arguments, **options):
        depths.append(len(open_entries))
        return fit(*arguments, **options)

    monkeypatch.setattr(cache, "get_or_build", record_entry)
    monkeypatch.setattr(trainer, "fit", record_depth)
    settings = TINY | {"epochs": 1, "train_references": "retrieved", "folds": 2}
    path = own_study(benchmarks=CAPTIONS, captioner=settings, seeds=[7])  # No other test's seed.
    egokit.evaluate("captioner", "mine", study=path)
    assert len(depths) >= 4 and set(depths) == {1}  # The retriever, two folds and the captioner.


def test_hybrid_selects_training_and_test_references(own_study):
    settings = TINY | {"train_references": "retrieved", "folds": 2}
    study = egokit.Study(own_study(benchmarks=CAPTIONS, captioner=settings))
    ego, banks = study.training()["ego"], {"exo": study.training()["exo"].split("train")}
    rows = []
    for name in ("retriever", "hybrid"):
        captioner = study.model("captioner", "mine", train_retriever=name)
        training, _ = captioner.select_training_references(
            ego.split("train"), ego.split("val"), banks
        )
        rows.append(training["exo"].rows)
    assert not np.array_equal(*rows)
    assert compute_accuracy(study.evaluate("mine", "copy", retriever="hybrid")) > 0.8


def test_first_k_selector_reproduces_scores_until_edited(own_study, tmp_path):
    settings = TINY | {"train_references": "retrieved", "folds": 2}
    study = egokit.Study(own_study(benchmarks=CAPTIONS, captioner=settings))
    (path := tmp_path / "mine.py").write_text(SELECTOR_SOURCE)
    plugins = dict.fromkeys(["references", "train_references"], "mine.py:Selector")

    def get_weights(**settings):
        return (
            study.model("captioner", "mine", **settings).train() / "model.safetensors"
        ).read_bytes()

    expected = study.evaluate("mine", "captioner")
    actual = study.evaluate("mine", "captioner", **plugins)
    assert actual.results.value.tolist() == expected.results.value.tolist()
    assert actual.items.reference_ids.map(list).equals(expected.items.reference_ids.map(list))
    assert get_weights(**plugins) == get_weights()

    copied = study.evaluate("mine", "copy", references="mine.py:Selector")
    assert copied.results.value.equals(study.evaluate("mine", "copy").results.value)
    path.write_text(SELECTOR_SOURCE.replace("range(k)", "range(len(candidates))[::-1][:k]"))
    edited = study.evaluate("mine", "copy", references="mine.py:Selector")
    assert compute_accuracy(edited) < compute_accuracy(copied)
    assert get_weights(**plugins) != get_weights()


def test_edited_id_file_changes_cached_scores(own_study, tmp_path):
    study = egokit.Study(own_study(benchmarks=CAPTIONS))
    bank = study.training()["exo"].split("train").clips
    for reference in bank.drop_duplicates("text").head(2).itertuples():
        table = study.benchmark("mine").clips[["clip_id"]].assign(reference_id=reference.clip_id)
        table.to_csv(tmp_path / "ids.csv", index=False)
        scores = study.evaluate("mine", "copy", references="ids.csv")
        assert set(scores.items.answer) == {reference.text}
        assert "leak cannot be ruled out" in scores.results.note[0]


def test_captioner_trained_on_ego_bank_defaults_to_it(own_study):
    path = own_study(benchmarks=CAPTIONS, captioner=TINY | {"train_banks": ["ego"]})
    scores = egokit.Study(path).evaluate("mine", "captioner")
    assert set(scores.results.bank) == {"ego"} and compute_accuracy(scores) > 0.8
    with pytest.raises(InputError, match="not trained with exo references"):
        egokit.evaluate("captioner", "mine", study=path, settings={"bank": "exo"})


def test_paired_references_use_exo_input_layer_for_any_bank(own_study, tmp_path):
    paired = {"mine": CAPTIONS["mine"] | {"against": "exo"}}
    path = own_study(benchmarks=paired, captioner=TINY | {"train_banks": ["exo", "ego"]})
    for view in ("ego", "exo"):
        clips = pd.read_csv(tmp_path / f"{view}.csv")
        clips.assign(pair=clips.index).to_csv(tmp_path / f"{view}.csv", index=False)
    np.save(tmp_path / "exo.npy", np.load(tmp_path / "exo.npy")[:, :6])  # Only exo's layer fits.
    scores = egokit.Study(path).evaluate("mine", "captioner", references="paired", bank="ego")
    assert set(scores.results.bank) == {"exo"} and len(scores.items) == 24


def test_model_settings_override_benchmark_and_study(own_study):
    benchmark = {"kind": "captioning", "clips": "ego", "captioner": {"shots": 2, "beams": 5}}
    path = own_study(benchmarks={"b": benchmark}, captioner={"shots": 1, "bank": "ego"})
    settings = egokit.Study(path).model("captioner", "b", beams=7).settings
    assert (settings.bank, settings.shots, settings.beams) == ("ego", 2, 7)
    assert egokit.Study(path).model("captioner").settings.shots == 1
