"""The throughput of a served captioner with 1 and 16 concurrent requests.

The server is a stub on the loopback address that responds after a fixed latency. The time includes
decoding and encoding each clip's frames, and caching each response.
"""

import json
import os
import tempfile
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import av
import numpy as np
import pandas as pd

import egokit

LATENCY_SECONDS = 0.2
CLIP_COUNTS = {1: 16, 16: 256}  # By concurrency.
FRAME_SHAPE = (180, 320, 3)
STUDY = """
clips: {ego: {table: clips.csv, videos: videos}}
benchmarks: {clips: {kind: captioning, clips: ego}}
"""


class Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["Content-Length"]))
        time.sleep(LATENCY_SECONDS)
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [{"message": {"content": "cut it"}}]}).encode())

    def log_message(self, *_: object) -> None: ...


class Server(ThreadingHTTPServer):
    request_queue_size = 64


def write_study(directory: Path, clip_count: int) -> Path:
    """Write one video, and a study whose clips are distinct ranges of it."""
    (directory / "videos").mkdir(parents=True)
    with av.open(directory / "videos/video.mp4", "w") as container:
        stream = container.add_stream("libx264", 10)
        stream.cctx.height, stream.cctx.width = FRAME_SHAPE[:2]
        gradient = np.indices(FRAME_SHAPE).sum(0)
        for index in range(20):
            frame = av.VideoFrame.from_ndarray((gradient + 5 * index).astype(np.uint8))
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    clips = pd.DataFrame({"clip_id": range(clip_count), "video_id": "video", "text": "cut it"})
    clips.assign(start=clips.clip_id / clip_count, end=2).to_csv(
        directory / "clips.csv", index=False
    )
    (directory / "study.yaml").write_text(STUDY)
    return directory / "study.yaml"


def measure_throughput(study_path: Path, base_url: str, concurrency: int) -> float:
    """Return the clips captioned per second."""
    study = egokit.Study(study_path)
    captioner = study.model("openai:stub", "clips", base_url=base_url, concurrency=concurrency)
    clips = study.benchmark("clips").clips
    start_time, start_cpu_time = time.perf_counter(), time.process_time()
    captioner.caption_together(clips, None)
    throughput = len(clips) / (time.perf_counter() - start_time)
    cpu_milliseconds = 1000 * (time.process_time() - start_cpu_time) / len(clips)
    print(
        f"concurrency {concurrency}: {throughput:.1f} clips/s, {cpu_milliseconds:.0f} ms CPU/clip"
    )
    return throughput


def main() -> None:
    with tempfile.TemporaryDirectory() as directory, Server(("127.0.0.1", 0), Handler) as server:
        os.environ["EGOKIT_CACHE"] = str(Path(directory) / "cache")
        threading.Thread(target=server.serve_forever, daemon=True).start()
        base_url = f"http://127.0.0.1:{server.server_port}/v1"
        print("Warm-up, ", end="")
        measure_throughput(write_study(Path(directory) / "warm-up", 1), base_url, 1)
        serial, concurrent = (
            measure_throughput(write_study(Path(directory) / str(n), clip_count), base_url, n)
            for n, clip_count in CLIP_COUNTS.items()
        )
        server.shutdown()
    print(f"{concurrent / serial:.1f} times the throughput")


if __name__ == "__main__":
    main()
