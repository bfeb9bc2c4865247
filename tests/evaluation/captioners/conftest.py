import numpy as np
import pandas as pd
import pytest
import torch
import transformers
import yaml
from tokenizers import Tokenizer, models, pre_tokenizers

import egokit

WORDS = "cut rinse open the a of egg pan jar tap on turn user assistant".split()
TEXTS = ["cut the egg", "rinse the pan", "turn on the tap", "open a jar"]
LAYER_SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
VISION_SIZES = LAYER_SIZES | {"image_size": 32, "patch_size": 8, "num_hidden_layers": 2}
TEXT_SIZES = LAYER_SIZES | {"num_hidden_layers": 1, "vocab_size": 32}
TEXT_SIZES |= {"pad_token_id": 0, "bos_token_id": None, "eos_token_id": 1}
LLAVA_OPTIONS = {
    "patch_size": 8,
    "vision_feature_select_strategy": "default",
    "num_additional_image_tokens": 1,
}
CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role }} {% for part in message.content %}"
    "{% if part.type == 'text' %}{{ part.text }} {% else %}MEDIA {% endif %}"
    "{% endfor %}{% endfor %}{% if add_generation_prompt %}assistant{% endif %}"
)


def make_tokenizer(*special_tokens):
    tokens = ["<pad>", "<end>", "<unk>", *special_tokens, *WORDS]
    tokenizer = Tokenizer(models.WordLevel({token: n for n, token in enumerate(tokens)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(list(special_tokens))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", eos_token="<end>", unk_token="<unk>"
    )


def make_qwen3_vl():
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    config = transformers.Qwen3VLConfig(
        text_config=TEXT_SIZES | {"num_key_value_heads": 2, "head_dim": 8, "rope_parameters": rope},
        vision_config=vision | {"out_hidden_size": 16, "deepstack_visual_indexes": [0]},
        image_token_id=3,
        video_token_id=4,
        vision_start_token_id=5,
        vision_end_token_id=6,
    )
    special_tokens = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
    pixel_limits = {"shortest_edge": 32**2, "longest_edge": 4096**2}
    processor = transformers.Qwen3VLProcessor(
        image_processor=transformers.Qwen2VLImageProcessor(patch_size=16, size=pixel_limits),
        tokenizer=make_tokenizer(*special_tokens),
        video_processor=transformers.Qwen3VLVideoProcessor(),
        chat_template=CHAT_TEMPLATE.replace("MEDIA", "<|vision_start|><|image_pad|><|vision_end|>"),
    )
    return transformers.Qwen3VLForConditionalGeneration(config), processor


def make_llava_next_video():
    config = transformers.LlavaNextVideoConfig(
        vision_config=VISION_SIZES | {"model_type": "clip_vision_model"},
        text_config=TEXT_SIZES | {"model_type": "llama"},
        image_token_index=3,
        video_token_index=4,
    )
    sizes = {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}}
    processor = transformers.LlavaNextVideoProcessor(
        video_processor=transformers.LlavaNextVideoVideoProcessor(**sizes),
        image_processor=transformers.LlavaNextImageProcessor(**sizes),
        tokenizer=make_tokenizer("<image>", "<video>"),
        chat_template=CHAT_TEMPLATE.replace("MEDIA", "<{{ part.type }}>"),
        **LLAVA_OPTIONS,
    )
    return transformers.LlavaNextVideoForConditionalGeneration(config), processor


def make_llava():
    config = transformers.LlavaConfig(
        vision_config=VISION_SIZES, text_config=TEXT_SIZES, image_token_index=3
    )
    processor = transformers.LlavaProcessor(
        transformers.CLIPImageProcessor(size=32, crop_size=32),
        make_tokenizer("<image>"),
        chat_template=CHAT_TEMPLATE.replace("MEDIA", "<image>"),
        **LLAVA_OPTIONS,
    )
    return transformers.LlavaForConditionalGeneration(config), processor


def make_blip2():
    opt = {"model_type": "opt", "ffn_dim": 16, "word_embed_proj_dim": 16, "bos_token_id": 2}
    config = transformers.Blip2Config(
        vision_config=VISION_SIZES,
        qformer_config=LAYER_SIZES | {"num_hidden_layers": 1},
        text_config=TEXT_SIZES | opt,
        num_query_tokens=2,
        image_token_index=3,
    )
    processor = transformers.Blip2Processor(
        transformers.BlipImageProcessor(size=32), make_tokenizer("<image>"), num_query_tokens=2
    )
    return transformers.Blip2ForConditionalGeneration(config), processor


@pytest.fixture(scope="session")
def save_vlm(tmp_path_factory):
    """Save a tiny model with random weights that are large enough for each input to matter."""
    factories = {
        "qwen": make_qwen3_vl,
        "llava": make_llava,
        "llava_video": make_llava_next_video,
        "blip2": make_blip2,
    }

    def save(family):
        torch.manual_seed(0)
        model, processor = factories[family]()
        for weight in model.parameters():
            weight.data += 0.3 * torch.randn_like(weight)
        word_ids = processor.tokenizer.convert_tokens_to_ids(WORDS)
        model.generation_config.suppress_tokens = sorted(set(range(32)) - set(word_ids))
        directory = tmp_path_factory.mktemp(family)
        model.save_pretrained(directory)
        processor.save_pretrained(directory)
        return str(directory)

    return save


@pytest.fixture(scope="session")
def tiny_vlm(save_vlm):
    return save_vlm("llava")


@pytest.fixture
def video_study(write_video, tmp_path):
    """A study with videos and features, whose four test clips each have a paired exo clip."""
    sources = {}
    for view in ("ego", "exo"):
        clips = pd.DataFrame({"text": TEXTS * 4, "start": [0, 1, 2, 3] * 4})
        clips["video_id"] = [f"{view}{row // 4}" for row in clips.index]
        clips["split"] = np.repeat(["train", "train", "val", "test"], 4)
        clips = clips.assign(clip_id=view + "-" + clips.index.astype(str), end=clips.start + 1)
        clips.assign(pair=clips.index).to_csv(tmp_path / f"{view}.csv", index=False)
        noise = np.random.default_rng(len(sources)).normal(0, 0.01, (16, 4))
        np.save(tmp_path / f"{view}.npy", np.eye(4)[clips.start] + noise)
        for index, video_id in enumerate(clips.video_id.unique()):
            frame_times = range(0, 4200, 70 + 10 * index + len(sources))
            write_video(tmp_path / f"videos/{view}/{video_id}.mp4", frame_times)
        sources[view] = {"table": f"{view}.csv", "features": f"{view}.npy", "view": view}
        sources[view]["videos"] = f"videos/{view}"
    spec = {
        "clips": sources,
        "benchmarks": {"mine": {"kind": "captioning", "clips": "ego", "against": "exo"}},
        "captioner": {"retriever": "ridge"},
    }
    (path := tmp_path / "study.yaml").write_text(yaml.safe_dump(spec))
    return egokit.Study(path)


@pytest.fixture
def library(write_video, tiny_clip, tmp_path):
    write_video(tmp_path / "how-to/soup.mp4", range(0, 4000, 100))
    (tmp_path / "how-to/soup.srt").write_text(
        "1\n00:00:00,000 --> 00:00:02,000\ncut the egg\n\n"
        "2\n00:00:02,000 --> 00:00:04,000\nrinse the pan\n"
    )
    egokit.index(tmp_path / "how-to", tmp_path / "library", tiny_clip)
    return tmp_path / "library"


@pytest.fixture
def caption_clips():
    """Caption a study's clips without scoring them. Returns the captions and their item columns."""

    def run(study, name, **settings):
        captioner, clips = study.model(name, "mine", **settings), study.benchmark("mine").clips
        captioner.validate()
        captions = captioner.load().caption_together(clips, None)
        return captioner.describe_items(clips).assign(caption=captions)

    return run
