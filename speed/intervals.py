"""Simulation of the intervals' coverage, false positive rate and width, on synthetic data.

Each trial draws new videos and two equally good models, whose quality varies by video. Run
`python speed/intervals.py [TRIALS] [KIND ...]` to print every rate as CSV.
"""

import sys
from collections import defaultdict
from collections.abc import Callable

import numpy as np
import pandas as pd

from egokit.metrics import ngrams
from egokit.metrics.captions import CaptionStatistics
from egokit.metrics.clusters import Clusters
from egokit.metrics.graded import compute_graded_statistics
from egokit.metrics.intervals import Estimate, average_estimates
from egokit.metrics.ranking import compute_choice_statistics, compute_rank_statistics
from egokit.metrics.relevance import Relevance

type Scorer = Callable[[np.ndarray, np.ndarray], dict[str, Estimate]]

CLIPS_PER_VIDEO = 12
VERB_COUNT, NOUN_COUNT = 6, 10
# The log-normal sigma of a model's quality per video, and the sd of its score offset per video.
SCENARIOS = {"noise": (0, 0), "quality": (0.3, 0), "offset": (0, 0.5)}


def score_both_directions(
    scores: np.ndarray, videos: np.ndarray, texts: np.ndarray, compute_statistics: Callable
) -> dict[str, Estimate]:
    """`videos` and `texts` are the clusters of the rows and the columns."""
    estimates, count = {}, max(videos.max(), texts.max()) + 1
    for name, matrix, clusters in (
        ("v2t", scores, (videos, texts)),
        ("t2v", scores.T, (texts, videos)),
    ):
        statistics = compute_statistics(name, matrix, Clusters(*clusters, count))
        for metric, estimate in statistics.estimate_metrics(np.arange(len(matrix))).items():
            estimates[f"{name} {metric}"] = estimate
    return estimates


def make_graded(videos: np.ndarray, rng: np.random.Generator) -> Scorer:
    """As in EK100: each video prefers some nouns, and the sentences belong to no video."""
    verbs = rng.integers(VERB_COUNT, size=len(videos))
    nouns = (
        rng.integers(NOUN_COUNT, size=videos.max() + 1)[videos] + rng.integers(5, size=len(videos))
    ) % NOUN_COUNT
    sentences = np.flatnonzero(rng.random(len(videos)) < 0.5)
    codes = 2 - sum(x[:, None] == x[sentences] for x in (verbs, nouns)).astype(np.uint16)
    forward = Relevance(
        np.array([1, 0.5, 0]), codes, np.arange(len(videos)), np.arange(len(sentences))
    )
    relevance, dense = {"v2t": forward, "t2v": forward.transpose()}, forward.dense()
    texts = videos.max() + 1 + np.arange(len(sentences)) % 61

    def score_model(quality: np.ndarray, offset: np.ndarray) -> dict[str, Estimate]:
        scores = 2 * quality[:, None] * dense + offset[:, None] + rng.normal(size=dense.shape)
        estimates = score_both_directions(
            np.float32(scores),
            videos,
            texts,
            lambda name, x, c: compute_graded_statistics(x, relevance[name], c),
        )
        for metric in ("mAP", "nDCG"):
            estimates[f"mean {metric}"] = average_estimates(
                [estimates[f"{x} {metric}"] for x in relevance]
            )
        return estimates

    return score_model


def make_labelled(
    videos: np.ndarray, rng: np.random.Generator, clip_labels: np.ndarray, texts: np.ndarray
) -> Scorer:
    labels = {"v2t": (clip_labels, np.arange(len(texts)))}
    labels["t2v"] = labels["v2t"][::-1]
    is_relevant = clip_labels[:, None] == np.arange(len(texts))

    def score_model(quality: np.ndarray, offset: np.ndarray) -> dict[str, Estimate]:
        scores = (
            1.5 * quality[:, None] * is_relevant
            + offset[:, None]
            + rng.normal(size=is_relevant.shape)
        )
        return score_both_directions(
            np.float32(scores),
            videos,
            texts,
            lambda name, x, c: compute_rank_statistics(x, *labels[name], c),
        )

    return score_model


def make_paired(videos: np.ndarray, rng: np.random.Generator) -> Scorer:
    """As in YouCook2: each clip has its own text."""
    return make_labelled(videos, rng, np.arange(len(videos)), videos)


def make_same_text(videos: np.ndarray, rng: np.random.Generator) -> Scorer:
    """About three clips, of any videos, share each text."""
    text_count = len(videos) // 3
    labels = rng.permutation(len(videos)) % text_count
    return make_labelled(videos, rng, labels, videos.max() + 1 + np.arange(text_count) % 61)


def make_choice(videos: np.ndarray, rng: np.random.Generator) -> Scorer:
    """As in EgoMCQ's `inter`: the other options are clips of any video."""
    rows = np.arange(len(videos))
    options = np.column_stack([rows, rng.integers(len(videos), size=(len(videos), 4))])
    is_answer = np.tile(np.arange(5) == 0, (len(videos), 1))
    clusters = Clusters(videos, videos[options], videos.max() + 1)

    def score_model(quality: np.ndarray, offset: np.ndarray) -> dict[str, Estimate]:
        scores = (
            1.5 * quality[:, None] * is_answer + offset[options] + rng.normal(size=options.shape)
        )
        return compute_choice_statistics(scores, is_answer, clusters).estimate_metrics(rows)

    return score_model


def make_captions(videos: np.ndarray, rng: np.random.Generator) -> Scorer:
    """A model replaces some words of each caption. METEOR counts only exact matches here."""
    words = rng.zipf(1.3, (len(videos), 7)) % 200

    def score_model(quality: np.ndarray, offset: np.ndarray) -> dict[str, Estimate]:
        is_kept = rng.normal(size=words.shape) < 0.5 * quality[:, None] + offset[:, None]
        predicted = np.where(is_kept, words, 200 + rng.integers(50, size=words.shape))
        items = [
            (" ".join(map(str, x)), (" ".join(map(str, y)),))
            for x, y in zip(predicted, words, strict=True)
        ]
        meteor = np.zeros((len(videos), 23))
        meteor[:, :2], meteor[:, [4, 5, 21, 22]] = 7, is_kept.sum(1, keepdims=True)
        meteor[:, 20] = (np.diff(is_kept * 1, prepend=0) > 0).sum(1)
        corpus, rouge = ngrams.Corpus(items), np.array([ngrams.compute_rouge_l(*x) for x in items])
        statistics = CaptionStatistics(
            corpus.compute_bleu_counts(), corpus.compute_cider(), meteor, rouge, videos
        )
        return statistics.estimate_metrics(np.arange(len(videos)))

    return score_model


KINDS = {
    "graded": make_graded,
    "paired": make_paired,
    "same_text": make_same_text,
    "choice": make_choice,
    "captions": make_captions,
}


def simulate(kind: str, scenario: str, video_count: int, trial_count: int) -> pd.DataFrame:
    """Return each metric's coverage and false positive rate, and its intervals' relative widths."""
    rng, (sigma, offset_sd) = np.random.default_rng(video_count), SCENARIOS[scenario]
    scores, differences = defaultdict(list), defaultdict(list)
    for _ in range(trial_count):
        weights = rng.lognormal(0, 0.5, video_count)  # Videos differ in length.
        sizes = 2 + rng.multinomial((CLIPS_PER_VIDEO - 2) * video_count, weights / weights.sum())
        videos = np.repeat(np.arange(video_count), sizes)
        score_model = KINDS[kind](videos, rng)
        first, second = (
            score_model(
                rng.lognormal(0, sigma, video_count)[videos],
                rng.normal(0, offset_sd, video_count)[videos],
            )
            for _ in range(2)
        )
        for metric in first:
            scores[metric] += [[*x[metric].summarize().values()] for x in (first, second)]
            differences[metric].append([*(first[metric] - second[metric]).summarize().values()])
    rows = []
    for metric in scores:
        (value, low, high), (change, change_low, change_high) = (
            np.transpose(x[metric]) for x in (scores, differences)
        )
        rows.append(
            {"kind": kind, "scenario": scenario, "videos": video_count, "metric": metric}
            | {"coverage": np.mean((low <= value.mean()) & (value.mean() <= high))}
            | {"false positives": np.mean((change_low > 1e-12) | (change_high < -1e-12))}
            | {"width": np.mean(high - low) / (3.92 * value.std())}
            | {"difference width": np.mean(change_high - change_low) / (3.92 * change.std())}
        )
    return pd.DataFrame(rows)


if __name__ == "__main__":
    trial_count = int(sys.argv[1]) if sys.argv[1:] else 200
    table = pd.concat(
        simulate(kind, scenario, video_count, trial_count)
        for kind in sys.argv[2:] or KINDS
        for scenario in SCENARIOS
        for video_count in (3, 8, 20)
    )
    print(table.round(3).to_csv(index=False))
