import shutil
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import av
import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from PIL import Image

import egokit
from egokit.datasets.clips import read_clips
from egokit.evaluation.registry import create_context
from egokit.io.video import Videos, open_video
from egokit.models import extraction
from egokit.models.pretrained import hub_encoder
from egokit.utils import storage
from egokit.utils.errors import InputError


def create_encoder(name):
    return extraction.create_video_encoder(create_context(), name)


@pytest.mark.slow
@pytest.mark.network
@pytest.mark.parametrize("name", ["google/siglip-base-patch16-224", "microsoft/xclip-base-patch32"])
def test_extracted_features_match_model_forward_pass(shared, name):
    path, encoder = shared / "videos/captaincook_1.mp4", create_encoder(name)
    actual = encoder.extract_rows(open_video(path), np.array([2]))
    with av.open(str(path)) as container:
        frames = list(container.decode(video=0))
    times = 2 + np.arange(8) / 8 if "xclip" in name else [2.5]
    images = [[f for f in frames if f.time <= time][-1].to_image() for time in times]
    pixels = transformers.AutoImageProcessor.from_pretrained(name)(images, return_tensors="pt")
    model = transformers.AutoModel.from_pretrained(name)
    with torch.no_grad():
        expected = (model.get_video_features if "xclip" in name else model.get_image_features)(
            **pixels
        )
    assert torch.cosine_similarity(torch.tensor(actual), expected.pooler_output).item() > 0.999


def test_extract_continues_after_failure_and_resumes(write_video, tiny_clip, tmp_path, encoded):
    for name in ("-dash.mp4", "crème brûlée.v2.MOV", "z.webm.mkv"):
        write_video(tmp_path / "in" / name, range(0, 3000, 100))
    (tmp_path / "in/bad.mp4").write_text("not a video")
    with pytest.raises(InputError, match=r"(?s)1 failed.*bad\.mp4"):
        egokit.extract(tmp_path / "in", out := tmp_path / "out", tiny_clip)
    encoded.clear()
    assert [np.load(path).shape for path in out.glob("*.npy")] == [(3, 8)] * 3
    for name in ("bad.mp4", "-dash.mp4"):
        write_video(tmp_path / "in" / name, range(0, 2000, 100))
    assert egokit.extract(tmp_path / "in", out).encoder == tiny_clip
    assert encoded == [("-dash", [0, 1]), ("bad", [0, 1])]
    other_model = shutil.copytree(tiny_clip, tmp_path / "model")
    (other_model / "README.md").write_text("Another revision.")
    with pytest.raises(InputError, match="Use another directory"):
        egokit.extract(tmp_path / "in", out, other_model)


def test_only_sampled_seconds_are_encoded_and_cached(write_video, tiny_clip, tmp_path, encoded):
    write_video(tmp_path / "videos/v.mp4", range(0, 60_000, 500))
    (tmp_path / "clips.csv").write_text(
        "clip_id,video_id,start,end,text\na,v,1.5,3.5,cut the egg\nb,v,40,57,rinse the pan\n"
    )
    features = egokit.extract(
        tmp_path / "videos", tmp_path / "out", tiny_clip, tmp_path / "clips.csv"
    )
    assert encoded == [("v", [1, 2, 3]), ("v", list(range(40, 57)))]
    assert features.sample(read_clips(tmp_path / "clips.csv")).shape == (2, 4, 8)
    (study := tmp_path / "s.yaml").write_text(
        "clips: {c: {table: clips.csv}}\nbenchmarks: {b: {kind: ranking, clips: c}}"
    )
    first, second = (egokit.evaluate(tiny_clip, study=str(study)).results for _ in range(2))
    assert encoded[2:] == [("v", [1, 2, 42, 46, 50, 54])] and first.equals(second)


@pytest.mark.slow
def test_memory_is_independent_of_video_duration(write_video, tiny_clip, tmp_path, monkeypatch):
    encoder, peaks = create_encoder(tiny_clip), []
    monkeypatch.setattr(hub_encoder, "count_cpus", lambda: 1)
    for seconds in (40, 40, 600):
        video = open_video(
            write_video(
                tmp_path / f"{seconds}.mp4", range(0, 1000 * seconds, 1000), size=(160, 120)
            )
        )
        tracemalloc.start()
        encoder.extract_rows(video, np.arange(seconds))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < peaks[1] + 1e6  # Its frames alone would take 35 MB.


def test_failed_reextraction_keeps_previous_features(write_video, tiny_clip, tmp_path):
    video = write_video(tmp_path / "in/v.mp4", range(0, 2000, 100))
    egokit.extract(video.parent, tmp_path / "out", tiny_clip)
    before = (tmp_path / "out/v.npy").read_bytes()
    video.write_bytes(video.read_bytes()[:200])
    with pytest.raises(InputError, match="1 failed"):
        egokit.extract(video.parent, tmp_path / "out")
    assert (tmp_path / "out/v.npy").read_bytes() == before


def test_concurrent_writers_encode_each_video_once(write_video, tiny_clip, tmp_path, encoded):
    for n in range(6):
        write_video(tmp_path / f"in/{n}.mp4", range(0, 2000, 100))
    encoders = [create_encoder(tiny_clip) for _ in range(2)]
    assert all(encoder.network for encoder in encoders)
    with ThreadPoolExecutor(2) as pool:
        videos = Videos(tmp_path / "in")
        failures = list(
            pool.map(lambda e: extraction.extract_videos(e, videos, tmp_path / "out"), encoders)
        )
    assert failures == [{}, {}] and sorted(name for name, _ in encoded) == list("012345")


@pytest.mark.parametrize("content", ['{"version": 1, "mine": true}', "[1]", "notes"])
def test_foreign_metadata_file_is_not_replaced(write_video, tiny_clip, tmp_path, content):
    video, record = write_video(tmp_path / "in/v.mp4", [0, 100]), tmp_path / "features.json"
    record.write_text(content)
    with pytest.raises(InputError, match=r"features\.json was not written by egokit.*Move it"):
        egokit.extract(video, tmp_path, tiny_clip)
    assert record.rename(tmp_path / "mine.json").read_text() == content
    assert egokit.extract(video, tmp_path, tiny_clip).feature_dim == 8


@pytest.mark.parametrize("name", ["ours", "new"])
def test_user_array_is_not_replaced(write_video, tiny_clip, tmp_path, name):
    egokit.extract(
        write_video(tmp_path / "in/ours.mp4", [0, 100]), out := tmp_path / "out", tiny_clip
    )
    np.save(out / f"{name}.npy", [1, 2])
    write_video(tmp_path / f"in/{name}.mp4", range(0, 3000, 100))
    with pytest.raises(
        InputError, match=f"{name}.npy was modified or not written by egokit.*Move it"
    ):
        egokit.extract(tmp_path / "in", out)
    assert np.load((out / f"{name}.npy").rename(tmp_path / "mine.npy")).tolist() == [1, 2]
    egokit.extract(tmp_path / "in", out)
    assert np.load(out / f"{name}.npy").shape == (3, 8)


def test_video_with_same_name_cannot_replace_features(write_video, tiny_clip, tmp_path):
    salad = write_video(tmp_path / "in/salad/cam01.mp4", range(0, 2000, 100))
    bread = write_video(tmp_path / "in/bread/cam01.mp4", range(0, 3000, 100))
    egokit.extract(salad.parent, out := tmp_path / "out", tiny_clip)
    with pytest.raises(InputError, match=r"features of .*salad.*a directory that contains both"):
        egokit.extract(bread.parent, out)
    egokit.extract(tmp_path / "in", out)
    assert [len(np.load(out / f"{n}cam01.npy")) for n in ("", "salad/", "bread/")] == [2, 2, 3]


@pytest.mark.parametrize("name", ["../up", "/tmp/absolute", ".sources/a", "a//b"])
def test_clip_id_cannot_escape_output_directory(write_video, tiny_clip, tmp_path, name):
    (table := tmp_path / "clips.csv").write_text(f"clip_id,video_id\n{name},v\n")
    with pytest.raises(InputError, match="cannot be a file name"):
        egokit.extract(
            write_video(tmp_path / "v.mp4", [0, 100]), tmp_path / "out", tiny_clip, table
        )


def test_truncated_feature_file_is_extracted_again(write_video, tiny_clip, tmp_path):
    egokit.extract(video := write_video(tmp_path / "v.mp4", [0, 100]), tmp_path / "out", tiny_clip)
    content = (path := tmp_path / "out/v.npy").read_bytes()
    path.write_bytes(content[:-3])
    egokit.extract(video, tmp_path / "out")
    assert path.read_bytes() == content


def test_cached_features_are_rebuilt_when_damaged_or_stale(
    write_video, tiny_clip, tmp_path, monkeypatch
):
    def extract_sampled(cache="warm"):
        monkeypatch.setenv("EGOKIT_CACHE", str(tmp_path / cache))
        return extraction.extract_sampled(
            create_encoder(model), Videos(tmp_path / "in"), clips, 4, False
        )

    model = shutil.copytree(tiny_clip, tmp_path / "model")
    video = write_video(tmp_path / "in/v.mp4", range(0, 4000, 100))
    clips = pd.DataFrame({"clip_id": ["a"], "video_id": ["v"], "start": [0.0], "end": [3.0]})
    first = extract_sampled().sample(clips)
    for name in ("v.npy", "features.json", ".sources/v"):
        content = (path := extract_sampled().path / name).read_bytes()
        for damaged in (b"", b"\xff\xfe", content[:128] + bytes(len(content[128:]))):
            path.write_bytes(damaged)
            assert np.array_equal(extract_sampled().sample(clips), first)
    write_video(video, range(0, 4000, 50))
    second = extract_sampled().sample(clips)
    assert not np.array_equal(second, first)
    assert np.array_equal(second, extract_sampled("cold").sample(clips))
    weights = transformers.AutoModel.from_pretrained(tiny_clip)
    weights.visual_projection.weight.data *= -1
    weights.save_pretrained(model)
    assert np.array_equal(extract_sampled().sample(clips), -second)
    video.unlink()
    assert not extract_sampled().find_available(clips).any()


@pytest.mark.slow
def test_hdr_features_without_tone_mapping_are_stale(shared, tiny_clip, tmp_path, encoded):
    videos = shared / "cases/hdr/videos"
    egokit.extract(videos, tmp_path, tiny_clip)
    for video in videos.iterdir():
        (tmp_path / ".sources" / video.stem).write_text(storage.hash_contents([video]))
    egokit.extract(videos, tmp_path)
    assert [name for name, _ in encoded[3:]] == ["hlg", "pq"]


@pytest.mark.parametrize(("suffix", "thread_count"), [("mp4", 1), ("mp4", 4), ("avi", 4)])
def test_parallel_decoding_preserves_row_order(
    write_video, tiny_clip, tmp_path, monkeypatch, suffix, thread_count
):
    """An AVI file with B-frames is one segment, which is read in several chunks."""
    monkeypatch.setattr(hub_encoder, "count_cpus", lambda: thread_count)
    monkeypatch.setattr(hub_encoder, "MAX_CHUNK_FRAMES", 3)
    video = open_video(write_video(tmp_path / f"v.{suffix}", range(0, 39_000, 500)))
    seconds, encoder = np.arange(video.second_count), create_encoder(tiny_clip)
    actual = encoder.extract_rows(video, seconds)
    expected = encoder.network.encode_images(video.read_frames(seconds + 0.5))
    assert len(np.unique(expected, axis=0)) > 30
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_interrupted_extraction_releases_its_locks(write_video, tiny_clip, tmp_path, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    for name in "abc":
        write_video(tmp_path / f"in/{name}.mp4", [0, 100])
    with monkeypatch.context() as patch:
        patch.setattr(hub_encoder.HubEncoder, "_encode_request", interrupt)
        with pytest.raises(KeyboardInterrupt) as interruption:
            egokit.extract(tmp_path / "in", tmp_path / "out", tiny_clip)
    assert interruption.traceback  # Keeps the frames alive, as a notebook does.
    for name in "abc":
        with extraction.FeatureDirectory(tmp_path / "out").lock(name, wait=False):
            pass


def test_explicit_precision_replaces_features_and_auto_accepts_either(
    write_video, tiny_clip, tmp_path, encoded
):
    video, counts = write_video(tmp_path / "v.mp4", [0, 100]), []
    for precision in ("float32", "bfloat16", "auto", "float32"):
        egokit.extract(video, tmp_path / "out", tiny_clip, precision=precision)
        counts.append(len(encoded))
    assert counts == [1, 2, 2, 3]


def test_extract_reads_frame_directory_only_at_stated_rate(tiny_clip, tmp_path):
    (frames := tmp_path / "in/soup").mkdir(parents=True)
    for number in range(6):
        Image.new("RGB", (8, 8)).save(frames / f"img_{number}.jpg")
    with pytest.raises(InputError, match=r"no videos.*--frames-per-second.*'soup'"):
        egokit.extract(tmp_path / "in", tmp_path / "out", tiny_clip)
    egokit.extract(tmp_path / "in", tmp_path / "out", tiny_clip, frames_per_second=2)
    assert len(np.load(tmp_path / "out/soup.npy")) == 3


def test_extract_accepts_name_with_leading_dots(write_video, tiny_clip, tmp_path):
    write_video(tmp_path / "in/...and then [x1].mp4", [0, 100])
    features = egokit.extract(tmp_path / "in", tmp_path / "out", tiny_clip)
    clips = pd.DataFrame({"clip_id": "a", "video_id": ["...and then [x1]"], "start": 0, "end": 0.1})
    assert features.sample(clips).shape == (1, 4, 8)


def test_extract_rejects_model_without_features(write_video, tmp_path):
    with pytest.raises(InputError, match="ridge is not a video encoder"):
        egokit.extract(write_video(tmp_path / "v.mp4", [0, 100]), tmp_path / "out", "ridge")


@pytest.mark.slow
def test_extract_command_skips_camera_proxies(cli, shared, tmp_path):
    checkpoint = shared / "released-models/encoders/InternVideo-MM-L-14.ckpt"
    videos = shared / "cases/camera-proxies/videos"
    stderr = cli("extract", videos, "--out", tmp_path, "--model", checkpoint).stderr
    assert sorted(path.stem for path in tmp_path.glob("*.npy")) == ["GX010007", "GX020007"]
    assert "camera proxy files" in stderr and "GL010007.LRV" in stderr


@pytest.mark.slow
def test_torchrun_ranks_write_same_features_as_one_process(write_video, tiny_clip, tmp_path):
    for index in range(4):
        write_video(tmp_path / f"in/{index}.mp4", range(0, 1000 * (index + 1), 100))
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = ["-m", "egokit", "extract", "in", "--out=two", f"--model={tiny_clip}"]
    result = subprocess.run(launcher + command, cwd=tmp_path, capture_output=True, text=True)
    assert result.stdout.splitlines() == ["two"], result.stderr
    egokit.extract(tmp_path / "in", tmp_path / "one", tiny_clip)
    for index in range(4):
        one, two = (np.load(tmp_path / f"{name}/{index}.npy") for name in ("one", "two"))
        np.testing.assert_allclose(two, one, atol=1e-3)
