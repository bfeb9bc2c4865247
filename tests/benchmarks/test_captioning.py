import json

import numpy as np
import pytest

import egokit
from egokit.benchmarks.captioning import Captioning
from egokit.utils.errors import InputError

REFERENCES = {"1": "cut the egg", "007": ["NA", "wash it"], "x": ["null"]}
RESULTS = (
    "Total length: 3 \n0\nGT: \tnull\nPred: \t\n\n"
    "1\nGT: \tcut the egg\nPred: \tcut egg\n\n2\nGT: \tNA\nPred: \tNA\n\n"
)
FORMATS = {
    "coco.json": '[{"image_id": "x", "caption": ""}, {"image_id": 1, "caption": "cut egg"}, '
    '{"image_id": "007", "caption": "NA"}]',
    "object.json": '\ufeff{"007": "NA", "x": "", "1": ["cut egg"]}',
    "list.json": '["cut egg", "NA", ""]',
    "lines.jsonl": '{"id": 1, "text": "cut egg"}\r\n\r\n'
    '{"id": "007", "text": "NA"}\r\n{"id": "x", "text": ""}',
    "table.csv": "Clip ID;Text;Prediction\n007;the truth;NA\n1;the truth;cut egg\nx;the truth;\n",
    "aligned.txt": "cut egg\r\nNA\r\n\r\n\r\n",
    "results.txt": RESULTS,
}


@pytest.fixture
def read(tmp_path):
    """Write a predictions file, and return the benchmark and the captions that it gives."""
    (tmp_path / "references.json").write_text(json.dumps(REFERENCES))

    def read_text(name, text, **options):
        (tmp_path / name).write_bytes(text.encode())
        benchmark = Captioning.from_references([tmp_path / "references.json"])
        return benchmark.read(tmp_path / name, **options)[:2]

    return read_text


@pytest.mark.parametrize("name", FORMATS)
def test_read_gives_same_captions_in_every_format(read, name):
    benchmark, captions = read(name, FORMATS[name])
    assert captions == ["cut egg", "NA", ""]
    assert benchmark.items.references.tolist() == [("cut the egg",), ("NA", "wash it"), ("null",)]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("p.json", '{"1": "a", "7": "b", "x": "c"}', "unknown ids '7'; lacks '007'"),
        ("p.json", '{"1": "a", "1": "b"}', "repeats '1'"),
        ("p.csv", "id,caption\n1,a\n1,b\n007,c\nx,d", "different predictions, '1'"),
        ("p.json", '{"1": null}', "null or failed prediction for '1'"),
        ("p.json", '{"1": "a",}', "not valid JSON"),
        ("p.json", '{"format_version": 2, "captions": {}}', "format version 2"),
        ("p.txt", "a\nb\n", "2 captions for 3 items"),
        ("p.txt", RESULTS.replace("null", "other"), "GT of item 0"),
        ("p.txt", RESULTS[:-30], "announces 3 items"),
    ],
)
def test_read_error_names_cause(read, name, text, message):
    with pytest.raises(InputError, match=message):
        read(name, text)


def test_read_requires_partial_for_subset(read):
    with pytest.raises(InputError, match="--partial"):
        read("p.json", '{"x": "a"}')
    benchmark, captions = read("p.json", '{"x": "a"}', partial=True)
    assert (captions, benchmark.partial_of) == (["a"], 3)


def test_ground_truth_formats_share_data_hash(tmp_path):
    pairs = [("1", "a"), ("2", "c"), ("1", "b"), ("2", "d")]
    files = {
        "coco.json": json.dumps(
            {"annotations": [{"id": 9, "image_id": int(n), "caption": t} for n, t in pairs]}
        ),
        "rows.csv": "clip_id,caption\n" + "".join(f"{n},{t}\n" for n, t in pairs[::-1]),
        "first.txt": "a\nc\n\n",
        "second.txt": "b\nd",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    groups = (["coco.json"], ["rows.csv"], ["first.txt", "second.txt"], ["first.txt"])
    hashes = [Captioning.from_references([tmp_path / name for name in g]).data_hash for g in groups]
    assert hashes[0] == hashes[1] == hashes[2] != hashes[3]


@pytest.mark.slow
def test_release_predictions_give_pycocoevalcap_scores(cli, shared):
    mini = shared / "release-mini"
    rows = cli(
        "score",
        "ego4d_cooking",
        mini / "expected/ego4d_cooking_predictions.json",
        "--data",
        mini,
        "--json",
    )
    expected = json.loads((mini / "expected/ego4d_cooking_scores.json").read_text())
    assert dict(rows[["metric", "value"]].head(4).to_numpy()) == pytest.approx(expected, abs=1e-6)
    assert rows.signature.nunique() == 4  # Two protocols, with and without tags.


def test_resampled_authors_results_are_marked(read):
    resampled = RESULTS.replace("GT: \tNA", "GT: \tcut  the egg")
    benchmark, captions = read("results.txt", resampled)
    assert (benchmark.items.clip_id.tolist(), captions) == (["1", "1", "x"], ["cut egg", "NA", ""])
    assert benchmark.marks == {"resample": "2/3"} and "2 distinct items of 3" in benchmark.notes[-1]
    short = RESULTS.replace("length: 3", "length: 2").partition("2\nGT")[0]
    with pytest.raises(InputError, match=r"2 lines for 3 items\. Add --partial"):
        read("results.txt", short)
    assert read("results.txt", short, partial=True)[0].partial_of == 3


def test_save_keeps_respaced_ground_truth(tmp_path):
    (tmp_path / "r.json").write_text('{"a": "the pan , slowly", "b": "the egg"}')
    benchmark = Captioning.from_references([tmp_path / "r.json"])
    respaced = benchmark.apply_respacing(["the pan, slowly", "the egg"])
    reloaded, *_ = benchmark.read(respaced.save(["x", "y"], tmp_path / "p"))
    assert reloaded.data_hash == respaced.data_hash != benchmark.data_hash
    with pytest.raises(InputError, match="ground truth of 'b' is 'the egg'"):
        benchmark.apply_respacing(["the pan, slowly", "an egg"])


@pytest.mark.parametrize(
    ("content", "video_ids"),
    [
        ({"a": {"caption": "x y", "video_id": "v"}, "b": {"caption": "z", "video_id": "v"}}, None),
        ([{"id": "a", "video": "v", "text": "x y"}, {"id": "b", "video": "v", "text": "z"}], None),
        (
            {
                "images": [{"id": "a", "video_id": "v"}, {"id": "b", "video_id": "v"}],
                "annotations": [
                    {"image_id": "a", "caption": "x y"},
                    {"image_id": "b", "caption": "z"},
                ],
            },
            None,
        ),
        ({"a": "x y", "b": "z"}, {"b": "v", "a": "v", "other": "w"}),
        ({"a": "x y", "b": "z"}, [{"clip_id": x, "video_id": "v"} for x in "ab"]),
        (["x y", "z"], ["v", "v"]),
    ],
)
def test_ground_truth_carries_videos_in_every_format(tmp_path, content, video_ids):
    (path := tmp_path / "truth.json").write_text(json.dumps(content))
    (video_path := tmp_path / "videos.json").write_text(json.dumps(video_ids))
    if video_ids:
        assert "--video-ids" in Captioning.from_references([path]).notes[0]
    benchmark = Captioning.from_references([path], video_ids=video_ids and video_path)
    assert benchmark.items.video_id.tolist() == ["v", "v"] and not benchmark.notes


@pytest.mark.parametrize(
    ("prediction", "truth", "message"),
    [
        ("a " * 1001, "a", "over 1,000 words"),
        ("cuts " * 1000, "cut " * 1000, "1,000,000 pairs of matching words"),
        ("a," * 5000, "a," * 5000, "pairs of matching words"),
        ("有人正在切洋葱", "一个人在砧板上切洋葱", "word segmentation.*--protocol character"),
    ],
    ids=["long", "repetitive", "punctuation", "unsegmented"],
)
def test_score_rejects_unscorable_captions(make_captioning, prediction, truth, message):
    with pytest.raises(InputError, match=message):
        make_captioning({"a": truth}).score([prediction])


@pytest.mark.slow
def test_score_counts_empty_captions_and_removes_shared_prompt(make_captioning):
    benchmark = make_captioning(
        {"a": "cut the egg", "b": "rinse a pan", "c": "open it", "d": "stir"}
    )
    captions = ["cut an egg", "rinse the pan", "open it", ""]
    expected = benchmark.score(captions).results
    actual = benchmark.score([f"Describe this clip. {text}" for text in captions]).results
    assert "1 of 4 predictions are empty" in expected.note[0]
    np.testing.assert_array_equal(actual.value[actual.tags == "removed"], expected.value)


@pytest.mark.slow
def test_partial_applies_to_captions_in_memory(make_captioning):
    benchmark = make_captioning({"a": "cut the egg", "b": "rinse a pan", "c": "open it"})
    scores = egokit.score(benchmark, {"c": "open", "a": "cut", "b": None}, partial=True)
    assert scores.items.id.tolist() == ["a", "c"] and "partial:2/3" in scores.results.signature[0]
