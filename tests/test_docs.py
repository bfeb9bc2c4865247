"""The manual's commands, run as a reader would, on the miniature release and the real clips."""

import inspect
import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import numpy as np
import pandas as pd
import pytest
from huggingface_hub import hf_hub_download

import egokit
from egokit.datasets.manifests import resolve_manifests
from egokit.evaluation import registry
from egokit.io.data_root import DataRoot
from egokit.utils import storage

ROOT = storage.PACKAGE.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
# A block of Python, and its output if a block of text follows at once.
EXAMPLE = r"```python\n(.*?)```(?:\n\n```text\n(.*?)```)?"
TINY = "{text: null, width: 8, heads: 2, layers: 0, epochs: 1, by_scenario: false}"
SMALL = f"--set 'retriever={TINY}' --set seeds=[0] --set refiner=null"
ONE = "--set 'models={chance: null, ridge: null}' --only"
# Added to the commands that would take minutes, by the first pattern that they match.
SHORTENING_OPTIONS = {
    "run cooking.*cluster": f"--set cluster.scheduler=local --set cluster.gpus=0 {ONE} cooking_exo",
    "run cooking.*table2": f"{SMALL} --set human=false --set soft=false",
    "run cooking": f"{ONE} cooking_ego",
    "run paper": "--only ek100_mir",
    "run$|demo.yaml": f"{ONE} youcook2_clip",
    "--model my-captioner": "--set retriever=ridge --set shots=1",
    "train .* cooking": f"{SMALL} --set 'captioner={{language_model: null, width: 8, epochs: 0}}'",
}
# What the miniature cannot serve. These run as far as saying so.
EXPECTED_ERRORS = {
    "data check": "is not ready",
    "train retriever paper": "egokit data fetch training",
    "evaluate ek100_mir --model google": "The model reads features",
    "evaluate ego4d_cooking": "reads videos, and there are none",
}
READS_A_RUN = "egokit (compare|table|verify|run runs/)"


def list_commands():
    """Return the manual's distinct commands, with those that read a run's outputs last."""
    commands = []
    for page in PAGES:
        text = page.read_text().replace("\\\n", " ")
        for language, block in re.findall("```(sh|console)\n(.*?)```", text, re.S):
            prompt = r"\$ " if language == "console" else ""
            pattern = rf"^{prompt}((?:egokit|papermill|accelerate) .*?)(?: +#.*)?$"
            commands += re.findall(pattern, block, re.M)
    return sorted(dict.fromkeys(commands), key=lambda c: bool(re.match(READS_A_RUN, c)))


def get_first_match(table, command):
    return next((value for pattern, value in table.items() if re.search(pattern, command)), "")


@pytest.fixture
def workspace(shared, own_study, tmp_path):
    """The files that the manual speaks of."""
    own_study(data=".", clips={"ego": {"table": "own.csv", "features": "own.npy"}})
    for suffix in ("csv", "npy"):
        (tmp_path / f"ego.{suffix}").rename(tmp_path / f"own.{suffix}")
    data = shutil.copytree(shared / "release-mini", tmp_path / "data")
    for path in [*shared.glob("cooking/*"), *shared.glob("ek100/*")]:
        if "retrieval_test" not in path.name:
            shutil.copy(path, data)
    tokenizer = hf_hub_download("microsoft/xclip-base-patch32", "tokenizer.json")
    (data / "xclip-base-patch32").mkdir()
    shutil.copy(tokenizer, data / "xclip-base-patch32")
    required_files = [
        f
        for n in ("ek100_mir", "retriever")
        for m in resolve_manifests(n).values()
        for f in m.files
    ]
    assert all(
        DataRoot(data).find_all(file.unpacked) for file in required_files
    )  # So nothing is fetched.
    np.save(tmp_path / "similarity.npy", scores := np.load(next(data.rglob("*similarity.npy"))))
    np.save(tmp_path / "baseline.npy", scores[::-1])
    for name, texts in {"predictions": ["a cat", "a dog"], "references": ["a cat", "no"]}.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(dict(enumerate(texts))))
    (tmp_path / "how-to-videos").mkdir()
    shutil.copy(shared / "videos/test5199_exo1.mp4", tmp_path / "how-to-videos/a.mp4")
    (tmp_path / "how-to-videos/a.srt").write_text("1\n00:00:00,000 --> 00:00:01,000\nopen it\n")
    shutil.copy(shared / "videos/test5199_ego.mp4", tmp_path / "my-clip.mp4")
    (tmp_path / "videos").symlink_to(tmp_path / "how-to-videos")
    for page in PAGES:
        for name, text in re.findall(r'```\w+ title="(.*?)"\n(.*?)```', page.read_text(), re.S):
            (tmp_path / name).write_text(text)
    (tmp_path / "notebooks").symlink_to(ROOT / "notebooks")
    return tmp_path


@pytest.mark.slow
@pytest.mark.network
def test_every_command_runs(workspace):
    commands = list_commands()
    assert len(commands) > 25
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    for command in commands:
        words = shlex.split(f"{command} {get_first_match(SHORTENING_OPTIONS, command)}")
        process = subprocess.run(
            words, cwd=workspace, env=os.environ | {"PATH": path}, capture_output=True, text=True
        )
        assert bool(process.returncode) == bool(get_first_match(EXPECTED_ERRORS, command)), (
            command,
            process.stderr,
        )
        assert get_first_match(EXPECTED_ERRORS, command) in process.stderr, (
            command,
            process.stderr,
        )
    assert (workspace / "table.tex").exists() and (workspace / "runs/edited/report.html").exists()


@pytest.mark.slow
@pytest.mark.network
def test_every_python_example_runs_and_prints_what_is_shown(workspace, monkeypatch, capsys):
    monkeypatch.chdir(workspace)
    monkeypatch.setattr(registry, "MODEL_CLASSES", list(registry.MODEL_CLASSES))
    namespace, output_count = {}, 0
    for page in PAGES:
        for code, expected_output in re.findall(EXAMPLE, page.read_text(), re.S):
            exec(code, namespace)
            printed = " ".join(capsys.readouterr().out.split())
            for line in expected_output.splitlines():
                assert " ".join(line.split()) in printed, (page, line)
            output_count += bool(expected_output)
    assert output_count > 5


@pytest.mark.slow
def test_development_examples_run(own_study, monkeypatch):
    page = (ROOT / "docs/development.md").read_text()
    model, study, notebook = re.findall("```(?:python|yaml|ipython)\n(.*?)```", page, re.S)
    assert all(len(example.splitlines()) < 20 for example in (model, study, notebook))
    monkeypatch.chdir(own_study().parent)
    Path("mine.yaml").write_text(study)
    monkeypatch.setattr(registry, "MODEL_CLASSES", list(registry.MODEL_CLASSES))
    exec(model, {"__name__": __name__})
    assert egokit.Study("mine.yaml").evaluate("my_steps").results.value[0] > 0.8
    cells = [nbformat.v4.new_code_cell(cell) for cell in notebook.split("# %%\n")]
    cells[0].metadata["tags"] = ["parameters"]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), "more_samples.ipynb")
    assert "By samples" in egokit.run("mine.yaml", only=["more_samples"]).read_text()
    assert set(pd.read_csv("runs/mine/results.csv").samples) == {1, 2}


def test_api_reference_is_current_and_documents_every_name_and_parameter():
    generator = runpy.run_path(ROOT / "scripts/generate_api.py")
    assert generator["render_page"]() == (ROOT / "docs/api.md").read_text(), "Run `make api`."
    members = {name: member for _, name, member in generator["iter_public_members"]()}
    assert members.keys() >= set(egokit.__all__)
    for name, member in members.items():
        if inspect.isfunction(member):
            for parameter in inspect.signature(member).parameters.keys() - {"self"}:
                assert re.search(rf"\b{parameter}\b.*:", member.__doc__), (name, parameter)


def test_the_notebooks_import_only_what_the_manual_documents():
    for path in ROOT.glob("notebooks/*/*.ipynb"):
        source = "\n".join(cell.source for cell in nbformat.read(path, 4).cells)
        assert not re.search(r"(from|import) egokit\.", source), path


def test_links_resolve():
    for page in PAGES:
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), (page, name)
            if anchor:
                headings = re.findall("^#+ (.*)", target.read_text().lower(), re.M)
                slugs = [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]
                assert anchor in slugs, (page, name, anchor)
