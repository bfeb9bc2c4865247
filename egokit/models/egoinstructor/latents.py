"""Decodes and encodes each distinct clip once, and caches its latents."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch
from safetensors import torch as safetensors

from egokit.models.egoinstructor.frames import Clip, preprocess_frames
from egokit.models.egoinstructor.otter import Otter
from egokit.utils import cache, cache_keys
from egokit.utils.devices import use_inference_mode
from egokit.utils.errors import InputError
from egokit.utils.prefetch import count_cpus, prefetch_map

MAX_THREAD_COUNT = 16  # Each holds 32 full-size frames. FFmpeg's own threads use further cores.


def _map_clips[T](function: Callable[[Clip], T], clips: list[Clip]) -> Iterator[T | Exception]:
    """Yield each clip's result, computed in a thread, or the error of an unreadable clip."""

    def call_function(clip: Clip) -> T | Exception:
        try:
            return function(clip)
        except (InputError, OSError) as error:
            return error

    return prefetch_map(call_function, clips, min(MAX_THREAD_COUNT, count_cpus()))


class LatentStore:
    """The cache key and latents of each added clip, or the error message if it is unreadable."""

    def __init__(self, get_network: Callable[[], Otter], identity: object) -> None:
        """`get_network` is called only if a clip is missing from the cache."""
        self.get_network, self.cache_key = get_network, cache_keys.make_key(__name__, identity)
        self.keys: dict[Clip, str] = {}
        self.tensors: dict[Clip, torch.Tensor] = {}
        self.errors: dict[Clip, str] = {}

    def __contains__(self, clip: Clip) -> bool:
        return clip in self.tensors or clip in self.errors

    def add(self, clips: Iterable[Clip]) -> None:
        new_clips = [clip for clip in dict.fromkeys(clips) if clip not in self]
        keys = {}
        for clip, key in zip(new_clips, _map_clips(Clip.compute_key, new_clips), strict=True):
            if isinstance(key, Exception):
                self.errors[clip] = str(key)
            else:
                keys[clip] = key
        self.keys |= keys
        values = cache.get_or_compute_many(
            "features", self.cache_key, list(keys.values()), self._encode_clips
        )
        for clip, value in zip(keys, values, strict=True):
            if isinstance(value, str):
                self.errors[clip] = value
            else:
                self.tensors[clip] = safetensors.load(value)["latents"]

    def _encode_clips(self, keys: list[str]) -> Iterator[dict[str, bytes | str]]:
        def read_frames(clip: Clip) -> list[np.ndarray]:
            return list(clip.read_frames())

        network, clips_by_key = self.get_network(), {key: clip for clip, key in self.keys.items()}
        decoded_clips = _map_clips(read_frames, [clips_by_key[key] for key in keys])
        for key, frames in zip(keys, decoded_clips, strict=True):
            if isinstance(frames, OSError):  # Possibly transient, so it must not be cached.
                raise frames
            if isinstance(frames, Exception):
                yield {key: str(frames)}
                continue
            with use_inference_mode():
                pixels = preprocess_frames(frames, network.image_size, network.device)
                latents = network.encode_clip(pixels).cpu()
            yield {key: safetensors.save({"latents": latents})}
