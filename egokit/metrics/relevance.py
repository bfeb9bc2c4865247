"""Graded relevance between actions: the mean of their verb overlap and their noun overlap."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

CLASS_COLUMNS = ["verbs", "nouns"]
ClassSets = Iterable[tuple[int, ...]]


def compute_overlap(
    query_sets: ClassSets, candidate_sets: ClassSets
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the IoU matrix of the distinct sets, each query's row and each candidate's column."""
    (rows, row_sets), (columns, column_sets) = (
        pd.factorize(pd.Series(list(sets), dtype=object)) for sets in (query_sets, candidate_sets)
    )
    members = pd.Series([*row_sets, *column_sets]).explode().dropna()
    class_indices, classes = pd.factorize(members)
    multi_hot = np.zeros((len(row_sets) + len(column_sets), len(classes)), np.float32)
    multi_hot[members.index, class_indices] = 1
    queries, candidates = np.split(multi_hot, [len(row_sets)])
    intersection = (queries @ candidates.T).astype(np.float64)
    union = queries.sum(1)[:, None] + candidates.sum(1) - intersection
    return intersection / np.maximum(union, 1), rows, columns


@dataclass(frozen=True)
class Relevance:
    """Query i and candidate j have relevance `levels[codes[queries[i], candidates[j]]]`.

    EK100's 37 million pairs take a few dozen values, so this form is small and stays in cache.
    """

    levels: np.ndarray  # Descending.
    codes: np.ndarray
    queries: np.ndarray
    candidates: np.ndarray

    @classmethod
    def between(cls, queries: pd.DataFrame, candidates: pd.DataFrame) -> Relevance:
        """Build from two tables whose `verbs` and `nouns` are tuples of class ids."""
        query_labels, candidate_labels = (
            table.groupby(CLASS_COLUMNS, sort=False).ngroup() for table in (queries, candidates)
        )
        queries = queries[~query_labels.duplicated()]
        candidates = candidates[~candidate_labels.duplicated()]
        values, codes = [], []
        for column in CLASS_COLUMNS:
            overlaps, rows, columns = compute_overlap(queries[column], candidates[column])
            code, value = pd.factorize(overlaps.ravel())
            values.append(value)
            codes.append(code.astype(np.uint16).reshape(overlaps.shape)[rows].take(columns, 1))
        negated, merged = np.unique(-np.add.outer(*values) / 2, return_inverse=True)
        table = merged.reshape(len(values[0]), -1).astype(np.uint16)[codes[0], codes[1]]
        return cls(-negated + 0.0, table, query_labels.to_numpy(), candidate_labels.to_numpy())

    def transpose(self) -> Relevance:
        codes = np.ascontiguousarray(self.codes.T)
        return Relevance(self.levels, codes, self.candidates, self.queries)

    @cached_property
    def level_counts(self) -> np.ndarray:
        """For each row of `codes`, the number of candidates at each level."""
        sizes = np.bincount(self.candidates, minlength=self.codes.shape[1]).astype(float)
        return np.array([np.bincount(row, sizes, len(self.levels)) for row in self.codes], int)

    def find_best_labels(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the label of each query's most relevant candidates, and the candidates' labels."""
        return self.codes.argmin(1)[self.queries], self.candidates

    def dense(self, rows: slice = slice(None)) -> np.ndarray:
        """Return these rows of the (queries, candidates) relevance matrix."""
        return self.levels[self.codes[self.queries[rows]].take(self.candidates, 1)]
