"""Models by name against a plain script that uses each as its card says: scores and time.

    python speed/pretrained.py DIRECTORY [MODEL ...]

DIRECTORY has clips.csv, with `clip_id` and `text`, and an .mp4 for each clip. Each side runs in
a separate process with an empty cache, so imports and loading count.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

MODELS = [
    "google/siglip-base-patch16-224",
    "google/siglip2-base-patch16-224",
    "microsoft/xclip-base-patch32",
]


def score_plainly(name: str, directory: Path, output_directory: Path) -> None:
    import av
    import pandas as pd
    import torch
    from transformers import AutoModel, AutoProcessor

    model, processor = AutoModel.from_pretrained(name), AutoProcessor.from_pretrained(name)
    clips = pd.read_csv(directory / "clips.csv")
    texts = clips.text.drop_duplicates().tolist()
    is_xclip = model.config.model_type == "xclip"
    count = 8 if is_xclip else 4
    videos = []
    for clip_id in clips.clip_id:
        with av.open(directory / f"{clip_id}.mp4") as container:
            frames = list(container.decode(video=0))
        indices = ((np.arange(count) + 0.5) * len(frames) / count).astype(int)
        videos.append([frames[n].to_ndarray(format="rgb24") for n in indices])
    with torch.inference_mode():
        if is_xclip:
            inputs = processor(text=texts, images=videos, padding=True, return_tensors="pt")
            scores = model(**inputs).logits_per_video / model.logit_scale.exp()
        else:
            lower, images = [text.lower() for text in texts], [f for v in videos for f in v]
            padding = {"padding": "max_length", "max_length": 64}
            output = model(**processor(text=lower, images=images, return_tensors="pt", **padding))
            means = output.image_embeds.reshape(len(videos), count, -1).mean(1)
            scores = torch.nn.functional.normalize(means) @ output.text_embeds.T
    pd.DataFrame(scores.numpy(), clips.clip_id, texts).to_csv(output_directory / "plain.csv")


def time_command(command: list, output_directory: Path) -> str:
    before, start = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    environment = os.environ | {"EGOKIT_CACHE": str(output_directory / "cache")}
    subprocess.run(
        [sys.executable, *command], env=environment, check=True, stdout=subprocess.DEVNULL
    )
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    return f"{time.perf_counter() - start:.1f} s ({cpu:.1f} s of CPU)"


def compare_model(name: str, directory: Path, output_directory: Path) -> None:
    import pandas as pd

    import egokit

    source = {"table": "clips.csv", "videos": str(directory), "columns": {"video_id": None}}
    ranking = {"kind": "ranking", "clips": "mine", "relevance": "same_text"}
    study = output_directory / "mine.yaml"
    study.write_text(json.dumps({"clips": {"mine": source}, "benchmarks": {"mine": ranking}}))
    plain_time = time_command(
        [__file__, "--plain", name, directory, output_directory], output_directory
    )
    options = [f"--model={name}", f"--data={directory}", f"--study={study}"]
    egokit_time = time_command(["-m", "egokit", "evaluate", "mine", *options], output_directory)

    benchmark = egokit.load_benchmark("mine", directory, study)
    _, predictions, _ = benchmark.read(
        next(output_directory.glob("cache/scores/*/predictions.npz"))
    )
    if not isinstance(predictions, np.ndarray):
        clips, texts = predictions.normalize()
        predictions = clips @ texts.T
    expected = pd.read_csv(output_directory / "plain.csv", index_col=0)
    expected = expected.loc[benchmark.queries.clip_id, benchmark.candidates.text].to_numpy()
    max_difference = np.abs(predictions - expected).max()
    print(
        f"{name}: plain {plain_time}, egokit {egokit_time}, cosines within {max_difference:.0e}",
        flush=True,
    )


if __name__ == "__main__":
    if sys.argv[1] == "--plain":
        score_plainly(sys.argv[2], Path(sys.argv[3]), Path(sys.argv[4]))
    else:
        for model_name in sys.argv[2:] or MODELS:
            with tempfile.TemporaryDirectory() as temporary_directory:
                compare_model(model_name, Path(sys.argv[1]).absolute(), Path(temporary_directory))
