import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch

import egokit
from egokit.datasets.manifests import load_manifest
from egokit.datasets.release import clean_narrations
from egokit.evaluation.predict import predict
from egokit.evaluation.registry import create_context
from egokit.io.arrays import read_arrays
from egokit.io.data_root import DataRoot
from egokit.models.egoinstructor import discovery
from egokit.models.egoinstructor.retriever import load_released_retriever
from egokit.models.egoinstructor.retriever_model import ReleasedRetriever
from egokit.utils.errors import InputError
from egokit.utils.hub import get_model_file

pytestmark = pytest.mark.network  # CLIP's tokenizer.


def create_model(directory, benchmark_name):
    context = create_context(directory)
    context.benchmark_name = benchmark_name
    return ReleasedRetriever(discovery.RETRIEVER, {}, context)


@pytest.fixture(scope="module")
def miniature(shared):
    return shared / "release-mini"


@pytest.fixture(scope="module")
def model(miniature):
    return load_released_retriever(miniature / "retrieval_checkpoint_best.pt")


def test_tokens_and_embeddings_match_the_authors(miniature, model):
    expected = json.loads((miniature / "expected/encoder.json").read_text())
    assert model.text.tokenize(expected["texts"]) == expected["token_ids"]
    assert model.embed_texts(expected["texts"]) == pytest.approx(
        np.array(expected["text_embeddings"]), abs=1e-4
    )
    for samples in (4, 32):
        actual = model.embed_clips(np.array(expected[f"clips_{samples}"], np.float32), "exo")
        assert actual == pytest.approx(np.array(expected[f"clip_embeddings_{samples}"]), abs=1e-4)


def test_ek100_similarities_match_the_authors(miniature):
    benchmark = egokit.load_benchmark("ek100_mir", miniature)
    clips, texts = predict(create_model(miniature, "ek100_mir"), benchmark).answers.normalize()
    assert clips @ texts.T == pytest.approx(
        np.load(miniature / "expected/ek100_mir_similarity.npy"), abs=1e-5
    )


@pytest.mark.slow
def test_evaluate_gives_every_expected_score(cli, miniature):
    rows = cli(
        "evaluate",
        "--model",
        miniature / "retrieval_checkpoint_best.pt",
        "--data",
        miniature,
        "--json",
    )
    expected = pd.read_csv(miniature / "expected/results.csv")
    actual = expected.merge(rows, "left", ["benchmark", "subset", "metric"])
    assert len(actual) == 29
    assert actual.value_y.tolist() == pytest.approx(expected.value.tolist(), abs=1e-6)
    assert set(rows.benchmark[rows.similarity == "dot"]) == {"egomcq", "summmcq"}


def test_embed_texts_truncates_at_the_benchmark_limit_with_a_note(miniature, model):
    egomcq_model = create_model(miniature, "egomcq")
    long, truncated = egomcq_model.embed_texts(["pan " * 90, "pan " * 75])
    assert np.array_equal(long, truncated)
    assert "77 tokens" in egomcq_model.notes[0]
    assert not np.allclose(
        *create_model(miniature, "summmcq").embed_texts(["pan " * 90, "pan " * 75])
    )
    assert model.text.tokenize(["a <|endoftext|> b"])[0].count(49407) == 1


def test_loader_interpolates_positions_and_rejects_another_checkpoint(miniature, tmp_path):
    stored = read_arrays(miniature / "retrieval_checkpoint_best.pt")["state_dict"]
    weights = {name.removeprefix("module."): torch.tensor(array) for name, array in stored.items()}
    table = weights["positional_embedding"] = weights["positional_embedding"][:77]
    torch.save({"state_dict": weights}, tmp_path / "short.pt")
    expected = torch.nn.functional.interpolate(
        table[None, None], (300, table.shape[1]), mode="bilinear"
    )
    assert torch.allclose(
        load_released_retriever(tmp_path / "short.pt").text.positions.cpu(),
        expected[0, 0],
        atol=1e-6,
    )
    del weights["ln_final.bias"]
    torch.save({"state_dict": weights}, tmp_path / "other.pt")
    with pytest.raises(InputError, match="not a checkpoint of the authors' retriever"):
        load_released_retriever(tmp_path / "other.pt")


def test_the_tokenizer_is_found_on_disk_without_a_network(miniature, model, tmp_path, monkeypatch):
    def raise_network_error(name, filename):
        raise InputError("There is no network.")

    monkeypatch.setattr(discovery, "get_model_file", raise_network_error)
    checkpoint = miniature / "retrieval_checkpoint_best.pt"
    with pytest.raises(InputError, match="egokit data fetch retriever"):
        load_released_retriever(checkpoint, DataRoot(tmp_path))
    fetched = tmp_path / "retriever" / load_manifest("retriever").files[1].path
    fetched.parent.mkdir(parents=True)
    shutil.copy(get_model_file(discovery.CLIP_TOKENIZER, "tokenizer.json"), fetched)
    actual = load_released_retriever(checkpoint, DataRoot(tmp_path))
    assert np.array_equal(actual.embed_texts(["cut it"]), model.embed_texts(["cut it"]))


def test_clean_narrations_matches_the_authors():
    texts = ["#C C takes the man's X-ray.", "#O Man X cuts it. C looks, then leaves #unsure"]
    assert clean_narrations(texts) == [
        "takes the man 's x-ray .",
        "man cuts it . looks , then leaves unsure",
    ]
