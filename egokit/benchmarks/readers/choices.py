"""Answers to multiple-choice questions: numbers, letters, and a chat model's sentences."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from egokit.benchmarks.readers.columns import ColumnRequest, Role, read_source_columns
from egokit.benchmarks.readers.rows import KEY, VALUE
from egokit.benchmarks.readers.source import PredictionSource
from egokit.io.tables import as_text, resolve_column_roles
from egokit.metrics.tags import strip_markup
from egokit.utils.errors import InputError

UNANSWERED = -1
MIN_QUESTIONS_FOR_ZERO = 30  # Among this many choices that count from 0, one is almost surely 0.
QUESTION = Role("id", ["question_id"], [KEY, "id", "question"])
CHOICE = Role("prediction", ["choice", "prediction", "pred"], [VALUE, "answer"])
FORMATS = (
    "Choices are read from {question id: choice}, from a list or a line for each question, and "
    "from a table or JSON Lines with `question_id` and `choice`."
)
# `2`, `2.0`, `C`, `(c)` or `['C']`.
BARE_CHOICE = re.compile(r"""[\[('"]*(?:(-?\d{1,6})(?:[.,]0+)?|([A-Za-z]))\.?[\])'"]*\.?""")
# In `A man cuts it` and `I think`, the letter is only a word.
LABEL = r"(?:[B-HJ-Z]|[AI](?! +(?!(?:is|because|since|as|or|and)\b)[a-z])|[a-z\d](?=[.)\]]|\s*$))"
CHOICE_PREFIX = r"[\s:(\[{'\"]*(?i:(?:option|clip|choice)\s+\(?)?"
STATEMENT = re.compile(
    r"(?:(?i:\banswer\"?\s*(?::|=|is\b|would be\b)|\\boxed|\bI (?:choose|pick|select)\b"
    r"|\b(?:correct|best|right|final|my) (?:choice|option|clip|match)\s*(?::|is\b))"
    rf"{CHOICE_PREFIX}\b({LABEL})(?![\w'])"
    r"|\b([A-Z])\)? is (?:the )?(?:correct|best|right|answer)\b)"
)
ALTERNATIVE = re.compile(rf"[)\]]?\s*(?:,|/|,? ?\b(?:or|and)\b)(?: \w+)?{CHOICE_PREFIX}\b[A-H\d]\b")
NEGATION = re.compile(r"\b(?:not|incorrect|wrong|unlikely|neither|if|whether)\b|n't\b", re.I)
LEADING_LABEL = re.compile(r"(?i:option\s+)?\(?([A-Z])(?:[.):]\s(.*)|[.)]?)", re.DOTALL)
OTHER_LABEL = re.compile(r"\b(?:[B-H]\b|A[.):])")


def _find_label(text: str) -> str | None:
    """Return the one option that a text commits to, or None if it is ambiguous."""
    text = re.sub(r"<answer>(.*?)</answer>", r"\nAnswer: \1\n", text, count=1, flags=re.DOTALL)
    text = re.sub(r"[*`$]", "", strip_markup(text)).strip()
    if final := re.search(r"(?is)\A.*(\bfinal answer\b.*)", text):
        text = final[1] if STATEMENT.search(final[1]) else text
    labels = set()
    for sentence in re.split(r"(?<=[.!?])\s+|(?<!:)\n+", text):
        for match in STATEMENT.finditer(sentence):
            if ALTERNATIVE.match(sentence, match.end()):
                return None
            if not NEGATION.search(sentence, 0, match.start()):
                labels.add((match[1] or match[2]).upper())
    *earlier_lines, last_line = text.split("\n")
    is_list = any(BARE_CHOICE.fullmatch(line.strip()) for line in earlier_lines)
    if (bare := BARE_CHOICE.fullmatch(last_line.strip())) and not is_list:
        labels.add((bare[1] or bare[2]).upper())
    leading = LEADING_LABEL.fullmatch(text)
    if (
        not labels
        and leading
        and not any(p.search(leading[2] or "") for p in (OTHER_LABEL, NEGATION))
    ):
        labels.add(leading[1])
    return labels.pop() if len(labels) == 1 else None


def get_label(cell: object) -> str:
    """Return a cell's choice as a number or an upper-case letter. It is empty if there is none."""
    while isinstance(cell, list) and len(cell) == 1:
        (cell,) = cell
    if match := BARE_CHOICE.fullmatch(text := as_text(cell).strip()):
        return (match[1] or match[2]).upper()
    return _find_label(text) or ""


def to_option_index(label: str) -> int:
    if label.isalpha():
        return ord(label) - ord("A")
    return int(label or UNANSWERED)


def parse_choices(cells: Sequence[object], ids: Sequence[str], option_count: int) -> np.ndarray:
    """Return each question's option index, or `UNANSWERED` if its text selects no single option."""
    labels = list(map(get_label, cells))
    indices = np.array(list(map(to_option_index, labels)))
    is_number = np.array([label.lstrip("-").isdigit() for label in labels])
    is_invalid = (indices < 0) | (indices >= option_count)
    # A number out of range shows another numbering, and mostly invalid text the wrong column.
    is_error = is_invalid if is_invalid.mean() > 0.5 else is_invalid & is_number
    if is_error.any():
        row = int(is_error.argmax())
        raise InputError(
            f"Question {ids[row]!r} has the choice {as_text(cells[row])[:100]!r}. Choices count "
            f"from 0 to {option_count - 1}, or are the letters A to {chr(64 + option_count)}."
            + " If yours count from 1, subtract 1."
            * int(indices[row] == option_count)
        )
    numbers = indices[is_number]
    lacks_only_zero = option_count > 3 and set(numbers) == set(range(1, option_count))
    if lacks_only_zero and len(numbers) >= MIN_QUESTIONS_FOR_ZERO:
        raise InputError(
            f"No choice is 0 and none is {option_count}, so they could count from 0 or from 1. "
            "Give them as letters, with A for the first option."
        )
    return np.where(is_invalid, UNANSWERED, indices)


def read_choices(
    source: PredictionSource, questions: pd.DataFrame, option_count: int
) -> tuple[list[str] | None, list[object]]:
    """Return the question ids, if any, and each one's choice or list of option scores."""
    roles = {"id": ["question_id"], "prediction": ["choice", "scores"]}
    selected = resolve_column_roles(source.columns, roles)
    answers = dict(zip(questions.question_id.tolist(), questions.answer.tolist(), strict=True))

    def may_be_choice(cell: object) -> bool:
        if isinstance(cell, list) and len(cell) == option_count:
            return True
        return " " in as_text(cell).strip() or 0 <= to_option_index(get_label(cell)) <= option_count

    request = ColumnRequest(
        id_role=replace(QUESTION, selected=selected.get("id")),
        value_role=replace(CHOICE, selected=selected.get("prediction")),
        is_plausible=lambda cells: 2 * sum(map(may_be_choice, cells)) > len(cells),
        formats=FORMATS,
        items=questions.set_index("question_id").drop(columns="answer"),
        is_ground_truth=lambda name, cell: to_option_index(get_label(cell)) == answers.get(name),
    )
    return read_source_columns(source, request)
