"""Notes about predictions that are probably a mistake, and errors for unscorable captions."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence

import numpy as np

from egokit.metrics import CaptionItem
from egokit.metrics.arrays import ScoreRows, copy_as_floats, to_numpy
from egokit.metrics.captions import CJK, SOUTHEAST_ASIAN
from egokit.utils.errors import InputError

SAMPLED_BLOCK_COUNT, BLOCK_ROWS = 16, 16
LOW_QUANTILE = 0.4  # By chance, a correct candidate scores above half of the candidates.
MIN_Z_SCORE = 3.5
UNIFORM_SD = 12**-0.5
MAX_MATCHING_PAIRS = 50_000  # Two natural texts of 1,000 words have about 20,000.
# A run that is too long for one word, or a text that is a single run.
UNSEGMENTED = re.compile(rf"[{CJK}]{{7}}|[{SOUTHEAST_ASIAN}]{{16}}|\A[{CJK}]{{3,}}\W*\Z")


def _diagnose_quantiles(quantiles: Collection[float]) -> Iterator[str]:
    """`quantiles` are the fractions of all candidates that the correct ones outscore."""
    error = UNIFORM_SD / np.sqrt(len(quantiles) or 1)
    if len(quantiles) and np.mean(list(quantiles)) < min(LOW_QUANTILE, 0.5 - MIN_Z_SCORE * error):
        yield (
            "The scores are far below chance: a higher score must mean a better match, so negate "
            "them if they are distances, losses or ranks."
        )


def diagnose_ranking(
    scores: ScoreRows, get_relevance: Callable[[slice], np.ndarray], query_count: int
) -> Iterator[str]:
    """Check a sample of the queries, which takes negligible time."""
    quantiles, is_argsort = {}, True
    step = max(BLOCK_ROWS, -(-query_count // SAMPLED_BLOCK_COUNT))
    for rows in (slice(start, start + BLOCK_ROWS) for start in range(0, query_count, step)):
        block = scores[rows]
        # A few consecutive integers may be real scores.
        is_argsort &= "int" in str(block.dtype) and block.shape[1] > 5
        for row, relevance in zip(
            to_numpy(copy_as_floats(block)), get_relevance(rows), strict=True
        ):
            ordered = np.sort(row)
            is_argsort = is_argsort and bool((np.diff(ordered) == 1).all())
            if best := relevance.max():
                # Queries with the same correct candidates are not independent, so they count once.
                columns = np.flatnonzero(relevance == best)
                ranks = [ordered.searchsorted(row[columns], side) for side in ("left", "right")]
                quantiles[columns[0]] = np.mean(ranks) / len(row)
    yield from _diagnose_quantiles(quantiles.values())
    if is_argsort:
        yield (
            "Each row holds consecutive integers: if they are the indices from a sort, give the "
            "scores that were sorted instead."
        )


def diagnose_choices(scores: np.ndarray, positive_mask: np.ndarray) -> Iterator[str]:
    answers = scores[positive_mask][:, None]
    yield from _diagnose_quantiles(((scores < answers).mean(1) + (scores <= answers).mean(1)) / 2)
    if len(scores) >= 20 and np.array_equal(scores, positive_mask):
        yield "Every choice is correct: check that these are not the labels."


def diagnose_embeddings(vectors: np.ndarray, item_type: str) -> Iterator[str]:
    if zero_count := len(vectors) - np.count_nonzero(vectors.any(1)):
        yield (
            f"{zero_count:,} of {len(vectors):,} {item_type} embeddings are all zeros, and so are "
            "equally similar to everything."
        )


def diagnose_copied_captions(items: Sequence[CaptionItem]) -> Iterator[str]:
    def split_words(text: str) -> list[str]:
        return text.lower().rstrip(". ").split()

    count = sum(split_words(text) in map(split_words, truths) for text, truths in items)
    if count > 0.95 * len(items):
        yield (
            f"{count:,} of {len(items):,} predictions equal one of their ground-truth captions: "
            "check that the ground truth was not saved in their place."
        )


def diagnose_empty_captions(items: Sequence[CaptionItem]) -> Iterator[str]:
    if count := sum(not prediction.strip() for prediction, _ in items):
        yield f"{count:,} of {len(items):,} predictions are empty, and score 0."


def diagnose_segmentation(items: Sequence[CaptionItem]) -> Iterator[str]:
    """Word-based metrics are meaningless for unsegmented text: raise an error if most is."""

    def is_unsegmented(text: str) -> bool:
        return not text.isascii() and bool(UNSEGMENTED.search(text))

    count = sum(is_unsegmented(text) or any(map(is_unsegmented, truths)) for text, truths in items)
    message = (
        f"{count:,} of {len(items):,} items have a caption without spaces between its words, "
        "which would count as one word. Apply word segmentation to the predictions and the "
        "ground truth, or add --protocol character."
    )
    if 2 * count > len(items):
        raise InputError(message)
    if count:
        yield message


def validate_repetition(items: Sequence[CaptionItem], ids: Sequence[str]) -> None:
    """METEOR's time and memory grow with the number of pairs of words that match."""

    def count_stems(text: str) -> Counter[str]:
        return Counter(token[:3] for token in re.findall(r"[^\W_]+|\S", text.lower()))

    for name, (prediction, ground_truths) in zip(ids, items, strict=True):
        for truth in ground_truths:
            if len(prediction) * len(truth) > MAX_MATCHING_PAIRS:
                stems = count_stems(truth)
                count = sum(stems[x] * repeats for x, repeats in count_stems(prediction).items())
                if count > MAX_MATCHING_PAIRS:
                    raise InputError(
                        f"The prediction and the ground truth of {name!r} have {count:,} pairs of "
                        f"matching words, over METEOR's limit of {MAX_MATCHING_PAIRS:,}. Remove "
                        "the repeated text."
                    )
