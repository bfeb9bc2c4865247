"""BLEU-4, METEOR, ROUGE-L and CIDEr, as pycocoevalcap computes them."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np

from egokit.metrics import CaptionItem
from egokit.metrics.intervals import Estimate, estimate_from_sums, estimate_mean
from egokit.metrics.java import tokenize_ptb
from egokit.metrics.meteor import compute_meteor, start_alignment

# Scripts without spaces between words: kana and Han; Thai, Lao, Myanmar and Khmer.
CJK = "\u3041-\u30ff\u3400-\u9fff\U00020000-\U0003ffff"
SOUTHEAST_ASIAN = "\u0e01-\u0eff\u1000-\u109f\u1780-\u17ff"
CJK_PUNCTUATION = re.compile("[\u3000-\u303f\uff01-\uff0f\uff1a-\uff1f]")


def tokenize_characters(texts: list[str]) -> list[str]:
    """Tokenize as COCO does, but split scripts without spaces into characters."""
    character = re.compile(f"[{CJK}{SOUTHEAST_ASIAN}]")
    return tokenize_ptb([character.sub(r" \g<0> ", CJK_PUNCTUATION.sub(" ", t)) for t in texts])


# `paper` keeps case and punctuation, and splits on white space alone.
PROTOCOLS: dict[str, Callable[[list[str]], list[str]]] = {
    "paper": list,
    "coco": tokenize_ptb,
    "character": tokenize_characters,
}


def tokenize(items: Sequence[CaptionItem], protocol: str) -> list[CaptionItem]:
    texts = [text for _, ground_truths in items for text in ground_truths]
    texts += [prediction for prediction, _ in items]
    # The Java programs read one text per line, so every line break becomes a space.
    tokenized = iter(PROTOCOLS[protocol]([" ".join(text.split()) for text in texts]))
    ground_truths = [tuple(islice(tokenized, len(captions))) for _, captions in items]
    return list(zip(tokenized, ground_truths, strict=True))


def compute_cider(items: Sequence[CaptionItem]) -> np.ndarray:
    """Return each tokenized item's CIDEr-D, from 0 to 10."""
    from egokit.metrics import ngrams  # SciPy is slow to import.

    return ngrams.Corpus(items).compute_cider()


def compute_bleu(sums: np.ndarray) -> np.ndarray:
    """Return BLEU-4 of each row of summed statistics, with pycocoevalcap's guards against zero."""
    precision = ((sums[:, 2:6] + 1e-15) / (sums[:, 6:] + 1e-9)).prod(1) ** 0.25
    length_ratio = (sums[:, 0] + 1e-15) / (sums[:, 1] + 1e-9)
    return precision * np.exp(np.minimum(1 - 1 / length_ratio, 0))


@dataclass(frozen=True)
class CaptionStatistics:
    """One row per item. CIDEr's document frequencies are those of the whole corpus."""

    bleu: np.ndarray
    cider: np.ndarray
    meteor: np.ndarray
    rouge: np.ndarray
    videos: np.ndarray

    def estimate_metrics(self, rows: np.ndarray) -> dict[str, Estimate]:
        videos = self.videos[rows]
        return {
            "BLEU-4": estimate_from_sums(self.bleu[rows], videos, compute_bleu, (0, 1)),
            "METEOR": estimate_from_sums(self.meteor[rows], videos, compute_meteor, (0, 1)),
            "ROUGE-L": estimate_mean(self.rouge[rows], videos, (0, 1)),
            "CIDEr": estimate_mean(self.cider[rows], videos, (0, 10)),
        }


def compute_caption_statistics(
    corpora: Sequence[Sequence[CaptionItem]], videos: np.ndarray
) -> list[CaptionStatistics]:
    """Score several tokenized versions of one corpus, which share METEOR's Java processes."""
    all_items = [item for corpus in corpora for item in corpus]
    with start_alignment(all_items) as wait_for_alignment:
        from egokit.metrics import ngrams  # SciPy loads while Java runs.

        counts = [(c.compute_bleu_counts(), c.compute_cider()) for c in map(ngrams.Corpus, corpora)]
        rouge = {item: ngrams.compute_rouge_l(*item) for item in set(all_items)}
        alignments = np.split(wait_for_alignment(), len(corpora))
    return [
        CaptionStatistics(bleu, cider, meteor, np.array([rouge[item] for item in corpus]), videos)
        for corpus, (bleu, cider), meteor in zip(corpora, counts, alignments, strict=True)
    ]
