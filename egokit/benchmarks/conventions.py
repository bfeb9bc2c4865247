"""The scores of the same predictions under each convention that other code follows.

Each convention changes one rule, so its difference from egokit's score is that rule's effect.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

import numpy as np
import pandas as pd

from egokit.benchmarks.base import Benchmark, Predictions
from egokit.benchmarks.captioning import Captioning
from egokit.benchmarks.choice import Choice
from egokit.benchmarks.matching import Embeddings
from egokit.benchmarks.ranking import Ranking
from egokit.benchmarks.scores import Scores, filter_by_labels
from egokit.metrics.arrays import LazyRows, ScoreRows, copy_as_floats, map_blocks, to_numpy
from egokit.metrics.graded import compute_graded_statistics, rank_densely, to_ordered_float32
from egokit.metrics.intervals import Estimate, average_estimates, estimate_from_sums, estimate_mean
from egokit.metrics.ranking import RECALL_CUTOFFS

type Estimates = dict[tuple[str, str], Estimate]  # By subset and metric.
type Variant = tuple[str, str, Estimates]  # A convention, its alternative rule, and the scores.

DUAL_SOFTMAX_TEMPERATURE = 500  # As in EgoVLP's script.
# Each maps the candidates' relevance to a priority. Among tied candidates, the higher comes first.
TIE_RULES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "the more relevant first": lambda relevance: relevance,
    "the less relevant first": lambda relevance: -relevance,
    "in file order": lambda relevance: -np.indices(relevance.shape)[1],
}
TEXTBOOK_RULES = {
    "mAP": "textbook: only exact matches count",
    "nDCG": "textbook: over the whole ranking",
}


def _to_ordered_integers(values: np.ndarray) -> np.ndarray:
    """Return integers in the same order as these float32 values."""
    bits = np.asarray(values, np.float32).view(np.int32).astype(np.int64)
    return np.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


def _break_ties(
    scores: ScoreRows, get_relevance: Callable[[slice], np.ndarray], rule: str
) -> LazyRows:
    def compute_rows(rows: slice) -> np.ndarray:
        block = to_ordered_float32(scores[rows])
        if np.diff(np.sort(block)).all():
            return block
        priorities = TIE_RULES[rule](get_relevance(rows).astype(np.float32))
        return rank_densely((_to_ordered_integers(block) << 32) + _to_ordered_integers(priorities))

    return LazyRows(compute_rows)


def _compute_log_mean_exp(
    values: np.ndarray, weights: np.ndarray | None = None
) -> list[np.ndarray]:
    maximum = values.max(1, keepdims=True)
    return [maximum[:, 0] + np.log(np.average(np.exp(values - maximum), 1, weights))]


def apply_dual_softmax(benchmark: Ranking, predictions: Predictions) -> dict[str, ScoreRows]:
    """Multiply each dot product by its softmax over the clips, then take a softmax over the texts.

    This is EgoVLP's rescoring. The result is its logarithm, which ranks the same without underflow.
    """
    if isinstance(predictions, Embeddings):
        predictions = replace(predictions, similarity="dot")
    score_rows = benchmark.get_score_rows(predictions)
    clip_count, text_count = map(len, benchmark.tables)
    # The script has a text for every clip, so a sentence counts once for each clip that has it.
    narration_counts = benchmark.queries.get("text", pd.Series(dtype=str)).value_counts()
    texts = benchmark.candidates.text
    weights = (texts.map(narration_counts).fillna(1) / texts.map(texts.value_counts())).to_numpy()

    def get_logits(direction: str, rows: slice) -> np.ndarray:
        block = to_numpy(copy_as_floats(score_rows[direction][rows]))
        return block.astype(float) / DUAL_SOFTMAX_TEMPERATURE

    (text_terms,) = map_blocks(
        lambda rows: _compute_log_mean_exp(get_logits("t2v", rows)), text_count, clip_count
    )

    def rescore(direction: str, rows: slice) -> np.ndarray:
        logits = get_logits(direction, rows)
        softmax = np.exp(logits - (text_terms if direction == "v2t" else text_terms[rows, None]))
        return np.asarray(logits * DUAL_SOFTMAX_TEMPERATURE * softmax / clip_count)

    (clip_terms,) = map_blocks(
        lambda rows: _compute_log_mean_exp(rescore("v2t", rows), weights), clip_count, text_count
    )
    # The last softmax divides all scores of a clip by one number, which leaves their order.
    return {
        "v2t": LazyRows(lambda rows: rescore("v2t", rows)),
        "t2v": LazyRows(lambda rows: rescore("t2v", rows) - clip_terms),
    }


def _get_estimates(scores: Scores, **rules: str) -> Estimates:
    """Return the first estimate of each score among the rows that follow `rules`."""
    rows = filter_by_labels(scores.results, rules).drop_duplicates(["subset", "metric"])
    return {(row.subset, row.metric): scores.estimates[row.Index] for row in rows.itertuples()}


def _score_textbook_metric(
    benchmark: Ranking, score_rows: Mapping[str, ScoreRows], metric: str
) -> Estimates:
    estimates = {}
    for name, scores in score_rows.items():
        direction = benchmark.directions[name]
        relevance = direction.relevance or benchmark.relevance
        if metric == "mAP":
            relevance = replace(relevance, levels=1.0 * (relevance.levels == 1))
        statistics = compute_graded_statistics(scores, relevance, direction.clusters, False)
        estimates[name, metric] = statistics.estimate_metrics(np.arange(len(direction.queries)))[
            metric
        ]
    if len(estimates) == 2:
        estimates["mean", metric] = average_estimates(list(estimates.values()))
    return estimates


def _score_ties_as_queries(items: pd.DataFrame) -> Estimates:
    """The authors count a query once for every candidate that ties with its answer."""
    estimates = {}
    for name, ranked in items.dropna(subset="rank").groupby("subset"):
        for metric, k in RECALL_CUTOFFS.items():
            counts = np.column_stack([(k - ranked.above).clip(0, ranked.tied), ranked.tied])
            estimates[name, metric] = estimate_from_sums(
                counts, ranked.group, lambda sums: sums[:, 0] / sums[:, 1], (0, 1)
            )
    return estimates


def _vary_ranking(
    benchmark: Ranking, predictions: Predictions, scores: Scores
) -> Iterator[Variant]:
    score_rows = benchmark.get_score_rows(predictions)
    for rule in TIE_RULES:
        untied = {
            name: _break_ties(rows, benchmark.directions[name].get_relevance_rows, rule)
            for name, rows in score_rows.items()
        }
        yield "ties", rule, _get_estimates(benchmark.score(untied))
    if benchmark.graded:
        for metric, rule in TEXTBOOK_RULES.items():
            yield metric, rule, _score_textbook_metric(benchmark, score_rows, metric)
    else:
        yield "ties", "each an extra query, as the authors do", _score_ties_as_queries(scores.items)
    if "v2t" in score_rows and not isinstance(predictions, Mapping):
        rescored = benchmark.score(apply_dual_softmax(benchmark, predictions))
        yield "dual softmax", "as EgoVLP's script applies it", _get_estimates(rescored)
    default = _get_estimates(scores)
    for name in score_rows:
        estimates = {key: default[name, key[1]] for key in default if key[0] != name}
        yield "direction", f"{name} instead", estimates


def _vary_choice(benchmark: Choice, predictions: Predictions, scores: Scores) -> Iterator[Variant]:
    option_scores = benchmark.get_option_scores(predictions)
    for rule in TIE_RULES:
        untied = _break_ties(option_scores, benchmark.positive_mask.__getitem__, rule)[:]
        yield "ties", rule, _get_estimates(benchmark.score(untied))
    if len(benchmark.headline) > 1:
        pooled = estimate_mean(scores.items.accuracy, scores.items.group, (0, 1))
        yield "subsets", "all questions together", dict.fromkeys(benchmark.headline, pooled)


def _vary_captioning(benchmark: Captioning, scores: Scores) -> Iterator[Variant]:
    predictions, protocol = scores.items.answer.tolist(), benchmark.protocol
    if protocol == "paper":
        yield (
            "tokenizer",
            "coco: PTB, no case or punctuation",
            _get_estimates(scores, protocol="coco"),
        )
    elif protocol == "coco":
        rescored = replace(benchmark, protocol="paper").score(predictions)
        yield "tokenizer", "paper: white space only", _get_estimates(rescored)
    untagged = _get_estimates(scores, protocol=protocol, tags="removed")
    yield (
        "narration tags",
        "removed" if untagged else "there are none",
        untagged or _get_estimates(scores),
    )
    if protocol == "paper" and any(text.rstrip().endswith(".") for text in predictions):
        rescored = benchmark.score([text.rstrip().removesuffix(".") for text in predictions])
        yield "full stops", "removed from the predictions", _get_estimates(rescored)


def explain(benchmark: Benchmark, predictions: Predictions, notes: list[str]) -> pd.DataFrame:
    """Return the headline scores under each `convention` and `rule`, with their `change`."""
    scores = benchmark.score(predictions).add_notes(notes)
    default = _get_estimates(scores)
    variants: list[Variant] = [("egokit", "", default)]
    if isinstance(benchmark, Ranking):
        variants += _vary_ranking(benchmark, predictions, scores)
    elif isinstance(benchmark, Choice):
        variants += _vary_choice(benchmark, predictions, scores)
    elif isinstance(benchmark, Captioning):
        variants += _vary_captioning(benchmark, scores)
    if isinstance(predictions, Embeddings):
        similarity = "dot" if predictions.similarity == "cosine" else "cosine"
        rescored = benchmark.score(replace(predictions, similarity=similarity))
        variants.append(("similarity", similarity, _get_estimates(rescored)))
    scaled = {key: estimate * 100 for key, estimate in default.items() if key[1] == "CIDEr"}
    variants.append(("scale", "times 100", scaled))

    keys = [key for key in benchmark.headline if key in default] or list(default)
    results = scores.results.drop_duplicates(["subset", "metric"])
    results = results.set_index(["subset", "metric"], drop=False)
    rows = []
    for convention, rule, estimates in variants:
        for key in filter(estimates.__contains__, keys):
            row = results.loc[key].to_dict() | estimates[key].summarize()
            row["signature"] += f"|{convention}:{rule}" if rule else ""
            change = estimates[key].value - default[key].value
            rows.append(row | {"convention": convention, "rule": rule, "change": change})
    return pd.DataFrame(rows)
