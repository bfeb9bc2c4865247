import json

import nbformat
import numpy as np
import pandas as pd
import papermill
import pytest

import egokit
from egokit.utils import storage
from egokit.utils.errors import InputError
from egokit.utils.progress import STATUS, make_progress_bar

pytestmark = pytest.mark.slow

NOTEBOOK = storage.get_package_data("notebooks") / "benchmarks/youcook2_clip.ipynb"


def test_run_reuses_outputs_and_keeps_results_after_a_failure(cli, own_study, tmp_path):
    special_name = "=1+1 <script>$x$ & 100%"
    study, out = (
        own_study(models={"chance": None, special_name: {"model": "ridge"}}),
        tmp_path / "out {x}",
    )
    # A kernel of the usual name, from some other environment.
    (kernel := tmp_path / ".jupyter/kernels/python3").mkdir(parents=True)
    (kernel / "kernel.json").write_text(json.dumps({"argv": ["false"], "display_name": "other"}))
    cli("run", study, "--out", out, env={"JUPYTER_PATH": str(tmp_path / ".jupyter")})

    results = pd.read_csv(out / "results.csv")
    ridge = results[results.model == f"'{special_name}"]
    assert ridge.value.iloc[0] > 0.9 and set(results.origin) == {"measured"}
    rescored = egokit.score("mine", out / ridge.predictions.iloc[0], study=str(study)).results
    assert rescored.value.tolist() == pytest.approx(ridge.value.tolist())
    assert {path.suffix for path in out.glob("[tf]*/mine*")} == {
        ".md",
        ".csv",
        ".tex",
        ".png",
        ".pdf",
    }
    report = (out / "report.html").read_text()
    assert "<script>$x$" not in report and "&lt;script&gt;$x$" in report
    assert report.count("<script") == 1 and "mine ego features" in report  # Its own script.
    assert r"\textless{}script\textgreater{}\$x\$ \& 100\%" in (out / "tables/mine.tex").read_text()

    executed = (out / "notebooks/mine.ipynb").stat().st_mtime_ns
    egokit.run(study, out=out)
    assert (out / "notebooks/mine.ipynb").stat().st_mtime_ns == executed

    cells = [nbformat.v4.new_code_cell(source) for source in ("x = 0", "1 / x")]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), tmp_path / "broken.ipynb")
    np.save(tmp_path / "ego.npy", np.load(tmp_path / "ego.npy")[::-1])
    with pytest.raises(InputError, match=r"broken.ipynb failed in cell \[2\] \(`1 / x`\): ZeroDiv"):
        egokit.run(study, out=out, settings={"notebooks": {"broken.ipynb": None}})
    assert pd.read_csv(out / "results.csv").value[ridge.index[0]] < 0.6


def test_papermill_parses_lists_and_rejects_misspelt_parameter(tmp_path):
    notebook = nbformat.read(NOTEBOOK, 4)
    notebook.cells = [*notebook.cells[:3], nbformat.v4.new_code_cell("print(sum(ks))")]
    process = papermill.execute_notebook(notebook, None, {"ks": "[1,5,10]"}, progress_bar=False)
    assert process.cells[-1].outputs[0].text == "16\n"
    with pytest.raises(papermill.PapermillExecutionError, match="Did you mean 'study'"):
        papermill.execute_notebook(
            NOTEBOOK, tmp_path / "x.ipynb", {"stuby": "paper"}, progress_bar=False
        )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"settings": {"kz": [1]}}, "Did you mean 'ks'"),
        ({"settings": {"sedes": [1]}}, "Did you mean 'seeds'"),
        ({"settings": {"clips.ego.veiw": "ego"}}, "Did you mean 'view'"),
        ({"settings": {"retriever.epoch": 1}}, "Did you mean 'epochs'"),
        ({"only": ["mien"]}, "Did you mean 'mine'"),
        ({"data": "nowhere"}, "Nothing in mine can run"),
    ],
)
def test_invalid_options_fail_before_execution(own_study, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        egokit.run(own_study(), out=tmp_path / "out", **options)


def test_unseen_scenarios_are_held_out_of_both_views(own_study):
    unseen = {"kind": "captioning", "clips": "ego", "unseen": {"test": ["soup"], "val": ["Cake"]}}
    path = own_study(benchmarks={"new": unseen})
    for split, scored, trained in (("test", "Soup", {"Salad", "Cake"}), ("val", "Cake", {"Salad"})):
        study = egokit.Study(path, settings={"split": split})
        assert set(study.benchmark("new").items.scenario) == {scored}
        for clip_set in study.training("new").values():
            assert set(clip_set.clips.scenario) == trained and "test" not in set(
                clip_set.clips.split
            )


def test_every_kind_of_benchmark_can_be_declared(own_study, tmp_path):
    ranking = {"kind": "ranking", "clips": "ego"}
    path = own_study(
        benchmarks={
            "paired": ranking,
            "graded": ranking | {"relevance": "graded"},
            "across": ranking | {"relevance": "same_text", "against": "exo"},
            "choice": {"kind": "choice", "clips": "ego", "questions": "questions.csv"},
        }
    )
    clips = pd.read_csv(tmp_path / "ego.csv").tail(24).drop_duplicates("text")
    questions = clips.assign(
        question_id=clips.index, answer=clips.clip_id, options="|".join(clips.clip_id)
    )
    questions.to_csv(tmp_path / "questions.csv")
    ridge, chance = (
        egokit.evaluate(m, study=str(path)).results.groupby("benchmark").value.first()
        for m in ("ridge", "chance")
    )
    assert len(ridge) == 4 and (ridge > 1.5 * chance).all()


def test_paper_study_skips_missing_data(cli, shared, tmp_path):
    process = cli("run", "paper", "--data", shared / "ek100", "--out", tmp_path)
    assert (
        "egokit data fetch youcook2_clip" in process.stderr
        and "egokit data fetch retriever" in process.stderr
    )
    results = pd.read_csv(tmp_path / "results.csv")
    measured = results[(results.origin == "measured") & (results.subset == "mean")]
    assert set(measured.model) == {"chance", "verb only (oracle)", "noun only (oracle)"}
    assert measured.value.tolist() == pytest.approx(
        [0.056, 0.108, 0.544, 0.816, 0.722, 0.403], abs=0.002
    )
    assert "published" in (tmp_path / "tables/ek100_mir.md").read_text()


def test_two_runs_with_one_seed_give_identical_results(cli, own_study, tmp_path):
    study = own_study(models={"ridge": None, "retriever": {"settings": {"dropout": 0.2}}})
    for name in "12":
        env = {"EGOKIT_CACHE": str(tmp_path / f".cache{name}"), "PYTHONHASHSEED": name}
        cli("run", study, "--out", tmp_path / name, env=env)
    one, two = ((tmp_path / name / "results.csv").read_text() for name in "12")
    assert one == two and "retriever" in one


def test_status_file_holds_progress_until_step_ends(tmp_path, monkeypatch):
    monkeypatch.setenv(STATUS, str(status := tmp_path / "status"))
    monkeypatch.delenv("TQDM_DISABLE", raising=False)
    with make_progress_bar("Writing", 3):
        assert status.read_text().startswith("Writing: 0 of 3")
    assert status.read_text() == ""
