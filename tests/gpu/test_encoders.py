"""Pretrained encoders on the default device, against plain float32 forward passes on the CPU."""

import av
import numpy as np
import pytest
import torch
import transformers

import egokit
from egokit.evaluation.registry import create_context
from egokit.models.pretrained import base
from egokit.utils.devices import get_device

pytestmark = pytest.mark.gpu

SIZES = {"hidden_size": 48, "intermediate_size": 48, "num_hidden_layers": 2}


@pytest.fixture
def siglip(tmp_path, monkeypatch):
    monkeypatch.setenv("EGOKIT_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("EGOKIT_PRECISION", raising=False)
    torch.manual_seed(0)
    config = transformers.SiglipConfig(text_config=SIZES, vision_config=SIZES | {"image_size": 64})
    transformers.SiglipModel(config).save_pretrained(tmp_path / "model")
    processor = transformers.SiglipImageProcessor(size={"height": 64, "width": 64})
    processor.save_pretrained(tmp_path / "model")
    return str(tmp_path / "model")


def write_video(path, seconds):
    """Write two distinct frames per second, and return each second's center frame as decoded."""
    images = np.random.default_rng(0).integers(256, size=(2 * seconds, 3, 4, 3), dtype=np.uint8)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", 2, width=160, height=120, options={"g": "5"})
        for index, image in enumerate(images.repeat(40, 1).repeat(40, 2)):
            frame = av.VideoFrame.from_ndarray(image)
            frame.pts = index
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    with av.open(str(path)) as container:
        return [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)][1::2]


def encode_on_cpu(name, images):
    pixels = transformers.AutoImageProcessor.from_pretrained(name)(images, return_tensors="pt")
    with torch.no_grad():
        output = transformers.AutoModel.from_pretrained(name).get_image_features(**pixels)
    return output.pooler_output


@pytest.mark.parametrize("precision", ["auto", "float32", "bfloat16"])
def test_extract_matches_float32_forward_pass(siglip, tmp_path, precision):
    images = write_video(tmp_path / "v.mp4", 30)
    egokit.extract(tmp_path / "v.mp4", tmp_path / "out", siglip, precision=precision)
    actual = torch.from_numpy(np.load(tmp_path / "out/v.npy")).float()
    cosines = torch.cosine_similarity(actual[:, None], encode_on_cpu(siglip, images), dim=2)
    assert cosines.diag().min() >= 0.999
    assert cosines.argmax(1).tolist() == list(range(30))


def test_frames_are_preprocessed_on_cuda_device(siglip):
    network = create_context().create_model(siglip).network
    pixels = network.preprocess([np.zeros((48, 80, 3), np.uint8)])["pixel_values"]
    assert pixels.device.type == ("cuda" if get_device().type == "cuda" else "cpu")


@pytest.mark.parametrize(("min_cosine", "expected"), [(0.999, "bfloat16"), (1 - 1e-8, "float32")])
def test_auto_precision_requires_agreement_with_float32(siglip, monkeypatch, min_cosine, expected):
    monkeypatch.setattr(base, "resolve_precision", lambda setting, default: "bfloat16")
    monkeypatch.setattr(base, "MIN_COSINE", min_cosine)
    assert create_context().create_model(siglip).precision == expected
    assert create_context().create_model(siglip, {"precision": "bfloat16"}).precision == "bfloat16"
