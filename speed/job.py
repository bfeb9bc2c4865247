"""What a timed job is. Each side imports only what it needs, and is timed after that."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

TimedFunction = Callable[[], list]


@dataclass
class Job:
    """`prepare` writes the input to `directory`. The `load_` methods return the call to time.

    A slow peer works on a sample, sets `sample_fraction`, and returns only the first outputs.
    """

    directory: Path
    scale: float
    data: str | None
    authors: str | None
    sample_fraction: float = 1.0
    seconds: float | None = None  # Set by a side that times itself.

    peer_name = ""
    tolerance = 1e-6
    max_scale = 10.0  # The scale above which it needs over 24 GiB.

    def get_command(self) -> list[str]:
        return []

    def compare_outputs(self, expected: list, actual: list) -> str:
        """Exit unless the outputs agree."""
        actual = actual[: len(expected)]
        if isinstance(expected[0], str):
            if expected != actual:
                raise SystemExit(f"{actual} is not {expected}")
            return "equal"
        if not (gap := np.abs(np.subtract(expected, actual)).max()) <= self.tolerance:
            raise SystemExit(f"The outputs differ by {gap}")
        return f"within {gap:.0e}" if gap else "equal"


def sample_zipf(rng: np.random.Generator, classes: int, size: int) -> np.ndarray:
    weights = 1 / np.arange(1, classes + 1)
    return rng.choice(classes, size, p=weights / weights.sum())


def write_ek100_subset(job: Job, count: int):
    """Write EK100's annotations, cut or repeated to this many clips. Returns their benchmark."""
    import pandas as pd

    import egokit
    from egokit.datasets.manifests import open_data_root

    names = ["EPIC_100_retrieval_test.csv", "EPIC_100_retrieval_test_sentence.csv"]
    clips, sentences = (pd.read_csv(open_data_root(job.data).find(name)) for name in names)
    if count < len(clips):  # A video's clips stay together, and each narration is a sentence.
        clips = clips.sample(frac=1, random_state=0).sort_values("video_id").head(count)
        sentences = clips.drop_duplicates(["narration", "verb_class", "all_noun_classes"])
    copies = [clips.assign(narration_id=clips.narration_id + "+" * n) for n in range(10)]
    for name, table in zip(names, (pd.concat(copies).head(count), sentences), strict=True):
        table.to_csv(job.directory / name, index=False)
    return egokit.load_benchmark("ek100_mir", job.directory)
