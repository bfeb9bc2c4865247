"""Measures extracted labels and refined transcripts against the datasets' human annotations."""

import re
from pathlib import Path

import pandas as pd

from egokit.datasets import youcook2
from egokit.datasets.manifests import open_data_root
from egokit.io.tables import read_table
from egokit.metrics.captions import compute_cider, tokenize
from egokit.metrics.intervals import estimate_from_sums, estimate_mean
from egokit.retrieval.actions import Taxonomy, compute_label_agreement

__all__ = [
    "load_taxonomy",
    "read_ek100_narrations",
    "read_youcook2_steps",
    "refine_youcook2_steps",
    "score_label_extraction",
    "score_refinement",
]


def read_ek100_narrations(data: str | Path) -> pd.DataFrame:
    """Read EK100's distinct training narrations.

    Args:
        data: The data directory.

    Returns:
        A table of `clip_id`, `text`, and the annotated classes `verbs` and `nouns`.
    """

    def parse_classes(text: str) -> tuple[int, ...]:
        return tuple(sorted(set(map(int, re.findall(r"\d+", text)))))

    columns = dict.fromkeys(["narration_id", "narration", "verb_class", "noun_classes"], ())
    table = read_table(open_data_root(data).find("EPIC_100_retrieval_train_sentence.csv"), columns)
    return pd.DataFrame({"clip_id": table.narration_id, "text": table.narration}).assign(
        verbs=table.verb_class.map(parse_classes), nouns=table.noun_classes.map(parse_classes)
    )


def read_youcook2_steps(data: str | Path) -> pd.DataFrame:
    """Read YouCook2's captioned steps.

    Args:
        data: The data directory.

    Returns:
        A clip table.
    """
    return youcook2.read_steps(open_data_root(data))


def load_taxonomy(data: str | Path, pattern: str) -> Taxonomy:
    """Load verb and noun classes.

    Args:
        data: The data directory.
        pattern: A filename, with `{}` in place of `verb` or `noun`.

    Returns:
        The taxonomy of the two files.
    """
    root = open_data_root(data)
    return Taxonomy(root.find(pattern.format("verb")), root.find(pattern.format("noun")))


def score_label_extraction(clips: pd.DataFrame, taxonomy: Taxonomy) -> pd.DataFrame:
    """Compare the classes that `taxonomy` extracts from each text with the annotated ones.

    Args:
        clips: A table with `text`, `verbs` and `nouns`.
        taxonomy: The classes that the annotations use.

    Returns:
        Precision, recall and F1, with one row for verbs and one for nouns.
    """
    extracted = taxonomy.label(clips)
    return pd.DataFrame(
        {name: compute_label_agreement(extracted[name], clips[name]) for name in ("verbs", "nouns")}
    ).T


def refine_youcook2_steps(
    data: str | Path, model: str, video_count: int = 30
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Refine the transcript lines that are spoken during YouCook2's steps.

    Args:
        data: The data directory.
        model: An instruction-tuned Hugging Face model.
        video_count: Number of videos, taken in the order of their ids.

    Returns:
        The steps with their `raw` and `refined` speech, and the transcript lines.
    """
    from egokit.retrieval.refine import refine

    root = open_data_root(data)
    steps, speech = youcook2.read_steps(root), youcook2.read_speech(root)
    video_ids = sorted(set(speech.video_id) & set(steps.video_id))[:video_count]
    speech = speech[speech.video_id.isin(video_ids)]
    matches = youcook2.lines_in_steps(speech, steps)
    is_in_step = speech.index.to_series().isin(matches.line)
    lines = speech[is_in_step].assign(refined=refine(speech, model, is_in_step).refined).fillna("")
    step_lines = lines.loc[matches.line].set_index(matches.clip_id).groupby("clip_id")
    texts = step_lines.agg(
        raw=("transcript", " ".join),
        refined=("refined", lambda texts: ", ".join(dict.fromkeys(filter(None, texts)))),
    )
    return steps.join(texts, on="clip_id", how="inner"), lines


def score_refinement(steps: pd.DataFrame) -> pd.DataFrame:
    """Score raw and refined speech against each step's caption. An empty text scores 0.

    Args:
        steps: The first result of `refine_youcook2_steps`.

    Returns:
        Result rows of verb F1, noun F1 and CIDEr, with the label `text`.
    """
    taxonomy, estimates = Taxonomy(), {}
    expected = taxonomy.label(steps)
    for column in ("raw", "refined"):
        extracted = taxonomy.label(steps.assign(text=steps[column]))
        for name in ("verb", "noun"):
            pairs = zip(extracted[f"{name}s"], expected[f"{name}s"], strict=True)
            counts = [(2 * len(set(a) & set(b)), len(a) + len(b)) for a, b in pairs]
            estimates[column, f"{name} F1"] = estimate_from_sums(
                counts, steps.video_id, lambda sums: sums[:, 0] / sums[:, 1], (0, 1)
            )
        items = list(zip(steps[column], zip(steps.text), strict=True))
        cider = compute_cider(tokenize(items, "coco"))
        estimates[column, "CIDEr"] = estimate_mean(cider, steps.video_id, (0, 10))
    return pd.DataFrame(
        {"text": column, "metric": metric} | estimate.summarize()
        for (column, metric), estimate in estimates.items()
    ).assign(benchmark="youcook2 speech", subset="all", origin="measured")
