"""A run never destroys a user's file, and never reports outdated outputs as current."""

import os
import signal
import subprocess
import sys
import time

import nbformat
import numpy as np
import pandas as pd
import psutil
import pytest

import egokit
from egokit.study.run_directory import RunDirectory
from egokit.utils.errors import InputError

pytestmark = pytest.mark.slow

RIDGE = {"ridge": None}
SHOW = "study.show('t', egokit.tables.score_table('T', scores.summary(), [('v2t', 'R@1')]))"


@pytest.fixture
def create_study(own_study, notebook):
    """A study whose notebooks are quick: the benchmark's own has no model to score."""

    def write(*names, cells=("scores = study.evaluate('mine', 'ridge')", SHOW), **changes):
        notebooks = {notebook(f"{name}.ipynb", *cells).name: None for name in names}
        return own_study(models={}, notebooks=notebooks, **changes)

    return write


def test_run_never_replaces_user_files(create_study, tmp_path):
    study, out = create_study("a"), tmp_path / "thesis"
    out.mkdir()
    (out / "results.csv").write_text("mine")
    with pytest.raises(InputError, match=r"holds 'results\.csv', which egokit did not write"):
        egokit.run(study, out=out, only=["a"])
    assert [path.name for path in out.iterdir()] == ["results.csv"]

    (out / "results.csv").rename(out / "chapter.csv")
    egokit.run(study, out=out, only=["a"])
    (out / "tables/a_t.tex").write_text("my edits")
    with pytest.raises(InputError, match=r"tables/a_t\.tex"):
        egokit.run(study, out=out, only=["a"], settings={"seeds": [1]})
    assert (out / "tables/a_t.tex").read_text() == "my edits"
    assert (out / "chapter.csv").read_text() == "mine"


def test_run_inside_data_directory_hides_no_data(create_study, tmp_path):
    study = create_study("a")
    (tmp_path / "clips").mkdir()
    (tmp_path / "ego.csv").rename(tmp_path / "clips/ego.csv")
    with pytest.raises(InputError, match="Unknown notebook"):
        egokit.run(study, out=tmp_path / "clips", only=["b"])
    assert [path.name for path in (tmp_path / "clips").iterdir()] == ["ego.csv"]
    egokit.run(study, out=tmp_path / "clips", only=["a"])
    assert egokit.evaluate("ridge", study=study)


def test_run_directory_holds_one_study_and_one_set_of_settings(create_study, tmp_path):
    study, out = create_study("a", "b"), tmp_path / "out"
    egokit.run(study, out=out, only=["a", "b"])
    egokit.run(study, out=out, only=["a"], settings={"split": "val"})
    assert set(pd.read_csv(out / "results.csv").notebook) == {"a"}
    assert {path.stem for path in out.glob("tables/*")} == {"a_t"}
    assert (out / ".outdated/tables/b_t.md").exists() and not list(out.glob("predictions/b/*/*"))
    other = study.with_name("other.yaml")
    other.write_text(study.read_text())
    with pytest.raises(InputError, match="holds a run of the study 'mine'"):
        egokit.run(other, out=out)


def rerun_executes(study, out, name):
    """Run one notebook of the study, and return whether it was executed."""
    path = out / f"notebooks/{name}.ipynb"
    modified_ns = path.exists() and path.stat().st_mtime_ns
    egokit.run(study, out=out, only=[name])
    return path.stat().st_mtime_ns != modified_ns


def test_built_in_notebook_reruns_only_when_an_input_changes(own_study, tmp_path):
    np.save(tmp_path / "mine.npy", matrix := np.random.default_rng(0).random((24, 5)))
    study = own_study(models={"ridge": None, "file": {"predictions": "mine.npy"}})
    assert rerun_executes(study, out := tmp_path / "out", "mine")
    (tmp_path / "slurm-1.out").write_text("a log")
    study.write_text(study.read_text() + "# A comment.\n")
    assert not rerun_executes(study, out, "mine")
    np.save(tmp_path / "mine.npy", -matrix)
    assert rerun_executes(study, out, "mine")
    np.save(tmp_path / "ego.npy", -np.load(tmp_path / "ego.npy"))
    assert rerun_executes(study, out, "mine")


def test_user_notebook_always_reruns(create_study, tmp_path):
    study = create_study("a", cells=["study.evaluate('mine', 'ridge')"])
    assert all(rerun_executes(study, tmp_path / "out", "a") for _ in range(2))


def test_growing_log_beside_study_file_keeps_results(create_study, tmp_path):
    grow = "print('more', file=open('slurm-1.out', 'a'), flush=True)"
    study = create_study("a", cells=["study.evaluate('mine', 'ridge')", grow])
    with (tmp_path / "slurm-1.out").open("w") as log:
        command = [sys.executable, "-m", "egokit", "run", study.name, "--only=a"]
        subprocess.run(command, cwd=tmp_path, stdout=log, stderr=log, check=True)
    assert len(pd.read_csv(tmp_path / "runs/mine/results.csv")) == 12


def test_repeated_calls_and_clashing_names_keep_one_result_each(own_study, notebook, tmp_path):
    twice = "scores = study.evaluate('a', 'ridge') + study.evaluate('a', 'ridge')"
    notebook("a.ipynb", twice, twice, "assert list(scores.summary().seeds.unique()) == [1]")
    benchmarks = {"a": {"kind": "ranking", "clips": "ego"}}
    study = own_study(benchmarks=benchmarks, models=RIDGE, notebooks={"a.ipynb": None})
    egokit.run(study, out=tmp_path / "out")
    counts = pd.read_csv(tmp_path / "out/results.csv").notebook.value_counts()
    assert counts.to_dict() == {"a": 12, "notebook-a": 12}


def test_interrupt_stops_run_and_same_command_resumes(own_study, notebook, tmp_path):
    wait = "import os, time\nopen('waiting', 'w')\nwhile not os.path.exists('go'): time.sleep(0.1)"
    notebook("slow.ipynb", wait, "study.evaluate('mine', 'nearest')")
    study = own_study(models=RIDGE, notebooks={"slow.ipynb": None})
    command = [sys.executable, "-m", "egokit", "run", study, "--jobs=1"]
    subprocess.run([*command, "--only=mine"], cwd=tmp_path, check=True)
    with subprocess.Popen(
        command,
        cwd=tmp_path,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        while not (tmp_path / "waiting").exists() and process.poll() is None:
            time.sleep(0.05)
        kernels = psutil.Process(process.pid).children(recursive=True)
        os.kill(process.pid, signal.SIGINT)
        message = process.communicate(timeout=60)[1]
    assert process.returncode == 130 and "Traceback" not in message and "resumes" in message
    assert kernels and not psutil.wait_procs(kernels, 10)[1]
    executed = (tmp_path / "runs/mine/notebooks/mine.ipynb").stat().st_mtime_ns
    (tmp_path / "go").touch()
    subprocess.run(command, cwd=tmp_path, check=True)
    assert (tmp_path / "runs/mine/notebooks/mine.ipynb").stat().st_mtime_ns == executed
    assert set(pd.read_csv(tmp_path / "runs/mine/results.csv").model) == {"ridge", "nearest"}


def test_concurrent_notebooks_get_one_gpu_each(create_study, tmp_path, monkeypatch):
    monkeypatch.setattr("egokit.utils.gpus.list_usable_gpus", lambda: ["GPU-a", "GPU-b"])
    cells = ["import os; study.show('gpu', 'On ' + os.environ['CUDA_VISIBLE_DEVICES'])"]
    report = egokit.run(create_study("a", "b", cells=cells), out=tmp_path / "out", only=["a", "b"])
    assert "On GPU-a" in report.read_text() and "On GPU-b" in report.read_text()


def test_only_edited_cells_make_a_notebook_foreign(tmp_path):
    directory, file = RunDirectory(tmp_path), "notebooks/a.ipynb"
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell("1 +\\\n1")])
    directory.write_text(file, nbformat.writes(notebook))
    notebook.metadata["kernelspec"] = {"name": "python3", "display_name": "Python"}
    notebook.cells.append(nbformat.v4.new_code_cell(""))
    nbformat.write(notebook, tmp_path / file)
    directory.validate_replaceable([file])

    notebook.cells[-1].source = "my_analysis()"
    nbformat.write(notebook, tmp_path / file)
    with pytest.raises(InputError, match="Move it away"):
        directory.write_text(file, "{}")
    directory.move_outdated_files([])
    assert "my_analysis" in (tmp_path / file).read_text()
