"""Time the evaluation of a pixel model in two processes on two cores, against one on one core.

Usage: python speed/processes.py [CLIP_COUNT]. The network is a ResNet-18 with random weights, and
the video is generated. The time excludes start-up, and the scores must agree.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
import zlib
from pathlib import Path

import av
import numpy as np
import pandas as pd
import torch
from torchvision.models import resnet18

import egokit

FRAME_RATE, FRAME_SIZE, EMBEDDING_DIM = 10, 224, 64


class PixelModel(torch.nn.Module):
    frames = 4

    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.network = resnet18(num_classes=EMBEDDING_DIM)

    def embed_videos(self, videos: list[np.ndarray], view: str) -> torch.Tensor:
        pixels = torch.from_numpy(np.concatenate(videos)).permute(0, 3, 1, 2) / 255
        return self.network(pixels).unflatten(0, (len(videos), -1)).mean(1)

    def embed_texts(self, texts: list[str]) -> list[np.ndarray]:
        generators = (np.random.default_rng(zlib.crc32(text.encode())) for text in texts)
        return [generator.normal(size=EMBEDDING_DIM) for generator in generators]


def write_study(directory: Path, clip_count: int) -> Path:
    rng = np.random.default_rng(0)
    with av.open(str(directory / "video.mp4"), "w") as container:
        options = {"g": str(FRAME_RATE), "preset": "ultrafast"}
        stream = container.add_stream(
            "libx264", FRAME_RATE, options, width=FRAME_SIZE, height=FRAME_SIZE
        )
        for _ in range(clip_count * FRAME_RATE):
            blocks = rng.integers(256, size=(7, 7, 3), dtype=np.uint8)
            image = blocks.repeat(FRAME_SIZE // 7, 0).repeat(FRAME_SIZE // 7, 1)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image)))
        container.mux(stream.encode())
    starts = np.arange(clip_count)
    clips = pd.DataFrame(
        {"clip_id": starts, "video_id": "video", "start": starts, "end": starts + 1}
    )
    clips.assign(text=[f"step {n}" for n in starts]).to_csv(directory / "clips.csv", index=False)
    (study := directory / "study.yaml").write_text(
        "clips: {ego: {table: clips.csv, videos: .}}\n"
        "benchmarks: {steps: {kind: ranking, clips: ego}}\n"
    )
    return study


def run_worker(study: str) -> None:
    torch.distributed.init_process_group("gloo")
    rank = torch.distributed.get_rank()
    os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[rank]])
    model, benchmark = PixelModel(), egokit.load_benchmark("steps", study=study)
    egokit.evaluate(model, benchmark.keep(set(benchmark.clips.clip_id[:4])))  # Warm-up.
    start_time = time.perf_counter()
    values = egokit.evaluate(model, benchmark).results.value.tolist()
    if rank == 0:
        print(json.dumps({"seconds": time.perf_counter() - start_time, "values": values}))
    torch.distributed.destroy_process_group()


def measure(study: Path, process_count: int) -> dict:
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [sys.executable, *launcher, f"--nproc-per-node={process_count}", __file__, study]
    variables = {"OMP_NUM_THREADS": "1", "EGOKIT_CACHE": str(study.with_name(".cache"))}
    return json.loads(subprocess.check_output(command, env=os.environ | variables))


def main() -> None:
    clip_count = int(sys.argv[1]) if len(sys.argv) > 1 else 200
    with tempfile.TemporaryDirectory() as directory:
        study = write_study(Path(directory), clip_count)
        single, double = measure(study, 1), measure(study, 2)
    if not np.allclose(single["values"], double["values"]):
        raise SystemExit(f"The scores differ: {single['values']} and {double['values']}")
    print(
        f"{clip_count} clips: one process {single['seconds']:.1f} s, two processes "
        f"{double['seconds']:.1f} s, {single['seconds'] / double['seconds']:.2f}x, equal scores"
    )


if __name__ == "__main__":
    run_worker(sys.argv[1]) if "RANK" in os.environ else main()
