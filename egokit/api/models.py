"""Evaluate and train models."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from egokit.benchmarks.base import Benchmark
from egokit.benchmarks.scores import Scores
from egokit.evaluation.labels import get_display_name, get_model_name
from egokit.models.retriever.settings import EXAMPLES_DIRECTORY
from egokit.study.spec import ModelSpec
from egokit.study.study import Study, find_study, open_studies
from egokit.utils import cache, storage
from egokit.utils.distributed import is_first_process, run_on_first_process, use_single_process
from egokit.utils.errors import SKIPPABLE_ERRORS, InputError, log


def evaluate(
    model: object,
    benchmark: str | Benchmark | Iterable[str | Benchmark] = (),
    data: str | Path | None = None,
    *,
    study: str | Path | None = None,
    settings: Mapping[str, object] | None = None,
    samples: int | None = None,
    split: str | None = None,
    partial: bool = False,
    by: str | None = None,
    distributed: bool = True,
) -> Scores:
    """Run a model on benchmarks, and score its predictions.

    Args:
        model: A model name, a path, `file.py:Class`, or an object with the model methods.
        benchmark: One benchmark or several, by name or loaded. Default: all that can run.
        data: The data directory. Default: `EGOKIT_DATA`, or else `./data`.
        study: The study file that declares the benchmark.
        settings: Settings of the model, or the arguments of its class.
        samples: The number of feature vectors to sample per clip.
        split: "test" or "val".
        partial: Score the clips whose features or videos are on disk, and whose requests succeed.
        by: A column of the clips whose values are also scored separately.
        distributed: Under `torchrun` or `accelerate launch`, share the work among the processes.
            Pass False if only one process calls this function.

    Returns:
        The scores, for each seed if the study trains the model.

    Raises:
        InputError: If a name or setting is unknown, an input file is invalid, a named benchmark
            cannot run, or no benchmark can.
    """
    overrides: dict[str, object] = {"split": split} if split else {}
    if partial:
        overrides["partial"] = True
    values = {"model": model, "settings": settings or {}, "samples": samples}
    spec, name = ModelSpec.parse(values, "The options"), get_model_name(model)
    studies = open_studies(study, data, overrides)
    requested = [benchmark] if isinstance(benchmark, str | Benchmark) else list(benchmark)

    def evaluate_benchmark(task: str | Benchmark) -> Scores:
        if isinstance(task, str):
            owner = find_study(task, studies)
            task = owner.benchmark(task)
        else:
            owner = _get_owning_study(task, data, split, partial)
        scores = Scores()
        for outcome in owner.iter_outcomes(task, spec, by):
            scores += outcome.scores.labelled(model=get_display_name(name, outcome.scores))
        return scores

    scores, messages = Scores(), []
    for task in requested or [name for opened in studies for name in opened.benchmarks]:
        try:
            with use_single_process(not distributed):
                scores += evaluate_benchmark(task)
        except SKIPPABLE_ERRORS as error:
            reason = f"{getattr(task, 'name', task)}: {error}"
            if requested:
                raise type(error)(reason) from None
            messages.append(f"Left out {reason}")
    if not scores:
        raise InputError("\n".join([f"{name} could be scored on nothing.", *messages]))
    for message in messages if is_first_process() else ():
        log.warning("%s", message)
    return scores


def _get_owning_study(
    benchmark: Benchmark, data: str | Path | None, split: str | None, partial: bool
) -> Study:
    """Return the study whose training clips and settings a named model uses for `benchmark`."""
    study = benchmark.study
    if not isinstance(study, Study):
        roots = (features.root.path for features in benchmark.features.values() if features.root)
        study = Study("paper", data or next(roots, None))
    if split and split != study.spec.split:
        raise InputError(f"Give {benchmark.name} by name, or `split` to `load_benchmark`.")
    if partial:
        return Study(study, study.data, study.settings | {"partial": True}, study.feature_set)
    study.clear_call_cache()
    return study


def train(
    kind: str,
    study: str | Path = "demo",
    data: str | Path | None = None,
    out: str | Path | None = None,
    benchmark: str | None = None,
    settings: Mapping[str, object] | None = None,
) -> Path:
    """Train a study's model with its first seed, unless it is already in the cache.

    Args:
        kind: "retriever", "hybrid", "mlp" or "captioner".
        study: The name of a built-in study, or the path of a study file.
        data: The data directory.
        out: A new directory to copy the model to.
        benchmark: Train for this benchmark, without the scenarios that it holds out.
        settings: Overrides of the study file's keys, such as `{"retriever.epochs": 3}`.

    Returns:
        The model's directory: `out`, or else its cache entry.

    Raises:
        InputError: If `out` exists, `kind` is not trainable, or the training data is invalid.
    """
    if out and run_on_first_process(Path(out).exists):
        raise InputError(f"{out} exists. Name a new directory, or delete that one.")
    opened = Study(study, data, settings)
    directory = opened.model(kind, opened.benchmark(benchmark) if benchmark else "").train()
    if out and is_first_process():
        with storage.write_atomically(Path(out)) as temporary_path:
            cache.copy_files(directory, temporary_path)
        if (directory / EXAMPLES_DIRECTORY).is_dir():
            log.warning(
                "%s holds the training captions, which its linear classifier needs. For a model "
                "without them, train `retriever`.",
                out,
            )
    return Path(out or directory)
