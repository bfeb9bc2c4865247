"""Synthetic data in the formats of the authors' release, so that the real readers run.

An action is a verb and a noun. A video's features are the sum of their vectors, projected
differently for each view, plus noise. The data exercises the pipeline, and is no evidence about
the method.
"""

import itertools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from egokit.datasets.release import FEATURE_DIRECTORIES, TRAINING_FILES, JsonObject
from egokit.io.data_root import mark_synthetic

FEATURE_DIM = 32
VERBS = "take open cut pour stir peel rinse lift shake wipe".split()
NOUNS = (
    "onion pan bowl jar knife plate carrot lid spoon cup pot tomato egg dough tray bottle".split()
)
TRANSCRIPT_TEMPLATES = [
    "okay so now we just {} the {} like this",
    "and then you want to {} that {} really well",
    "next I am going to {} my {} over here",
    "so go ahead and {} it right about now",
    "my grandmother always said this was her favourite part",
]
NOISE = {"": 1.6, "_weak": 3.0}  # By the suffix of the feature directory: two simulated encoders.
Clip = dict[str, Any]


class DemoGenerator:
    """Generates synthetic videos, and stores their features."""

    def __init__(self) -> None:
        self.rng = np.random.default_rng(0)
        self.words = {word: self.rng.normal(size=FEATURE_DIM) for word in VERBS + NOUNS}
        shared, ego, exo = self.rng.normal(size=(3, FEATURE_DIM, FEATURE_DIM)) / np.sqrt(
            2 * FEATURE_DIM
        )
        self.mixing = {"ego": shared + ego, "exo": shared + exo}
        self.features: dict[tuple[str, str], np.ndarray] = {}

    def choose[T](self, options: list[T]) -> T:
        return options[self.rng.integers(len(options))]

    def sample_actions(self, length: int) -> list[tuple[str, str]]:
        """Use only four nouns per video, so that its clips are hard negatives for each other."""
        nouns = self.rng.choice(NOUNS, 4, replace=False).tolist()
        return [(self.choose(VERBS), self.choose(nouns)) for _ in range(length)]

    def make_video(self, dataset: str, view: str, actions: list[tuple[str, str]]) -> list[Clip]:
        video = f"synthetic-{dataset}-{view}-{len(self.features)}"
        rows, clips = list[np.ndarray](), []
        for verb, noun in actions:
            seconds = int(self.rng.integers(2, 9))
            times = {"start": len(rows) + 0.25, "end": len(rows) + seconds - 0.25}
            clips.append({"video": video, "verb": verb, "noun": noun, **times})
            rows += [
                self.words[verb] + self.words[noun] + self.rng.normal(size=FEATURE_DIM)
            ] * seconds
        scene = 0.5 * self.rng.normal(size=FEATURE_DIM)
        self.features[FEATURE_DIRECTORIES[dataset][view], video] = (
            np.array(rows) @ self.mixing[view] + scene
        )
        return clips

    def make_videos(self, dataset: str, view: str, count: int, length: int) -> list[list[Clip]]:
        return [self.make_video(dataset, view, self.sample_actions(length)) for _ in range(count)]

    def make_transcript(self, clip: Clip) -> str:
        return self.choose(TRANSCRIPT_TEMPLATES).format(clip["verb"], clip["noun"])

    def make_question(
        self, query: Clip, correct: Clip, distractors: list[Clip], question_type: int
    ) -> JsonObject:
        options = [distractors[i] for i in self.rng.choice(len(distractors), 4, replace=False)]
        options.insert(index := int(self.rng.integers(5)), correct)
        return {
            "query": query,
            "choices": to_keyed_object(options),
            "answer": index,
            "types": question_type,
        }


def flatten(videos: list[list[Clip]]) -> list[Clip]:
    return [clip for video in videos for clip in video]


def to_keyed_object(items: Sequence[object]) -> JsonObject:
    return {str(index): item for index, item in enumerate(items)}


def format_caption(clip: Clip) -> str:
    return "{verb} the {noun}".format_map(clip)


def format_narration(clip: Clip) -> str:
    return "#C C {verb}s the {noun}".format_map(clip)


def make_entry(clip: Clip, fields: str, text: str | None = None) -> Clip:
    """Return a clip keyed by `fields`: one file's names for the video, start, end and text."""
    values = [clip["video"], clip["start"], clip["end"], text or format_caption(clip)]
    return dict(zip(fields.split(), values, strict=False))


def merge_clips(video: list[Clip]) -> Clip:
    return video[0] | {"start": 0, "end": video[-1]["end"]}


def select_distractors(clips: list[Clip], clip: Clip) -> list[Clip]:
    return [other for other in clips if format_caption(other) != format_caption(clip)]


def write_ek100(generator: DemoGenerator, directory: Path) -> None:
    clips = pd.DataFrame(flatten(generator.make_videos("ek100", "ego", 20, 20)))
    table = pd.DataFrame({"narration_id": clips.video + "_" + clips.index.astype(str)})
    table["video_id"] = clips.video
    for name, times in (("start", clips.start), ("stop", clips.end)):
        table[f"{name}_timestamp"] = [f"00:{t // 60:02.0f}:{t % 60:05.2f}" for t in times]
    table["narration"] = clips.verb + " " + clips.noun
    for word_type, words in (("verb", VERBS), ("noun", NOUNS)):
        table[word_type], table[f"{word_type}_class"] = (
            clips[word_type],
            clips[word_type].map(words.index),
        )
        taxonomy = pd.DataFrame({"label": words, "group": [str([word]) for word in words]})
        taxonomy.to_csv(directory / f"narration_{word_type}_taxonomy.csv", index=False)
    table["all_noun_classes"] = [f"[{noun}]" for noun in table.noun_class]
    table.to_csv(directory / "EPIC_100_retrieval_test.csv", index=False)
    sentences = table.drop_duplicates("narration")[["narration_id", "narration"]]
    sentences.to_csv(directory / "EPIC_100_retrieval_test_sentence.csv", index=False)


def make_choice_files(generator: DemoGenerator) -> dict[str, JsonObject]:
    """Generate EgoMCQ, SummMCQ and EgoLearner."""
    videos, egomcq, learner = generator.make_videos("ego4d", "ego", 20, 20), [], []
    for video in videos:
        others = [clip for clip in flatten(videos) if clip["video"] != video[0]["video"]]
        for index, clip in enumerate(video):
            pool = [clip, *select_distractors(video if index % 2 else others, clip)]
            correct, *distractors = (
                make_entry(c, "video_uid clip_start clip_end clip_text", format_narration(c))
                for c in pool
            )
            egomcq.append(generator.make_question(correct, correct, distractors, 1 + index % 2))
    summaries = [
        make_entry(
            merge_clips(v),
            "vid start_sec end_sec summary_text",
            "#Summary C has to " + " and ".join(map(format_caption, v)),
        )
        for v in (
            generator.make_video("ego4d", "ego", generator.sample_actions(2 + n % 5))
            for n in range(100)
        )
    ]
    summmcq = [
        generator.make_question(s, s, [o for o in summaries if o is not s], 1) for s in summaries
    ]
    for actions in (generator.sample_actions(16) for _ in range(10)):
        ego, exo = (generator.make_video("egolearn", view, actions) for view in ("ego", "exo"))
        for question_type, (queries, candidates) in enumerate([(ego, exo), (exo, ego)], 1):
            for query, counterpart in zip(queries, candidates, strict=True):
                pool = [query, counterpart, *select_distractors(candidates, counterpart)]
                query_entry, correct, *distractors = (
                    make_entry(c, "video_id start_second end_second text") for c in pool
                )
                learner.append(
                    generator.make_question(query_entry, correct, distractors, question_type)
                )
    return {
        "egomcq.json": to_keyed_object(egomcq),
        "ego4d_val_summarization_mcq.json": to_keyed_object(summmcq),
        "egolearn_mcq_validation.json": to_keyed_object(learner),
    }


def make_ranking_files(generator: DemoGenerator) -> dict[str, JsonObject]:
    """Generate YouCook2 and Charades-Ego."""
    videos = [
        generator.make_video("youcook2", "exo", generator.sample_actions(2 + n % 5))
        for n in range(60)
    ]
    fields, pairs = "video_id start_second end_second text", []
    for actions in (generator.sample_actions(3) for _ in range(60)):
        ego, exo = (
            make_entry(
                merge_clips(generator.make_video("charades", v, actions)),
                f"{v}_vid {v}_start_second {v}_end_second",
            )
            for v in ("ego", "exo")
        )
        pairs.append(ego | exo)
    clips = [
        make_entry(clip, fields) | {"task": 101 + n % 6} for n, v in enumerate(videos) for clip in v
    ]
    paragraphs = [
        make_entry(merge_clips(video), fields, ". ".join(map(format_caption, video)))
        for video in videos
    ]
    return {
        "youcook_validation_clip.json": to_keyed_object(clips),
        "youcook_validation_video.json": to_keyed_object(paragraphs),
        "charades_video_retrieval.json": to_keyed_object(pairs),
    }


def make_training_files(generator: DemoGenerator) -> dict[str, JsonObject]:
    """Generate the retriever's training files, and the captioner's training and test files."""
    ego = flatten(generator.make_videos("ego4d", "ego", 40, 20))
    exo = [
        clip | {"speech": generator.make_transcript(clip)}
        for clip in flatten(generator.make_videos("howto100m", "exo", 40, 20))
    ]
    fields = "vid start_second end_second text"
    files: dict[str, JsonObject] = {
        TRAINING_FILES["ego"]: to_keyed_object(
            [make_entry(clip, fields, format_narration(clip)) for clip in ego]
        ),
        TRAINING_FILES["exo"]: to_keyed_object(
            [make_entry(c, fields, c["speech"]) | {"refined_text": format_caption(c)} for c in exo]
        ),
    }

    def make_instruction(clip: Clip, text: str, rewritten: str, related: list[str]) -> JsonObject:
        return {
            "instruction": "Describe the main action in the video.",
            "answer": text,
            "chat_answer": rewritten,
            "image_ids": [make_entry(clip, "vid start_second end_second")],
            "rel_ins_ids": related,
        }

    def find_partners(clip: Clip) -> list[int]:
        shared = [
            sum(clip[word_type] == other[word_type] for word_type in ("verb", "noun"))
            for other in exo
        ]
        return np.argsort(-np.array(shared), kind="stable")[:15].tolist()

    splits = {
        "E4DOL_crossview_train": ego,
        "E4DOL_crossview_val": flatten(generator.make_videos("ego4d", "ego", 15, 10)),
    }
    for stem, clips in splits.items():
        # As in the release, both files number from 0, and an exo clip has a new id at each use.
        names = (f"E4DOL_crossview_val-{n}" for n in itertools.count())
        data, config = {}, {next(names): list[str]() for _ in clips}
        for (name, related), clip in zip(config.items(), clips, strict=True):
            for partner in (exo[row] for row in find_partners(clip)):
                related.append(next(names))
                data[related[-1]] = make_instruction(
                    partner, partner["speech"], format_caption(partner), []
                )
            data[name] = make_instruction(
                clip, format_narration(clip), format_narration(clip), related
            )
        files[f"{stem}_instructions.json"] = {"data": data}
        files[f"{stem}_config.json"] = config
    return files


def write_egolearner_captions(generator: DemoGenerator, directory: Path) -> None:
    """Write EgoLearner's captions, as a clip table with each step's exo counterpart."""
    rows = [
        make_entry(clip, "video_id start end text", format_text(clip))
        | {"clip_id": f"{view}-{video}-{step}", "view": view, "pair": f"{video}-{step}"}
        for video, actions in enumerate(generator.sample_actions(10) for _ in range(12))
        for view, format_text in (("ego", format_narration), ("exo", format_caption))
        for step, clip in enumerate(generator.make_video("egolearn", view, actions))
    ]
    pd.DataFrame(rows).to_csv(directory / "egolearner_captions.csv", index=False)


def generate(directory: Path) -> None:
    """Write the synthetic release into an existing directory."""
    generator = DemoGenerator()
    mark_synthetic(directory)
    write_ek100(generator, directory)
    write_egolearner_captions(generator, directory)
    for name, content in (
        make_choice_files(generator)
        | make_ranking_files(generator)
        | make_training_files(generator)
    ).items():
        (directory / name).write_text(json.dumps(content))
    for (name, video), clean in generator.features.items():
        for suffix, noise in NOISE.items():
            rows = torch.from_numpy(clean + noise * generator.rng.normal(size=clean.shape)).half()
            (directory / f"{name}{suffix}").mkdir(exist_ok=True)
            torch.save(rows, directory / f"{name}{suffix}" / f"{video}.pth.tar")
