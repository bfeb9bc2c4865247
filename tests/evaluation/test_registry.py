import subprocess
import sys

import pytest
import torch
import transformers

import egokit
from egokit.evaluation import evaluate as evaluation
from egokit.utils import cache
from egokit.utils.errors import InputError

CAPTIONS = {"words": {"kind": "captioning", "clips": "ego"}}
RANKING = {"mine": {"kind": "ranking", "clips": "ego", "relevance": "same_text"}}
PIXEL_MODEL = """
class Pixels:
    frames = 2
    def embed_videos(self, videos, view): ...
    def embed_texts(self, texts): ...
"""


def test_importing_registry_does_not_import_torch():
    script = "import sys, egokit.evaluation.registry; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_unknown_model_name_suggests_closest(own_study):
    with pytest.raises(InputError, match="Did you mean 'ridge'"):
        egokit.evaluate("rigde", study=own_study())


@pytest.mark.slow
def test_every_model_rejects_unknown_setting(own_study, tiny_clip, tmp_path):
    study = own_study(benchmarks=RANKING | CAPTIONS)
    (tmp_path / "mine.py").write_text(PIXEL_MODEL)
    saved = egokit.train("retriever", study, out=tmp_path / "saved")
    names = ["chance", "ridge", "nearest", "retriever", "mlp", "captioner", "copy", "consensus"]
    for model in [*names, "mine.py:Pixels", saved, "absent.pt", tiny_clip, object()]:
        with pytest.raises(InputError, match=r"Unknown setting.* 'sihgn'"):
            egokit.evaluate(model, study=study, settings={"sihgn": 1})
    with pytest.raises(InputError, match="Unknown setting 'epochs'"):
        egokit.evaluate("copy", "words", study=study, settings={"epochs": 1})
    with pytest.raises(InputError, match="Unknown setting 'alpha'"):
        egokit.run(own_study(models={"ridge": {"settings": {"alpha": 1}}}), out=tmp_path / "out")


def test_train_rejects_model_that_is_not_trainable(own_study):
    with pytest.raises(InputError, match="ridge is not trained by a study"):
        egokit.train("ridge", own_study())


@pytest.mark.parametrize("captioner", ["copy", "consensus", "captioner"])
def test_pixel_model_is_rejected_as_retriever(own_study, tmp_path, captioner):
    (tmp_path / "mine.py").write_text(PIXEL_MODEL)
    study = own_study(benchmarks=CAPTIONS, captioner={"language_model": None})
    with pytest.raises(InputError, match="cannot retrieve: it reads pixels"):
        egokit.evaluate(captioner, "words", study=study, settings={"retriever": "mine.py:Pixels"})


@pytest.mark.slow
def test_command_function_and_study_give_equal_scores(cli, own_study):
    path = own_study(seeds=[0, 1])
    rows = cli("evaluate", "mine", "--model", "retriever", "--study", path, "--json")
    assert set(rows.seed) == {0, 1} and rows.device.ne("").all()
    assert set(rows.precision) == {"float32"}
    for scores in (
        egokit.evaluate("retriever", "mine", study=path),
        egokit.evaluate("retriever", egokit.load_benchmark("mine", study=path)),
        egokit.Study(path).evaluate("mine", "retriever"),
    ):
        assert scores.results.value.tolist() == rows.value.tolist()


@pytest.mark.slow
def test_saved_model_is_rejected_on_scenarios_it_was_trained_on(own_study, tmp_path):
    unseen = {"new": RANKING["mine"] | {"unseen": {"test": ["Soup"]}}}
    study = own_study(benchmarks=RANKING | unseen)
    trained_on_all = egokit.train("retriever", study, out=tmp_path / "all")
    assert egokit.evaluate(trained_on_all, "mine", study=study)
    with pytest.raises(InputError, match="trained on 'Soup'"):
        egokit.evaluate(trained_on_all, "new", study=study)
    held_out = egokit.train("retriever", study, out=tmp_path / "held_out", benchmark="new")
    saved, own = (egokit.evaluate(model, "new", study=study) for model in (held_out, "retriever"))
    assert saved.results.value.tolist() == own.results.value.tolist()


@pytest.mark.slow
def test_evaluation_leaves_library_settings_unchanged(own_study, tiny_clip):
    def get_settings():
        logging, backends = transformers.logging, torch.backends
        return (
            logging.get_verbosity(),
            logging.is_progress_bar_enabled(),
            backends.cudnn.conv.fp32_precision,
            backends.cuda.matmul.allow_bf16_reduced_precision_reduction,
        )

    before = get_settings()
    frozen = {"text": tiny_clip, "frozen_text": True, "width": 8, "heads": 2, "epochs": 1}
    study = egokit.Study(own_study(benchmarks=CAPTIONS, retriever=frozen))
    assert study.evaluate("words", "copy") and get_settings() == before


@pytest.mark.slow
def test_captioner_trains_per_seed_outside_other_steps(own_study, tmp_path, monkeypatch):
    monkeypatch.setenv("EGOKIT_CACHE", str(tmp_path / ".cache"))
    active_steps, trainings = [], []
    get_or_build, predict = cache.get_or_build, evaluation.predict

    def run_step(name, function, *arguments):
        if name in ("retrievers", "captioners"):
            trainings.append((name, *active_steps))
        active_steps.append(name)
        result = function(*arguments)
        active_steps.pop()
        return result

    def record_build(namespace, key, build, **options):
        return get_or_build(namespace, key, lambda d: run_step(namespace, build, d), **options)

    monkeypatch.setattr(cache, "get_or_build", record_build)
    monkeypatch.setattr(evaluation, "predict", lambda *args: run_step("predict", predict, *args))
    captioner = {"language_model": None, "width": 8, "heads": 2, "resampler_layers": 1, "epochs": 1}
    captioner |= {"queries": 2, "max_tokens": 4, "train_references": "mined"}
    study = own_study(benchmarks=CAPTIONS, captioner=captioner, seeds=[0, 1])
    assert set(egokit.evaluate("captioner", "words", study=study).results.seed) == {0, 1}
    assert set(trainings) == {("retrievers",), ("captioners",)}
    limited = egokit.evaluate("captioner", "words", study=study, settings={"seed_count": 1}).results
    assert set(limited.seed) == {0} and "leaves out training variance" in limited.note[0]
