"""A user's clips and features give the correct score, or an error whose hint works."""

import json
import re

import h5py
import numpy as np
import pandas as pd
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import egokit
from egokit.datasets.clips import read_clips
from egokit.io.video import Videos
from egokit.utils.errors import InputError

ACTIONS = ["slice a leek", "grate the cheese", "drain the rice", "fold a towel"]
RANKING = {"kind": "ranking", "clips": "own", "relevance": "same_text"}


def make_clips(videos=6, steps=8, first_test="rec4"):
    """By default six videos of 8 to 13 steps, each 4 s long. The last two are test videos."""
    rng = np.random.default_rng(0)
    rows = [
        (f"c{video}x{step}", f"rec{video}", 4.0 * step, 4.0 * step + 4, rng.choice(ACTIONS))
        for video in range(videos)
        for step in range(steps + video)
    ]
    clips = pd.DataFrame(rows, columns=["clip_id", "video_id", "start", "end", "text"])
    return clips.assign(split=np.where(clips.video_id < first_test, "train", "test"))


def make_features(clips, rate=1.0, extra_seconds=0):
    """Return each video's features at `rate` rows per second, plus `extra_seconds` at the end."""
    rng, videos = np.random.default_rng(0), {}
    for video, steps in clips.groupby("video_id"):
        times = np.arange(int((steps.end.max() + extra_seconds) * rate)) / rate
        actions = steps.text.map(ACTIONS.index).to_numpy()[(times // 4).astype(int) % len(steps)]
        videos[video] = np.eye(4)[actions] + 0.01 * rng.normal(size=(len(times), 4))
    return videos


def write_study(directory, clips=None, features=None, benchmark=None, **source):
    if clips is not None:
        clips.to_csv(directory / "clips.csv", index=False)
    if features is not None:
        np.savez(directory / "features.npz", **features)
    source = {"table": "clips.csv", "features": "features.npz", "rows_per_second": 1} | source
    keys = {"clips": {"own": source}, "benchmarks": {"mine": benchmark or RANKING}}
    (directory / "study.yaml").write_text(yaml.safe_dump(keys))
    return directory / "study.yaml"


def get_ridge_score(path):
    """Return the first row of ridge's results."""
    return egokit.evaluate("ridge", "mine", study=path).results.iloc[0]


def parse_hints(error, key):
    """Parse the settings that an error message suggests for `key`."""
    return [yaml.safe_load(text) for text in re.findall(rf"`({key}: [^`]*)`", str(error.value))]


@pytest.mark.parametrize(
    "renames",
    [
        {"start": "t_in", "end": "t_out"},
        {"start": "a", "end": "b"},
        {"video_id": "origin"},
        {"split": "z"},
        {"text": "what"},
    ],
)
def test_unassigned_column_raises_until_its_role_is_set(tmp_path, renames):
    clean = get_ridge_score(write_study(tmp_path, make_clips(), make_features(make_clips())))
    with pytest.raises(InputError, match=f"{next(iter(renames.values()))} contains") as error:
        get_ridge_score(write_study(tmp_path, make_clips().rename(columns=renames)))
    assert parse_hints(error, "columns")[0] == {"columns": renames}
    named = get_ridge_score(write_study(tmp_path, columns=renames))
    assert (named.value, named.signature) == (1, clean.signature)


def test_start_without_end_names_the_column_setting(tmp_path):
    with pytest.raises(InputError, match=r"columns: \{end: NAME\}"):
        get_ridge_score(
            write_study(
                tmp_path, make_clips().rename(columns={"end": "until"}), make_features(make_clips())
            )
        )
    assert get_ridge_score(write_study(tmp_path, columns={"end": "until"})).value == 1


@pytest.mark.parametrize(
    "times",
    [
        lambda c: {"x": [f"[{a}, {b}]" for a, b in zip(c.start, c.end, strict=True)]},
        lambda c: {"x": [f"{a:g}-{b:g}" for a, b in zip(c.start, c.end, strict=True)]},
        lambda c: {"x": c.start, "y": 4},
        lambda c: {"x": c.end + c.index, "y": 0, "video_id": c.clip_id},
        lambda c: {"x": [f"00:{t:05.2f}" for t in c.start], "y": [f"00:{t:05.2f}" for t in c.end]},
        lambda c: {"x": 30 * c.start, "y": 30 * c.end},
    ],
)
def test_times_under_other_names_never_default_to_entire_videos(tmp_path, times):
    make_clips().assign(**times(make_clips())).drop(columns=["start", "end"]).to_csv(
        tmp_path / "c.csv"
    )
    with pytest.raises(InputError, match=r"no column `start`, but .*x contains"):
        read_clips(tmp_path / "c.csv")
    assert "start" not in read_clips(tmp_path / "c.csv", columns={"start": ""})


def test_unrelated_columns_keep_the_defaults(tmp_path):
    count, rng = 12, np.random.default_rng(0)
    table = {
        "number": range(count),
        "clip_id": [f"clip{n}" for n in range(count)],
        "text": rng.choice(ACTIONS, count),
        "duration": rng.uniform(20, 90, count).round(1),
        "height": rng.choice([720, 1080], count),
        "width": 1920,
        "frames": rng.integers(30, 900, count),
        "camera": "egocentric",
        "confidence": rng.random(count),
        "verb": rng.choice(["cut", "stir"], count),
        "rating": rng.integers(1, 6, count),
        "participant": rng.choice(["P01", "P02"], count),
        "has_errors": rng.choice([True, False], count),
    }
    benchmark = egokit.Study(write_study(tmp_path, pd.DataFrame(table))).benchmark("mine")
    assert len(benchmark) == count and "start" not in benchmark.clips


def test_null_role_dismisses_a_candidate_column(tmp_path):
    clips = make_clips().drop(columns="split").assign(origin_split="train")
    with pytest.raises(InputError) as error:
        egokit.Study(write_study(tmp_path, clips)).benchmark("mine")
    path = write_study(tmp_path, **parse_hints(error, "columns")[1])
    assert len(egokit.Study(path).benchmark("mine")) == len(clips)


@pytest.mark.parametrize(
    ("role", "values"),
    [
        ("video_id", lambda clips: pd.factorize(clips.video_id)[0] * 7 + 100),
        ("split", lambda clips: clips.split == "test"),
        ("view", lambda clips: "exo"),
    ],
)
def test_candidate_column_is_detected_by_its_values(tmp_path, role, values):
    clips = make_clips().assign(x=values).drop(columns=[role, "split"], errors="ignore")
    with pytest.raises(InputError, match=f"no column `{role}`, but x contains"):
        egokit.Study(write_study(tmp_path, clips)).benchmark("mine")


def test_unassigned_view_column_filters_clips_once_named(tmp_path):
    clips = make_clips().assign(camera=lambda c: np.where(c.video_id == "rec5", "exo", "ego"))
    with pytest.raises(InputError, match="camera contains") as error:
        egokit.Study(write_study(tmp_path, clips)).benchmark("mine")
    path = write_study(tmp_path, **parse_hints(error, "columns")[0])
    assert set(egokit.Study(path).benchmark("mine").clips.video_id) == {"rec4"}


WRITERS = {
    "csv": lambda table, path: table.to_csv(path, index=False),
    "tsv": lambda table, path: table.to_csv(path, index=False, sep="\t"),
    "jsonl": lambda table, path: table.to_json(path, orient="records", lines=True),
    "parquet": lambda table, path: table.to_parquet(path),
}
NAMES = st.sampled_from("q zz col7 field when label group source kind name value part".split())


def write_perturbed(draw, table, directory, stem):
    """Rename and add columns, shuffle rows and columns, and change the container."""
    renamed = draw(st.lists(st.sampled_from(list(table)), unique=True, max_size=3))
    names = draw(st.lists(NAMES, unique=True, min_size=5, max_size=5))
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    extras = [rng.random(len(table)), rng.choice(["x", "y"], len(table)), np.arange(len(table))]
    added = {name: extras[rng.integers(3)] for name in names[3 : 3 + draw(st.integers(0, 2))]}
    renames = dict(zip(renamed, names, strict=False))
    table = table.rename(columns=renames).assign(**added).sample(frac=1, random_state=rng)
    suffix = draw(st.sampled_from(list(WRITERS)))
    WRITERS[suffix](table[rng.permutation(table.columns)], directory / f"{stem}.{suffix}")
    return f"{stem}.{suffix}", renames


def assert_correct_or_error(read, expected, renames):
    """Only a renamed column may raise, and the table must then read once `columns` names it."""
    try:
        assert read() == expected
    except InputError as error:
        assert renames and "column" in str(error)
    assert read(columns=renames) == expected


@pytest.mark.slow
@given(st.data())
def test_perturbed_clip_table_reads_identically_or_raises(tmp_path_factory, data):
    directory, clean = tmp_path_factory.mktemp("clips"), make_clips()

    def read(**source):
        own = egokit.Study(write_study(directory, table=name, **source))
        tables = [own.benchmark("mine").clips, own.training()["ego"].clips]
        clips = pd.concat(tables)[clean.columns].replace({"split": {"val": "train"}})
        return sorted(clips.to_numpy().tolist())

    name, renames = write_perturbed(data.draw, clean, directory, "clips")
    expected = sorted(clean.to_numpy().tolist())
    if "clip_id" in renames:  # Unless it is named, the ids are generated from the spans.
        assert read(columns=renames) == expected
        return
    assert_correct_or_error(read, expected, renames)


@pytest.mark.slow
@given(st.data())
def test_perturbed_question_table_reads_identically_or_raises(tmp_path_factory, data):
    directory, test = tmp_path_factory.mktemp("questions"), make_clips().query("split == 'test'")
    unique_clips = test.drop_duplicates("text")
    clean = pd.DataFrame({"question_id": unique_clips.index.astype(str), "text": unique_clips.text})
    clean = clean.assign(options="|".join(unique_clips.clip_id), answer=unique_clips.clip_id)

    def read(**keys):
        benchmark = {"kind": "choice", "clips": "own", "questions": name} | keys
        queries = egokit.Study(write_study(directory, make_clips(), benchmark=benchmark)).benchmark(
            "mine"
        )
        rows = [(q.question_id, q.text, q.options[q.answer]) for q in queries.queries.itertuples()]
        return sorted(rows)

    name, renames = write_perturbed(data.draw, clean, directory, "questions")
    expected = sorted(zip(clean.question_id, clean.text, clean.answer, strict=True))
    assert_correct_or_error(read, expected, renames)


def test_question_options_accept_a_json_list(tmp_path):
    question = {"id": 1, "text": "fold it", "options": ["c4x0", "c4x1"], "answer": "c4x1"}
    (tmp_path / "q.jsonl").write_text(json.dumps(question))
    path = write_study(
        tmp_path, make_clips(), None, {"kind": "choice", "clips": "own", "questions": "q.jsonl"}
    )
    assert egokit.Study(path).benchmark("mine").queries.answer.tolist() == [1]


def test_per_clip_hint_reads_entries_of_single_clips(tmp_path):
    clips = make_clips().drop(columns="video_id")
    features = {c.clip_id: np.eye(4)[[ACTIONS.index(c.text)] * 4] for c in clips.itertuples()}
    with pytest.raises(InputError) as error:
        get_ridge_score(write_study(tmp_path, clips, features, rows_per_second=None))
    assert get_ridge_score(write_study(tmp_path, **parse_hints(error, "per")[0])).value == 1


def save_features(directory, layout, videos, add_decoys=True):
    """Save the features beside unrelated arrays, and return the name of the source."""
    container, _, name = layout.partition(":")
    arrays = {name.format(video): rows for video, rows in videos.items()}
    if add_decoys and name != "{}":
        arrays |= {name.replace("rgb", "times").format(v): np.arange(9.0) for v in videos}
    if container == "npz":
        np.savez(directory / "all.npz", **arrays)
    elif container == "h5":
        with h5py.File(directory / "all.h5", "w") as file:
            for key, rows in arrays.items():
                file.create_dataset(key, data=rows, compression="gzip")
    else:
        for key, rows in arrays.items():
            (path := directory / f"all.{container}" / f"{key}.{container[:-1]}").parent.mkdir(
                parents=True, exist_ok=True
            )
            if container == "npys":
                np.save(path, rows)
            else:
                with h5py.File(path, "w") as file:
                    file["data"] = rows
    return f"all.{container}"


@pytest.mark.parametrize("container", ["npz", "h5", "npys", "h5s"])
@pytest.mark.parametrize("name", ["{}", "{}_rgb", "rgb-{}", "{}/rgb", "i3d/{}.rgb"])
def test_pattern_hint_reads_features_under_any_name(tmp_path, container, name):
    source = save_features(tmp_path, f"{container}:{name}", make_features(make_clips()))
    path = write_study(tmp_path, make_clips())
    path.write_text(path.read_text().replace("features.npz", source))
    if name != "{}":
        with pytest.raises(InputError, match="no features for 'rec") as error:
            get_ridge_score(path)
        keys = yaml.safe_load(path.read_text())
        keys["clips"]["own"] |= parse_hints(error, "pattern")[0]
        path.write_text(yaml.safe_dump(keys))
    assert get_ridge_score(path).value == 1


@pytest.mark.parametrize("key", ["clip_ids", "names"])
@pytest.mark.parametrize("as_hdf5", [False, True])
def test_feature_rows_with_ids_are_never_read_by_position(tmp_path_factory, key, as_hdf5):
    directory, clips = tmp_path_factory.mktemp("rows"), make_clips()
    shuffled = clips.sample(frac=1, random_state=0)
    arrays = {
        key: shuffled.clip_id.tolist(),
        "features": np.eye(4)[shuffled.text.map(ACTIONS.index)],
    }
    path = write_study(directory, clips, arrays)
    if as_hdf5:
        with h5py.File(directory / "features.h5", "w") as file:
            file.update(arrays)
        path.write_text(path.read_text().replace(".npz", ".h5"))
    benchmark = egokit.Study(path).benchmark("mine")
    try:
        frames = benchmark.features["ego"].sample(benchmark.clips, 1)
    except InputError as error:
        assert key != "clip_ids" and "`clip_ids`" in str(error)
    else:
        assert frames[:, 0].argmax(1).tolist() == benchmark.clips.text.map(ACTIONS.index).tolist()


def test_pattern_requires_one_placeholder(tmp_path):
    with pytest.raises(InputError, match="a pattern needs"):
        egokit.Study(write_study(tmp_path, make_clips(), pattern="*_clip.npy"))


MULTI_CAPTION_CLIPS = pd.DataFrame(
    {"clip_id": list("abab"), "text": ["a one", "b one", "a two", "b two"]}
)


@pytest.mark.parametrize("relevance", ["paired", "same_text"])
def test_ranking_accepts_any_caption_of_a_clip(tmp_path, relevance):
    path = write_study(tmp_path, MULTI_CAPTION_CLIPS, benchmark=RANKING | {"relevance": relevance})
    benchmark = egokit.Study(path).benchmark("mine")
    assert benchmark.texts.text_id.tolist() == ["a#0", "b#0", "a#1", "b#1"]
    scores = benchmark.score(np.array([[0.0, 1, 2, 0], [0, 3, 0, 1]])).results
    assert scores.query("metric == 'R@1'").value.tolist() == [1, 0.875]


def test_captioning_uses_every_caption_of_a_clip(tmp_path):
    path = write_study(
        tmp_path, MULTI_CAPTION_CLIPS, benchmark={"kind": "captioning", "clips": "own"}
    )
    references = egokit.Study(path).benchmark("mine").items.references
    assert references.tolist() == [("a one", "a two"), ("b one", "b two")]


@pytest.mark.parametrize("relevance", ["same_text", "graded"])
def test_partly_shared_captions_require_paired_relevance(tmp_path, relevance):
    clips = MULTI_CAPTION_CLIPS.assign(text=["cut it", "cut it", "a two", "b two"])
    path = write_study(tmp_path, clips, benchmark=RANKING | {"relevance": relevance})
    with pytest.raises(InputError) as error:
        egokit.Study(path).benchmark("mine")
    path = write_study(tmp_path, benchmark=RANKING | parse_hints(error, "relevance")[0])
    assert len(egokit.Study(path).benchmark("mine")) == 2


def test_feature_matrix_has_a_row_per_clip_or_per_caption(tmp_path):
    def sample_features(rows):
        benchmark = egokit.Study(
            write_study(tmp_path, MULTI_CAPTION_CLIPS, {"features": np.eye(2)[rows]})
        ).benchmark("mine")
        return benchmark.features["ego"].sample(benchmark.clips, 1)[:, 0].tolist()

    assert sample_features([0, 1]) == sample_features([0, 1, 0, 1]) == [[1, 0], [0, 1]]
    with pytest.raises(InputError, match="rows 0 and 2 differ"):
        sample_features([0, 0, 1, 1])


def test_duplicate_clip_id_with_other_times_raises(tmp_path):
    clips = make_clips().replace({"clip_id": {"c4x1": "c4x0"}})
    with pytest.raises(InputError, match="'c4x0' is repeated with another video, time"):
        egokit.Study(write_study(tmp_path, clips)).benchmark("mine")


def test_unusable_training_clips_are_excluded_and_counted(tmp_path):
    clips, videos = make_clips(), make_features(make_clips())
    clips.loc[8:10, "text"] = ""
    del videos["rec0"]
    row = get_ridge_score(write_study(tmp_path, clips, videos))
    assert row.value == 1 and "3 ego training clips have no text" in row.note
    assert "8 ego training clips have no features" in row.note
    del videos["rec5"]
    with pytest.raises(InputError, match="no features for 'rec5'"):
        get_ridge_score(write_study(tmp_path, clips, videos))


def test_source_videos_setting_selects_the_directory(tmp_path):
    (tmp_path / "raw/recordings").mkdir(parents=True)
    for source, directory in (
        ({}, tmp_path),
        ({"videos": "recordings"}, tmp_path / "raw/recordings"),
    ):
        suite = egokit.Study(write_study(tmp_path, make_clips(), **source)).suite
        assert suite.get_video_directories("mine") == {"ego": directory}


@pytest.mark.parametrize(
    ("case", "source", "message"),
    [
        ("feature-rate", {"rows_per_second": 1.875}, "rows_per_second"),
        ("feature-names", {"pattern": "{video_id}_clip.npy"}, r"v\d_clip.npy"),
        ("features-hdf5", {}, None),
        ("test-in-train", None, "test data"),
    ],
)
def test_shared_feature_cases_give_their_expected_results(shared, case, source, message):
    path = shared / "cases" / case / "study.yaml"
    if message:
        with pytest.raises(InputError, match=message):
            get_ridge_score(path)
    if source is not None:
        clips = {"mine": yaml.safe_load(path.read_text())["clips"]["mine"] | source}
        task = egokit.Study(path, settings={"clips": clips}).benchmark("mine")
        assert egokit.evaluate("ridge", task).results.value[0] == 1


def test_shared_case_five_captions_scores_100(shared):
    directory = shared / "cases/five-captions"
    scores = egokit.score("mine", directory / "s2x10.npy", study=directory / "study.yaml")
    assert scores.results.value[0] == 1


@pytest.mark.parametrize("rate", [0.5, 1, 1.04, 1.875, 30])
def test_per_video_features_require_rows_per_second(tmp_path, rate):
    features = make_features(make_clips(), rate)
    with pytest.raises(InputError, match="`rows_per_second: 1`"):
        get_ridge_score(write_study(tmp_path, make_clips(), features, rows_per_second=None))
    assert get_ridge_score(write_study(tmp_path, rows_per_second=rate)).value == 1


def test_stated_rate_accepts_long_videos_and_rejects_short_ones(tmp_path):
    features = make_features(make_clips(), extra_seconds=100)
    assert get_ridge_score(write_study(tmp_path, make_clips(), features)).value == 1
    with pytest.raises(InputError, match="`rows_per_second` is 8"):
        get_ridge_score(write_study(tmp_path, rows_per_second=8))


def test_extracted_features_need_no_rate(tmp_path):
    directory = tmp_path / save_features(tmp_path, "npys:{}", make_features(make_clips()))
    (directory / "features.json").write_text('{"version": 1, "per": "video", "encoder": "e"}')
    path = write_study(tmp_path, make_clips(), rows_per_second=None)
    path.write_text(path.read_text().replace("features.npz", directory.name))
    assert get_ridge_score(path).value == 1


@pytest.mark.parametrize("channel_count", [4, 128])
def test_channels_first_features_raise_until_the_axes_are_stated(tmp_path, channel_count):
    projection = np.random.default_rng(0).normal(size=(4, channel_count))
    features = {key: (rows @ projection).T for key, rows in make_features(make_clips()).items()}
    with pytest.raises(InputError, match=r"\(channels, time\)") as error:
        get_ridge_score(write_study(tmp_path, make_clips(), features))
    setting = parse_hints(error, "channels_first")[0]
    assert get_ridge_score(write_study(tmp_path, **setting)).value == 1


def test_ambiguous_time_first_features_read_once_stated(tmp_path):
    clips, projection = make_clips(), np.random.default_rng(0).normal(size=(4, 64))
    features = {k: rows[:99] @ projection for k, rows in make_features(clips, 1, 99).items()}
    with pytest.raises(InputError, match="axes is ambiguous") as error:
        get_ridge_score(write_study(tmp_path, clips, features))
    setting = parse_hints(error, "channels_first")[1]
    assert get_ridge_score(write_study(tmp_path, **setting)).value == 1


@pytest.mark.parametrize("name", ["equal", "unequal"])
def test_shared_case_channels_first_scores_100_with_the_setting(shared, name):
    path = shared / f"cases/channels-first/{name}.yaml"
    with pytest.raises(InputError, match=r"\(channels, time\).*channels_first: true"):
        get_ridge_score(path)
    source = yaml.safe_load(path.read_text())["clips"]["mine"] | {"channels_first": True}
    benchmark = egokit.Study(path, settings={"clips": {"mine": source}}).benchmark("mine")
    assert egokit.evaluate("ridge", benchmark).results.value[0] == 1


@pytest.mark.slow
def test_shared_cases_through_the_command(cli, shared):
    def evaluate(case, model, study, **options):
        arguments = "evaluate", "mine", "--model", model, "--study", study
        return cli(*arguments, cwd=shared / "cases" / case, **options)

    assert "channels_first: true" in evaluate("channels-first", "ridge", "equal.yaml", fails=True)
    assert "CIDEr" in evaluate("windows-paths", "probe.py:Probe", "study.yaml").stdout


def test_shared_case_windows_paths_finds_the_video(shared):
    directory = shared / "cases/windows-paths"
    clips = egokit.Study(directory / "study.yaml").benchmark("mine").clips
    assert Videos(directory / "videos")[clips.video_id[0]].path.match("videos/salad/cam01.mp4")


@pytest.mark.parametrize("layout", ["npys:day/{}", "npz:day/{}", "npz:day\\{}"])
def test_backslashes_in_video_ids_match_either_separator(tmp_path, layout):
    clips = make_clips()
    source = save_features(tmp_path, layout, make_features(clips), add_decoys=False)
    path = write_study(tmp_path, clips.assign(video_id="day\\" + clips.video_id + ".mp4"))
    path.write_text(path.read_text().replace("features.npz", source))
    assert get_ridge_score(path).value == 1


def test_table_without_clip_id_generates_ids_from_spans(tmp_path):
    clips = make_clips().drop(columns="clip_id")
    path = write_study(tmp_path, clips, make_features(clips))
    assert get_ridge_score(path).value == 1
    assert egokit.Study(path).benchmark("mine").clips.clip_id[1] == "rec4@4-8"
    (tmp_path / "videos.csv").write_text("video,caption\na.mp4,cut it\n")
    assert read_clips(tmp_path / "videos.csv").clip_id.tolist() == ["a.mp4"]


def test_table_without_any_id_raises_until_one_is_named(tmp_path):
    (tmp_path / "clips.csv").write_text("name,text\na,cut it\n")
    with pytest.raises(InputError, match=r"`clip_id` or `video_id`.*--column ROLE=NAME"):
        read_clips(tmp_path / "clips.csv")
    assert read_clips(tmp_path / "clips.csv", columns={"video_id": "name"}).clip_id[0] == "a"


@pytest.mark.parametrize(
    ("name", "ego", "exo", "columns"),
    [
        ("egocentric", "Yes", "No", {}),
        ("Is Ego", True, False, {}),
        ("third_person", 0, 1, {}),
        ("egocentric", "Yes", "No", {"view": "egocentric"}),
    ],
)
def test_boolean_view_column_selects_the_view(tmp_path, name, ego, exo, columns):
    clips = make_clips().assign(**{name: lambda c: np.where(c.video_id == "rec5", exo, ego)})
    for view, video_id in (("ego", "rec4"), ("exo", "rec5")):
        path = write_study(tmp_path, clips, view=view, columns=columns)
        assert set(egokit.Study(path).benchmark("mine").clips.video_id) == {video_id}


def test_unrecognised_boolean_view_column_raises(tmp_path):
    clips = make_clips().assign(not_ego=lambda c: c.video_id == "rec5")
    with pytest.raises(InputError, match="no column `view`, but not_ego") as error:
        egokit.Study(write_study(tmp_path, clips)).benchmark("mine")
    assert egokit.Study(write_study(tmp_path, **parse_hints(error, "columns")[1])).benchmark("mine")


def test_validation_split_is_marked_in_the_signature(tmp_path):
    path = write_study(tmp_path, make_clips(), make_features(make_clips()))
    benchmark = egokit.load_benchmark("mine", study=path, split="val")
    assert "split:val" in egokit.evaluate("chance", benchmark).results.signature[0]
