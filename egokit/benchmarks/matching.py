"""The base of ranking and multiple choice: queries and candidates, compared by their scores."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from egokit.benchmarks import diagnostics
from egokit.benchmarks.base import Benchmark, Predictions
from egokit.benchmarks.readers.archives import FORMAT_VERSION, Archive, Axis
from egokit.benchmarks.readers.source import PredictionSource
from egokit.datasets.clips import hash_table
from egokit.io.arrays import as_array, find_non_finite, is_array_file
from egokit.metrics.arrays import Array, get_accelerator
from egokit.metrics.clusters import Clusters
from egokit.metrics.intervals import assign_clusters
from egokit.utils import storage
from egokit.utils.errors import InputError, make_unknown_name_error

TIE_RULE = {"ties": "expected"}
MAX_TEXT_CLUSTERS = 61  # Enough for their variance. More would slow every ranking down.
HASHED_COLUMNS = "clip_id text_id video_id start end text label verbs nouns subset answer options"
QUERY_COLUMNS = ["video_id", "start", "end", "scenario", "verb", "noun", "seconds", "words"]


def get_item_type(table: pd.DataFrame) -> str:
    """A table holds clips, with a `clip_id`, or texts, with a `text_id`."""
    return "clip" if "clip_id" in table else "text"


def get_ids(table: pd.DataFrame) -> pd.Series:
    return table[f"{get_item_type(table)}_id"]


def get_groups(table: pd.DataFrame) -> pd.Series:
    """Return each item's video. A text that several videos share is its own group."""
    return table.get("video_id", get_ids(table))


def get_display_texts(table: pd.DataFrame) -> pd.Series:
    """Return each item's text, or its id if it has none."""
    texts = table.get("text", get_ids(table))
    return texts.where(texts != "", get_ids(table))


def take_by_ids(array: np.ndarray, rows: Mapping[str, int], ids: pd.Series) -> np.ndarray:
    """Return the row of each id. If none moves, a memory-mapped array is not copied."""
    indices = [rows[name] for name in ids.tolist()]
    return array if indices == list(range(len(array))) else array[indices]


def describe_queries(
    queries: pd.DataFrame, candidates: pd.DataFrame, truth_indices: np.ndarray
) -> pd.DataFrame:
    """Return the columns of `Scores.items` that do not depend on the predictions."""
    columns = {
        "id": get_ids(queries),
        "group": get_groups(queries),
        "query": get_display_texts(queries),
        "truth": get_display_texts(candidates).array.take(truth_indices, allow_fill=True),
        "truth_id": get_ids(candidates).array.take(truth_indices, allow_fill=True),
    }
    return pd.DataFrame(columns).join(queries.filter(QUERY_COLUMNS))


def describe_answers(
    candidates: pd.DataFrame, top: np.ndarray, tie_counts: pd.Series, ranked_counts: np.ndarray
) -> pd.DataFrame:
    """Return the best candidates. Only the first `ranked_counts` of each row of `top` count."""
    ids, is_tie = get_ids(candidates), tie_counts > 1
    answers = pd.Series(get_display_texts(candidates).array.take(top[:, 0]))
    top_ids = zip(ids.to_numpy(object)[top].tolist(), ranked_counts.tolist(), strict=True)
    columns = {
        "answer": answers.mask(is_tie, "(" + tie_counts[is_tie].astype(str) + " candidates tie)"),
        "answer_id": pd.Series(ids.array.take(top[:, 0])).mask(is_tie, ""),
        "top_ids": [names[:count] for names, count in top_ids],
    }
    return pd.DataFrame(columns)


@dataclass(frozen=True)
class Embeddings:
    """A vector for each query and each candidate, in the benchmark's order.

    Attributes:
        queries: An array or tensor of shape (queries, dimension).
        candidates: An array or tensor of shape (candidates, dimension).
        similarity: "cosine" or "dot".
        device: The torch device that computes and ranks the similarities. Default: that of
            `queries`.
    """

    queries: Array
    candidates: Array
    similarity: str = "cosine"
    device: object = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "device", self.device or get_accelerator(self.queries))
        for name in ("queries", "candidates"):
            array = as_array(getattr(self, name), f"The embeddings of the {name}")
            object.__setattr__(self, name, array)

    def normalize(self) -> list[np.ndarray]:
        """Return both arrays, scaled so that their dot product is the similarity."""
        # Adding 0 makes a copy, in which -0.0 has the bytes of 0.0.
        arrays = [np.asarray(array, np.float32) + 0 for array in (self.queries, self.candidates)]
        if self.similarity == "cosine":
            for array in arrays:
                norms = np.sqrt(np.einsum("ij,ij->i", array, array, dtype=np.float64))
                array /= np.where(norms > 0, norms, 1)[:, None]
        return arrays


@dataclass(frozen=True, kw_only=True)
class Matching(Benchmark):
    needs = "embeddings"

    queries: pd.DataFrame
    candidates: pd.DataFrame

    def __len__(self) -> int:
        return len(self.queries)

    @property
    def tables(self) -> tuple[pd.DataFrame, pd.DataFrame]:
        return self.queries, self.candidates

    def _get_distinct_items(self, item_type: str) -> pd.DataFrame:
        tables = [table for table in self.tables if get_item_type(table) == item_type]
        items = pd.concat(tables or [pd.DataFrame(columns=[f"{item_type}_id", "text"])])
        return items.drop_duplicates(f"{item_type}_id", ignore_index=True)

    @cached_property
    def clips(self) -> pd.DataFrame:
        return self._get_distinct_items("clip")

    @cached_property
    def texts(self) -> pd.DataFrame:
        """The `text_id` and `text` of each text that a model must embed."""
        return self._get_distinct_items("text")[["text_id", "text"]]

    @cached_property
    def clusters(self) -> Clusters:
        """A video has one cluster for its queries and its candidates. Shared texts have others."""
        if all("video_id" in table for table in self.tables):
            indices = assign_clusters(pd.concat(map(get_groups, self.tables)))
            queries, candidates = np.split(indices, [len(self)])
        else:
            queries, candidates = (assign_clusters(get_groups(table)) for table in self.tables)
            candidates = candidates % MAX_TEXT_CLUSTERS + queries.max() + 1
        return Clusters(queries, candidates, max(queries.max(), candidates.max()) + 1)

    @cached_property
    def embedding_axes(self) -> list[Axis]:
        axes = [Axis("clip", self.clips, self.clips.clip_id.tolist())]
        if len(texts := self._get_distinct_items("text")):
            # Many scripts embed every clip's narration, of which the benchmark ranks only some.
            clip_ids, text_ids = frozenset(axes[0].ids), texts.text_id.tolist()
            optional_ids = clip_ids if clip_ids.issuperset(text_ids) else frozenset()
            axes.append(Axis("text", texts, text_ids, optional_ids))
        return axes

    @property
    @abstractmethod
    def score_axes(self) -> list[Axis]:
        """The axes of a score matrix along which a file may have ids."""

    @abstractmethod
    def _select_ids(self, ids_by_type: Mapping[str, Collection[str]]) -> Self:
        """Return the partial benchmark that needs only these ids of each `Axis.item_type`."""

    @abstractmethod
    def _read_scores(self, archive: Archive) -> tuple[Self, Predictions]: ...

    @abstractmethod
    def _read_answers(self, source: PredictionSource) -> tuple[Self, Predictions]:
        """Read ranked lists or choices."""

    def keep(self, clip_ids: set[str]) -> Self:
        return self._select_ids({"clip": clip_ids, "text": self.texts.text_id})

    def _compute_hash(self) -> str:
        return storage.hash_values([hash_table(x, HASHED_COLUMNS.split()) for x in self.tables])

    def arrange(
        self, vectors: Mapping[str, tuple[Sequence[str], Array]], similarity: str
    ) -> Embeddings:
        """Put `{"clip": (ids, array), "text": (ids, array)}` in this benchmark's order."""
        arrays = []
        for table in self.tables:
            ids, array = vectors[get_item_type(table)]
            rows = pd.Index(ids).get_indexer(get_ids(table))
            arrays.append(as_array(array, "The embeddings")[rows])
        return Embeddings(arrays[0], arrays[1], similarity, get_accelerator(vectors["clip"][1]))

    def validate_embeddings(self, embeddings: Embeddings) -> None:
        if embeddings.similarity not in ("cosine", "dot"):
            raise make_unknown_name_error("similarity", embeddings.similarity, ["cosine", "dot"])
        arrays = (embeddings.queries, embeddings.candidates)
        for table, array in zip(self.tables, arrays, strict=True):
            item_type = get_item_type(table)
            if array.shape != (expected := (len(table), arrays[0].shape[-1])):
                raise InputError(
                    f"The {item_type} embeddings have shape {array.shape}, not {expected}. Each "
                    "query and candidate needs one vector, all of the same dimension."
                )
            if position := find_non_finite(array):
                name = get_ids(table).iloc[position[0]]
                raise InputError(f"The embedding of {item_type} {name!r} has NaN or infinity.")

    def diagnose_embeddings(self, predictions: Predictions) -> Iterator[str]:
        if isinstance(predictions, Embeddings):
            arrays = (predictions.queries, predictions.candidates)
            for table, array in zip(self.tables, arrays, strict=True):
                yield from diagnostics.diagnose_embeddings(array, get_item_type(table))

    def validate_matrix(self, scores: Array, column_ids: pd.Series, column_type: str) -> None:
        shape, expected = tuple(scores.shape), (len(self), len(column_ids))
        if shape != expected:
            raise InputError(
                f"The scores have shape {shape}, and {self.name} expects {expected}: a row for "
                f"each {get_item_type(self.queries)} and a column for each {column_type}."
                + " Transpose them."
                * (shape[::-1] == expected)
            )
        if get_accelerator(scores) and scores.isfinite().all():
            return
        scores = as_array(scores, "The scores")
        if position := find_non_finite(scores):
            row, column = position
            raise InputError(
                f"The score of {get_ids(self.queries).iloc[row]!r} for {column_type} "
                f"{column_ids.tolist()[column]!r} (row {row}, column {column}) is "
                f"{scores[position]}. Scores must be finite."
            )

    def save(self, predictions: Predictions, stem: Path) -> Path:
        arrays: dict[str, Any] = {"format_version": FORMAT_VERSION}
        if isinstance(predictions, Embeddings):
            axes, arrays["similarity"] = self.embedding_axes, predictions.similarity
            ids = pd.concat(map(get_ids, self.tables))
            item_types = np.repeat([*map(get_item_type, self.tables)], [*map(len, self.tables)])
            vectors = np.concatenate([predictions.queries, predictions.candidates])
            for axis in axes:
                rows = np.flatnonzero(item_types == axis.item_type)
                arrays[f"{axis.item_type}_embeddings"] = vectors[rows[~ids.iloc[rows].duplicated()]]
        else:
            axes, arrays["scores"] = self.score_axes, as_array(predictions, "The scores")
        arrays |= {axis.role: np.array(axis.ids) for axis in axes}
        with storage.write_atomically(path := stem.with_name(f"{stem.name}.npz")) as temporary_path:
            (np.savez_compressed if "scores" in arrays else np.savez)(temporary_path, **arrays)
        return path

    def _read_files(self, source: PredictionSource) -> tuple[Self, Predictions]:
        if not is_array_file(source.files[0]):
            return self._read_answers(source)
        archive = Archive(source, self.score_axes, self.embedding_axes)
        if not (keys := archive.find_embedding_keys()):
            return self._read_scores(archive)
        arrays = list(map(archive.get_array, keys))
        indices, vectors = archive.index_ids(self.embedding_axes, arrays, keys), {}
        for axis, array, rows in zip(self.embedding_axes, arrays, indices, strict=True):
            vectors[axis.item_type] = (list(rows), array[list(rows.values())])
        benchmark = self._select_ids({x: ids for x, (ids, _) in vectors.items()})
        return benchmark, benchmark.arrange(
            vectors, str(archive.values.get("similarity", "cosine"))
        )
