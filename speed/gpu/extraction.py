"""SigLIP base from 1080p files to feature files, against a plain PyAV and transformers loop."""

import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import transformers
import videos

from egokit.evaluation.registry import create_context
from egokit.io.video import Videos
from egokit.models.embedding import l2_normalize
from egokit.models.extraction import create_video_encoder, extract_videos, raise_failures
from egokit.utils.devices import get_device
from egokit.utils.prefetch import count_cpus, prefetch_map

GOPS = {"x264": videos.X264_GOP, "camera": videos.CAMERA_GOP}


def save_random_siglip(directory: Path, is_small: bool) -> str:
    small = {"hidden_size": 24, "intermediate_size": 24, "num_hidden_layers": 1}
    config = transformers.SiglipConfig(text_config=small, vision_config=small if is_small else {})
    torch.manual_seed(0)
    with get_device():
        transformers.SiglipModel(config).save_pretrained(directory)
    transformers.SiglipImageProcessor().save_pretrained(directory)
    return str(directory)


def measure(is_small: bool) -> list[dict]:
    copy_count, seconds, height = (1, 5, 72) if is_small else (8, 20, 1080)
    results = []
    with tempfile.TemporaryDirectory() as temporary_name:
        root = Path(temporary_name)
        model = save_random_siglip(root / "model", is_small)
        extract_plainly = videos.load_plain_extractor(model, str(get_device()))
        encoder = create_video_encoder(create_context(), model)
        encoder.network.encode_images([np.zeros((height, height * 16 // 9, 3), np.uint8)] * seconds)

        def write_videos(name: str) -> Path:
            (directory := root / name).mkdir()
            videos.write_video(directory / "0.mp4", seconds, GOPS[name], height)
            for index in range(1, copy_count):
                shutil.copy(directory / "0.mp4", directory / f"{index}.mp4")
            return directory

        for directory in list(prefetch_map(write_videos, GOPS, len(GOPS))):
            paths, output_directory = sorted(directory.iterdir()), directory.with_suffix(".out")
            start = time.perf_counter()
            expected = np.concatenate([extract_plainly(path) for path in paths])
            peer_seconds = time.perf_counter() - start

            start, cpu_start = time.perf_counter(), time.process_time()
            sources = Videos(directory, inspect=True)
            raise_failures(extract_videos(encoder, sources, output_directory))
            elapsed = time.perf_counter() - start
            busy_cores = (time.process_time() - cpu_start) / elapsed

            actual = np.concatenate([np.load(output_directory / f"{p.stem}.npy") for p in paths])
            cosine = (l2_normalize(actual.astype(np.float32)) * l2_normalize(expected)).sum(1).min()
            if not cosine >= 0.999:
                raise AssertionError(f"The cosine with float32 is {cosine}, below 0.999.")
            results.append(
                {
                    "job": f"SigLIP base, {copy_count} x {seconds} s of {directory.name} {height}p",
                    "peer": "a PyAV and transformers loop",
                    "peer_seconds": peer_seconds,
                    "seconds": elapsed,
                    "agreement": f"cosine with float32 at least {cosine:.5f}",
                    "note": f"{encoder.precision}; {busy_cores:.1f} of {count_cpus()} cores busy",
                }
            )
    return results
