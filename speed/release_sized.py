"""Generate data in the shape of the authors' release, at any number of training clips.

python speed/release_sized.py DIRECTORY CLIPS [--distinct 256] [--suffix .pth.tar] [--width 768]

As in the release, an eighth of the clips are ego, a HowTo100M video has 25 clips in 400 rows of
768 half-precision numbers, its JSON has bare `NaN` values, and 2% of its videos are missing.
YouCook2's 3,350 test clips are there too. Feature files are hard links to a few distinct ones, or
a million clips would take 25 GB: `--distinct 0` writes every file, for timing the disk.
"""

import argparse
import json
import os
import random
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import torch

from egokit.datasets.release import FEATURE_DIRECTORIES, TRAINING_FILES
from egokit.io.data_root import mark_synthetic

VERBS, NOUNS, PARTNERS, ARCHIVES = 118, 582, 15, 64
VIDEOS = {"ego": (500, 1500), "exo": (25, 400)}  # Clips and seconds per video.
WORDS = (
    "take open cut pour stir peel rinse lift shake wipe onion pan bowl jar knife plate carrot lid "
    "spoon cup pot tomato egg dough tray bottle now just really well like this over here and then "
    "you want to the a with from into hand table water oil salt board towel door box paper"
).split()


def make_sentence(rng: random.Random, min_words: int, max_words: int) -> str:
    return " ".join(rng.choices(WORDS, k=rng.randint(min_words, max_words)))


def sample_classes(rng: random.Random, count: int) -> list[int]:
    """Draw one to three class ids from a long-tailed distribution."""
    return [int(count ** rng.random()) - 1 for _ in range(rng.randint(1, 3))]


def format_video_id(view: str, index: int) -> str:
    return f"{view}{index:08}"


def generate_clips(view: str, count: int, exo_count: int) -> Iterator[dict[str, object]]:
    rng, (per_video, seconds) = random.Random(view), VIDEOS[view]
    for index in range(count):
        video, clip_index = divmod(index, per_video)
        start = (clip_index + rng.random() / 2) * (seconds - 8) / per_video
        clip = {
            "vid": format_video_id(view, video),
            "start_second": round(start, 2),
            "end_second": round(start + rng.uniform(0.5, 2 if view == "ego" else 7), 2),
            "verb": sample_classes(rng, VERBS),
            "noun": sample_classes(rng, NOUNS),
        }
        if view == "ego":
            # One in ten has a comma, and so needs the full tokenizer.
            clip["text"] = f"#C C {make_sentence(rng, 3, 9)}{', slowly' if index % 10 == 0 else ''}"
            clip["nv_index"] = [rng.randrange(exo_count) for _ in range(PARTNERS)]
        else:
            clip["text"] = make_sentence(rng, 5, 18) if rng.random() > 0.002 else float("nan")
            clip["refined_text"] = (
                make_sentence(rng, 4, 12) if rng.random() > 0.05 else float("nan")
            )
        yield clip


def write_keyed(path: Path, items: Iterable[dict[str, object]]) -> None:
    with path.open("w") as file:
        for index, item in enumerate(items):
            file.write(f'{", " if index else "{"}"{index}": {json.dumps(item)}')
        file.write("}")


def write_features(paths: Iterable[Path], seconds: int, distinct: int, feature_dim: int) -> None:
    torch.manual_seed(0)
    originals: list[Path] = []
    noise = torch.randn(seconds + 1000, feature_dim).half()
    for index, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        if distinct and index >= distinct:
            os.link(originals[index % distinct], path)
            continue
        rows = noise[index % 1000 :][:seconds].clone()
        if path.suffix == ".npz":
            np.savez(path, features=rows.numpy())
        else:
            torch.save(rows, path)
        originals.append(path)


def generate(
    directory: Path,
    count: int,
    distinct: int = 256,
    suffix: str = ".pth.tar",
    feature_dim: int = 768,
) -> None:
    directory.mkdir(parents=True)
    mark_synthetic(directory)
    counts = {"ego": count // 8, "exo": count - count // 8}
    for view, dataset in {"ego": "ego4d", "exo": "howto100m"}.items():
        write_keyed(
            directory / TRAINING_FILES[view], generate_clips(view, counts[view], counts["exo"])
        )
        per_video, seconds = VIDEOS[view]
        videos = range(-(-counts[view] // per_video))
        paths = (
            directory
            / FEATURE_DIRECTORIES[dataset][view]
            / f"{n % ARCHIVES}"
            / (format_video_id(view, n) + suffix)
            for n in videos
            if view == "ego" or n % 50 != 49
        )
        write_features(paths, seconds, distinct, feature_dim)

    rng = random.Random(0)
    tests = [
        {
            "video_id": f"youcook{n % 436}",
            "start_second": 30 * (n // 436),
            "end_second": 30 * (n // 436) + 20,
            "text": make_sentence(rng, 4, 12),
        }
        for n in range(3350)
    ]
    write_keyed(directory / "youcook_validation_clip.json", tests)
    features = directory / FEATURE_DIRECTORIES["youcook2"]["exo"]
    write_features(
        (features / f"youcook{n}{suffix}" for n in range(436)), 300, distinct, feature_dim
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("clips", type=int)
    parser.add_argument("--distinct", type=int, default=256)
    parser.add_argument("--suffix", choices=[".pth.tar", ".npz"], default=".pth.tar")
    parser.add_argument("--width", type=int, default=768)
    arguments = parser.parse_args()
    generate(
        arguments.directory, arguments.clips, arguments.distinct, arguments.suffix, arguments.width
    )
