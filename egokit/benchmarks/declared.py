"""Builders of ranking, multiple-choice and captioning benchmarks from clip tables."""

from pathlib import Path

import pandas as pd

from egokit.benchmarks.captioning import Captioning
from egokit.benchmarks.choice import Choice
from egokit.benchmarks.ranking import Ranking
from egokit.io.tables import ColumnRoles, normalize_whitespace, read_table, validate_column
from egokit.io.text import parse_json
from egokit.utils.errors import InputError, format_items

QUESTION_COLUMNS = {"question_id": ["id"], "text": ["query"], "options": [], "answer": []}


def add_length_columns(clips: pd.DataFrame) -> pd.DataFrame:
    """Add each clip's length in `seconds` and in `words`, by which scores can be sliced."""
    if "start" in clips:
        clips = clips.assign(seconds=(clips.end - clips.start).abs())
    return clips.assign(words=clips.text.str.count(r"\S+")) if "text" in clips else clips


def _prepare_captions(rows: pd.DataFrame, name: str) -> pd.DataFrame:
    if len(clip_ids := rows.clip_id[rows.text == ""]):
        raise InputError(f"{name} needs a `text` for {format_items(clip_ids)}.")
    return add_length_columns(rows)


def _deduplicate_clips(rows: pd.DataFrame) -> pd.DataFrame:
    """Keep the first of a clip's rows, of which it has one per caption."""
    return rows.drop_duplicates("clip_id", ignore_index=True)


def _validate_single_caption(rows: pd.DataFrame, name: str) -> None:
    if len(clip_ids := rows.clip_id[rows.clip_id.duplicated()].unique()):
        raise InputError(
            f"{name} derives relevance from one caption per clip, and {format_items(clip_ids)} "
            "have several. Keep one for each, or use `relevance: paired`."
        )


def _get_texts(rows: pd.DataFrame) -> pd.DataFrame:
    """A text has the id of its clip. Several captions of clip `a` are `a#0`, `a#1` and so on."""
    texts = rows.filter(["clip_id", "video_id", "text", "label", "verbs", "nouns", "words"])
    if (has_several := rows.clip_id.duplicated(keep=False)).any():
        numbered_ids = rows.clip_id + "#" + rows.groupby("clip_id").cumcount().astype(str)
        texts["clip_id"] = rows.clip_id.mask(has_several, numbered_ids)
    return texts.rename(columns={"clip_id": "text_id"}).reset_index(drop=True)


def _get_unique_texts(rows: pd.DataFrame) -> pd.DataFrame:
    return _get_texts(rows).drop_duplicates("text", ignore_index=True).drop(columns="video_id")


def build_paired_ranking(clips: pd.DataFrame, name: str) -> Ranking:
    """A clip's positives are its own texts. Equal texts tie."""
    rows = _prepare_captions(clips, name).assign(label=clips.clip_id)
    return Ranking(name=name, queries=_deduplicate_clips(rows), candidates=_get_texts(rows))


def build_same_text_ranking(clips: pd.DataFrame, name: str) -> Ranking:
    """The candidates are the distinct texts, each with the id of its first clip."""
    rows = _prepare_captions(clips, name).assign(label=clips.text)
    if not rows.clip_id.is_unique:
        captions = rows.text.groupby(rows.clip_id).agg(lambda texts: "\n".join(sorted(set(texts))))
        rows["label"] = rows.clip_id.map(captions)
        if len(conflicts := rows.text[rows.label.groupby(rows.text).transform("nunique") > 1]):
            raise InputError(
                f"{name}: the clips with the caption {conflicts.iloc[0]!r} differ in their other "
                "captions, so their relevance is undefined. Use `relevance: paired`."
            )
    return Ranking(name=name, queries=_deduplicate_clips(rows), candidates=_get_unique_texts(rows))


def build_graded_ranking(clips: pd.DataFrame, name: str) -> Ranking:
    """The candidates are the distinct texts, graded by the overlap of `verbs` and `nouns`."""
    _validate_single_caption(clips, name)
    clips = _prepare_captions(clips, name).drop(columns="label", errors="ignore")
    return Ranking(name=name, queries=clips, candidates=_get_unique_texts(clips), graded=True)


TEXT_RANKING_BUILDERS = {
    "paired": build_paired_ranking,
    "same_text": build_same_text_ranking,
    "graded": build_graded_ranking,
}


def build_cross_view_ranking(
    ego: pd.DataFrame, exo: pd.DataFrame, label_column: str | None, name: str
) -> Ranking:
    """Ego and exo clips rank each other: by equal `label_column`, or graded if that is None."""
    if shared_ids := set(ego.clip_id) & set(exo.clip_id):
        raise InputError(f"{name}: both views have {format_items(sorted(shared_ids))}. Rename one.")
    if label_column and not (label_column in ego and label_column in exo):
        raise InputError(
            f"{name} needs the column {label_column!r} in both clip tables. Add it, or name it "
            f"with `columns: {{{label_column}: NAME}}` on the source."
        )

    def add_labels(rows: pd.DataFrame) -> pd.DataFrame:
        if label_column != "pair":
            _validate_single_caption(rows, name)
        clips = add_length_columns(_deduplicate_clips(rows)).drop(columns="label", errors="ignore")
        if label_column:  # Two empty cells do not make a pair.
            clips["label"] = clips[label_column].replace("", None).fillna("\n" + clips.clip_id)
        return clips

    return Ranking(
        name=name, queries=add_labels(ego), candidates=add_labels(exo), graded=not label_column
    )


def _parse_options(cell: str, path: Path) -> tuple[str, ...]:
    """Parse clip ids separated by `|`, or a list of them from a JSON or Parquet file."""
    clip_ids = parse_json(cell, path) if cell.startswith('["') else cell.split("|")
    return tuple(str(clip_id).strip() for clip_id in clip_ids)


def build_choice(clips: pd.DataFrame, path: Path, name: str, columns: ColumnRoles = None) -> Choice:
    """Read a table of `question_id, text, options, answer`, whose last two contain clip ids."""
    table, clips = read_table(path, QUESTION_COLUMNS, columns=columns), _deduplicate_clips(clips)
    table["text"] = normalize_whitespace(table.text)
    options = table.options.map(lambda cell: _parse_options(cell, path))
    video_ids = dict(zip(clips.clip_id, clips.video_id, strict=True))
    validate_column(table.question_id.duplicated(), table.question_id, path, "is repeated")
    validate_column(table.text == "", table.text, path, "is empty")
    has_unknown = options.map(lambda clip_ids: not video_ids.keys() >= set(clip_ids))
    problem = "names no clip of this split. Put `|` between clip ids"
    validate_column(has_unknown, table.options, path, problem)
    has_other_count = options.map(len) != len(options.iloc[0])
    validate_column(has_other_count, table.options, path, "differs in number")
    is_option = options.combine(table.answer, tuple.__contains__).astype(bool)
    validate_column(~is_option, table.answer, path, "is not among the options")
    queries = table[["question_id", "text"]].assign(
        text_id=table.question_id,
        video_id=table.answer.map(video_ids),
        options=options,
        answer=list(map(tuple.index, options, table.answer)),
        subset="all",
    )
    return Choice(
        name=name,
        queries=add_length_columns(queries.reset_index(drop=True)),
        candidates=clips[clips.clip_id.isin(options.explode())].reset_index(drop=True),
    )


def build_captioning(
    clips: pd.DataFrame, name: str, partners: pd.DataFrame | None = None
) -> Captioning:
    """A clip's texts are its ground-truth captions. `partners` are its paired exo clips."""
    captions: dict[str, tuple[str, ...]] = {}
    for clip_id, text in zip(clips.clip_id.tolist(), clips.text.tolist(), strict=True):
        captions[clip_id] = (*captions.get(clip_id, ()), text)
    items = _deduplicate_clips(clips).assign(references=list(captions.values()))
    return Captioning(name=name, items=items, partners=partners)
