import pickle

import numpy as np
import pytest

from egokit.datasets.cooking import _parse_caption, read_ego_view
from egokit.io.data_root import DataRoot


@pytest.mark.parametrize(
    ("description", "caption"),
    [
        ("Coat -Coat a 6-oz. ramekin cup", "coat a 6-oz. ramekin cup"),
        ("Add-1/2 tsp salt to the pan", "add 1/2 tsp salt to the pan"),
    ],
)
def test_parse_caption_has_the_verb_once(description, caption):
    assert _parse_caption(description) == caption


def test_read_ego_view_parses_the_pickle(tmp_path):
    steps = [
        {
            "start_time": start,
            "end_time": start + 2.004,
            "description": "Add-salt",
            "has_errors": False,
        }
        for start in (0.0, 5.0)
    ]
    vectors = np.arange(6, dtype=np.float32).reshape(2, 3)
    recording = {"recipe_id": 1, "step_info": steps, "step_embeddings": vectors}
    (tmp_path / "step_embeddings_gt.pkl").write_bytes(pickle.dumps({"data": {"1_7": recording}}))
    (tmp_path / "recordings_data_split_combined.json").write_text('{"val": ["1_7"]}')
    (tmp_path / "activity_idx_step_idx.csv").write_text("activity_idx,activity_name\n1,Soup\n")
    clips, features = read_ego_view(DataRoot(tmp_path))
    assert clips.iloc[1].tolist() == ["1_7_1", "1_7", 5, 7, "add salt", "Soup", "val", False]
    assert np.array_equal(features, vectors)
