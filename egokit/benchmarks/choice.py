"""Multiple choice: each query selects one of a few candidate clips."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd

from egokit.benchmarks import diagnostics
from egokit.benchmarks.base import Evaluation, Predictions, Subset
from egokit.benchmarks.matching import (
    TIE_RULE,
    Embeddings,
    Matching,
    describe_answers,
    describe_queries,
    get_display_texts,
    get_ids,
    get_item_type,
    take_by_ids,
)
from egokit.benchmarks.readers.archives import Archive, Axis
from egokit.benchmarks.readers.choices import UNANSWERED, parse_choices, read_choices
from egokit.benchmarks.readers.source import PredictionSource, format_option, get_labelled_values
from egokit.io.arrays import as_array
from egokit.io.tables import as_text
from egokit.metrics.arrays import map_blocks
from egokit.metrics.ranking import compute_choice_statistics
from egokit.utils.errors import InputError

SUBSETS = ["inter", "intra", "ego2exo", "exo2ego", "all"]


@dataclass(frozen=True, kw_only=True)
class Choice(Matching):
    """Each query has a `question_id`, a `subset`, a tuple of clip ids as `options`, and the index
    of the correct one as `answer`."""

    @cached_property
    def options(self) -> np.ndarray:
        """The row of `candidates` for each option of each question."""
        ids = np.array(self.queries.options.tolist(), object)
        return np.reshape(pd.Index(self.candidates.clip_id).get_indexer(ids.ravel()), ids.shape)

    @cached_property
    def positive_mask(self) -> np.ndarray:
        """For each option of each question, whether it is the answer."""
        return np.equal.outer(self.queries.answer.to_numpy(), np.arange(self.options.shape[1]))

    @cached_property
    def score_axes(self) -> list[Axis]:
        return [Axis("question", self.queries, self.queries.question_id.tolist())]

    @cached_property
    def _questions(self) -> pd.DataFrame:
        """The queries, with the further columns of their correct clips."""
        queries = self.queries.reset_index(drop=True)
        clips = self.candidates.iloc[self.options[self.positive_mask]].reset_index(drop=True)
        return queries.join(clips.drop(columns=queries.columns, errors="ignore"))

    @property
    def metrics(self) -> list[str]:
        return ["accuracy"]

    @property
    def headline(self) -> list[tuple[str, str]]:
        return [(name, "accuracy") for name in SUBSETS if (self.queries.subset == name).any()]

    def describe(self) -> str:
        query_type, option_count = get_item_type(self.queries), self.options.shape[1]
        return f"In {len(self):,} questions, a {query_type} picks one of {option_count} clips."

    def preview(self, rows: int = 5) -> pd.DataFrame:
        texts = get_display_texts(self.candidates).to_numpy()[self.options[:rows]]
        questions = self.queries.head(rows)[["subset", "text", "answer"]]
        return questions.assign(options=list(map(" / ".join, texts)))

    def _select_ids(self, ids_by_type: Mapping[str, Collection[str]]) -> Self:
        if "question" in ids_by_type:
            mask = self.queries.question_id.isin(list(ids_by_type["question"]))
        else:
            has_clip = self.candidates.clip_id.isin(list(ids_by_type["clip"])).to_numpy()
            mask = get_ids(self.queries).isin(list(ids_by_type[get_item_type(self.queries)]))
            mask &= has_clip[self.options].all(1)
        if mask.all():
            return self
        return self._make_partial(
            queries=self.queries[mask].reset_index(drop=True),
            candidates=self.candidates.iloc[np.unique(self.options[mask])].reset_index(drop=True),
        )

    def get_option_scores(self, predictions: Predictions) -> np.ndarray:
        """Validate the predictions, and return them as a (questions, options) matrix."""
        return self._parse_predictions(predictions)[0]

    def _parse_predictions(self, predictions: Predictions) -> tuple[np.ndarray, np.ndarray]:
        """Return the option scores, and a mask of the unanswered questions."""
        option_count, is_unanswered = self.options.shape[1], np.zeros(len(self), bool)
        if isinstance(predictions, Embeddings):
            self.validate_embeddings(predictions)
            queries, candidates = predictions.normalize()
            # Summed element by element, so that equal options get exactly equal scores.
            (scores,) = map_blocks(
                lambda rows: [(queries[rows, None] * candidates[self.options[rows]]).sum(2)],
                len(self),
                option_count * queries.shape[1],
            )
        else:
            try:
                scores = as_array(predictions, "The scores")
            except InputError:
                if not isinstance(predictions, Sequence | pd.Series | np.ndarray):
                    raise
                scores = np.fromiter(predictions, object)  # Letters or sentences.
            if scores.shape[:1] == (len(self),) and scores.size == self.options.size:
                scores = scores.reshape(len(self), -1)  # Without the axes that batching added.
            elif scores.shape[:1] == (len(self),) == (scores.size,):
                choices = parse_choices(
                    scores.ravel().tolist(), self.score_axes[0].ids, option_count
                )
                scores = np.equal.outer(choices, np.arange(option_count)).astype(np.float32)
                is_unanswered = choices == UNANSWERED
                scores[self.positive_mask & is_unanswered[:, None]] = -1  # No credit for the tie.
        self.validate_matrix(scores, pd.Series(range(option_count)), "option")
        return scores, is_unanswered

    def _evaluate(self, predictions: Predictions) -> Evaluation:
        scores, is_unanswered = self._parse_predictions(predictions)
        clusters = replace(self.clusters, candidates=self.clusters.candidates[self.options])
        statistics = compute_choice_statistics(scores, self.positive_mask, clusters)
        questions, tie_counts = self._questions, statistics.table.tie_count
        top = np.take_along_axis(self.options, statistics.top, 1)
        ranked_counts = np.where((tie_counts == scores.shape[1]) | is_unanswered, 0, top.shape[1])
        answers = describe_answers(self.candidates, top, tie_counts, ranked_counts)
        answers.loc[is_unanswered, ["answer", "answer_id"]] = ["(no answer)", ""]
        items = describe_queries(self.queries, self.candidates, self.options[self.positive_mask])
        items = pd.concat([questions.subset, items, answers, statistics.table], axis=1)
        subsets = [
            Subset(name, questions[questions.subset == name], statistics, TIE_RULE)
            for name, _ in self.headline
        ]
        notes = [
            *self.diagnose_embeddings(predictions),
            *diagnostics.diagnose_choices(
                scores[~is_unanswered], self.positive_mask[~is_unanswered]
            ),
        ]
        if count := is_unanswered.sum():
            notes.append(
                f"{count:,} of {len(self):,} answers select no single option, and count as "
                f"incorrect. The first is {questions.question_id[is_unanswered.argmax()]!r}."
            )
        results = [result for subset in subsets for result in subset.compute_results()]
        return Evaluation(subsets, results, items.assign(id=questions.question_id), notes)

    def _read_scores(self, archive: Archive) -> tuple[Self, Predictions]:
        (key,) = archive.find_score_keys()
        scores = np.array(archive.labels[key]) if key in archive.labels else archive.get_array(key)
        if scores.shape[::-1] == self.options.shape != scores.shape:
            return self, scores  # Scoring reports the shape.
        (rows,) = archive.index_ids(self.score_axes, [scores], [key])
        subset = self._select_ids({"question": rows})
        scores = take_by_ids(scores, rows, subset.queries.question_id)
        is_inferred = (
            key not in ("scores", archive.selected.get("scores")) and len(archive.values) > 1
        )
        if is_inferred and np.array_equal(subset.get_option_scores(scores), subset.positive_mask):
            hint = f"Name the predictions with {format_option('prediction')}."
            raise archive.make_error(f"has the ground truth in {key!r}.", hint)
        return subset, scores

    def _read_answers(self, source: PredictionSource) -> tuple[Self, Predictions]:
        ids, cells = read_choices(source, self.queries, self.options.shape[1])
        if ids is None:
            ids = self.score_axes[0].ids
            if len(cells) != len(ids):
                cells = [cell for cell in cells if as_text(cell).strip()]
            if len(cells) != len(ids):
                raise InputError(
                    f"{source.name} has {len(cells):,} choices for {len(ids):,} questions."
                )
        return self._align_choices(ids, cells, source)

    def _read_memory(
        self, predictions: Predictions, source: PredictionSource
    ) -> tuple[Self, Predictions]:
        if labelled := get_labelled_values(predictions):
            return self._align_choices(*labelled, source)
        return self, predictions

    def _align_choices(
        self, ids: Sequence[str], cells: Sequence[object], source: PredictionSource
    ) -> tuple[Self, list[object]]:
        rows = source.index_ids(ids, cells, self.score_axes[0].ids)
        subset = self._select_ids({"question": rows})
        return subset, [cells[rows[name]] for name in subset.queries.question_id.tolist()]
