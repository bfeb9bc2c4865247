"""Display formats of scores, their names and their notes."""

import re
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import pandas as pd

type Score = tuple[str, str, str]  # A benchmark, a subset and a metric.
type Column = Sequence[str]  # A score. For results on one benchmark, it may omit the benchmark.

ESTIMATE_COLUMNS = ["value", "ci_low", "ci_high"]
UNSCALED_FORMATS = {"CIDEr": ".2f", "median rank": ".1f", "mean rank": ".1f"}  # Others are in %.
BENCHMARK_TITLES = {
    "ek100_mir": "EK100 MIR",
    "egomcq": "EgoMCQ",
    "summmcq": "SummMCQ",
    "youcook2_clip": "YouCook2 clips",
    "youcook2_video": "YouCook2 videos",
    "charades_ego": "Charades-Ego",
    "egolearner_mcq": "EgoLearner",
    "ego4d_cooking": "Ego4D cooking",
    "egolearner_captions": "EgoLearner captions",
}
SUBSET_TITLES = {
    "v2t": "video to text",
    "t2v": "text to video",
    "mean": "both directions",
    "ego2exo": "ego to exo",
    "exo2ego": "exo to ego",
    "inter": "inter-video",
    "intra": "intra-video",
    "all": "",
}


def is_rank(metric: str) -> bool:
    """Return whether lower values of a metric are better."""
    return metric.endswith("rank")


def get_scale(metric: str) -> int:
    return 1 if metric in UNSCALED_FORMATS else 100


def resolve_column(results: pd.DataFrame, column: Column) -> Score:
    benchmark = column[0] if len(column) == 3 else next(iter(results.benchmark), "")
    return benchmark, column[-2], column[-1]


def format_number(value: float, metric: str, sign: str = "") -> str:
    specification = f"{sign}z{UNSCALED_FORMATS.get(metric, '.1f')}"
    return "n/a" if np.isnan(value) else format(value * get_scale(metric), specification)


def format_interval(row: Mapping[str, float] | pd.Series, metric: str, sign: str = "") -> str:
    """Format a row's `value`, followed by its interval if it has one."""
    value, low, high = (format_number(row.get(c, np.nan), metric, sign) for c in ESTIMATE_COLUMNS)
    return value if low == "n/a" else f"{value} [{low}, {high}]"


def format_p_value(p_value: float) -> str:
    if np.isnan(p_value):
        return "n/a"
    return "<0.001" if p_value < 0.001 else f"{p_value:.3f}"


def format_label(value: object) -> str:
    """Format a label. An integer stays one if missing values have made its column float."""
    if pd.isna(value):
        return ""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def format_benchmark(benchmark: str) -> str:
    return BENCHMARK_TITLES.get(benchmark, benchmark.replace("_", " "))


def format_score_name(score: Score, include_benchmark: bool = False) -> str:
    benchmark, subset, metric = score
    prefix = subset if subset == "mean" else SUBSET_TITLES.get(subset, subset)
    name = f"{prefix} {metric}".strip()
    return f"{format_benchmark(benchmark)}: {name}" if include_benchmark else name


def describe_units(metrics: Collection[str]) -> list[str]:
    notes = []
    if any(metric not in UNSCALED_FORMATS for metric in metrics):
        exception = "other than ranks " if any(map(is_rank, metrics)) else ""
        notes.append(f"Scores {exception}are in percent.")
    if "CIDEr" in metrics:
        notes.append("CIDEr runs from 0 to 10.")
    return notes


def collect_notes(results: pd.DataFrame) -> list[str]:
    """Return the distinct sentences of the `note` column."""
    notes = results.note.dropna().unique() if "note" in results else []
    return list(dict.fromkeys(s for note in notes for s in re.split(r"(?<=\.) ", note) if s))


def describe_notes(results: pd.DataFrame) -> list[str]:
    """Return each note, after the benchmarks and models that it concerns unless those are all."""
    if "note" in results and results.benchmark.nunique() > 1:  # One sentence for all benchmarks.
        results = results.replace({"note": r"(official split) of [\d,]+ items"}, r"\1", regex=True)
    sentences = []
    for note in collect_notes(results):
        has_note = results.note.str.contains(note, regex=False, na=False)
        benchmarks = results.benchmark[has_note].unique()
        scope = []
        if len(benchmarks) < results.benchmark.nunique():
            scope.append(", ".join(map(format_benchmark, benchmarks)))
        if "model" in results:
            models = results.model[has_note].dropna().unique()
            if len(models) < results.model[results.benchmark.isin(benchmarks)].nunique():
                scope.append(", ".join(f"“{model}”" for model in models))
        sentences.append(": ".join([*scope, note]))
    return sentences
