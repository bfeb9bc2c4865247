"""A batched vision-language model on the default device, against single prompts on the CPU."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

from egokit.models.pretrained.vlm import VisionLanguageGenerator
from egokit.models.prompting import ClipFrames, PromptSettings, PromptVideos
from egokit.utils.devices import get_device

pytestmark = pytest.mark.gpu

TOKENS = ["<pad>", "<end>", "<unk>", "<image>", "cut", "rinse", "the", "egg", "pan"]
CHAT_TEMPLATE = (
    "{% for item in messages[0].content %}"
    "{{ item.text if item.type == 'text' else '<image>' }} {% endfor %}"
)


def save_tiny_llava(directory):
    vocabulary = Tokenizer(models.WordLevel({token: n for n, token in enumerate(TOKENS)}, "<unk>"))
    vocabulary.pre_tokenizer = pre_tokenizers.Whitespace()
    vocabulary.add_special_tokens(["<image>"])
    processor = transformers.LlavaProcessor(
        transformers.CLIPImageProcessor(size=32, crop_size=32),
        transformers.PreTrainedTokenizerFast(tokenizer_object=vocabulary, pad_token="<pad>"),
        patch_size=16,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=CHAT_TEMPLATE,
    )
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    sizes |= {"num_hidden_layers": 2, "initializer_range": 0.3}
    config = transformers.LlavaConfig(
        vision_config=sizes | {"image_size": 32, "patch_size": 16},
        text_config=sizes | {"vocab_size": len(TOKENS)},
        image_token_index=3,
    )
    torch.manual_seed(0)
    model = transformers.LlavaForConditionalGeneration(config).eval()
    model.save_pretrained(directory)
    processor.save_pretrained(directory)
    return model, processor


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-3), ("bfloat16", 0.25)])
def test_padded_batch_matches_single_prompts_on_cpu(tmp_path, precision, tolerance):
    model, processor = save_tiny_llava(tmp_path)
    frames = np.random.default_rng(0).integers(256, size=(1, 32, 32, 3), dtype=np.uint8)
    clip = ClipFrames(SimpleNamespace(sample_frames=lambda *_: frames), 0, 1, 1, False)
    texts = ["cut", "rinse the pan", "cut the egg rinse the pan"]
    generator = VisionLanguageGenerator(
        str(tmp_path), PromptSettings(max_tokens=2), PromptVideos({}, {}), precision
    )
    logits = []
    generator.model.get_output_embeddings().register_forward_hook(
        lambda module, inputs, output: logits.append(output[:, -1])
    )
    (responses,) = generator.generate_responses({text: [clip, text] for text in texts})

    assert list(responses) == texts
    assert (logits[0].device.type, logits[0].dtype) == (
        get_device().type,
        getattr(torch, precision),
    )
    for text, actual in zip(texts, logits[0], strict=True):
        inputs = processor(Image.fromarray(frames[0]), f"<image> {text}", return_tensors="pt")
        expected = model(**inputs).logits[0, -1]
        torch.testing.assert_close(actual.float().cpu(), expected, atol=tolerance, rtol=0)
