"""The statistics of BLEU, CIDEr-D and ROUGE-L for a whole corpus at once.

The definitions are pycocoevalcap's, quirks included, and tests compare the two item by item.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
from scipy import sparse

from egokit.metrics import CaptionItem

MAX_NGRAM_ORDER = 4
CIDER_SIGMA = 6.0
ROUGE_BETA = 1.2


def _count_ngrams(sentences: Sequence[list[str]]) -> Iterator[sparse.csr_array]:
    """Yield a (sentences, n-grams) matrix of counts for each n from 1."""
    words, vocabulary = pd.factorize(np.array([w for s in sentences for w in s], object))
    sentence = np.repeat(np.arange(len(sentences)), [len(s) for s in sentences])
    starts, grams = np.arange(len(words)), words
    for n in range(1, MAX_NGRAM_ORDER + 1):
        shape = (len(sentences), grams.max(initial=0) + 1)
        yield sparse.csr_array((np.ones(len(grams)), (sentence[starts], grams)), shape)
        # Extend each n-gram by the next word, if that is in the same sentence.
        is_extendable = np.append(sentence, -1)[starts + n] == sentence[starts]
        starts = starts[is_extendable]
        grams, _ = pd.factorize(grams[is_extendable] * len(vocabulary) + words[starts + n])


class Corpus:
    """Tokenized items, as pairs of a prediction and one ground-truth caption."""

    def __init__(self, items: Sequence[CaptionItem]) -> None:
        self.items = items
        self.item = np.repeat(
            np.arange(len(items)), [len(ground_truths) for _, ground_truths in items]
        )
        texts = [prediction for prediction, _ in items]
        texts += [text for _, ground_truths in items for text in ground_truths]
        rows: dict[str, int] = {}
        row = np.array([rows.setdefault(text, len(rows)) for text in texts])
        sentences = [text.split() for text in rows]
        self.lengths = np.array([len(words) for words in sentences])
        self.counts = list(_count_ngrams(sentences))
        # Rows of `lengths` and `counts`: one for each item, and then two for each pair.
        self.predictions = row[: len(items)]
        self.prediction, self.ground_truth = self.predictions[self.item], row[len(items) :]
        self.shared = [c[self.prediction].minimum(c[self.ground_truth]) for c in self.counts]

    def compute_bleu_counts(self) -> np.ndarray:
        """Return each item's length, closest ground-truth length, matched and total n-grams."""
        length, truth_lengths = self.lengths[self.predictions], self.lengths[self.ground_truth]
        order = np.lexsort((truth_lengths, np.abs(truth_lengths - length[self.item]), self.item))
        closest = truth_lengths[order[np.searchsorted(self.item, np.arange(len(length)))]]
        matched = []
        for shared in map(sparse.coo_array, self.shared):
            # An n-gram's count is clipped to its maximum over the ground-truth captions.
            ngram_count = shared.shape[1]
            clipped = (
                pd.Series(shared.data)
                .groupby(self.item[shared.row] * ngram_count + shared.col)
                .max()
            )
            matched.append(np.bincount(clipped.index // ngram_count, clipped, len(length)))
        totals = [np.maximum(length - n, 0) for n in range(MAX_NGRAM_ORDER)]
        return np.column_stack([length, closest, *matched, *totals])

    def compute_cider(self) -> np.ndarray:
        """Return each item's CIDEr-D. NaN if all ground truths are equal: every weight is 0."""
        if len({frozenset(ground_truths) for _, ground_truths in self.items}) < 2:
            return np.full(len(self.items), np.nan)
        shape = (len(self.items), len(self.lengths))
        ground_truths_by_item = sparse.csr_array(
            (np.ones(len(self.item)), (self.item, self.ground_truth)), shape
        )
        similarity = np.zeros(len(self.item))
        for counts, shared in zip(self.counts, self.shared, strict=True):
            document_frequency = np.bincount(
                (ground_truths_by_item @ counts).indices, minlength=counts.shape[1]
            )
            weights = (np.log(len(self.items)) - np.log(np.maximum(document_frequency, 1))) ** 2
            norms = np.sqrt(counts.power(2) @ weights)
            scale = norms[self.prediction] * norms[self.ground_truth]
            overlap = shared.multiply(counts[self.ground_truth]) @ weights
            similarity += overlap / np.where(scale > 0, scale, 1)
        bigrams = np.maximum(self.lengths - 1, 0)  # pycocoevalcap's definition of length.
        length_difference = bigrams[self.prediction] - bigrams[self.ground_truth]
        similarity *= np.exp(-(length_difference**2) / (2 * CIDER_SIGMA**2))
        return np.asarray(
            10 / MAX_NGRAM_ORDER * np.bincount(self.item, similarity) / np.bincount(self.item)
        )


def _compute_lcs_length(first: list[str], second: list[str]) -> int:
    """Return the length of the longest lcs_length subsequence.

    A row of the dynamic-programming table is one integer, with a 0 bit wherever the row
    increases (Crochemore et al., 2001).
    """
    positions: dict[str, int] = {}
    for index, word in enumerate(first):
        positions[word] = positions.get(word, 0) | 1 << index
    row = full = (1 << len(first)) - 1
    for word in second:
        if matches := row & positions.get(word, 0):
            row = (row + matches) | (row - matches)
    return len(first) - (row & full).bit_count()


def compute_rouge_l(prediction: str, ground_truths: Sequence[str]) -> float:
    """Return ROUGE-L. Precision and recall are each maximized over the ground truths."""
    words, precision, recall = prediction.split(" "), 0.0, 0.0
    for ground_truth in ground_truths:
        truth_words = ground_truth.split(" ")
        lcs_length = _compute_lcs_length(words, truth_words)
        precision, recall = (
            max(precision, lcs_length / len(words)),
            max(recall, lcs_length / len(truth_words)),
        )
    if not precision:
        return 0.0
    return (1 + ROUGE_BETA**2) * precision * recall / (recall + ROUGE_BETA**2 * precision)
