"""Ranking: each query orders all candidates, and each candidate orders all queries."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Self

import numpy as np
import pandas as pd

from egokit.benchmarks import diagnostics
from egokit.benchmarks.base import Evaluation, Predictions, Result, Subset
from egokit.benchmarks.matching import (
    TIE_RULE,
    Embeddings,
    Matching,
    describe_answers,
    describe_queries,
    get_ids,
    get_item_type,
    take_by_ids,
)
from egokit.benchmarks.readers.archives import Archive, Axis, get_item_types, get_row_type
from egokit.benchmarks.readers.ranked_lists import (
    ListsByDirection,
    RankedLists,
    parse_ranked_lists,
    read_ranked_lists,
    validate_candidates,
)
from egokit.benchmarks.readers.source import PredictionSource, format_option
from egokit.io.arrays import as_array
from egokit.metrics.arrays import Array, ScoreRows, get_accelerator, multiply_lazily
from egokit.metrics.clusters import Clusters
from egokit.metrics.intervals import average_estimates
from egokit.metrics.ranking import (
    RANK_METRICS,
    RECALL_CUTOFFS,
    RankStatistics,
    compute_rank_statistics,
)
from egokit.metrics.relevance import Relevance
from egokit.utils.errors import InputError, make_unknown_name_error

if TYPE_CHECKING:
    from egokit.metrics.graded import GradedStatistics

MAX_PAIRS = 10**10  # EK100 has 37 million.
TRUNCATION_NOTE = (
    "The {} lists are truncated: unlisted candidates tie for last place, and a rank that the "
    "lists do not determine is not reported."
)


@dataclass(frozen=True)
class Direction:
    """One direction of a ranking. `relevance` is None if equal labels mean relevant."""

    queries: pd.DataFrame
    candidates: pd.DataFrame
    clusters: Clusters
    relevance: Relevance | None

    @cached_property
    def labels(self) -> tuple[np.ndarray, np.ndarray]:
        """An integer for each query and each candidate, equal where they are relevant."""
        labels, _ = pd.factorize(pd.concat([self.queries.label, self.candidates.label]))
        queries, candidates = np.split(labels.astype(np.int32), [len(self.queries)])
        return queries, candidates

    def get_relevance_rows(self, rows: slice) -> np.ndarray:
        if self.relevance:
            return self.relevance.dense(rows)
        return np.asarray(self.labels[0][rows, None] == self.labels[1])

    @cached_property
    def items(self) -> pd.DataFrame:
        """The query columns of `Scores.items`. The truth is a most relevant candidate."""
        keys = self.relevance.find_best_labels() if self.relevance else self.labels
        truth_indices = find_first_indices(*keys)
        if self.relevance and "text" in self.queries and "text" in self.candidates:
            texts = self.queries.text.where(self.queries.text != "")
            same_text = find_first_indices(texts, self.candidates.text)
            truth_indices = np.where(same_text < 0, truth_indices, same_text)
        return describe_queries(self.queries, self.candidates, truth_indices)


def find_first_indices(keys: Array, candidate_keys: Array) -> np.ndarray:
    """Return the first position of each key in `candidate_keys`, or -1."""
    first = pd.Series(candidate_keys).reset_index(drop=True).drop_duplicates()
    return np.append(first.index, -1)[pd.Index(first).get_indexer(keys)]


@dataclass(frozen=True, kw_only=True)
class Ranking(Matching):
    """Items with an equal `label` are relevant, and the metrics are recall and rank.

    If `graded`, relevance is the overlap of `verbs` and `nouns`, and the metrics are mAP and nDCG.
    """

    graded: bool = False

    @property
    def metrics(self) -> list[str]:
        return ["mAP", "nDCG"] if self.graded else list(RANK_METRICS)

    @cached_property
    def relevance(self) -> Relevance:
        return Relevance.between(*self.tables)

    @property
    def direction_names(self) -> list[str]:
        has_texts = get_item_type(self.candidates) == "text"
        return ["v2t", "t2v"] if has_texts else ["ego2exo", "exo2ego"]

    @cached_property
    def directions(self) -> dict[str, Direction]:
        clusters, relevance = self.clusters, self.relevance if self.graded else None
        swapped = Clusters(clusters.candidates, clusters.queries, clusters.count)
        forward = Direction(self.queries, self.candidates, clusters, relevance)
        backward = Direction(
            self.candidates, self.queries, swapped, relevance and relevance.transpose()
        )
        return dict(zip(self.direction_names, (forward, backward), strict=True))

    @property
    def headline(self) -> list[tuple[str, str]]:
        if "v2t" not in self.direction_names:
            return [(x, "nDCG" if self.graded else "mean recall") for x in self.direction_names]
        if self.graded:
            return [("mean", metric) for metric in self.metrics]
        return [("v2t", metric) for metric in RECALL_CUTOFFS]

    @cached_property
    def score_axes(self) -> list[Axis]:
        if get_item_type(self.candidates) == "text":
            return self.embedding_axes
        views = zip(("ego", "exo"), self.tables, strict=True)
        return [Axis(view, table, get_ids(table).tolist()) for view, table in views]

    def describe(self) -> str:
        queries, candidates = (
            f"{len(table):,} {table['view'].iloc[0] + ' clips' if 'view' in table else 'texts'}"
            for table in self.tables
        )
        rule = ", with relevance graded by verbs and nouns" if self.graded else ""
        return f"{queries} and {candidates} rank each other{rule}."

    def preview(self, rows: int = 5) -> pd.DataFrame:
        return self.queries.filter(["clip_id", "start", "end", "text", "scenario"]).head(rows)

    def _select_ids(self, ids_by_type: Mapping[str, Collection[str]]) -> Self:
        item_types = ("ego", "exo") if "ego" in ids_by_type else map(get_item_type, self.tables)
        query_mask, candidate_mask = (
            get_ids(table).isin(list(ids_by_type[item_type]))
            for table, item_type in zip(self.tables, item_types, strict=True)
        )
        if self.graded or (query_mask.all() and candidate_mask.all()):
            return self._select_rows(query_mask, candidate_mask)
        # An item is also dropped if none of its relevant counterparts remains.
        is_relevant = self.candidates.label.isin(self.queries.label[query_mask])
        query_mask &= self.queries.label.isin(self.candidates.label[candidate_mask])
        is_complete = bool(candidate_mask[is_relevant].all())
        return self._select_rows(query_mask, candidate_mask & is_relevant, is_complete)

    def _select_rows(
        self, query_mask: pd.Series, candidate_mask: pd.Series, is_complete: bool = False
    ) -> Self:
        """If `is_complete`, candidates are dropped only together with their queries."""
        if query_mask.all() and candidate_mask.all():
            return self
        subset = self._make_partial(
            queries=self.queries[query_mask].reset_index(drop=True),
            candidates=self.candidates[candidate_mask].reset_index(drop=True),
        )
        has_dropped_pairs = get_item_type(self.candidates) == "clip" and subset.partial_of
        if is_complete or candidate_mask.all() or has_dropped_pairs:
            return subset
        count, total = len(subset.candidates), len(self.candidates)
        if not count:
            raise InputError(f"None of the {total:,} candidates of {self.name} is left.")
        return replace(
            subset,
            marks={**self.marks, "partial": f"{len(subset)}/{len(self)},{count}/{total}"},
            notes=(*self.notes, f"Only {count:,} of {total:,} candidates were ranked."),
        )

    def get_score_rows(self, predictions: Predictions) -> dict[str, ScoreRows]:
        """Validate the predictions, and return the scores of each direction that they cover."""
        if len(self) * len(self.candidates) > MAX_PAIRS:
            raise InputError(f"{self.name} has over {MAX_PAIRS:,} pairs to rank. Use fewer clips.")
        forward, backward = self.direction_names
        if isinstance(predictions, Embeddings):
            self.validate_embeddings(predictions)
            queries, candidates = predictions.normalize()
            return {
                forward: multiply_lazily(queries, candidates, predictions.device),
                backward: multiply_lazily(candidates, queries, predictions.device),
            }
        if not isinstance(predictions, Mapping):
            scores = self._to_matrix(predictions)
            return {forward: scores, backward: scores.T}
        return {
            # An object without a length computes its rows on demand.
            name: self._to_matrix(scores, name == backward)
            if hasattr(scores, "__len__")
            else scores
            for name, scores in predictions.items()
        }

    def _to_matrix(self, values: Predictions, is_transposed: bool = False) -> Array:
        scores = values.detach() if get_accelerator(values) else as_array(values, "The scores")
        column_type = get_item_type(self.candidates)
        self.validate_matrix(
            scores.T if is_transposed else scores, get_ids(self.candidates), column_type
        )
        return scores

    def _evaluate(self, predictions: Predictions) -> Evaluation:
        score_rows = self.get_score_rows(predictions)
        subsets: list[Subset] = []
        results, items, notes = [], [], list(self.diagnose_embeddings(predictions))
        for name, scores in score_rows.items():
            subset, table = self._rank_direction(name, scores)
            for result in subset.compute_results():
                cause = "no exact match" if result.metric == "mAP" else "nothing relevant"
                count = len(table) - result.estimate.count
                note = f"{count:,} {name} queries with {cause} were left out."
                results.append(replace(result, note=note) if count else result)
            if not subsets:
                relevance = self.directions[name].get_relevance_rows
                notes += diagnostics.diagnose_ranking(scores, relevance, len(table))
            if isinstance(scores, RankedLists) and scores.is_truncated:
                notes.append(TRUNCATION_NOTE.format(name))
            subsets.append(subset)
            items.append(table)
        if self.graded and len(subsets) == 2:
            results += map(average_directions, results[:2], results[2:])
        return Evaluation(subsets, results, pd.concat(items, ignore_index=True), notes)

    def _rank_direction(self, name: str, scores: ScoreRows) -> tuple[Subset, pd.DataFrame]:
        direction = self.directions[name]
        ranked_counts = np.full(len(direction.queries), len(direction.candidates))
        if isinstance(scores, RankedLists):
            ranked_counts = np.array(list(map(len, scores.lists)))
        statistics: GradedStatistics | RankStatistics
        if direction.relevance:
            from egokit.metrics.graded import compute_graded_statistics  # numba is slow to import.

            statistics = compute_graded_statistics(scores, direction.relevance, direction.clusters)
        else:
            statistics = compute_rank_statistics(scores, *direction.labels, direction.clusters)
            is_censored = (statistics.table.above >= ranked_counts) & (statistics.table.tied > 1)
            statistics = replace(statistics, is_censored=is_censored.to_numpy())
        tie_counts = statistics.table.tie_count
        ranked_counts[tie_counts == len(direction.candidates)] = 0
        answers = describe_answers(direction.candidates, statistics.top, tie_counts, ranked_counts)
        table = pd.concat([direction.items, answers, statistics.table], axis=1)
        table.insert(0, "subset", name)
        return Subset(name, direction.queries.reset_index(drop=True), statistics, TIE_RULE), table

    def _is_transposed(
        self, shape: tuple[int, ...], row_type: str | None, source: PredictionSource
    ) -> bool:
        """Whether a matrix has a row per candidate. An assumed orientation gets a note."""
        first, second = (axis.item_type for axis in self.score_axes)
        option = format_option("rows", second)
        if row_type:
            if (item_types := get_item_types(row_type)) not in ({first}, {second}):
                raise make_unknown_name_error("type of rows", row_type, [first, second])
            return item_types == {second}
        if len(shape) == 2 and shape[0] == shape[1]:
            source.notes.append(
                f"The matrix is square, and was assumed to have a row for each {first}. If it has "
                f"a row for each {second}, add {option}. Confirm the assumption with "
                f"{format_option('rows', first)}."
            )
        elif shape[::-1] == (expected := tuple(map(len, self.tables))):
            raise InputError(
                f"{source.name} has shape {shape}, and {self.name} expects {expected}: a row for "
                f"each {first}. Transpose it, or add {option}."
            )
        return False

    def _align_matrix(
        self, scores: np.ndarray, rows: Mapping[str, int], columns: Mapping[str, int]
    ) -> tuple[Self, np.ndarray]:
        first, second = (axis.item_type for axis in self.score_axes)
        subset = self._select_ids({first: rows, second: columns})
        scores = take_by_ids(scores, rows, get_ids(subset.queries))
        return subset, take_by_ids(scores.T, columns, get_ids(subset.candidates)).T

    def _read_scores(self, archive: Archive) -> tuple[Self, Predictions]:
        keys, source, matrices = archive.find_score_keys(), archive.source, {}
        for key in keys:
            if (scores := archive.get_array(key)).ndim != 2:
                return self, scores  # Scoring reports the shape.
            row_type = get_row_type(key) if len(keys) > 1 else archive.row_type or get_row_type(key)
            if archive.is_own_format:
                row_type = self.score_axes[0].item_type
            is_transposed = self._is_transposed(scores.shape, row_type, source)
            scores = scores.T if is_transposed else scores
            indices = archive.index_ids(self.score_axes, [scores, scores.T], keys)
            subset, scores = self._align_matrix(scores, *indices)
            matrices[self.direction_names[is_transposed]] = scores.T if is_transposed else scores
        if len(keys) == 1:
            return subset, scores
        return subset, {name: matrices[name] for name in self.direction_names}

    def _read_memory(
        self, predictions: Predictions, source: PredictionSource
    ) -> tuple[Self, Predictions]:
        if isinstance(predictions, Mapping):
            has_directions = predictions and set(predictions) <= set(self.direction_names)
            if has_directions and not any(isinstance(x, Mapping) for x in predictions.values()):
                return self, predictions
            lists = parse_ranked_lists(predictions, self.direction_names, source.name)
            return self._align_lists(lists, source)
        if not isinstance(predictions, pd.DataFrame) and getattr(predictions, "ndim", 0) != 2:
            return self, predictions
        if self._is_transposed(
            tuple(predictions.shape), (source.columns or {}).get("rows"), source
        ):
            predictions = predictions.T
        if isinstance(predictions, pd.DataFrame) and predictions.index.inferred_type == "string":
            scores = as_array(predictions, "The scores")
            axes = zip(predictions.axes, (scores, scores.T), self.score_axes, strict=True)
            rows, columns = (
                source.index_ids(list(map(str, ids)), values, axis.ids, axis.optional_ids)
                for ids, values, axis in axes
            )
            return self._align_matrix(scores, rows, columns)
        return self, predictions

    def _read_answers(self, source: PredictionSource) -> tuple[Self, Predictions]:
        return self._align_lists(read_ranked_lists(source, self.direction_names), source)

    def _align_lists(
        self, lists: ListsByDirection, source: PredictionSource
    ) -> tuple[Self, dict[str, RankedLists]]:
        masks = [pd.Series(True, table.index) for table in self.tables]
        lists_by_query = {}
        for index, name in enumerate(self.direction_names):
            if name in lists:
                query_ids, candidate_ids = (get_ids(self.tables[i]) for i in (index, 1 - index))
                ids, values = zip(*lists[name], strict=True)
                rows = source.index_ids(ids, values, query_ids)
                masks[index] = query_ids.isin(list(rows))
                lists_by_query[name] = {query: values[row] for query, row in rows.items()}
                validate_candidates(lists_by_query[name], set(candidate_ids), source.name)
        subset, scores = self._select_rows(*masks), {}
        for name, by_query in lists_by_query.items():
            direction = subset.directions[name]
            columns = {x: column for column, x in enumerate(get_ids(direction.candidates))}
            ranked = [
                [columns[x] for x in by_query[query] if x in columns]
                for query in get_ids(direction.queries)
            ]
            scores[name] = RankedLists(ranked, len(columns))
        return subset, scores


def average_directions(forward: Result, backward: Result) -> Result:
    """The directions share their clusters, so the mean includes their covariance."""
    estimate = average_estimates([forward.estimate, backward.estimate])
    estimate = replace(estimate, count=forward.estimate.count + backward.estimate.count)
    return Result("mean", forward.metric, estimate, TIE_RULE, forward.note or backward.note)
