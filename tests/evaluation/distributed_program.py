"""A training script's evaluation, run by test_distributed.py with one process and with two."""

import json
import os
import sys
import zlib
from datetime import timedelta
from pathlib import Path

import numpy as np
import torch

import egokit
from egokit.cli import app
from egokit.utils import distributed


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = torch.nn.Sequential(torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 8))
        self.clip_count = self.text_count = 0

    def embed_clips(self, frames, view):
        self.clip_count += len(frames)
        return self.layers(torch.from_numpy(frames).mean(1))

    def embed_texts(self, texts):
        self.text_count += len(texts)
        return [np.random.default_rng(zlib.crc32(text.encode())).normal(size=8) for text in texts]

    def caption(self, frames, clips):
        words = self.embed_clips(frames, "ego").argmax(1) % 3
        return [f"cut the {['egg', 'pan', 'jar'][index]}" for index in words]


class PixelNetwork(Network):
    frames = 2

    def embed_videos(self, videos, view):
        self.clip_count += len(videos)
        return np.cos(np.outer([video.mean() for video in videos], np.arange(8)))


class FailingNetwork(Network):
    def embed_texts(self, texts):
        return np.zeros(3) if rank == process_count - 1 else super().embed_texts(texts)


def evaluate_network(network, benchmark, **options):
    wrapped = network
    if process_count > 1 and not options:
        wrapped = torch.nn.parallel.DistributedDataParallel(network)
    if not options:  # As after a training step, each rank has its own running statistics.
        network.layers[0].running_mean += rank
    results = egokit.evaluate(wrapped, benchmark, study=study, **options).results
    counts = {"clips": network.clip_count, "texts": network.text_count}
    return {"values": results.value.fillna(-1).tolist(), "model": results.model[0], **counts}


study, output_directory = sys.argv[1], Path(sys.argv[2])
rank, process_count = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
if process_count > 1:
    torch.distributed.init_process_group("gloo")
report = {name: evaluate_network(Network(), name) for name in ("ranking", "choice", "captioning")}
report["pixels"] = evaluate_network(PixelNetwork(), "pixels")
try:
    evaluate_network(FailingNetwork(), "ranking")
except egokit.InputError as error:
    report["error"] = str(error)
report["ridge"] = egokit.evaluate("ridge", "ranking", study=study).results.value.tolist()
app(["evaluate", "choice", "--model=nearest", f"--study={study}", "--json"], standalone_mode=False)
if rank == 0:
    distributed.JOIN_TIMEOUT = timedelta(seconds=0.2)
    report["alone"] = [
        evaluate_network(Network(), "ranking", distributed=flag) for flag in (False, True)
    ]
(output_directory / f"{process_count}-{rank}.json").write_text(json.dumps(report))
if process_count > 1:
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
