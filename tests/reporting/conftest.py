import json
import shutil

import nbformat
import numpy as np
import pandas as pd
import pytest

import egokit
from egokit.metrics.intervals import estimate_mean
from egokit.utils import storage

OFFLINE_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


@pytest.fixture
def page():
    """A page of headless Chromium, with visible scroll bars."""
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on the PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=chromium, args=OFFLINE_FLAGS, ignore_default_args=["--hide-scrollbars"]
        )
        tab = browser.new_page()
        tab.set_default_timeout(120_000)
        yield tab
        browser.close()


@pytest.fixture(scope="session")
def make_scores():
    """Build one model's scores from a (videos, metrics) array. The metrics are m0, m1, ..."""

    def make(values, model, seed=None, settings=None, **columns):
        values = np.asarray(values, float).reshape(len(values), -1)
        estimates = tuple(estimate_mean(column, np.arange(len(values))) for column in values.T)
        results = pd.DataFrame(estimate.summarize() for estimate in estimates).assign(
            benchmark="bench",
            subset="all",
            metric=[f"m{index}" for index in range(len(estimates))],
            n=len(values),
            signature="data:0|v:1",
            protocol="",
            tags="",
            origin="measured",
            note="",
            interval="jackknife",
            result_id=f"{model}-{seed}-{values.sum()}",
            model=model,
            seed=seed,
            settings=json.dumps(settings or {}),
        )
        return egokit.Scores(results.assign(**columns), pd.DataFrame(), estimates)

    return make


@pytest.fixture
def run_notebook(capsys):
    """Execute a packaged notebook in this process. Returns its namespace and printed output."""

    def run(name, **parameters):
        namespace = {}
        path = storage.get_package_data("notebooks") / f"{name}.ipynb"
        for cell in nbformat.read(path, 4).cells:
            if cell.cell_type == "code":
                exec(cell.source, namespace)
            if "parameters" in cell.metadata.get("tags", ()):
                namespace |= parameters
        return namespace, capsys.readouterr().out

    return run


@pytest.fixture
def captioning_study(own_study):
    """The path of a study with the captioning benchmark `mine` and a tiny captioner."""
    captioner = {"language_model": None, "width": 8, "resampler_layers": 1, "queries": 2}
    return own_study(
        benchmarks={"mine": {"kind": "captioning", "clips": "ego", "against": "exo"}},
        captioner=captioner | {"epochs": 1, "max_tokens": 4},
    )
