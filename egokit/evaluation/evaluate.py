"""The one path from a model to its scores: train, predict, score."""

import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import cast

import numpy as np
import pandas as pd

from egokit.benchmarks.base import Benchmark
from egokit.benchmarks.scores import Scores
from egokit.evaluation.predict import Prediction, Source, predict, split_by_view
from egokit.models.base import Model
from egokit.models.torch_modules import synchronize_batch_norm
from egokit.utils import cache, cache_keys, distributed, storage
from egokit.utils.errors import InputError, UnsupportedError

REQUIRED_METHODS = {
    "embeddings": "`embed_texts` with `embed_clips` or `embed_videos`",
    "captions": "`caption`",
}


@dataclass(frozen=True)
class Outcome:
    """Scores, with what a run needs to store them and to decide whether they are current."""

    scores: Scores
    save_predictions: Callable[[Path], Path]  # Takes a path without a suffix.
    hashes: Mapping[str, str] = field(default_factory=dict)  # Of the features or videos read.
    repeatable: bool = True  # Whether unchanged files and settings are sure to reproduce it.
    dependencies: frozenset[Path] = frozenset()  # Files and directories that the model named.


def copy_predictions(source: Path, stem: Path) -> Path:
    path = stem.with_name(stem.name + source.suffix)
    with storage.write_atomically(path) as temporary_path:
        shutil.copyfile(source, temporary_path)
    return path


def validate_model(model: Model, benchmark: Benchmark, samples: int | None = None) -> None:
    """Raise `MissingDataError` or `UnsupportedError` if the model cannot run on the benchmark."""
    if samples and not model.accepts_samples:
        raise InputError(f"The `samples` of {model.name} cannot be chosen when it is scored.")
    if benchmark.needs not in model.output_types:
        raise UnsupportedError(
            f"The model outputs no {benchmark.needs}: it lacks {REQUIRED_METHODS[benchmark.needs]}."
        )
    model.validate()
    if model.input_type == "pixels":
        model.context.get_video_sources()
    elif model.input_type == "features" and not model.extracts_features:
        for _, features in split_by_view(benchmark):
            _ = features.path  # Raises if they are not on disk.


def evaluate(
    model: Model, benchmark: Benchmark, samples: int | None = None, by: str | None = None
) -> Outcome:
    """Return a model's scores from the cache, or else train it, predict and score.

    With several processes, all of them call this function and get the same outcome.

    Args:
        samples: Overrides the number of feature vectors sampled per clip.
        by: A column of the clips whose values are also scored separately.
    """
    model.resolve_types()
    validate_model(model, benchmark, samples)
    benchmark = model.prepare_benchmark(benchmark, samples)
    sources: Mapping[str, Source] = benchmark.features
    if model.input_type == "pixels":
        sources = model.context.get_video_sources()
    hashes = {}
    if model.input_type != "nothing":
        if model.context.partial:
            benchmark = _keep_available_clips(benchmark, sources)
        for view, clips in benchmark.clips.groupby("view"):
            name = f"{benchmark.name} {view} {model.input_type}"
            hashes[name] = sources[view].content_hash(clips)
    notes = model.notes
    key = model.cache_key and cache_keys.make_key(
        [__name__, *type(benchmark).__mro__],
        [model.cache_key, notes, samples, by],
        [benchmark.identity, hashes, [source.encoder for source in benchmark.features.values()]],
    )
    if key and (outcome := distributed.run_on_first_process(partial(_read_outcome, key))):
        return replace(outcome, hashes=hashes)

    model.ensure_trained()
    prediction = _predict_in_all_processes(model, benchmark, samples, sources)
    scored_benchmark, predictions = _drop_failed_requests(
        benchmark, prediction, model.context.partial
    )
    key = key if scored_benchmark is benchmark else None  # A rerun retries failed requests.
    save_predictions = partial(scored_benchmark.save, predictions)

    def score_and_store() -> Scores:
        scores = scored_benchmark.score(predictions, by)
        scores = _add_details(scores, prediction).add_notes(dict.fromkeys(prediction.notes + notes))
        if key:
            cache.get_or_build("scores", key, partial(_write_outcome, scores, save_predictions))
        return scores

    scores = distributed.run_on_first_process(score_and_store)
    return Outcome(scores, save_predictions, hashes, repeatable=bool(key))


def _keep_available_clips(benchmark: Benchmark, sources: Mapping[str, Source]) -> Benchmark:
    clip_ids = set()
    for view, clips in benchmark.clips.groupby("view"):
        clip_ids |= set(clips.clip_id[sources[view].find_available(clips)])
    return benchmark.keep(clip_ids)


def _predict_in_all_processes(
    model: Model, benchmark: Benchmark, samples: int | None, sources: Mapping[str, Source]
) -> Prediction:
    loaded_model = model.load()
    run_model = partial(predict, loaded_model, benchmark, samples, sources)
    if not model.is_shardable:
        return distributed.run_on_first_process(run_model)
    if loaded_model is not model:
        synchronize_batch_norm(loaded_model)
    return run_model()


def _drop_failed_requests(
    benchmark: Benchmark, prediction: Prediction, is_partial: bool
) -> tuple[Benchmark, object]:
    """Remove the clips whose caption is None, which a served model returns with `partial`."""
    if not is_partial or benchmark.needs != "captions":
        return benchmark, prediction.answers
    captions = pd.Series(cast("list[str | None]", prediction.answers), benchmark.clips.clip_id)
    if captions.notna().all():
        return benchmark, prediction.answers
    return benchmark.keep(set(captions.dropna().index)), captions.dropna().tolist()


def _add_details(scores: Scores, prediction: Prediction) -> Scores:
    """Add the prediction's labels, its per-item details, and the totals of its token counts."""
    if (details := prediction.item_details) is not None:
        totals = details.filter(regex="_tokens$").sum().astype(int)
        items = scores.items.join(details, on="id")
        scores = replace(scores, results=scores.results.assign(**totals), items=items)
    return scores.labelled(**prediction.labels)


def _write_outcome(
    scores: Scores, save_predictions: Callable[[Path], Path], directory: Path
) -> None:
    save_predictions(directory / "predictions")
    scores.encode_results().to_parquet(directory / "results.parquet")
    scores.items.to_parquet(directory / "items.parquet")


def _read_outcome(key: str) -> Outcome | None:
    if not cache.is_valid(directory := cache.get_entry_path("scores", key)):
        return None
    items = pd.read_parquet(directory / "items.parquet")
    for name in items.columns[items.dtypes == "object"]:  # Lists are read back as arrays.
        items[name] = [v.tolist() if isinstance(v, np.ndarray) else v for v in items[name]]
    scores = Scores.decode(pd.read_parquet(directory / "results.parquet"), items)
    return Outcome(scores, partial(copy_predictions, next(directory.glob("predictions.*"))))
