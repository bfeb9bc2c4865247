"""The contents of a library after its directories are indexed, changed and indexed again."""

import shutil

import av
import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import egokit
from egokit.cli.videos import app
from egokit.io import containers
from egokit.io.subtitles import make_cue_table
from egokit.library import indexing, speech
from egokit.retrieval.index import Index
from egokit.utils.errors import InputError


@pytest.fixture
def add_video(write_video, tmp_path):
    """Return a function that writes a video with one cue. The text determines its content."""

    def write_subtitled_video(name, words):
        video = write_video(tmp_path / name, range(0, 2000 + 100 * len(words), 100))
        video.with_suffix(".srt").write_text(f"1\n00:00:00,000 --> 00:00:02,000\n{words}\n")
        return video

    return write_subtitled_video


@pytest.fixture
def index(tiny_clip, tmp_path):
    """Return a function that indexes a directory, and returns the library's text by video id."""

    def index_directory(directory, **options):
        library = egokit.index(tmp_path / directory, tmp_path / "library", tiny_clip, **options)
        return library.index.clips.groupby("video_id").text.agg("|".join).to_dict()

    return index_directory


def test_second_directory_is_added_to_library(add_video, index, tmp_path, encoded):
    add_video("first/soup.mp4", "cut")
    add_video("second/soup.mp4", "rinse")
    add_video("second/stew.mp4", "the pan")
    index("first")
    before = egokit.search("cut", tmp_path / "library").score[0]
    expected = {"soup": "cut", "second/soup": "rinse", "stew": "the pan"}
    for directory in ("second", "first", "second/stew.mp4", "."):
        assert index(directory) == expected
    assert len(encoded) == 3
    hits = egokit.search("cut", tmp_path / "library")
    assert len(hits) == 3 and hits.score[0] == pytest.approx(before)


def test_reindexing_reflects_deleted_and_edited_videos(
    add_video, index, tiny_clip, tmp_path, caplog
):
    for name in ("first/gone", "first/changed", "first/reworded", "second/other"):
        add_video(f"{name}.mp4", "cut")
    index("first"), index("second")
    (tmp_path / "first/gone.mp4").unlink()
    add_video("first/changed.mp4", "rinse the egg")
    (tmp_path / "first/reworded.srt").write_text("1\n00:00:00,000 --> 00:00:01,000\njar\n")
    assert index("first") == {"changed": "rinse the egg", "reworded": "jar", "other": "cut"}
    assert "Removed from the library" in caplog.text and "(1): 'gone'" in caplog.text
    for directory in ("second", "first"):
        fresh = egokit.index(tmp_path / directory, tmp_path / "fresh", tiny_clip)
    assert np.allclose(fresh.index.stored, Index.load(tmp_path / "library").stored, atol=1e-6)


def test_moved_directory_is_not_duplicated_or_reencoded(add_video, index, tmp_path, encoded):
    add_video("here/soup.mp4", "cut")
    index("here")
    (tmp_path / "here").rename(tmp_path / "there")
    assert index("there") == {"soup": "cut"} and len(encoded) == 1


def test_unchanged_video_is_not_demuxed_again(add_video, index, tmp_path, monkeypatch):
    add_video("in/soup.mp4", "cut")
    add_video("in/silent.mp4", "").with_suffix(".srt").unlink()
    before = index("in")
    monkeypatch.delattr(containers, "_demux_timeline")
    assert index("in") == before


def test_video_with_same_name_does_not_replace_unmounted_video(add_video, index, tmp_path):
    add_video("drive/soup.mp4", "cut")
    index("drive")
    shutil.rmtree(tmp_path / "drive")
    add_video("disk/soup.mp4", "rinse")
    assert index("disk") == {"soup": "cut", "disk/soup": "rinse"}


def test_library_without_recorded_paths_keeps_its_videos(add_video, index, tmp_path, encoded):
    add_video("first/soup.mp4", "cut")
    add_video("second/soup.mp4", "rinse")
    index("first")
    saved = Index.load(tmp_path / "library")
    Index.build(
        saved.stored, saved.clips.drop(columns=["path", "absolute_path"]), saved.model, "Flat"
    ).save(tmp_path / "library")
    assert index("second") == index("first") == {"soup": "cut", "second/soup": "rinse"}
    assert len(encoded) == 2


def test_videos_with_equal_names_get_distinct_ids(add_video, index, tmp_path):
    add_video("in/salad/cam01.mp4", "cut")
    add_video("in/bread/cam01.mp4", "rinse")
    assert index("in") == {"salad/cam01": "cut", "bread/cam01": "rinse"}
    table = tmp_path / "clips.csv"
    table.write_text("clip_id,video_id,text\na,cam01,egg\n")
    with pytest.raises(InputError, match="Use one of these ids"):
        index("in", clips=table)
    table.write_text("clip_id,video_id,text\na,salad/cam01,egg\nb,bread/cam01.mp4,jar\n")
    assert index("in", clips=table) == {"salad/cam01": "egg", "bread/cam01": "jar"}


def test_library_features_use_library_ids(write_video, add_video, index, tmp_path):
    add_video("first/cam01.mp4", "cut")
    write_video(
        add_video("second/cam01.mp4", "rinse"), range(0, 60_000, 1000)
    )  # Much longer than its cue.
    index("first")
    library = egokit.index(tmp_path / "second", tmp_path / "library")
    sampled = library.features.sample(library.index.clips)
    for frames, name in zip(sampled, ["cam01", "second/cam01"], strict=True):
        assert np.array_equal(frames[0], np.load(library.directory / f"features/{name}.npy")[0])


@pytest.mark.parametrize("command", ["index", "extract"])
def test_column_option_maps_clip_table_columns(add_video, tiny_clip, tmp_path, command):
    video, table = add_video("in/soup.mp4", "cut"), tmp_path / "clips.csv"
    table.write_text("clip_id,video_id,t0,t1,text\na,soup,1,2,egg\n")
    with pytest.raises(InputError, match="--column"):
        getattr(egokit, command)(video, tmp_path / "out", tiny_clip, table)
    options = ["--clips", table, "--column", "start=t0", "--column", "end=t1"]
    arguments = [command, video, "--out", tmp_path / "out", "--model", tiny_clip, *options]
    assert CliRunner().invoke(app, list(map(str, arguments))).exit_code == 0
    if command == "index":
        assert Index.load(tmp_path / "out").clips[["start", "end"]].to_numpy().tolist() == [[1, 2]]
    else:
        assert len(np.load(tmp_path / "out/a.npy")) == 1


def test_table_clip_past_video_end_raises(add_video, index, tmp_path):
    add_video("in/soup.mp4", "cut")
    (table := tmp_path / "clips.csv").write_text("clip_id,video_id,start,end\na,soup,1,20\n")
    with pytest.raises(InputError, match="end later: 'a'"):
        index("in", clips=table)
    table.write_text("clip_id,video_id,start,end\na,soup,1,2\n")
    assert index("in", clips=table) == {"soup": ""}


@pytest.mark.parametrize("content", ['{"version": 1, "pages": []}', "[1]", "<html>"])
def test_foreign_index_file_is_not_replaced(add_video, index, tmp_path, content):
    add_video("in/soup.mp4", "cut")
    (tmp_path / "library").mkdir()
    (foreign := tmp_path / "library/index.json").write_text(content)
    with pytest.raises(InputError, match=r"index\.json was not written by egokit.*Move it away"):
        index("in")
    assert list(foreign.parent.iterdir()) == [foreign]
    assert foreign.rename(tmp_path / "mine.json").read_text() == content
    assert index("in") == {"soup": "cut"}


def test_non_library_index_is_not_replaced(add_video, index, tmp_path):
    add_video("in/soup.mp4", "cut")
    Index.build(np.eye(2), pd.DataFrame({"video_id": ["a", "b"]}), "m").save(tmp_path / "library")
    with pytest.raises(InputError, match="not a library"):
        index("in")
    assert Index.load(tmp_path / "library").model == "m"


def test_damaged_library_is_rebuilt(add_video, index, tmp_path):
    add_video("in/soup.mp4", "cut")
    index("in")
    next(tmp_path.glob("library/parts-*/vectors.npy")).write_bytes(b"")
    with pytest.raises(InputError, match="is damaged"):
        egokit.search("cut", tmp_path / "library")
    assert index("in") == {"soup": "cut"}


def test_changed_encoder_raises(add_video, tiny_clip, tmp_path):
    video, model = add_video("in/soup.mp4", "cut"), shutil.copytree(tiny_clip, tmp_path / "model")
    egokit.index(video, tmp_path / "library", str(model))
    (model / "config.json").write_text((model / "config.json").read_text() + " ")
    with pytest.raises(InputError, match=r"has changed.*a new directory"):
        egokit.search("cut", tmp_path / "library")
    with pytest.raises(InputError, match="Use another directory"):
        egokit.index(video, tmp_path / "library")
    assert (
        len(egokit.search("cut", egokit.index(video, tmp_path / "new", str(model)).directory)) == 1
    )


def test_unreadable_subtitle_file_keeps_indexed_clips(add_video, index, tmp_path):
    add_video("in/soup.mp4", "cut")
    index("in")
    (tmp_path / "in/soup.srt").write_text("just words")
    with pytest.raises(InputError, match=r"soup\.srt does not start with a cue"):
        index("in")
    assert egokit.search("cut", tmp_path / "library").text.tolist() == ["cut"]
    assert (tmp_path / "library/features/soup.npy").exists()


def test_every_file_is_indexed_or_reported(add_video, index, tmp_path, caplog, monkeypatch):
    add_video("in/soup.mp4", "cut").rename(tmp_path / "in/soup.clip")
    for name in ("cover.jpg", "notes.txt", "blob", "soup.de.srt", "lost.vtt"):
        (tmp_path / "in" / name).write_text("x")
    assert index("in") == {"soup": "cut"}
    assert sorted(caplog.messages) == [
        "Skipped files without a video stream (2): 'blob', 'notes.txt'.",
        "Skipped still images (1): 'cover.jpg'.",
        "Skipped unused subtitle files (2): 'lost.vtt', 'soup.de.srt'.",
    ]
    monkeypatch.chdir(tmp_path / "in")
    assert len(egokit.search("blob", "../library")) == len(egokit.search("cut " * 99, "../library"))
    for name in ("soup.clip", shutil.copy("soup.clip", "soup")):
        assert egokit.search(name, "../library").empty  # It is the library's one video.
    for name, cause in [("cover.jpg", "is a still image"), ("absent.MTS", "is not a file")]:
        with pytest.raises(InputError, match=f"{name} {cause}"):
            egokit.search(name, "../library")


def test_cue_past_video_end_is_skipped_and_reported(add_video, index, tmp_path, caplog):
    with add_video("in/soup.mp4", "cut").with_suffix(".srt").open("a") as subtitles:
        subtitles.write("\n2\n00:00:09,000 --> 00:00:10,000\nbye\n")
    assert index("in") == {"soup": "cut"}
    assert "1 of its 2 subtitles are skipped: 'bye'" in caplog.text


def test_embedded_english_subtitle_track_is_preferred(add_video, tiny_clip, tmp_path):
    sources = {
        "deu": add_video("parts/de.mkv", "schneiden").with_suffix(".srt"),
        "und": tmp_path / "parts/de.mkv",
        "eng": add_video("parts/en.mkv", "<i>cut</i>, then\nrinse").with_suffix(".srt"),
    }
    with av.open(str(tmp_path / "soup.mkv"), "w") as merged:
        inputs = {language: av.open(str(path)) for language, path in sources.items()}
        packets = []
        for language, source in inputs.items():
            track = merged.add_stream_from_template(source.streams[0])
            track.metadata["language"] = language
            for packet in source.demux():
                if packet.size:
                    packet.stream = track
                    packets.append(packet)
        merged.mux(packets)
    clips = egokit.index(tmp_path / "soup.mkv", tmp_path / "library", tiny_clip).index.clips
    assert clips[["start", "end", "text"]].to_numpy().tolist() == [[0, 2, "cut, then rinse"]]


TWO_STEPS = [[1, 4, "chop the onion"], [5, 9, "heat the oil"]]
CASES = {
    "cue-identifiers": [[1, 3, "chop the onion"], [4, 6, "heat the oil"], [7, 9, "add the stock"]],
    "number-line": [[1, 4, "set the oven to 180"], [5, 9, "then set it to 220"]],
    "late-cue": TWO_STEPS,
    "camcorder": TWO_STEPS * 2,
    "trimmed": [*TWO_STEPS, [0, 8.5, ""], [8.5, 17, ""]],
    "unmerged": TWO_STEPS,
    "embedded-subtitles": TWO_STEPS,
    "hdr": [[0, 2, ""]] * 3,
}


@pytest.mark.parametrize(
    "case", [pytest.param(c, marks=[pytest.mark.slow] * (c == "hdr")) for c in CASES]
)
def test_index_reads_shared_cases(shared, tiny_clip, tmp_path, case):
    clips = egokit.index(shared / "cases" / case / "videos", tmp_path, tiny_clip).index.clips
    assert clips[["start", "end", "text"]].to_numpy().tolist() == CASES[case]


@pytest.mark.slow
def test_index_command_reads_shared_cases(cli, shared, tiny_clip, tmp_path):
    for case in CASES:
        shutil.copytree(shared / "cases" / case / "videos", tmp_path / "in" / case)
    stderr = cli(
        "index", tmp_path / "in", "--out", tmp_path / "library", "--model", tiny_clip
    ).stderr
    assert "f251.webm" in stderr and "see you next time" in stderr
    clips = Index.load(tmp_path / "library").clips
    expected = [clip for clips_of_case in CASES.values() for clip in clips_of_case]
    assert sorted(clips[["start", "end", "text"]].to_numpy().tolist()) == sorted(expected)
    assert len(np.load(tmp_path / "library/features/trimmed/soup.npy")) == 12


@pytest.mark.slow
@pytest.mark.network
def test_matching_silent_video_outranks_unrelated_subtitled_videos(shared, tmp_path):
    texts = {
        "test5199_exo2": "so let's open the microwave here",
        "test2895_exo1": "now it's time to add all the flavor inside this dough",
        "test2895_exo3": "alright so now we're gonna put our dough inside of it",
    }
    (directory := tmp_path / "in").mkdir()
    for name, text in texts.items():
        shutil.copy(shared / f"videos/{name}.mp4", directory)
        (directory / f"{name}.srt").write_text(f"1\n00:00:00,000 --> 00:00:01,000\n{text}\n")
    silent = {"P08_05_111": "wash hands", "P22_07_208": "cut courgette"}
    for name in silent:
        shutil.copy(shared / f"ek100-clips/{name}.mp4", directory)
    library = egokit.index(directory, tmp_path / "library")
    for name, query in (silent | {"test5199_exo2": "open the microwave"}).items():
        assert library.search_by_text(query).video_id[0] == name


@pytest.mark.parametrize("has_origin_column", [True, False], ids=["0.4.0", "0.3.0"])
def test_reindexing_without_clip_table_keeps_its_captions(
    add_video, write_video, index, tmp_path, has_origin_column
):
    write_video(tmp_path / "in/soup.mp4", range(0, 3000, 100))
    (table := tmp_path / "clips.csv").write_text(
        "clip_id,video_id,start,end,text\na,soup,1,2,egg\n"
    )
    index("in", clips=table)
    if not has_origin_column:
        drop_library_column(tmp_path / "library", "from_table")
    add_video("in/stew.mp4", "rinse")
    assert index("in") == index("in") == {"soup": "egg", "stew": "rinse"}
    table.write_text("clip_id,video_id,start,end,text\na,soup,1,2,jar\n")
    assert index("in", clips=table) == {"soup": "jar", "stew": "rinse"}


def drop_library_column(directory, column):
    stored = Index.load(directory)
    Index.build(stored.vectors(), stored.clips.drop(columns=column), stored.model).save(directory)


def test_reindexing_without_transcriber_keeps_transcripts(
    write_video, index, tmp_path, monkeypatch
):
    def initialize(self, name):
        self.name = name

    cues = make_cue_table([speech.Cue(0, 1, "cut")])
    monkeypatch.setattr(speech.Transcriber, "__init__", initialize)
    monkeypatch.setattr(speech.Transcriber, "transcribe", lambda self, path: cues)
    write_video(tmp_path / "in/soup.mp4", range(0, 2000, 100))
    assert index("in", transcriber="whisper") == index("in") == {"soup": "cut"}
    write_video(tmp_path / "in/soup.mp4", range(0, 3000, 100))
    assert index("in") == {"soup": ""}


def test_reindexing_without_refiner_applies_previous_refiner(add_video, index, monkeypatch):
    def refine_clips(clips, refiner):
        texts = refiner + " " + clips.transcript
        return clips.assign(text=texts, refined=texts, written_by=refiner)

    monkeypatch.setattr(indexing, "_refine_clips", refine_clips)
    add_video("in/soup.mp4", "egg")
    assert index("in", refiner="cut") == {"soup": "cut egg"}
    add_video("in/soup.mp4", "jar")
    assert index("in") == {"soup": "cut jar"}


@pytest.mark.parametrize(
    ("names", "has_absolute_paths"),
    [(["edited", "deleted"], True), (["unchanged", "edited", "deleted"], False)],
    ids=["0.4.0", "0.3.0"],
)
def test_moved_library_drops_deleted_and_replaces_edited_videos(
    add_video, index, tmp_path, names, has_absolute_paths
):
    for name in names:
        add_video(f"in/{name}.mp4", "cut")
    add_video("other/stew.mp4", "pan")
    index("in"), index("other")
    if not has_absolute_paths:
        drop_library_column(tmp_path / "library", "absolute_path")
    moved = shutil.move(tmp_path / "library", tmp_path / "archive/2026/library")
    (tmp_path / "in/deleted.mp4").unlink()
    add_video("in/edited.mp4", "rinse")
    clips = egokit.index(tmp_path / "in", moved).index.clips
    expected = dict.fromkeys(names[:-2], "cut") | {"edited": "rinse", "stew": "pan"}
    assert sorted(zip(clips.video_id, clips.text, strict=True)) == sorted(expected.items())
    assert {path.stem for path in moved.glob("features/*.npy")} == expected.keys()


def test_library_copied_with_its_videos_follows_copies(add_video, tiny_clip, tmp_path):
    for name in ("edited", "deleted"):
        add_video(f"project/in/{name}.mp4", "cut")
    egokit.index(tmp_path / "project/in", tmp_path / "project/library", tiny_clip)
    copy = shutil.copytree(tmp_path / "project", tmp_path / "copy")
    (copy / "in/deleted.mp4").unlink()
    add_video("copy/in/edited.mp4", "rinse")
    clips = egokit.index(copy / "in", copy / "library").index.clips
    assert clips[["video_id", "text"]].to_numpy().tolist() == [["edited", "rinse"]]


def test_copy_of_one_video_does_not_remove_its_unmounted_siblings(add_video, index, tmp_path):
    for name in "abc":
        add_video(f"drive/{name}.mp4", "cut")
    expected = index("drive")
    shutil.rmtree(tmp_path / "drive")
    add_video("disk/a.mp4", "cut")
    assert index("disk") == expected


def test_removed_video_loses_its_features_unless_user_replaced_them(add_video, index, tmp_path):
    videos = [add_video(f"in/{name}.mp4", "cut") for name in ("kept", "removed", "replaced")]
    index("in")
    np.save(tmp_path / "library/features/replaced.npy", [1])
    for video in videos[1:]:
        video.unlink()
    index("in")
    assert {path.stem for path in tmp_path.glob("library/features/*.npy")} == {"kept", "replaced"}
