"""A study file together with its data: the object that commands and notebooks work through."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import product
from pathlib import Path
from typing import get_origin

import pandas as pd
import yaml

from egokit.benchmarks import paper
from egokit.benchmarks.base import Benchmark
from egokit.benchmarks.scores import Scores
from egokit.benchmarks.suite import Suite
from egokit.datasets.clips import ClipSet
from egokit.datasets.manifests import open_data_root
from egokit.evaluation import registry
from egokit.evaluation.context import StudyContext
from egokit.evaluation.evaluate import Outcome, copy_predictions, validate_model
from egokit.evaluation.labels import format_label, get_display_name, get_model_name, make_relative
from egokit.evaluation.seeds import evaluate_seeds
from egokit.io.data_root import DataRoot
from egokit.models.base import Model
from egokit.reporting.published import get_published_results, get_published_table
from egokit.retrieval.actions import Taxonomy
from egokit.study import section
from egokit.study.spec import ModelSpec, list_built_in_studies, locate_study, read_spec
from egokit.training.inputs import add_refined_text
from egokit.utils import cache, cache_keys
from egokit.utils.errors import (
    SKIPPABLE_ERRORS,
    InputError,
    MissingDataError,
    make_unknown_name_error,
)
from egokit.utils.plugins import to_json_value

# The study keys that change results without being settings of a model.
DATA_KEYS = ("clips", "validation", "taxonomy", "refiner")
IDENTIFYING_LABELS = ("model", "bank", "references", "shots", "fingerprint", "file")


class Study:
    """A study file with its data.

    Args:
        study: The name of a built-in study, the path of a YAML file, or another `Study`.
        data: The data directory. Default: the study file's `data`.
        settings: Overrides of the file's keys, such as `{"retriever.epochs": 3}`.
        feature_set: The name of one of the file's `feature_sets`.

    Raises:
        InputError: If the file cannot be read, or has an unknown key or an invalid value.
    """

    def __init__(
        self,
        study: str | Path | Study = "demo",
        data: str | Path | None = None,
        settings: Mapping[str, object] | None = None,
        feature_set: str | None = None,
    ) -> None:
        self.path: Path = study.path if isinstance(study, Study) else locate_study(study)
        self.name = self.path.stem
        self.data = data
        self.settings = dict(settings or {})
        self.spec = read_spec(self.path, self.settings)
        self.feature_set = feature_set
        self._benchmarks: dict[str, Benchmark] = {}
        self._loaded_models: dict[str, object] = {}
        self._call_cache: dict[str, object] = {}
        if self.spec.synthetic and data:
            raise InputError(f"{self.name} generates its own data. For real data, run `paper`.")
        if feature_set and feature_set not in self.spec.feature_sets:
            raise make_unknown_name_error("feature set", feature_set, self.spec.feature_sets)
        for name in self.spec.release:
            if name not in paper.READERS:
                raise make_unknown_name_error("benchmark", name, paper.READERS)
        for model in filter(None, self.spec.models.values()):
            self._validate_benchmark_names(model.benchmarks or ())

    @cached_property
    def root(self) -> DataRoot:
        renames = self.spec.feature_sets.get(self.feature_set or "")
        return open_data_root(self.data or self._find_data_directory(), renames)

    def _find_data_directory(self) -> Path | None:
        """Return None for the global default: `EGOKIT_DATA`, or else `./data`."""
        directory = self.path.parent
        if self.spec.synthetic:
            key = cache_keys.make_key("egokit.datasets.demo")
            return cache.get_or_build("demo", key, _generate_demo)
        if self.spec.data:
            return directory / Path(self.spec.data).expanduser()
        is_copy = directory.name == "studies" and self.name in list_built_in_studies()
        if not (is_copy or os.environ.get("EGOKIT_DATA")):
            return directory
        return directory if self._has_annotations(DataRoot(directory)) else None

    def _has_annotations(self, root: DataRoot) -> bool:
        for name in self.spec.release:
            with suppress(MissingDataError):
                paper.load(name, root)
                return True
        return any(root.find_all(source.table) for source in self.spec.clips.values())

    @property
    def origin(self) -> str:
        """Either "measured" or "synthetic"."""
        return self.root.origin

    @cached_property
    def suite(self) -> Suite:
        return Suite(self.spec, self.root, self.path, lambda clips: self.taxonomy.label(clips))

    @cached_property
    def taxonomy(self) -> Taxonomy:
        """The study's verb and noun classes."""
        return self.create_context().taxonomy

    @property
    def benchmarks(self) -> list[str]:
        """The names of the study's benchmarks."""
        return [*self.spec.release, *self.spec.benchmarks]

    def dump_spec(self) -> str:
        """Return the study file as YAML, with all overrides applied and all defaults stated."""
        return yaml.safe_dump(to_json_value(self.spec), sort_keys=False, allow_unicode=True)

    def _validate_benchmark_names(self, benchmarks: str | Iterable[str]) -> list[str]:
        names = [benchmarks] if isinstance(benchmarks, str) else list(benchmarks)
        for name in names:
            if name not in self.benchmarks:
                raise make_unknown_name_error(f"benchmark of {self.name}", name, self.benchmarks)
        return names

    def benchmark(self, name: str) -> Benchmark:
        """Load one benchmark.

        Args:
            name: One of `benchmarks`.

        Returns:
            The benchmark, which is read only once.

        Raises:
            InputError: If the name is unknown, or its annotations are missing or invalid.
        """
        self._validate_benchmark_names(name)
        if name not in self._benchmarks:
            self._benchmarks[name] = replace(self.suite.benchmark(name), study=self)
        return self._benchmarks[name]

    def available(self, needs: str | None = None) -> dict[str, Benchmark]:
        """Load the benchmarks whose annotations are on disk.

        Args:
            needs: "embeddings" or "captions", to keep only benchmarks that need that output.

        Returns:
            The benchmarks by name.
        """
        benchmarks = {}
        for name in self.benchmarks:
            with suppress(*SKIPPABLE_ERRORS):
                benchmarks[name] = self.benchmark(name)
        return {name: value for name, value in benchmarks.items() if needs in (None, value.needs)}

    def training(
        self, benchmark: str | None = None, captions: bool = False, refined: bool = False
    ) -> dict[str, ClipSet]:
        """Load the `train` and `val` clips that a model may learn from.

        Args:
            benchmark: Exclude the scenarios that this benchmark holds out.
            captions: Return the captioner's clips instead of the retriever's.
            refined: Add the `refined` text of the exo clips, running the refiner if necessary.

        Returns:
            The clips by view.

        Raises:
            InputError: If there are no training clips, or they overlap the test clips.
        """
        context = self.create_context(benchmark or "")
        clips = context.get_training_clips(captions)
        return add_refined_text(context, clips) if refined else clips

    def create_context(
        self, benchmark: str | Benchmark = "", seed: int | None = None
    ) -> StudyContext:
        return StudyContext(
            self.spec,
            self.suite,
            registry.create_model,
            benchmark_name=benchmark if isinstance(benchmark, str) else benchmark.name,
            seed=self.spec.seeds[0] if seed is None else seed,
            benchmark_override=None if isinstance(benchmark, str) else benchmark,
            loaded_models=self._loaded_models,
            call_cache=self._call_cache,
        )

    def model(
        self,
        name: object,
        benchmark: str | Benchmark = "",
        seed: int | None = None,
        **settings: object,
    ) -> Model:
        """Configure a model without loading it.

        Args:
            name: A model name, a path, `file.py:Class` or an object.
            benchmark: The benchmark that the model is for.
            seed: Default: the study's first seed.
            **settings: Overrides of the model's settings.

        Returns:
            A model with `settings`, `train()`, which returns its directory, and `load()`.

        Raises:
            InputError: If the name or a setting is unknown.
        """
        self.clear_call_cache()
        return self.create_context(benchmark, seed).create_model(name, settings)

    def get_model_specs(self, benchmark: str) -> dict[str, ModelSpec]:
        """Return the study file's models for a benchmark, by their names in tables."""
        specs = {name: spec or ModelSpec() for name, spec in self.spec.models.items()}
        return {
            name: spec.model_copy(update={"model": spec.model or name})
            for name, spec in specs.items()
            if spec.benchmarks is None or benchmark in spec.benchmarks
        }

    def find_predictions(self, benchmark: str, name: str) -> Path:
        return self.create_context().find(name.replace("{benchmark}", benchmark))

    def validate_model(self, benchmark: str, spec: ModelSpec) -> None:
        """Raise one of `SKIPPABLE_ERRORS` if the model cannot be scored on the benchmark."""
        task = self.benchmark(benchmark)
        if spec.predictions:
            self.find_predictions(benchmark, spec.predictions)
        else:
            model = self.create_context(task).create_model(spec.model, spec.settings)
            validate_model(model, task, spec.samples)

    def clear_call_cache(self) -> None:
        """Discard plug-ins and video listings, which may have changed since the last call."""
        self._call_cache.clear()

    def iter_outcomes(
        self, benchmark: Benchmark, spec: ModelSpec, by: str | None = None
    ) -> Iterator[Outcome]:
        """Yield the outcome of a predictions file, or of a model for each of its seeds."""
        if spec.predictions:
            name = spec.predictions.replace("{benchmark}", benchmark.name)
            path = self.find_predictions(benchmark.name, name)
            scores = benchmark.score_file(path, self.spec.partial, spec.columns, by)
            scores = scores.labelled(seed=None, file=make_relative(name))
            yield Outcome(scores, partial(copy_predictions, path), dependencies=frozenset([path]))
            return
        overrides = {k: v for k, v in self.settings.items() if k.startswith(DATA_KEYS)}
        if self.feature_set:
            overrides["feature_set"] = self.feature_set
        context = self.create_context(benchmark)
        yield from evaluate_seeds(context, spec.model, spec.settings, spec.samples, by, overrides)

    def _evaluate_spec(
        self,
        benchmark_name: str,
        spec: ModelSpec,
        name: str,
        variant: Mapping[str, object],
        labels: Mapping[str, object],
    ) -> Scores:
        """Evaluate one model on one benchmark, and record its outcomes or why it was skipped."""
        scores = Scores()
        try:
            benchmark = self.benchmark(benchmark_name)
            for outcome in self.iter_outcomes(benchmark, spec):
                outcome = replace(
                    outcome, scores=_add_labels(outcome.scores, name, variant, labels)
                )
                row = outcome.scores.results.iloc[0].filter(
                    [*IDENTIFYING_LABELS, *variant, *labels]
                )
                section.record_outcome(outcome, benchmark, row.to_dict())
                scores += outcome.scores
        except SKIPPABLE_ERRORS as reason:
            section.record_skipped(f"{name} on {benchmark_name}", reason)
        return scores

    def evaluate(
        self,
        benchmarks: str | Iterable[str],
        model: object = None,
        name: str | None = None,
        settings: Mapping[str, object] | None = None,
        labels: Mapping[str, object] | None = None,
        **varied: object,
    ) -> Scores:
        """Evaluate one model, or all models of the study file.

        A model that cannot run, for instance for lack of data, is skipped with a warning.

        Args:
            benchmarks: One benchmark name or several.
            model: A model name, a path, `file.py:Class` or an object. Default: the file's `models`.
            name: The model's name in tables.
            settings: Fixed settings of the model, which get no result column.
            labels: Additional result columns, which do not affect the model.
            **varied: Settings that also become result columns. A list evaluates each of its values.
                `samples` is the number of feature vectors per clip at evaluation time.

        Returns:
            The scores of every combination of benchmark, variant and seed.

        Raises:
            InputError: If a benchmark, model or setting is unknown, or an input file is invalid.
        """
        self.clear_call_cache()
        scores, benchmark_names = Scores(), self._validate_benchmark_names(benchmarks)
        if model is None:
            if name or settings or labels or varied:
                raise InputError("Name the model that these settings are for.")
            for benchmark in benchmark_names:
                for entry_name, spec in self.get_model_specs(benchmark).items():
                    scores += self._evaluate_spec(benchmark, spec, entry_name, {}, {})
            return scores
        name = name or get_model_name(model)
        for variant in self._list_variants(model, varied):
            model_settings = {key: value for key, value in variant.items() if key != "samples"}
            values = {"model": model, "settings": {**(settings or {}), **model_settings}}
            spec = ModelSpec.parse(
                values | {"samples": variant.get("samples")}, f"The settings of {name}"
            )
            for benchmark in benchmark_names:
                scores += self._evaluate_spec(benchmark, spec, name, variant, labels or {})
        return scores

    def _list_variants(
        self, model: object, varied: Mapping[str, object]
    ) -> list[dict[str, object]]:
        """Return every combination. A list-valued setting varies only as a list of lists."""
        fields = registry.find_model_class(model, self.create_context()).settings_class.model_fields
        choices: list[Sequence[object]] = []
        for key, value in varied.items():
            is_list_valued = key in fields and get_origin(fields[key].annotation) is list
            if (
                isinstance(value, list | range)
                and value
                and (not is_list_valued or isinstance(value[0], list))
            ):
                choices.append(value)
            else:
                choices.append([value])
        return [dict(zip(varied, values, strict=True)) for values in product(*choices)]

    def score(self, benchmark: str, predictions: object, name: str) -> Scores:
        """Score existing predictions.

        Args:
            benchmark: The benchmark's name.
            predictions: A file, or a matrix, choices or captions in the benchmark's order.
            name: The model's name in tables.

        Returns:
            The scores.

        Raises:
            InputError: If the file does not exist, or the predictions do not fit the benchmark.
        """
        if isinstance(predictions, str | Path):
            try:
                self.find_predictions(benchmark, str(predictions))
            except MissingDataError:
                raise InputError(
                    f"{predictions} is not a file in the working directory, {Path.cwd()}. Correct "
                    "the name, or give the full path."
                ) from None
            return self._evaluate_spec(
                benchmark, ModelSpec(predictions=str(predictions)), name, {}, {}
            )
        task, predictions, notes = self.benchmark(benchmark).read(predictions, self.spec.partial)
        labels = {"model": name, "file": "<memory>"}
        scores = task.score(predictions).add_notes(notes).labelled(seed=None, **labels)
        section.record_outcome(Outcome(scores, partial(task.save, predictions)), task, labels)
        return scores

    def published(self, benchmarks: str | Iterable[str], table: int | None = None) -> pd.DataFrame:
        """Look up published results, for the benchmarks whose data is the official split.

        Args:
            benchmarks: One benchmark name or several.
            table: Return the rows of this table of the paper only.

        Returns:
            One row per published score.
        """
        names = [
            n for n in self._validate_benchmark_names(benchmarks) if self.benchmark(n).official
        ]
        rows = get_published_table(names, table) if table else get_published_results(names)
        section.record_published(rows)
        return rows

    def show(self, name: str, shown: object, caption: str = "", origin: str | None = None) -> None:
        """Display a result and, in a run, add it to the report.

        Args:
            name: The name of its files in the run directory.
            shown: A string, DataFrame, table or figure.
            caption: The caption of a table or figure.
            origin: "measured" or "synthetic". Default: the study's `origin`.

        Raises:
            InputError: If `name` is not a valid file name.
        """
        section.show(name, shown, caption, origin or self.origin)


def _add_labels(
    scores: Scores, name: str, variant: Mapping[str, object], labels: Mapping[str, object]
) -> Scores:
    # A model's own label for a setting takes precedence, since it is resolved.
    varied = {key: format_label(v) for key, v in variant.items() if key not in scores.results}
    return scores.labelled(**{"model": get_display_name(name, scores), **varied, **labels})


def _generate_demo(directory: Path) -> None:
    from egokit.datasets.demo import generate  # Imports torch.

    generate(directory)


def open_studies(
    study: str | Path | None, data: str | Path | None, settings: Mapping[str, object] | None = None
) -> list[Study]:
    """Open the named study, or else the built-in ones that run on real data."""
    return [Study(name, data, settings) for name in ([study] if study else ["paper", "cooking"])]


def find_study(benchmark: str, studies: Sequence[Study]) -> Study:
    study_by_benchmark = {name: study for study in studies for name in study.benchmarks}
    if benchmark not in study_by_benchmark:
        raise make_unknown_name_error("benchmark", benchmark, study_by_benchmark)
    return study_by_benchmark[benchmark]
