"""Tensors that are ranked on their own device give the scores of the NumPy path."""

import numpy as np
import pandas as pd
import pytest
import torch

from egokit.benchmarks import declared
from egokit.benchmarks.matching import Embeddings
from egokit.metrics import arrays
from egokit.utils.devices import get_device
from egokit.utils.errors import InputError

pytestmark = pytest.mark.gpu

BUILDERS = [
    declared.build_graded_ranking,
    declared.build_same_text_ranking,
    declared.build_paired_ranking,
]


@pytest.fixture(autouse=True)
def use_tensor_path(monkeypatch):
    """Without an accelerator, treat the CPU as one. Small blocks exercise the threads."""
    monkeypatch.setattr(arrays, "HOST_DEVICE_TYPES", ())
    monkeypatch.setattr(arrays, "BLOCK_CELLS", 1)


def make_benchmark(build):
    verbs, nouns = np.random.default_rng(0).integers(6, size=(2, 90)).tolist()
    clips = {
        "clip_id": [f"c{n}" for n in range(90)],
        "video_id": [f"v{n // 9}" for n in range(90)],
        "view": "ego",
        "text": [f"verb{verb} noun{noun}" for verb, noun in zip(verbs, nouns, strict=True)],
        "verbs": list(zip(verbs)),
        "nouns": list(zip(nouns)),
    }
    return build(pd.DataFrame(clips), name="toy")


def assert_same_scores(actual, expected):
    pd.testing.assert_frame_equal(actual.results, expected.results)
    pd.testing.assert_frame_equal(actual.items, expected.items, check_dtype=False)


@pytest.mark.parametrize("build", BUILDERS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
def test_tensor_with_ties_scores_as_array_does(build, dtype):
    benchmark = make_benchmark(build)
    shape = (len(benchmark), len(benchmark.candidates))
    matrix = np.round(5 * np.random.default_rng(1).normal(size=shape))  # Includes -0.0 and 0.0.
    tensor = torch.tensor(matrix).to(dtype).to(get_device())
    original = tensor.clone()
    assert_same_scores(benchmark.score(tensor), benchmark.score(matrix))
    assert torch.equal(tensor, original)


@pytest.mark.parametrize("build", BUILDERS)
def test_embeddings_are_multiplied_on_their_device(build):
    benchmark, rng = make_benchmark(build), np.random.default_rng(2)
    # Small integers make every product exact on every device.
    vectors = [np.float32(rng.integers(-3, 4, (len(table), 8))) for table in benchmark.tables]
    tensors = [torch.tensor(x, device=get_device(), requires_grad=True) for x in vectors]
    embeddings = Embeddings(*tensors, "dot")
    assert benchmark.get_score_rows(embeddings)["t2v"][:2].device == tensors[0].device
    assert_same_scores(benchmark.score(embeddings), benchmark.score(Embeddings(*vectors, "dot")))


def test_non_finite_tensor_error_names_position():
    benchmark = make_benchmark(declared.build_paired_ranking)
    tensor = torch.zeros(90, 90, device=get_device())
    tensor[7, 3] = torch.nan
    with pytest.raises(InputError, match="row 7, column 3"):
        benchmark.score(tensor)
