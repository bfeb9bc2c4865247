"""Feature extraction, against a plain loop of PyAV and transformers.

As a script, this runs that loop: `python speed/videos.py VIDEO OUT.npy`.
"""

import sys
from collections.abc import Callable
from itertools import islice
from pathlib import Path

import numpy as np
from job import Job, TimedFunction

ENCODER = "google/siglip-base-patch16-224"
FRAME_RATE = 60
X264_GOP = {"keyint": 250, "bframes": 3}  # x264's defaults.
CAMERA_GOP = {"keyint": 16, "bframes": 0}  # Typical of action cameras.


def write_video(path: Path, seconds: int, gop: dict[str, int], height: int = 1080) -> None:
    """Write a pan over blurred shapes with sensor noise, at 30 Mbit/s for 1080p.

    About 4 s are encoded and their packets are repeated, so that a long video is quick to write.
    """
    import av

    width, rng = height * 16 // 9, np.random.default_rng(0)
    shapes = av.VideoFrame.from_ndarray(rng.integers(256, size=(90, 160, 3), dtype=np.uint8))
    scene = shapes.reformat(width, height, "yuv420p").to_ndarray() // 8 * 7
    noise = rng.integers(8, size=(7, *scene.shape), dtype=np.uint8)
    luma, chroma = scene[:height], scene[height:].reshape(-1, width // 2)
    parameters = "keyint={keyint}:bframes={bframes}:scenecut=0".format_map(gop)
    options = {"preset": "veryfast", "x264-params": parameters}
    period = 250 // gop["keyint"] * gop["keyint"]
    repeat_count, remainder = divmod(FRAME_RATE * seconds, period)

    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", FRAME_RATE, options=options)
        stream.cctx.width, stream.cctx.height = width, height
        stream.cctx.bit_rate = 30_000_000 * height**2 // 1080**2
        packets = []
        for index in range(period + remainder):  # The last `remainder` frames end the video.
            planes = np.roll(luma, 4 * index, 1), np.roll(chroma, 2 * index, 1).reshape(-1, width)
            pixels = np.vstack(planes) + noise[index % len(noise)]
            frame = av.VideoFrame.from_ndarray(pixels, "yuv420p")
            frame.pts = index
            packets += stream.encode(frame)
        packets += stream.encode()
        sections = [(packets[:period], repeat * period) for repeat in range(repeat_count)]
        sections.append((packets[period:], (repeat_count - 1) * period))
        for section, offset in sections:
            for packet in section:
                copy = av.Packet(bytes(packet))
                copy.stream, copy.time_base = stream, packet.time_base
                copy.pts, copy.dts, copy.duration = packet.pts + offset, packet.dts + offset, 1
                copy.is_keyframe = packet.is_keyframe
                container.mux(copy)


def load_plain_extractor(name: str = ENCODER, device: str = "cpu") -> Callable[[Path], np.ndarray]:
    """The loop decodes on every core, converts only the frames that it keeps, and batches them."""
    import av
    import torch
    from transformers import AutoImageProcessor, AutoModel

    processor = AutoImageProcessor.from_pretrained(name)
    model = AutoModel.from_pretrained(name).to(device)

    def encode_images(images: list[np.ndarray]) -> np.ndarray:
        with torch.inference_mode():
            pixels = processor(images, return_tensors="pt").to(device)
            return model.get_image_features(**pixels).pooler_output.cpu().numpy()

    def extract_features(video: Path) -> np.ndarray:
        rows = []
        with av.open(video) as container:
            container.streams.video[0].cctx.thread_type = "AUTO"
            frames = islice(container.decode(video=0), FRAME_RATE // 2, None, FRAME_RATE)
            while batch := [frame.to_ndarray(format="rgb24") for frame in islice(frames, 16)]:
                rows.append(encode_images(batch))
        return np.concatenate(rows)

    encode_images([np.zeros((8, 8, 3), np.uint8)])
    return extract_features


class Extraction(Job):
    """20 s of 1080p H.264 at 60 frames per second and 30 Mbit/s, through SigLIP base."""

    peer_name = "a PyAV and transformers loop"
    tolerance = 1e-4
    gop = X264_GOP

    @property
    def duration(self) -> int:
        return max(1, round(20 * self.scale))

    @property
    def video_path(self) -> Path:
        return self.directory / "video.mp4"

    def prepare(self) -> None:
        write_video(self.video_path, self.duration, self.gop)

    def load_peer(self) -> TimedFunction:
        extract_features = load_plain_extractor()
        return lambda: extract_features(self.video_path).ravel().tolist()

    def load_egokit(self) -> TimedFunction:
        from egokit.evaluation.registry import create_context
        from egokit.io.video import open_video
        from egokit.models.extraction import create_video_encoder

        encoder = create_video_encoder(create_context(), ENCODER, "float32")
        encoder.network.encode_images([np.zeros((8, 8, 3), np.uint8)])
        video, seconds = open_video(self.video_path), np.arange(self.duration)
        return lambda: encoder.extract_rows(video, seconds).ravel().tolist()

    def get_command(self) -> list[str]:
        return ["extract", str(self.video_path), f"--out={self.video_path.parent}/features"]


class CameraExtraction(Extraction):
    """The same video without B-frames and with frequent keyframes, as action cameras store it."""

    gop = CAMERA_GOP


if __name__ == "__main__":
    np.save(sys.argv[2], load_plain_extractor()(Path(sys.argv[1])).astype(np.float16))
