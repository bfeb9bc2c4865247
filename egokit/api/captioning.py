"""Caption a user's own video, with references from a library."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from egokit.evaluation import registry
from egokit.evaluation.captioners.base import CopyCaptioner, RetrievalAugmentedCaptioner
from egokit.io.video import open_video
from egokit.library.segmentation import make_windows
from egokit.models.captioning import GeneratedCaption
from egokit.retrieval.actions import Taxonomy
from egokit.retrieval.references import NONE, ReferenceClips
from egokit.utils.errors import InputError

DEFAULT_CAPTIONER = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
MAX_SINGLE_CLIP_SECONDS = 30  # A longer range is split into windows.
# With its "is", the verb of "is cutting eggs" would be classified as a noun.
PROGRESSIVE_AUXILIARY = re.compile(r"\b(is|are) (?=\w+ing\b)")
UNRELATED = "for sharing no verb and noun with the caption written without references"
UNREADABLE = "since its video cannot be read"


def _extract_actions(text: str) -> set[tuple[int, int]]:
    """Return a text's (verb, noun) pairs, without the hands that almost every caption mentions."""
    taxonomy = Taxonomy()
    verbs, nouns = taxonomy.classify_text(PROGRESSIVE_AUXILIARY.sub("", text))
    return {(verb, noun) for verb in verbs for noun in nouns if taxonomy.noun_names[noun] != "hand"}


def is_related(caption: str, reference_text: str) -> bool:
    """Apply the paper's rule for pairing clips: the texts share a verb and a noun."""
    return bool(_extract_actions(caption) & _extract_actions(reference_text))


def _keep_related(
    references: ReferenceClips, captions: Sequence[GeneratedCaption]
) -> ReferenceClips:
    pairs = pd.DataFrame(
        [
            (index, row)
            for index, result in enumerate(captions)
            for row, text in references.get_clips(index).text.items()
            if is_related(str(result.text), text)
        ],
        columns=["query", "row"],
    )
    query_count, k = references.rows.shape
    return ReferenceClips.from_pairs(references.bank, query_count, k, pairs["query"], pairs.row)


def _generate_captions(
    captioner: RetrievalAugmentedCaptioner, clips: pd.DataFrame, filter_references: bool
) -> pd.DataFrame:
    """Return each clip's `caption`, the `references` that it was shown and those `set_aside`."""
    frames = captioner.extract_query_frames(clips)
    admitted = selected = captioner.select_references(clips)

    def generate(indices: np.ndarray, rows: np.ndarray) -> dict[int, GeneratedCaption]:
        references = ReferenceClips(selected.bank, rows[indices])
        captions = captioner.generator.generate_captions(
            frames[indices], clips.iloc[indices], references
        )
        return dict(zip(indices, captions, strict=True))

    results, indices = {}, np.arange(len(clips))
    if filter_references:
        results = generate(indices, selected.rows[:, :0])
        admitted = _keep_related(selected, list(results.values()))
        indices = np.flatnonzero((admitted.rows != NONE).any(1))
    if len(indices):
        results |= generate(indices, admitted.rows)

    records = []
    for index, result in results.items():
        hits = selected.get_clips(index).filter(["video_id", "start", "end", "text"])
        if len(hits) and captioner.finder and captioner.library:
            (embedding,) = captioner.library.embed_queries(clips.iloc[[index]])
            hits = hits.assign(score=captioner.finder.bank_embeddings[hits.index] @ embedding)
        admitted_rows = admitted.get_clips(index).index
        shown_rows = admitted_rows[list(result.list_shown_ranks(len(admitted_rows)))]
        reasons = np.where(hits.index.isin(admitted_rows), UNREADABLE, UNRELATED)
        top_hits = hits.assign(reason=reasons).head(captioner.settings.shots)
        records.append(
            {
                "caption": " ".join(str(result.text).split()),
                "written_by": captioner.name,
                "references": hits.loc[shown_rows.unique()].to_dict("records"),
                "set_aside": top_hits.drop(shown_rows, errors="ignore").to_dict("records"),
            }
        )
    return pd.DataFrame(records)


def caption(
    video: str | Path,
    library: str | Path | None = None,
    model: str | Path | None = None,
    k: int | None = None,
    start: float = 0,
    end: float | None = None,
    window: float | None = None,
    encoder: str | Path | None = None,
    data: str | Path | None = None,
    *,
    settings: Mapping[str, object] | None = None,
    filter_references: bool = True,
) -> pd.DataFrame:
    """Caption a video, or a time range of it.

    Args:
        video: The video file.
        library: The directory of a library to select references from.
        model: A vision-language model, `openai:NAME`, a released checkpoint or the directory of a
            trained captioner. Default: SmolVLM2-256M.
        k: The number of references. Default: 4, or the number that a checkpoint was trained with.
        start: The start of the time range, in seconds.
        end: The end of the time range. Default: the end of the video.
        window: The seconds for each caption. Default: the whole range, or 8 if it exceeds 30 s.
        encoder: The encoder for `video`, if the library uses the authors' encoders.
        data: The directory that holds the authors' checkpoints.
        settings: The model's settings, as for `evaluate`.
        filter_references: Whether to show only the references that share a verb and a noun with
            the caption generated without references.

    Returns:
        A row for each window, with its `start`, `end`, `caption`, `written_by`, the `references`
        that the model was shown and those that were `set_aside`.

    Raises:
        InputError: If the video, the range, the library, the model or a setting is invalid.
    """
    opened_video = open_video(Path(video))
    end = opened_video.duration if end is None else end
    opened_video.validate_range(start, end)
    end = min(end, opened_video.duration)
    if window or end - start <= MAX_SINGLE_CLIP_SECONDS:
        spans = make_windows(start, end, window or np.inf)
    else:
        spans = make_windows(start, end)

    options = {"library": library, "shots": k, "encoder": encoder and str(encoder)}
    settings = {**(settings or {}), **{key: v for key, v in options.items() if v is not None}}
    if not settings.get("library"):
        settings.setdefault("references", "none")
        if settings.get("shots") or settings["references"] != "none":
            raise InputError("References need a library. Give one with --index, or set -k to 0.")
    name = str(model or DEFAULT_CAPTIONER)
    context = registry.create_context(data)
    if not issubclass(registry.find_model_class(name, context), RetrievalAugmentedCaptioner):
        raise InputError(
            f"{name} is not a vision-language model, a directory from `egokit train captioner` or "
            "one of the authors' captioners, such as egoinstructor_captioner_4shot.pt."
        )
    captioner = context.create_model(name, settings)
    assert isinstance(captioner, RetrievalAugmentedCaptioner)
    if isinstance(captioner, CopyCaptioner) and filter_references:
        raise InputError(f"{name} repeats any reference, related or not. Add --no-filter.")

    # A path as the id cannot collide with the id of a library's video.
    video_id = str(Path(video).absolute())
    clip_ids = [str(number) for number in range(len(spans))]
    clips = spans.assign(clip_id=clip_ids, video_id=video_id, view="ego")
    captioner.items, captioner.query_videos = clips, {video_id: opened_video}
    captioner.validate()
    return spans.join(_generate_captions(captioner, clips, filter_references))


def format_captions(captions: pd.DataFrame) -> str:
    """Return each caption above the references that it used and those that were set aside."""
    format_hit = "    {score:.3f}  {video_id} {start:.1f}-{end:.1f} s  {text}".format_map
    lines = []
    for row in captions.to_dict("records"):
        lines.append("{start:.1f}-{end:.1f} s  {caption}".format_map(row))
        lines += map(format_hit, row["references"])
        for reason in dict.fromkeys(hit["reason"] for hit in row["set_aside"]):
            lines.append(f"    Set aside, {reason}:")
            lines += [format_hit(hit) for hit in row["set_aside"] if hit["reason"] == reason]
    return "\n".join(lines)
