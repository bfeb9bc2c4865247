"""Load a benchmark and score predictions. None of this imports torch."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import cast

import pandas as pd

from egokit.benchmarks import paper, submission
from egokit.benchmarks.base import Benchmark, Predictions
from egokit.benchmarks.captioning import Captioning
from egokit.benchmarks.ranking import Ranking
from egokit.benchmarks.scores import Scores
from egokit.datasets.manifests import open_data_root
from egokit.io.tables import ColumnRoles
from egokit.utils.errors import InputError, log

Paths = Sequence[str | Path] | str | Path


def load_benchmark(
    name: str, data: str | Path | None = None, study: str | None = None, split: str = "test"
) -> Benchmark:
    """Load one of the paper's nine benchmarks, or one that a study file declares.

    Args:
        name: The benchmark's id, such as "ek100_mir".
        data: The data directory, searched recursively. Default: `$EGOKIT_DATA`, or `./data`.
        study: The name or path of the study file that declares the benchmark.
        split: "test", or "val" for a declared benchmark.

    Returns:
        The benchmark. Its features are opened only when a model reads them.

    Raises:
        InputError: The name is unknown, or the annotations are missing or invalid.
    """
    if name in paper.READERS and not study and split == "test":
        return paper.load(name, open_data_root(data))
    from egokit.study.study import find_study, open_studies  # Slow to import.

    settings = {} if split == "test" else {"split": split}
    return find_study(name, open_studies(study, data, settings)).benchmark(name)


def resolve_benchmark(
    benchmark: str | Benchmark,
    data: str | Path | None = None,
    references: Paths = (),
    protocol: str | None = None,
    study: str | None = None,
    columns: ColumnRoles = None,
    video_ids: str | Path | None = None,
) -> Benchmark:
    """Return the benchmark that these arguments of `score` specify."""
    paths = [references] if isinstance(references, str | os.PathLike) else references
    is_custom = isinstance(benchmark, str) and benchmark == "captions"
    if bool(paths) != is_custom or (video_ids and not is_custom):
        raise InputError(
            "`captions` needs --references. Every other benchmark has its own ground truth and "
            "video ids."
        )
    if paths:
        video_path = Path(video_ids) if video_ids else None
        benchmark = Captioning.from_references([*map(Path, paths)], "coco", columns, video_path)
    elif isinstance(benchmark, str):
        benchmark = load_benchmark(benchmark, data, study)
    if not protocol:
        return benchmark
    if not isinstance(benchmark, Captioning):
        raise InputError(f"--protocol is for captions, and {benchmark.name} has none.")
    return replace(benchmark, protocol=protocol)


def score(
    benchmark: str | Benchmark,
    predictions: str | Path | Predictions,
    data: str | Path | None = None,
    *,
    references: Paths = (),
    video_ids: str | Path | None = None,
    protocol: str | None = None,
    study: str | None = None,
    partial: bool = False,
    columns: ColumnRoles = None,
    by: str | None = None,
) -> Scores:
    """Score predictions on a benchmark, or captions against your own ground truth.

    Args:
        benchmark: A benchmark or its id, or "captions" to use `references`.
        predictions: A file, a directory with one file per process, or predictions in memory.
        data: The data directory, searched recursively. Default: `$EGOKIT_DATA`, or `./data`.
        references: One or more files of ground-truth captions.
        video_ids: A file with the video of each clip of `references`, if those name none.
        protocol: The caption tokenization: "paper", "coco" or "character".
        study: The name or path of the study file that declares the benchmark.
        partial: Leave out the items without a prediction.
        columns: The column or key for each role, such as `{"prediction": "output"}`.
        by: A column of the clips. Each of its values is also scored separately.

    Returns:
        The scores with their 95% intervals, and the per-item statistics.

    Raises:
        InputError: A file is unreadable, ambiguous or incomplete.
    """
    target = resolve_benchmark(benchmark, data, references, protocol, study, columns, video_ids)
    return target.score_file(predictions, partial, columns, by)


def explain(
    benchmark: str | Benchmark,
    predictions: str | Path | Predictions,
    data: str | Path | None = None,
    *,
    references: Paths = (),
    video_ids: str | Path | None = None,
    protocol: str | None = None,
    study: str | None = None,
    partial: bool = False,
    columns: ColumnRoles = None,
) -> pd.DataFrame:
    """Score predictions under each convention that other code follows.

    Args:
        benchmark: A benchmark or its id, or "captions" to use `references`.
        predictions: A file, a directory with one file per process, or predictions in memory.
        data: The data directory, searched recursively. Default: `$EGOKIT_DATA`, or `./data`.
        references: One or more files of ground-truth captions.
        video_ids: A file with the video of each clip of `references`, if those name none.
        protocol: The caption tokenization: "paper", "coco" or "character".
        study: The name or path of the study file that declares the benchmark.
        partial: Leave out the items without a prediction.
        columns: The column or key for each role, such as `{"prediction": "output"}`.

    Returns:
        A row for each headline score, `convention` and `rule`, with its `change` from egokit's.

    Raises:
        InputError: A file is unreadable, ambiguous or incomplete.
    """
    from egokit.benchmarks import conventions  # Imports numba, which is slow.

    target = resolve_benchmark(benchmark, data, references, protocol, study, columns, video_ids)
    return conventions.explain(*target.read(predictions, partial, columns))


def write_submission(
    predictions: str | Path | Predictions,
    out: str | Path,
    data: str | Path | None = None,
    *,
    sls: Sequence[int],
    columns: ColumnRoles = None,
) -> Path:
    """Write the zip file of the EK100 retrieval challenge, with scores scaled to [0, 1].

    Args:
        predictions: Anything that `score` accepts for "ek100_mir", covering every item.
        out: The zip file to write.
        data: The data directory, searched recursively. Default: `$EGOKIT_DATA`, or `./data`.
        sls: The supervision levels, 0 to 5, of pre-training, training labels and training data.
        columns: The key for each role, such as `{"scores": "logits"}`.

    Returns:
        The path of the zip file.

    Raises:
        InputError: The predictions are incomplete, or `out` exists and egokit did not write it.
    """
    submission.validate_destination(Path(out))
    benchmark = cast(Ranking, load_benchmark("ek100_mir", data))
    subset, predictions, notes = benchmark.read(predictions, partial=True, columns=columns)
    if subset.data_hash != benchmark.data_hash:
        raise InputError(
            f"The predictions cover {len(subset):,} clips and {len(subset.candidates):,} "
            f"sentences. A submission needs all of the benchmark's."
        )
    submission.write_submission(benchmark, predictions, Path(out), sls)
    if not benchmark.official:
        notes.append(f"These are not the official annotations, so the challenge will reject {out}.")
    for note in notes:
        log.warning(note)
    return Path(out)
