"""After any change, a warm cache gives what an empty one gives."""

import ast
import os
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file, save_file

import egokit
from egokit.utils import storage

pytestmark = pytest.mark.slow

PRINT_TRAINING_KEYS = """
import sys, egokit
study = egokit.Study(sys.argv[1])
print(study.model("retriever", "mine").hash_weights(), study.model("captioner", "mine").weights_key)
"""
CAPTIONS = {"mine": {"kind": "captioning", "clips": "ego"}}


@pytest.fixture
def assert_cache_follows(tmp_path, monkeypatch):
    """Compute, apply a change, and compute again with that cache and with an empty one."""

    def assert_follows(compute, change):
        monkeypatch.setenv("EGOKIT_CACHE", str(tmp_path / ".warm"))
        before = compute()
        change()
        warm = compute()
        monkeypatch.setenv("EGOKIT_CACHE", str(tmp_path / ".empty"))
        assert warm == compute()
        assert warm != before

    return assert_follows


def make_evaluation(model, study, **options):
    return lambda: egokit.evaluate(model, "mine", study=study, **options).results.value.tolist()


def perturb_weights(directory):
    torch.manual_seed(1)
    weights = load_file(directory / "model.safetensors")
    noisy = {name: value + torch.randn_like(value.float()) for name, value in weights.items()}
    save_file(noisy, directory / "model.safetensors", {"format": "pt"})


def test_scores_follow_features(assert_cache_follows, own_study, tmp_path):
    def change():
        np.save(tmp_path / "ego.npy", np.load(tmp_path / "ego.npy")[::-1])

    assert_cache_follows(make_evaluation("ridge", own_study()), change)


def test_scores_follow_seed_of_random_references(assert_cache_follows, own_study):
    compute = make_evaluation(
        "copy", own_study(benchmarks=CAPTIONS), settings={"references": "random"}
    )
    assert_cache_follows(compute, lambda: own_study(benchmarks=CAPTIONS, seeds=[1]))


@pytest.mark.parametrize("saved", [False, True])
def test_scores_follow_frozen_text_encoder(
    assert_cache_follows, own_study, tiny_clip, tmp_path, saved
):
    encoder = shutil.copytree(tiny_clip, tmp_path / "encoder")
    settings = {"text": str(encoder), "frozen_text": True, "width": 8, "heads": 2, "layers": 0}
    study = own_study(retriever=settings | {"epochs": 3, "batch_size": 32, "rate": 0.01})
    model = egokit.train("retriever", study, out=tmp_path / "saved") if saved else "retriever"
    assert_cache_follows(make_evaluation(model, study), lambda: perturb_weights(encoder))


def make_run(study, out):
    def compute():
        egokit.run(study, out=out / os.path.basename(os.environ["EGOKIT_CACHE"]))
        results = out / os.path.basename(os.environ["EGOKIT_CACHE"]) / "results.csv"
        return pd.read_csv(results).value.tolist()

    return compute


def test_run_follows_questions_outside_data_directory(
    assert_cache_follows, own_study, tmp_path, tmp_path_factory
):
    questions = tmp_path_factory.mktemp("elsewhere") / "questions.csv"
    choice = {"kind": "choice", "clips": "ego", "questions": str(questions)}
    study = own_study(benchmarks={"mine": choice}, models={"ridge": None})
    clips = pd.read_csv(tmp_path / "ego.csv").tail(24).drop_duplicates("text")
    table = pd.DataFrame({"question_id": clips.index, "text": clips.text, "answer": clips.clip_id})
    table["options"] = "|".join(clips.clip_id)
    table.to_csv(questions, index=False)
    wrong = table.assign(answer=np.roll(table.answer, 1))
    assert_cache_follows(
        make_run(study, tmp_path / "runs"), lambda: wrong.to_csv(questions, index=False)
    )


def test_run_follows_class_named_in_notebook(
    assert_cache_follows, own_study, notebook, tmp_path_factory
):
    elsewhere = tmp_path_factory.mktemp("elsewhere")
    source = (
        "import numpy as np\n"
        "class Mine:\n"
        "    def embed_clips(self, frames, view): return frames.mean(1)\n"
        "    def embed_texts(self, texts): return {} * np.eye(8)[:len(texts)]\n"
    )
    (elsewhere / "mine.py").write_text(source.format("+1"))
    path = notebook("try.ipynb", f"study.evaluate('mine', '{elsewhere}/mine.py:Mine')")
    study = own_study(models={}, notebooks={path.name: None})
    edit = lambda: (elsewhere / "mine.py").write_text(source.format("-1"))  # noqa: E731
    assert_cache_follows(make_run(study, elsewhere / "runs"), edit)


def test_only_edits_and_upgrades_that_can_change_weights_retrain(own_study, tmp_path):
    ignore = shutil.ignore_patterns("__pycache__")
    package = shutil.copytree(storage.PACKAGE, tmp_path / ".site/egokit", ignore=ignore)
    study = own_study(benchmarks=CAPTIONS, captioner={"language_model": None})

    def get_training_keys():
        command = [sys.executable, "-P", "-c", PRINT_TRAINING_KEYS, study]
        environment = os.environ | {"PYTHONPATH": str(package.parent)}
        return subprocess.check_output(command, env=environment, text=True).split()

    def edit_functions(name):
        tree = ast.parse((package / name).read_text())
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef):
                node.body.append(ast.Pass())
        (package / name).write_text(ast.unparse(tree))

    def upgrade_library(name):
        (directory := package.parent / f"{name}-99.dist-info").mkdir()
        (directory / "METADATA").write_text(f"Name: {name}\nVersion: 99\n")

    before = get_training_keys()
    for path in package.rglob("*.py"):
        source = path.read_text().replace('"""', '"""Edited. ', 1)
        path.write_text(f"# A comment.\n{source}# A comment.\n")
    for name in ("reporting/plots.py", "metrics/meteor.py", "io/subtitles.py"):
        edit_functions(name)
    upgrade_library("seaborn")
    assert get_training_keys() == before and len(before) == 2
    for change, name in [
        (edit_functions, "training/losses.py"),
        (upgrade_library, "torch"),
        (upgrade_library, "transformers"),
    ]:
        change(name)
        after = get_training_keys()
        assert not set(after) & set(before), name
        before = after
