"""Teacher forcing: a captioner's predictions for each token of a ground-truth caption."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch

from egokit.datasets.clips import ClipSet
from egokit.evaluation.captioners.trained import TrainedCaptioner
from egokit.retrieval.references import ReferenceClips
from egokit.training.captioner import Batch, CaptionLoss, make_batch
from egokit.utils.devices import use_inference_mode

__all__ = ["next_tokens", "training_loss"]


@dataclass(frozen=True)
class NextTokens:
    """The predictions for one caption.

    Attributes:
        tokens: The caption's tokens, ending with `<eoc>`.
        logits: For each token, the logits from which it is predicted.
        wanted: For each token, its column in `logits`.
    """

    tokens: list[str]
    logits: np.ndarray
    wanted: np.ndarray


def _make_batch(captioner: TrainedCaptioner, clips: ClipSet) -> Batch:
    references = ReferenceClips(clips, np.empty((clips.count, 0), int))
    if captioner.finder:
        references = captioner.finder.references(clips.clips)
    return make_batch(clips, references, captioner.samples)


def next_tokens(captioner: TrainedCaptioner, frames: np.ndarray, clip: pd.DataFrame) -> NextTokens:
    """Run a captioner over one clip's references, its features and its ground-truth caption.

    Args:
        captioner: A loaded captioner that egokit trained.
        frames: The features to show for the clip, of shape (1, `captioner.samples`, feature_dim).
        clip: One row of the benchmark's `clips`, with the caption as its `text`.

    Returns:
        Its `tokens`, their `logits`, and each token's column in those, `wanted`. As in training,
        a token outside the captioner's output vocabulary is read but not predicted.
    """
    batch = _make_batch(captioner, ClipSet(clip, captioner.get_query_features(clip)))
    loss = CaptionLoss(captioner.network)
    with use_inference_mode():
        logits, target_ids = loss.compute_logits(replace(batch, frames=torch.from_numpy(frames)))
        columns, mask = (tensor.cpu().numpy() for tensor in loss.find_columns(target_ids))
    tokens = [*map(captioner.network.tokenizer.decode, target_ids[:-1].tolist()), "<eoc>"]
    return NextTokens(np.array(tokens)[mask].tolist(), logits.cpu().numpy()[mask], columns[mask])


def training_loss(captioner: TrainedCaptioner, clips: ClipSet) -> float:
    """Compute the training loss of some clips as one batch, with the captioner's references.

    Args:
        captioner: A loaded captioner that egokit trained.
        clips: Clips of the benchmark, each with a caption as its `text`.

    Returns:
        The cross-entropy for each word.
    """
    with use_inference_mode():
        return float(CaptionLoss(captioner.network)(_make_batch(captioner, clips)))
