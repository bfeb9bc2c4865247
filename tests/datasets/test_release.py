"""The release's training and captioning files."""

import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import egokit
from egokit.benchmarks.suite import Suite, SuiteSpec
from egokit.datasets import release
from egokit.io import json_stream
from egokit.io.data_root import DataRoot
from egokit.utils.errors import InputError

EXO = release.TRAINING_FILES["exo"]


@pytest.fixture
def data(demo, tmp_path):
    return shutil.copytree(
        demo.root.path,
        tmp_path / "data",
        ignore=lambda _, names: [name for name in names if name.endswith("_weak")],
    )


def edit_json(path, change):
    stored = json.loads(path.read_text())
    change(stored)
    path.write_text(json.dumps(stored))


AWKWARD_TEXT = st.lists(st.sampled_from(["NaN", "N", "a", '"', "\\", ": ", ",", "é"])).map("".join)


@given(
    st.dictionaries(AWKWARD_TEXT, st.lists(AWKWARD_TEXT | st.just(float("nan")))), st.integers(1, 9)
)
def test_stream_entries_converts_only_bare_nan(tmp_path_factory, stored, chunk):
    path = tmp_path_factory.mktemp("json") / "big.json"
    path.write_text(json.dumps(stored, ensure_ascii=False), "utf-8-sig")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_stream, "CHUNK_BYTES", chunk)
        actual = dict(json_stream.stream_entries(path))
    assert actual == json.loads(json.dumps(stored), parse_constant=lambda name: None)


WORDS = ["#C", "C", "#", " ", " ", ".", "cuts", "x", "2", "wanna", "cannot", "'s", ",", "Mr"]


@pytest.mark.slow
@given(st.lists(st.lists(st.sampled_from(WORDS), max_size=6).map("".join), min_size=30))
def test_clean_narration_matches_nltk(texts):
    for text in texts:
        words = release._load_word_tokenizer()(text.lower())
        expected = " ".join(word for word in words if word not in release.TAG_TOKENS)
        assert release.clean_narration(text) == expected


def test_stored_clips_match_their_json_in_any_selection(data, monkeypatch):
    monkeypatch.setattr("egokit.datasets.stored_clips.BATCH_ROWS", 64)
    monkeypatch.setattr("egokit.datasets.clips.BLOCK", 100)

    def add_classes(items):
        for key, item in items.items():
            item |= {"verb": [int(key), 0], "noun": []}

    edit_json(data / EXO, add_classes)
    items = list(json.loads((data / EXO).read_text()).values())
    clip_set = egokit.Study("paper", data).training()["exo"]
    rows = np.random.default_rng(0).integers(len(items), size=300)
    clips = clip_set.take(rows).clips
    assert clips.text.tolist() == [items[row]["refined_text"] for row in rows]
    assert clips.transcript.tolist() == [items[row]["text"] for row in rows]
    assert clips.verbs.tolist() == [tuple(sorted({0, row})) for row in rows]
    assert clips.equals(clip_set.clips.iloc[rows].reset_index(drop=True))
    assert clip_set.split("val").clips.equals(
        clip_set.select_rows(clip_set.clips.split == "val").clips
    )
    assert clip_set.some(50).clips.clip_id.tolist() == (
        clip_set.clips.sample(50, random_state=0).clip_id.tolist()
    )
    assert clip_set.has_text("refined").all() and clip_set.take(rows[:0]).clips.empty
    assert clip_set.content_hash != clip_set.split("train").content_hash


def test_unusable_training_clips_are_excluded_and_counted(data):
    test = json.loads((data / "youcook_validation_clip.json").read_text())["0"]
    features = data / release.FEATURE_DIRECTORIES["howto100m"]["exo"]
    shutil.copy(next(features.iterdir()), features / f"{test['video_id']}.pth.tar")

    def corrupt_items(items):
        items["0"]["refined_text"] = float("nan")
        items["1"] |= {"refined_text": float("nan"), "text": None}
        items["2"] |= {name: test[name] for name in ("start_second", "end_second")}
        items["2"]["vid"] = test["video_id"] + ".mp4"
        (features / f"{items['799']['vid']}.pth.tar").unlink()

    edit_json(data / EXO, corrupt_items)
    note = egokit.evaluate("ridge", "youcook2_clip", data, study="paper").results.note[0]
    for count, reason in ((1, "have no text"), (20, "have no features"), (1, "overlap test clips")):
        assert f"{count} exo training clips {reason}" in note
    clips = egokit.Study("paper", data).training("ek100_mir")["exo"].clips
    assert len(clips) == 800 - 22 and clips.text[0] == clips.transcript[0]


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda text: text[:-99], "not valid JSON"),
        (lambda text: text.replace('"7":', '"6":'), "repeats '6'"),
        (lambda text: text.replace('"vid"', '"video"'), "item '0': it has no 'vid'"),
        (lambda text: f"[{text}]", "should contain an object"),
    ],
)
def test_corrupt_training_file_raises_only_for_training(data, corrupt, message):
    (data / EXO).write_text(corrupt((data / EXO).read_text()))
    with pytest.raises(InputError, match=f"{EXO}.*{message}"):
        egokit.Study("paper", data).training()
    assert len(egokit.evaluate("chance", "youcook2_clip", data, study="paper").results)


def test_read_instructions_deduplicates_exo_clips(demo):
    stem = demo.root.path / "E4DOL_crossview_val"
    entries = json.loads(stem.with_name(f"{stem.name}_instructions.json").read_text())["data"]
    config = json.loads(stem.with_name(f"{stem.name}_config.json").read_text())
    benchmark = demo.benchmark("ego4d_cooking")
    bank = benchmark.partners.set_index("clip_id")
    assert not bank.duplicated(["video_id", "start"]).any() and len(bank) < 15 * len(benchmark)
    for item in benchmark.items.head(20).itertuples():
        expected, actual = (
            [entries[name] for name in config[item.clip_id]],
            bank.loc[[*item.partners]],
        )
        assert actual.transcript.tolist() == [entry["answer"] for entry in expected]
        assert actual.text.tolist() == [entry["chat_answer"] for entry in expected]
        assert actual.start.tolist() == [
            entry["image_ids"][0]["start_second"] for entry in expected
        ]
    assert bank.refined.equals(bank.text) and bank.instruction.str.startswith("Describe").all()

    ego, exo = demo.training("ego4d_cooking", captions=True).values()
    assert not set(ego.clips.clip_id) & set(benchmark.items.clip_id)
    assert set(ego.clips.partners.explode()) == set(exo.clips.clip_id)


def test_read_instructions_falls_back_to_the_transcript(data):
    def remove_rewrites(stored):
        for entry in stored["data"].values():
            entry["chat_answer"] = float("nan")

    edit_json(data / "E4DOL_crossview_val_instructions.json", remove_rewrites)
    _, bank = release.read_instructions(DataRoot(data), "E4DOL_crossview_val")
    assert bank.text.equals(bank.transcript) and (bank.refined == "").all()


@pytest.mark.parametrize(
    ("directory", "counts"), [("release-mini", (36, 97)), ("released-models/captioner", (20, 300))]
)
def test_read_instructions_counts_the_miniature_clips(shared, directory, counts):
    ego, exo = release.read_instructions(DataRoot(shared / directory), "E4DOL_crossview_val")
    assert (len(ego), len(exo)) == counts and set(ego.partners.map(len)) == {15}


def test_replacement_for_release_features_requires_rows_per_second(data, tmp_path):
    (data / "SYNTHETIC.txt").unlink()
    name = release.FEATURE_DIRECTORIES["youcook2"]["exo"]
    (data / name).rename(data / "slowfast")

    def sample_features(**settings):
        spec = SuiteSpec(release=["youcook2_clip"], **settings)
        suite = Suite(spec, DataRoot(data, {name: "slowfast"}), tmp_path, None)
        benchmark = suite.benchmark("youcook2_clip")
        return benchmark.features["exo"].sample(benchmark.clips)

    with pytest.raises(InputError, match="rows_per_second"):
        sample_features()
    assert not np.array_equal(
        sample_features(rows_per_second=1), sample_features(rows_per_second=2)
    )
