"""METEOR 1.5: its jar aligns each caption, and its formula reduces the statistics here."""

import re
import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from egokit.metrics import CaptionItem, java, paraphrases, synonyms
from egokit.utils.prefetch import count_cpus

# The jar's English parameters, and its weights for exact, stem, synonym and paraphrase matches.
ALPHA, BETA, GAMMA, DELTA = 0.85, 0.2, 0.6, 0.75
STAGE_WEIGHTS = np.array([1.0, 0.6, 0.8, 0.6])
LINES_PER_PROCESS = 3000  # Fewer do not amortize the start of another JVM.
# In such a text, the jar's normalizer only separates the punctuation. A last word of
# one or two letters, or "rev", may be an abbreviation, and DOTMULTI is its own placeholder.
SIMPLE_TEXT = re.compile(
    r"(?!.*DOTMULTI)(?:[A-Za-z0-9 #]++|(?<=[a-z]),(?= ))*+(?:(?<=[a-z]{3})(?<!rev)\.)?"
)


def normalize_texts(texts: Collection[str]) -> dict[str, str]:
    """Apply the jar's `-norm` once per distinct text, instead of once per pair."""
    normalized, pending = {}, []
    for text in texts:
        if SIMPLE_TEXT.fullmatch(text):
            spaced = text.replace("#", " # ").replace(",", " ,").replace(".", " .")
            normalized[text] = " ".join(spaced.split())
        else:
            pending.append(text)
    if pending:
        jar = java.get_resource_path("meteor/meteor-1.5.jar")
        command = ["-cp", jar, "edu.cmu.meteor.util.Normalizer", "en", "true"]
        lines = [text.replace("|||", "") for text in pending]  # It separates the jar's fields.
        normalized.update(zip(pending, java.run_lines("METEOR", command, lines), strict=True))
    return normalized


@contextmanager
def start_alignment(items: Sequence[CaptionItem]) -> Iterator[Callable[[], np.ndarray]]:
    """Start computing the 23 additive statistics of each item.

    Java runs during the `with` block. The yielded function waits for the result.
    """
    texts = normalize_texts(
        {text for prediction, ground_truths in items for text in (prediction, *ground_truths)}
    )
    line_indices: dict[str, int] = {}
    rows = []
    for prediction, ground_truths in items:
        line = " ||| ".join(["SCORE", *map(texts.__getitem__, ground_truths), texts[prediction]])
        rows.append(line_indices.setdefault(line, len(line_indices)))
    lines, sentences = list(line_indices), list({text.lower() for text in texts.values()})
    process_count = max(1, min(4, count_cpus(), len(lines) // LINES_PER_PROCESS))
    size = -(-len(lines) // process_count)
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor(process_count) as pool:
        directory = Path(name)
        table = pool.submit(paraphrases.filter_table, sentences)
        synonyms.write_dictionary(set(" ".join(sentences).split(" ")), directory)
        (directory / "table.gz").write_bytes(table.result())
        futures = [
            pool.submit(_align, lines[start : start + size], directory)
            for start in range(0, len(lines), size)
        ]
        yield lambda: np.concatenate([future.result() for future in futures])[rows]


def _align(lines: list[str], directory: Path) -> np.ndarray:
    jar = java.get_resource_path("meteor/meteor-1.5.jar")
    command = ["-jar", jar, *"- - -stdio -l en -lower -a table.gz -d .".split()]
    statistics = np.loadtxt(java.run_lines("METEOR", command, lines, directory), ndmin=2)
    # A caption that is fully matched in one chunk adds no fragmentation to the corpus.
    is_full_match = (statistics[:, 21:] == statistics[:, :2]).all(1) & (statistics[:, 20] == 1)
    statistics[is_full_match, 20] = 0
    return statistics


def compute_meteor(sums: np.ndarray) -> np.ndarray:
    """Score each row of summed statistics. Column pairs are (prediction, ground truth)."""
    length, function_words, chunks, matched = sums[:, :2], sums[:, 2:4], sums[:, 20], sums[:, 21:]
    stages = sums[:, 4:20].reshape(-1, 4, 2, 2)
    matches = np.einsum("nskp,s,k->np", stages, STAGE_WEIGHTS, [DELTA, 1 - DELTA])
    with np.errstate(divide="ignore", invalid="ignore"):
        weight = DELTA * (length - function_words) + (1 - DELTA) * function_words
        precision, recall = (matches / weight).T
        harmonic_mean = 1 / ((1 - ALPHA) / precision + ALPHA / recall)
        score = harmonic_mean * (1 - GAMMA * (chunks / matched.mean(1)) ** BETA)
    return np.where(matched[:, 0] == 0, 0, score)
