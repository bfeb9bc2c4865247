import html

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from egokit.io.subtitles import SubtitleFiles, format_srt, read_subtitles
from egokit.utils.errors import InputError

ROLLING = """WEBVTT
Kind: captions

00:00:00.000 --> 00:00:02.000 align:start position:0%
\x20
cut<00:00:00.500><c> the</c><00:00:01.000><c> egg</c>

00:00:02.000 --> 00:00:02.010 align:start position:0%
cut the egg
\x20

00:00:02.010 --> 00:00:04.000 align:start position:0%
cut the egg
salt &amp; pepper

00:00:09.000 --> 00:00:10.000
salt &amp; pepper
"""


@pytest.mark.parametrize(
    "content", [ROLLING, "\ufeff" + ROLLING.replace("\n", "\r\n"), ROLLING.replace("\n", "\r")]
)
def test_roll_up_cues_yield_each_line_once(tmp_path, content):
    (tmp_path / "v.vtt").write_bytes(content.encode())
    assert read_subtitles(tmp_path / "v.vtt").to_numpy().tolist() == [
        [0, 2, "cut the egg"],
        [2.01, 4, "salt & pepper"],
        [9, 10, "salt & pepper"],
    ]


def read_cues(directory, name, text):
    (directory / name).write_bytes(text.encode())
    return read_subtitles(directory / name).to_numpy().tolist()


LINES = st.sampled_from(["cut the egg", "220", "salt & pepper", "NOTE this", "at 1:30", "½ é {x}"])
TEXTS = st.lists(st.lists(LINES, min_size=1, max_size=3), min_size=1, max_size=5)


@given(TEXTS, st.sampled_from(["srt", "vtt"]), st.randoms(use_true_random=False))
def test_cues_are_independent_of_file_formatting(tmp_path_factory, texts, subtitle_format, random):
    blocks = []
    for n, lines in enumerate(texts):
        times = f"00:00:{2 * n:02},250 --> 00:00:{2 * n + 1:02},500"
        names, payload = ["", f"{n + 1}\n"], "\n".join(lines)
        if subtitle_format == "vtt":
            times = times.replace(",", ".").replace("00:00:", random.choice(["00:", "00:00:"]))
            times += random.choice(["", " align:start"])
            names += ["step three\n", "3f2b/12-0\n"]
            payload = random.choice(["{}", "<v Cook>{}</v>"]).format(html.escape(payload))
        blocks.append(f"{random.choice(names)}{times}\n{random.choice(['', '<i>'])}{payload}")
    if subtitle_format == "vtt":
        blocks.append("NOTE from 00:00.000 to 00:09.000\nnot spoken")
    random.shuffle(blocks)
    titles = {"vtt": ["WEBVTT", "WEBVTT soup\n\nSTYLE\n::cue { color: red }"], "srt": ["", "Soup"]}
    text = random.choice(["\n\n", "\n\n\n"]).join([random.choice(titles[subtitle_format]), *blocks])
    text = (text + random.choice(["", "\n", "\n\n"])).replace("\n", random.choice(["\n", "\r\n"]))
    name = random.choice(["v.srt", "v.vtt", "v.SRT"])
    assert read_cues(tmp_path_factory.mktemp("cues"), name, text) == [
        [2 * n + 0.25, 2 * n + 1.5, " ".join(lines)] for n, lines in enumerate(texts)
    ]


def test_webvtt_entities_are_decoded_once(tmp_path):
    text = "WEBVTT\n\n00:01.000 --> 00:02.000\n&lt;b&gt; &amp;lt;\n\n00:03.000 --> 00:04.000\n"
    assert read_cues(tmp_path, "v.vtt", text) == [[1, 2, "<b> &lt;"]]


def test_terminal_escape_codes_are_removed(tmp_path):
    text = "1\n00:00:01,000 --> 00:00:02,000\n\x1b[32mcut\x1b[0m it\x00\x07\n"
    assert read_cues(tmp_path, "v.srt", text) == [[1, 2, "cut it"]]


def test_read_subtitles_accepts_loose_srt_and_substation(tmp_path):
    loose = "1\n0:00:01,5 -> 0:00:02.25\n{\\an8}cut\n\n2\n00:00:03,000 --> 00:00:04,000\n\n"
    assert read_cues(tmp_path, "v.srt", loose) == [[1.5, 2.25, "cut"]]
    events = "Comment: 0,0:00:00.00,0:00:01.00,,,0,0,0,,no\n"
    events += "Dialogue: 0,0:00:01.50,0:00:02.25,,,0,0,0,,{\\i1}cut\\Nit\n"
    assert read_cues(tmp_path, "v.ass", f"[V4+ Styles]\n[Events]\n{events}") == [
        [1.5, 2.25, "cut it"]
    ]


@pytest.mark.parametrize(
    ("name", "text", "invalid_times", "valid_times"),
    [
        (
            "v.vtt",
            "WEBVTT\n\n{}\ncut\n",
            "00:01,000 --> 00:02,000",
            "00:00:01.000 --> 00:00:02.000",
        ),
        ("v.srt", "1\n{}\ncut\n", "1 to 2", "00:00:01,000 --> 00:00:02,000"),
        ("v.vtt", "{}\n\n00:01.000 --> 00:02.000\ncut\n", "", "WEBVTT"),
        (
            "v.srt",
            "1\n00:00:05,000 --> 00:00:06,000\nadd\n\n2\n{}\ncut\n",
            "00:01 --> 00:02",
            "00:00:01,000 --> 00:00:02,000",
        ),
    ],
)
def test_invalid_cue_times_raise_with_working_hint(
    tmp_path, name, text, invalid_times, valid_times
):
    with pytest.raises(InputError, match=f"{name} .*{valid_times}"):
        read_cues(tmp_path, name, text.format(invalid_times))
    assert read_cues(tmp_path, name, text.format(valid_times))[0] == [1, 2, "cut"]


def test_text_outside_cues_is_reported(tmp_path, caplog):
    assert read_cues(tmp_path, "v.vtt", "WEBVTT\n\n00:01.000 --> 00:02.000\na\n\nb\n") == [
        [1, 2, "a"]
    ]
    assert "outside any cue: 'b'" in caplog.text


@pytest.mark.parametrize(
    ("video", "files", "expected_index"),
    [
        ("eggs [x].webm", ["eggs [x].de.srt", "eggs [x].en-US.srt", "eggs [x].part 2.srt"], 1),
        ("Soup [a].f137.mp4", ["Soup [a].en.vtt"], 0),
        ("SOUP.MTS", ["soup.en.forced.srt", "soup.English.sdh.srt"], 1),
        ("soup.mp4", ["soup.mp4.srt"], 0),
        ("Dr.mp4", ["Dr.Who.srt", "Dr.txt"], None),
        ("soup.mp4", ["soup.2.srt", "other/soup.srt"], None),
    ],
)
def test_subtitle_files_are_matched_to_videos_by_name(tmp_path, video, files, expected_index):
    files = [tmp_path / name for name in files]
    actual = SubtitleFiles([tmp_path / video, tmp_path / "Dr.Who.mp4"], files).find_for_video(
        tmp_path / video
    )
    assert actual == (None if expected_index is None else files[expected_index])


def test_two_non_english_subtitle_files_are_ambiguous(tmp_path):
    video, files = tmp_path / "v.mp4", [tmp_path / "v.de.srt", tmp_path / "v.fr.srt"]
    with pytest.raises(InputError, match="Keep one"):
        SubtitleFiles([video], files).find_for_video(video)
    assert SubtitleFiles([video], files[1:]).find_for_video(video) == files[1]


def test_format_srt_escapes_markup(tmp_path):
    captions = pd.DataFrame({"start": [0, 61.5], "end": [2, 63], "caption": ["a\n\nb", "<i>c"]})
    assert read_cues(tmp_path, "v.srt", format_srt(captions)) == [[0, 2, "a b"], [61.5, 63, "‹i›c"]]
