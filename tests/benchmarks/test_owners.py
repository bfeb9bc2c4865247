"""The paper's benchmarks from their dataset owners' layouts, on invented annotations."""

import json
import re
import shutil
from itertools import product
from pathlib import Path

import av
import numpy as np
import pandas as pd
import pytest
from PIL import Image

import egokit
from egokit.api.data import check_data
from egokit.benchmarks.scores import is_unofficial
from egokit.datasets.youcook2 import read_steps
from egokit.io.data_root import DataRoot
from egokit.utils.errors import InputError

COLORS = {"red": (255, 0, 0), "green": (0, 255, 0), "blue": (0, 0, 255)}
CLIP_SECONDS = 2
PAPER_ITEMS = ["ek100_mir", "egomcq", "youcook2_clip", "youcook2_video"]
OTHER_ITEMS = ["summmcq", "charades_ego", "egolearner_mcq", "egolearner_captions"]


class ColorModel:
    """Reads pixels, and matches a clip with the colour that its text names."""

    frames = 2

    def embed_videos(self, videos, view):
        return np.array([frames.mean((0, 1, 2)) for frames in videos])

    def embed_texts(self, texts):
        return np.array([[name in text for name in COLORS] for text in texts], float)


class ColorCaptioner:
    frames = 2

    def caption(self, videos, clips):
        return [f"stir the {list(COLORS)[f.mean((0, 1, 2)).argmax()]} sauce" for f in videos]


def write_video(path, color):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", 2)
        stream.cctx.width = stream.cctx.height = 16
        for _ in range(2 * CLIP_SECONDS):
            image = np.full((16, 16, 3), COLORS[color], np.uint8)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image)))
        container.mux(stream.encode())


def write_questions(path, keys, questions):
    """Each question is its `types` and the prefixes of its query's and its options' video ids."""

    def make_clip(prefix, color):
        values = f"{prefix}-{color}", 0, CLIP_SECONDS, f"#C C stirs the {color} sauce"
        return dict(zip(keys.split(), values, strict=True))

    items = [
        {
            "query": make_clip(query_prefix, color),
            "choices": {str(i): make_clip(option_prefix, name) for i, name in enumerate(COLORS)},
            "answer": index,
            "types": question_type,
        }
        for question_type, query_prefix, option_prefix in questions
        for index, color in enumerate(COLORS)
    ]
    path.write_text(json.dumps(dict(enumerate(items))))


def write_ek100(root, table):
    video_ids = ["P01_11", "P01_101", "P02_12"]
    for video_id, color, rate in zip(video_ids, COLORS, (60, 50, 60), strict=True):
        (directory := root / video_id[:3] / "rgb_frames" / video_id).mkdir(parents=True)
        for index in range(1, CLIP_SECONDS * rate + 1):
            Image.new("RGB", (16, 16), COLORS[color]).save(directory / f"frame_{index:010}.jpg")
    clips = table.assign(
        narration_id=[f"{video_id}_0" for video_id in video_ids],
        video_id=video_ids,
        start_timestamp="00:00:00.00",
        stop_timestamp="00:00:02.00",
        narration=table.text,
        verb="stir",
        verb_class=table.index,
        noun=table.color,
        all_noun_classes=[f"[{index}]" for index in table.index],
    )
    clips.to_csv(root / "EPIC_100_retrieval_test.csv", index=False)
    clips[["narration_id", "narration"]].to_csv(
        root / "EPIC_100_retrieval_test_sentence.csv", index=False
    )


@pytest.fixture(scope="module")
def owners_root(tmp_path_factory):
    """A data directory with the owners' annotations, and single-colour videos."""
    root, table = tmp_path_factory.mktemp("owners"), pd.DataFrame({"color": list(COLORS)})
    table["text"] = "stir the " + table.color + " sauce"
    layouts = [
        "full_scale/ego4d-{}",
        "raw_videos/validation/226/youcook-{}",
        "videos/learner-{}",
        "videos/teacher-{}",
        "CharadesEgo_v1_480/{}EGO",
        "CharadesEgo_v1_480/{}",
    ]
    for layout in layouts:
        for color in COLORS:
            write_video(root / f"{layout.format(color)}.mp4", color)
    write_ek100(root, table)
    keys = "video_uid clip_start clip_end clip_text"
    write_questions(root / "egomcq.json", keys, [(1, "ego4d", "ego4d"), (2, "ego4d", "ego4d")])
    write_questions(root / "summarymcq_full.json", keys, [(3, "ego4d", "ego4d")])
    write_questions(
        root / "association_val_hard.json",
        "video_uid start_sec end_sec narration_en",
        [(1, "learner", "teacher"), (2, "teacher", "learner")],
    )
    steps = table.assign(end=CLIP_SECONDS, start=0, task=226, video_id="youcook-" + table.color)
    steps.drop(columns="color").to_csv(root / "validation_youcook.csv", index=False)
    ids = [*table.color, *(table.color + "EGO")[::-1], "unpaired"]
    charades = pd.DataFrame({"id": ids, "script": "A person stirs.", "length": CLIP_SECONDS})
    charades.to_csv(root / "CharadesEgo_v1_test.csv", index=False)
    lines = ["video_uid,annotation_id,subset,view,scene,start_sec,end_sec,narration_en,other"]
    for color, text in table.to_numpy():
        lines += [
            f"learner-{color},a{color},val,ego,kitchen,0,2,{text},a bare\rcarriage return",
            f"teacher-{color},b{color},val,exo,kitchen,0,2,{text},",
            f"absent,c{color},test,ego,lab,0,2,,",
        ]
    (root / "fine_annotation_trainvaltest_en.csv").write_text("\n".join(lines), newline="")
    return root


@pytest.mark.parametrize(
    "name", [*PAPER_ITEMS, *OTHER_ITEMS[:-1], pytest.param(OTHER_ITEMS[-1], marks=pytest.mark.slow)]
)
def test_pixel_model_scores_perfectly_from_the_owners_layout(owners_root, name):
    benchmark = egokit.load_benchmark(name, owners_root)
    is_captioning = benchmark.needs == "captions"
    results = egokit.evaluate(
        ColorCaptioner() if is_captioning else ColorModel(), benchmark
    ).results
    assert results.query(
        "metric in ['R@1', 'accuracy', 'mAP', 'ROUGE-L']"
    ).value.min() == pytest.approx(1)


@pytest.mark.parametrize("name", PAPER_ITEMS + OTHER_ITEMS)
def test_title_says_when_the_items_are_not_the_papers(owners_root, name):
    benchmark = egokit.load_benchmark(name, owners_root)
    assert (
        ("not the paper's" in benchmark.title) == bool(benchmark.variant) == (name in OTHER_ITEMS)
    )


def test_authors_file_takes_precedence(owners_root, demo, tmp_path):
    for path in [*owners_root.glob("*.*"), *demo.root.path.glob("*.*")]:
        shutil.copy(path, tmp_path)
    for name in PAPER_ITEMS + OTHER_ITEMS:
        assert egokit.load_benchmark(name, tmp_path).data_hash == demo.benchmark(name).data_hash


def test_check_data_accepts_the_owners_annotations(owners_root):
    report = check_data("summmcq", owners_root, annotations_only=True)
    assert report.ok.all() and "replaced by summarymcq_full.json" in report.state[0]


def test_prediction_file_needs_ids_if_the_row_order_is_unknown(owners_root, tmp_path):
    ids = egokit.load_benchmark("youcook2_clip", owners_root).clips.clip_id.tolist()
    np.save(tmp_path / "scores.npy", np.eye(3))
    with pytest.raises(InputError, match="ids"):
        egokit.score("youcook2_clip", tmp_path / "scores.npy", owners_root)
    np.savez(tmp_path / "scores.npz", scores=np.eye(3)[::-1], clip_ids=ids[::-1], text_ids=ids)
    assert egokit.score("youcook2_clip", tmp_path / "scores.npz", owners_root).results.value[0] == 1


@pytest.mark.parametrize(
    ("name", "count", "mean_seconds"),
    [("youcook2_clip", 3350, 19.67), ("youcook2_video", 436, 212.37)],
)
def test_real_youcook2_file_has_the_papers_items(shared, name, count, mean_seconds):
    benchmark = egokit.load_benchmark(name, shared / "youcook2")
    assert benchmark.official and len(benchmark) == count
    assert benchmark.clips.eval("end - start").mean() == pytest.approx(mean_seconds, abs=0.01)


def test_real_youcook2_clip_ids_match_the_datasets_step_ids(shared):
    clips = egokit.load_benchmark("youcook2_clip", shared / "youcook2").clips
    steps = read_steps(DataRoot(shared / "youcook2")).set_index("clip_id").loc[clips.clip_id]
    assert np.array_equal(steps[["start", "end"]], clips[["start", "end"]])


def test_real_charades_ego_file_has_no_published_figure_beside_it(shared):
    benchmark = egokit.load_benchmark("charades_ego", shared / "charades-ego")
    scores = benchmark.score(np.eye(846))
    assert "items:CharadesEgo-test" in scores.results.signature[0] and scores.results.value[0] == 1
    assert "text" not in benchmark.clips and not benchmark.official
    assert is_unofficial(scores.results).all()


def test_manual_example_builds_a_benchmark_from_ego_exo4d_keysteps(tmp_path, monkeypatch):
    manual = (Path(__file__).parents[2] / "docs/data.md").read_text()
    code, study = re.search(r"```py\n(.*?)```.*?```yaml\n(.*?)```", manual, re.DOTALL).groups()
    step = {"start_time": 0, "end_time": CLIP_SECONDS, "step_name": "Stir the sauce"}
    takes = {f"uid-{color}": {"take_name": color, "segments": [step]} for color in COLORS}
    (tmp_path / "annotations").mkdir()
    (tmp_path / "annotations/keystep_val.json").write_text(json.dumps({"annotations": takes}))
    for color, camera in product(COLORS, ["aria02_214-1", "cam01"]):
        write_video(tmp_path / f"takes/{color}/frame_aligned_videos/{camera}.mp4", color)
    (tmp_path / "study.yaml").write_text(study)
    monkeypatch.chdir(tmp_path)
    exec(code, {})
    results = egokit.evaluate(ColorModel(), "keysteps", study="study.yaml").results
    assert results.query("metric == 'R@1'").value.tolist() == [1, 1]
