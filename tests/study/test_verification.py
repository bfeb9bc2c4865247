"""A run that was copied to another machine verifies, and can be repeated."""

import shutil

import numpy as np
import pandas as pd
import pytest

import egokit
from egokit.utils.errors import InputError

pytestmark = pytest.mark.slow

PLUGIN = """
class Constant:
    samples = 0
    def caption(self, frames, clips):
        return ["cut the egg"] * len(clips)
"""


@pytest.fixture
def received(own_study, notebook, tmp_path, tmp_path_factory, monkeypatch):
    """Run a study, and change to a directory with only copies of the run and of its data."""
    (tmp_path / "mine.py").write_text(PLUGIN)
    validation = "egokit.Study(study, settings={'split': 'val'}).evaluate('mine', 'nearest')"
    benchmarks = {
        "mine": {"kind": "ranking", "clips": "ego", "relevance": "same_text"},
        "words": {"kind": "captioning", "clips": "ego"},
    }
    models = {"ridge": None, "plugin": {"model": f"{tmp_path}/mine.py:Constant"}}
    notebook("extra.ipynb", "study.evaluate('words')", validation)
    study = own_study(benchmarks=benchmarks, models=models, notebooks={"extra.ipynb": None})
    monkeypatch.chdir(tmp_path)
    egokit.run(study, out=tmp_path / "run", only=["extra"])
    destination = tmp_path_factory.mktemp("received")
    shutil.move(tmp_path / "run", destination)
    (destination / "data").mkdir()
    for path in [*tmp_path.glob("*.csv"), *tmp_path.glob("*.npy")]:
        shutil.move(path, destination / "data")
    (tmp_path / "mine.py").unlink()
    monkeypatch.chdir(destination)
    monkeypatch.setenv("EGOKIT_CACHE", str(destination / ".cache"))
    return destination


def test_copied_run_verifies_repeats_and_names_each_difference(received, tmp_path, cli):
    for path in [*received.glob("run/provenance/**/*.*"), *received.glob("run/notebooks/*")]:
        assert f'"{tmp_path}' not in path.read_text() and f" {tmp_path}" not in path.read_text()
    results = pd.read_csv("run/results.csv")
    assert egokit.verify("run", "data") == len(results) > 20

    repeated = pd.read_csv(egokit.run("run", "data").with_name("results.csv"))
    pd.testing.assert_frame_equal(repeated[["model", "value"]], results[["model", "value"]])

    results.loc[(results.model == "nearest") & (results.metric == "R@1"), "value"] += 0.01
    results.to_csv("run/results.csv", index=False)
    np.save("data/ego.npy", -np.load("data/ego.npy"))
    message = cli("verify", "run", "--data", "data", fails=True)
    assert "R@1 (v2t) of nearest on mine: value" in message and "input ego.npy differs" in message
    assert "R@5" not in message and "ego.csv" not in message

    clips = pd.read_csv("data/ego.csv")
    clips.assign(text=clips.text + " again").to_csv("data/ego.csv", index=False)
    with pytest.raises(InputError, match="signature"):
        egokit.verify("run", "data")


def test_verify_rejects_a_directory_without_provenance(tmp_path):
    with pytest.raises(InputError, match="run its study again"):
        egokit.verify(tmp_path)
