"""A released captioner as a caption generator."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import cycle, islice
from typing import Any

import numpy as np
import pandas as pd

from egokit.io.video import Video
from egokit.models.captioning import CaptionGenerator, GeneratedCaption, VideoLookup
from egokit.models.egoinstructor.captioner import CaptionRequest, Reference, ReleasedCaptioner
from egokit.models.egoinstructor.frames import Clip, make_benchmark_clip
from egokit.models.egoinstructor.prompts import INSTRUCTION, Example
from egokit.retrieval.references import ReferenceClips
from egokit.utils.errors import InputError, format_items

type ClipRow = Mapping[Any, Any]
type ClipFactory = Callable[[Video, str, float, float], Clip]


def _open_clip(videos: VideoLookup, row: ClipRow, make_clip: ClipFactory) -> Clip:
    video = videos[row["video_id"]]
    start, end = (row["start"], row["end"]) if "start" in row else (0.0, video.duration)
    return make_clip(video, row["view"], start, end)


def find_unreadable_clips(
    captioner: ReleasedCaptioner, videos: VideoLookup, clips: pd.DataFrame
) -> dict[str, str]:
    """Return the error message of each unreadable clip, by `clip_id`."""
    opened_clips, errors = {}, {}
    for row in clips.to_dict("records"):
        try:
            opened_clips[row["clip_id"]] = _open_clip(videos, row, make_benchmark_clip)
        except InputError as error:
            errors[row["clip_id"]] = str(error)
    decode_errors = captioner.find_unreadable_clips(list(opened_clips.values()))
    return errors | {
        clip_id: decode_errors[clip]
        for clip_id, clip in opened_clips.items()
        if clip in decode_errors
    }


@dataclass
class ReleasedGenerator(CaptionGenerator):
    """Shows the captioner the first `shots` references whose videos can be read.

    Attributes:
        instructions: Each query's optional `instruction` and `partner_instructions`, by `clip_id`.
        text_only_examples: An example without a video for a query's prompt, by `clip_id`.
    """

    captioner: ReleasedCaptioner
    shots: int
    query_videos: VideoLookup
    reference_videos: VideoLookup
    make_reference_clip: ClipFactory
    instructions: Mapping[Any, ClipRow]
    text_only_examples: Mapping[str, Example] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.device = self.captioner.device

    def _make_request(self, row: ClipRow, reference_clips: pd.DataFrame) -> CaptionRequest:
        clip_id = row["clip_id"]
        instructions = self.instructions.get(clip_id, {})
        # In the authors' lists, each use of an exo clip has its own instruction.
        overrides = dict(enumerate(instructions.get("partner_instructions", ())))
        candidates = []
        for rank, reference in enumerate(reference_clips.to_dict("records")):
            clip = None
            if reference["video_id"] in self.reference_videos:
                clip = _open_clip(self.reference_videos, reference, self.make_reference_clip)
            instruction = overrides.get(rank, reference.get("instruction")) or INSTRUCTION
            candidates.append(Reference(clip, Example(reference["text"], instruction)))
        example = self.text_only_examples.get(clip_id)
        return CaptionRequest(
            clip_id,
            _open_clip(self.query_videos, row, make_benchmark_clip),
            candidates,
            instructions.get("instruction") or INSTRUCTION,
            [example] if example else [],
        )

    def generate_captions(
        self, frames: np.ndarray, clips: pd.DataFrame, references: ReferenceClips
    ) -> list[GeneratedCaption]:
        # Checked first, so that an unreadable clip does not stop the run hours later.
        if errors := find_unreadable_clips(self.captioner, self.query_videos, clips):
            raise InputError(
                f"The clips {format_items(errors, 5)} cannot be read. "
                f"{next(iter(errors.values()))} Or score the other clips with --partial "
                "(`partial: true` in a study)."
            )
        requests = [
            self._make_request(row, references.get_clips(index))
            for index, row in enumerate(clips.to_dict("records"))
        ]
        captions = []
        results = self.captioner.generate_captions(requests, self.shots)
        for request, result in zip(requests, results, strict=True):
            readable_ranks = result.reference_indices
            ranks = cycle(readable_ranks) if readable_ranks else range(len(request.candidates))
            metadata = {"readable_references": len(readable_ranks)}
            captions.append(
                GeneratedCaption(result.caption, list(islice(ranks, self.shots)), metadata)
            )
        return captions

    def summarize_items(self, item_details: pd.DataFrame) -> list[str]:
        counts, notes = item_details.readable_references, []
        if partial_count := ((counts > 0) & (counts < self.shots)).sum():
            notes.append(
                f"{partial_count:,} of {len(counts):,} clips have fewer than {self.shots} readable "
                "references, which are repeated in turn."
            )
        if self.shots and (empty_count := (counts == 0).sum()):
            notes.append(
                f"{empty_count:,} of {len(counts):,} clips have no readable reference, so they get "
                "the references' texts with their own video, as in the authors' code."
            )
        return notes
