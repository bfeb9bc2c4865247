"""Files of arrays are aligned by their ids, or raise an error with the option that resolves it."""

import json
import os
import pickle
import zipfile

import h5py
import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save_file

import egokit
from egokit.benchmarks import declared
from egokit.benchmarks.matching import Embeddings
from egokit.io.arrays import read_arrays
from egokit.utils.errors import InputError

RNG = np.random.default_rng(0)
CLIPS, TEXTS = RNG.normal(size=(2, 6, 3)).astype(np.float32)


def make_benchmark(names=tuple(f"c{n}" for n in range(6)), texts="abcdef"):
    clips = {"clip_id": names, "video_id": names, "view": "ego", "text": list(texts)}
    return declared.build_same_text_ranking(pd.DataFrame(clips), name="toy")


def write_zip(content, path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("test.pkl", pickle.dumps(content, 2))


def write_safetensors(content, path):
    lists = {k: json.dumps(list(v)) for k, v in content.items() if np.ndim(v) == 1}
    save_file({k: v.copy() for k, v in content.items() if k not in lists}, path, lists)


def write_hdf5(content, path):
    with h5py.File(path, "w") as file:
        file.update({k: list(v) if np.ndim(v) == 1 else v for k, v in content.items()})


WRITERS = {
    "a.h5": write_hdf5,
    "a.npz": lambda content, path: np.savez(path, **content),
    "a.npy": lambda content, path: np.save(path, content),
    "a.pt": torch.save,
    "nested.pt": lambda content, path: torch.save({"epoch": 3, "test": content}, path),
    "a.pkl": lambda content, path: path.write_bytes(pickle.dumps(content, 5)),
    "a.zip": write_zip,
    "a.safetensors": write_safetensors,
}


def write_arrays(directory, content, filename="a.npz"):
    WRITERS[filename](content, directory / filename)
    return directory / filename


def read_ranks(benchmark, path, **options):
    return benchmark.score_file(path, **options).items["rank"].tolist()


@settings(max_examples=60)
@given(
    st.sampled_from([[f"c{n}" for n in range(6)], list("012345")]),
    st.sampled_from(["abcdef", "abcdaa"]),
    st.sampled_from([("clip_ids", "text_ids"), ("vis_ids", "txt_ids"), ("rows", "columns")]),
    st.sampled_from([("scores",), ("sim",), ("video_emb", "text_emb"), ("left", "right")]),
    st.sampled_from([list, np.array, lambda ids: np.array(ids, object), pd.Index]),
    st.sampled_from([None, "captions", "relevance"]),
    st.randoms(),
    st.sampled_from(list(WRITERS)),
)
def test_array_keys_are_correct_or_ambiguous(
    tmp_path_factory, names, texts, id_keys, keys, container, extra, random, filename
):
    benchmark = make_benchmark(names, texts)
    count = len(benchmark.candidates)
    rows, columns = random.sample(range(6), 6), random.sample(range(count), count)
    arrays = [CLIPS[rows], TEXTS[columns]]
    predictions = Embeddings(CLIPS, TEXTS[:count])
    roles = ["clip_embeddings", "text_embeddings"]
    if len(keys) == 1:
        arrays, predictions, roles = [arrays[0] @ arrays[1].T], CLIPS @ TEXTS[:count].T, ["scores"]
    ids = [container([names[n] for n in order]) for order in (rows, columns)]
    if filename in ("a.safetensors", "a.h5"):
        ids = [[str(name) for name in order] for order in ids]
    content = dict(zip([*keys, *id_keys], [*arrays, *ids], strict=True))
    extras = {"captions": [texts[n] for n in columns], "relevance": np.eye(6, count)}
    content |= {extra: extras[extra]} if extra else {}
    path = write_arrays(tmp_path_factory.mktemp("arrays"), content, filename)
    expected = benchmark.score(predictions).items["rank"].tolist()
    try:
        assert read_ranks(benchmark, path) == expected
    except InputError as error:
        has_known_keys = id_keys[0] != "rows" and keys[0] != "left" and container is not pd.Index
        assert "--column" in str(error) and (extra or not has_known_keys)
        prefix = "test." if filename == "nested.pt" else ""
        named = zip([*roles, "clip_ids", "text_ids"], content, strict=False)
        assert read_ranks(benchmark, path, columns={r: prefix + k for r, k in named}) == expected


def test_texts_without_ids_beside_shuffled_clips_are_ambiguous(tmp_path, suggested_options):
    benchmark, order = make_benchmark(), [3, 1, 0, 5, 4, 2]
    expected = benchmark.score(Embeddings(CLIPS, TEXTS)).items["rank"].tolist()
    content = {"clip_ids": [f"c{n}" for n in order], "clip_embeddings": CLIPS[order]}
    for choice, texts in enumerate((TEXTS[order], TEXTS)):
        path = write_arrays(tmp_path, content | {"text_embeddings": texts})
        options = suggested_options(
            lambda path=path: read_ranks(benchmark, path), "text ids in 'clip_ids'"
        )
        assert read_ranks(benchmark, path, columns=dict([options[choice]])) == expected


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        (
            [f"c{n}.mp4" for n in range(6)],
            "may have its clip ids in 'extra', which starts 'c0.mp4'",
        ),
        (torch.tensor([5, 4, 3, 2, 1, 0]), "may have its clip ids in 'extra'"),
        (pd.Series(list("uvwxyz")), "in a form that is not read"),
        ([("c", n) for n in range(6)], "in a form that is not read"),
        ([["c5", "c4", "c3", "c2"], ["c1", "c0"]], "in a form that is not read"),
        (["c5", "c4", "c3", "c2", "c1"], "has 5 ids in 'extra' for 6 clips"),
        ({f"c{n}": 5 - n for n in range(6)}, "in a form that is not read"),
    ],
)
def test_possible_ids_raise_until_order_is_confirmed(tmp_path, suggested_options, extra, cause):
    benchmark, scores = make_benchmark(texts="abcdaa"), CLIPS @ TEXTS[:4].T
    path = write_arrays(tmp_path, {"scores": scores, "extra": extra}, "a.pt")
    in_order = {
        role: key
        for role, key in suggested_options(lambda: read_ranks(benchmark, path), cause)
        if not key
    }
    expected = benchmark.score(scores).items["rank"].tolist()
    assert read_ranks(benchmark, path, columns=in_order) == expected


def test_logits_of_both_directions_are_scores(tmp_path, suggested_options):
    scores = CLIPS @ TEXTS.T
    path = write_arrays(tmp_path, {"logits_per_video": scores, "logits_per_text": scores.T})
    assert (
        read_ranks(make_benchmark(), path) == make_benchmark().score(scores).items["rank"].tolist()
    )
    assert np.array_equal(
        make_benchmark().read(path, columns={"scores": "logits_per_video"})[1], scores
    )


def test_unrelated_keys_are_ignored(tmp_path):
    benchmark, scores = make_benchmark(texts="abcdaa"), CLIPS @ TEXTS[:4].T
    extras = {"model": "mine", "losses": RNG.random(6), "row": np.arange(6), "texts": list("abcd")}
    expected = benchmark.score(scores).items["rank"].tolist()
    assert read_ranks(benchmark, write_arrays(tmp_path, {"scores": scores, **extras})) == expected


def test_labels_beside_choices_are_not_scored(demo, tmp_path, suggested_options):
    benchmark = demo.benchmark("egomcq")
    labels, choices = benchmark.queries.answer.to_numpy(), RNG.integers(5, size=len(benchmark))

    def read(columns=None, **content):
        return (
            benchmark.get_option_scores(
                benchmark.read(write_arrays(tmp_path, content), columns=columns)[1]
            )
            .argmax(1)
            .tolist()
        )

    assert read(labels=labels, mine=choices) == choices.tolist()
    assert read(labels=labels, mine=np.eye(5)[choices][:, None]) == choices.tolist()
    suggested_options(
        lambda: read(labels=labels[::-1], mine=choices[::-1]), "question ids in 'labels'"
    )
    backward = {"uids": benchmark.queries.question_id.tolist()[::-1], "mine": choices[::-1]}
    assert read(labels=labels[::-1], **backward) == choices.tolist()
    suggested_options(
        lambda: read(onehot=np.eye(5)[labels], epoch=3), "has the ground truth in 'onehot'"
    )
    both = {"onehot": np.eye(5)[labels], "mine": choices}
    suggested_options(lambda: read(**both), "does not show what to score")
    assert read({"prediction": "mine"}, **both) == choices.tolist()


def test_cross_view_matrix_is_aligned_by_id(demo, tmp_path):
    benchmark = demo.benchmark("charades_ego")
    scores = RNG.random((len(benchmark), len(benchmark)))
    ego, exo = (side.clip_id.tolist()[::-1] for side in benchmark.tables)
    path = write_arrays(tmp_path, {"similarity": scores[::-1, ::-1], "ego": ego, "exo": exo})
    assert np.array_equal(benchmark.read(path)[1], scores)


@pytest.mark.parametrize("name", ["ek100_mir", "youcook2_clip", "egomcq"])
def test_partial_allows_missing_texts(demo, tmp_path, name):
    benchmark = demo.benchmark(name)
    clips, texts = benchmark.clips.clip_id.tolist(), benchmark.texts.text_id.tolist()[3:]
    content = {"clip_ids": clips, "clip_embeddings": RNG.normal(size=(len(clips), 2))}
    content |= {"text_ids": texts, "text_embeddings": RNG.normal(size=(len(texts), 2))}
    with pytest.raises(InputError, match=r"lacks .* --partial"):
        benchmark.score_file(write_arrays(tmp_path, content))
    part, *_ = benchmark.read(write_arrays(tmp_path, content), partial=True)
    first = benchmark.score_file(write_arrays(tmp_path, content), partial=True).results.iloc[0]
    assert part.texts.text_id.tolist() == texts and "partial:" in first.signature
    assert "Only " in first.note
    with pytest.raises(InputError, match="unknown ids 'x'") as error:
        benchmark.score_file(
            write_arrays(tmp_path, content | {"text_ids": ["x", *texts[1:]]}), True
        )
    assert "--partial" not in str(error.value)


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_pickled_arrays_equal_numpy(tmp_path, protocol):
    arrays = [CLIPS.T, CLIPS.astype(">f8"), np.array(["é", "ab"]), np.zeros((0, 2)), np.int16(3)]
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(arrays, protocol))
    for read, written in zip(read_arrays(tmp_path / "a.pkl"), arrays, strict=True):
        assert np.array_equal(read, written) and read.dtype.kind == written.dtype.kind


@pytest.mark.parametrize("filename", ["a.pkl", "a.zip", "a.pt", "a.npy"])
def test_pickle_runs_no_code(tmp_path, filename):
    class DirectoryMaker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    path = write_arrays(tmp_path, {"sim_mat": np.eye(6), "settings": DirectoryMaker()}, filename)
    assert read_ranks(make_benchmark(), path) == [1] * 12 and not (tmp_path / "ran").exists()


@pytest.mark.slow
def test_submission_has_challenge_fields_and_same_scores(cli, demo, tmp_path):
    benchmark, out = demo.benchmark("ek100_mir"), tmp_path / "out.zip"
    vectors = Embeddings(*(RNG.normal(size=(len(side), 4)) for side in benchmark.tables))
    path = benchmark.save(vectors, tmp_path / "mine")
    cli("submission", path, "--sls", 2, 3, 4, "--out", out, "--data", demo.root.path)
    content = zipfile.ZipFile(out).read("test.pkl")
    fields = pickle.loads(content)
    matrix = fields.pop("sim_mat")
    assert matrix.shape == (len(benchmark), len(benchmark.candidates))
    assert 0 <= matrix.min() < matrix.max() <= 1
    assert fields.pop("vis_ids").tolist() == benchmark.queries.clip_id.tolist()
    assert fields.pop("txt_ids").tolist() == benchmark.candidates.text_id.tolist()
    about = {"version": "0.1", "challenge": "multi_instance_retrieval"}
    assert fields == about | {"sls_pt": 2, "sls_tl": 3, "sls_td": 4} and b"_core" not in content
    expected = benchmark.score(vectors).results.value.tolist()
    assert benchmark.score_file(out).results.value.tolist() == pytest.approx(expected, abs=1e-6)


def test_submission_needs_every_item_and_keeps_foreign_files(demo, tmp_path):
    benchmark, data = demo.benchmark("ek100_mir"), demo.root.path
    scores = torch.rand(len(benchmark), len(benchmark.candidates))
    for _ in range(2):
        out = egokit.write_submission(scores, tmp_path / "out.zip", data, sls=(0, 0, 0))
    assert np.array_equal(read_arrays(out)["sim_mat"], scores)
    before = write_arrays(tmp_path, {"mine": 1}, "a.zip").read_bytes()
    with pytest.raises(InputError, match="egokit did not write it"):
        egokit.write_submission(scores, tmp_path / "a.zip", data, sls=(0, 0, 0))
    assert (tmp_path / "a.zip").read_bytes() == before
    with pytest.raises(InputError, match="from 0 to 5"):
        egokit.write_submission(scores, out, data, sls=(0, 6, 0))
    path = write_arrays(tmp_path, {"scores": scores[:2], "clip_ids": benchmark.queries.clip_id[:2]})
    with pytest.raises(InputError, match=r"cover 2 clips.*needs all"):
        egokit.write_submission(path, out, data, sls=(0, 0, 0))
    assert egokit.score(benchmark, out).to_dict() == benchmark.score(scores).to_dict()
