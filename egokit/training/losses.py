"""InfoNCE, EgoNCE and EgoExoNCE: one contrastive loss with three rules for its positives."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import product

import numpy as np
import pandas as pd
import torch
from torch.nn.functional import cross_entropy, normalize

from egokit.metrics.relevance import Relevance

__all__ = ["compute_contrastive_loss", "contrastive", "positives"]

SOFT_RELEVANCE_EXPONENT = 4  # A text with relevance 1/2 has weight 1/16.

type ClassSets = Sequence[tuple[int, ...]]


def positives(loss: str, verbs: ClassSets, nouns: ClassSets, pairs: np.ndarray) -> torch.Tensor:
    """Return the mask of the texts that are positives for each clip of a batch.

    Args:
        loss: The rule: "InfoNCE", "EgoNCE", "EgoExoNCE" or "soft".
        verbs: The verb classes of each clip.
        nouns: The noun classes of each clip.
        pairs: An id for each clip. Partners have equal ids.

    Returns:
        A boolean (clips, texts) tensor. For "soft", it holds float weights.
    """
    return expand_positives(list_positives(loss, verbs, nouns, pairs), len(pairs))


def list_positives(
    rule: str, verbs: ClassSets, nouns: ClassSets, pair_ids: np.ndarray
) -> torch.Tensor:
    """Return the flat indices of `positives`, which are cheap to copy. "soft" stays a matrix."""
    if rule == "soft":
        actions = pd.DataFrame({"verbs": verbs, "nouns": nouns})
        weights = Relevance.between(actions, actions).dense() ** SOFT_RELEVANCE_EXPONENT
        np.fill_diagonal(weights, 1)
        return torch.from_numpy(weights).float()
    groups: dict[object, list[int]] = defaultdict(list)  # Members are positives of each other.
    if rule != "InfoNCE":
        for row, classes in enumerate(zip(verbs, nouns, strict=True)):
            for action in product(*classes):
                groups[action].append(row)
    for row, pair_id in enumerate(pair_ids.tolist()):
        groups[pair_id if rule == "EgoExoNCE" else row].append(row)
    members = np.array([row for group in groups.values() for row in group])
    sizes = np.array([len(group) for group in groups.values()])
    # The Cartesian product of each group with itself, vectorised over the groups.
    repeats, starts = np.repeat(sizes, sizes), np.repeat(np.cumsum(sizes) - sizes, sizes)
    others = np.arange(repeats.sum()) + np.repeat(starts - (np.cumsum(repeats) - repeats), repeats)
    return torch.from_numpy(np.repeat(members, repeats) * len(pair_ids) + members[others])


def expand_positives(flat_indices: torch.Tensor, batch_size: int) -> torch.Tensor:
    """Convert the result of `list_positives` to a square matrix on the same device."""
    if flat_indices.is_floating_point():
        return flat_indices
    mask = flat_indices.new_zeros(batch_size**2, dtype=torch.bool)
    return mask.index_fill_(0, flat_indices, True).view(batch_size, batch_size)


def contrastive(
    video: torch.Tensor, text: torch.Tensor, right: torch.Tensor, temperature: torch.Tensor | float
) -> torch.Tensor:
    """Return `compute_contrastive_loss` of embeddings that are not normalised yet.

    Args:
        video: Clip embeddings, of shape (n, dim).
        text: Text embeddings, of shape (n, dim).
        right: The result of `positives`.
        temperature: The divisor of the cosine similarities.

    Returns:
        A scalar tensor.
    """
    video, text = normalize(video.float()), normalize(text.float())
    return compute_contrastive_loss(video, text, right, temperature)


def compute_contrastive_loss(
    video_embeddings: torch.Tensor,
    text_embeddings: torch.Tensor,
    positive_mask: torch.Tensor,
    temperature: torch.Tensor | float,
) -> torch.Tensor:
    """Return the negative log-probability of all positives, summed over both directions.

    This is the built-in loss. A custom `retriever.loss` has the same signature.

    Args:
        video_embeddings: L2-normalised float32 clip embeddings, of shape (n, dim).
        text_embeddings: L2-normalised float32 text embeddings, of shape (n, dim).
        positive_mask: Boolean, of shape (n, n). Float weights give a soft-target cross-entropy.
        temperature: The divisor of the cosine similarities.

    Returns:
        A scalar tensor.
    """
    logits = video_embeddings @ text_embeddings.T / temperature
    if positive_mask.is_floating_point():
        targets = positive_mask / positive_mask.sum(1, keepdim=True)
        return cross_entropy(logits, targets) + cross_entropy(logits.T, targets)
    positive_logits = logits.masked_fill(~positive_mask, -torch.inf)
    video_to_text = (logits.logsumexp(1) - positive_logits.logsumexp(1)).mean()
    text_to_video = (logits.logsumexp(0) - positive_logits.logsumexp(0)).mean()
    return video_to_text + text_to_video
