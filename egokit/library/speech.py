"""Transcribing a video's speech into English cues with a Whisper model."""

import json
import zlib
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property, partial
from itertools import groupby
from pathlib import Path
from typing import Any

import av
import numpy as np
import pandas as pd

from egokit.io.containers import open_container, read_timeline
from egokit.io.subtitles import Cue, make_cue_table
from egokit.utils import cache, cache_keys, hub, storage
from egokit.utils.errors import InputError

SAMPLE_RATE = 16_000
MAX_SEGMENT_SECONDS = 600  # Bounds memory for long videos.
# Whisper hallucinates on silence, and may loop. 0.6 and 2.4 are its usual thresholds for that. By
# default it keeps confident hallucinations, which a log-probability threshold of 0 removes.
NO_SPEECH_OPTIONS = {"no_speech_threshold": 0.6, "logprob_threshold": 0.0, "temperature": 0.0}
MAX_COMPRESSION_RATIO = 2.4
WORD_MARGIN_SECONDS = 0.5  # Before the end of a cue's first word, and after that of its last.


def read_audio_segments(path: Path) -> Iterator[tuple[float, np.ndarray]]:
    """Yield (start time, mono samples) for contiguous segments of the first audio stream."""
    with open_container(path) as container:
        if not container.streams.audio:
            return
        start, sample_count, blocks = 0.0, 0, list[np.ndarray]()
        for frame in _resample_frames(container.decode(audio=0)):
            expected_time = start + sample_count / SAMPLE_RATE
            time = expected_time if frame.time is None else frame.time
            is_full = sample_count >= MAX_SEGMENT_SECONDS * SAMPLE_RATE
            if blocks and (is_full or abs(time - expected_time) > 0.5):
                yield start, np.concatenate(blocks)
                sample_count, blocks = 0, []
            if not blocks:
                start = time
            blocks.append(frame.to_ndarray()[0])
            sample_count += frame.samples
        if blocks:
            yield start, np.concatenate(blocks)


def _resample_frames(frames: Iterable[av.AudioFrame]) -> Iterator[av.AudioFrame]:
    """A resampler accepts one input format, so each change of format gets a new one."""
    for _, run in groupby(frames, lambda f: (f.layout.name, f.format.name, f.sample_rate)):
        resampler = av.AudioResampler("flt", "mono", SAMPLE_RATE)
        for frame in run:
            yield from resampler.resample(frame)
        yield from resampler.resample(None)


def _is_speech(text: str) -> bool:
    """Reject punctuation alone, and repetition loops."""
    is_loop = len(text.encode()) > MAX_COMPRESSION_RATIO * len(zlib.compress(text.encode()))
    return any(map(str.isalnum, text)) and not is_loop


class Transcriber:
    """Loads its model only for a file whose transcript is not cached."""

    def __init__(self, name: str) -> None:
        config = hub.read_config(name)
        if config.get("model_type") != "whisper":
            raise InputError(f"{name} is not a Whisper model. Try openai/whisper-tiny.")
        self.name = name
        # Turbo and distilled models have a pruned decoder, and were not trained to translate.
        self.can_translate = config["decoder_layers"] >= config["encoder_layers"]

    @cached_property
    def _processor_and_model(self) -> tuple[Any, Any]:
        from egokit.utils.devices import prepare_for_inference

        model = hub.load_pretrained("AutoModelForSpeechSeq2Seq", self.name, dtype="float32")
        # Word alignment needs only the decoder's attention. The encoder's would take gigabytes.
        model.get_encoder().register_forward_pre_hook(
            lambda _, arguments, options: (arguments, options | {"output_attentions": False}),
            with_kwargs=True,
        )
        return hub.load_pretrained("AutoProcessor", self.name), prepare_for_inference(model)

    def transcribe(self, path: Path, is_video: bool = True) -> pd.DataFrame:
        """Return a cue table, timed from a video's first frame or an audio file's start."""

        def transcribe_file(file_hashes: list[str]) -> Iterator[dict[str, str]]:
            cues = [
                Cue(offset + cue.start, offset + cue.end, cue.text)
                for offset, samples in read_audio_segments(path)
                for cue in self._transcribe_samples(samples, path)
            ]
            yield {file_hashes[0]: json.dumps(cues)}

        key = cache_keys.make_key(Transcriber, hub.get_model_identity(self.name))
        file_hash = storage.hash_contents([path])
        (serialized,) = cache.get_or_compute_many("answers", key, [file_hash], transcribe_file)
        cues = make_cue_table(Cue(*cue) for cue in json.loads(serialized))
        origin = read_timeline(path).first_second if is_video else 0
        times = (cues[["start", "end"]].astype(float) - origin).clip(lower=0).round(2)
        return cues.assign(start=times.start, end=times.end)

    def _transcribe_samples(self, samples: np.ndarray, path: Path) -> list[Cue]:
        from egokit.utils.devices import use_inference_mode

        if np.abs(samples).max() < 1e-3:  # A muted track.
            return []
        processor, model = self._processor_and_model
        window_size = processor.feature_extractor.n_samples
        inputs = processor(
            samples,
            sampling_rate=SAMPLE_RATE,
            truncation=False,
            padding="longest" if len(samples) > window_size else "max_length",
            return_attention_mask=True,
            return_tensors="pt",
        ).to(model.device)
        config = model.generation_config
        options: dict[str, object] = {
            "return_timestamps": True,
            "return_segments": True,
            "return_token_timestamps": hasattr(config, "alignment_heads"),
            **NO_SPEECH_OPTIONS,
        }
        is_multilingual = getattr(config, "is_multilingual", False)
        if is_multilingual:
            options["task"] = "translate" if self.can_translate else "transcribe"
        with use_inference_mode(), hub.suppress_logging():
            segments = model.generate(**inputs, **options)["segments"][0]
            duration = len(samples) / SAMPLE_RATE
            cues = [self._make_cue(segment, duration) for segment in segments]
            cues = [cue for cue in cues if cue.start < duration and _is_speech(cue.text)]
            if cues and is_multilingual and not self.can_translate:
                self._validate_english(samples[int(cues[0].start * SAMPLE_RATE) :], path)
        return cues

    def _make_cue(self, segment: Mapping[str, Any], duration: float) -> Cue:
        """Narrow a segment to its words, since Whisper's bounds include the adjacent silence."""
        processor, _ = self._processor_and_model
        decode = partial(
            processor.decode, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        start, end = float(segment["start"]), min(float(segment["end"]), duration)
        token_ends = zip(segment["tokens"], segment.get("token_timestamps", ()), strict=False)
        word_ends = [float(t) for token, t in token_ends if any(map(str.isalnum, decode([token])))]
        if word_ends:
            bounds = [word_ends[0] - WORD_MARGIN_SECONDS, word_ends[-1] + WORD_MARGIN_SECONDS]
            start, end = np.clip(bounds, start, max(start, end)).tolist()
        return Cue(start, end, decode(segment["tokens"]))

    def _validate_english(self, samples: np.ndarray, path: Path) -> None:
        processor, model = self._processor_and_model
        inputs = processor(samples, sampling_rate=SAMPLE_RATE, return_tensors="pt").to(model.device)
        (language_id,) = model.detect_language(inputs.input_features)
        if language_id != model.generation_config.lang_to_id["<|en|>"]:
            raise InputError(
                f"The speech in {path} is not English, and {self.name} cannot translate. Use a "
                "Whisper model that is not turbo or distilled, such as openai/whisper-tiny."
            )
