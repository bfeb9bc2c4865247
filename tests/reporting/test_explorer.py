import os
import re
import secrets
import subprocess
import sys

import nbformat
import numpy as np
import pandas as pd
import pytest
import yaml

import egokit
from egokit.utils import storage


def get_panels(widget):
    return [panel.value for panel in widget.children[1].children]


@pytest.mark.slow
def test_caption_explorer_follows_controls_and_disables_ineffective_ones(
    captioning_study, write_video, tmp_path
):
    for view in ("ego", "exo"):
        clips = pd.read_csv(tmp_path / f"{view}.csv").assign(pair=range(96))
        if view == "exo":
            clips["text"] = clips.text.str.replace(" the ", " <i>the ")
        clips.to_csv(tmp_path / f"{view}.csv", index=False)
    write_video(tmp_path / "ego-video9.mp4", range(0, 2000, 100))
    settings = {"captioner.train_banks": ["exo", "ego"]}
    widget = egokit.explore(egokit.Study(captioning_study, settings=settings), "mine")
    clip, shots, source, bank = widget.children[0].children
    query, references = get_panels(widget)
    assert query.count("<img") == 3 and references.count("&lt;i&gt;") == 4
    shots.value, clip.value = 2, 20
    query, references = get_panels(widget)
    assert "<img" not in query and references.count("Reference") == 2

    source.value, shots.value = "random", 8
    previous = get_panels(widget)[1]
    clip.value = 21
    assert get_panels(widget)[1] != previous and not (shots.disabled or bank.disabled)
    source.value = "paired"
    assert shots.disabled and bank.disabled
    assert get_panels(widget)[1].count("Reference") == shots.value == 1


@pytest.mark.parametrize("benchmark", ["youcook2_clip", "charades_ego", "egomcq", "egolearner_mcq"])
def test_error_explorer_sorts_by_worst_item_or_by_disagreement(demo, benchmark):
    scores = demo.evaluate(benchmark, "ridge") + demo.evaluate(benchmark, "chance")
    widget = egokit.explore(demo, benchmark, scores)
    model, other, subset, _ = widget.children[0].children
    statistic = "accuracy" if "mcq" in benchmark else "rank"
    model.value = "ridge"
    for name in subset.options:
        subset.value, other.index = name, 0
        items = scores.items[scores.items.subset == subset.value]
        values = items.pivot(index="id", columns="model", values=statistic)
        worst = values.ridge.max() if statistic == "rank" else values.ridge.min()
        assert f"<b>{statistic}</b> {worst:.3g}<" in get_panels(widget)[1]
        other.value = "chance"
        _, ridge, chance = get_panels(widget)
        first, second = (
            float(re.search(rf"{statistic}</b> ([^<]+)", p)[1]) for p in (ridge, chance)
        )
        expected = (values.ridge - values.chance).abs().max()
        assert abs(first - second) == pytest.approx(expected, rel=0.02)
        assert "candidates tie" in chance


@pytest.fixture
def real_clips_study(shared, tmp_path):
    """A study of 19 real clips, with each clip in a video file of its own."""
    directory = shared / "ek100-clips"
    study = {
        "data": str(directory),
        "clips": {"ek": {"table": "clips.csv", "videos": ".", "view": "ego"}},
        "benchmarks": {"ek": {"kind": "ranking", "clips": "ek", "relevance": "same_text"}},
    }
    (path := tmp_path / "ek.yaml").write_text(yaml.safe_dump(study))
    return path


@pytest.mark.slow
def test_error_explorer_shows_frames_of_queries_and_candidates(real_clips_study):
    study = egokit.Study(real_clips_study)
    task = study.benchmark("ek")
    matrix = np.random.default_rng(0).random((len(task), len(task.candidates)))
    widget = egokit.explore(study, "ek", study.score("ek", matrix, "random"))
    assert [panel.count("<img") for panel in get_panels(widget)] == [3, 0]
    widget.children[0].children[2].value = "t2v"
    assert [panel.count("<img") for panel in get_panels(widget)] == [3, 15]


@pytest.fixture
def lab(tmp_path):
    """The address of a loopback JupyterLab server for `tmp_path`, and its token."""
    token = secrets.token_hex()
    options = [
        "--no-browser",
        "--allow-root",
        "--ip=127.0.0.1",
        "--port=0",
        "--LabApp.news_url=None",
        "--LabApp.extension_manager=readonly",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    ]
    variables = [f"JUPYTER_{name}_DIR" for name in ("CONFIG", "DATA", "RUNTIME")]
    env = (
        os.environ | dict.fromkeys(variables, str(tmp_path / ".jupyter")) | {"JUPYTER_TOKEN": token}
    )
    command = [sys.executable, "-m", "jupyterlab", *options]
    with subprocess.Popen(
        command, cwd=tmp_path, env=env, stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            addresses = (re.search(r"http://127.0.0.1:\d+/lab", line) for line in server.stderr)
            yield next(filter(None, addresses))[0], token
        finally:
            server.terminate()
            server.communicate()


@pytest.mark.slow
def test_explorer_is_usable_in_narrow_jupyterlab(page, lab, captioning_study, tmp_path):
    notebook = nbformat.read(storage.get_package_data("notebooks") / "method/explorer.ipynb", 4)
    notebook.metadata.pop("widgets", None)
    notebook.cells[1].source += f"\nstudy, target = {str(captioning_study)!r}, 'mine'"
    notebook.cells[2].outputs = []
    nbformat.write(notebook, tmp_path / "explorer.ipynb")

    address, token = lab
    page.set_viewport_size({"width": 900, "height": 900})
    page.goto(f"{address}/tree/explorer.ipynb?token={token}")
    page.get_by_text("| Idle").wait_for()
    page.get_by_role("menuitem", name="Run", exact=True).click()
    page.get_by_text("Run All Cells", exact=True).click()
    page.get_by_text("Reference 4").wait_for()
    page.screenshot(path=tmp_path / "explorer.png")
    assert page.locator(".slider-container").bounding_box()["width"] > 80
    page.get_by_role("combobox", name="References").select_option("none")
    page.get_by_text("Reference 4").wait_for(state="detached")
    assert page.get_by_text("Ground truth", exact=True).is_visible()
    assert page.get_by_role("combobox", name="Bank").is_disabled()
    assert page.locator(".slider[disabled]").count() == 1
