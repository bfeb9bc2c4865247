"""The figures that several notebooks draw."""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from textwrap import fill
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, ScalarFormatter

from egokit.benchmarks.scores import SCORE_COLUMNS, filter_by_labels
from egokit.io.text import read_json
from egokit.metrics.intervals import estimate_mean
from egokit.metrics.ranking import compute_recall
from egokit.models import checkpoints
from egokit.reporting.differences import get_item_values
from egokit.reporting.formatting import (
    SUBSET_TITLES,
    UNSCALED_FORMATS,
    Column,
    format_benchmark,
    format_number,
    get_scale,
)

__all__ = [
    "against",
    "by_slice",
    "diagram",
    "learning_curves",
    "legend",
    "palette",
    "panels",
    "protocol_bars",
    "recall_curves",
    "score_bars",
    "styles",
    "view_gap",
]

MARKERS = "osD^vP*X<>"
ORIGINS = {"synthetic": "Synthetic data: not comparable with the paper", "measured": "Measured"}
DEFAULT_LABEL = re.compile(r"(_child\d+|_container\d+|_nolegend_)?")  # Of an unlabelled artist.
CHARACTER_INCHES = 0.072


def use_theme() -> None:
    parameters = {
        "figure.constrained_layout.use": True,
        "figure.dpi": 90,
        "grid.color": "0.92",
        "axes.spines.top": False,
        "axes.spines.right": False,
        "legend.frameon": False,
        "pdf.fonttype": 42,  # Publishers reject Type 3 fonts.
        "text.parse_math": False,  # Dollar signs in a caption are literal.
    }
    sns.set_theme("paper", "whitegrid", "colorblind", font="DejaVu Sans", rc=parameters)


def _fit_labels(figure: Figure) -> Figure:
    """Widen a figure until its longest tick label leaves enough space for the panels."""
    for axis in figure.axes[:1]:
        label_length = max((len(label.get_text()) for label in axis.get_yticklabels()), default=0)
        grid = axis.get_gridspec()
        panel_inches = max(4.2, 1.7 * (grid.ncols if grid else 1)) + 2 * len(figure.legends)
        required_inches = panel_inches + CHARACTER_INCHES * label_length
        figure.set_figwidth(max(figure.get_figwidth(), required_inches))
    return figure


def finalize_figure(figure: Figure, origin: str) -> Figure:
    """Label a figure with its origin, and close it so that Jupyter does not display it twice."""
    figure.supxlabel(ORIGINS.get(origin, origin), x=0.99, ha="right", fontsize=6.5, color="0.45")
    plt.close(figure)
    return _fit_labels(figure)


def _format_axis_label(metric: str, subset: str = "all") -> str:
    unit = "" if metric in UNSCALED_FORMATS else " (%)"
    return f"{SUBSET_TITLES.get(subset, subset)}\n{metric}{unit}".strip()


def styles(names: Sequence[object]) -> dict[object, dict]:
    """Assign a colour and a marker to each name, in order of appearance. `chance` is grey.

    Args:
        names: Model names or other labels, possibly repeated.

    Returns:
        For each name, the keywords `color` and `marker` for matplotlib.
    """
    others = [name for name in dict.fromkeys(names) if name != "chance"]
    colors = [sns.color_palette("colorblind")[index] for index in (0, 1, 2, 3, 4, 9, 5, 8, 6)]
    style_by_name = {
        name: {"color": colors[index % len(colors)], "marker": MARKERS[index % len(MARKERS)]}
        for index, name in enumerate(others)
    }
    return style_by_name | {"chance": {"color": "0.55", "marker": "x"}}


def palette(names: Sequence[object]) -> dict[object, object]:
    """Return the colours of `styles`.

    Args:
        names: Model names or other labels, possibly repeated.

    Returns:
        A mapping for seaborn's `palette`.
    """
    return {name: style["color"] for name, style in styles(names).items()}


def panels(count: int, height: float = 2.7, **options: bool) -> tuple[Figure, np.ndarray]:
    """Create a figure with empty axes, at most four in a row.

    Args:
        count: The number of axes.
        height: The height of a row, in inches.
        **options: `sharex` or `sharey`, for `matplotlib.pyplot.subplots`.

    Returns:
        The figure, and a flat array of its axes.
    """
    row_count = math.ceil(count / 4)
    column_count = math.ceil(count / row_count)
    size = (2.4 + min(2.3 * max(column_count, 1.4), 7), height * row_count)
    figure = plt.figure(figsize=size, layout="constrained")  # A script does not set the theme.
    axes = figure.subplots(row_count, column_count, squeeze=False, **options).ravel()  # type: ignore[call-overload]
    for unused in axes[count:]:
        unused.remove()
    return figure, axes[:count]


def legend(figure: Figure, title: str | None = None) -> Figure:
    """Replace the legends of a figure's axes by one legend to their right.

    Args:
        figure: A figure with labelled artists.
        title: The legend's title.

    Returns:
        The same figure.
    """
    handles = {}
    for axis in figure.axes:
        # `get_legend_handles_labels` would omit a name that starts with an underscore.
        artists: list[Any] = [*axis.lines, *axis.patches, *axis.collections, *axis.containers]
        for artist in artists:
            if not DEFAULT_LABEL.fullmatch(label := str(artist.get_label() or "")):
                handles[fill(label, 26)] = artist
        if axis_legend := axis.get_legend():
            axis_legend.remove()
    figure.legend(handles.values(), handles, loc="outside right center", title=title)
    return figure


def _get_error_bars(rows: pd.DataFrame, scale: float) -> np.ndarray:
    lengths = np.array([rows.value - rows.ci_low, rows.ci_high - rows.value], float)
    return np.nan_to_num(lengths).clip(0) * scale


def _select_score(results: pd.DataFrame, column: Column) -> pd.DataFrame:
    return filter_by_labels(results, dict(zip(SCORE_COLUMNS[-len(column) :], column, strict=True)))


def score_bars(results: pd.DataFrame, scores: Sequence[Column], by: str = "model") -> Figure:
    """Draw a panel of bars with 95% intervals for each score.

    Args:
        results: Rows of `Scores.summary`.
        scores: The panels, each as ([benchmark,] subset, metric).
        by: The label that identifies a bar.

    Returns:
        The figure.
    """
    names = list(results[by].unique())
    colors = palette(names)
    figure, axes = panels(len(scores), 0.95 + 0.28 * len(names), sharey=True)
    for axis, column in zip(axes, scores, strict=True):
        rows, metric = _select_score(results, column), column[-1]
        positions, values = rows[by].map(names.index), rows.value * get_scale(metric)
        errors = _get_error_bars(rows, get_scale(metric))
        bar_colors = [colors[name] for name in rows[by]]
        axis.barh(positions, values, 0.68, xerr=errors, color=bar_colors, error_kw={"lw": 1})
        for position, end, value in zip(positions, values + errors[1], rows.value, strict=True):
            label = f" {format_number(value, metric)}"
            axis.text(np.nan_to_num(end), position, label, va="center", fontsize=7.5)
        title = format_benchmark(column[0]) if len(column) > 2 else ""
        axis.set(xlabel=_format_axis_label(metric, column[-2]), title=title)
        axis.set_yticks(range(len(names)), names)
        axis.set_ylim(len(names) - 0.4, -0.6)
        axis.margins(x=0.2)
        if metric not in UNSCALED_FORMATS:
            low, high = axis.get_xlim()  # The margin for the labels may extend past 100%.
            axis.set_xticks([tick for tick in axis.get_xticks() if low <= tick <= min(100, high)])
        axis.grid(False, axis="y")
    return _fit_labels(figure)


def _draw_lines(
    axis: Axes, rows: pd.DataFrame, x: str, hue: str, scale: float, names: Sequence[object]
) -> None:
    """Draw a line and an interval band for each value of `hue`, styled by its index in `names`."""
    style_by_name = styles(names)
    for name, line in rows.groupby(hue, sort=False):
        style = style_by_name[name]
        axis.plot(line[x], line.value * scale, label=name, markersize=4, **style)
        band = (line.ci_low * scale, line.ci_high * scale)
        axis.fill_between(line[x], *band, color=style["color"], alpha=0.15, linewidth=0)


def recall_curves(items: pd.DataFrame, ks: Sequence[int]) -> Figure:
    """Draw recall against K for each model, with 95% intervals over the queries' videos.

    Args:
        items: `scores.items` of a ranking benchmark.
        ks: The values of K.

    Returns:
        The figure.
    """
    directions = items.dropna(subset="rank").groupby("subset", sort=False)
    figure, axes = panels(len(directions), sharey=True)
    for axis, (direction, queries) in zip(axes, directions, strict=True):
        rows = [
            {"model": model, "K": k}
            | estimate_mean(compute_recall(ranks, k), ranks.group).summarize()
            for model, ranks in queries.groupby("model", sort=False)
            for k in sorted(ks)
        ]
        _draw_lines(axis, pd.DataFrame(rows), "K", "model", 100, items.model)
        axis.set(
            xscale="log", xlabel="K", title=SUBSET_TITLES[direction], ylim=(-2, 102), xticks=ks
        )
        axis.xaxis.set_major_formatter(ScalarFormatter())
        axis.minorticks_off()
    axes[0].set_ylabel("recall at K (%)")
    return legend(figure)


def _categorize(values: pd.Series, max_count: int) -> pd.Series:
    """Return quartile ranges of a number, or the most frequent values of a label, in order."""
    if not pd.api.types.is_numeric_dtype(values):
        frequent = values.value_counts().index[:max_count]
        return values.where(values.isin(frequent)).astype(pd.CategoricalDtype(frequent))
    if values.nunique() <= 4:
        quartiles = values.rank(method="dense")
    else:
        quartiles = np.ceil(4 * values.rank(pct=True))
    bins = values.groupby(quartiles, dropna=False)
    low, high = (bins.transform(end).round(1).map("{:g}".format) for end in ("min", "max"))
    names = low.where(low == high, low + " to " + high)
    return names.astype(pd.CategoricalDtype(names[values.sort_values().index].unique()))


def by_slice(
    items: pd.DataFrame, metric: str, columns: Mapping[str, str], max_count: int = 10
) -> Figure:
    """Draw means by value or quartile of some columns, with 95% intervals over the queries' videos.

    Args:
        items: Rows of `scores.items`.
        metric: A per-item metric, such as "accuracy", "CIDEr" or "R@5".
        columns: The title of each column to slice by. A constant column is skipped.
        max_count: The maximum number of values of a non-numeric column, the most frequent first.

    Returns:
        The figure, with a panel for each column.
    """
    titles = {c: title for c, title in columns.items() if c in items and items[c].nunique() > 1}
    titles = titles or {"group": "video"}
    items = items.reset_index(drop=True)
    items = items.assign(value=get_item_values(items, metric)).dropna(subset="value")
    categories = {column: _categorize(items[column], max_count) for column in titles}
    style_by_model, models = styles(items.model), list(items.model.unique())
    row_count = max(len(values.cat.categories) for values in categories.values())
    figure, axes = panels(len(titles), 1.3 + (0.12 + 0.045 * len(models)) * row_count, sharex=True)
    figure.set_figwidth(2.4 + 3.2 * len(titles))
    for axis, (column, values) in zip(axes, categories.items(), strict=True):
        for index, model in enumerate(models):
            slices = items[(items.model == model) & values.notna()].groupby(values.cat.codes)
            rows = pd.DataFrame(estimate_mean(s.value, s.group).summarize() for _, s in slices)
            offset = (index - (len(models) - 1) / 2) * 0.7 / len(models)
            points = (rows.value * get_scale(metric), np.array(list(slices.groups)) + offset)
            style = {"linestyle": "none", "markersize": 4, "elinewidth": 0.8, "label": model}
            errors = _get_error_bars(rows, get_scale(metric))
            axis.errorbar(*points, xerr=errors, **style, **style_by_model[model])
        names = values.cat.categories
        for position in range(1, len(names), 2):
            axis.axhspan(position - 0.5, position + 0.5, color="0.96", zorder=0)
        axis.set_yticks(range(len(names)), [str(name)[:32] for name in names])
        axis.set_ylim(len(names) - 0.5, -0.5)
        axis.set(xlabel=_format_axis_label(metric), title=f"by {titles[column]}")
        axis.grid(False, axis="y")
    return legend(figure)


def protocol_bars(results: pd.DataFrame, metric: str = "CIDEr") -> Figure:
    """Draw the scores of the same captions under each protocol, with and without tags.

    Args:
        results: Rows of `scores.summary(every_protocol=True)`.
        metric: The caption metric.

    Returns:
        The figure, with a panel for each protocol.
    """
    rows = results[results.metric == metric]
    has_tags = (rows.tags == "removed").any()
    protocols = rows.protocol + (", tags " + rows.tags if has_tags else "")
    columns = [(name, "all", metric) for name in protocols.unique()]
    figure = score_bars(rows.assign(benchmark=protocols), columns)
    limit = max(axis.get_xlim()[1] for axis in figure.axes)
    for axis in figure.axes:
        axis.set_xlim(0, limit)
    return figure


def against(
    results: pd.DataFrame, scores: Sequence[Column], x: str, hue: str, label: str
) -> Figure:
    """Draw scores against a numeric setting, whose values are evenly spaced on the axis.

    Args:
        results: Rows of `Scores.summary`.
        scores: The panels, each as (benchmark, subset, metric).
        x: The setting's column.
        hue: The label that identifies a line.
        label: The title of the x axis.

    Returns:
        The figure.
    """
    figure, axes = panels(len(scores), 2.5)
    ticks = sorted(results[x].dropna().unique())
    for axis, (benchmark, subset, metric) in zip(axes, scores, strict=True):
        rows = _select_score(results, (benchmark, subset, metric)).sort_values(x, kind="stable")
        rows = rows.assign(**{x: rows[x].map(ticks.index)})
        _draw_lines(axis, rows, x, hue, get_scale(metric), results[hue])
        y_label = _format_axis_label(metric, subset)
        axis.set(title=format_benchmark(benchmark), xlabel=label, ylabel=y_label)
        axis.set_xticks(range(len(ticks)), [f"{tick:g}" for tick in ticks])
    return legend(figure) if results[hue].nunique() > 1 else figure


def diagram(boxes: Mapping[str, tuple[float, float]], arrows: Sequence[tuple[int, int]]) -> Figure:
    """Draw a block diagram.

    Args:
        boxes: The (column, row) of each text. A box whose text contains "frozen" is grey.
        arrows: Pairs of indices into `boxes`.

    Returns:
        The figure.
    """
    column_count, row_count = np.max(list(boxes.values()), 0) + 1
    figure, axis = plt.subplots(
        figsize=(1.75 * column_count, 0.8 * row_count + 0.2), layout="constrained"
    )
    axis.set(xlim=(-0.5, column_count - 0.5), ylim=(row_count - 0.5, -0.5))
    axis.set_axis_off()
    artists = []
    for text, (x, y) in boxes.items():
        color = "0.92" if "frozen" in text else "#dcecf7"
        box = {"boxstyle": "round,pad=0.5", "facecolor": color, "edgecolor": "0.45"}
        artists.append(axis.text(x, y, text, ha="center", va="center", fontsize=8.5, bbox=box))
    for start_index, end_index in arrows:
        start, end = artists[start_index], artists[end_index]
        patches = {"patchA": start.get_bbox_patch(), "patchB": end.get_bbox_patch()}
        arrow = {"arrowstyle": "-|>", "color": "0.3", **patches}
        axis.annotate("", end.get_position(), start.get_position(), arrowprops=arrow, zorder=4)
    return figure


def learning_curves(directories: Mapping[str, Path], validation: str) -> Figure:
    """Draw the training loss and the validation score of models, and mark the best epoch.

    Args:
        directories: The directory of each trained model, by name.
        validation: The name of the validation score.

    Returns:
        The figure.
    """
    figure, (loss_axis, score_axis) = panels(2)
    style_by_name = styles(list(directories))
    for name, directory in directories.items():
        history, style = read_json(directory / checkpoints.HISTORY), style_by_name[name]
        epoch_count = len(history["scores"])
        losses, scores = (
            pd.Series(values, np.linspace(0, epoch_count, len(values) + 1)[1:])
            for values in (history["losses"], history["scores"])
        )
        smoothed = losses.rolling(1 + len(losses) // 50).mean()
        loss_axis.plot(smoothed, color=style["color"], linewidth=1)
        score_axis.plot(scores, color=style["color"], label=name, linewidth=1)
        if epoch_count:
            score_axis.plot(scores.idxmax(), scores.max(), **style)
    loss_axis.set(xlabel="epoch", ylabel="training loss")
    score_axis.set(xlabel="epoch", ylabel=f"validation\n{validation}")
    for axis in (loss_axis, score_axis):
        axis.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    return legend(figure)


def view_gap(stages: Mapping[str, tuple[np.ndarray, np.ndarray]]) -> Figure:
    """Draw paired ego and exo embeddings in two principal components, and their similarities.

    Args:
        stages: For each title, the unit vectors of ego clips and of their exo partners, row by row.

    Returns:
        The figure, with a column for each stage.
    """
    figure, axes = plt.subplots(
        2, len(stages), figsize=(7.6, 5), height_ratios=[3, 2], layout="constrained"
    )
    style_by_name, bins = styles(["ego", "exo", "partners"]), np.linspace(-1, 1, 41)
    for (top, bottom), (stage, (ego, exo)) in zip(axes.T, stages.items(), strict=True):
        embeddings = np.concatenate([ego, exo])
        components = np.linalg.svd(embeddings - embeddings.mean(0), full_matrices=False)[2][:2]
        points = {"ego": components @ ego.T, "exo": components @ exo.T}
        segments = np.stack(list(points.values()), 1)[:, :, :30]
        top.plot(*segments, color="0.75", linewidth=0.6, zorder=1)
        for view, (x, y) in points.items():
            style = style_by_name[view]
            top.scatter(x, y, s=9, alpha=0.7, linewidths=0, label=view, zorder=2, **style)
        top.set(title=stage, xlabel="first component", ylabel="second component")
        top.set(xticks=[], yticks=[])
        style = {"bins": bins, "stat": "percent", "element": "step", "ax": bottom}
        sns.histplot((ego @ exo.T).ravel(), color="0.55", label="any two clips", **style)
        color = style_by_name["partners"]["color"]
        sns.histplot((ego * exo).sum(1), color=color, label="partners", **style)
        bottom.set(xlabel="cosine between an ego and an exo clip", ylabel="pairs (%)")
    return legend(figure)
