"""The interface of a benchmark, and the assembly of its scores."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal, Protocol, Self

import numpy as np
import pandas as pd

from egokit.benchmarks.readers.source import PredictionSource, list_files
from egokit.benchmarks.scores import PROTOCOL_COLUMNS, Scores
from egokit.datasets.clips import hash_table
from egokit.datasets.features import Features
from egokit.io.tables import ColumnRoles, to_snake_case
from egokit.metrics.intervals import Estimate
from egokit.utils import storage
from egokit.utils.errors import InputError, make_unknown_name_error

METRICS_VERSION = 1  # Part of every signature. Increment it when any score would change.
MAX_SLICES = 1000

type Predictions = Any  # An array, a tensor, `Embeddings`, or a list or mapping of answers.


class Statistics(Protocol):
    """Per-item statistics, from which any set of items can be scored."""

    def estimate_metrics(self, rows: np.ndarray) -> dict[str, Estimate]: ...


@dataclass(frozen=True)
class Result:
    """One score. `rules` and `slice_name` become parts of its signature."""

    subset: str
    metric: str
    estimate: Estimate
    rules: Mapping[str, str]
    note: str = ""
    slice_name: str = ""


@dataclass(frozen=True)
class Subset:
    """Queries that are scored together. The index of `queries` selects rows of `statistics`."""

    name: str
    queries: pd.DataFrame
    statistics: Statistics
    rules: Mapping[str, str]

    def compute_results(self, rows: pd.Index | None = None, slice_name: str = "") -> list[Result]:
        rows = self.queries.index if rows is None else rows
        return [
            Result(self.name, metric, estimate, self.rules, slice_name=slice_name)
            for metric, estimate in self.statistics.estimate_metrics(rows.to_numpy()).items()
        ]

    def compute_slices(self, column: str) -> Iterator[Result]:
        """Score the queries with each value of `column`, against all candidates."""
        values = self.queries[column].fillna("").astype(str)
        if values.nunique() > MAX_SLICES:
            raise InputError(f"{column} has over {MAX_SLICES:,} values. Choose a coarser column.")
        slices = [
            self.compute_results(rows.index, f"{column}={value}")
            for value, rows in values.groupby(values)
        ]
        for results in zip(*slices, strict=True):
            yield from (result for result in results if result.estimate.count)


@dataclass(frozen=True)
class Evaluation:
    """The outcome of scoring. `subsets` are those under the default protocol."""

    subsets: Sequence[Subset]
    results: Sequence[Result]
    items: pd.DataFrame
    notes: Sequence[str]


@dataclass(frozen=True, kw_only=True)
class Benchmark(ABC):
    """Test items, and the rules by which predictions for them are scored."""

    needs: ClassVar[Literal["embeddings", "captions"]]  # The output that a model must give.

    name: str
    title: str = ""
    features: Mapping[str, Features] = field(default_factory=dict)  # By view.
    official_items: int | None = None
    origin: str = "measured"
    split: str = "test"
    variant: str = ""  # Names the items, if they are not the paper's.
    requires_ids: bool = False  # The paper's row order is unknown, so a file must have ids.
    partial_of: int | None = None  # The number of items before `keep`.
    marks: Mapping[str, str] = field(default_factory=dict)  # Further parts of the signature.
    notes: tuple[str, ...] = ()
    study: object = field(default=None, compare=False, repr=False)  # Opaque to this layer.

    @abstractmethod
    def __len__(self) -> int: ...

    @property
    @abstractmethod
    def clips(self) -> pd.DataFrame:
        """The distinct clips that a model must see."""

    @property
    @abstractmethod
    def metrics(self) -> list[str]:
        """The names of the reported metrics."""

    @property
    @abstractmethod
    def headline(self) -> list[tuple[str, str]]:
        """The (subset, metric) pairs that tables show, the primary one first."""

    @abstractmethod
    def describe(self) -> str:
        """Return the task, in a sentence."""

    @abstractmethod
    def preview(self, rows: int = 5) -> pd.DataFrame:
        """Return the first items.

        Args:
            rows: The number of items.
        """

    @abstractmethod
    def keep(self, clip_ids: set[str]) -> Self:
        """Return the partial benchmark that needs only these clips."""

    @abstractmethod
    def save(self, predictions: Predictions, stem: Path) -> Path:
        """Write predictions in a format that `score_file` reads, and return the path."""

    @abstractmethod
    def _compute_hash(self) -> str: ...

    @abstractmethod
    def _read_files(self, source: PredictionSource) -> tuple[Self, Predictions]: ...

    @abstractmethod
    def _read_memory(
        self, predictions: Predictions, source: PredictionSource
    ) -> tuple[Self, Predictions]: ...

    @abstractmethod
    def _evaluate(self, predictions: Predictions) -> Evaluation: ...

    @cached_property
    def data_hash(self) -> str:
        return self._compute_hash()[:12]

    @cached_property
    def identity(self) -> list[object]:
        """Everything that the scores and per-item statistics depend on."""
        names = [entry.name for entry in fields(self) if entry.name not in ("features", "study")]
        values = [getattr(self, name) for name in names]
        return [hash_table(value) if isinstance(value, pd.DataFrame) else value for value in values]

    @property
    def official(self) -> bool:
        """Whether these are all the items of the official test split."""
        return not self.partial_of and self._has_official_annotations

    @property
    def _has_official_annotations(self) -> bool:
        is_real_test = (self.origin, self.split, self.variant) == ("measured", "test", "")
        return is_real_test and (self.partial_of or len(self)) == self.official_items

    def read(
        self, source: Path | str | Predictions, partial: bool = False, columns: ColumnRoles = None
    ) -> tuple[Self, Predictions, list[str]]:
        """Return the benchmark that `source` covers, the predictions in its order, and notes."""
        if isinstance(source, str | os.PathLike):
            files = list_files(Path(source))
            reader = PredictionSource(str(source), files, partial, columns, self.requires_ids)
            return *self._read_files(reader), list(dict.fromkeys(reader.notes))
        reader = PredictionSource("The input", [], partial, columns)
        return *self._read_memory(source, reader), list(dict.fromkeys(reader.notes))

    def score_file(
        self,
        path: Path | str | Predictions,
        partial: bool = False,
        columns: ColumnRoles = None,
        by: str | None = None,
    ) -> Scores:
        """Score a user's predictions, with notes on whatever had to be assumed about them.

        Args:
            path: A file, a directory with one file per process, or predictions in memory.
            partial: Leave out the items without a prediction.
            columns: The column or key for each role, such as `{"prediction": "output"}`.
            by: A column of the clips. Each of its values is also scored separately.

        Returns:
            The scores, with `path` as their label `file`.

        Raises:
            InputError: The predictions are unreadable, ambiguous or incomplete.
        """
        benchmark, predictions, notes = self.read(path, partial, columns)
        name = str(path) if isinstance(path, str | os.PathLike) else "<memory>"
        try:
            return benchmark.score(predictions, by).add_notes(notes).labelled(file=name)
        except InputError as error:
            raise InputError(f"{name}: {error}".removeprefix("<memory>: ")) from None

    def score(self, predictions: Predictions, by: str | None = None) -> Scores:
        """Score predictions in memory.

        Args:
            predictions: A matrix, `Embeddings`, choices or captions in this benchmark's order,
                or a mapping, Series or DataFrame with ids. A tensor is ranked on its device.
            by: A column of the clips. Each of its values is also scored separately.

        Returns:
            The scores with their intervals, and the per-item statistics.

        Raises:
            InputError: The predictions have the wrong shape, unknown ids or non-finite values.
        """
        notes: list[str] = []
        if isinstance(predictions, Mapping | pd.Series | pd.DataFrame):
            _, predictions, notes = self.read(predictions)
        evaluation = self._evaluate(predictions)
        results = list(evaluation.results)
        values = np.round([result.estimate.value for result in results], 9) + 0
        result_id = storage.hash_values(self.data_hash, self.marks, values.tolist())[:8]
        if by:
            column, subsets = to_snake_case(by), evaluation.subsets
            if column not in (known := {name for subset in subsets for name in subset.queries}):
                raise make_unknown_name_error(f"column of {self.name}", column, sorted(known))
            results += [r for s in subsets if column in s.queries for r in s.compute_slices(column)]
        table = pd.DataFrame(self._format_results(results, [*evaluation.notes, *notes]))
        return Scores(
            table.assign(result_id=result_id),
            evaluation.items.assign(benchmark=self.name, result_id=result_id),
            tuple(result.estimate for result in results),
        )

    def _make_partial(self, **changes: pd.DataFrame) -> Self:
        """Return this benchmark with tables that may have fewer rows."""
        subset = replace(self, **changes)
        if len(subset) == 0:
            raise InputError(f"None of the {len(self):,} items of {self.name} is left to score.")
        if len(subset) == len(self):
            return subset
        return replace(subset, partial_of=self.partial_of or len(self))

    def _describe_data(self) -> tuple[dict[str, str], list[str]]:
        """Return the parts of the signature that identify the items, and the matching notes."""
        marks, notes = {"data": self.data_hash}, list(self.notes)
        if self.split != "test":
            marks["split"] = self.split
            notes.append(f"Scored on the {self.split} split, not the test split.")
        elif self.variant:
            marks |= {"split": "unofficial", "items": self.variant}
        elif self.official_items and not self._has_official_annotations:
            marks["split"] = "unofficial"
            notes.append(f"Not the official split of {self.official_items:,} items.")
        if self.partial_of:
            marks["partial"] = f"{len(self)}/{self.partial_of}"
            notes.append(f"Only {len(self):,} of {self.partial_of:,} items were scored.")
        return {**marks, **self.marks}, notes

    def _format_results(
        self, results: Sequence[Result], notes: Sequence[str]
    ) -> Iterator[dict[str, object]]:
        marks, data_notes = self._describe_data()
        for result in results:
            rules = {**marks, "subset": result.subset, **result.rules, "v": METRICS_VERSION}
            if result.slice_name:
                rules["slice"] = result.slice_name.replace("|", " ")
            estimate, row_notes = result.estimate, [result.note, *notes, *data_notes]
            if not estimate.df and not np.isnan(estimate.value):
                row_notes.insert(1, "One video gives no interval.")
            yield {
                "benchmark": self.name,
                "subset": ", ".join(filter(None, [result.subset, result.slice_name])),
                "metric": result.metric,
                **estimate.summarize(),
                "n": int(estimate.count),
                "signature": "|".join(f"{name}:{value}" for name, value in rules.items()),
                **{name: result.rules.get(name, "") for name in PROTOCOL_COLUMNS},
                "origin": self.origin,
                "note": " ".join(filter(None, row_notes)),
                "interval": estimate.method,
            }
