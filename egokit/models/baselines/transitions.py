"""A hidden Markov model over the clips of a video, whose states are the repeated captions."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

MAX_STATES = 1000


def iter_videos_in_time_order(clips: pd.DataFrame) -> Iterator[np.ndarray]:
    """Yield the row indices of each video's clips, sorted by time."""
    ordered = clips.reset_index(drop=True).sort_values(["start", "end", "clip_id"])
    for rows in ordered.groupby("video_id").indices.values():
        yield ordered.index.to_numpy()[rows]


class TransitionSmoothing(NamedTuple):
    """The weights with which observed transitions are mixed with two fallback distributions."""

    cooccurrence: float  # The states that occur in the same videos.
    marginal: float


class TransitionModel:
    """`labels` holds each clip's caption class. The last state stands for all rare captions."""

    def __init__(self, clips: pd.DataFrame, labels: np.ndarray) -> None:
        label_counts = np.bincount(labels)
        repeated = np.argsort(-label_counts, kind="stable")[:MAX_STATES]
        repeated = repeated[label_counts[repeated] > 1]
        self.state_count = count = len(repeated) + 1
        self.label_states = np.full(len(label_counts) + 1, len(repeated))  # Label -1 is unseen.
        self.label_states[repeated] = np.arange(len(repeated))
        self.label_to_state = sparse.eye_array(count, format="csr")[self.label_states[:-1]]
        states = self.label_states[labels]
        frequencies = np.bincount(states, minlength=count) + 1
        self.prior = frequencies / frequencies.sum()

        # The matrices have an extra row and column for the start and the end of a video.
        observed = np.zeros((count + 1, count + 1))
        for rows in iter_videos_in_time_order(clips):
            path = [count, *states[rows], count]
            np.add.at(observed, (path[:-1], path[1:]), 1)
        self.observed = observed / observed.sum(1, keepdims=True).clip(1)
        videos, video_ids = pd.factorize(clips.video_id)
        counts = sparse.csr_array((np.ones(len(states)), (videos, states)), (len(video_ids), count))
        cooccurrence = (counts.T @ counts).toarray() - np.diag(counts.sum(0))
        self.marginal = np.append(self.prior, len(video_ids) / len(states))
        self.cooccurrence = np.tile(self.marginal, (count + 1, 1))
        self.cooccurrence[:-1, :-1] = cooccurrence / cooccurrence.sum(1, keepdims=True).clip(1)

    def compute_matrix(self, smoothing: TransitionSmoothing) -> np.ndarray:
        cooccurrence_weight, marginal_weight = smoothing
        matrix = (1 - cooccurrence_weight) * self.observed + cooccurrence_weight * self.cooccurrence
        return np.asarray((1 - marginal_weight) * matrix + marginal_weight * self.marginal)

    def compute_log_ratios(self, posteriors: np.ndarray, matrix: np.ndarray) -> np.ndarray:
        """Return log(P(state | the video's other clips) / P(state)), by forward-backward.

        `posteriors` holds each clip's own caption probabilities, in time order.
        """
        likelihoods = posteriors @ self.label_to_state / self.prior + 1e-30
        transitions, beliefs = matrix[:-1, :-1], np.empty_like(likelihoods)
        forward = matrix[-1, :-1]
        for clip, likelihood in enumerate(likelihoods):
            beliefs[clip] = forward = forward / forward.sum()
            forward = (forward * likelihood) @ transitions
        backward = matrix[:-1, -1]
        for clip in reversed(range(len(likelihoods))):
            backward = backward / backward.sum()
            beliefs[clip] *= backward
            backward = transitions @ (backward * likelihoods[clip])
        return np.asarray(np.log(beliefs / beliefs.sum(1, keepdims=True) / self.prior), np.float32)
