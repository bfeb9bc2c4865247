"""A training step of the paper's retriever at its batch size, on random weights and data."""

import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, suppress
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import torch
from job import sample_zipf
from transformers import BertConfig, BertModel, PreTrainedTokenizerFast

from egokit.datasets.clips import ClipSet
from egokit.datasets.features import Features
from egokit.models.retriever.settings import RetrieverSettings
from egokit.models.retriever.tokenizer import END, train_word_tokenizer
from egokit.training import trainer
from egokit.training.retriever import train_retriever
from egokit.utils.devices import get_device
from egokit.utils.prefetch import prefetch_map

WARM_UP_STEPS, PROFILED_STEPS = 5, 4
VIDEO_COUNT, VIDEO_SECONDS = 100, 1000
WORDS = [f"word{index}" for index in range(2000)]
SMALL_BERT = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
SMALL_NETWORK = {"width": 8, "layers": 1, "heads": 1, "embedding": 8}


class MeasurementDone(Exception):
    """Stops the training loop."""


def save_random_bert(directory: Path, words: list[str], is_small: bool) -> str:
    tokenizer = train_word_tokenizer(words)
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=END).save_pretrained(directory)
    config = BertConfig(**SMALL_BERT, num_hidden_layers=1) if is_small else BertConfig()
    with get_device():
        BertModel(config).save_pretrained(directory)
    return str(directory)


def read_clock() -> float:
    getattr(torch, get_device().type).synchronize()
    return time.perf_counter()


def profile_training(
    clip_sets: Mapping[str, ClipSet], settings: RetrieverSettings, step_count: int
) -> tuple[float, str]:
    """Run the real training loop. Return the seconds per step, and a note on device usage."""
    step_seconds, notes = [], []

    def observe_batches(read: Callable, requests: Iterator, thread_count: int) -> Iterator:
        with closing(prefetch_map(read, requests, thread_count)) as batches:
            for _ in range(WARM_UP_STEPS):
                yield next(batches)
            start_time, wait_seconds = read_clock(), 0.0
            for _ in range(step_count):
                request_time = time.perf_counter()
                batch = next(batches)
                wait_seconds += time.perf_counter() - request_time
                yield batch
            seconds = read_clock() - start_time
            step_seconds.append(seconds / step_count)
            notes.append(f"{batch.global_size * step_count / seconds:,.0f} clips/s with partners")
            notes.append(f"the loop waits for batches {wait_seconds / seconds:.0%} of the time")
            if get_device().type == "cuda":
                with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as p:
                    for _ in range(PROFILED_STEPS):
                        yield next(batches)
                    read_clock()
                kernel_seconds = sum(e.self_device_time_total for e in p.key_averages()) / 1e6
                busy_fraction = kernel_seconds / PROFILED_STEPS / step_seconds[0]
                notes.insert(0, f"the GPU is busy {busy_fraction:.0%} of the time")
                notes.append(f"{torch.cuda.max_memory_allocated() / 1e9:.0f} GB of GPU memory")
        raise MeasurementDone

    with (
        tempfile.TemporaryDirectory() as directory,
        patch.object(trainer, "prefetch_map", observe_batches),
        suppress(MeasurementDone),
    ):
        train_retriever(clip_sets, settings, Path(directory))
    return step_seconds[0], "; ".join(notes)


def generate_clip_sets(directory: Path, clip_count: int, feature_dim: int) -> dict[str, ClipSet]:
    """Return clips of 4 to 10 seconds, with 4 to 16 words, classes and partners, as released."""
    rng = np.random.default_rng(0)
    directory.mkdir()
    rows = rng.standard_normal((VIDEO_SECONDS + VIDEO_COUNT, feature_dim)).astype(np.float16)
    for video in range(VIDEO_COUNT):
        np.save(directory / f"video{video}.npy", rows[video : video + VIDEO_SECONDS])
    clip_sets = {}
    for view in ("ego", "exo"):
        starts = rng.uniform(0, VIDEO_SECONDS - 10, clip_count)
        words = np.array(WORDS, object)[rng.integers(len(WORDS), size=(clip_count, 16))]
        columns = {
            "clip_id": [f"{view}{index}" for index in range(clip_count)],
            "video_id": [f"video{index % VIDEO_COUNT}" for index in range(clip_count)],
            "view": view,
            "start": starts,
            "end": starts + rng.uniform(4, 10, clip_count),
            "text": [" ".join(row[: 4 + index % 13]) for index, row in enumerate(words)],
            "split": np.where(np.arange(clip_count) < 16, "val", "train"),
            "verbs": [(verb,) for verb in sample_zipf(rng, 118, clip_count).tolist()],
            "nouns": [(noun,) for noun in sample_zipf(rng, 582, clip_count).tolist()],
            "partners": [(f"exo{index}",) for index in rng.permutation(clip_count)],
        }
        features = Features(directory, per="video", rows_per_second=1)
        clip_sets[view] = ClipSet(pd.DataFrame(columns), features)
    return clip_sets


def measure(is_small: bool) -> list[dict]:
    batch_size, step_count, sizes = (16, 3, SMALL_NETWORK) if is_small else (4096, 20, {})
    with tempfile.TemporaryDirectory() as directory:
        text_encoder = save_random_bert(Path(directory, "bert"), WORDS, is_small)
        settings = RetrieverSettings(
            text=text_encoder, batch_size=batch_size, precision="auto", **sizes
        )
        # One epoch covers all measured steps, as at the paper's size.
        clip_count = batch_size * (WARM_UP_STEPS + step_count + PROFILED_STEPS + 5) // 2
        clip_sets = generate_clip_sets(Path(directory, "features"), clip_count, settings.width)
        seconds, note = profile_training(clip_sets, settings, step_count)
    job = f"A retriever training step, batch of {batch_size:,} with partners"
    return [{"job": job, "peer": "", "seconds": seconds, "agreement": "", "note": note}]
