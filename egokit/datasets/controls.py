"""A synthetic study with known results: a positive and a negative control for references.

An action is a verb and a noun. Ego features encode only the verb. Exo videos use a fixed noun
with some verbs. In the positive control the ego clips do too, so a reference clip supplies the
missing noun. In the negative control their nouns are uniform, so a reference adds no information.
"""

from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd

from egokit.io.data_root import mark_synthetic
from egokit.utils import cache, cache_keys

__all__ = ["study_file"]

VERBS = "cut peel boil mash rinse lift weigh shake stir fry".split()
NOUNS = "onion carrot egg tomato".split()
FIXED_NOUNS = dict(zip(VERBS, NOUNS, strict=False))  # Only an oracle can help with the other verbs.
# One noun dominates training, so a model always guesses it, with an accuracy of one in four.
TRAINING_NOUNS = NOUNS + 3 * NOUNS[:1]
TRANSCRIPT_TEMPLATES = [
    "okay now we {verb} it",
    "my grandmother loved {other}",
    "please do subscribe",
    "keep that {noun}",
]
FEATURE_DIM, NOISE, CLIPS_PER_VIDEO = 16, 0.3, 4
REPEATS = {"train": 56, "val": 8, "test": 20}  # Of each verb.

STUDY = """\
version: 1
description: Synthetic controls, in which references do and do not carry what the clips lack.
clips:
  ego: {table: ego.csv, features: ego.npy}
  exo: {table: exo.csv, features: exo.npy, view: exo}
  following: {table: following.csv, features: following.npy}
  improvising: {table: improvising.csv, features: improvising.npy}
benchmarks:
  positive_control: {kind: captioning, clips: following}
  negative_control: {kind: captioning, clips: improvising}
  cross_view_control: {kind: ranking, clips: following, against: exo, relevance: same_text}
retriever: {text: null, width: 32, layers: 0, heads: 2, text_width: 32, embedding: 16, samples: 1,
            loss: InfoNCE, by_scenario: false, epochs: 8, batch_size: 64, rate: 0.01}
captioner: {language_model: null, width: 32, resampler_layers: 1, queries: 1, heads: 2, samples: 1,
            expansion: 2, train_shots: [0, 1, 1], shots: 1, beams: 1, max_tokens: 6,
            epochs: 12, rate: 0.01}
"""


class _ControlGenerator:
    def __init__(self, directory: Path) -> None:
        self.directory, self.rng = directory, np.random.default_rng(0)
        words = VERBS + NOUNS
        self.word_vectors = {
            view: dict(zip(words, self.rng.normal(size=(len(words), FEATURE_DIM)), strict=True))
            for view in ("ego", "exo")
        }

    def make_actions(
        self, split: str, repeats: int, use_fixed_nouns: bool, nouns: list[str] = NOUNS
    ) -> pd.DataFrame:
        """Repeat each verb, with its fixed noun or else with each of `nouns` in turn."""
        rows = []
        for repeat_index, verb in product(range(repeats), VERBS):
            noun = (
                FIXED_NOUNS[verb]
                if use_fixed_nouns and verb in FIXED_NOUNS
                else nouns[repeat_index % len(nouns)]
            )
            rows.append({"verb": verb, "noun": noun, "split": split})
        actions = pd.DataFrame(rows).sample(frac=1, random_state=self.rng)
        if split == "train":  # Runs of one noun teach a language model to copy from its context.
            return actions.sort_values("noun", kind="stable")
        return actions

    def write_source(self, name: str, view: str, *splits: pd.DataFrame) -> None:
        actions = pd.concat(splits, ignore_index=True)
        clips = pd.DataFrame({"clip_id": f"{name}-" + actions.index.astype(str)})
        clips["video_id"] = f"{name}-video-" + (actions.index // CLIPS_PER_VIDEO).astype(str)
        clips["text"] = actions.verb + " the " + actions.noun
        clips["split"] = actions.split
        features = np.stack(actions.verb.map(self.word_vectors[view]).tolist())
        if view == "exo":
            features += np.stack(actions.noun.map(self.word_vectors[view]).tolist())
            clips["transcript"] = [
                self.rng.choice(TRANSCRIPT_TEMPLATES).format(other=self.rng.choice(NOUNS), **action)
                for action in actions.to_dict("records")
            ]
        clips.to_csv(self.directory / f"{name}.csv", index=False)
        np.save(self.directory / f"{name}.npy", self.rng.normal(features, NOISE).astype(np.float32))


def generate(directory: Path) -> None:
    mark_synthetic(directory)
    (directory / "controls.yaml").write_text(STUDY)
    generator = _ControlGenerator(directory)
    make_actions = generator.make_actions
    ego_actions = [
        make_actions(split, REPEATS[split], False, TRAINING_NOUNS) for split in ("train", "val")
    ]
    generator.write_source("ego", "ego", *ego_actions)
    exo_actions = [
        make_actions(split, repeats, use_fixed_nouns=True) for split, repeats in REPEATS.items()
    ]
    generator.write_source("exo", "exo", *exo_actions)
    generator.write_source(
        "following", "ego", make_actions("test", REPEATS["test"], use_fixed_nouns=True)
    )
    generator.write_source(
        "improvising", "ego", make_actions("test", REPEATS["test"], use_fixed_nouns=False)
    )


def study_file() -> Path:
    """Generate the controls' data in the cache, unless it is there.

    Returns:
        The path of the study file, which is beside its data.
    """
    return cache.get_or_build("demo", cache_keys.make_key(generate), generate) / "controls.yaml"
