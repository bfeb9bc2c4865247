import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from egokit.training.losses import contrastive, positives


def test_egoexonce_matches_released_code(shared):
    batch = json.loads((shared / "release-mini/expected/egoexo_nce.json").read_text())
    verbs, nouns = (
        [tuple(np.flatnonzero(row)) for row in batch[column]] for column in ("verbs", "nouns")
    )
    positive_mask = positives("EgoExoNCE", verbs, nouns, np.array(batch["pair"]))
    loss = contrastive(
        torch.tensor(batch["video"]),
        torch.tensor(batch["text"]),
        positive_mask,
        batch["temperature"],
    )
    assert loss.item() == pytest.approx(batch["loss"], abs=1e-5)


def test_positive_rules_extend_infonce():
    batch = ([(1,), (1, 2), (1,), ()], [(5,), (5,), (6,), ()], np.array([0, 1, 2, 0]))
    extra = {
        loss: torch.nonzero(positives(loss, *batch).triu(1)).tolist()
        for loss in ("InfoNCE", "EgoNCE", "EgoExoNCE")
    }
    assert extra == {"InfoNCE": [], "EgoNCE": [[0, 1]], "EgoExoNCE": [[0, 1], [0, 3]]}
    video, text = torch.nn.functional.normalize(torch.randn(2, 4, 8), dim=2)
    expected = sum(
        torch.nn.functional.cross_entropy(x / 0.1, torch.arange(4))
        for x in (video @ text.T, text @ video.T)
    )
    assert contrastive(video, text, positives("InfoNCE", *batch), 0.1).item() == pytest.approx(
        expected.item(), rel=1e-5
    )


CLASSES = st.sets(st.integers(0, 3)).map(tuple)


@given(st.lists(st.tuples(CLASSES, CLASSES, st.integers(0, 5)), min_size=1, max_size=8))
def test_positives_match_pairwise_comparison(clips):
    verbs, nouns, pairs = zip(*clips, strict=True)
    expected = [
        [bool(set(a[0]) & set(b[0]) and set(a[1]) & set(b[1])) or a[2] == b[2] for b in clips]
        for a in clips
    ]
    assert positives("EgoExoNCE", verbs, nouns, np.array(pairs)).tolist() == expected
