import json
import shutil

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import egokit
from egokit.cli.videos import app
from egokit.datasets.feature_directory import FeatureDirectory
from egokit.evaluation.registry import create_context
from egokit.library.matching import compute_visual_embeddings, impute_scores
from egokit.models.embedding import l2_normalize
from egokit.utils.errors import InputError

CUES = (
    "1\n00:00:00,000 --> 00:00:02,000\ncut the egg\n\n"
    "2\n00:00:02,000 --> 00:00:05,000\nrinse the pan\n"
)


@pytest.fixture
def library(write_video, tiny_clip, tmp_path):
    write_video(tmp_path / "in/-how to.mp4", range(0, 4000, 100))
    (tmp_path / "in/-how to.en.srt").write_text(CUES)
    return egokit.index(tmp_path / "in", tmp_path / "library", tiny_clip).directory


def test_adding_video_encodes_only_that_video(write_video, library, tmp_path, encoded, caplog):
    write_video(tmp_path / "in/silent.mp4", range(0, 17_000, 500))
    clips = egokit.index(tmp_path / "in", library).index.clips
    assert [name for name, _ in encoded] == ["silent"]
    assert "no subtitles (1): 'silent'" in caplog.text
    assert clips.text.tolist() == ["cut the egg", "rinse the pan", "", ""]


def test_search_command_ranks_matching_text_first(library):
    arguments = ["search", "rinse the pan", "--index", str(library), "-k", "9", "--json"]
    hits = pd.DataFrame(json.loads(CliRunner().invoke(app, arguments).stdout))
    assert list(hits) == ["video_id", "start", "end", "text", "score"] and len(hits) == 2
    assert hits.to_numpy()[0, :4].tolist() == ["-how to", 2, 4, "rinse the pan"]


def test_search_by_video_excludes_copies_of_query(write_video, library, tmp_path):
    copy = shutil.copy(tmp_path / "in/-how to.mp4", tmp_path / "renamed.mp4")
    assert egokit.search(copy, library).empty
    assert len(egokit.search(write_video(tmp_path / "-how to.mp4", [0, 900]), library)) == 2
    with pytest.raises(InputError, match="it has no 7 to 9 s"):
        egokit.search(copy, library, start=7, end=9)


@pytest.mark.parametrize("k", [1, 3, 99])
def test_search_of_mixed_library_matches_exhaustive_scoring(write_video, library, tmp_path, k):
    write_video(tmp_path / "in/silent.mp4", range(0, 39_000, 500))
    opened = egokit.index(tmp_path / "in", library)
    clips, embedder = opened.index.clips, opened.embedder
    (query,), is_silent = l2_normalize(embedder.embed_texts(["a jar"])), clips.text == ""
    features = FeatureDirectory(library / "features")
    visual = compute_visual_embeddings(clips, features, embedder) @ query
    text = l2_normalize(embedder.embed_texts(clips.text[~is_silent].tolist())) @ query
    silent_scores = impute_scores(visual[is_silent], visual[is_silent], visual[~is_silent], text)
    expected = np.sort(np.r_[silent_scores, (visual[~is_silent] + text) / 2])[::-1][:k]
    np.testing.assert_allclose(opened.search_by_text("a jar", k).score, expected, atol=1e-5)


def test_open_clip_video_finds_video_after_library_moves(library, tmp_path):
    moved = shutil.move(library, tmp_path / "archive/library")
    opened = egokit.Library(moved, create_context())
    assert opened.open_clip_video(0).path == tmp_path / "in/-how to.mp4"


@pytest.mark.slow
@pytest.mark.network
def test_real_ego_clips_retrieve_their_exo_references(shared, tmp_path):
    groups = json.loads((shared / "videos/testdata.json").read_text())
    rows = [
        (clip["path"].split("/")[-1], clip["caption"])
        for group in groups
        for clip in group["exo_video"]
    ]
    pd.DataFrame(rows, columns=["clip_id", "text"]).to_csv(tmp_path / "clips.csv")
    egokit.index(shared / "videos", tmp_path / "library", clips=tmp_path / "clips.csv")
    for name in ("test2895", "test5199"):
        hits = egokit.search(shared / f"videos/{name}_ego.mp4", tmp_path / "library", k=4)
        assert hits.video_id.str.startswith(name).all()
