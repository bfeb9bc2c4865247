"""Each family of pretrained models against its own forward pass, with tiny random weights.

No test needs the network.
"""

import json
import string
from importlib.util import find_spec

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from egokit.evaluation.registry import create_context
from egokit.models.embedding import l2_normalize
from egokit.models.encoders import HubText
from egokit.models.pretrained.sentence import SentenceModel
from egokit.models.pretrained.vision import VisionEncoder
from egokit.utils import hub
from egokit.utils.errors import InputError

TEXTS = ["cut the egg", "Rinse the PAN", "open a jar of egg"]
WORDS = "cut rinse open the a of egg pan jar http : // . jpg user assistant".split()
SMALL = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
VISION = SMALL | {"image_size": 32, "patch_size": 8}
TOKENS = {"pad_token_id": 0, "bos_token_id": None, "eos_token_id": 1, "vocab_size": 32}
CHAT = (
    "{% for message in messages %}{{ message.role }} {% for part in message.content %}"
    "{% if part.type == 'text' %}{{ part.text }} {% else %}PLACEHOLDER {% endif %}"
    "{% endfor %}{% endfor %}{% if add_generation_prompt %}assistant{% endif %}"
)


def skip_without(*modules):
    absent = [module for module in modules if not find_spec(module)]
    return pytest.mark.skipif(bool(absent), reason=f"needs {' and '.join(absent)}")


@pytest.fixture
def directory(tmp_path, monkeypatch):
    monkeypatch.setenv("EGOKIT_DEVICE", "cpu")
    monkeypatch.setenv("EGOKIT_CACHE", str(tmp_path / "cache"))
    torch.manual_seed(0)
    (tmp_path / "model").mkdir()
    with torch.no_grad():
        yield tmp_path / "model"


def make_videos(frames):
    """Return three clips of two shapes. Each frame has its own colour, besides the noise."""
    rng = np.random.default_rng(0)
    shapes = [(40, 56), (56, 40), (40, 56)]
    colours = rng.integers(200, size=(3, frames, 1, 1, 3))
    return [
        (colour + rng.integers(56, size=(frames, *shape, 3))).astype(np.uint8)
        for colour, shape in zip(colours, shapes, strict=True)
    ]


def make_tokenizer(*special, ends=True, **named):
    names = ["<pad>", "<end>", "<unk>", *special, *named.values(), *WORDS]
    words = Tokenizer(models.WordLevel({name: n for n, name in enumerate(names)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    words.add_special_tokens(list(special))
    if ends:
        words.post_processor = processors.TemplateProcessing("$A <end>", None, [("<end>", 1)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words,
        pad_token="<pad>",
        eos_token="<end>",
        unk_token="<unk>",
        extra_special_tokens=named,
    )


def save_model(directory, model, *others):
    """Save the model with weights large enough that every layer affects the output."""
    for weight in model.parameters():
        weight += 0.2 * torch.randn_like(weight)
    for part in (model, *others):
        part.save_pretrained(directory)
    return model.eval()


def delete_weights(directory, prefix):
    weights = load_file(directory / "model.safetensors")
    kept = {key: value.clone() for key, value in weights.items() if not key.startswith(prefix)}
    assert len(kept) < len(weights)
    save_file(kept, directory / "model.safetensors", {"format": "pt"})


def create_model(directory, **settings):
    return create_context().create_model(str(directory), settings)


def create_sentence_model(directory, **settings):
    return SentenceModel(str(directory), settings, create_context())


def load_image_processor(directory):
    return transformers.AutoImageProcessor.from_pretrained(directory)


def compute_similarities(model, clips):
    return l2_normalize(model.embed_videos(clips, "ego")) @ l2_normalize(model.embed_texts(TEXTS)).T


def compute_features(directory, clips):
    encoder = VisionEncoder(str(directory))
    assert encoder.frame_count == len(clips[0])
    return encoder.encode(map(encoder.preprocess, clips))


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, np.asarray(expected), atol=1e-4, rtol=1e-4)


def save_clip(directory):
    config = transformers.CLIPConfig(
        text_config=SMALL | TOKENS, vision_config=VISION, projection_dim=8
    )
    processor = transformers.CLIPImageProcessorPil(size=32, crop_size=32)
    model = save_model(directory, transformers.CLIPModel(config), processor, make_tokenizer())
    return model, make_tokenizer()(TEXTS, padding=True, return_tensors="pt")


def tokenize_for_siglip(reader):
    lower = [text.lower() for text in TEXTS]
    options = {"padding": "max_length", "max_length": 64, "padding_side": "right"}
    return {"input_ids": reader(lower, return_tensors="pt", **options).input_ids}


def save_siglip(directory):
    config = transformers.SiglipConfig(text_config=SMALL | TOKENS, vision_config=VISION)
    processor = transformers.SiglipImageProcessorPil(size={"height": 32, "width": 32})
    model = save_model(directory, transformers.SiglipModel(config), processor, make_tokenizer())
    return model, tokenize_for_siglip(make_tokenizer())


def save_naflex(directory):
    vision = SMALL | {"patch_size": 8, "num_patches": 16}
    config = transformers.Siglip2Config(text_config=SMALL | TOKENS, vision_config=vision)
    processor = transformers.Siglip2ImageProcessorPil(patch_size=8, max_num_patches=16)
    letters = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", *string.ascii_lowercase, "\u2581"]
    reader = transformers.Siglip2Tokenizer({letter: n for n, letter in enumerate(letters)})
    return save_model(
        directory, transformers.Siglip2Model(config), processor, reader
    ), tokenize_for_siglip(reader)


@pytest.mark.parametrize("family", [save_clip, save_siglip, save_naflex])
def test_dual_encoder_matches_forward_pass(family, directory):
    model, texts = family(directory)
    expected = []
    for video in make_videos(2):
        pixels = load_image_processor(directory)(
            [Image.fromarray(frame) for frame in video], return_tensors="pt"
        )
        output = model(**texts, **pixels)
        expected.append(
            l2_normalize(output.image_embeds.mean(0).numpy()) @ output.text_embeds.numpy().T
        )
    assert_close(compute_similarities(create_model(directory, frames=2), make_videos(2)), expected)


def test_xclip_matches_logits_only_with_prompts(directory):
    integration_sizes = {
        "mit_hidden_size": 16,
        "mit_intermediate_size": 16,
        "mit_num_attention_heads": 2,
    }
    config = transformers.XCLIPConfig(
        text_config=SMALL | TOKENS,
        vision_config=VISION | integration_sizes | {"num_frames": 4},
        projection_dim=16,
        prompt_num_attention_heads=2,
    )
    processor = transformers.VideoMAEImageProcessorPil(size=32, crop_size=32)
    model = save_model(directory, transformers.XCLIPModel(config), processor, make_tokenizer())
    pixels = load_image_processor(directory)(
        [list(video) for video in make_videos(4)[::2]], return_tensors="pt"
    )
    texts = make_tokenizer()(TEXTS, padding=True, return_tensors="pt")
    expected = model(**texts, **pixels).logits_per_video / model.logit_scale.exp()

    xclip = create_model(directory)
    vectors = xclip.embed_texts(TEXTS)
    assert_close([xclip.score_video(video, vectors) for video in make_videos(4)[::2]], expected)
    assert np.abs(compute_similarities(xclip, make_videos(4)[::2]) - expected.numpy()).max() > 0.01


def test_classifier_features_are_class_token(directory):
    model = transformers.ViTForImageClassification(transformers.ViTConfig(**VISION))
    save_model(directory, model, transformers.ViTImageProcessorPil(size=32))
    pixels = load_image_processor(directory)(
        [video[0] for video in make_videos(1)], return_tensors="pt"
    )
    actual = torch.from_numpy(compute_features(directory, make_videos(1)))
    assert_close(model.classifier(actual), model(**pixels).logits)
    assert create_model(directory).feature_metadata["identity"] != hub.get_model_identity(
        str(directory)
    )


def test_trained_pooler_is_used(directory):
    model = transformers.ViTModel(transformers.ViTConfig(**VISION))
    save_model(directory, model, transformers.ViTImageProcessorPil(size=32))
    pixels = load_image_processor(directory)(
        [video[0] for video in make_videos(1)], return_tensors="pt"
    )
    assert_close(compute_features(directory, make_videos(1)), model(**pixels).pooler_output)
    assert create_model(directory).feature_metadata["identity"] == hub.get_model_identity(
        str(directory)
    )


def test_videomae_features_are_mean_last_layer(directory):
    model = transformers.VideoMAEModel(transformers.VideoMAEConfig(**VISION, num_frames=4))
    save_model(directory, model, transformers.VideoMAEImageProcessorPil(size=32, crop_size=32))
    pixels = load_image_processor(directory)([list(make_videos(4)[0])], return_tensors="pt")
    assert_close(
        compute_features(directory, make_videos(4)[:1]), model(**pixels).last_hidden_state.mean(1)
    )


@pytest.mark.parametrize(
    ("prefix", "affected_class", "unaffected_class"),
    [
        ("visual_projection", VisionEncoder, HubText),
        ("vision_model.encoder.layers.0.mlp", VisionEncoder, HubText),
        ("text_model.final_layer_norm", HubText, VisionEncoder),
    ],
)
def test_missing_weight_raises_only_in_tower_that_uses_it(
    prefix, affected_class, unaffected_class, directory
):
    save_clip(directory)
    delete_weights(directory, prefix)
    with pytest.raises(InputError, match=f"lacks weights.*{prefix}"):
        affected_class(str(directory))
    with pytest.raises(InputError, match="lacks weights"):
        hub.load_pretrained("AutoModel", str(directory))
    unaffected_class(str(directory))


def test_vjepa2_features_are_mean_encoder_tokens(directory):
    predictor = {"pred_hidden_size": 24, "pred_num_attention_heads": 2, "pred_num_hidden_layers": 1}
    sizes = SMALL | predictor | {"hidden_size": 24, "crop_size": 32, "patch_size": 8}
    model = transformers.VJEPA2Model(transformers.VJEPA2Config(**sizes, frames_per_clip=4))
    processor = transformers.VJEPA2VideoProcessor(crop_size=32)
    save_model(directory, model, processor)
    processor = transformers.AutoVideoProcessor.from_pretrained(directory)
    expected = [
        model(**processor(torch.from_numpy(video).permute(0, 3, 1, 2), return_tensors="pt"))
        for video in make_videos(4)
    ]
    assert_close(
        compute_features(directory, make_videos(4)),
        [output.last_hidden_state[0].mean(0) for output in expected],
    )


@pytest.mark.slow
@skip_without("timm")
def test_timm_features_match_forward_pass(directory):
    import timm

    model = timm.create_model("test_resnet").eval()
    timm.models._hub.save_for_hf(model, directory, safe_serialization=True)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    pixels = torch.stack([transform(Image.fromarray(video[0])) for video in make_videos(1)])
    expected = model.forward_head(model.forward_features(pixels), pre_logits=True)
    assert_close(compute_features(directory, make_videos(1)), expected)
    delete_weights(directory, "layer1")
    with pytest.raises(InputError, match="lacks weights"):
        VisionEncoder(str(directory))


@pytest.mark.slow
@skip_without("open_clip")
def test_open_clip_matches_forward_pass(directory):
    import open_clip

    sizes = {
        "embed_dim": 8,
        "vision_cfg": {"image_size": 32, "patch_size": 8, "width": 64, "layers": 1},
        "text_cfg": {"width": 8, "heads": 2, "layers": 1},
    }
    (directory / "open_clip_config.json").write_text(json.dumps({"model_cfg": sizes}))
    with pytest.raises(InputError, match="Cannot load"):  # It has no weights yet.
        VisionEncoder(str(directory))
    save_file(open_clip.CLIP(**sizes).state_dict(), directory / "open_clip_model.safetensors")
    model, transform = open_clip.create_model_from_pretrained(f"local-dir:{directory}")
    pixels = torch.stack([transform(Image.fromarray(video[0])) for video in make_videos(1)])
    logits, _ = model.eval().get_logits(pixels, open_clip.tokenize(TEXTS))
    actual = compute_similarities(create_model(directory, frames=1), make_videos(1))
    assert_close(actual, logits / model.logit_scale.exp())


def save_qwen3_vl(directory):
    special_tokens = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    text = SMALL | TOKENS | {"num_key_value_heads": 2, "head_dim": 8, "rope_parameters": rope}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    config = transformers.Qwen3VLConfig(
        text_config=text,
        vision_config=vision | {"out_hidden_size": 16, "deepstack_visual_indexes": [0]},
        image_token_id=3,
        video_token_id=4,
        vision_start_token_id=5,
        vision_end_token_id=6,
    )
    placeholder = "<|vision_start|><|{{ part.type }}_pad|><|vision_end|>"
    processor = transformers.Qwen3VLProcessor(
        image_processor=transformers.Qwen2VLImageProcessor(patch_size=16),
        tokenizer=make_tokenizer(*special_tokens, ends=False),
        video_processor=transformers.Qwen3VLVideoProcessor(),
        chat_template=CHAT.replace("PLACEHOLDER", placeholder),
    )
    model = transformers.Qwen3VLForConditionalGeneration(config)
    model.generation_config.suppress_tokens = [*range(7), *range(7 + len(WORDS), 32)]  # No words.
    return save_model(directory, model, processor), processor


@pytest.mark.slow
@skip_without("sentence_transformers")
def test_qwen3_vl_embedding_matches_last_token_state(directory):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Pooling, Transformer

    model, processor = save_qwen3_vl(directory)
    modules = [Transformer(str(directory)), Pooling(16, "lasttoken")]
    SentenceTransformer(modules=modules, device="cpu").save(str(directory), create_model_card=False)

    def embed_last_token(part, **options):
        chat = [{"role": "user", "content": [part]}]
        inputs = processor.apply_chat_template(
            chat, tokenize=True, return_dict=True, return_tensors="pt", processor_kwargs=options
        )
        return l2_normalize(model.model(**inputs).last_hidden_state[0, -1].numpy())

    clips = [
        embed_last_token({"type": "video", "video": v}, do_sample_frames=False)
        for v in make_videos(8)
    ]
    texts = [embed_last_token({"type": "text", "text": text}) for text in TEXTS]
    assert hub.is_sentence_transformer(str(directory))
    embedder = create_sentence_model(directory)
    assert_close(
        compute_similarities(embedder, make_videos(8)), np.array(clips) @ np.array(texts).T
    )

    path = directory / "egg.jpg"  # A text stays a text, even if it names an image.
    Image.fromarray(make_videos(1)[0][0]).save(path)
    as_text = embed_last_token({"type": "text", "text": str(path)})
    assert_close(l2_normalize(embedder.embed_texts([str(path)]))[0], as_text)
    prompted = create_sentence_model(directory, text_prompt="open the jar")
    assert np.abs(prompted.embed_texts(TEXTS) - embedder.embed_texts(TEXTS)).max() > 0.01


@pytest.mark.slow
@skip_without("sentence_transformers")
def test_image_sentence_transformer_averages_frames(directory):
    from sentence_transformers import SentenceTransformer

    save_clip(directory)
    expected = compute_similarities(create_model(directory, frames=2), make_videos(2))
    SentenceTransformer(str(directory), device="cpu").save(str(directory), create_model_card=False)
    assert_close(
        compute_similarities(create_sentence_model(directory, frames=2), make_videos(2)), expected
    )
    delete_weights(directory, "visual_projection")
    with pytest.raises(InputError, match=r"lacks weights.*visual_projection"):
        create_sentence_model(directory, frames=2).embed_texts(TEXTS)


@pytest.mark.parametrize("side", ["left", "right"])
def test_pad_tokens_matches_tokenizer_pad(directory, side):
    save_clip(directory)
    tower = HubText(str(directory))
    tower.tokenizer.padding_side = side
    tokens = tower.tokenize(TEXTS)
    expected = tower.tokenizer.pad({"input_ids": tokens}, return_tensors="pt")
    torch.testing.assert_close(tower.pad_tokens(tokens), dict(expected))
