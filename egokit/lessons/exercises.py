"""The lessons' exercises: a reference solution and small test cases with hints for each."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from egokit.study.spec import read_spec
from egokit.utils.errors import InputError, make_unknown_name_error

if TYPE_CHECKING:
    from torch import Tensor

__all__ = ["check", "solution"]

type Arguments = tuple[object, ...]


@dataclass(frozen=True)
class Exercise:
    """A reference solution, and the arguments of each test case by its hint.

    If several results are correct, `validate(result, *arguments)` returns a result's error.
    `prepare` returns a copy of a case's arguments in the types that the solution takes.
    """

    solution: Callable[..., object]
    cases: dict[str, Arguments]
    validate: Callable[..., str | None] | None = None
    prepare: Callable[[Arguments], Arguments] = deepcopy

    def find_error(self, actual: object, arguments: Arguments) -> str | None:
        if self.validate:
            return self.validate(actual, *arguments)
        expected = self.solution(*self.prepare(arguments))
        if _is_equal(_to_builtin(actual), _to_builtin(expected)):
            return None
        return f"It returned {_format_value(actual)}, expected {_format_value(expected)}."


def _to_builtin(value: object) -> object:
    return value.tolist() if hasattr(value, "tolist") else value


def _is_equal(actual: object, expected: object) -> bool:
    if isinstance(expected, bool):  # An empty set counts as False.
        return bool(actual) == expected
    if isinstance(actual, int | float) and isinstance(expected, int | float):
        return bool(np.isclose(actual, expected))
    return isinstance(actual, list | tuple | range) and list(actual) == expected


def _format_value(value: object) -> str:
    if isinstance(value, pd.DataFrame):
        return repr(value.to_dict("list"))
    value = value.to_dict() if isinstance(value, pd.Series) else _to_builtin(value)
    return f"{value:.6g}" if isinstance(value, float) else repr(value)


def compute_average_precision(relevance: np.ndarray) -> float:
    precision = relevance.cumsum() / np.arange(1, len(relevance) + 1)
    return precision[relevance == 1].mean()


def expected_recall(k: int, above: int, others: int) -> float:
    remaining_ranks = k - above
    return min(max(remaining_ranks / (1 + others), 0), 1)


def compute_rouge_l(prediction: list[str], truth: list[str]) -> float:
    lengths = np.zeros((len(prediction) + 1, len(truth) + 1))
    for i, predicted_word in enumerate(prediction):
        for j, true_word in enumerate(truth):
            diagonal = lengths[i, j] + (predicted_word == true_word)
            lengths[i + 1, j + 1] = max(diagonal, lengths[i, j + 1], lengths[i + 1, j])
    common_length = lengths[-1, -1]
    if common_length == 0:
        return 0
    precision, recall = common_length / len(prediction), common_length / len(truth)
    return (1 + 1.2**2) * precision * recall / (recall + 1.2**2 * precision)


def compute_max_cider(word_count: int) -> float:
    return 10 * min(word_count, 4) / 4  # A caption has no n-gram longer than itself.


def make_clip(verbs: tuple[str, ...], nouns: tuple[str, ...], pair: int) -> pd.Series:
    return pd.Series({"verbs": verbs, "nouns": nouns, "pair": pair})


def is_positive(clip: pd.Series, other: pd.Series) -> bool:
    shares_verb = bool(set(clip.verbs) & set(other.verbs))
    shares_noun = bool(set(clip.nouns) & set(other.nouns))
    return (shares_verb and shares_noun) or clip.pair == other.pair


def compute_one_way_loss(logits: np.ndarray, positive_mask: np.ndarray) -> float:
    weights = np.exp(logits)
    positive_probability = (weights * positive_mask).sum(1) / weights.sum(1)
    return -np.log(positive_probability).mean()


def split_clips(clips: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    is_query = clips.video_id.isin(clips.video_id.unique()[::5])
    return clips[is_query], clips[~is_query]


def _validate_split(result: object, clips: pd.DataFrame) -> str | None:
    subsets = result if isinstance(result, tuple | list) else ()
    if len(subsets) != 2 or not all(isinstance(subset, pd.DataFrame) for subset in subsets):
        return "Expected two DataFrames: the queries and the bank."
    queries, bank = subsets
    if queries.empty or bank.empty:
        return "One of the two DataFrames is empty."
    if shared_videos := set(queries.video_id) & set(bank.video_id):
        return f"The video {min(shared_videos)!r} is in both the queries and the bank."
    clip_ids = sorted([*queries.clip_id, *bank.clip_id])
    if clip_ids != sorted(clips.clip_id):
        return f"Expected each clip exactly once, got {clip_ids}."
    return None


def compute_leaked_fraction(reported: float, retrieved: float, oracle: float) -> float:
    return (reported - retrieved) / (oracle - retrieved)


def make_study_file(table: str, features: str) -> str:
    return f"""
    clips:
      mine:
        table: {table}
        features: {features}
        view: ego
    benchmarks:
      my_captions:
        kind: captioning
        clips: mine
    """


def _validate_study_file(result: object, table: str, features: str) -> str | None:
    if not isinstance(result, str):
        return "Expected the text of the file, as a string."
    with TemporaryDirectory() as directory:
        path = Path(directory, "study.yaml")
        path.write_text(result, encoding="utf-8")
        try:
            spec = read_spec(path, {})
        except InputError as error:
            return str(error).replace(str(path), "The text")
    benchmark = spec.benchmarks.get("my_captions")
    if benchmark is None or benchmark.kind != "captioning":
        return "It has no benchmark `my_captions` of the kind `captioning`."
    source = spec.clips.get(benchmark.clips)
    if source is None:
        return f"The benchmark reads {benchmark.clips!r}, which is not under `clips`."
    if (source.table, source.features, source.view) != (table, features, "ego"):
        return f"Expected clips with `table: {table}`, `features: {features}` and `view: ego`."
    return None


def select_captions(
    clip_embeddings: np.ndarray, text_embeddings: np.ndarray, texts: list[str]
) -> list[str]:
    normalized = text_embeddings / np.linalg.norm(text_embeddings, axis=1, keepdims=True)
    return [texts[index] for index in (clip_embeddings @ normalized.T).argmax(1)]


def compute_hinge_loss(
    video_embeddings: Tensor, text_embeddings: Tensor, positive_mask: Tensor, temperature: float
) -> Tensor:
    similarity = video_embeddings @ text_embeddings.T
    violations = (0.2 + similarity - similarity.diagonal()[:, None]).clamp(min=0)
    return violations[~positive_mask].sum() / len(similarity)


def _to_tensors(arguments: Arguments) -> Arguments:
    import torch  # Only one lesson's exercise needs it.

    return tuple(map(torch.tensor, arguments))


def select_distinct_videos(
    query_embedding: np.ndarray, candidate_embeddings: np.ndarray, candidates: pd.DataFrame, k: int
) -> list[int]:
    is_first_of_video = ~candidates.video_id.duplicated()
    return np.flatnonzero(is_first_of_video)[:k].tolist()


def _make_selection_case(video_ids: str, k: int) -> Arguments:
    candidates = pd.DataFrame({"video_id": list(video_ids)})
    return np.ones(1), np.ones((len(video_ids), 1)), candidates, k


_CUT_ONION = make_clip(("cut",), ("onion",), 0)
_LOGITS = np.array([[2.0, 1, 0], [0, 3, 1]])
_TEXTS = ["cut", "stir"]
_EXERCISES = [
    Exercise(
        compute_average_precision,
        {
            "Ranks count from 1, and only the ranks of exact matches count.": (np.array([0, 1.0]),),
            "A partly relevant item above a match adds to the sum.": (np.array([0.5, 1]),),
            "Take the mean over all the exact matches.": (np.array([1, 0, 0, 1.0]),),
            "An item below the last match has no effect.": (np.array([0, 1, 0.5]),),
            "The sum accumulates over all higher ranks.": (np.array([0.25, 1, 0, 0.75, 1]),),
        },
    ),
    Exercise(
        expected_recall,
        {
            "With nothing above it and no tie, it comes first.": (1, 0, 0),
            "The relevant sentence is among the tied ones: four compete for one rank.": (1, 0, 3),
            "The sentences above it occupy ranks: two are left for eight.": (5, 3, 7),
            "No rank up to k is left for it.": (5, 5, 2),
            "A probability is never below 0.": (5, 9, 1),
            "A probability is never above 1.": (10, 2, 3),
        },
    ),
    Exercise(
        compute_rouge_l,
        {
            "A perfect caption scores 1.": (["cut", "it"], ["cut", "it"]),
            "Recall, over the ground truth, weighs more than precision.": (["cut"], ["cut", "it"]),
            "A subsequence may skip words.": (["cut", "the", "egg"], ["cut", "an", "egg"]),
            "A subsequence keeps the words' order.": (["it", "cut"], ["cut", "it"]),
            "A word of the ground truth matches only once.": (["cut", "cut"], ["cut", "it"]),
            "The first match need not belong to the longest subsequence.": (
                ["now", "cut", "it"],
                ["cut", "it", "now"],
            ),
            "With no word in common, the score is 0.": (["stir"], ["cut"]),
        },
    ),
    Exercise(
        compute_max_cider,
        {
            "Four words have n-grams of every length, and CIDEr runs to 10.": (4,),
            "One word has no 2-gram, 3-gram or 4-gram, so those cosines are 0.": (1,),
            "Two words have a 1-gram and a 2-gram.": (2,),
            "Three words lack only a 4-gram.": (3,),
            "There are only four cosines, however long the caption is.": (9,),
        },
    ),
    Exercise(
        is_positive,
        {
            "They share a verb and a noun.": (_CUT_ONION, make_clip(("cut",), ("onion",), 1)),
            "A shared verb is not enough.": (_CUT_ONION, make_clip(("cut",), ("pan",), 1)),
            "A shared noun is not enough.": (_CUT_ONION, make_clip(("peel",), ("onion",), 1)),
            "One shared verb and one shared noun are enough, among others.": (
                _CUT_ONION,
                make_clip(("hold", "cut"), ("pan", "onion"), 1),
            ),
            "Partners are positives, whatever their words.": (
                _CUT_ONION,
                make_clip(("wipe",), (), 0),
            ),
            "Two clips without a noun share no noun.": (
                make_clip(("cut",), (), 0),
                make_clip(("cut",), (), 1),
            ),
        },
    ),
    Exercise(
        compute_one_way_loss,
        {
            "The probability is 1/2, and the loss is minus its natural log.": (
                np.zeros((1, 2)),
                np.array([[True, False]]),
            ),
            "Add the positives' probabilities first, and then take the log.": (
                np.zeros((1, 3)),
                np.array([[True, True, False]]),
            ),
            "Each row has its own softmax and its own log. Then take the mean.": (
                _LOGITS,
                np.array([[True, False, True], [False, True, False]]),
            ),
        },
    ),
    Exercise(
        split_clips,
        {
            "Clips of one video leak each other's captions, so split by video.": (
                pd.DataFrame({"clip_id": list("123456"), "video_id": list("aaaaab")}),
            ),
            "A video's clips need not be next to each other.": (
                pd.DataFrame({"clip_id": list("123456"), "video_id": list("abcbca")}),
            ),
        },
        _validate_split,
    ),
    Exercise(
        compute_leaked_fraction,
        {
            "The score with retrieved references implies no leak.": (1.0, 1.0, 5.0),
            "The oracle's score implies a fraction of 1.": (5.0, 1.0, 5.0),
            "The score is linear in the fraction.": (3.0, 2, 6),
        },
    ),
    Exercise(
        make_study_file,
        {
            "Start from `mine.yaml` above.": ("clips.csv", "features.npy"),
            "Use the names that the function is given.": ("steps.csv", "steps.npy"),
        },
        _validate_study_file,
    ),
    Exercise(
        select_captions,
        {
            "Return one text for each clip: the most similar.": (
                np.array([[0, 1.0], [1, 0], [0, 2]]),
                np.eye(2),
                _TEXTS,
            ),
            "A large norm raises the dot product, but not the cosine.": (
                np.array([[1.0, 2]]),
                np.array([[9.0, 0], [0, 1]]),
                _TEXTS,
            ),
            "The nearest vector need not have the largest cosine.": (
                np.array([[1.0, 2]]),
                np.array([[1.0, 0], [0, 9]]),
                _TEXTS,
            ),
        },
    ),
    Exercise(
        compute_hinge_loss,
        {
            "A negative that is 0.2 or more below the clip's own text adds nothing.": (
                np.eye(2),
                np.eye(2),
                np.eye(2, dtype=bool),
                0.1,
            ),
            "Each row is compared with its own diagonal entry. Divide by the row count.": (
                np.eye(3),
                np.array([[0.6, 0.8, 0], [1, 0, 0], [0, 0, 1]]),
                np.eye(3, dtype=bool),
                0.1,
            ),
            "A positive off the diagonal is not a negative.": (
                np.eye(2),
                np.array([[0.6, 0.8], [1, 0]]),
                np.tri(2, dtype=bool),
                0.1,
            ),
        },
        prepare=_to_tensors,
    ),
    Exercise(
        select_distinct_videos,
        {
            "Indices count from 0, in rank order.": _make_selection_case("cab", 2),
            "Skip a video that has already been selected.": _make_selection_case("bbabc", 3),
            "Return fewer than k if there are fewer videos.": _make_selection_case("aaa", 2),
        },
    ),
]
EXERCISES = {exercise.solution.__name__: exercise for exercise in _EXERCISES}


def _get_exercise(function: Callable[..., object]) -> Exercise:
    if function.__name__ not in EXERCISES:
        raise make_unknown_name_error("exercise", function.__name__, EXERCISES)
    return EXERCISES[function.__name__]


def _get_feedback(function: Callable[..., object]) -> str:
    exercise = _get_exercise(function)
    for index, (hint, arguments) in enumerate(exercise.cases.items()):
        call = f"{function.__name__}({', '.join(map(_format_value, arguments))})"
        try:
            actual = function(*exercise.prepare(arguments))
            if actual is None and index == 0:
                return f"`{function.__name__}` returns nothing yet. Write it, and run this again."
            if message := exercise.find_error(actual, arguments):
                return f"Not yet. Take {call}.\n{message}\n{hint}"
        except Exception as error:  # The hint concerns the value, so it does not apply here.
            return f"Not yet. Take {call}.\nIt raised {type(error).__name__}: {error}"
    return "Right."


def check(function: Callable[..., object]) -> None:
    """Test an answer to an exercise, and print `Right.` or the first failing case with a hint.

    Args:
        function: The answer. Its name identifies the exercise.

    Raises:
        InputError: No exercise has that name.
    """
    print(_get_feedback(function))


def solution(function: Callable[..., object]) -> None:
    """Print the source of an exercise's reference solution, without defining it.

    Args:
        function: Any function with the exercise's name.

    Raises:
        InputError: No exercise has that name.
    """
    print(inspect.getsource(_get_exercise(function).solution))
