"""The retriever's data loading rate, on data that `release_sized.py` generates if it is missing.

python speed/feeding.py DIRECTORY read    Clips per second from disk: packed, and file by file.
python speed/feeding.py DIRECTORY train   The paper's retriever with random weights: clips per
                                          second, and the fraction of time that the GPU is busy.
"""

import argparse
import os
import resource
import tempfile
import time
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from timeit import timeit

import numpy as np
import release_sized
from gpu.training import SMALL_NETWORK, profile_training, save_random_bert

from egokit.datasets.clips import ClipSet
from egokit.datasets.release_training import read_training
from egokit.io.data_root import DataRoot
from egokit.models.retriever.settings import RetrieverSettings
from egokit.retrieval.actions import Taxonomy
from egokit.training.retriever_batches import BatchLoader, select_training_clips


def evict_from_page_cache(paths: Iterable[Path]) -> None:
    os.sync()
    for path in filter(Path.is_file, paths):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure_reading(clip_sets: dict[str, ClipSet], directory: Path, batch_size: int) -> None:
    settings, rng = RetrieverSettings(loss="InfoNCE", views="exo"), np.random.default_rng(0)
    clip_set, start_time = select_training_clips(clip_sets, settings)["exo"], time.perf_counter()
    loader = BatchLoader({"exo": clip_set}, settings, Taxonomy())
    pack, seconds = loader.packs["exo"], time.perf_counter() - start_time
    gigabytes = pack.path.stat().st_size / 1e9
    print(f"Packing {clip_set.count:,} clips: {seconds:.0f} s, {gigabytes:.1f} GB")
    rows = np.sort(rng.choice(clip_set.count, batch_size, replace=False))
    jitter = rng.random((batch_size, settings.samples))
    read_files = partial(
        clip_set.features.sample, clip_set.take(rows).clips, settings.samples, jitter
    )
    evict_from_page_cache([pack.path, *directory.rglob("*")])
    for cache_state in ("cold", "warm"):
        file_seconds = timeit(read_files, number=1)
        pack_seconds = timeit(lambda: loader.load_batch(rows, rng, lambda texts: {}), number=1)
        print(
            f"With a {cache_state} page cache, clips per second: {batch_size / file_seconds:,.0f} "
            f"file by file, {batch_size / pack_seconds:,.0f} packed. "
            f"{file_seconds / pack_seconds:.0f}x."
        )
    np.testing.assert_array_equal(pack.sample_frames(rows, jitter), read_files())


def measure_training(clip_sets: dict[str, ClipSet], arguments: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as directory:
        text_encoder = save_random_bert(Path(directory), list(release_sized.WORDS), arguments.tiny)
        sizes = SMALL_NETWORK if arguments.tiny else {}
        settings = RetrieverSettings(
            text=text_encoder, batch_size=arguments.batch, epochs=1000, **sizes
        )
        seconds, note = profile_training(clip_sets, settings, arguments.steps)
    print(f"A step takes {seconds:.3f} s: {note}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("job", choices=["read", "train"])
    parser.add_argument("--clips", type=int, default=500_000, help="if the directory is new")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--batch", type=int, default=4096)
    parser.add_argument("--tiny", action="store_true", help="use a model of negligible cost")
    arguments = parser.parse_args()
    if not arguments.directory.exists():
        release_sized.generate(arguments.directory, arguments.clips)
    start_time = time.perf_counter()
    training_sets = read_training(DataRoot(arguments.directory), False, 0.15)
    clip_sets = {clips.view: clips.select_rows(clips.has_features()) for clips in training_sets}
    print(f"Reading the metadata: {time.perf_counter() - start_time:.0f} s")
    if arguments.job == "read":
        measure_reading(clip_sets, arguments.directory, arguments.batch)
    else:
        measure_training(clip_sets, arguments)
    peak_gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"Total: {time.perf_counter() - start_time:.0f} s, peak memory {peak_gigabytes:.2f} GB.")
