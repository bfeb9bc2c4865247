import csv
import io
import re
import subprocess
import sys

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from egokit.benchmarks.readers.captions import read_ground_truth
from egokit.datasets.clips import read_clips
from egokit.datasets.manifests import open_data_root
from egokit.io.tables import parse_integers, parse_seconds
from egokit.io.text import parse_yaml
from egokit.utils.errors import InputError, MissingDataError

CLEAN = 'clip_id,video_id,start,end,text\n007,v1,1.5,62.25,"cut, then stir"\n8,v1,0,3,NA\n'
VARIANTS = {
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "semicolons and decimal commas": "clip_id;video_id;start;end;text\n"
    "007;v1;1,5;62,25;cut, then stir\n8;v1;0;3;NA",
    "tabs and other names": "ID\tVideo\tStart Time\tEND\tCaption\n"
    "007\tv1\t1.5\t62.25\tcut, then stir\n8\tv1\t0\t3\tNA",
    "title and blank rows": "My clips, 2026\n\n" + CLEAN.replace("\n8", "\n,,,,\n\n8") + "\n\n",
    "clock times": CLEAN.replace("1.5,62.25", "00:00:01.5,1:02.25"),
    "no-break spaces": CLEAN.replace(" ", "\xa0"),
    "a bare carriage return in a cell": CLEAN.replace("cut, then", "cut,\rthen"),
    "padding": CLEAN.replace(",v1", ", v1 ").replace("\n", ",,\n"),
}


def read(tmp_path, text, name="clips.csv"):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_clips(tmp_path / name)


@pytest.mark.parametrize("form", VARIANTS)
def test_csv_variants_equal_the_clean_table(tmp_path, form):
    clean = read(tmp_path, CLEAN)
    assert clean.to_numpy().tolist() == [
        ["007", "v1", 1.5, 62.25, "cut, then stir", "ego"],
        ["8", "v1", 0, 3, "NA", "ego"],
    ]
    pd.testing.assert_frame_equal(read(tmp_path, VARIANTS[form]), clean)


def test_json_lines_and_parquet_equal_csv(tmp_path):
    clean = read(tmp_path, CLEAN)
    clean.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    clean.to_parquet(tmp_path / "a.parquet")
    for name in ("a.jsonl", "a.parquet"):
        pd.testing.assert_frame_equal(read_clips(tmp_path / name), clean)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace('"', ""), "line 2: 6 fields under a header of 5"),
        (CLEAN.replace(",3,NA", ""), "line 3: 3 fields"),
        (CLEAN.replace("62.25", "soon"), "line 2: end 'soon' is not a time"),
        (CLEAN.replace("62.25", '"1,234"'), "decimal or a thousands comma"),
        (CLEAN.replace("62.25", "1"), "line 2: end '1' is before the start"),
        (CLEAN.replace("\n8,", "\n007,"), "line 3: clip_id '007' is repeated"),
        ("name,label\na,b\n", "needs a header with any of clip_id"),
        (CLEAN.replace("1.5", "-0:30"), "line 2: start '-0:30' is negative"),
        (CLEAN.replace("62.25", "2:-30"), "line 2: end '2:-30' is not a time"),
        (CLEAN.replace("cut", "côte").encode("cp1252"), "not UTF-8"),
        ("clip_id,split\na,holdout\n", "'holdout' is not train, val or test"),
        ("clip_id,text\n", "has no rows"),
    ],
)
def test_invalid_table_raises_with_the_cause(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, text)


@given(
    st.lists(st.text('ab ,;"\t\n=é\u2028', max_size=9), min_size=1, max_size=4),
    st.sampled_from(",;\t"),
)
def test_captions_round_trip_through_csv(tmp_path_factory, texts, separator):
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=separator).writerows([("clip_id", "caption"), *enumerate(texts)])
    path = tmp_path_factory.mktemp("csv") / "captions.csv"
    path.write_bytes(buffer.getvalue().encode())
    assert [text.strip() for text in read_ground_truth(path).text] == [
        text.strip() for text in texts
    ]


def test_size_limit_is_checked_before_reading(tmp_path, monkeypatch):
    monkeypatch.setattr("egokit.io.text.MAX_TEXT_BYTES", 10)
    with pytest.raises(InputError, match="over the limit"):
        read(tmp_path, CLEAN)


def test_data_root_searches_recursively(tmp_path):
    for name, text in {
        "a/x.csv": "1",
        "b/x.csv": "1",
        "a/y.csv": "1",
        "b/y.csv": "2",
        "f/f/z": "",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "a/loop").symlink_to(tmp_path)
    root = open_data_root(tmp_path)
    assert root.find("x.csv") == tmp_path / "a/x.csv"
    assert root.find("b/y.csv") == tmp_path / "b/y.csv"
    assert root.find("f") == tmp_path / "f"
    with pytest.raises(InputError, match=r"a/y\.csv and .*b/y\.csv"):
        root.find("y.csv")
    with pytest.raises(MissingDataError, match="egokit data fetch youcook2_clip --data"):
        root.find("youcook_validation_clip.json")


@given(
    st.lists(st.tuples(st.integers(0, 10**7), st.integers(0, 10**6)), min_size=1, max_size=4),
    st.sampled_from(",;\t"),
    st.sampled_from(".,"),
    st.booleans(),
    st.sampled_from([str.lower, str.upper, str.title]),
    st.sampled_from(["", "\ufeff", "My clips\r\n\r\n"]),
)
def test_times_round_trip_through_csv_variants(
    tmp_path_factory, spans, separator, point, clock, case, top
):
    def format_time(hundredths):
        minutes, rest = divmod(hundredths, 6000)
        text = f"{minutes // 60}:{minutes % 60:02}:{rest / 100:05.2f}"
        return (text if clock else f"{hundredths / 100:.2f}").replace(".", point)

    rows = [
        (n, format_time(start), format_time(start + length))
        for n, (start, length) in enumerate(spans)
    ]
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=separator).writerows(
        [map(case, ("clip_id", "start", "end")), (), *rows]
    )
    clips = read(tmp_path_factory.mktemp("csv"), top + buffer.getvalue())
    assert (100 * clips[["start", "end"]]).round().to_numpy().tolist() == [
        [start, start + length] for start, length in spans
    ]


def test_parse_yaml_rejects_code_duplicates_and_alias_bombs(tmp_path):
    layers = [f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 10)}]" for n in range(9)]
    for text, message in {
        f"!!python/object/apply:os.mkdir ['{tmp_path}/ran']": "not valid YAML",
        "seeds: [0]\nseeds: [1]": "repeats 'seeds'",
        "\n".join(["a0: &a0 x", *layers]): "over 1,000,000 values",
    }.items():
        with pytest.raises(InputError, match=message):
            parse_yaml(text, "study.yaml")
    assert not (tmp_path / "ran").exists()


def test_parse_integers_accepts_spreadsheet_formats():
    assert parse_integers(pd.Series(["3", "3.0", "3,0", "3E+00"]), "f").tolist() == [3] * 4
    for invalid in ("1.5", "1,000", "-1", "inf", ""):
        with pytest.raises(InputError, match=f"line 1: rank '{invalid}' is not a whole number"):
            parse_integers(pd.Series(["1", invalid], name="rank"), "f")


def test_parse_seconds_applies_the_sign_to_the_entire_time():
    times = pd.Series(["-0:30", "-1:30", "-0", "1:00:01"])
    assert parse_seconds(times, "f").tolist() == [-30, -90, 0, 3601]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs an enforced RLIMIT_AS")
@pytest.mark.parametrize(
    ("size", "message"), [(8 << 30, "over the limit"), (900 << 20, "available memory")]
)
def test_large_json_under_a_memory_cap_raises_input_error(tmp_path, size, message):
    with (tmp_path / "large.json").open("wb") as file:
        file.truncate(size)
    program = (
        "import pathlib, resource; from egokit.io.text import read_json;"
        "resource.setrlimit(resource.RLIMIT_AS, (1 << 29, 1 << 29));"
        "read_json(pathlib.Path('large.json'))"
    )
    result = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True)
    assert re.search(f"InputError: large.json .*{message}", result.stderr.decode())
