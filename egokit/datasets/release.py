"""The authors' release: its feature directories, JSON conventions, narrations and captions."""

import math
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from egokit.datasets.features import Features
from egokit.io.data_root import DataRoot
from egokit.io.json_stream import stream_entries
from egokit.io.suffixes import strip_video_suffix
from egokit.io.text import read_json
from egokit.utils.errors import InputError

type JsonObject = Mapping[str, Any]

ENCODERS = {"ego": "EgoInstructor VideoMAE-L", "exo": "EgoInstructor InternVideo"}
FEATURE_DIRECTORIES = {
    "ek100": {"ego": "epic_kitchen_videomae_L14_feature_fps8"},
    "ego4d": {"ego": "ego4d_videomae_L14_feature_fps8"},
    "howto100m": {"exo": "howto100m_internvideo_features"},
    "youcook2": {"exo": "youcook2_internvideo_MM_L14_features_fps8"},
    "charades": {
        "ego": "charadesego_videomae_L14_feature_fps8",
        "exo": "charadesego_internvideo_MM_L14_features_fps8",
    },
    "egolearn": {
        "ego": "egolearn_videomae_L14_feature_fps8",
        "exo": "egolearn_exo_internvideo_MM_L14_features",
    },
}
TRAINING_FILES = {"ego": "ego4d_train_pair_howto100m.json", "exo": "htm_llama3_refined.json"}
TAG_TOKENS = frozenset("# c cc o x y b p s r g n z v k".split())
# Fast path: NLTK splits most narrations only at spaces, tags and the final full stop.
PLAIN_WORDS = re.compile(r"[a-z0-9# ]*(?:[a-z]\. *)?")
CONTRACTION = re.compile("cannot|gimme|gonna|gotta|lemme|wanna")


def get_release_features(root: DataRoot, *datasets: str) -> dict[str, Features]:
    """Return the features by view. Short files are clamped, as in the authors' loaders.

    A directory that a feature set substitutes has an unknown encoder and rate.
    """
    is_demo = root.origin == "synthetic"
    return {
        view: Features(
            directory,
            root,
            per="video",
            encoder=None if directory in root.renames else ENCODERS[view],
            clamp=True,
            rows_per_second=1 if directory not in root.renames or is_demo else None,
        )
        for dataset in datasets
        for view, directory in FEATURE_DIRECTORIES[dataset].items()
    }


def clean_narration(text: str) -> str:
    """Lower-case Ego4D text and drop its tags and people's letters, as the authors do."""
    text = text.lower()
    if PLAIN_WORDS.fullmatch(text) and not CONTRACTION.search(text):
        words = text.replace("#", " # ").replace(".", " .").split()
    else:
        words = _load_word_tokenizer()(text)
    return " ".join(word for word in words if word not in TAG_TOKENS)


@cache
def _load_word_tokenizer() -> Callable[[str], list[str]]:
    """Return NLTK's `word_tokenize`, without the English abbreviations that it would download."""
    from nltk.tokenize import NLTKWordTokenizer, PunktSentenceTokenizer

    sentences, words = PunktSentenceTokenizer().tokenize, NLTKWordTokenizer().tokenize
    return lambda text: [word for sentence in sentences(text) for word in words(sentence)]


def clean_narrations(texts: Iterable[str]) -> list[str]:
    return list(map(cache(clean_narration), texts))


def parse_entries[T](
    entries: Iterable[tuple[str, object]], path: Path, parse: Callable[[Any], T]
) -> Iterator[tuple[str, T]]:
    """Apply `parse` to each value of a JSON object, naming the key in any error."""
    key = None
    for key, item in entries:
        try:
            parsed = parse(item)
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else str(error)
            cause = "a field is null" if "NoneType" in cause else cause
            raise InputError(f"{path}, item {key!r}: {cause}. Download the file again.") from None
        yield key, parsed
    if key is None:
        raise InputError(f'{path} should contain an object keyed "0", "1" and so on.')


def parse_items[T](items: object, path: Path, parse: Callable[[Any], T]) -> dict[str, T]:
    """As `parse_entries`, for an object in memory. Numeric keys are sorted by value."""
    items = items if isinstance(items, dict) else {}
    keys = list(items)
    if all(map(str.isdecimal, keys)):
        keys.sort(key=int)
    return dict(parse_entries(((key, items[key]) for key in keys), path, parse))


def parse_span(item: JsonObject, video_key: str, start_key: str, end_key: str) -> dict[str, Any]:
    """Return a clip's `video_id`, `start` and `end`, which `item` has under the given keys."""
    times = {"start": float(item[start_key]), "end": float(item[end_key])}
    if not math.isfinite(times["start"] + times["end"]):
        raise ValueError("its times are not finite")
    return {"video_id": strip_video_suffix(str(item[video_key])), **times}


def as_clips(rows: Mapping[str, JsonObject], view: str) -> pd.DataFrame:
    clips = pd.DataFrame(list(rows.values())).assign(view=view, clip_id=list(rows))
    return clips[["clip_id", *clips.columns.drop("clip_id")]]


def parse_text(value: object) -> str:
    """The release has `NaN` or null where a line has no text."""
    return value.strip() if isinstance(value, str) else ""


class _InstructionClip(NamedTuple):
    """A clip of the captioner's files. For an exo clip, `text` is the raw transcript."""

    video_id: str
    start: float
    end: float
    text: str
    refined: str


def _read_instruction_entries(path: Path) -> dict[str, tuple[_InstructionClip, str]]:
    """Return each id's clip and instruction. Equal values are interned, since most repeat."""
    interned: dict[_InstructionClip, _InstructionClip] = {}

    def parse_item(item: JsonObject) -> tuple[_InstructionClip, str]:
        clip = _InstructionClip(
            **parse_span(item["image_ids"][0], "vid", "start_second", "end_second"),
            text=parse_text(item["answer"]),
            refined=parse_text(item.get("chat_answer")),
        )
        return interned.setdefault(clip, clip), sys.intern(parse_text(item.get("instruction")))

    entries = {}
    for name, entry in parse_entries(stream_entries(path, "data"), path, parse_item):
        if name in entries:
            raise InputError(f"{path} repeats {name!r}. Download the file again.")
        entries[name] = entry
    return entries


def read_instructions(root: DataRoot, stem: str) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Read the captioner's files: ego clips with their exo `partners`, and those exo clips.

    The files give an exo clip a new id each time that it is used. Here it keeps its first, and
    its first `instruction`: `partner_instructions` has that of each use. Its `transcript` is the
    raw speech, `refined` the rewritten caption, and `text` that caption or else the speech.
    """
    path, config = (root.find(f"{stem}_{suffix}.json") for suffix in ("instructions", "config"))
    entries = _read_instruction_entries(path)
    exo_entries = parse_items(
        read_json(config), config, lambda names: [(n, *entries[n]) for n in names]
    )
    ego_entries = parse_items(
        {name: name for name in exo_entries}, config, lambda name: entries[name]
    )

    def make_row(
        name: str, clip: _InstructionClip, text: str, instruction: str
    ) -> tuple[object, ...]:
        return name, clip.video_id, clip.start, clip.end, text, instruction

    ego_rows, exo_rows, first_ids = [], [], {}
    for name, (clip, instruction) in ego_entries.items():
        for exo_id, exo, exo_instruction in exo_entries[name]:
            if exo not in first_ids:
                first_ids[exo] = exo_id
                text = exo.refined or exo.text
                exo_rows.append(
                    (*make_row(exo_id, exo, text, exo_instruction), exo.refined, exo.text)
                )
        partners = tuple(first_ids[exo] for _, exo, _ in exo_entries[name])
        instructions = tuple(exo_instruction for _, _, exo_instruction in exo_entries[name])
        ego_rows.append((*make_row(name, clip, clip.text, instruction), partners, instructions))
    columns = ["clip_id", "video_id", "start", "end", "text", "instruction"]
    ego_clips = pd.DataFrame(ego_rows, columns=[*columns, "partners", "partner_instructions"])
    exo_clips = pd.DataFrame(exo_rows, columns=[*columns, "refined", "transcript"])
    return ego_clips.assign(view="ego"), exo_clips.assign(view="exo")
