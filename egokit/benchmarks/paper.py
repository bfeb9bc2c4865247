"""The paper's nine benchmarks: their readers, and the choice between the possible files."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from egokit.benchmarks import owners
from egokit.benchmarks.base import Benchmark
from egokit.benchmarks.choice import Choice
from egokit.benchmarks.declared import add_length_columns, build_captioning, build_paired_ranking
from egokit.benchmarks.ranking import Ranking
from egokit.datasets import release
from egokit.datasets.clips import read_clips
from egokit.datasets.manifests import load_manifest
from egokit.datasets.release import JsonObject, as_clips, parse_items, parse_span
from egokit.io.data_root import DataRoot
from egokit.io.tables import parse_seconds, read_table, validate_column
from egokit.io.text import read_json
from egokit.utils.errors import InputError, make_unknown_name_error

INSTRUCTIONS_SUFFIX = "_instructions.json"
CROSS_VIEW_SUBSETS = {1: "ego2exo", 2: "exo2ego"}


def read_ek100_clips(path: Path) -> pd.DataFrame:
    """Read EK100's annotations by their timestamps. The frame number columns are ignored."""
    names = "narration_id video_id start_timestamp stop_timestamp narration verb noun verb_class"
    table = read_table(path, dict.fromkeys([*names.split(), "all_noun_classes"], ()))
    verbs, nouns = table.verb_class, table.all_noun_classes
    validate_column(table.narration_id.duplicated(), table.narration_id, path, "is repeated")
    validate_column(~verbs.str.fullmatch(r"\d+"), verbs, path, "is not a class id")
    is_list = nouns.str.fullmatch(r"\[\d+(, *\d+)*\]")
    validate_column(~is_list, nouns, path, "is not a list of class ids")
    noun_ids = {n: tuple(sorted(set(map(int, re.findall(r"\d+", n))))) for n in nouns.unique()}
    clips = {
        "clip_id": table.narration_id,
        "video_id": table.video_id,
        "view": "ego",
        "start": parse_seconds(table.start_timestamp, path),
        "end": parse_seconds(table.stop_timestamp, path),
        "text": table.narration,
        "verbs": [(int(verb),) for verb in verbs.tolist()],
        "nouns": [noun_ids[text] for text in nouns.tolist()],
    }
    if "participant_id" in table:  # Scores can be sliced by it, under either name.
        clips["participant"] = clips["participant_id"] = table.participant_id
    for column in ("verb", "noun"):  # A class is named by the first word that the file uses for it.
        classes = table.get(f"{column}_class", table[column])
        clips[column] = table[column].groupby(classes).transform("first")
    return pd.DataFrame(clips).reset_index(drop=True)


def _read_ek100(root: DataRoot, filename: str, name: str) -> Benchmark:
    clips = read_ek100_clips(root.find(filename))
    path = root.find("EPIC_100_retrieval_test_sentence.csv")
    ids = read_table(path, {"narration_id": ()}).narration_id
    validate_column(~ids.isin(clips.clip_id), ids, path, "is not a clip of the test file")
    validate_column(ids.duplicated(), ids, path, "is repeated")
    # A sentence is the narration of its clip's row: six differ in the sentence file.
    sentences = clips.iloc[pd.Index(clips.clip_id).get_indexer(ids)].reset_index(drop=True)
    sentences = sentences.drop(columns=["video_id", "view", "start", "end"])
    candidates = sentences.rename(columns={"clip_id": "text_id"})
    return Ranking(name=name, queries=clips, candidates=candidates, graded=True)


def _read_youcook2(root: DataRoot, filename: str, name: str) -> Benchmark:
    def parse_clip(item: JsonObject) -> JsonObject:
        clip = parse_span(item, "video_id", "start_second", "end_second")
        return clip | {"text": item["text"].strip(), "scenario": str(item.get("task", ""))}

    path = root.find(filename)
    clips = as_clips(parse_items(read_json(path), path, parse_clip), "exo")
    return build_paired_ranking(clips, name)


def _read_charades_ego(root: DataRoot, filename: str, name: str) -> Benchmark:
    path = root.find(filename)
    items = read_json(path)

    def read_view(view: str) -> pd.DataFrame:
        keys = f"{view}_vid", f"{view}_start_second", f"{view}_end_second"
        clips = as_clips(parse_items(items, path, lambda item: parse_span(item, *keys)), view)
        clip_ids = clips.video_id if clips.video_id.is_unique else view + ":" + clips.clip_id
        return add_length_columns(clips.assign(label=clips.clip_id, clip_id=clip_ids))

    return Ranking(name=name, queries=read_view("ego"), candidates=read_view("exo"))


@dataclass(frozen=True, kw_only=True)
class NarrationChoice(Choice):
    """Ego4D's questions, whose text is cleaned before any model reads it."""

    @cached_property
    def texts(self) -> pd.DataFrame:
        texts = self.queries[["text_id", "text"]]
        return texts.assign(text=release.clean_narrations(texts.text))


def _read_questions(
    root: DataRoot,
    filename: str,
    name: str,
    keys: str = "video_uid clip_start clip_end clip_text",
    subsets: Mapping[int, str] | None = None,
) -> Benchmark:
    """Read questions in EgoMCQ's layout.

    `keys` lists a clip's keys for its video, start, end and text. `subsets` names each `types`.
    """
    *span_keys, text_key = keys.split()
    options_by_id: dict[tuple[str, str], JsonObject] = {}
    option_counts = set()

    def parse_clip(item: JsonObject, view: str) -> JsonObject:
        clip = parse_span(item, *span_keys) | {"text": item[text_key].strip(), "view": view}
        return {"clip_id": "{video_id}@{start!r}-{end!r}".format_map(clip), **clip}

    def parse_question(item: JsonObject) -> JsonObject:
        if subsets and item["types"] not in subsets:
            raise ValueError(f"`types` is {item['types']!r}, not 1 or 2")
        subset = subsets[item["types"]] if subsets else "all"
        query_view, option_view = subset.split("2") if "2" in subset else ("ego", "ego")
        choices = item["choices"]
        options = [parse_clip(choices[str(index)], option_view) for index in range(len(choices))]
        option_counts.add(len(options))
        if len(option_counts) > 1 or item["answer"] not in range(len(options)):
            raise ValueError("its number of choices differs, or its answer is not one of them")
        options_by_id.update(((option_view, option["clip_id"]), option) for option in options)
        return {
            **parse_clip(item["query"], query_view),
            "subset": subset,
            "options": tuple(option["clip_id"] for option in options),
            "answer": int(item["answer"]),
            "types": item.get("types"),
        }

    path = root.find(filename)
    questions = parse_items(read_json(path), path, parse_question)
    queries = pd.DataFrame(list(questions.values())).assign(question_id=list(questions))
    queries = add_length_columns(queries)
    candidates = pd.DataFrame(list(options_by_id.values()))
    if len(ids := candidates.clip_id[candidates.clip_id.duplicated()]):
        raise InputError(
            f"{path} has {ids.iloc[0]!r} in both views. Give their videos different ids."
        )
    if subsets == CROSS_VIEW_SUBSETS:
        return Choice(name=name, queries=queries, candidates=candidates)
    queries = queries.drop(columns=["clip_id", "view"]).assign(text_id=queries.question_id)
    note = f"{path.name} has {queries.types.nunique()} `types`, scored together."
    notes = (note,) if not subsets and queries.types.nunique() > 1 else ()
    return NarrationChoice(name=name, queries=queries, candidates=candidates, notes=notes)


def _find_formats(root: DataRoot, filename: str) -> list[str]:
    """Return which of `filename` and, for a captioner's file, its clip tables are on disk."""
    tables = [filename.replace(INSTRUCTIONS_SUFFIX, s) for s in (".csv", ".jsonl", ".parquet")]
    return list(filter(root.find_all, dict.fromkeys([filename, *tables])))


def _read_captions(root: DataRoot, filename: str, name: str) -> Benchmark:
    """Read the captioner's two JSON files, or a clip table with the same stem."""
    stem, filenames = filename.removesuffix(INSTRUCTIONS_SUFFIX), _find_formats(root, filename)
    if len(filenames) > 1:
        raise InputError(f"{root.path} has {stem} in more than one format. Keep one.")
    if filenames in ([], [filename]):
        clips, partners = release.read_instructions(root, stem)
        return build_captioning(clips, name, partners)
    table = read_clips(root.find(filenames[0]), "ego")
    ego, exo = (table[table["view"] == view].reset_index(drop=True) for view in ("ego", "exo"))
    return build_captioning(ego, name, exo if len(exo) else None)  # Paired by the column `pair`.


class Reader(NamedTuple):
    """An annotation file, and a function of the data root, `filename` and the benchmark's name."""

    filename: str
    read: Callable[[DataRoot, str, str], Benchmark]
    feature_datasets: str = ""  # Keys of `release.FEATURE_DIRECTORIES`.
    variant: str = ""  # Names the items, if they are not the paper's.


READERS = {
    "ek100_mir": Reader("EPIC_100_retrieval_test.csv", _read_ek100, "ek100"),
    "egomcq": Reader(
        "egomcq.json", partial(_read_questions, subsets={1: "inter", 2: "intra"}), "ego4d"
    ),
    "summmcq": Reader(
        "ego4d_val_summarization_mcq.json",
        partial(_read_questions, keys="vid start_sec end_sec summary_text"),
        "ego4d",
    ),
    "youcook2_clip": Reader("youcook_validation_clip.json", _read_youcook2, "youcook2"),
    "youcook2_video": Reader("youcook_validation_video.json", _read_youcook2, "youcook2"),
    "charades_ego": Reader("charades_video_retrieval.json", _read_charades_ego, "charades"),
    "egolearner_mcq": Reader(
        "egolearn_mcq_validation.json",
        partial(
            _read_questions,
            keys="video_id start_second end_second text",
            subsets=CROSS_VIEW_SUBSETS,
        ),
        "egolearn",
    ),
    "ego4d_cooking": Reader(
        "E4DOL_crossview_val_instructions.json", _read_captions, "howto100m ego4d"
    ),
    "egolearner_captions": Reader(
        "egolearner_captions_instructions.json", _read_captions, "howto100m egolearn"
    ),
}
OWNER_READERS = {  # Used only if the authors' file is absent.
    "summmcq": Reader("summarymcq_full.json", _read_questions, variant="HierVL"),
    "youcook2_clip": Reader("validation_youcook.csv", owners.read_youcook2_clips),
    "youcook2_video": Reader("validation_youcook.csv", owners.read_youcook2_videos),
    "charades_ego": Reader(
        "CharadesEgo_v1_test.csv", owners.read_charades_ego, variant="CharadesEgo-test"
    ),
    "egolearner_mcq": Reader(
        "association_val_hard.json",
        partial(
            _read_questions,
            keys="video_uid start_sec end_sec narration_en",
            subsets=CROSS_VIEW_SUBSETS,
        ),
        variant="EgoExoLearn-val",
    ),
    "egolearner_captions": Reader(
        "fine_annotation_trainvaltest_en.csv",
        owners.read_egoexolearn_narrations,
        variant="EgoExoLearn-val",
    ),
}


def load(name: str, root: DataRoot) -> Benchmark:
    """Read one of the nine benchmarks. Its features are located only when a model needs them."""
    if name not in READERS:
        raise make_unknown_name_error("benchmark", name, READERS)
    manifest, reader = load_manifest(name), READERS[name]
    features = release.get_release_features(root, *reader.feature_datasets.split())
    fallback = OWNER_READERS.get(name)
    if fallback and root.find_all(fallback.filename) and not _find_formats(root, reader.filename):
        reader = fallback
    benchmark = replace(
        reader.read(root, reader.filename, name),
        title=manifest.title,
        features=features,
        official_items=manifest.items,
        origin=root.origin,
    )
    if not reader.variant:
        return benchmark
    note = (
        f"The {len(benchmark):,} items of {reader.filename} are not the paper's {manifest.items:,}."
    )
    return replace(
        benchmark,
        title=f"{manifest.title} ({reader.variant} items, not the paper's)",
        official_items=None,
        variant=reader.variant,
        notes=(note, *benchmark.notes),
    )
