"""Figures that a script draws, without the theme that a notebook sets."""

import matplotlib.pyplot as plt
import pandas as pd
import pytest

from egokit import plots

COLUMNS = [("cooking_ego", "v2t", "R@1")]
RESULTS = pd.DataFrame(
    {
        "model": ["InfoNCE", "compute_focal_loss"] * 2,
        "epochs": [1, 1, 2, 2],
        "benchmark": "cooking_ego",
        "subset": "v2t",
        "metric": "R@1",
        "value": 0.2,
        "ci_low": 0.1,
        "ci_high": 0.3,
    }
)


@pytest.mark.parametrize(
    "draw_figure",
    [
        lambda: plots.score_bars(RESULTS[:2], COLUMNS),
        lambda: plots.against(RESULTS, COLUMNS, "epochs", "model", "epochs"),
    ],
    ids=["score_bars", "against"],
)
def test_labels_fit_inside_figure_with_default_matplotlib_settings(draw_figure):
    with plt.style.context("default"):
        figure = draw_figure()
        figure.draw_without_rendering()
        content, bounds = figure.get_tightbbox(), figure.bbox_inches
    plt.close(figure)
    assert (content.min >= bounds.min).all() and (content.max <= bounds.max).all()
