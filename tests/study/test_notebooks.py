import re
import sys

import nbformat
import numpy as np
import pandas as pd
import papermill
import pytest

import egokit
from egokit.study.jobs import plan_jobs
from egokit.utils import storage

pytestmark = pytest.mark.slow

NOTEBOOKS = storage.get_package_data("notebooks")
REAL = {
    "1_retrieval_metrics": ("ek100", {"study": "paper"}),
    "2_caption_metrics": ("cooking", {"study": "cooking", "target": "cooking_captions"}),
    "3_view_gap": ("cooking", {"study": "cooking", "target": "cooking_cross_view"}),
    "4_references": ("cooking", {"study": "cooking", "target": "cooking_captions"}),
    "5_your_own": ("cooking", {"study": "cooking"}),
}


def run_nbval(pytester, notebook):
    pytester.makeconftest((storage.PACKAGE.parent / "conftest.py").read_text())
    nbformat.write(notebook, pytester.path / "scores.ipynb")
    options = ["--nbval", "--nbval-current-env", "-p", "no:xdist"]
    return pytester.run(sys.executable, "-m", "pytest", *options)


# A saved output, the one that comes now, whether the cell is `trained`, and whether it passes.
OUTPUTS = [
    ("R@1 30.0 <Figure size 9x9>", "R@1 30.0 <Figure size 2x2>", False, True),
    ("R@1 29.9", "R@1 30.0", False, True),
    ("R@1 30.2", "R@1 30.0", False, False),
    ("1 3.66 [2.96, 4.46] 77.9", "1 3.41 [2.70, 4.11] 75.0", True, True),
    ("0.08 [-0.37, 0.50]", "-0.21 [-0.66, 0.25]", True, True),
    ("20.1 ±1.8   9.4 ±1.0", "17.0 ±3.9  11.1 ±2.5", True, True),
    # Falls to chance, each by under ten points or one of CIDEr.
    ("R@1 5.5 ±1.5", "R@1 0.4 ±0.0", True, False),
    ("R@1 9.0 [6.1, 12.2]", "R@1 0.0 [0.0, 0.0]", True, False),
    ("CIDEr 0.96 [0.85, 1.09]", "CIDEr 0.10 [0.08, 0.12]", True, False),
    ("CIDEr 0.53", "CIDEr 0.00", True, False),
    ("the oracle is above 1.0", "the oracle is below 1.0", True, False),
]


def test_nbval_forgives_rounding_and_fails_a_changed_score_or_a_fall_to_chance(pytester):
    cells = []
    for saved, actual, trained, _ in OUTPUTS:
        cell = nbformat.v4.new_code_cell(f"print({actual!r})", execution_count=1)
        cell.metadata["tags"] = ["trained"] if trained else []
        cell.outputs = [nbformat.v4.new_output("stream", text=f"{saved}\n")]
        cells.append(cell)
    outcome = run_nbval(pytester, nbformat.v4.new_notebook(cells=cells))
    failing = [n for n, (*_, passes) in enumerate(OUTPUTS) if not passes]
    outcome.assert_outcomes(passed=len(OUTPUTS) - len(failing), failed=len(failing))
    assert all(f"FAILED scores.ipynb::Cell {n}" in outcome.stdout.str() for n in failing)


def test_nbval_fails_a_lesson_whose_score_changed(pytester):
    lesson = nbformat.read(NOTEBOOKS / "lessons/1_retrieval_metrics.ipynb", 4)
    (index,) = [n for n, cell in enumerate(lesson.cells) if "noise = 0.5 *" in cell.source]
    lesson.cells = lesson.cells[: index + 1]
    lesson.cells[-1].source = lesson.cells[-1].source.replace("noise = 0.5 *", "noise = 0.51 *")
    outcome = run_nbval(pytester, lesson)
    outcome.assert_outcomes(passed=4, failed=1)
    assert "knows all, with noise" in outcome.stdout.str()


@pytest.mark.parametrize("lesson", REAL)
def test_a_lesson_takes_real_annotations_offline(shared, monkeypatch, lesson):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    directory, parameters = REAL[lesson]
    parameters = parameters | {"data": str(shared / directory)}
    if directory == "ek100":
        parameters["egovlp"] = str(shared / "egovlp")
    path = NOTEBOOKS / f"lessons/{lesson}.ipynb"
    executed = nbformat.writes(
        papermill.execute_notebook(path, None, parameters, progress_bar=False)
    )
    assert executed.count("returns nothing yet") == 2 and "Left out" not in executed
    assert ("30.6 (+0.7)" in executed) == ("egovlp" in parameters)
    assert "<td>measured" in executed and "<td>synthetic" not in executed


def test_committed_notebooks_hold_the_demos_outputs():
    for path in NOTEBOOKS.glob("*/*.ipynb"):
        cells = [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
        assert all(cell.execution_count for cell in cells), f"{path}: run `make notebooks`"
        assert any(cell.outputs for cell in cells)
        assert str(storage.PACKAGE.parent) not in path.read_text()


def run_cells(notebook, namespace, parameters, capsys):
    """Run all of a notebook in this process, and return what it prints."""
    for cell in notebook.cells:
        if cell.cell_type == "code":
            exec(cell.source, namespace)
        if "parameters" in cell.metadata.get("tags", ()):
            namespace |= parameters
    return capsys.readouterr().out


@pytest.fixture
def create_jobs(own_study, tmp_path):
    """The jobs of a study with every kind of benchmark, by name."""

    def create_jobs(models):
        ranking, captioning = ({"kind": kind, "clips": "ego"} for kind in ("ranking", "captioning"))
        benchmarks = {
            "texts": ranking | {"relevance": "same_text"},
            "graded": ranking | {"relevance": "graded", "against": "exo"},
            "across": ranking | {"relevance": "same_text", "against": "exo"},
            "choice": {"kind": "choice", "clips": "ego", "questions": "questions.csv"},
            "captions": captioning,
            "unseen": captioning | {"unseen": {"test": ["Soup"]}},
        }
        study = egokit.Study(own_study(benchmarks=benchmarks, models=dict.fromkeys(models)))
        clips = pd.read_csv(tmp_path / "ego.csv").tail(24).drop_duplicates("text")
        options = "|".join(clips.clip_id)
        questions = clips.assign(question_id=clips.index, answer=clips.clip_id, options=options)
        questions.to_csv(tmp_path / "questions.csv")
        return {job.name: job for job in plan_jobs(study, {})}

    return create_jobs


@pytest.mark.parametrize("model", ["ridge", "chance"])
def test_a_borrowed_notebook_concludes_from_one_model(create_jobs, capsys, model):
    for job in create_jobs([model]).values():
        assert f"Only “{model}” was scored" in run_cells(job.notebook, {}, job.parameters, capsys)


def test_a_notebook_run_again_follows_its_parameters_and_takes_your_matrix(create_jobs, capsys):
    job, kernel = create_jobs(["chance", "ridge"])["texts"], {}
    first = run_cells(job.notebook, kernel, job.parameters, capsys)
    assert run_cells(job.notebook, kernel, job.parameters, capsys) == first

    task = kernel["task"]
    kernel["right"] = np.equal.outer(task.queries.text.to_numpy(), task.candidates.text.to_numpy())
    for cell in job.notebook.cells:
        cell.source = cell.source.replace("my_predictions = {}", "my_predictions = {'mine': right}")
    changed = job.parameters | {"ks": [1, 3]}
    second = run_cells(job.notebook, kernel, changed, capsys)
    assert second == run_cells(job.notebook, {"right": kernel["right"]}, changed, capsys)
    assert "R@3" in second and "R@20" in first and "R@20" not in second
    assert re.search(r"\nmine +100.0", second)


def test_the_start_page_leads_to_notebooks_that_exist():
    (page,) = nbformat.read(NOTEBOOKS / "start.ipynb", 4).cells
    linked = {NOTEBOOKS / name for name in re.findall(r"\]\((.*?)\)", page.source)}
    assert all(path.is_file() for path in linked)
    assert linked >= {*NOTEBOOKS.glob("lessons/*.ipynb"), *NOTEBOOKS.glob("benchmarks/*.ipynb")}
