"""Time `egokit extract`, `index`, `search` and `caption` as a user runs them, start-up included.

The videos are generated, the models are the defaults, and the cache starts empty.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import videos

EGOKIT = str(Path(sys.executable).with_name("egokit"))
LINE_SECONDS = 4
LARGE_LIBRARY_SIZE = 200_000  # Clips.
Step = tuple[str, list[object]]  # A label and a command.


def write_subtitled_videos(directory: Path, count: int, seconds: int) -> Path:
    """Write 360p videos with a subtitle cue every few seconds."""
    import pandas as pd

    from egokit.io.subtitles import format_srt

    directory.mkdir()
    videos.write_video(directory / "0.mp4", seconds, videos.X264_GOP, 360)
    starts = np.arange(0, seconds, LINE_SECONDS)
    for index in range(count):
        if index:
            shutil.copy(directory / "0.mp4", directory / f"{index}.mp4")
        lines = [f"now put {start} onions into pan {index}" for start in starts]
        cues = pd.DataFrame({"start": starts, "end": starts + LINE_SECONDS, "caption": lines})
        (directory / f"{index}.srt").write_text(format_srt(cues))
    return directory


def build_small_library(directory: Path) -> Path:
    library = directory / "small"
    if not library.exists():
        source = write_subtitled_videos(directory / "one-video", 1, 8)
        time_command([EGOKIT, "index", source, "--out", library])
    return library


def build_large_library(directory: Path) -> Path:
    """Repeat the small library's clips, since encoding this many would take days."""
    from egokit.retrieval.index import EXACT, Index

    library = Path(shutil.copytree(build_small_library(directory), directory / "large"))
    small = Index.load(library)
    rows = np.arange(LARGE_LIBRARY_SIZE) % len(small.clips)
    Index.build(small.vectors()[rows], small.clips.iloc[rows], small.model, EXACT).save(library)
    return library


def write_query_video(directory: Path, seconds: int) -> Path:
    videos.write_video(path := directory / f"mine-{seconds}.mp4", seconds, videos.CAMERA_GOP, 360)
    return path


def plan_extract(directory: Path, seconds: int) -> Iterator[Step]:
    for name, gop in (("converted", videos.X264_GOP), ("camera", videos.CAMERA_GOP)):
        videos.write_video(video := directory / f"{name}.mp4", seconds, gop)
        plain_path, output_directory = directory / "plain.npy", directory / "features"
        label = f"{seconds} s of {name} 1080p video"
        yield f"a plain loop, {label}", [sys.executable, videos.__file__, video, plain_path]
        yield f"extract, {label}", [EGOKIT, "extract", video, "--out", output_directory]
        np.testing.assert_allclose(
            np.load(output_directory / f"{name}.npy"), np.load(plain_path), 2e-3, 1e-4
        )


def plan_index(directory: Path, seconds: int) -> Iterator[Step]:
    for count, length in ((1, 8), (6, seconds)):
        source = write_subtitled_videos(directory / f"{count}-videos", count, length)
        command: list[object] = [EGOKIT, "index", source, "--out", directory / f"library-{count}"]
        yield f"index, {count} x {length} s", command
    yield "index, nothing changed", command


def plan_search(directory: Path, seconds: int) -> Iterator[Step]:
    video = write_query_video(directory, 4)
    for size, library in (
        ("2", build_small_library(directory)),
        ("200,000", build_large_library(directory)),
    ):
        command = [EGOKIT, "search", "--index", library]
        yield f"search {size} clips by text", [*command, f"one of {size} onions"]
        yield f"search {size} clips by video", [*command, video]
    yield "search, the same text again", [*command, f"one of {size} onions"]


def plan_caption(directory: Path, seconds: int) -> Iterator[Step]:
    short, library = write_query_video(directory, 4), build_small_library(directory)
    yield "caption 4 s", [EGOKIT, "caption", short]
    for when in ("the first time", "again"):
        yield f"caption 4 s with a library, {when}", [EGOKIT, "caption", short, "--index", library]
    command = [
        EGOKIT,
        "caption",
        write_query_video(directory, seconds),
        "--index",
        library,
        "--window",
        8,
    ]
    yield f"caption {seconds} s with a library, in windows", command


JOBS = {
    "extract": plan_extract,
    "index": plan_index,
    "search": plan_search,
    "caption": plan_caption,
}


def time_command(command: list[object]) -> tuple[float, float]:
    """Return a command's wall-clock and CPU seconds."""
    start, before = time.perf_counter(), os.times()
    subprocess.run(list(map(str, command)), stdout=subprocess.DEVNULL, check=True)
    after = os.times()
    user = after.children_user - before.children_user
    return time.perf_counter() - start, user + after.children_system - before.children_system


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="+", choices=JOBS)
    parser.add_argument("--seconds", type=int, default=20, help="Duration of the longer videos.")
    arguments = parser.parse_args()
    print("| Command | Seconds | CPU seconds |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as directory:
        os.environ["EGOKIT_CACHE"] = f"{directory}/.cache"
        for name in arguments.jobs:
            for label, command in JOBS[name](Path(directory), arguments.seconds):
                seconds, cpu_seconds = time_command(command)
                print(f"| {label} | {seconds:.1f} | {cpu_seconds:.1f} |", flush=True)


if __name__ == "__main__":
    main()
