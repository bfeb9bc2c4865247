from itertools import product

import numpy as np
import pandas as pd

from egokit.models.baselines.transitions import TransitionModel, TransitionSmoothing


def test_forward_backward_matches_sum_over_paths():
    rng = np.random.default_rng(0)
    texts = [*rng.choice(["cut", "peel", "rinse"], 22), "wipe", "lift"]
    clips = pd.DataFrame({"clip_id": range(24), "video_id": np.arange(24) // 4, "text": texts})
    model = TransitionModel(
        clips.assign(start=clips.clip_id, end=clips.clip_id), pd.factorize(clips.text)[0]
    )
    matrix, posteriors = (
        model.compute_matrix(TransitionSmoothing(0.2, 0.1)),
        rng.dirichlet(np.ones(5), 3),
    )
    likelihoods = posteriors @ model.label_to_state / model.prior
    expected = np.zeros((3, 4))
    for path in product(range(4), repeat=3):
        probability = matrix[[4, *path], [*path, 4]].prod() * likelihoods[range(3), path].prod()
        expected[range(3), path] += probability
    actual = likelihoods * model.prior * np.exp(model.compute_log_ratios(posteriors, matrix))
    np.testing.assert_allclose(actual / actual.sum(1)[:, None], expected / expected[0].sum(), 1e-5)
