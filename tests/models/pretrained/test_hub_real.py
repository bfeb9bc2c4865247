"""Published weights against their own forward passes. They download once, 5 GB in all."""

from importlib.util import find_spec

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from egokit.evaluation.registry import create_context
from egokit.models.embedding import l2_normalize
from egokit.models.pretrained.vision import VisionEncoder
from egokit.utils import hub

pytestmark = [pytest.mark.slow, pytest.mark.network]

TEXTS = ["Cut the ONION", "#C C rinses a pan in the sink"]
COLOURS = np.random.default_rng(0).integers(256, size=(8, 6, 8, 3), dtype=np.uint8)
VIDEO = COLOURS.repeat(40, 1).repeat(40, 2)
IMAGE = Image.fromarray(VIDEO[0])


def skip_without(module):
    return pytest.mark.skipif(not find_spec(module), reason=f"needs {module}")


@pytest.fixture(autouse=True)
def disable_gradients(tmp_path, monkeypatch):
    monkeypatch.setenv("EGOKIT_CACHE", str(tmp_path))
    with torch.no_grad():
        yield


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, np.asarray(expected), atol=1e-4, rtol=1e-3)


def compute_cosines(name):
    model = create_context().create_model(name, {"frames": 1})
    return (
        l2_normalize(model.embed_videos([VIDEO[:1]], "ego"))
        @ l2_normalize(model.embed_texts(TEXTS)).T
    )


def test_siglip2_matches_forward_pass_on_lower_case():
    name = "google/siglip2-base-patch16-224"
    processor = transformers.AutoProcessor.from_pretrained(name)
    lower, padding = [text.lower() for text in TEXTS], {"padding": "max_length", "max_length": 64}
    inputs = processor(text=lower, images=IMAGE, return_tensors="pt", **padding)
    output = transformers.AutoModel.from_pretrained(name)(**inputs)
    assert_close(compute_cosines(name), output.image_embeds @ output.text_embeds.T)


def test_xclip_matches_prompted_logits():
    name = "microsoft/xclip-base-patch32"
    processor = transformers.AutoProcessor.from_pretrained(name)
    inputs = processor(text=TEXTS, images=list(VIDEO), padding=True, return_tensors="pt")
    model, xclip = transformers.AutoModel.from_pretrained(name), create_context().create_model(name)
    expected = model(**inputs).logits_per_video[0] / model.logit_scale.exp()
    assert_close(xclip.score_video(VIDEO, xclip.embed_texts(TEXTS)), expected)


def test_vit_features_match_classifier_input():
    name = "google/vit-base-patch16-224"
    pixels = transformers.AutoImageProcessor.from_pretrained(name)(IMAGE, return_tensors="pt")
    model = transformers.AutoModelForImageClassification.from_pretrained(name)
    actual = torch.from_numpy(VisionEncoder(name).encode_images(VIDEO[:1]))
    assert_close(model.classifier(actual), model(**pixels).logits)


@skip_without("timm")
def test_timm_matches_forward_pass():
    import timm

    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    actual = VisionEncoder("timm/resnet18.a1_in1k").encode_images(VIDEO[:1])
    assert_close(actual, model(transform(IMAGE)[None]))


@skip_without("open_clip")
def test_open_clip_matches_forward_pass():
    import open_clip

    name = "timm/ViT-B-16-SigLIP"
    actual = compute_cosines(name)
    model, transform = open_clip.create_model_from_pretrained(f"hf-hub:{name}")
    tokens = open_clip.get_tokenizer(f"local-dir:{hub.get_model_directory(name)}")(TEXTS)
    image = model.eval().encode_image(transform(IMAGE)[None], normalize=True)
    assert_close(actual, image @ model.encode_text(tokens, normalize=True).T)


def test_vjepa2_matches_forward_pass():
    """On two frames, since its 64 take minutes on a CPU."""
    name = "facebook/vjepa2-vitl-fpc64-256"
    encoder = VisionEncoder(name)
    assert encoder.frame_count == 64
    processor = transformers.AutoVideoProcessor.from_pretrained(name)
    inputs = processor(torch.from_numpy(VIDEO[:2]).permute(0, 3, 1, 2), return_tensors="pt")
    expected = transformers.AutoModel.from_pretrained(name).get_vision_features(**inputs).mean(1)
    assert_close(encoder.encode([encoder.preprocess(VIDEO[:2])]), expected)
