"""TF-IDF vectors of words, n-grams or any other terms."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cache, partial
from typing import TYPE_CHECKING

import numpy as np

from egokit.metrics.tags import strip_tags

if TYPE_CHECKING:
    from scipy.sparse import csr_array

MAX_TERMS = 2000
MAX_NGRAM_LENGTH = 4

type Analyzer = Callable[[str], Iterable[Hashable]]
type Term = tuple[int, Hashable]  # The index of an analyzer, and one of its terms.


def list_distinct_words(text: str) -> list[str]:
    return list(dict.fromkeys(re.findall(r"\w+", strip_tags(text).lower())))


class TfidfVectorizer:
    """Concatenates one L2-normalised TF-IDF vector for each analyzer.

    Each analyzer keeps its `max_terms` most frequent terms. With `max_terms=None` the vocabulary is
    open: a term outside the corpus is weighted as if it occurred in one text.
    """

    def __init__(
        self,
        corpus: Iterable[str],
        analyzers: Sequence[Analyzer] = (list_distinct_words,),
        max_terms: int | None = MAX_TERMS,
        use_idf: bool = True,
    ) -> None:
        text_counts = Counter(corpus)

        @cache
        def compute_idf(frequency: int) -> float:
            return (
                float(np.log((1 + text_counts.total()) / np.float32(frequency))) if use_idf else 1
            )

        self.analyzers = analyzers
        self.unseen_idf = 0 if max_terms else compute_idf(1)
        self.idf: dict[Term, float] = {}
        for index, analyzer in enumerate(analyzers):
            frequencies = Counter[Hashable]()
            for text, count in text_counts.items():
                frequencies.update(dict.fromkeys(analyzer(text), count))
            for term, frequency in frequencies.most_common(max_terms):
                self.idf[index, term] = compute_idf(frequency)
        self.columns = {term: column for column, term in enumerate(self.idf)}

    def compute_weights(self, text: str) -> dict[Term, float]:
        vector: dict[Term, float] = {}
        for index, analyzer in enumerate(self.analyzers):
            weights = {
                (index, term): count * self.idf.get((index, term), self.unseen_idf)
                for term, count in Counter(analyzer(text)).items()
            }
            norm = math.hypot(*weights.values())
            vector |= {term: weight / norm for term, weight in weights.items() if weight}
        return vector

    def transform(self, texts: Iterable[str]) -> csr_array:
        """Return a float32 matrix with a row for each text and a column for each corpus term."""
        from scipy.sparse import csr_array  # Slow to import, and the registry imports this module.

        columns, values, offsets = [], [], [0]
        for weights in map(cache(self.compute_weights), texts):
            for term, weight in weights.items():
                if term in self.columns:
                    columns.append(self.columns[term])
                    values.append(weight)
            offsets.append(len(columns))
        shape = (len(offsets) - 1, max(1, len(self.columns)))
        return csr_array((np.array(values, np.float32), columns, offsets), shape).sorted_indices()


def _list_ngrams(length: int, text: str) -> list[tuple[str, ...]]:
    words = text.lower().split()
    return [tuple(words[start : start + length]) for start in range(len(words) - length + 1)]


class NgramSimilarity(TfidfVectorizer):
    """The cosine of TF-IDF n-gram vectors, averaged over n as in CIDEr."""

    def __init__(self, corpus: Iterable[str]) -> None:
        analyzers = [partial(_list_ngrams, n + 1) for n in range(MAX_NGRAM_LENGTH)]
        super().__init__(corpus, analyzers, max_terms=None)
        self._get_weights = cache(self.compute_weights)

    def compute_similarity(self, first: str, second: str) -> float:
        weights, other_weights = self._get_weights(first), self._get_weights(second)
        product = sum(weight * other_weights.get(term, 0) for term, weight in weights.items())
        return product / MAX_NGRAM_LENGTH

    def select_consensus(self, candidates: Sequence[str], texts: Sequence[str]) -> str:
        """Return the candidate that is most similar to `texts`. The first one wins a tie."""
        return max(
            candidates, key=lambda c: round(sum(self.compute_similarity(c, t) for t in texts), 9)
        )
