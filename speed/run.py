"""Time each job beside its peer, in one run, and check that their outputs agree.

Each program runs in a separate process, which isolates its peak memory. A command's time includes
its start-up, and the peer's does not.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import comparing
import networks
import scoring
import search
import videos

JOBS = {
    "ek100": scoring.Ek100,
    "ek100-authors": scoring.Ek100Authors,
    "captions": scoring.Captions,
    "captions-tagged": scoring.TaggedCaptions,
    "captions-first": scoring.FirstCaptions,
    "compare": comparing.Predictions,
    "compare-saved": comparing.Saved,
    "embed-ek100": networks.Ek100Embedding,
    "embed-mcq": networks.McqEmbedding,
    "search": search.Search,
    "index": search.Approximate,
    "index-text": search.ApproximateText,
    "pairing": search.Pairing,
    "generation": networks.Generation,
    "extraction": videos.Extraction,
    "extraction-camera": videos.CameraExtraction,
}
EGOKIT = str(Path(sys.executable).with_name("egokit"))
COLUMNS = "job, scale, as a, peer, peer s, our s, ratio, peer MB, our MB, outputs".split(", ")


def measure(command: list[str]) -> tuple[float, float, str]:
    """A command's seconds, the peak megabytes of its largest process, and its output."""
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"Failed: {' '.join(command)}")
    return time.perf_counter() - start, usage.ru_maxrss / 1024, output


def run_worker(name: str, method: str, directory: str, *settings: object) -> None:
    job = JOBS[name](Path(directory), *settings)
    timed_function = getattr(job, method)()
    start = time.perf_counter()
    output = timed_function() if timed_function else None
    seconds = (job.seconds or time.perf_counter() - start) / job.sample_fraction
    print(json.dumps({"output": output, "seconds": seconds, "is_scaled": job.sample_fraction < 1}))


def compare_with_peer(name: str, *settings: object) -> Iterator[list[str]]:
    with tempfile.TemporaryDirectory() as directory:
        os.environ["EGOKIT_CACHE"] = f"{directory}/.cache"
        job = JOBS[name](Path(directory), *settings)

        def run_method(method: str) -> dict:
            call = json.dumps([name, method, directory, *settings])
            _, megabytes, output = measure([sys.executable, __file__, "--worker", call])
            return json.loads(output.splitlines()[-1]) | {"megabytes": megabytes}

        _, peer, egokit = map(run_method, ["prepare", "load_peer", "load_egokit"])
        agreement = job.compare_outputs(peer["output"], egokit["output"])
        timings = {"function": (egokit["seconds"], egokit["megabytes"])}
        if arguments := job.get_command():
            timings["command"] = measure([EGOKIT, *arguments])[:2]
    for interface, (seconds, megabytes) in timings.items():
        times = [f"{peer['seconds']:.2f}" + " (scaled)" * peer["is_scaled"], f"{seconds:.2f}"]
        figures = [
            f"{peer['seconds'] / seconds:.2f}",
            f"{peer['megabytes']:.0f}",
            f"{megabytes:.0f}",
        ]
        yield [name, f"{job.scale:g}", interface, job.peer_name, *times, *figures, agreement]


def print_row(cells: list[str]) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"Of: {', '.join(JOBS)}.")
    parser.add_argument("--scales", type=float, nargs="+", default=[0.1, 1, 10])
    parser.add_argument("--data", help="Holds ek100_annotations and youcook2_text.")
    parser.add_argument("--authors", help="A clone of Jazzcharles/Egoinstructor.")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        return run_worker(*json.loads(options.worker))
    if unknown_names := set(options.jobs) - set(JOBS):
        parser.error(f"There is no job {unknown_names.pop()}.")
    for command in ([EGOKIT, "--help"], [sys.executable, "-c", "import egokit"]):
        print(f"{command[-1]}: {min(measure(command)[0] for _ in range(3)):.2f} s")
    print_row(COLUMNS)
    print_row(["---"] * len(COLUMNS))
    for name in options.jobs or JOBS:
        if name == "ek100-authors" and not options.authors:
            print(f"Left out {name}: it needs --authors.", file=sys.stderr)
            continue
        for scale in [scale for scale in options.scales if scale <= JOBS[name].max_scale]:
            for row in compare_with_peer(name, scale, options.data, options.authors):
                print_row(row)


if __name__ == "__main__":
    main()
