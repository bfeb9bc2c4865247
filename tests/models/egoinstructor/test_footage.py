"""The released encoders, retriever and captioner on a user's own videos."""

import json
import shutil
from functools import partial

import numpy as np
import pandas as pd
import pytest

import egokit
from egokit.datasets.features import Features
from egokit.models.egoinstructor.discovery import ENCODERS, RETRIEVER
from egokit.models.egoinstructor.retriever import load_released_retriever
from egokit.models.embedding import embed_clips, l2_normalize
from egokit.utils.errors import InputError

TWO_SHOT = "egoinstructor_captioner_2shot.pt"
LINES = {"4RrYnkZSMnV": ["stir the soup", "add salt"], "yWvcbQSeGeY": ["slice it", "toast it"]}

pytestmark = pytest.mark.slow


@pytest.fixture
def how_to(release, tmp_path):
    (directory := tmp_path / "how-to").mkdir()
    for name, lines in LINES.items():
        shutil.copy(release / f"captioner/videos/exo/{name}.mp4", directory)
        cues = [
            f"{n}\n00:00:0{3 * n},000 --> 00:00:0{3 * n + 3},000\n{line}\n"
            for n, line in enumerate(lines, 1)
        ]
        (directory / f"{name}.srt").write_text("\n".join(cues))
    return directory


@pytest.mark.parametrize("view", ENCODERS)
def test_extract_reproduces_released_features(shared, release, tmp_path, view):
    expected, videos = (
        np.load(release / f"encoders/expected/{view}_features.npz"),
        release / "encoders/videos",
    )
    egokit.extract(videos, tmp_path / "out", release / "encoders" / ENCODERS[view])
    for name in set(expected) - {"short"}:
        shutil.copy(shared / f"videos/{name}.mp4", videos)
    features = egokit.extract(videos, tmp_path / "out")  # The directory records its encoder.
    assert features.encoder == load_released_retriever(release / RETRIEVER).expects[view].encoder
    for name, rows in expected.items():
        actual = np.load(tmp_path / f"out/{name}.npy")
        assert actual.dtype == np.float16
        np.testing.assert_allclose(actual, rows, rtol=1e-3, atol=1e-4)


def test_search_scores_equal_released_retriever_similarities(shared, release, how_to, tmp_path):
    query = shared / "videos/captaincook_1.mp4"
    library = egokit.index(how_to, tmp_path / "library", ENCODERS["exo"], data=release)
    retriever, clips = load_released_retriever(release / RETRIEVER), library.index.clips
    ego = egokit.extract(query, tmp_path / "ego", ENCODERS["ego"], data=release)
    span = pd.DataFrame(
        {"clip_id": ["a"], "video_id": query.stem, "view": "ego", "start": 0.5, "end": 4.5}
    )
    video_embeddings = l2_normalize(
        embed_clips(retriever, clips, Features(tmp_path / "library/features"))
    )
    vectors = (video_embeddings + l2_normalize(retriever.embed_texts(clips.text.tolist()))) / 2
    query_embeddings = {
        query: embed_clips(retriever, span, ego),
        "salt": retriever.embed_texts(["salt"]),
    }
    for search_query, vector in query_embeddings.items():
        times = {"start": 0.5, "end": 4.5} if search_query == query else {}
        actual = egokit.search(search_query, tmp_path / "library", **times)
        expected = pd.Series(vectors @ l2_normalize(vector)[0], clips.text).sort_values(
            ascending=False
        )
        assert actual.text.tolist() == expected.index.tolist()
        assert actual.score.tolist() == pytest.approx(expected.tolist(), abs=1e-3)


def test_caption_equals_evaluate_with_same_references(release, how_to, tmp_path):
    library, ego = tmp_path / "library", next(release.glob("captioner/videos/ego/68f*"))
    egokit.index(how_to, library, ENCODERS["exo"], data=release)
    caption = partial(egokit.caption, model=TWO_SHOT, start=17.3, end=18.9, data=release)
    (filtered,) = caption(ego / "0000.mp4", library).itertuples()
    assert filtered.caption == caption(ego / "0000.mp4").caption[0] and len(filtered.set_aside) == 2
    (row,) = caption(ego / "0000.mp4", library, filter_references=False).itertuples()
    assert len(row.references) == 2 and row.caption != filtered.caption

    def make_entry(video_id, start, end, text, **_):
        return {
            "answer": text,
            "image_ids": [{"vid": video_id, "start_second": start, "end_second": end}],
        }

    data = {"ego": make_entry(ego.name, 17.3, 18.9, "#C C waits")}
    data |= {f"exo{n}": make_entry(**reference) for n, reference in enumerate(row.references)}
    stem = release / "captioner/metadata/E4DOL_crossview_val"
    for part, content in {
        "instructions": {"data": data},
        "config": {"ego": ["exo0", "exo1"]},
    }.items():
        stem.with_name(f"{stem.name}_{part}.json").write_text(json.dumps(content))
    assert egokit.evaluate(TWO_SHOT, "ego4d_cooking", release).items.answer[0] == row.caption

    moved = how_to.rename(tmp_path / "moved")
    with pytest.raises(InputError, match="Index"):
        caption(ego, library, filter_references=False)
    egokit.index(moved, library)
    recaptioned = caption(ego, library, filter_references=False)
    assert recaptioned.caption[0] == row.caption


def test_checkpoint_of_wrong_type_is_named_in_error(release, how_to, tmp_path, tiny_clip):
    video, out = next(how_to.glob("*.mp4")), tmp_path / "out"
    with pytest.raises(InputError, match="not a video encoder"):
        egokit.index(how_to, out, RETRIEVER, data=release)
    with pytest.raises(InputError, match="one of the authors' captioners"):
        egokit.caption(video, model=RETRIEVER, data=release)
    with pytest.raises(InputError, match="is a video encoder"):
        egokit.evaluate(ENCODERS["exo"], "ego4d_cooking", release)
    with pytest.raises(InputError, match="egokit data fetch encoders"):
        egokit.extract(how_to, out, ENCODERS["exo"], data=tmp_path / "empty")
    with pytest.raises(InputError, match="--retriever and --encoder are for"):
        egokit.index(how_to, out, tiny_clip, retriever=RETRIEVER, data=release)
