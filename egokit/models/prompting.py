"""Prompts for vision-language models, local or served, and their cached responses."""

import json
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image
from pydantic import Field

from egokit.io.video import Video
from egokit.metrics.tags import strip_markup
from egokit.models.captioning import CaptionGenerator, GeneratedCaption, VideoLookup
from egokit.retrieval.references import ReferenceClips
from egokit.utils import cache, storage
from egokit.utils.settings import Settings

REFERENCES_PLACEHOLDER = "{references}"
DEFAULT_PROMPT = (
    "People doing something similar in other videos said:\n{references}\n\n"
    "These are frames of one video from a camera worn by a person. In one short sentence, what is "
    "the person doing with their hands?"
)


class PromptSettings(Settings):
    prompt: str = Field(default=DEFAULT_PROMPT, min_length=1)
    frames: int = Field(default=4, ge=1, le=256)
    reference_frames: int = Field(default=0, ge=0, le=256)
    frame_size: int = Field(default=512, ge=16, le=8192)  # Maximum length of a side, in pixels.
    max_tokens: int = Field(default=40, ge=1)
    first_sentence: bool = True


@dataclass(frozen=True)
class ClipFrames:
    """Frames of a clip. They are decoded only if the prompt's response is not cached."""

    video: Video
    start: float
    end: float | None
    count: int
    clamp: bool

    def read_images(self, max_size: int) -> list[Image.Image]:
        frames = self.video.sample_frames(self.count, self.start, self.end, self.clamp)
        images = [Image.fromarray(frame) for frame in frames]
        for image in images:
            image.thumbnail((max_size, max_size), reducing_gap=None)
        return images


type Prompt = list[str | ClipFrames]
type Response = dict[str, Any]  # `text`, and columns for `scores.items`.


def _hash_prompt(prompt: Prompt) -> str:
    """The length prefix sorts prompts of similar length into one batch."""
    segments = [
        segment
        if isinstance(segment, str)
        else [segment.video.hash_stats(), segment.start, segment.end, segment.count]
        for segment in prompt
    ]
    return f"{len(json.dumps(segments)):08} {storage.hash_values(segments)}"


@dataclass(frozen=True)
class PromptVideos:
    queries: VideoLookup
    references: VideoLookup
    clamp: bool = False  # Whether a clip may extend past the end of its video.


@dataclass
class PromptedGenerator(CaptionGenerator):
    """Shows a vision-language model exactly the references that it is given."""

    name: str
    settings: PromptSettings
    videos: PromptVideos

    @abstractmethod
    def make_cache_key(self) -> str:
        """Hash everything besides the prompt that determines a response."""

    @abstractmethod
    def escape_text(self, text: str) -> str:
        """Prevent a reference's text from being parsed as control tokens."""

    @abstractmethod
    def generate_responses(self, prompts: Mapping[str, Prompt]) -> Iterator[dict[str, Response]]:
        """Yield batches of responses, under their prompts' keys."""

    def _make_frames(self, videos: VideoLookup, clip: Mapping[Any, Any], count: int) -> ClipFrames:
        video = videos[clip["video_id"]]
        start, end = float(clip.get("start", 0)), float(clip.get("end", video.duration))
        return ClipFrames(video, start, end, count, self.videos.clamp)

    def build_prompt(self, clip: Mapping[Any, Any], reference_clips: pd.DataFrame) -> Prompt:
        """Fill in the template. Without references, the paragraph about them is omitted."""
        template, reference_frames = self.settings.prompt, self.settings.reference_frames
        query = self._make_frames(self.videos.queries, clip, self.settings.frames)
        lines = [f"- {self.escape_text(text)}" for text in reference_clips.text]
        if not lines:
            paragraphs = [p for p in template.split("\n\n") if REFERENCES_PLACEHOLDER not in p]
            template = "\n\n".join(paragraphs) or template
        if not (lines and reference_frames):
            return [query, template.replace(REFERENCES_PLACEHOLDER, "\n".join(lines))]
        prefix, _, suffix = template.partition(REFERENCES_PLACEHOLDER)
        prompt: Prompt = [prefix]
        for line, reference in zip(lines, reference_clips.to_dict("records"), strict=True):
            frames = self._make_frames(self.videos.references, reference, reference_frames)
            prompt += [frames, f"{line}\n"]
        return [segment for segment in (*prompt, query, suffix.lstrip()) if segment]

    def get_responses(self, prompts: Mapping[str, Prompt]) -> dict[str, Response]:
        def compute_missing(keys: Sequence[str]) -> Iterator[dict[str, str]]:
            for responses in self.generate_responses({key: prompts[key] for key in keys}):
                yield {key: json.dumps(response) for key, response in responses.items()}

        keys = list(prompts)
        values = cache.get_or_compute_many("answers", self.make_cache_key(), keys, compute_missing)
        return dict(zip(keys, map(json.loads, values), strict=True))

    def generate_captions(
        self, frames: np.ndarray, clips: pd.DataFrame, references: ReferenceClips
    ) -> list[GeneratedCaption]:
        prompts = [
            self.build_prompt(clip, references.get_clips(index))
            for index, clip in enumerate(clips.to_dict("records"))
        ]
        keys = [_hash_prompt(prompt) for prompt in prompts]
        responses = self.get_responses(dict(zip(keys, prompts, strict=True)))
        return [self._parse_response(responses.get(key)) for key in keys]

    def _parse_response(self, response: Response | None) -> GeneratedCaption:
        if response is None:
            return GeneratedCaption(None)
        metadata = dict(response)
        text = " ".join(strip_markup(metadata.pop("text")).split())
        if self.settings.first_sentence:
            sentence, period, _ = text.partition(". ")
            text = sentence + period.strip()
        return GeneratedCaption(text, metadata=metadata)
