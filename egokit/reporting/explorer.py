"""JupyterLab widgets that show one item of a benchmark at a time, with its frames."""

import base64
import io
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from html import escape
from typing import Protocol, cast

import ipywidgets as widgets
import pandas as pd
from PIL import Image

from egokit.benchmarks.base import Benchmark
from egokit.benchmarks.captioning import Captioning
from egokit.benchmarks.matching import Matching
from egokit.benchmarks.scores import Scores
from egokit.evaluation.captioners.base import RetrievalAugmentedCaptioner
from egokit.evaluation.predict import predict
from egokit.io.data_root import DataRoot
from egokit.io.video import Videos
from egokit.models.base import Model
from egokit.reporting.differences import compare_items, get_item_statistic, rank_models
from egokit.utils.errors import SKIPPABLE_ERRORS, InputError

REFERENCE_SOURCES = ["retrieved", "diverse", "random", "oracle", "paired", "released", "none"]
MAX_ITEM_COUNT = 2000  # In the drop-down list.
NO_MODEL = "(none: worst first)"


class ExploredStudy(Protocol):
    @property
    def root(self) -> DataRoot: ...
    def benchmark(self, name: str) -> Benchmark: ...
    def model(
        self, name: object, benchmark: str, seed: None = None, **settings: object
    ) -> Model: ...
    def evaluate(self, benchmarks: str) -> Scores: ...


def _render_frames(videos: Videos, clip: pd.Series | None) -> str:
    """Return three frames of a clip as HTML, or nothing if its video is not on disk."""
    if clip is None or clip.video_id not in videos:
        return ""
    span = clip.filter(["start", "end"]).dropna()
    images = []
    for frame in videos[clip.video_id].sample_frames(3, **span, clamp=True):
        (image := Image.fromarray(frame)).thumbnail((240, 135))
        image.save(buffer := io.BytesIO(), "JPEG")
        data = base64.b64encode(buffer.getvalue()).decode()
        images.append(
            f'<img style="width:32%;max-width:160px" src="data:image/jpeg;base64,{data}">'
        )
    return " ".join(images) + "<br>"


def _render_card(videos: Videos, clip: pd.Series | None, fields: Mapping[str, object]) -> str:
    text = "<br>".join(f"<b>{escape(name)}</b> {escape(str(v))}" for name, v in fields.items())
    frames = _render_frames(videos, clip)
    return f'<div style="line-height:1.5;margin-bottom:.8em">{frames}{text}</div>'


def _assemble_widget(
    controls: list[widgets.Widget], render: Callable[[], list[str]]
) -> widgets.VBox:
    """Put the controls above a row of HTML panels, which `render` fills after every change."""
    panels = widgets.HBox()

    def update_panels(_: object = None) -> None:
        try:
            contents = render()
        except InputError as error:
            contents = [escape(str(error))]
        previous = panels.children
        layout = {"flex": "1 1 0", "min_width": "0"}
        panels.children = [widgets.HTML(content, layout=layout) for content in contents]
        for panel in previous:
            panel.close()

    for control in controls:
        control.observe(update_panels, "value")
    update_panels()
    toolbar = widgets.Box(controls, layout={"flex_flow": "row wrap"})
    return widgets.VBox([toolbar, panels.add_class("mathjax_ignore")])


def _explore_captions(study: ExploredStudy, task: Captioning, videos: Videos) -> widgets.VBox:
    defaults = dict(study.model("captioner", task.name).settings)
    sources = []
    for name in REFERENCE_SOURCES:
        with suppress(*SKIPPABLE_ERRORS):
            study.model("captioner", task.name, shots=1, references=name).validate()
            sources.append(name)
    items = task.items.head(MAX_ITEM_COUNT)
    options = list(zip(items.clip_id + ": " + items.text, items.index, strict=True))
    clip = widgets.Dropdown(options=options, description="Clip")
    shots = widgets.IntSlider(defaults["shots"], 0, 8, description="K", continuous_update=False)
    source = widgets.Dropdown(options=sources, description="References")
    bank = widgets.Dropdown(options=defaults["train_banks"], description="Bank")
    load_captioner = cache(
        lambda **settings: study.model("captioner", task.name, **settings).load()
    )

    def render_panels() -> list[str]:
        if source.value == "paired":  # One partner, which is always an exo clip.
            shots.value = 1
        uses_bank = source.value not in ("none", "paired", "released")
        shots.disabled, source.disabled = source.value in ("none", "paired"), shots.value == 0
        bank.disabled = not (uses_bank and shots.value and len(bank.options) > 1)
        captioner = load_captioner(shots=shots.value, references=source.value, bank=bank.value)
        query = items.loc[clip.value]
        one_clip = task.keep({query.clip_id})
        (caption,) = cast(list[str], predict(captioner, one_clip).answers)
        fields = {"Caption": caption, "Ground truth": query.text, "Origin": task.origin}
        cards = []
        if isinstance(captioner, RetrievalAugmentedCaptioner) and captioner.finder:
            references = captioner.finder.references(one_clip.clips).get_clips(0)
            for number, (_, reference) in enumerate(references.iterrows(), 1):
                cards.append(
                    _render_card(videos, reference, {f"Reference {number}": reference.text})
                )
        return [_render_card(videos, query, fields), "".join(cards)]

    return _assemble_widget([clip, shots, source, bank], render_panels)


def _explore_errors(task: Matching, scores: Scores, videos: Videos) -> widgets.VBox:
    models = list(rank_models(scores, (task.name, *task.headline[0])).model.unique())
    items = scores.items[scores.items.benchmark == task.name]
    statistic = get_item_statistic(items)
    clips = task.clips.set_index("clip_id")
    texts = pd.concat([task.texts.set_index("text_id").text, clips.get("text")])
    model = widgets.Dropdown(options=models, description="Model")
    other = widgets.Dropdown(options=[NO_MODEL, *models], description="Against")
    subset = widgets.Dropdown(options=list(items.subset.unique()), description="Subset")
    item = widgets.Dropdown(description="Item")
    other.disabled, subset.disabled = len(models) == 1, len(subset.options) == 1

    @cache
    def sort_items(first: str, second: str, subset_name: str) -> pd.DataFrame:
        rows = items[items.subset == subset_name]
        names = (first, first if second == NO_MODEL else second)
        joined = compare_items(*(rows[rows.model == name] for name in names))
        if second == NO_MODEL:
            joined = joined.sort_values("value", ascending=statistic != "rank", kind="stable")
        return joined.head(MAX_ITEM_COUNT).reset_index(drop=True)

    def update_options(_: object = None) -> None:
        rows = sort_items(model.value, other.value, subset.value)
        item.options = [(f"{i + 1}. {query[:80]}", i) for i, query in rows["query"].items()]
        item.value = 0

    def render_candidate(title: str, candidate_id: str, is_clip: bool) -> str:
        text = next(iter(texts[texts.index == candidate_id].dropna()), "") or candidate_id
        return _render_card(videos, clips.loc[candidate_id] if is_clip else None, {title: text})

    def render_panels() -> list[str]:
        row = sort_items(model.value, other.value, subset.value).loc[item.value or 0]
        ranks_clips = row.subset != "v2t"  # A text's id may equal that of its clip.
        query_clip = row if pd.notna(row.get("video_id")) and row.subset != "t2v" else None
        if statistic == "accuracy" and "clip_id" not in task.queries:
            query_clip = None
        query = _render_card(videos, query_clip, {"Query": row["query"], "Origin": task.origin})
        truth = row.truth_id and render_candidate("Ground truth", row.truth_id, ranks_clips)
        panels = [query + truth]
        for name, suffix in ((model.value, ""), (other.value, "_other")):
            if name != NO_MODEL:
                fields = {"Model": name, statistic: f"{row['value' + suffix]:.3g}"}
                if row["tie_count" + suffix] > 1:
                    fields["Tie"] = row["answer" + suffix]
                candidates = enumerate(row["top_ids" + suffix], 1)
                cards = [render_candidate(f"{n}.", key, ranks_clips) for n, key in candidates]
                panels.append(_render_card(videos, None, fields) + "".join(cards))
        return panels

    for control in (model, other, subset):
        control.observe(update_options, "value")
    update_options()
    return _assemble_widget([model, other, subset, item], render_panels)


def explore(study: ExploredStudy, benchmark: str, scores: Scores | None = None) -> widgets.Widget:
    """Browse a benchmark's items in JupyterLab, with frames of the videos in the data directory.

    A captioning benchmark shows one clip with its references and the captioner's caption. Other
    benchmarks show a model's worst items first, or those on which two models differ most.

    Args:
        study: An `egokit.Study`.
        benchmark: The name of one of its benchmarks.
        scores: The models to browse on a retrieval or multiple-choice benchmark. By default, the
            study file's models are evaluated.

    Returns:
        A widget, to use as the last expression of a cell.

    Raises:
        InputError: The benchmark is unknown, or `scores` has no items for it.
    """
    task, videos = study.benchmark(benchmark), Videos(study.root.path)
    if isinstance(task, Captioning) and scores is None:
        return _explore_captions(study, task, videos)
    if not isinstance(task, Matching):
        raise InputError(f"`scores` applies to retrieval and multiple choice, not to {benchmark}.")
    scores = study.evaluate(benchmark) if scores is None else scores
    if benchmark not in set(scores.items.get("benchmark", ())):
        raise InputError(
            f"The scores have no items of {benchmark}. Pass `study.evaluate`'s result."
        )
    return _explore_errors(task, scores, videos)
