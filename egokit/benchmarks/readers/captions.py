"""Predicted and ground-truth captions: tables, JSON, lines, and the authors' results.txt."""

import ast
import re
import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

import pandas as pd

from egokit.benchmarks.readers.columns import (
    ColumnRequest,
    Role,
    SelectedColumns,
    read_columns,
    read_source_columns,
    to_texts,
)
from egokit.benchmarks.readers.rows import KEY, VALUE
from egokit.benchmarks.readers.source import PredictionSource, flatten_lists, is_null
from egokit.io.arrays import is_array_file
from egokit.io.tables import ColumnRoles, as_text, resolve_column_roles
from egokit.io.text import read_json, read_text
from egokit.utils.errors import InputError, format_items

MAX_WORDS = 1000  # METEOR and ROUGE-L take time quadratic in a caption's length.
ROLES = {
    "id": ["clip_id"],
    "prediction": [],
    "reference": [],
    "reference_id": [],
    "video_id": ["video"],
}
VIDEO_NAMES = ["video_id", "video_uid", "video"]
CAPTION_NAMES = [VALUE, "caption", "captions", "text", "sentence", "narration"]
ID = Role(
    "id", ["clip_id", "image_id", "narration_id"], [KEY, "id", "uid", "clip", "video_id", "video"]
)
PREDICTION = Role(
    "prediction",
    ["prediction", "predictions", "pred", "predicted_caption", "hypothesis"],
    ["output", *CAPTION_NAMES],
    opposite_prefixes=("reference", "gt", "gold", "tru", "target", "label"),
)
REFERENCE = Role(
    "reference",
    ["reference", "references", "gt", "ground_truth"],
    [*CAPTION_NAMES, "answer"],
    opposite_prefixes=("pred", "hyp", "out", "gen", "model", "resp", "cand"),
)
CLIP_COLUMNS = ["view", "split", "scenario", "transcript"]  # Of a clip table, beside its `text`.
FORMATS = (
    "Captions are read from {id: caption or list of captions}, from COCO's JSON, from a table or "
    "JSON Lines with an id and a caption, and from a text file with a line for each item."
)
NO_VIDEO_NOTE = (
    "The ground truth names no videos, so the intervals treat the clips as independent. If clips "
    "share a video, add a `video_id` column or --video-ids FILE."
)

RESULT_ENTRY = re.compile(r"^\d+\nGT: ?\t?(.*?)\nPred: ?\t?(.*?)\s*(?=^\d+\nGT:|\Z)", re.M | re.S)
# Two words, or a script that is written without spaces.
SENTENCE = re.compile(r"[^\W\d]\W?\s+\W?[^\W\d]|(?=[^\W\d])[\u0e00-\uffff]")
STRING_LITERAL = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
LIST_LITERAL = re.compile(rf"[\[(](?:[\[\](),\s]*+(?:{STRING_LITERAL}))++[\[\](),\s]*[\])]", re.S)


def validate_caption(text: object, name: str, where: object) -> str:
    if not isinstance(text, str):
        problem = f"is {as_text(text)[:100] or 'missing'}, not text."
    elif len(text) > MAX_WORDS and (len(text.split()) > MAX_WORDS or len(text) > 20 * MAX_WORDS):
        problem = f"is over {MAX_WORDS:,} words long. Shorten it, and leave out any reasoning."
    elif not text.isascii() and re.search("[\ud800-\udfff]", text):
        problem = "holds an unpaired Unicode surrogate."
    else:
        return text
    raise InputError(f"{where}: the caption of {name!r} {problem}")


def _parse_list_literal(cell: object) -> object:
    """Parse a cell such as `['a b', 'c d']`, as pandas and NumPy print lists."""
    if not (isinstance(cell, str) and LIST_LITERAL.fullmatch(cell.strip())):
        return cell
    try:
        with warnings.catch_warnings(action="ignore"):  # About invalid escape sequences.
            texts = list(map(ast.literal_eval, re.findall(STRING_LITERAL, cell, re.S)))
        # JSON escapes a character outside the basic plane as a surrogate pair.
        return [text.encode("utf-16", "surrogatepass").decode("utf-16") for text in texts]
    except (SyntaxError, ValueError):
        return cell


def _has_sentences(cells: list[object]) -> bool:
    return any(isinstance(text, str) and SENTENCE.search(text) for text in flatten_lists(cells))


def strip_trailing_blanks(cells: Sequence[object], min_count: int = 0) -> list[object]:
    """Drop the blank lines that editors leave at the end, keeping at least `min_count` lines."""
    lines = list(cells)
    while len(lines) > min_count and not as_text(lines[-1]).strip():
        lines.pop()
    return lines


def read_authors_results(path: Path) -> list[tuple[str, str]] | None:
    """Return the (ground truth, prediction) pairs of a `results.txt`, or None for another file."""
    if is_array_file(path):
        raise InputError(f"{path} is a file of arrays or a pickle. Save it as JSON. {FORMATS}")
    text = read_text(path).replace("\r\n", "\n") if path.suffix.lower() == ".txt" else ""
    if not (total := re.match(r"\s*Total length: *(\d+)", text)):
        return None
    entries = RESULT_ENTRY.findall(text)
    if len(entries) != int(total[1]):
        raise InputError(f"{path} announces {total[1]} items but holds {len(entries)}.")
    return entries


def read_predictions(
    source: PredictionSource, items: pd.DataFrame
) -> tuple[list[str] | None, list[object]]:
    """Return the ids, if any, and the predicted captions for `items`, which have `references`."""
    selected = resolve_column_roles(source.columns, ROLES)
    ground_truths = dict(zip(items.clip_id.tolist(), items.references.tolist(), strict=True))

    @cache
    def normalize_text(text: str) -> str:
        return re.sub(r"[\W_]", "", text.casefold())

    def is_ground_truth(name: str, cell: object) -> bool:
        texts = {normalize_text(str(text)) for text in flatten_lists(_parse_list_literal(cell))}
        return texts <= set(map(normalize_text, ground_truths.get(name, ())))

    request = ColumnRequest(
        id_role=replace(ID, selected=selected.get("id")),
        value_role=replace(PREDICTION, selected=selected.get("prediction")),
        is_plausible=_has_sentences,
        formats=FORMATS,
        items=items.drop_duplicates("clip_id").set_index("clip_id"),
        is_ground_truth=is_ground_truth,
        ignored_columns=[*REFERENCE.specific_names, selected.get("reference", "")],
    )
    ids, cells = read_source_columns(source, request)
    # A model may print a list now and then. If every cell is one, the harness printed them.
    if all(isinstance(_parse_list_literal(cell), list) or is_null(cell) for cell in cells):
        cells = list(map(_parse_list_literal, cells))
    captions = []
    for name, cell in zip(ids or range(1, len(cells) + 1), cells, strict=True):
        if len(texts := flatten_lists(cell) or [None]) > 1:
            raise InputError(
                f"{source.name} has {len(texts)} captions or tokens for {name!r}. Give each item "
                "one caption."
            )
        captions += texts
    return ids, captions


def read_respacing(path: Path) -> dict[str, str]:
    """Return the ground-truth captions that egokit saved in a model's spacing, if any."""
    is_own_format = path.suffix == ".json" and re.match(r'{\s*"format_version"', read_text(path))
    captions = read_json(path).get("references", {}) if is_own_format else {}
    if not isinstance(captions, dict):
        raise InputError(f"{path}: `references` should map each id to a text.")
    return {name: validate_caption(text, name, path) for name, text in captions.items()}


def read_ground_truth(path: Path, columns: ColumnRoles = None) -> pd.DataFrame:
    """Return `clip_id`, `video_id` and `text`, with one row per ground-truth caption.

    Without ids, the clips are numbered from 1. An unknown `video_id` is empty. The table's
    `attrs` say whether the file `has_ids`, and hold its `notes`.
    """
    selected = resolve_column_roles(columns, ROLES)
    notes = []
    if (entries := read_authors_results(path)) is not None:
        selection = SelectedColumns(None, [truth for truth, _ in entries], pd.DataFrame())
        if (distinct_count := len(set(selection.cells))) < len(entries):
            notes.append(
                f"The {len(entries):,} lines have {distinct_count:,} distinct GTs, and may be a "
                "resample: the authors' script draws its items with replacement."
            )
    else:
        # The predictions' id column also serves here, if this file has one of that name.
        shared = [name] if (name := selected.get("id")) and not name.isdigit() else []
        id_names = [*shared, *ID.specific_names]
        request = ColumnRequest(
            id_role=Role("reference_id", id_names, ID.generic_names, selected.get("reference_id")),
            value_role=replace(REFERENCE, selected=selected.get("reference")),
            is_plausible=_has_sentences,
            formats=FORMATS,
            ignored_columns=[
                *PREDICTION.specific_names,
                *CLIP_COLUMNS,
                selected.get("prediction", ""),
            ],
        )
        selection = read_columns(path, request)
    cells = list(map(_parse_list_literal, selection.cells))
    _validate_caption_boundaries(cells, path)
    cells = cells if selection.ids else strip_trailing_blanks(cells)
    if not cells:
        raise InputError(f"{path} holds no captions.")
    video_names = [selected["video_id"]] if "video_id" in selected else VIDEO_NAMES
    video_column = next((name for name in video_names if name in selection.table), None)
    if selected.get("video_id") and not video_column:
        raise InputError(f"{path} has no column {selected['video_id']!r} for video_id.")
    videos = to_texts(selection.table[video_column]) if video_column else [""] * len(cells)
    rows = []
    for name, video, cell in zip(
        selection.ids or _number_lines(cells), videos, cells, strict=False
    ):
        if not name or not (texts := flatten_lists(cell)):
            raise InputError(f"{path} has an item with no id or no caption: {name!r}, {cell!r}.")
        rows += [(name, video, validate_caption(text, name, path)) for text in texts]
    table = pd.DataFrame(rows, columns=["clip_id", "video_id", "text"], dtype=object)
    table.attrs.update(has_ids=bool(selection.ids), notes=notes)
    return table


def _number_lines(cells: Sequence[object]) -> list[str]:
    return [str(line + 1) for line in range(len(cells))]


def _validate_caption_boundaries(cells: list[object], path: Path) -> None:
    """Several captions in one text, or one caption in several, would be scored without error."""
    hint = "Give each caption a row of its own, or each item a JSON list of sentences."
    texts = [cell for cell in cells if isinstance(cell, str)]
    unparsed = [text for text in texts if re.match(r"""\s*\[\s*['"{].*\]\s*$""", text, re.S)]
    joined = [text for text in texts if "|" in text]
    if unparsed or 2 * len(joined) > len(cells):
        example = (unparsed or joined)[0][:100]
        raise InputError(f"{path} has several ground-truth captions in {example!r}. {hint}")
    if len(flatten_lists(cells)) > 3 * len(cells) and not _has_sentences(cells):
        raise InputError(f"{path} has lists of single words, such as {cells[0]!r:.100}. {hint}")


def read_video_ids(path: Path, clip_ids: Sequence[str]) -> dict[str, str]:
    """Read each clip's video from a mapping, a table, or one line per clip."""
    formats = "Video ids are read from {clip id: video id}, a table, or a line for each clip."
    request = ColumnRequest(
        id_role=replace(ID, generic_names=[KEY, "id", "uid", "clip"]),
        value_role=Role("video_id", VIDEO_NAMES, [VALUE]),
        is_plausible=lambda cells: False,
        formats=formats,
        items=pd.DataFrame(index=list(clip_ids)),
    )
    selection = read_columns(path, request)
    cells = selection.cells if selection.ids else strip_trailing_blanks(selection.cells)
    if not selection.ids and len(cells) != len(clip_ids):
        raise InputError(f"{path} has {len(cells):,} lines for {len(clip_ids):,} clips. {formats}")
    videos = dict(zip(selection.ids or clip_ids, to_texts(cells), strict=True))
    if missing := [name for name in clip_ids if not videos.get(name)]:
        raise InputError(f"{path} lacks the video of {format_items(missing)}. {formats}")
    return videos


def read_caption_items(
    paths: Sequence[Path], columns: ColumnRoles, video_ids: Path | None
) -> tuple[pd.DataFrame, list[str]]:
    """Merge ground-truth files into `clip_id`, `video_id` and `references`, and return notes."""
    captions: dict[str, list[str]] = defaultdict(list)
    videos: dict[str, str] = {}
    notes = []
    for path in paths:
        table = read_ground_truth(path, columns)
        if not table.attrs["has_ids"] and captions and table.clip_id.nunique() != len(captions):
            raise InputError(f"{path} does not have {len(captions):,} lines, as {paths[0]} has.")
        notes += table.attrs["notes"]
        for name, video, text in table.to_numpy():
            captions[name].append(text)
            videos[name] = video or videos.get(name, "")
    if video_ids:
        videos = read_video_ids(video_ids, list(captions))
    elif not all(videos.values()):
        notes.append(NO_VIDEO_NOTE)
    rows = [(name, videos[name] or name, tuple(texts)) for name, texts in captions.items()]
    return pd.DataFrame(rows, columns=["clip_id", "video_id", "references"]), notes
