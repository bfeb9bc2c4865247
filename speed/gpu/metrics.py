"""EK100's mAP and nDCG, with intervals, from a similarity tensor on the accelerator."""

import time
from collections.abc import Callable

import numpy as np
import pandas as pd
import torch

from egokit.benchmarks.ranking import Ranking
from egokit.benchmarks.scores import Scores
from egokit.utils.devices import get_device

COLUMNS = ["value", "ci_low", "ci_high"]


def make_benchmark(clip_count: int, sentence_count: int) -> Ranking:
    """Generate annotations with EK100's numbers of videos and classes, and skewed frequencies."""
    rng = np.random.default_rng(0)
    verbs, nouns = (
        rng.choice(
            count, clip_count, p=(weights := 1 / np.arange(2, count + 2) ** 1.2) / weights.sum()
        ).tolist()
        for count in (97, 300)
    )
    ids = [f"c{n}" for n in range(clip_count)]
    videos = [f"v{n * 138 // clip_count}" for n in range(clip_count)]
    actions = {"text": ids, "verbs": list(zip(verbs)), "nouns": list(zip(nouns))}
    clips = pd.DataFrame({"clip_id": ids, "video_id": videos, "view": "ego", **actions})
    sentences = pd.DataFrame({"text_id": ids, **actions}).sample(sentence_count, random_state=0)
    return Ranking(
        name="synthetic", queries=clips, candidates=sentences.reset_index(drop=True), graded=True
    )


def time_scoring(compute_scores: Callable[[], Scores]) -> tuple[float, pd.DataFrame]:
    """Return the median time of five runs after a warm-up. Scoring synchronizes the device."""
    seconds = []
    for _ in range(6):
        start = time.perf_counter()
        results = compute_scores().results
        seconds.append(time.perf_counter() - start)
    return float(np.median(seconds[1:])), results[COLUMNS]


def measure(is_small: bool) -> list[dict]:
    benchmark = make_benchmark(*((400, 160) if is_small else (9668, 3842)))
    relevance = torch.tensor(benchmark.relevance.dense(), dtype=torch.float32).to(get_device())
    torch.manual_seed(0)
    similarity = relevance + 0.3 * torch.randn_like(relevance)
    peer_seconds, expected = time_scoring(lambda: benchmark.score(similarity.cpu().numpy()))
    seconds, actual = time_scoring(lambda: benchmark.score(similarity))
    np.testing.assert_allclose(actual, expected, atol=1e-9)
    return [
        {
            "job": f"mAP, nDCG and intervals, {len(benchmark):,} x {len(benchmark.candidates):,}",
            "peer": "copy the tensor to the CPU and score it there",
            "peer_seconds": peer_seconds,
            "seconds": seconds,
            "agreement": "scores and intervals within 1e-9",
        }
    ]
